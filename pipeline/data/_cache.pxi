# The cache in front of local state. dataflow/state/cache.py says what it does, and has the same in Python.
# Entries lie one after another in a buffer, so there is no object to count, collect or free for each.

from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from libc.stdlib cimport calloc, free, qsort, realloc
from libc.string cimport memset


cdef extern from *:
    void prefetch "__builtin_prefetch" (const void* at) noexcept nogil


cdef struct CacheEntry:  # its key follows, and then room for its value
    uint64_t owner
    uint32_t key_size, room
    int64_t value_size  # or ABSENT_VALUE, or UNKEPT_VALUE


cdef enum:
    ABSENT_VALUE = -1
    UNKEPT_VALUE = -2  # only the backend has it. The entry hides any older one
    LARGEST_WRITTEN = 1024
    KEYS_AHEAD = 8


cdef struct CacheSlot:
    uint32_t hash, place  # in eights of bytes, from 1. 0 is a free slot


cdef struct Generation:
    uint8_t* data
    CacheSlot* slots  # a power of two of them, never more than half in use
    size_t size, capacity, count, slot_count


cdef inline bytes only_bytes(object value):
    if type(value) is not bytes:
        raise TypeError(f"state holds bytes, not {type(value).__name__}")
    return <bytes>value


cdef inline uint64_t mixed_hash(uint64_t owner, uint64_t code) noexcept:
    cdef uint64_t mixed = (code + owner) * 0x9E3779B97F4A7C15ULL
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93ULL
    return mixed ^ mixed >> 32


cdef inline uint64_t owned_hash(uint64_t owner, bytes key) except? 0:
    return mixed_hash(owner, hash(key))


cdef inline CacheEntry* entry_in(Generation* held, CacheSlot* slot) noexcept:
    return <CacheEntry*>(held.data + (<size_t>slot.place - 1) * 8)


cdef inline CacheSlot* slot_of(Generation* held, uint64_t owner, const void* key, size_t size, uint32_t code) noexcept:
    """The key's slot, or the free one that it would take. There must be slots."""
    cdef size_t mask = held.slot_count - 1, at = code & mask
    cdef CacheEntry* entry
    while held.slots[at].place:
        if held.slots[at].hash == code:
            entry = entry_in(held, held.slots + at)
            if entry.owner == owner and entry.key_size == size and not memcmp(entry + 1, key, size):
                break
        at = (at + 1) & mask
    return held.slots + at


cdef inline CacheEntry* entry_of(Generation* held, uint64_t owner, const void* key, size_t size, uint32_t code) noexcept:
    if not held.count:
        return NULL
    cdef CacheSlot* slot = slot_of(held, owner, key, size, code)
    return entry_in(held, slot) if slot.place else NULL


cdef int make_room(Generation* held, size_t size) except -1:
    """For one more entry of that size."""
    cdef size_t count, old, at
    cdef void* grown
    if held.size + size > held.capacity:
        grown = realloc(held.data, 2 * (held.size + size))
        if grown == NULL:
            raise MemoryError()
        held.data, held.capacity = <uint8_t*>grown, 2 * (held.size + size)
    if 2 * held.count >= held.slot_count:
        count = max(2 * held.slot_count, 8)
        grown = calloc(count, sizeof(CacheSlot))
        if grown == NULL:
            raise MemoryError()
        for old in range(held.slot_count):
            if held.slots[old].place:
                at = held.slots[old].hash & (count - 1)
                while (<CacheSlot*>grown)[at].place:
                    at = (at + 1) & (count - 1)
                (<CacheSlot*>grown)[at] = held.slots[old]
        free(held.slots)
        held.slots, held.slot_count = <CacheSlot*>grown, count
    return 0


cdef inline size_t entry_size(size_t content) noexcept:
    return (sizeof(CacheEntry) + content + 7) // 8 * 8


cdef CacheEntry* new_entry(
    Generation* held, uint64_t owner, const void* key, size_t key_size, uint32_t code, size_t size
) except NULL:
    """It takes the place of any that the key has. `size` is from `entry_size`."""
    make_room(held, size)
    cdef CacheSlot* slot = slot_of(held, owner, key, key_size, code)
    held.count += not slot.place
    slot.hash, slot.place = code, held.size // 8 + 1
    held.size += size
    cdef CacheEntry* entry = entry_in(held, slot)
    entry.owner, entry.key_size, entry.room = owner, key_size, size - sizeof(CacheEntry) - key_size
    memcpy(entry + 1, key, key_size)
    return entry


cdef inline uint64_t filter_bits(uint64_t code) noexcept:
    return 1ULL << (code & 63) | 1ULL << (code >> 6 & 63) | 1ULL << (code >> 12 & 63) | 1ULL << (code >> 18 & 63)


cdef extern from "Python.h" nogil:
    const char* bytes_at "PyBytes_AS_STRING" (PyObject*)
    Py_ssize_t bytes_size "PyBytes_GET_SIZE" (PyObject*)


cdef inline int compare_bytes(PyObject* one, PyObject* other) noexcept nogil:
    cdef Py_ssize_t size = bytes_size(one), other_size = bytes_size(other)
    cdef int order = memcmp(bytes_at(one), bytes_at(other), min(size, other_size))
    return order if order else (size > other_size) - (size < other_size)


@cython.final
cdef class Cache:
    cdef Generation newer, older
    cdef uint64_t* words  # a Bloom filter, in which a key has four bits of one word
    cdef size_t word_count, noted, half
    cdef readonly Py_ssize_t limit, lapses

    def __cinit__(self, Py_ssize_t limit):
        self.limit = limit = min(max(limit, 0), <Py_ssize_t>1 << 34)  # a slot's `place` has 32 bits
        self.word_count, self.half = limit // 128, (limit - limit // 16) // 2
        if self.word_count:
            self.words = <uint64_t*>calloc(self.word_count, 8)
            if self.words == NULL:
                raise MemoryError()

    def __dealloc__(self):
        free(self.words)
        free(self.newer.data)
        free(self.newer.slots)
        free(self.older.data)
        free(self.older.slots)

    @property
    def size(self):
        cdef size_t slots = self.newer.slot_count + self.older.slot_count
        return self.newer.size + self.older.size + slots * sizeof(CacheSlot) + self.word_count * 8

    cdef inline uint64_t* word(self, uint64_t code) noexcept:
        return self.words + ((code >> 32) * self.word_count >> 32)

    cdef inline void mark(self, uint64_t code) noexcept:
        cdef uint64_t bits = filter_bits(code)
        if self.word_count and self.word(code)[0] & bits != bits:
            self.word(code)[0] |= bits
            self.noted += 1
            if self.noted > 16 * self.word_count:
                memset(self.words, 0, self.word_count * 8)
                self.noted, self.lapses = 0, self.lapses + 1

    cdef void turn(self) noexcept:
        self.newer, self.older = self.older, self.newer
        self.newer.size = self.newer.count = 0
        if self.newer.slots != NULL:
            memset(self.newer.slots, 0, self.newer.slot_count * sizeof(CacheSlot))

    cdef int put(self, uint64_t owner, bytes key, bytes value, uint32_t code, bint written) except -1:
        cdef size_t key_size = PyBytes_GET_SIZE(key), room = 0 if value is None else PyBytes_GET_SIZE(value)
        cdef Generation* held = &self.newer
        cdef CacheEntry* entry = entry_of(held, owner, <const char*>key, key_size, code)
        cdef size_t size, slots
        cdef int64_t value_size = ABSENT_VALUE if value is None else room
        if written and room > LARGEST_WRITTEN and (entry == NULL or entry.room < room):
            room, value_size = 0, UNKEPT_VALUE
        if entry == NULL or entry.room < room:
            # A value that has grown is likely to grow again.
            size = entry_size(key_size + room + (0 if entry == NULL else room // 4))
            slots = held.slot_count * (2 if 2 * held.count >= held.slot_count else 1)
            if size > min(self.half, <size_t>INT32_MAX):  # nor may its last value stay
                self.turn()
                self.turn()
                return 0
            if held.size + size + slots * sizeof(CacheSlot) > self.half:
                self.turn()
            entry = new_entry(held, owner, <const char*>key, key_size, code, size)
        entry.value_size = value_size
        if room:
            memcpy(<char*>(entry + 1) + key_size, PyBytes_AS_STRING(value), room)
        return 0

    cdef int expect(self, uint64_t owner, key) except -1:
        """Each key misses the CPU's cache twice, and the misses of several can overlap."""
        cdef uint64_t code = owned_hash(owner, only_bytes(key))
        prefetch(self.word(code))
        prefetch(self.newer.slots + (<uint32_t>code & (self.newer.slot_count - 1) if self.newer.count else 0))
        return 0

    def keep(self, uint64_t owner, dict entries not None, bint written=False):
        cdef uint64_t code
        cdef Py_ssize_t ahead = 0, lead = 0
        cdef PyObject* coming
        cdef PyObject* its_value
        if not self.limit:
            return
        for key, value in entries.items():
            while lead < KEYS_AHEAD and PyDict_Next(entries, &ahead, &coming, &its_value):
                self.expect(owner, <object>coming)
                prefetch(its_value)
                lead += 1
            lead -= 1
            code = owned_hash(owner, only_bytes(key))
            if value is not None:
                only_bytes(value)
                self.mark(code)
            self.put(owner, <bytes>key, <bytes>value, <uint32_t>code, written)

    def note(self, uint64_t owner, list keys not None):
        for key in keys:
            self.mark(owned_hash(owner, only_bytes(key)))

    def find(self, uint64_t owner, list keys not None, dict staged not None, bytes noted_below not None):
        cdef list found = [], unknown = []
        cdef PyObject* written
        cdef CacheEntry* entry
        cdef uint64_t code
        for key in keys:
            if len(found) + KEYS_AHEAD < len(keys):
                self.expect(owner, keys[len(found) + KEYS_AHEAD])
            written = PyDict_GetItemWithError(staged, only_bytes(key))
            if written != NULL:
                found.append(<object>written)
                continue
            code = owned_hash(owner, <bytes>key)
            if self.word_count and compare_bytes(<PyObject*>key, <PyObject*>noted_below) < 0:
                if self.word(code)[0] & filter_bits(code) != filter_bits(code):
                    found.append(None)
                    continue
            entry = entry_of(&self.newer, owner, bytes_at(<PyObject*>key), len(<bytes>key), <uint32_t>code)
            if entry == NULL:
                entry = entry_of(&self.older, owner, bytes_at(<PyObject*>key), len(<bytes>key), <uint32_t>code)
            if entry == NULL or entry.value_size == UNKEPT_VALUE:
                unknown.append(len(found))
            if entry == NULL or entry.value_size < 0:
                found.append(None)
            else:
                found.append(PyBytes_FromStringAndSize(<char*>(entry + 1) + entry.key_size, entry.value_size))
        return found, unknown
