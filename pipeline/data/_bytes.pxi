# Reading and writing primitives. Input is touched only through `try_take` and `try_long`, which check its end.
# They raise nothing, so that the C compiler puts them in line.

cdef extern from "Python.h":
    const char* utf8_or_null "PyUnicode_AsUTF8AndSize" (object, Py_ssize_t*)
    PyObject* text_or_null "PyUnicode_DecodeUTF8" (const char*, Py_ssize_t, const char*)


cdef struct Input:
    const uint8_t* at
    const uint8_t* end
    int empty_items


cdef inline int start_input(Input* source, bytes data, Py_ssize_t start) except -1:
    if data is None:
        raise TypeError("expected bytes, got None")
    source.at = <const uint8_t*>PyBytes_AS_STRING(data)
    source.end = source.at + PyBytes_GET_SIZE(data)
    source.empty_items = 0
    take(source, start)
    return 0


cdef inline const uint8_t* try_take(Input* source, int64_t size) noexcept:
    if not 0 <= size <= source.end - source.at:
        return NULL
    source.at += size
    return source.at - size


cdef inline const uint8_t* take(Input* source, int64_t size) except NULL:
    cdef const uint8_t* data = try_take(source, size)
    if data == NULL:
        raise DecodeError("a length is negative" if size < 0 else "the data ends too soon")
    return data


cdef inline bint take_prefix(Input* source, bytes prefix) noexcept:
    cdef Py_ssize_t size = PyBytes_GET_SIZE(prefix)
    if size > source.end - source.at or memcmp(source.at, PyBytes_AS_STRING(prefix), size):
        return False
    source.at += size
    return True


cdef inline bint try_long(Input* source, int64_t* found) noexcept:
    """If it fails, it stays at the byte that it could not take."""
    cdef const uint8_t* at = source.at
    cdef uint64_t number = 0
    cdef int shift = 0
    while at < source.end and (shift < 63 or at[0] <= 1):
        number |= <uint64_t>(at[0] & 0x7F) << shift
        if at[0] < 0x80:
            source.at, found[0] = at + 1, <int64_t>(number >> 1) ^ -<int64_t>(number & 1)
            return True
        at, shift = at + 1, shift + 7
    source.at = at
    return False


cdef inline bint try_sized(Input* source) noexcept:
    """Pass a string."""
    cdef int64_t size = 0
    return try_long(source, &size) and try_take(source, size) != NULL


cdef inline int64_t get_long(Input* source) except? -1:
    cdef int64_t number = 0
    if not try_long(source, &number):
        raise DecodeError("a number is longer than 64 bits" if source.at < source.end else "the data ends too soon")
    return number


cdef inline Py_ssize_t get_choice(Input* source, Py_ssize_t count, str what) except -1:
    cdef int64_t index = get_long(source)
    if not 0 <= index < count:
        raise DecodeError(f"there is no {what} number {index}")
    return index


cdef inline bint get_bool(Input* source) except -1:
    cdef uint8_t byte = take(source, 1)[0]
    if byte > 1:
        raise DecodeError("a boolean is neither 0 nor 1")
    return byte


cdef inline uint64_t get_count(Input* source) except? 1:
    """The number of items in the next block of an array or a map."""
    cdef int64_t count = get_long(source)
    if count >= 0:
        return count
    get_long(source)
    return -<uint64_t>count


cdef inline uint64_t get_little(Input* source, int size) except? 1:
    cdef const uint8_t* data = take(source, size)
    cdef uint64_t bits = 0
    cdef int position
    for position in range(size):
        bits |= <uint64_t>data[position] << 8 * position
    return bits


cdef inline bytes get_bytes(Input* source, int64_t size):
    return PyBytes_FromStringAndSize(<const char*>take(source, size), size)


cdef inline object get_text(Input* source, int64_t size):
    cdef PyObject* decoded = text_or_null(<const char*>take(source, size), size, NULL)
    if decoded == NULL:
        PyErr_Clear()
        raise DecodeError("a string is not UTF-8")
    text = <object>decoded
    Py_XDECREF(decoded)
    return text


cdef inline int finish(Input* source) except -1:
    if source.at != source.end:
        raise DecodeError(f"there are trailing bytes ({source.end - source.at}) after the value")
    return 0


cdef inline uint8_t* place_long(uint8_t* at, int64_t number) noexcept:
    """There must be room for ten bytes. Returns where it ends."""
    cdef uint64_t rest = (<uint64_t>number << 1) ^ <uint64_t>(number >> 63)
    while rest > 0x7F:
        at[0] = <uint8_t>rest | 0x80
        at += 1
        rest >>= 7
    at[0] = <uint8_t>rest
    return at + 1


# One for each call, never shared: user code that runs mid-row may let another thread in.
@cython.final
@cython.freelist(4)
cdef class Output:
    cdef uint8_t* data
    cdef Py_ssize_t size, capacity, empty_items
    cdef uint8_t first[512]

    def __cinit__(self):
        self.data = self.first
        self.capacity = sizeof(self.first)

    def __dealloc__(self):
        if self.data != self.first:
            PyMem_Free(self.data)

    cdef int grow(self, Py_ssize_t extra) except -1:
        cdef Py_ssize_t capacity = self.size + extra + self.capacity
        cdef uint8_t* data = <uint8_t*>PyMem_Malloc(capacity)
        if data == NULL:
            raise MemoryError()
        memcpy(data, self.data, self.size)
        if self.data != self.first:
            PyMem_Free(self.data)
        self.data, self.capacity = data, capacity
        return 0

    cdef inline uint8_t* claim(self, Py_ssize_t size) except NULL:
        if size > self.capacity - self.size:
            self.grow(size)
        self.size += size
        return self.data + self.size - size

    cdef inline int put_byte(self, uint8_t byte) except -1:
        self.claim(1)[0] = byte
        return 0

    cdef inline int put(self, const void* data, Py_ssize_t size) except -1:
        memcpy(self.claim(size), data, size)
        return 0

    cdef inline int put_raw(self, bytes data) except -1:
        return self.put(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))

    cdef inline int put_sized(self, const void* data, Py_ssize_t size) except -1:
        self.put_long(size)
        return self.put(data, size)

    cdef inline int put_long(self, int64_t number) except -1:
        if self.capacity - self.size < 10:
            self.grow(10)
        self.size = place_long(self.data + self.size, number) - self.data
        return 0

    cdef inline int put_little(self, uint64_t bits, int size) except -1:
        cdef uint8_t* at = self.claim(size)
        cdef int position
        for position in range(size):
            at[position] = <uint8_t>(bits >> 8 * position)
        return 0

    cdef inline int put_big(self, uint64_t bits, int size) except -1:
        cdef uint8_t* at = self.claim(size)
        cdef int position
        for position in range(size):
            at[position] = <uint8_t>(bits >> 8 * (size - 1 - position))
        return 0

    cdef inline void clear(self) noexcept:
        self.size = self.empty_items = 0

    cdef inline bytes value(self):
        return PyBytes_FromStringAndSize(<const char*>self.data, self.size)


cdef inline Output new_output():
    return Output.__new__(Output)


cdef inline bint plain_int(object value, int64_t* number) noexcept:
    cdef int overflow = 0
    if type(value) is not int:
        return False
    number[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
    return not overflow


cdef inline const char* plain_text(object value, Py_ssize_t* size) noexcept:
    """The UTF-8 of a str, which owns it. NULL for anything else, or a lone surrogate."""
    if type(value) is not str:
        return NULL
    cdef const char* data = utf8_or_null(value, size)
    if data == NULL:
        PyErr_Clear()
    return data


cdef inline uint64_t double_bits(double number) noexcept:
    """One pattern for every NaN, and one for both zeros."""
    cdef uint64_t bits = 0x7FF8000000000000
    if not isnan(number):
        memcpy(&bits, &number, 8)
    return bits if number else 0


cdef inline object make_float(double number, bint canonical):
    if canonical and isnan(number):
        return _nan
    return 0.0 if canonical and not number else number
