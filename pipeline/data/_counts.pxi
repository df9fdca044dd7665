# Changes to multisets. dataflow/aggregates/counts.py says what each part does, and has the same in Python.

cdef extern from *:
    """
    #define hash_memory(at, size) PyHash_GetFuncDef()->hash(at, size)
    """
    Py_ssize_t hash_memory(const void* at, Py_ssize_t size)


cdef inline bint next_entry(Input* source, RunItem* entry) except -1:
    if source.at == source.end:
        return False
    entry.size = get_long(source)
    entry.at = take(source, entry.size)
    if not entry.size:
        raise DecodeError("a multiset's entry is empty")
    entry.weight = get_long(source)
    return True


cdef inline int put_entry(Output out, RunItem* entry, int64_t weight) except -1:
    if weight:
        out.put_sized(entry.at, entry.size)
        out.put_long(weight)
    return 0


def counts_in(bytes change not None):
    cdef Input source
    cdef RunItem entry
    cdef dict counts = {}
    start_input(&source, change, 0)
    while next_entry(&source, &entry):
        counts[entry.at[: entry.size]] = entry.weight
    return counts


def change_of(dict counts not None):
    cdef Output out = new_output()
    cdef RunItem entry
    for each, weight in counts.items():
        entry.at, entry.size = <bytes>only_bytes(each), len(<bytes>each)
        put_entry(out, &entry, weight)
    return out.value()


def entries_in(list changes not None):
    cdef Input source
    cdef RunItem entry
    cdef Py_ssize_t count = 0
    for change in changes:
        start_input(&source, change, 0)
        while next_entry(&source, &entry):
            count += 1
    return count


def halved(bytes change not None):
    cdef Input source
    cdef RunItem entry
    cdef Py_ssize_t _, size
    start_input(&source, change, 0)
    for _ in range(<Py_ssize_t>entries_in([change]) // 2):
        next_entry(&source, &entry)
    size = len(change) - (source.end - source.at)
    return change[:size], change[size:]


@cython.final
cdef class Counts:
    """A table like the cache's. An entry's owner is its slot and index, and its value's size is its weight."""

    cdef Generation held

    def __dealloc__(self):
        free(self.held.data)
        free(self.held.slots)

    def __len__(self):
        return self.held.count

    cdef int add(self, uint32_t slot, uint8_t tag, const void* value, size_t size, int64_t weight) except -1:
        cdef uint64_t owner = <uint64_t>slot << 8 | tag
        cdef uint32_t code = mixed_hash(owner, hash_memory(value, size))
        cdef CacheEntry* entry = entry_of(&self.held, owner, value, size, code)
        if entry == NULL:
            if (self.held.size + size) >> 31:
                raise MemoryError()
            entry = new_entry(&self.held, owner, value, size, code, entry_size(size))
            entry.value_size = 0
        entry.value_size = add_checked(entry.value_size, weight)
        return 0

    @cython.boundscheck(True)
    def add_values(self, list slots not None, uint8_t tag, list keys not None, list weights, where):
        cdef Py_ssize_t index
        cdef bytes key
        where = sized_vector(where, len(slots))
        for index in range(len(slots)):
            if is_chosen(where, index) and keys[index] is not None and not is_null_key(keys[index]):
                key = keys[index]
                self.add(slots[index], tag, <const char*>key, len(key), 1 if weights is None else weights[index])

    def add_changes(self, list slots not None, list changes not None):
        cdef Input source
        cdef RunItem entry
        cdef uint32_t slot
        for slot, change in zip(slots, changes, strict=True):
            start_input(&source, change, 0)
            while next_entry(&source, &entry):
                self.add(slot, entry.at[0], entry.at + 1, entry.size - 1, entry.weight)

    cdef inline CacheEntry* following(self, size_t* at) noexcept:
        cdef CacheEntry* entry = <CacheEntry*>(self.held.data + at[0])
        at[0] += entry_size(entry.key_size)
        return entry

    def changes(self, uint32_t groups):
        """Each group gets room for the most that its entries could take, and is then cut out of that."""
        cdef Output places = new_output(), space = new_output()
        cdef size_t* starts = <size_t*>places.claim((2 * <size_t>groups + 1) * sizeof(size_t))
        cdef size_t* ends = starts + groups + 1
        cdef size_t at = 0, slot
        cdef CacheEntry* entry
        cdef uint8_t* out
        memset(starts, 0, places.size)
        while at < self.held.size:
            entry = self.following(&at)
            starts[check_index(entry.owner >> 8, groups) + 1] += entry.key_size + 21
        for slot in range(groups):
            ends[slot] = starts[slot]
            starts[slot + 1] += starts[slot]
        space.claim(starts[groups])
        at = 0
        while at < self.held.size:
            entry = self.following(&at)
            if entry.value_size:
                out = place_long(space.data + ends[entry.owner >> 8], entry.key_size + 1)
                out[0] = <uint8_t>entry.owner
                memcpy(out + 1, entry + 1, entry.key_size)
                ends[entry.owner >> 8] = place_long(out + 1 + entry.key_size, entry.value_size) - space.data
        return [space.data[starts[slot] : ends[slot]] for slot in range(groups)]
