"""The rules for single values: what each Avro type accepts, and the primitive that stands for it.

Every codec takes its refusals from here. The native one has short cuts for values that plainly fit, and
calls these functions for the rest, so the two cannot disagree about what is an error.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal, Inexact, InvalidOperation
from enum import Enum
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from pipeline.data.fields import MAX_PRECISION
from pipeline.errors import PipelineError, RowError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
MIN_MICROS, MAX_MICROS = -62_135_596_800_000_000, 253_402_300_799_999_999
BOXED: set[type] = set()
"""NumPy's classes that this process has met in rows."""
_LOCAL_EPOCH = datetime(1970, 1, 1)
_EPOCH_DAY = _LOCAL_EPOCH.toordinal()
_UUID_TEXT = re.compile(r"(?:urn:)?(?:uuid:)?\{?[0-9a-fA-F-]+\}?")


class DecodeError(PipelineError, ValueError):
    """Bytes are not what their schema says."""


class Misfit(Exception):
    """A value that its type refuses. Each enclosing record, list or map adds its step to the path."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""

    def within(self, step: str) -> "Misfit":
        self.path = step + self.path
        return self

    def error(self, name: str) -> RowError:
        return RowError(f"{name}{self.path}: {self.problem}.")


class Scalar(NamedTuple):
    """One Avro type with no parts."""

    kind: str
    """The logical type, if it is one that we know; else the Avro type."""
    raw: str
    """The Avro primitive that is written. Text counts as bytes, and a symbol as an int."""
    lower: Callable[[Any], Any]
    """From a value to its primitive. Raises Misfit."""
    lift: Callable[[Any], Any]
    """From a primitive to its value. Raises DecodeError."""


def wrong(expected: str, value: object) -> Misfit:
    # The value stays out of the message: it may be a secret, or very long.
    return Misfit(f"expected {expected}, got {'None' if value is None else type(value).__name__}")


def _same(value: Any) -> Any:
    return value


def _unboxed(value: Any) -> Any:
    """NumPy's numbers and booleans as Python's. Its times are left, since they would become numbers."""
    if getattr(getattr(value, "dtype", None), "kind", "") not in ("b", "i", "u", "f") or value.ndim:
        return value
    BOXED.add(type(value))
    return value.item()


def _instance(cls: type, name: str) -> Callable[[Any], Any]:
    def lower(value: Any) -> Any:
        if not isinstance(value := _unboxed(value), cls):
            raise wrong(name, value)
        return value

    return lower


def _integer(kind: str, bits: int) -> Scalar:
    limit = 1 << bits - 1

    def lower(value: Any) -> int:
        value = value if type(value) is int else _unboxed(value)
        if not isinstance(value, int) or isinstance(value, bool):
            raise wrong("int", value)
        if not -limit <= value < limit:
            raise Misfit(f"the number is out of range for {bits} bits")
        return int(value)

    def lift(number: int) -> int:
        if not -limit <= number < limit:
            raise DecodeError(f"a number is out of range for {bits} bits")
        return number

    return Scalar(kind, "long", lower, lift)


def canonical_float(number: float) -> float:
    """Both zeros are 0.0, and every NaN is one object, so that tuples and rows that hold it are equal."""
    return math.nan if math.isnan(number) else number + 0.0


def _real(kind: str, layout: str) -> Scalar:
    def lower(value: Any) -> float:
        value = value if type(value) is float else _unboxed(value)
        if not isinstance(value, float | int) or isinstance(value, bool):
            raise wrong("float", value)
        try:
            [number] = struct.unpack(layout, struct.pack(layout, float(value)))
        except OverflowError:
            raise Misfit("the number is out of range for a float") from None
        return canonical_float(number)

    return Scalar(kind, kind, lower, _same)


def utf8(value: Any) -> bytes:
    if not isinstance(value, str):
        raise wrong("str", value)
    try:
        return str.encode(value)
    except UnicodeEncodeError as error:
        raise Misfit(f"the text has a lone surrogate at position {error.start}") from None


def map_entries(value: Any) -> list[tuple[bytes, Any]]:
    """A map's entries in the order of their keys, so that equal maps make equal bytes."""
    if not isinstance(value, dict):
        raise wrong("dict", value)
    try:
        return sorted([(utf8(key), item) for key, item in value.items()], key=itemgetter(0))
    except Misfit as misfit:
        raise Misfit(f"in a key, {misfit.problem}") from None


def in_order(entries: dict[str, Any]) -> dict[str, Any]:
    """A map in the order that it is written in. Text sorts as its UTF-8 does."""
    return {key: entries[key] for key in sorted(entries)}


def text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise DecodeError("a string is not UTF-8") from None


def _lower_uuid(value: Any) -> bytes:
    if not isinstance(value, UUID):
        raise wrong("UUID", value)
    return str(value).encode()


def parse_uuid(text: str) -> UUID:
    """Raises ValueError. `UUID` alone reads a text with a space, `+` or `_` for a digit as another UUID."""
    if not _UUID_TEXT.fullmatch(text):
        raise ValueError("the text is not a UUID")
    return UUID(text)


def _lift_uuid(data: bytes) -> UUID:
    try:
        return parse_uuid(data.decode())
    except ValueError:
        raise DecodeError("a string is not a UUID") from None


def _lower_date(value: Any) -> int:
    if not isinstance(value, date) or isinstance(value, datetime):
        raise wrong("date", value)
    return value.toordinal() - _EPOCH_DAY


def _lift_date(days: int) -> date:
    if not 1 <= days + _EPOCH_DAY <= date.max.toordinal():
        raise DecodeError("a date is outside the years 1 to 9999")
    return date.fromordinal(days + _EPOCH_DAY)


def _in_units(micros: int, unit: int) -> int:
    if micros % unit:
        raise Misfit("the time is finer than the milliseconds that this field holds")
    return micros // unit


def _time(kind: str, unit: int) -> Scalar:
    def lower(value: Any) -> int:
        if not isinstance(value, time):
            raise wrong("time", value)
        if value.tzinfo is not None:
            raise Misfit("a time of day cannot have a time zone; use a datetime")
        seconds = (value.hour * 60 + value.minute) * 60 + value.second
        return _in_units(seconds * 1_000_000 + value.microsecond, unit)

    def lift(count: int) -> time:
        if not 0 <= count * unit < 86_400_000_000:
            raise DecodeError("a time of day is outside the day")
        return (_LOCAL_EPOCH + MICROSECOND * (count * unit)).time()

    return Scalar(kind, "long", lower, lift)


def _timestamp(kind: str, unit: int, epoch: datetime) -> Scalar:
    def lower(value: Any) -> int:
        if not isinstance(value, datetime):
            raise wrong("datetime", value)
        if (value.utcoffset() is None) != (epoch.tzinfo is None):
            raise Misfit(
                "the datetime is naive; give it a time zone, such as tzinfo=UTC"
                if epoch.tzinfo
                else "a local timestamp cannot have a time zone"
            )
        micros = (value - epoch) // MICROSECOND
        if not MIN_MICROS <= micros <= MAX_MICROS:
            raise Misfit("the datetime is outside the years 1 to 9999 in UTC")
        return _in_units(micros, unit)

    def lift(count: int) -> datetime:
        if not MIN_MICROS <= count * unit <= MAX_MICROS:
            raise DecodeError("a timestamp is outside the years 1 to 9999")
        return epoch + MICROSECOND * (count * unit)

    return Scalar(kind, "long", lower, lift)


def decimal(precision: int, scale: int, size: int | None = None) -> Scalar:
    """A decimal as the two's complement of its digits: in `size` bytes, or else in as few as possible."""
    # A context of our own, since the thread's may round to fewer digits.
    context = Context(prec=precision, traps=[Inexact, InvalidOperation])
    quantum, limit = Decimal(f"1E-{scale}"), 10**precision
    too_long = f"the number has more than {precision - scale} digits before the point"

    def lower(value: Any) -> bytes:
        value = value if type(value) is Decimal else _unboxed(value)
        if not isinstance(value, Decimal | int) or isinstance(value, bool):
            raise wrong("Decimal", value)
        if isinstance(value, Decimal) and not value.is_finite():
            raise Misfit("a Decimal must be finite")
        try:
            digits = int(context.scaleb(context.quantize(value, quantum), scale))
        except Inexact:
            raise Misfit(f"the number has more than {scale} decimal places; round it first") from None
        except InvalidOperation:
            raise Misfit(too_long) from None
        length = size or (~digits if digits < 0 else digits).bit_length() // 8 + 1
        try:
            return digits.to_bytes(length, signed=True)
        except OverflowError:
            raise Misfit(too_long) from None

    def lift(data: bytes) -> Decimal:
        digits = int.from_bytes(data, signed=True)
        if not -limit < digits < limit:
            raise DecodeError(f"a decimal has more than {precision} digits")
        return Decimal(f"{digits}E-{scale}")

    return Scalar("decimal", "bytes" if size is None else "fixed", lower, lift)


def enum(symbols: Sequence[str], cls: type[Enum] | None) -> Scalar:
    """An enum whose values are the members of `cls`, or else the symbols themselves."""
    values = [cls(symbol) if cls else symbol for symbol in symbols]
    positions = {value: position for position, value in enumerate(values)}

    def lower(value: Any) -> int:
        if not isinstance(value, cls or str):
            raise wrong(cls.__name__ if cls else "str", value)
        if value not in positions:
            raise Misfit(f"expected one of {', '.join(symbols)}")
        return positions[value]

    def lift(position: int) -> Any:
        if not 0 <= position < len(values):
            raise DecodeError(f"an enum has no symbol number {position}")
        return values[position]

    return Scalar("enum", "long", lower, lift)


def _fixed(size: int) -> Scalar:
    def lower(value: Any) -> bytes:
        if not isinstance(value, bytes):
            raise wrong("bytes", value)
        if len(value) != size:
            raise Misfit(f"expected {size} bytes, got {len(value)}")
        return value

    return Scalar("fixed", "fixed", lower, _same)


LONG = _integer("long", 64)
TIMESTAMP = _timestamp("timestamp-micros", 1, EPOCH)
PRIMITIVES = {
    "null": Scalar("null", "null", _instance(type(None), "None"), _same),
    "boolean": Scalar("boolean", "boolean", _instance(bool, "bool"), _same),
    "int": _integer("int", 32),
    "long": LONG,
    "float": _real("float", "<f"),
    "double": _real("double", "<d"),
    "bytes": Scalar("bytes", "bytes", _instance(bytes, "bytes"), _same),
    "string": Scalar("string", "bytes", utf8, text),
}
_LOGICAL = {
    (base, each.kind): each
    for base, each in [
        ("string", Scalar("uuid", "bytes", _lower_uuid, _lift_uuid)),
        ("int", Scalar("date", "long", _lower_date, _lift_date)),
        ("int", _time("time-millis", 1000)),
        ("long", _time("time-micros", 1)),
        ("long", _timestamp("timestamp-millis", 1000, EPOCH)),
        ("long", TIMESTAMP),
        ("long", _timestamp("local-timestamp-millis", 1000, _LOCAL_EPOCH)),
        ("long", _timestamp("local-timestamp-micros", 1, _LOCAL_EPOCH)),
    ]
}


def _is_decimal(precision: Any, scale: Any, size: int | None) -> bool:
    if not (type(precision) is type(scale) is int and 1 <= precision <= MAX_PRECISION):
        return False
    return 0 <= scale <= precision and (size is None or (10**precision).bit_length() < 8 * size)


def scalar(schema: Mapping[str, Any], cls: type[Enum] | None = None) -> Scalar:
    """The rules for a schema. An unknown or invalid logical type is ignored, as Avro specifies."""
    base, logical = schema["type"], schema.get("logicalType", "")
    if base == "enum":
        return enum(schema["symbols"], cls)
    if logical == "decimal" and base in ("bytes", "fixed"):
        precision, scale = schema.get("precision", 0), schema.get("scale", 0)
        size = schema["size"] if base == "fixed" else None
        if _is_decimal(precision, scale, size):
            return decimal(precision, scale, size)
    if base == "fixed":
        return _fixed(schema["size"])
    return _LOGICAL.get((base, logical)) or PRIMITIVES[base]
