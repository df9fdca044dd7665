# Consecutive records with no Python object for a record. messages.py has the contract.

include "_header.pxi"


cdef struct Held:
    const uint8_t* header
    const uint8_t* key
    const uint8_t* value  # NULL for a null
    Py_ssize_t size


cdef inline Header header_of(Held* held) noexcept:
    cdef Header header
    memcpy(&header, held.header, sizeof(Header))
    return header


cdef inline bytes value_in(Held* held):
    return None if held.value == NULL else PyBytes_FromStringAndSize(<const char*>held.value, held.size)


@cython.final
@cython.no_gc
cdef class MessageBlock:
    cdef Held* held
    cdef Py_ssize_t count
    cdef object owner  # of `held`, and of what that points to

    @staticmethod
    def of(datas):
        cdef tuple kept = tuple(datas)
        cdef Output space = new_output()
        cdef Input source
        cdef Header header
        cdef Held* held
        cdef const uint8_t* headers
        cdef Py_ssize_t index, count
        for data in kept:
            start_input(&source, data, 0)
            count = get_little(&source, 4)
            headers = take(&source, count * sizeof(Header))
            held = <Held*>space.claim(count * sizeof(Held))
            for index in range(count):
                held[index].header = headers + index * sizeof(Header)
                header = header_of(held + index)
                held[index].key = take(&source, max(header.key_size, 0))
                held[index].size = max(header.value_size, 0)
                held[index].value = take(&source, held[index].size)
                if header.value_size < 0:
                    held[index].value = NULL
            finish(&source)
        return block_at(<Held*>space.data, space.size // sizeof(Held), (space, kept))

    def __len__(self):
        return self.count

    def __getitem__(self, place):
        cdef Py_ssize_t start, stop, step
        if type(place) is not slice:
            start = place
            return self.message(check_index(start + self.count if start < 0 else start, self.count))
        start, stop, step = place.indices(self.count)
        if step != 1:
            return [self.message(start) for start in range(start, stop, step)]
        return block_at(self.held + start, max(stop - start, 0), self.owner)

    def __iter__(self):
        cdef Py_ssize_t index
        return iter([self.message(index) for index in range(self.count)])

    cdef inline BlockMessage message(self, Py_ssize_t index):
        cdef BlockMessage message = BlockMessage.__new__(BlockMessage)
        message.held, message.header, message.owner = self.held[index], header_of(self.held + index), self.owner
        return message


cdef MessageBlock block_at(Held* held, Py_ssize_t count, object owner):
    cdef MessageBlock block = MessageBlock.__new__(MessageBlock)
    block.held, block.count, block.owner = held, count, owner
    return block


@cython.final
@cython.no_gc
@cython.internal
cdef class BlockMessage:
    cdef Held held  # copies, so that a message which no block has made is merely empty
    cdef Header header
    cdef object owner

    def key(self):
        cdef int32_t size = self.header.key_size
        return None if size < 0 else PyBytes_FromStringAndSize(<const char*>self.held.key, size)

    def value(self):
        return value_in(&self.held)

    def offset(self):
        return self.header.offset

    def timestamp(self):
        return self.header.time_kind, self.header.millis


cdef MessageBlock with_values(object messages):
    """A block as it is. Of other messages, one with only their values, whose headers must not be read."""
    if type(messages) is MessageBlock:
        return <MessageBlock>messages
    cdef tuple kept = tuple(values_of(messages))
    cdef Output space = new_output()
    cdef Held* held = <Held*>space.claim(len(kept) * sizeof(Held))
    cdef Py_ssize_t index
    cdef bytes value
    for index in range(len(kept)):
        value = kept[index]
        held[index] = Held(NULL, NULL, NULL, 0) if value is None else Held(NULL, NULL, value, len(value))
    return block_at(held, len(kept), (space, kept))


def values_of(messages):
    cdef Py_ssize_t index
    if type(messages) is not MessageBlock:
        return [message.value() for message in messages]
    return [value_in((<MessageBlock>messages).held + index) for index in range(len(messages))]


def value_sizes(messages):
    cdef MessageBlock block = with_values(messages)
    cdef Py_ssize_t index, total = 0, most = 0
    for index in range(block.count):
        total, most = total + block.held[index].size, max(most, block.held[index].size)
    return total, most


def log_times(messages):
    cdef Py_ssize_t index
    if type(messages) is not MessageBlock:
        return [message.timestamp()[1] * 1_000 for message in messages]
    return [<object>header_of((<MessageBlock>messages).held + index).millis * 1_000 for index in range(len(messages))]
