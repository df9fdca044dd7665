# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Moves records into and out of confluent-kafka's own librdkafka, a batch a call. bulk.py has the reasons.

It uses only librdkafka's public interface. It is also a plugin for it, which is how it learns a client's handle.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym

include "../data/_header.pxi"

cdef extern from *:
    """
    static int (*add_on_new)(void*, const char*, int (*)(void*, const void*, void*, char*, size_t), void*);
    static __thread void* newest_client;

    static int on_new(void* client, const void* conf, void* opaque, char* error, size_t size) {
        newest_client = client;
        return 0;
    }

    __attribute__((visibility("default"))) int conf_init(void* conf, void** opaque, char* error, size_t size) {
        return add_on_new ? add_on_new(conf, "pipeline", on_new, NULL) : 0;
    }
    """
    void* add_on_new
    void* newest_client
    void prefetch "__builtin_prefetch" (const void* at) noexcept nogil


cdef struct Record:  # rd_kafka_message_t
    int error
    void* topic
    int32_t partition
    void* value
    size_t value_size
    void* key
    size_t key_size
    int64_t offset
    void* private


cdef struct Library:
    void* add_on_new
    void* (*queue_new)(void* client) noexcept nogil
    void* (*queue_get_partition)(void* client, const char* topic, int32_t partition) noexcept nogil
    void (*queue_forward)(void* source, void* destination) noexcept nogil
    void (*queue_destroy)(void* queue) noexcept nogil
    Py_ssize_t (*consume_batch_queue)(void* queue, int millis, Record** records, size_t most) noexcept nogil
    int64_t (*message_timestamp)(const Record* record, int32_t* kind) noexcept nogil
    const char* (*message_errstr)(const Record* record) noexcept nogil
    void (*message_destroy)(Record* record) noexcept nogil
    void* (*topic_new)(void* client, const char* name, void* conf) noexcept nogil
    const char* (*topic_name)(const void* topic) noexcept nogil
    void (*topic_destroy)(void* topic) noexcept nogil
    int (*produce_batch)(void* topic, int32_t partition, int flags, Record* records, int count) noexcept nogil


_IN_THAT_ORDER = (
    b"conf_interceptor_add_on_new queue_new queue_get_partition queue_forward queue_destroy consume_batch_queue "
    b"message_timestamp message_errstr message_destroy topic_new topic_name topic_destroy produce_batch"
).split()
cdef Library rd

cdef enum:
    COPY = 2  # RD_KAFKA_MSG_F_COPY
    AT_ONCE = 1024
    MOST_LANES = 64
    AHEAD = 4  # how many records before their turn bytes are asked into the CPU's cache


def bind(bytes path not None):
    """Find the functions in whichever librdkafka the module at that path uses. Returns whether all are there."""
    global add_on_new
    cdef void* module = dlopen(path, RTLD_NOW)
    cdef void** functions = <void**>&rd
    cdef Py_ssize_t at
    for at, name in enumerate(_IN_THAT_ORDER):
        name = b"rd_kafka_" + name
        functions[at] = NULL if module == NULL else dlsym(module, name)
        if functions[at] == NULL:
            return False
    add_on_new = rd.add_on_new
    return True


cdef inline void ask_for(const void* at, size_t size) noexcept nogil:
    cdef size_t line
    for line in range(0, min(size, 512), 64):
        prefetch(<const char*>at + line)


cdef bytes block_of(Record** records, Py_ssize_t count):
    cdef Py_ssize_t at, size = 4 + count * sizeof(Header)
    cdef Header header
    cdef Record* record
    for at in range(count):
        size += records[at].key_size + records[at].value_size
    cdef bytes block = PyBytes_FromStringAndSize(NULL, size)
    cdef char* headers = PyBytes_AS_STRING(block) + 4
    cdef char* out = headers + count * sizeof(Header)
    for at in range(4):
        PyBytes_AS_STRING(block)[at] = <char>(count >> 8 * at)
    for at in range(count):
        if at + AHEAD < count:
            ask_for(records[at + AHEAD].value, records[at + AHEAD].value_size)
        record = records[at]
        header.offset, header.millis = record.offset, rd.message_timestamp(record, &header.time_kind)
        header.key_size = -1 if record.key == NULL else <int32_t>record.key_size
        header.value_size, header.unused = -1 if record.value == NULL else <int32_t>record.value_size, 0
        memcpy(headers + at * sizeof(Header), &header, sizeof(Header))
        if header.key_size > 0:
            memcpy(out, record.key, record.key_size)
            out += record.key_size
        if header.value_size > 0:
            memcpy(out, record.value, record.value_size)
            out += record.value_size
    return block[: out - PyBytes_AS_STRING(block)]


cdef list runs_of(Record** records, Py_ssize_t count):
    cdef list runs = []
    cdef Py_ssize_t start = 0, end
    cdef Record* first
    while start < count:
        first, end = records[start], start + 1
        topic = None if first.topic == NULL else rd.topic_name(first.topic).decode()
        if first.error:
            content = first.error, rd.message_errstr(first).decode(errors="replace")
        else:
            while end < count and not records[end].error:
                if records[end].topic != first.topic or records[end].partition != first.partition:
                    break
                end += 1
            content = block_of(records + start, end - start)
        runs.append((topic, first.partition, first.offset, records[end - 1].offset, content))
        start = end
    return runs


@cython.final
@cython.no_gc_clear
cdef class Handle:
    cdef void* handle  # NULL once released
    cdef void* queues[MOST_LANES]
    cdef readonly int lanes
    cdef readonly object client

    def __cinit__(self, make):
        global newest_client
        newest_client = NULL
        self.client = make()
        self.handle = newest_client

    def __dealloc__(self):
        self.let_go()

    def __bool__(self):
        return self.handle != NULL

    cdef void let_go(self) noexcept:
        while self.lanes:
            self.lanes -= 1
            rd.queue_destroy(self.queues[self.lanes])
        self.handle = NULL

    def release(self):
        self.let_go()

    cdef void* usable(self) except NULL:
        if self.handle == NULL:
            raise RuntimeError("the client is closed")
        return self.handle

    cdef void* queue_of(self, int lane) except NULL:
        if not 0 <= lane < MOST_LANES:
            raise ValueError("there is no such lane")
        while self.lanes <= lane:
            self.queues[self.lanes] = rd.queue_new(self.usable())
            self.lanes += 1
        return self.queues[lane]

    def divert(self, str topic not None, int32_t partition, int lane):
        cdef void* ours = self.queue_of(lane)
        cdef bytes name = topic.encode()
        cdef void* theirs = rd.queue_get_partition(self.handle, name, partition)
        if theirs != NULL:
            rd.queue_forward(theirs, ours)
            rd.queue_destroy(theirs)

    def take(self, int lane, Py_ssize_t most, int millis):
        cdef void* queue = self.queue_of(lane)
        cdef Record* records[AT_ONCE]
        cdef Py_ssize_t count, at
        with nogil:
            count = max(rd.consume_batch_queue(queue, millis, records, max(min(most, AT_ONCE), 1)), 0)
        try:
            return count, runs_of(records, count)
        finally:
            for at in range(count):
                rd.message_destroy(records[at])

    def produce(self, str topic not None, int32_t partition, list keys not None, list values not None):
        cdef Py_ssize_t count = len(values), at, queued
        cdef bytes name = topic.encode(), key, value
        cdef void* found = NULL
        if len(keys) != count or count >> 31:
            raise ValueError("there must be a key for each value")
        cdef Record* records = <Record*>PyMem_Calloc(count + 1, sizeof(Record))
        if records == NULL:
            raise MemoryError()
        try:
            for at in range(count):
                key, value = keys[at], values[at]
                if key is not None:
                    records[at].key, records[at].key_size = PyBytes_AS_STRING(key), len(key)
                if value is not None:
                    records[at].value, records[at].value_size = PyBytes_AS_STRING(value), len(value)
            found = rd.topic_new(self.usable(), name, NULL)
            if found == NULL:
                return 0, 0
            queued = rd.produce_batch(found, partition, COPY, records, count)
            for at in range(queued):
                if records[at].error:
                    return queued, records[at].error
            return queued, 0
        finally:
            if found != NULL:
                rd.topic_destroy(found)
            PyMem_Free(records)
