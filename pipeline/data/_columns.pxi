# The loops that run once a record. columns.py says what each does, and has the same in Python.

cdef extern from *:
    """
    #define type_of(thing) ((PyObject*)Py_TYPE(thing))
    """
    PyObject* type_of(object thing)


cdef struct Slot:
    PyObject* cls
    Py_ssize_t offset


cdef Slot find_slot(list rows, str field) except *:
    """Where the first row's class keeps the field, so that its other instances need no look-up."""
    cdef Slot slot
    slot.cls, slot.offset = NULL, 0
    for row in rows:
        if row is not None:
            descriptor = getattr(type(row), field, None)
            if type(descriptor) is MemberDescriptorType and hasattr(row, "__struct_fields__"):
                if isinstance(row, descriptor.__objclass__) and field in row.__struct_fields__:
                    slot.cls, slot.offset = type_of(row), slot_offset(descriptor)
            break
    return slot


cdef inline object field_of(object row, Slot* slot, str field):
    cdef PyObject* value
    if type_of(row) == slot.cls:
        value = (<PyObject**>(<char*><PyObject*>row + slot.offset))[0]
        if value != NULL:
            return <object>value
    return getattr(row, field)


def column(list rows not None, str field not None):
    cdef Slot slot = find_slot(rows, field)
    return [field_of(row, &slot, field) for row in rows]


def longest(list values not None):
    cdef Py_ssize_t most = 0
    for value in values:
        if value is not None:
            most = max(most, len(value))
    return most


def sizes(dict entries not None):
    cdef Py_ssize_t total = 0, most = 0, size
    for key, value in entries.items():
        size = len(key) + (0 if value is None else len(value))
        total += size
        most = max(most, size)
    return total, most


cdef inline int add_weight(dict counts, item, weight) except -1:
    held = counts.get(item)
    total = weight if held is None else held + weight
    if total:
        counts[item] = total
    elif held is not None:
        del counts[item]
    return 0


def consolidate(dict into not None, items, weights):
    for item, weight in zip(items, weights):
        add_weight(into, item, weight)


def consolidate_by(dict into not None, keys, items, weights):
    for key, item, weight in zip(keys, items, weights):
        counts = into.get(key)
        if counts is None:
            counts = into[key] = {}
        add_weight(<dict?>counts, item, weight)
