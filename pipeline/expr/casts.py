"""CAST, with DuckDB's rules for rounding and for text. The value stays out of errors: it may be a secret."""

import math
import re
import struct
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from enum import Enum
from functools import partial
from itertools import count
from typing import Any

from pipeline.data.fields import MAX_PRECISION, FieldType
from pipeline.data.scalars import parse_uuid
from pipeline.expr import types
from pipeline.expr.intervals import instant, parse_interval, utc, zone_names
from pipeline.expr.python import FAILURES, attempt, call
from pipeline.expr.tree import Call, Constant, Expr, Function
from pipeline.expr.types import Mistake, common, same, sql_name, whole_digits

EXACT = Context(prec=2 * MAX_PRECISION + 2, rounding=ROUND_HALF_UP)
"""Large enough never to round a sum or a product."""
WHOLE = range(-(2**63), 2**63)

_SINGLE = struct.Struct("f")
_DIGITS = r"\d+(?:_\d+)*"
_NUMBER = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?\d{{1,4}})?", re.ASCII)
_CLOCK = r"(\d\d?):(\d\d?)(?::(\d\d?)(?:\.(\d*))?)?"
_OFFSET = r"Z|(?: UTC| GMT)?([+-])(\d\d)(?::?(\d\d)(?::(\d\d))?)?"
_MOMENT = re.compile(
    rf"(\d{{4}})([-/])(\d\d?)\2(\d\d?)(?:[ T]+{_CLOCK}(?:{_OFFSET}| UTC| (\S+))?)?", re.ASCII
)
_TIME = re.compile(rf"{_CLOCK}(?:{_OFFSET})?", re.ASCII)
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)
_SPACE = " \t\n\r\f\v"


def single(number: float) -> float:
    """Rounded to the 32 bits of a REAL."""
    try:
        return float(_SINGLE.unpack(_SINGLE.pack(number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def round_away(number: float) -> int:
    """To the nearest whole number, and away from zero in a tie."""
    whole = math.trunc(number)
    return whole + (1 if number > 0 else -1) if abs(number - whole) >= 0.5 else whole


def fitting(type: FieldType) -> Callable[[Any], Decimal]:
    """Rounds a number to a decimal type, and checks that it fits."""
    quantum, limit = Decimal(f"1E-{type.scale}"), Decimal(f"1E{whole_digits(type)}")

    def fit(number: Any) -> Decimal:
        if not (rounded := EXACT.quantize(number, quantum)).copy_abs() < limit:
            raise OverflowError(f"the number is out of range for {sql_name(type)}")
        return EXACT.plus(rounded)

    return fit


def _number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text := text.strip(_SPACE)):
        raise ValueError("the text is not a number")
    return Decimal(text)


def _float(text: str) -> float:
    special = text.strip(_SPACE).lower().lstrip("+-") in ("nan", "inf", "infinity")
    return float(text if special else _number(text))


def _whole(number: Any) -> int:
    return int(EXACT.to_integral_value(number))


def _parse_whole(text: str) -> int:
    return int(text, 0) if re.fullmatch(r" *0(?:[xX][0-9a-fA-F]+|[bB][01]+)", text) else _whole(_number(text))


def _truth(text: str) -> bool:
    if (found := _TRUTHS.get(text.lower())) is None:
        raise ValueError("the text is neither true nor false")
    return found


def _clock(parts: Sequence[str | None]) -> timedelta:
    hour, minute, second = (int(part or 0) for part in parts[:3])
    micros = int((parts[3] or "")[:6].ljust(6, "0"))
    if minute > 59 or second > 59 or (hour, minute, second, micros) > (24, 0, 0, 0):
        raise ValueError("the text has no such time of day")
    return timedelta(0, (hour * 60 + minute) * 60 + second, micros)


def _moment(text: str, *, zoned: bool = False, clock: bool = True) -> datetime:
    if not (found := _MOMENT.fullmatch(text.strip(_SPACE))):
        raise ValueError("the text is not like 2025-01-31 or 2025-01-31 23:59:59+01. Use strptime for others")
    day, since = (
        datetime(int(found[1]), int(found[3]), int(found[4]), tzinfo=UTC),
        _clock(found.groups()[4:8]),
    )
    sign, hours, minutes, seconds, zone = found.groups()[8:]
    if zone and zone.lower() not in zone_names():
        raise ValueError("what follows the time is no time zone, such as +01 or Europe/Paris. Use strptime")
    if zone and zoned:
        return instant(zone, day + since)
    offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0), seconds=int(seconds or 0)) * zoned
    return day + since * clock + (offset if sign == "-" else -offset)


def _time(text: str) -> time:
    if _MOMENT.fullmatch(text := text.strip(_SPACE)):
        return _moment(text).time()
    if not (found := _TIME.fullmatch(text)) or (since := _clock(found.groups())).days:
        raise ValueError("the text is not a time of day, such as 23:59:59")
    return (datetime.min + since).time()


def _clock_text(moment: time | datetime) -> str:
    return f"{moment:%H:%M:%S.%f}".rstrip("0").rstrip(".")


def _moment_text(moment: datetime) -> str:
    return f"{utc(moment).date()} {_clock_text(utc(moment))}"


def _decimal_text(type: FieldType, number: Any) -> str:
    text = f"{fitting(type)(number):f}"
    return text if whole_digits(type) else text.replace("0.", ".", 1)


def _real_text(number: float) -> str:
    shortened = (float(f"{number:.{digits}e}") for digits in count())
    return repr(next(short for short in shortened if single(short) == number or short != short))


def _real(number: Any) -> float:
    if math.isinf(rounded := single(float(number))) and not math.isinf(number):
        raise OverflowError("the number is out of range for REAL")
    return rounded


def _midnight(day: date) -> datetime:
    return datetime(day.year, day.month, day.day, tzinfo=UTC)


def _unchanged(value: Any) -> Any:
    return value


_CONVERSIONS: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("int decimal real float", "bool", bool),
    ("bool int", "int", int),
    ("decimal", "int", _whole),
    ("real float", "int", round),
    ("bool int decimal real", "float", float),
    ("bool int decimal float", "real", _real),
    ("int uuid date", "str", str),
    ("bool", "str", lambda value: "true" if value else "false"),
    ("float", "str", lambda number: repr(float(number))),
    ("real", "str", _real_text),
    ("enum", "str", lambda symbol: symbol.value if isinstance(symbol, Enum) else symbol),
    ("time", "str", _clock_text),
    ("timestamp", "str", _moment_text),
    ("datetime", "str", lambda moment: f"{_moment_text(moment)}+00"),
    ("date", "timestamp datetime", _midnight),
    ("timestamp datetime", "timestamp datetime", _unchanged),
    ("timestamp datetime", "date", lambda moment: utc(moment).date()),
    ("timestamp datetime", "time", lambda moment: utc(moment).time()),
    ("str", "bool", _truth),
    ("str", "int", _parse_whole),
    ("str", "float", _float),
    ("str", "real", lambda text: _real(_float(text))),
    ("str", "date", lambda text: _moment(text, clock=False).date()),
    ("str", "timestamp", _moment),
    ("str", "datetime", partial(_moment, zoned=True)),
    ("str", "time", _time),
    ("str", "interval", parse_interval),
    ("str", "uuid", parse_uuid),
]
_BY_KINDS = {(a, b): run for olds, news, run in _CONVERSIONS for a in olds.split() for b in news.split()}


def _conversion(old: FieldType, new: FieldType, within: range, tried: bool) -> Callable[[Any], Any]:
    if old.kind == "null" or (same(old, new) and within is WHOLE):
        return _unchanged
    if new.kind == "decimal":
        fit, unit = fitting(new), 10.0 ** min(new.scale, 300)
        if old.kind in ("bool", "int", "decimal"):
            return fit
        if old.kind in ("real", "float"):
            return lambda number: fit(EXACT.scaleb(round_away(number * unit), -new.scale))
        if old.kind == "str":
            return lambda text: fit(_number(text))
    if (old.kind, new.kind) == ("decimal", "str"):
        return partial(_decimal_text, old)
    if (old.kind, new.kind) == ("str", "enum"):
        return new.enum or _unchanged
    if old.kind == new.kind == "list" and old.item and new.item:
        convert = _conversion(old.item, new.item, within, tried)
        each = partial(attempt, convert) if tried else convert
        return lambda items: [None if item is None else each(item) for item in items]
    if (run := _BY_KINDS.get((old.kind, new.kind))) is None:
        raise Mistake(f"{sql_name(old)} cannot be cast to {sql_name(new)}.")
    if new.kind != "int":
        return run

    def checked(value: Any) -> int:
        if (number := run(value)) not in within:
            raise OverflowError(f"the number is outside the range from {within[0]} to {within[-1]}")
        return int(number)

    return checked


def cast(expr: Expr, type: FieldType, within: range = WHOLE, *, tried: bool = False) -> Expr:
    """`within` is for a narrower integer, which is checked and then held in 64 bits like any other.

    If it is `tried`, a list's item that cannot be cast becomes null.
    """
    if type.kind == "null" or (same(expr.type, type) and within is WHOLE):
        return expr
    if expr.type.kind == "enum" and type.kind != "str":
        expr = cast(expr, types.TEXT)
    name = sql_name(type) + ("" if within is WHOLE else f" below {within.stop}")
    return call(Function(f"CAST<{name}>", _conversion(expr.type, type, within, tried)), [expr], type)


def is_literal(expr: Expr) -> bool:
    """Text in quotes takes the type that its place calls for."""
    return isinstance(expr, Constant) and expr.type.kind == "str"


def is_rounded(literal: Expr, number: Expr) -> bool:
    """Whether text in quotes has lost digits in becoming this exact number."""
    assert isinstance(literal, Constant)
    assert isinstance(number, Constant)
    return attempt(_number, literal.value) not in (None, number.value)


def coerce(expr: Expr, type: FieldType) -> Expr:
    """A cast that the user did not write. A literal that does not fit is a mistake, and no dead letter."""
    made = cast(expr, type)
    if isinstance(expr, Constant) and isinstance(made, Call) and made.function.run:
        try:
            made.function.run(expr.value)
        except FAILURES as error:
            raise Mistake(f"{expr.text} cannot be a {sql_name(type)}: {error}.") from None
    return made


def unify(exprs: Sequence[Expr]) -> list[Expr]:
    """All as one type."""
    typed = [each.type for each in exprs if not is_literal(each) and each.type.kind != "null"]
    type = common(typed or [each.type for each in exprs])
    return [coerce(each, types.TEXT if type.kind == "enum" else type) for each in exprs]
