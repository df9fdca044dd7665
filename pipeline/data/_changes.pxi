# Enveloped changes of the reader's own version. Controls, other versions and every error are left to Python.

cdef enum:
    APPEND, RETRACT, CORRECT, UPSERT, DELETE


cdef inline bint halves_agree(int64_t op, object before, object after) noexcept:
    if (before is not None) != (op == RETRACT or op == CORRECT):
        return False
    return (after is not None) == (op == APPEND or op == CORRECT or op == UPSERT)


cdef inline bint present(Input* source) except -1:
    if source.at < source.end and source.at[0] in (0, 2):
        return try_take(source, 1)[0] != 0
    return get_choice(source, 2, "union branch")


def read_changes(
    Codec codec not None, bytes frame not None, bytes name not None, values, changes, bint want_ids
):
    """Fill in `changes`, and return the indexes that are still to be done."""
    cdef list ops = changes.ops, befores = changes.befores, afters = changes.afters, ids = changes.ids
    cdef dict keys = changes.keys
    cdef tuple batch = tuple(values)
    cdef list rest = []
    cdef Input source
    cdef Py_ssize_t index
    cdef int64_t op
    if not len(batch) == len(ops) == len(befores) == len(afters) or (want_ids and len(ids) != len(batch)):
        raise ValueError("the lists to fill must be as long as the batch")
    for index in range(len(batch)):
        value = batch[index]
        if type(value) is bytes:
            try:
                start_input(&source, <bytes>value, 0)
                if take_frame(&source, frame) and take_prefix(&source, name):
                    id = read_envelope(&source, want_ids)
                    op = get_long(&source)
                    before = codec.get(&source) if present(&source) else None
                    after = codec.get(&source) if present(&source) else None
                    key = get_bytes(&source, get_long(&source)) if present(&source) else None
                    finish(&source)
                    keyed_rightly = (key is not None) == (op == DELETE)
                    if APPEND <= op <= DELETE and halves_agree(op, before, after) and keyed_rightly:
                        ops[index], befores[index], afters[index] = op, before, after
                        if want_ids:
                            ids[index] = id
                        if key is not None:
                            keys[index] = key
                        continue
            except Exception:
                pass
        rest.append(index)
    return rest


cdef inline bint take_frame(Input* source, bytes frame) except -1:
    """Pass our own header, or Confluent's with any id: the type and version say which schema it is."""
    if take_prefix(source, frame):
        return True
    return take(source, 5)[0] == 0


cdef inline object read_envelope(Input* source, bint want_id):
    """Pass the fields after the version, and return the id if it is wanted."""
    cdef uint64_t left
    cdef int64_t time = 0
    id = get_text(source, get_long(source)) if want_id else None
    if not ((want_id or try_sized(source)) and try_long(source, &time) and try_long(source, &time)):
        raise DecodeError("the envelope is cut short")
    take(source, get_long(source))
    left = get_count(source)
    while left:
        take(source, get_long(source))
        take(source, get_long(source))
        left = left - 1 if left > 1 else get_count(source)
    return id


@cython.final
cdef class ChangeWriter:
    """`head` is the bytes before the id, and `tail` those between the times and the op."""

    cdef Codec codec
    cdef Builder rows
    cdef bytes head, tail
    cdef Py_ssize_t time_field

    def __cinit__(self, Codec codec not None, bytes head not None, bytes tail not None, int time_field):
        self.codec, self.rows = codec, codec.root.builder
        self.head, self.tail, self.time_field = head, tail, time_field
        if self.rows is None or time_field >= self.rows.count:
            raise ValueError("the codec is not that of a record class with such a field")

    cdef bytes put(self, Output out, op, before, after, id, event_time, system_time):
        """The value, or None if Python should have a look."""
        cdef int64_t code = 0, event = 0, system = 0
        cdef Py_ssize_t size = 0
        cdef const char* text = plain_text(id, &size)
        if not isinstance(op, int) or not plain_int(op if type(op) is int else int(op), &code):
            return None
        if not (APPEND <= code <= UPSERT and halves_agree(code, before, after) and text != NULL):
            return None
        if not (plain_int(system_time, &system) and is_moment(system)):
            return None
        if event_time is not None:
            if not (plain_int(event_time, &event) and is_moment(event)):
                return None
        elif self.time_field < 0:
            event = system
        else:
            row = before if after is None else after
            if type(row) is not self.rows.cls:
                return None
            if not plain_moment(self.rows.field(row, self.time_field), &event):
                return None
        out.clear()
        out.put_raw(self.head)
        out.put_sized(text, size)
        out.put_long(event)
        out.put_long(system)
        out.put_raw(self.tail)
        out.put_long(code)
        self.put_half(out, before)
        self.put_half(out, after)
        out.put_byte(0)
        return out.value()

    cdef inline int put_half(self, Output out, row) except -1:
        out.put_long(row is not None)
        return 0 if row is None else self.codec.put(row, out)

    def encode(self, op, before, after, id, event_time, system_time):
        return self.put(new_output(), op, before, after, id, event_time, system_time)

    def encode_many(self, ops, befores, afters, ids, system_time, otherwise):
        cdef Output out = new_output()
        cdef list values = []
        for op, before, after, id in zip(ops, befores, afters, ids):
            value = self.put(out, op, before, after, id, None, system_time)
            values.append(otherwise(len(values)) if value is None else value)
        return values
