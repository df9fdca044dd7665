# The loops of a commit that run once a record or an entry. writes.py has the same in Python.

cdef extern from *:
    """
    #ifdef __GLIBC__
    #include <malloc.h>
    #define stop_trimming(most) (mallopt(M_TRIM_THRESHOLD, most), mallopt(M_MMAP_THRESHOLD, (most) * 2 / 3))
    #else
    #define stop_trimming(most)
    #endif
    """
    void stop_trimming(int most)
    ctypedef struct PyObjectArenaAllocator:
        void* ctx
        void* (*alloc)(void*, size_t) noexcept
        void (*free)(void*, void*, size_t) noexcept
    void PyObject_GetArenaAllocator(PyObjectArenaAllocator*)
    void PyObject_SetArenaAllocator(PyObjectArenaAllocator*)


cdef enum:
    RECORD_OVERHEAD = 16


@cython.final
cdef class Filling:
    """A partition's batches, of which the last may have room."""

    cdef list batches, keys, values
    cdef Py_ssize_t size


def in_batches(records, Py_ssize_t most_bytes):
    cdef dict found = {}, topics = {}, of_topic = None
    cdef Filling filling
    cdef Py_ssize_t size
    last = None
    for topic, partition, key, value in records:
        if topic is not last or of_topic is None:
            last, of_topic = topic, topics.setdefault(topic, {})
        filling = of_topic.get(partition)
        if filling is None:
            filling = of_topic[partition] = Filling()
            filling.batches = found[topic, partition] = []
        size = (0 if key is None else len(key)) + (0 if value is None else len(value)) + RECORD_OVERHEAD
        if filling.keys is None or filling.size + size > most_bytes:
            filling.keys, filling.values, filling.size = [], [], 0
            filling.batches.append((filling.keys, filling.values))
        filling.keys.append(key)
        filling.values.append(value)
        filling.size += size
    return found


cdef struct Write:
    PyObject* key
    PyObject* value


cdef int compare_writes(const void* one, const void* other) noexcept nogil:
    return compare_bytes((<Write*>one).key, (<Write*>other).key)


def write_in_order(changes, bytes prefix not None, put, delete):
    cdef dict entries = dict(changes)  # which holds them, whatever the calls do
    cdef Py_ssize_t count = 0, index
    cdef Write* writes = <Write*>PyMem_Malloc((len(entries) + 1) * sizeof(Write))
    if writes == NULL:
        raise MemoryError()
    try:
        for key, value in entries.items():
            only_bytes(key)
            writes[count].key, writes[count].value = <PyObject*>key, <PyObject*>value
            count += 1
        qsort(writes, count, sizeof(Write), compare_writes)
        for index in range(count):
            key, value = prefix + <bytes>writes[index].key, <object>writes[index].value
            if value is None:
                delete(key)
            else:
                put(key, value)
    finally:
        PyMem_Free(writes)


cdef enum:
    ARENA_BYTES = 1 << 20  # Python takes memory for small objects in pieces of this size
    SPARE_ARENAS = 48

cdef PyObjectArenaAllocator system_arenas
cdef void* spare_arenas[SPARE_ARENAS]
cdef int spare_count = 0


cdef void* take_arena(void* context, size_t size) noexcept:
    global spare_count
    if size != ARENA_BYTES or not spare_count:
        return system_arenas.alloc(context, size)
    spare_count -= 1
    return spare_arenas[spare_count]


cdef void give_arena(void* context, void* arena, size_t size) noexcept:
    global spare_count
    if size != ARENA_BYTES or spare_count == SPARE_ARENAS:
        system_arenas.free(context, arena, size)
    else:
        spare_arenas[spare_count] = arena
        spare_count += 1


def reuse_freed_memory():
    cdef PyObjectArenaAllocator ours
    if system_arenas.alloc == NULL:
        stop_trimming(SPARE_ARENAS * ARENA_BYTES)
        PyObject_GetArenaAllocator(&system_arenas)
        ours.ctx, ours.alloc, ours.free = system_arenas.ctx, take_arena, give_arena
        PyObject_SetArenaAllocator(&ours)
