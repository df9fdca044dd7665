"""Turning rows into what a database stores, and back.

Every kind has one spelling as text, the same for equal values, so that it can serve in a key. A database
replaces it for the kinds that it stores natively. An encoder raises ValueError for what it cannot store.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime, time
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from functools import partial
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from pipeline.sinks.contract import Key, SinkError, Table, Writes
from pipeline.sinks.layout import HIDDEN_KEY, Column, Layout

Convert: TypeAlias = Callable[[Any], Any]
Codec: TypeAlias = Callable[[Column], Convert]

_EXACT = Context(prec=MAX_PREC)
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_UNSTORABLE = (ValueError, ArithmeticError)


def int64(value: int) -> int:
    if -(2**63) <= value < 2**63:
        return value
    raise ValueError("the number does not fit in 64 bits")


def float_text(value: float) -> str:
    text = repr(float(value))
    return _NOT_FINITE.get(text, text)


def unicode_text(value: str) -> str:
    if not value.isascii():
        value.encode()  # Raises for half of a surrogate pair.
    return value


def _decimal_text(column: Column, value: Decimal) -> str:
    if not value.is_finite():
        raise ValueError(f"{value} is not a finite number")
    if column.precision is None:
        exact = value.normalize(_EXACT)
    else:
        scale = column.scale or 0
        if value and value.adjusted() >= column.precision - scale:
            raise ValueError(f"{value} is too large for {column.type}")
        exact = value.quantize(Decimal((0, (1,), -scale)), context=_EXACT)
        if exact != value:
            raise ValueError(f"{value} has too many decimal places for {column.type}")
    return format(exact or exact.copy_abs(), "f")


def _datetime_text(value: datetime) -> str:
    """Always with microseconds: text of one width sorts as the times do."""
    if value.tzinfo is None:
        raise ValueError("the time has no time zone")
    return value.astimezone(UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def _spell_out_floats(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else float_text(value)
    if isinstance(value, dict):
        return {name: _spell_out_floats(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_floats(item) for item in value]
    return value


def _json_text(value: Any) -> str:
    encoded = msgspec.json.encode(value)
    if b"null" in encoded:  # JSON has no NaN or infinity, and msgspec writes null for them.
        encoded = msgspec.json.encode(_spell_out_floats(msgspec.to_builtins(value)))
    return encoded.decode()


_TO_TEXT: dict[str, Convert] = {
    "bool": lambda value: "true" if value else "false",
    "int": lambda value: str(int64(value)),
    "float": float_text,
    "str": unicode_text,
    "bytes": bytes.hex,
    "datetime": _datetime_text,
    "date": date.isoformat,
    "time": lambda value: value.isoformat(timespec="microseconds"),
    "uuid": str,
    "enum": lambda value: str(value.value) if isinstance(value, Enum) else value,
    "json": _json_text,
}
_FROM_TEXT: dict[str, Convert] = {
    "bool": lambda text: text == "true",
    "int": int,
    "float": float,
    "str": str,
    "bytes": bytes.fromhex,
    "decimal": Decimal,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "uuid": UUID,
    "enum": str,
    "json": msgspec.json.decode,
}


def to_text(column: Column) -> Convert:
    return partial(_decimal_text, column) if column.kind == "decimal" else _TO_TEXT[column.kind]


def from_text(column: Column) -> Convert:
    return _FROM_TEXT[column.kind]


def encode_rows(
    table: Table, layout: Layout, writes: Writes, codec: Codec
) -> tuple[dict[int, tuple[Any, ...]], dict[int, str]]:
    """The storable rows, in the order of the layout's columns, and the reason for each other, by index."""
    reasons: dict[int, str] = {}
    columns = []
    for column in layout.columns:
        name, encode = column.name, codec(column)
        if name in table.type.fields:
            values = [getattr(row, name) for row in writes.rows]
        else:
            values = list(writes.keys) if name == HIDDEN_KEY else [None] * len(writes.rows)
        for index, value in enumerate(values):
            if value is not None:
                try:
                    values[index] = encode(value)
                except _UNSTORABLE as error:
                    reasons.setdefault(index, f"column {name!r}: {error}")
        columns.append(values)
    rows = dict(enumerate(zip(*columns, strict=True)))
    for index in reasons:
        del rows[index]
    return rows, reasons


def encode_keys(layout: Layout, keys: Iterable[Key], codec: Codec) -> list[tuple[Any, ...]]:
    """Leaves out the keys that cannot be stored, since no row has them."""
    encoders = [codec(column) for column in layout.key_columns]
    encoded = []
    for key in keys:
        pairs = list(zip(encoders, (key,) if isinstance(key, bytes) else key, strict=True))
        try:
            encoded.append(tuple([encode(value) for encode, value in pairs]))
        except _UNSTORABLE:
            continue
    return encoded


def row_reader(table: Table, layout: Layout, codec: Codec) -> Callable[[Sequence[Any]], dict[str, Any]]:
    """A function from stored values, in the order of the layout's columns, to a row of the table's type."""
    fields = table.type.fields
    wanted = [(at, c.name, codec(c)) for at, c in enumerate(layout.columns) if c.name in fields]

    def read(stored: Sequence[Any]) -> dict[str, Any]:
        row: dict[str, Any] = dict.fromkeys(fields)
        for at, name, decode in wanted:
            if stored[at] is not None:
                try:
                    row[name] = decode(stored[at])
                except (*_UNSTORABLE, TypeError, msgspec.DecodeError) as error:
                    raise SinkError(
                        f"Column {name!r} of table {table.name!r} holds {stored[at]!r:.80}, which pipeline "
                        f"did not write ({error}). Correct it, or drop the table so that it is rebuilt."
                    ) from error
        return row

    return read
