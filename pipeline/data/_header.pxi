# The bytes of a MessageBlock are a count, then a header for each record, and then each one's key and value.

cdef struct Header:
    int64_t offset, millis
    int32_t time_kind
    int32_t key_size, value_size  # -1 for a null
    int32_t unused
