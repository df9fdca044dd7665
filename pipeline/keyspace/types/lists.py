"""A list has an element for each slot from its head up to its tail. An edit's extent is (head, tail).

Unlike an index, a slot stays the same when something is pushed or popped. `number` is the slot, and the
subkey is the slot plus 2^63 as 8 bytes, which sorts alike. Each op carries the extent that it finds, and is a
push, a pop or a replacement.
"""

from typing import Any

from pipeline.keyspace.errors import Gap, shown
from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp

_BIAS = 1 << 63


def slot_of(subkey: bytes) -> int:
    return int.from_bytes(subkey) - _BIAS


def _subkey(slot: int) -> bytes:
    return (slot + _BIAS).to_bytes(8)


def apply(key: Key, edit: Edit) -> None:
    head, tail = edit.extent or (key.header.head, key.header.tail)
    if key.header.head < key.header.tail and (head >= key.header.tail or tail <= key.header.head):
        key.create(edit.type, edit.version)
    held = key.header
    if held.head == held.tail:
        held.head = held.tail = head
    while held.head < head:
        key.remove(_subkey(held.head), held.head)
        held.head += 1
        key.pause()
    while held.tail > tail:
        key.remove(_subkey(held.tail - 1), held.tail - 1)
        held.tail -= 1
        key.pause()

    before_head = []
    for subkey, value in edit.puts:
        slot = slot_of(subkey)
        if head <= slot < held.head:
            before_head.append((slot, value))
        elif held.head <= slot <= held.tail and slot < tail:
            key.put(subkey, value, number=slot)
            held.tail = max(held.tail, slot + 1)
            key.pause()
    while before_head and before_head[-1][0] == held.head - 1:
        slot, value = before_head.pop()
        key.put(_subkey(slot), value, number=slot)
        held.head = slot
        key.pause()
    # A snapshot has nothing better to offer. It may hold what is left of a list that has expired.
    if (held.head, held.tail) != (head, tail) and not edit.whole:
        raise Gap(f"list {shown(key.name)} has elements that were never seen")


def describe(op: KeyOp) -> dict[str, Any]:
    return {"slot": op.number, "value": op.value, "head": op.head, "tail": op.tail}
