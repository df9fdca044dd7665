"""A stream has an element for each entry, and an extent, which it keeps even with no entries.

An id is 16 bytes: its two halves, big-endian. An entry's subkey is its id, and its value is its names and
values in turn, each after a 4-byte length. Entries are put in the order of their ids.
"""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from pipeline.keyspace.cells import sized, unsized
from pipeline.keyspace.key import Edit, Key, Rebuild
from pipeline.keyspace.ops import KeyOp

_ID, _EXTENT = struct.Struct(">QQ"), struct.Struct(">16s16sQ")


class Extent(NamedTuple):
    """The cell has the length as its `number`, and the rest as its value."""

    length: int
    last_id: bytes
    max_deleted_id: bytes
    entries_added: int


def extent_of(op: KeyOp) -> Extent:
    return Extent(op.number or 0, *_EXTENT.unpack(op.value or b""))


def id_text(id: bytes) -> str:
    return "{}-{}".format(*_ID.unpack(id))


def pack_fields(fields: Iterable[bytes]) -> bytes:
    return b"".join(map(sized, fields))


def unpack_fields(value: bytes) -> list[bytes]:
    fields, position = [], 0
    while position < len(value):
        field, position = unsized(value, position)
        fields.append(field)
    return fields


def apply(key: Key, edit: Edit) -> None:
    header, extent = key.header, edit.extent
    if extent is not None and extent.last_id < header.last:
        raise Rebuild
    for id, fields in edit.puts:
        if id > header.last:
            key.put(id, fields)
            header.last = id
            key.pause()
        elif key.value(id) != fields:
            raise Rebuild
    for id in edit.removes:
        key.remove(id)
        key.pause()
    if extent is not None:
        key.put(b"", _EXTENT.pack(*extent[1:]), number=extent.length, part="extent")
        header.last = max(header.last, extent.last_id)


def describe(op: KeyOp) -> dict[str, Any]:
    if op.part == "extent":
        extent = extent_of(op)
        ids = {"last_id": id_text(extent.last_id), "max_deleted_id": id_text(extent.max_deleted_id)}
        return extent._asdict() | ids
    if op.value is None or op.pieces > 1:
        return {"id": id_text(op.subkey), "value": op.value}
    return {"id": id_text(op.subkey), "fields": unpack_fields(op.value)}
