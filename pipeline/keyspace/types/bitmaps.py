"""A bitmap has an element for each segment that was written, and an extent: its length in bytes.

`number` is a segment's offset in bytes, and the subkey is that in decimal. Bit 0 is a byte's highest, and
bytes in no segment are zero. The extent only grows, and its op comes before any segment that needs the room.
"""

from typing import Any

from pipeline.keyspace.key import Edit, Key, Rebuild
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    length = key.header.tail if edit.extent is None else edit.extent
    if length < key.header.tail or next(iter(edit.removes), None) is not None:
        raise Rebuild
    if length > key.header.tail:
        key.put(b"", number=length, part="extent")
        key.header.tail = length
    for subkey, segment in edit.puts:
        if (offset := int(subkey)) < length and segment:
            key.put(subkey, segment[: length - offset], number=offset)
            key.pause()


def describe(op: KeyOp) -> dict[str, Any]:
    if op.part == "extent":
        return {"length": op.number}
    return {"offset": op.number, "hex": op.value and op.value.hex()}
