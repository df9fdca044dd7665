# The inner loops of aggregates. dataflow/aggregates/loops.py says what each does, and has the same in Python.

cdef bytes BLOCK = b"\x01"


cdef object sized_vector(object vector, Py_ssize_t size):
    return None if vector is None else checked_vectors([vector], 1, size)[0]


cdef inline bint is_chosen(object flags, Py_ssize_t index) except -1:
    """`flags` are from `sized_vector`."""
    if flags is None:
        return True
    if type(flags) is Cells:
        return (<Cells>flags).cell[index].at != NULL and (<Cells>flags).cell[index].number != 0
    return (<tuple>flags)[index]


cdef inline int compare_raw(const void* one, Py_ssize_t size, bytes other) noexcept:
    cdef Py_ssize_t other_size = PyBytes_GET_SIZE(other)
    return memcmp(one, PyBytes_AS_STRING(other), min(size, other_size)) or (size > other_size) - (size < other_size)


cdef inline bytes as_entry(object entry):
    if type(entry) is not bytes or not PyBytes_GET_SIZE(<bytes>entry):
        raise DecodeError("a multiset's entry is empty")
    return <bytes>entry


cdef inline uint8_t tag_of(bytes entry) noexcept:
    return <uint8_t>PyBytes_AS_STRING(entry)[0]


cdef inline bytes tagged(Output out, uint8_t tag, bytes value):
    out.clear()
    out.put_byte(tag)
    out.put_raw(value)
    return out.value()


cdef inline bint is_null_key(object value) noexcept:
    return type(value) is bytes and PyBytes_GET_SIZE(<bytes>value) == 1


@cython.boundscheck(True)
def number_groups(
    dict numbers not None, list known not None, list starts not None, list keys not None, list panes not None
):
    cdef list found = []
    cdef dict of_pane = None
    cdef Py_ssize_t index
    last = None
    for index in range(len(keys)):
        key, pane = keys[index], panes[index]
        if pane is not last or of_pane is None:
            last, of_pane = pane, numbers.get(pane)
            if of_pane is None:
                of_pane = numbers[pane] = {}
        number = of_pane.get(key)
        if number is None:
            number = of_pane[key] = len(known)
            known.append(key)
            starts.append(pane)
        found.append(number)
    return found


@cython.boundscheck(True)
def add_at(list totals not None, list slots not None, terms, list weights, where):
    cdef Py_ssize_t index, slot, size = len(slots)
    cdef bint bare = type(terms) is Cells and (<Cells>terms).kind == LONG
    terms, where = sized_vector(terms if bare else values(terms), size), sized_vector(where, size)
    for index in range(size):
        if not is_chosen(where, index):
            continue
        if bare:
            term = None if (<Cells>terms).cell[index].at == NULL else <object>(<Cells>terms).cell[index].number
        else:
            term = 1 if terms is None else (<tuple>terms)[index]
        if term is not None:
            slot = slots[index]
            totals[slot] = totals[slot] + (term if weights is None else term * weights[index])


cdef struct Tally:
    PyObject* key  # NULL if it is free
    Py_ssize_t slot
    int64_t weight


@cython.boundscheck(True)
cdef Py_ssize_t add_tally(list changes, Output out, uint8_t tag, Tally* tally) except? -2:
    if tally.key == NULL:
        return 0
    cdef dict counts = changes[tally.slot]
    cdef Py_ssize_t before = len(counts)
    add_weight(counts, tagged(out, tag, <bytes>tally.key), tally.weight)
    return len(counts) - before


@cython.boundscheck(True)
def count_at(list changes not None, list slots not None, uint8_t tag, keys, list weights, where):
    cdef Py_ssize_t index, slot, grown = 0
    cdef tuple kept = tuple(keys)
    cdef Output out = new_output()
    cdef Tally recent[256]  # so that a value which repeats goes into its dict once
    cdef Tally* tally
    cdef bytes key
    memset(recent, 0, sizeof(recent))
    where = sized_vector(where, len(slots))
    for index in range(len(slots)):
        if is_chosen(where, index) and not is_null_key(kept[index]):
            key, slot = as_entry(kept[index]), slots[index]
            # Python's hash differs between processes, and so would the order of the entries that are sent.
            tally = &recent[(murmur2(key, 0) + <size_t>slot) & 255]
            if tally.key == NULL or tally.slot != slot or compare_bytes(tally.key, <PyObject*>key):
                grown += add_tally(changes, out, tag, tally)
                tally[0] = Tally(<PyObject*>key, slot, 0)
            tally.weight = add_checked(tally.weight, 1 if weights is None else weights[index])
    for index in range(256):
        grown += add_tally(changes, out, tag, &recent[index])
    return grown


@cython.boundscheck(True)
def keep_best(list best not None, list slots not None, list keys not None, list weights, where, bint greatest):
    cdef Py_ssize_t index, slot
    cdef int order
    where = sized_vector(where, len(slots))
    for index in range(len(slots)):
        key = keys[index]
        if is_chosen(where, index) and not is_null_key(key) and (weights is None or weights[index] > 0):
            slot = slots[index]
            held = best[slot]
            if type(key) is bytes and type(held) is bytes:
                order = compare_raw(PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key), <bytes>held)
                if order > 0 if greatest else order < 0:
                    best[slot] = key
            elif held is None or (key > held if greatest else key < held):
                best[slot] = key


@cython.boundscheck(True)
def merge_at(list changes not None, list slots not None, list others not None):
    cdef Py_ssize_t index, slot, grown = 0
    cdef dict counts, other
    for index in range(len(slots)):
        slot, other = slots[index], others[index]
        if slot == len(changes):
            changes.append(other.copy())
            grown += len(other)
        else:
            counts = changes[slot]
            grown -= len(counts)
            for entry, weight in other.items():
                add_weight(counts, entry, weight)
            grown += len(counts)
    return grown


@cython.boundscheck(True)
def add_totals(list groups not None, list columns not None):
    cdef Py_ssize_t index, term, width = len(columns)
    cdef list empty = [], after = [None] * width
    cdef tuple before
    for index in range(len(groups)):
        group = groups[index]
        before = group.totals
        for term in range(width):
            after[term] = before[term] + (<list?>columns[term])[index]
        group.totals = tuple(after)
        if after[0] <= 0:
            empty.append(index)
    return empty


cdef inline int widen_ends(object summary, const char* value, Py_ssize_t size) except -1:
    cdef bytes least = summary.least, greatest = summary.greatest
    if not least or compare_raw(value, size, least) < 0:
        summary.least = PyBytes_FromStringAndSize(value, size)
    if not greatest or compare_raw(value, size, greatest) > 0:
        summary.greatest = PyBytes_FromStringAndSize(value, size)
    return 0


@cython.boundscheck(True)
def keep_winners(list groups not None, list changes not None, frozenset winners not None):
    cdef list rests = []
    cdef Py_ssize_t index
    cdef bytes entry
    for index in range(len(changes)):
        summaries, rest = groups[index].summaries, (<dict?>changes[index]).copy()
        for each, weight in (<dict>changes[index]).items():
            entry = as_entry(each)
            if tag_of(entry) in winners and rest.pop(entry) > 0:
                summary = summaries[tag_of(entry)]
                widen_ends(summary, PyBytes_AS_STRING(entry) + 1, PyBytes_GET_SIZE(entry) - 1)
                summary.distinct = summary.distinct or 1
        rests.append(rest)
    return rests


@cython.boundscheck(True)
cdef object note_count(tuple summaries, bytes entry, old, new, dict unordered, list gone):
    """Returns how many retractions found no value."""
    cdef bint was = old > 0, now = new > 0, owed = old < 0, owes = new < 0
    if was != now:
        summary = summaries[tag_of(entry)]
        summary.distinct += now - was
        if tag_of(entry) not in unordered:
            if now:
                widen_ends(summary, PyBytes_AS_STRING(entry) + 1, PyBytes_GET_SIZE(entry) - 1)
            else:
                gone.append(entry)
    if owed != owes:
        summaries[tag_of(entry)].negative += owes - owed
    return max(min(old, 0) - new, 0) if owes else 0


def summarize(tuple summaries not None, dict change not None, olds, list gone not None):
    cdef dict unordered = {}
    lacking = 0
    for entry, weight in change.items():
        old = next(olds)
        lacking += note_count(summaries, as_entry(entry), old, old + weight, unordered, gone)
    return lacking


cdef inline int open_block(Input* source, bytes block) except -1:
    start_input(source, block, 0)
    if not take_prefix(source, BLOCK):
        raise DecodeError("a block of values is of a later version")
    return 0


def counts_in(bytes block not None):
    cdef Input source
    cdef dict counts = {}
    open_block(&source, block)
    while source.at < source.end:
        entry = get_bytes(&source, get_long(&source))
        counts[entry] = get_long(&source)
    return counts


@cython.boundscheck(True)
cdef inline int count_distinct(tuple summaries, int tag, int64_t more) except -1:
    if more:
        summaries[tag].distinct += more
    return 0


def merge_block(
    bytes block not None, dict change not None, tuple summaries not None, dict unordered not None, list gone not None
):
    cdef Input source, ahead
    cdef Output out = new_output()
    cdef const uint8_t* held
    cdef const uint8_t* kept
    cdef int64_t size, count, old, new, distinct = 0
    cdef int order, tag = -1
    cdef bint counted = False
    cdef bytes entry
    open_block(&source, block)
    out.put_raw(BLOCK)
    lacking = 0
    for each in sorted(change):
        entry, old, kept, order = as_entry(each), 0, source.at, -1
        while order < 0 and source.at < source.end:
            ahead = source
            size = get_long(&ahead)
            held = take(&ahead, size)
            count, order = get_long(&ahead), compare_raw(held, size, entry)
            if order < 0:
                source = ahead
        out.put(kept, source.at - kept)
        if order == 0:
            old, source = count, ahead
        new = add_checked(old, change[entry])
        if new:
            out.put_sized(PyBytes_AS_STRING(entry), PyBytes_GET_SIZE(entry))
            out.put_long(new)
        if tag_of(entry) != tag:
            count_distinct(summaries, tag, distinct)
            tag, distinct, counted = tag_of(entry), 0, tag_of(entry) in unordered
        if counted and old >= 0 and new >= 0:
            distinct += (new > 0) - (old > 0)
        elif old <= 0 or new <= 0:
            lacking += note_count(summaries, entry, old, new, unordered, gone)
    count_distinct(summaries, tag, distinct)
    out.put(source.at, source.end - source.at)
    return out.value(), lacking


def into_buckets(bytes prefix not None, dict change not None, dict homes not None):
    cdef dict buckets = {}, rest = {}
    cdef Output out = new_output()
    cdef const char* data
    cdef Py_ssize_t size
    cdef bytes entry
    for each, weight in change.items():
        entry = as_entry(each)
        home, data, size = homes.get(tag_of(entry)), PyBytes_AS_STRING(entry), PyBytes_GET_SIZE(entry)
        if home is None or size < 2:
            rest[entry] = weight
            continue
        out.clear()
        out.put_raw(prefix)
        out.put_byte(home)
        out.put(data + 1, size - 2)
        out.put_byte(data[size - 1] & 0xF0)
        key = out.value()
        bucket = buckets.get(key)
        if bucket is None:
            bucket = buckets[key] = {}
        out.clear()
        out.put_byte(data[0])
        out.put_byte(data[size - 1])
        (<dict>bucket)[out.value()] = weight
    return buckets, rest
