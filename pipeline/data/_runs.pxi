# The loops of a join. dataflow/joins/runs.py says what each does, and has the same in Python.

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdlib cimport qsort


cdef struct RunItem:
    const uint8_t* at
    Py_ssize_t size
    int64_t weight


@cython.final
@cython.freelist(4)
cdef class ParsedRun:
    cdef bytes owner
    cdef Output space
    cdef RunItem* item
    cdef Py_ssize_t count
    cdef int64_t number


cdef ParsedRun parse_run(bytes data):
    cdef ParsedRun run = ParsedRun.__new__(ParsedRun)
    cdef Input source
    cdef RunItem item
    start_input(&source, data, 0)
    run.owner, run.space, run.number = data, new_output(), get_long(&source)
    while source.at < source.end:
        item.weight = get_long(&source)
        item.size = get_long(&source)
        item.at = take(&source, item.size)
        run.space.put(&item, sizeof(RunItem))
        run.count += 1
    run.item = <RunItem*>run.space.data
    return run


cdef inline int put_run_item(Output out, RunItem* item, int64_t weight) except -1:
    if weight:
        out.put_long(weight)
        out.put_sized(item.at, item.size)
    return 0


cdef inline int64_t add_checked(int64_t one, int64_t other) except? -1:
    if (one > INT64_MAX - other) if other > 0 else (one < INT64_MIN - other):
        raise OverflowError("a weight is longer than 64 bits")
    return one + other


cdef int compare_items(const RunItem* one, const RunItem* other) noexcept nogil:
    cdef int order = memcmp(one.at, other.at, min(one.size, other.size))
    return order if order else (one.size > other.size) - (one.size < other.size)


cdef int compare_stably(const void* first, const void* second) noexcept nogil:
    cdef const RunItem* one = <const RunItem*>first
    cdef const RunItem* other = <const RunItem*>second
    cdef int order = compare_items(one, other)
    return order if order else (one.at > other.at) - (one.at < other.at)


cdef ParsedRun parse_merged(bytes data):
    """Items that cancel stay, with a weight of 0."""
    cdef ParsedRun run = parse_run(data)
    cdef Py_ssize_t at, last = 0
    if run.count > 1:
        qsort(run.item, run.count, sizeof(RunItem), compare_stably)
        for at in range(1, run.count):
            if compare_items(&run.item[last], &run.item[at]):
                last += 1
                run.item[last] = run.item[at]
            else:
                run.item[last].weight = add_checked(run.item[last].weight, run.item[at].weight)
        run.count = last + 1
    return run


def write_run(int64_t number, items, weights):
    cdef Output out = new_output()
    cdef bytes item
    out.put_long(number)
    for item, weight in zip(items, weights, strict=True):
        out.put_long(weight)
        out.put_long(len(item))
        out.put_raw(item)
    return out.value()


def read_run(bytes data not None):
    cdef ParsedRun run = parse_run(data)
    cdef Py_ssize_t at
    items = [item_row(&run.item[at], 0) for at in range(run.count)]
    return run.number, items, [run.item[at].weight for at in range(run.count)]


def run_length(bytes data not None):
    return parse_run(data).count


cdef int extend_run(dict runs, bytes key, Output out) except -1:
    found = runs.get(key)
    if found is None:
        found = runs[key] = bytearray(1)
    cdef bytearray run = found
    cdef Py_ssize_t size = len(run)
    if PyByteArray_Resize(run, size + out.size) < 0:
        raise MemoryError()
    memcpy(PyByteArray_AS_STRING(run) + size, out.data, out.size)
    out.clear()
    return 0


@cython.boundscheck(True)
def extend_runs(dict runs not None, list keys not None, list places, list rows not None, list weights not None):
    cdef Output out = new_output()
    cdef bytes key, last = None, row, place = b""
    cdef Py_ssize_t at, count = len(keys)
    if len(rows) != count or len(weights) != count or (places and len(places) != count):
        raise ValueError("the columns differ in length")
    for at in range(count):
        key, row = keys[at], rows[at]
        if places:
            place = places[at]
        if at and key != last:
            extend_run(runs, last, out)
        last = key
        out.put_long(weights[at])
        out.put_long(len(place) + len(row))
        out.put_raw(place)
        out.put_raw(row)
    if count:
        extend_run(runs, last, out)


def merged(bytes data not None):
    cdef ParsedRun run = parse_merged(data)
    cdef Output out = new_output()
    cdef Py_ssize_t at
    out.put_long(0)
    for at in range(run.count):
        put_run_item(out, &run.item[at], run.item[at].weight)
    return out.value()


def merge_pack(bytes pack, bytes changes not None, int64_t earned, Py_ssize_t most_rows, Py_ssize_t most_bytes):
    cdef ParsedRun held = parse_run(pack or b"\0"), given
    cdef Output body = new_output(), live = new_output(), head = new_output()
    cdef Py_ssize_t at, next = 0, count = 0
    cdef int64_t old, new, unmatched = 0
    cdef RunItem* item
    cdef int order = 0
    if held.number < 0:
        return None
    for at in range(1, held.count):
        if compare_items(&held.item[at - 1], &held.item[at]) >= 0:
            raise DecodeError("a pack is out of order")
    given, at = parse_merged(changes), 0
    body.claim(10 + len(changes) + len(held.owner))  # so that it need not grow
    body.size = 10  # for the credit
    live.put_long(0)
    while at < held.count or next < given.count:
        if at == held.count or next == given.count:
            order = 1 if at == held.count else -1
        else:
            order = compare_items(&held.item[at], &given.item[next])
        old = new = 0
        if order <= 0:
            item, at = &held.item[at], at + 1
            old = new = item.weight
        if order >= 0:
            item, next = &given.item[next], next + 1
            new = add_checked(old, item.weight)
            if new < min(old, 0):
                unmatched = add_checked(add_checked(unmatched, min(old, 0) - (new + 1)), 1)
            put_run_item(live, item, max(new, 0) - max(old, 0))
        put_run_item(body, item, new)
        count += new != 0
    new = add_checked(held.number, add_checked(earned, len(changes) - (body.size - 10)))
    if new < 0 or count > most_rows or body.size - 10 > most_bytes:
        return None
    head.put_long(new)
    at = 10 - head.size
    memcpy(body.data + at, head.data, head.size)
    pack = PyBytes_FromStringAndSize(<const char*>body.data + at, body.size - at) if count else None
    return pack, live.value(), unmatched


cdef inline bytes item_row(RunItem* item, Py_ssize_t width):
    return PyBytes_FromStringAndSize(<const char*>item.at + width, item.size - width)


cdef inline uint64_t item_place(RunItem* item) noexcept:
    cdef uint64_t place = 0
    cdef int at
    for at in range(1, 9):
        place = place << 8 | item.at[at]
    return place


cdef inline int compare_gap(uint64_t ours, uint64_t theirs, int64_t gap) noexcept:
    """The sign of `ours - theirs - gap`, which may not fit in 64 bits."""
    cdef uint64_t one = ours - theirs, other = <uint64_t>gap
    if (ours < theirs) != (gap < 0):
        return 1 if gap < 0 else -1
    return (one > other) - (one < other)


cdef Py_ssize_t count_before(ParsedRun run, RunItem* other, int64_t gap, int sign) noexcept:
    """How many items lie less than `gap` after another, or with a `sign` of 1, no more than that."""
    cdef Py_ssize_t low = 0, high = run.count, middle
    cdef uint64_t theirs = item_place(other)
    while low < high:
        middle = (low + high) // 2
        if compare_gap(item_place(&run.item[middle]), theirs, gap) < sign:
            low = middle + 1
        else:
            high = middle
    return low


cdef ParsedRun parse_placed(bytes data, Py_ssize_t width):
    cdef ParsedRun run = parse_run(data)
    cdef Py_ssize_t at
    for at in range(run.count):
        if run.item[at].size < width:
            raise DecodeError("an item has no place")
    return run


def pair_runs(bytes ours, bytes theirs, tuple reach, start, into, Py_ssize_t room, Py_ssize_t room_bytes):
    cdef Py_ssize_t width = 9 if reach is not None else 0, first, skip, at, index, begin, end, size = 0
    cdef ParsedRun run = parse_placed(ours, width), others = parse_placed(theirs, width)
    cdef list our_side, their_side, products, rows = [None] * run.count
    cdef RunItem* other
    (first, skip), (our_side, their_side, products) = start, into
    low, high = reach if width else (None, None)
    for at in range(max(first, 0), others.count):
        other, partner = &others.item[at], None
        if other.weight > 0:
            begin = 0 if low is None else count_before(run, other, low, 0)
            end = run.count if high is None else count_before(run, other, high, 1)
            for index in range(max(begin, skip), end):
                if room <= 0 or size > room_bytes:
                    return at, index, size
                if rows[index] is None:
                    rows[index] = item_row(&run.item[index], width)
                if partner is None:
                    partner = item_row(other, width)
                weight = <object>run.item[index].weight
                our_side.append(rows[index])
                their_side.append(partner)
                products.append(weight if other.weight == 1 else weight * other.weight)
                room -= 1
                size += run.item[index].size + other.size - 2 * width
        skip = 0
    return -1, 0, size


def rows_once(list rows not None):
    cdef list once = [], indexes = []
    cdef bytes row, last = None
    index = -1
    for row in rows:
        if row and row is not last:
            last, index = row, len(once)
            once.append(row)
        indexes.append(index if row else -1)
    return once, indexes
