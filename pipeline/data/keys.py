"""Kafka keys, and the partitions that they go to.

A key of one field is what Java's serializer for that type writes, and is placed as Java places it, so a
producer in any language can agree with ours. docs/wire-format.md specifies the rest.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipeline.data import native
from pipeline.data.batch import Batch
from pipeline.data.binary import Cursor
from pipeline.data.codec import row_codec
from pipeline.data.columns import project
from pipeline.data.fields import FieldType
from pipeline.data.native import or_compiled
from pipeline.data.ordered import OrderedCodec
from pipeline.data.parts import KeyParts
from pipeline.data.rows import body_start
from pipeline.data.scalars import DecodeError, Scalar, canonical_float, wrong
from pipeline.data.types import RecordType
from pipeline.data.vectors import Vector, zipped
from pipeline.errors import DefinitionError

__all__ = ["KeyCodec", "OrderedCodec", "Placement", "murmur2_partitions"]

_LONG, _DOUBLE, _LENGTH = struct.Struct(">q"), struct.Struct(">d"), struct.Struct(">i")
_NULL = _LENGTH.pack(-1)


class KeyCodec:
    """The key on the wire. A value is a bare scalar for one field and a tuple for several."""

    def __init__(self, types: Sequence[FieldType], names: Sequence[str] = ()) -> None:
        self._parts = KeyParts(types, names)
        self.types = self._parts.types
        self._bare = len(self.types) == 1 and not self.types[0].nullable
        self._kind = self.types[0].kind if self._bare else ""
        self._kinds: list[str] = [type.kind for type in self.types]
        self._nullable = [type.nullable for type in self.types]

    def encode(self, value: Any) -> bytes:
        """Raises RowError if the value does not fit."""
        if self._kind == "str" and type(value) is str and value.isascii():
            return value.encode()
        if self._kind == "int" and type(value) is int and value.bit_length() < 64:
            return _LONG.pack(value)
        parts = self._parts.write(value, _write)
        if self._bare:
            return parts[0] or b""
        return b"".join([_NULL if part is None else _LENGTH.pack(len(part)) + part for part in parts])

    def encode_many(self, values: Iterable[Any]) -> list[bytes]:
        return _wire_keys(values, self._kinds, self._nullable, self.encode)

    def encode_vectors(self, vectors: Sequence[Vector], size: int) -> list[bytes]:
        found = native.compiled.bare_keys(vectors[0], self._kind) if native.AVAILABLE and self._bare else None
        return self.encode_many(zipped(vectors, size)) if found is None else found

    def decode(self, data: bytes) -> Any:
        """Raises DecodeError unless `encode` could have written these very bytes."""
        try:
            if self._kind == "str":
                return data.decode()
            parts = [data] if self._bare else self._split(data)
            fields = zip(self.types, self._parts.rules, parts, strict=True)
            value = self._parts.join(
                [None if part is None else _read(t, rules, part) for t, rules, part in fields]
            )
            # A second spelling of one key would be placed and compacted apart from the first.
            if self.encode(value) == data:
                return value
        except (ValueError, struct.error):
            pass
        raise DecodeError(
            f"A key of {len(data)} bytes is not the encoding of ({', '.join(map(str, self.types))})."
        )

    def _split(self, data: bytes) -> list[bytes | None]:
        cursor = Cursor(data)
        lengths = (_LENGTH.unpack(cursor.take(4))[0] for _ in self.types)
        return [None if length == -1 else cursor.take(length) for length in lengths]


@or_compiled
def _wire_keys(
    values: Iterable[Any], kinds: list[str], nullable: list[bool], encode: Callable[[Any], bytes]
) -> list[bytes]:
    return list(map(encode, values))


def _write(type: FieldType, rules: Scalar, value: Any) -> bytes:
    raw = rules.lower(value)
    match type.kind:
        case "enum":
            return type.symbols[int(raw)].encode()
        case "bool":
            return bytes([raw])
        case "float":
            return _DOUBLE.pack(raw)
    data: bytes = raw if rules.raw == "bytes" else _LONG.pack(raw)
    return data


def _read(type: FieldType, rules: Scalar, data: bytes) -> Any:
    match type.kind:
        case "enum":
            return rules.lift(type.symbols.index(data.decode()))
        case "bool":
            return data == b"\1"
        case "float":
            [number] = _DOUBLE.unpack(data)
            return canonical_float(number)
    return rules.lift(data if rules.raw == "bytes" else _LONG.unpack(data)[0])


def murmur2_partitions(keys: list[bytes], partitions: int, start: int = 0) -> list[int]:
    """The partition of each key, as Kafka's Java producer chooses it. A key is its bytes from `start` on."""
    if partitions < 1:
        raise ValueError(f"a topic has at least one partition, not {partitions}")
    return _murmur2_partitions(keys, partitions, start)


@or_compiled
def _murmur2_partitions(keys: list[bytes], partitions: int, start: int) -> list[int]:
    return [(_murmur2(key[start:]) & 0x7FFFFFFF) % partitions for key in keys]


def _murmur2(key: bytes) -> int:
    multiplier, mask = 0x5BD1E995, 0xFFFFFFFF
    whole = len(key) & ~3
    state = 0x9747B28C ^ len(key)
    for (word,) in struct.iter_unpack("<I", key[:whole]):
        word = word * multiplier & mask
        state = (state * multiplier ^ (word ^ word >> 24) * multiplier) & mask
    if whole < len(key):
        state = (state ^ int.from_bytes(key[whole:], "little")) * multiplier & mask
    state = (state ^ state >> 13) * multiplier & mask
    return state ^ state >> 15


class Placement:
    """The Kafka key and the partition of each row of a type."""

    def __init__(self, record_type: RecordType) -> None:
        self.record_type = record_type
        self._key_fields = record_type.primary_key or record_type.partition_by
        self.keyed = bool(self._key_fields)
        self._key = self._codec(self._key_fields)
        self._route_fields = record_type.partition_by or self._key_fields
        self._route = self._codec(self._route_fields)
        self._rows = row_codec(record_type)

    def keys(self, rows: Sequence[Any]) -> list[bytes] | list[None]:
        """The primary key of each row; without one its `partition_by` fields; without those, None."""
        if not self._key_fields:
            return [None] * len(rows)
        return self._key.encode_many(self._values(rows, self._key_fields))

    def key(self, value: Any) -> bytes:
        """The Kafka key for a value of the primary key."""
        if not self.record_type.primary_key:
            raise DefinitionError(
                f"{self.record_type.name} has no primary key, so a row cannot be named by key. Give the type "
                "a primary_key, or retract the whole row."
            )
        return self._key.encode(value)

    def partitions(self, rows: Sequence[Any], keys: Sequence[Any], count: int) -> list[int]:
        """Where each row goes. `keys` is what `keys(rows)` returned."""
        if not self._key_fields:
            # The whole row decides, so that its retraction comes to the same partition.
            return murmur2_partitions(self._rows.encode_many(rows), count)
        if self._route_fields != self._key_fields:
            keys = self._route.encode_many(self._values(rows, self._route_fields))
        return murmur2_partitions(list(keys), count)

    def place(
        self, batch: Batch, packed: list[bytes], count: int
    ) -> tuple[Sequence[bytes | None], list[int]]:
        """The key and the partition of each row of a batch that is not empty, and has been packed."""
        if not self._key_fields:
            return [None] * len(packed), murmur2_partitions(packed, count, body_start(packed[0]))
        keys = routes = self._key.encode_vectors(list(map(batch.vector, self._key_fields)), len(batch))
        if self._route_fields != self._key_fields:
            routes = self._route.encode_vectors(list(map(batch.vector, self._route_fields)), len(batch))
        return keys, murmur2_partitions(routes, count)

    def partition_of_key(self, key: bytes, count: int) -> int:
        """Where the rows with this Kafka key go."""
        if self._route_fields != self._key_fields:
            values = dict(zip(self._key_fields, self._key.decode(key), strict=True))
            key = self._route.encode(KeyParts.join([values[name] for name in self._route_fields]))
        return murmur2_partitions([key], count)[0]

    def _codec(self, names: tuple[str, ...]) -> KeyCodec:
        owner = self.record_type
        return KeyCodec([owner.fields[name] for name in names], [f"{owner.name}.{name}" for name in names])

    def _values(self, rows: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
        cls = self.record_type.cls
        if set(map(type, rows)) != {cls}:
            for row in rows:
                if type(row) is not cls:
                    raise wrong(cls.__name__, row).error(self.record_type.name)
        return project(list(rows), names)
