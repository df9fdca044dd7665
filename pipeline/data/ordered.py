"""Keys for state, whose bytes sort as their values do, and of which none is the start of another.

A field is 00 for None, or else 01 and then:

    int, date, time, datetime   8 bytes, big-endian, with the sign bit flipped
    float                       the 8 IEEE bytes, the sign bit flipped, or all bits if negative
    bool                        00 or 01
    str, enum, bytes            the bytes with each 00 written 00 01, then 00 00
    UUID                        its 16 bytes
    Decimal                     01 for zero; else 02, exponent, digits and 00, or 00 and those inverted
"""

import struct
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from pipeline.data import native
from pipeline.data.binary import Cursor
from pipeline.data.fields import FieldType
from pipeline.data.parts import KeyParts
from pipeline.data.scalars import DecodeError, Misfit, Scalar, canonical_float
from pipeline.data.vectors import Vector, zipped

_SIGN, _ALL = 1 << 63, (1 << 64) - 1
_EXPONENT_BIAS = 1 << 15
INVERT = bytes(range(255, -1, -1))


class OrderedCodec:
    """None sorts first and NaN last; -0.0 is 0.0; enums sort by their text. Encoding raises RowError."""

    def __init__(self, types: Sequence[FieldType], names: Sequence[str] = ()) -> None:
        self._parts = KeyParts(types, names)
        self.types = self._parts.types
        self._fast = None
        if native.AVAILABLE:
            kinds, nullable = [type.kind for type in types], [type.nullable for type in types]
            self._fast = fast = native.compiled.Ordered(kinds, nullable, self._encode, self._decode)
            # Bound straight to the instance: these run once a key, and a Python frame would double the cost.
            for method in ("encode", "decode", "encode_many", "decode_many"):
                setattr(self, method, getattr(fast, method))

    def encode(self, value: Any) -> bytes:
        return self._encode(value)

    def decode(self, data: bytes) -> Any:
        return self._decode(data)

    def encode_many(self, values: Iterable[Any]) -> list[bytes]:
        return [self._encode(value) for value in values]

    def encode_vectors(self, vectors: Sequence[Vector], size: int) -> list[bytes]:
        """The key of each of `size` rows, from a vector for each field."""
        if self._fast and (keys := native.compiled.ordered_vectors(self._fast, vectors, size)) is not None:
            return keys
        return self.encode_many(zipped(vectors, size))

    def encode_turned(self, vectors: Sequence[Vector], size: int, turns: bytes) -> list[bytes]:
        """For each field, `turns` has 1 if it descends, and 2 more if its nulls are last."""
        if self._fast and (fast := native.compiled.ordered_vectors(self._fast, vectors, size, turns)):
            return fast
        keys = [b""] * size
        for codec, vector, turn in zip(self._each, vectors, turns, strict=True):
            parts = turned(codec.encode_vectors([vector], size), bool(turn & 1), bool(turn & 2))
            keys = [key + part for key, part in zip(keys, parts, strict=True)]
        return keys

    @cached_property
    def _each(self) -> list["OrderedCodec"]:
        return [OrderedCodec([type]) for type in self.types]

    def decode_many(self, datas: Iterable[bytes]) -> list[Any]:
        return [self._decode(data) for data in datas]

    def _encode(self, value: Any) -> bytes:
        return b"".join(b"\0" if part is None else b"\1" + part for part in self._parts.write(value, _write))

    def _decode(self, data: bytes) -> Any:
        cursor, values = Cursor(data), []
        try:
            for type, rules in zip(self.types, self._parts.rules, strict=True):
                tag = cursor.take(1)[0]
                if tag > 1 or not (tag or type.nullable):
                    raise DecodeError(f"a field is no {type}")
                values.append(_read(type, rules, cursor) if tag else None)
            cursor.finish()
        except (ValueError, ArithmeticError, Misfit) as error:
            raise DecodeError(f"A stored key is not ({', '.join(map(str, self.types))}): {error}.") from None
        return self._parts.join(values)


def turned(keys: Iterable[bytes], descending: bool, nulls_last: bool = False) -> list[bytes]:
    """Keys of one field each, spelled to sort in another order."""
    null, table = b"\xff" if nulls_last else b"\0", INVERT if descending else None
    return [null if key == b"\0" else key.translate(table) for key in keys]


def _write(type: FieldType, rules: Scalar, value: Any) -> bytes:
    raw = rules.lower(value)
    match type.kind:
        case "str" | "bytes" | "enum":
            data: bytes = type.symbols[raw].encode() if type.kind == "enum" else raw
            return data.replace(b"\0", b"\0\1") + b"\0\0"
        case "bool":
            return bytes([raw])
        case "float":
            bits = int.from_bytes(struct.pack(">d", raw))
            return (bits ^ (_ALL if bits & _SIGN else _SIGN)).to_bytes(8)
        case "uuid":
            return bytes(value.bytes)
        case "decimal":
            return _write_decimal(int.from_bytes(raw, signed=True), type.scale)
    return int(raw + _SIGN).to_bytes(8)


def _write_decimal(unscaled: int, scale: int) -> bytes:
    # The scale leaves no trace, so that decimals of two sizes can be joined.
    if not unscaled:
        return b"\1"
    digits = str(abs(unscaled))
    body = (len(digits) - scale + _EXPONENT_BIAS).to_bytes(2) + digits.rstrip("0").encode() + b"\0"
    return b"\2" + body if unscaled > 0 else b"\0" + body.translate(INVERT)


def _read(type: FieldType, rules: Scalar, cursor: Cursor) -> Any:
    match type.kind:
        case "str" | "bytes" | "enum":
            data = _until(cursor, b"\0\0").replace(b"\0\1", b"\0")
            return rules.lift(type.symbols.index(data.decode()) if type.kind == "enum" else data)
        case "bool":
            return cursor.take(1) != b"\0"
        case "float":
            bits = int.from_bytes(cursor.take(8))
            [number] = struct.unpack(">d", (bits ^ (_SIGN if bits & _SIGN else _ALL)).to_bytes(8))
            return canonical_float(number)
        case "uuid":
            return UUID(bytes=cursor.take(16))
        case "decimal":
            return rules.lift(rules.lower(_read_decimal(cursor)))
    return rules.lift(int.from_bytes(cursor.take(8)) - _SIGN)


def _read_decimal(cursor: Cursor) -> Decimal:
    sign = cursor.take(1)
    if sign == b"\1":
        return Decimal(0)
    negative = sign == b"\0"
    body = cursor.take(2) + _until(cursor, b"\xff" if negative else b"\0")
    if negative:
        body = body.translate(INVERT)
    exponent = int.from_bytes(body[:2]) - _EXPONENT_BIAS
    return Decimal(f"{'-' if negative else ''}0.{body[2:].decode()}E{exponent}")


def _until(cursor: Cursor, end: bytes) -> bytes:
    found = cursor.data.find(end, cursor.position)
    if found < 0:
        raise DecodeError("the data ends too soon")
    return cursor.take(found + len(end) - cursor.position)[: -len(end)]
