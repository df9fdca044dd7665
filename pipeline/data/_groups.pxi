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
    cdef Output rest = new_output()
    cdef Input source
    cdef RunItem entry
    for group, change in zip(groups, changes):
        summaries = group.summaries
        start_input(&source, change, 0)
        rest.clear()
        while next_entry(&source, &entry):
            if entry.at[0] not in winners:
                put_entry(rest, &entry, entry.weight)
            elif entry.weight > 0:
                summary = summaries[entry.at[0]]
                widen_ends(summary, <const char*>entry.at + 1, entry.size - 1)
                summary.distinct = summary.distinct or 1
        rests.append(rest.value())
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


@cython.boundscheck(True)
cdef inline int count_distinct(tuple summaries, int tag, int64_t more) except -1:
    if more:
        summaries[tag].distinct += more
    return 0


def merge_block(
    bytes block not None, bytes change not None, tuple summaries not None, dict unordered not None, list gone not None
):
    cdef Input source, ahead
    cdef Output out = new_output(), space = new_output()
    cdef RunItem held
    cdef RunItem* entry
    cdef const uint8_t* kept
    cdef int64_t old, new, distinct = 0
    cdef int order, tag = -1
    cdef bint counted = False
    start_input(&source, change, 0)
    while next_entry(&source, &held):
        space.put(&held, sizeof(RunItem))
    qsort(space.data, space.size // sizeof(RunItem), sizeof(RunItem), compare_stably)
    start_input(&source, block, 0)
    if not take_prefix(&source, BLOCK):
        raise DecodeError("a block of values is of a later version")
    out.put_raw(BLOCK)
    lacking, entry = 0, <RunItem*>space.data
    while <uint8_t*>entry < space.data + space.size:
        old, kept, order, ahead = 0, source.at, -1, source
        while order < 0 and next_entry(&ahead, &held):
            order = compare_items(&held, entry)
            if order < 0:
                source = ahead
        out.put(kept, source.at - kept)
        if order == 0:
            old, source = held.weight, ahead
        new = add_checked(old, entry.weight)
        put_entry(out, entry, new)
        if entry.at[0] != tag:
            count_distinct(summaries, tag, distinct)
            tag, distinct, counted = entry.at[0], 0, entry.at[0] in unordered
        if counted and old >= 0 and new >= 0:
            distinct += (new > 0) - (old > 0)
        elif old <= 0 or new <= 0:
            lacking += note_count(summaries, entry.at[: entry.size], old, new, unordered, gone)
        entry += 1
    count_distinct(summaries, tag, distinct)
    out.put(source.at, source.end - source.at)
    return out.value(), lacking


def into_buckets(bytes prefix not None, bytes change not None, dict homes not None):
    cdef dict slots = {}
    cdef Counts counts = Counts()
    cdef Output key = new_output(), rest = new_output()
    cdef Input source
    cdef RunItem entry
    start_input(&source, change, 0)
    while next_entry(&source, &entry):
        home = homes.get(entry.at[0])
        if home is None or entry.size < 2:
            put_entry(rest, &entry, entry.weight)
            continue
        key.clear()
        key.put_raw(prefix)
        key.put_byte(home)
        key.put(entry.at + 1, entry.size - 2)
        key.put_byte(entry.at[entry.size - 1] & 0xF0)
        slot = slots.setdefault(key.value(), len(slots))
        counts.add(slot, entry.at[0], entry.at + entry.size - 1, 1, entry.weight)
    return dict(zip(slots, counts.changes(len(slots)))), rest.value()
