# Ordered keys and Kafka keys, as ordered.py and keys.py specify them, and Kafka's partitioner.

cdef uint64_t SIGN = <uint64_t>1 << 63
cdef object UNREAD = object()
cdef dict KEY_KINDS = {
    "int": LONG, "str": STRING, "bytes": BYTES, "datetime": TIMESTAMP, "date": DATE, "float": DOUBLE,
    "bool": BOOLEAN,
}


cdef int put_escaped(Output out, const char* data, Py_ssize_t size) except -1:
    cdef const char* end = data + size
    cdef const char* zero = <const char*>memchr(data, 0, size)
    while zero != NULL:
        out.put(data, zero + 1 - data)
        out.put_byte(1)
        data = zero + 1
        zero = <const char*>memchr(data, 0, end - data)
    out.put(data, end - data)
    return out.put_big(0, 2)


cdef bint put_ordered(Output out, int kind, bint nullable, object value) except -1:
    """Write one field, and say whether it could be done here."""
    cdef int64_t number = 0
    cdef uint64_t bits
    cdef Py_ssize_t size = 0
    cdef const char* text
    out.put_byte(value is not None)
    if value is None:
        return nullable
    if kind == STRING:
        text = plain_text(value, &size)
        if text == NULL:
            return False
        put_escaped(out, text, size)
    elif (kind == LONG and plain_int(value, &number)) or (kind == TIMESTAMP and plain_moment(value, &number)):
        out.put_big(<uint64_t>number ^ SIGN, 8)
    elif kind == DATE and type(value) is Date:
        out.put_big(<uint64_t>epoch_days(value) ^ SIGN, 8)
    elif kind == DOUBLE and type(value) is float:
        bits = double_bits(PyFloat_AS_DOUBLE(value))
        out.put_big(~bits if bits > SIGN else bits | SIGN, 8)
    elif kind == BYTES and type(value) is bytes:
        put_escaped(out, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
    elif kind == BOOLEAN and type(value) is bool:
        out.put_byte(value is True)
    else:
        return False
    return True


cdef object get_ordered(Input* source, int kind, bint nullable):
    """One field, or UNREAD if it cannot be done here."""
    cdef const uint8_t* data
    cdef uint64_t bits = 0
    cdef int64_t number
    cdef double real = 0
    cdef int position
    if not get_bool(source):
        return None if nullable else UNREAD
    if kind == STRING or kind == BYTES:
        data = <const uint8_t*>memchr(source.at, 0, source.end - source.at)
        if data == NULL:
            return UNREAD
        value = get_text(source, data - source.at) if kind == STRING else get_bytes(source, data - source.at)
        return UNREAD if get_little(source, 2) else value
    if kind == BOOLEAN:
        return get_bool(source)
    data = take(source, 8)
    for position in range(8):
        bits = bits << 8 | data[position]
    number = <int64_t>(bits ^ SIGN)
    if kind == LONG:
        return number
    if kind == TIMESTAMP and is_moment(number):
        return make_moment(number)
    if kind == DATE and is_day(number):
        return make_date(number)
    if kind == DOUBLE:
        bits = bits ^ SIGN if bits & SIGN else ~bits
        memcpy(&real, &bits, 8)
        return _nan if isnan(real) else <object>(real + 0.0)  # which makes 0.0 of -0.0
    return UNREAD


@cython.final
cdef class Ordered:
    cdef bytes kinds, nullable
    cdef Py_ssize_t count
    cdef object slow_encode, slow_decode

    def __cinit__(self, kinds, nullable, encode, decode):
        self.kinds = bytes([KEY_KINDS.get(kind, NOTHING) for kind in kinds])
        self.nullable = bytes(nullable)
        self.count = min(len(self.kinds), len(self.nullable))
        self.slow_encode, self.slow_decode = encode, decode

    cdef object put(self, Output out, object value):
        cdef const char* kinds = self.kinds
        cdef const char* nullable = self.nullable
        cdef Py_ssize_t position
        out.clear()
        if self.count != 1 and (type(value) is not tuple or len(<tuple>value) != self.count):
            return self.slow_encode(value)
        for position in range(self.count):
            part = value if self.count == 1 else (<tuple>value)[position]
            if not put_ordered(out, kinds[position], nullable[position], part):
                return self.slow_encode(value)
        return out.value()

    cdef object get(self, object data):
        cdef const char* kinds = self.kinds
        cdef const char* nullable = self.nullable
        cdef Input source
        cdef Py_ssize_t position
        cdef list parts = []
        start_input(&source, data, 0)
        try:
            for position in range(self.count):
                part = get_ordered(&source, kinds[position], nullable[position])
                if part is UNREAD:
                    break
                parts.append(part)
        except DecodeError:
            pass
        if len(parts) != self.count or source.at != source.end:
            return self.slow_decode(data)
        return parts[0] if self.count == 1 else tuple(parts)

    def encode(self, value):
        return self.put(new_output(), value)

    def decode(self, data):
        return self.get(data)

    def encode_many(self, values):
        cdef Output out = new_output()
        return [self.put(out, value) for value in values]

    def decode_many(self, datas):
        return [self.get(data) for data in datas]


cdef bint put_wire(Output out, int kind, bint nullable, bint bare, object value) except -1:
    """Write one field of a Kafka key, and say whether it could be done here."""
    cdef int64_t number = 0
    cdef Py_ssize_t size = 8
    cdef const char* data = NULL
    if value is None:
        out.put_big(0xFFFFFFFFU, 4)
        return nullable
    if kind == STRING:
        data = plain_text(value, &size)
        if data == NULL:
            return False
    elif kind == BYTES and type(value) is bytes:
        data, size = PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value)
    elif kind == DATE and type(value) is Date:
        number = epoch_days(value)
    elif not (kind == LONG and plain_int(value, &number) or kind == TIMESTAMP and plain_moment(value, &number)):
        return False
    if not bare:
        out.put_big(size, 4)
    if data == NULL:
        out.put_big(<uint64_t>number, 8)
    else:
        out.put(data, size)
    return size <= INT32_MAX


def wire_keys(values, list kinds not None, list nullable not None, otherwise):
    cdef bytes codes = bytes([KEY_KINDS.get(kind, NOTHING) for kind in kinds]), nulls = bytes(nullable)
    cdef Py_ssize_t position, count = min(len(codes), len(nulls))
    cdef bint done, bare = count == 1 and not nulls[0]
    cdef Output out = new_output()
    cdef list keys = []
    for value in values:
        out.clear()
        done = count == 1 or (type(value) is tuple and len(<tuple>value) == count)
        for position in range(count):
            if done:
                part = value if count == 1 else (<tuple>value)[position]
                done = put_wire(out, codes[position], nulls[position], bare, part)
        keys.append(out.value() if done else otherwise(value))
    return keys


cdef uint32_t murmur2(bytes key, Py_ssize_t start) except? 1:
    cdef Input source
    start_input(&source, key, start)
    cdef uint32_t multiplier = 0x5BD1E995U, word
    cdef uint32_t state = 0x9747B28CU ^ <uint32_t>(source.end - source.at)
    while source.end - source.at >= 4:
        word = source.at[0] | source.at[1] << 8 | source.at[2] << 16 | <uint32_t>source.at[3] << 24
        word *= multiplier
        source.at += 4
        state = state * multiplier ^ (word ^ word >> 24) * multiplier
    if source.at < source.end:
        state = (state ^ <uint32_t>get_little(&source, source.end - source.at)) * multiplier
    state = (state ^ state >> 13) * multiplier
    return state ^ state >> 15


def murmur2_partitions(keys, uint32_t partitions, Py_ssize_t start):
    if partitions == 0:
        raise ValueError("a topic has at least one partition")
    return [(murmur2(key, start) & 0x7FFFFFFF) % partitions for key in keys]
