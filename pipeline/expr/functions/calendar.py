"""Functions of dates and times. A TIMESTAMPTZ is read in UTC, unless AT TIME ZONE makes it local first."""

import calendar
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from operator import attrgetter
from typing import Any

from pipeline.data.scalars import EPOCH, MICROSECOND
from pipeline.errors import suggest
from pipeline.expr.arithmetic import arithmetic
from pipeline.expr.casts import cast, coerce, is_literal, round_away, unify
from pipeline.expr.functions.registry import Timestamp, apply, fixed, function, generic
from pipeline.expr.intervals import (
    DAY,
    HOUR,
    SECOND,
    UNITS,
    Interval,
    instant,
    local_time,
    quotient,
    shifted,
    unit_name,
    utc,
    zone_names,
)
from pipeline.expr.python import call
from pipeline.expr.tree import Constant, Expr, Function
from pipeline.expr.types import (
    DATE,
    DATETIME,
    FLOAT,
    INT,
    INTERVAL,
    MOMENTS,
    TEXT,
    TIMESTAMP,
    Mistake,
    sql_name,
)

_MONDAY, _JANUARY = datetime(2000, 1, 3, tzinfo=UTC), datetime(2000, 1, 1, tzinfo=UTC)

_OF_CLOCKS: dict[str, Callable[[Any], int]] = {
    **{name: attrgetter(name) for name in ("hour", "minute", "second")},
    "millisecond": lambda t: t.second * 1000 + t.microsecond // 1000,
    "microsecond": lambda t: t.second * SECOND + t.microsecond,
}
_PARTS: dict[str, Callable[[Any], int]] = {
    **_OF_CLOCKS,
    **{name: attrgetter(name) for name in ("year", "month", "day")},
    "millennium": lambda t: (t.year - 1) // 1000 + 1,
    "century": lambda t: (t.year - 1) // 100 + 1,
    "decade": lambda t: t.year // 10,
    "quarter": lambda t: (t.month + 2) // 3,
    "week": lambda t: t.isocalendar().week,
    "isoyear": lambda t: t.isocalendar().year,
    "isodow": lambda t: t.isoweekday(),
    "dayofweek": lambda t: t.isoweekday() % 7,
    "dayofyear": lambda t: t.timetuple().tm_yday,
}


def _within(whole: int, unit: int, of: int) -> int:
    return quotient(whole - quotient(whole, of) * of, unit)


_OF_INTERVALS: dict[str, Callable[[Interval], int]] = {
    "year": lambda span: quotient(span.months, 12),
    "month": lambda span: _within(span.months, 1, 12),
    "day": lambda span: span.days,
    "hour": lambda span: quotient(span.micros, HOUR),
    "minute": lambda span: _within(span.micros, 60 * SECOND, HOUR),
    "second": lambda span: _within(span.micros, SECOND, 60 * SECOND),
    "millisecond": lambda span: _within(span.micros, 1000, 60 * SECOND),
    "microsecond": lambda span: _within(span.micros, 1, 60 * SECOND),
}


def _unit(expr: Expr, known: Any) -> str:
    if (name := unit_name(fixed(expr, "The unit"))) not in known:
        raise Mistake(f"The unit {name!r} cannot be used here. {suggest(name, known)}")
    return name


def _moment(expr: Expr) -> Expr:
    if expr.type.kind not in (*MOMENTS, "null") and not is_literal(expr):
        raise Mistake(f"This needs a date or a timestamp, and has a {sql_name(expr.type)}. CAST it.")
    return expr if expr.type.kind == "datetime" else coerce(expr, TIMESTAMP)


@generic("date_part datepart", TEXT, "any")
def _part(unit: Expr, value: Expr) -> Expr:
    if isinstance(unit, Constant) and unit_name(unit.value or "") == "epoch":
        return apply("epoch", [value])
    if value.type.kind in ("interval", "time"):
        parts: dict[str, Callable[[Any], int]] = _OF_CLOCKS if value.type.kind == "time" else _OF_INTERVALS
        return call(Function(name := _unit(unit, parts), parts[name]), [value], INT)
    part = _PARTS[name := _unit(unit, _PARTS)]
    return call(Function(name, lambda moment: part(utc(moment))), [_moment(value)], INT)


for _name in (*_PARTS, "dayofmonth", "weekday", "weekofyear"):
    generic(_name, "any")(partial(_part, Constant(_name, TEXT)))


def micros(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


@function("epoch")
def _epoch(moment: datetime) -> float:
    return micros(moment) / SECOND


@function("epoch")
def _seconds(span: Interval) -> float:
    years = quotient(span.months, 12)
    return (span.length + years * (5 * DAY + 6 * HOUR)) / SECOND


@function("epoch_us")
def _epoch_us(moment: datetime) -> int:
    return micros(moment)


@function("epoch_ms")
def _epoch_ms(moment: datetime) -> int:
    return quotient(micros(moment) + (500 if moment > EPOCH else -500), 1000)


@function("epoch_ms")
def _from_epoch_ms(count: int) -> Timestamp:
    return Timestamp(EPOCH + timedelta(milliseconds=count))


@function("to_timestamp")
def _to_timestamp(seconds: float) -> datetime:
    return EPOCH + MICROSECOND * round(seconds * SECOND)


@function("make_date")
def _make_date(year: int, month: int, day: int) -> date:
    return date(year, month, day)


@function("make_time")
def _make_time(hour: int, minute: int, seconds: float) -> time:
    return time(hour, minute, *divmod(round_away(seconds * SECOND), SECOND))


@function("make_timestamp")
def _make_timestamp(year: int, month: int, day: int, hour: int, minute: int, seconds: float) -> Timestamp:
    return Timestamp(datetime.combine(date(year, month, day), _make_time(hour, minute, seconds), UTC))


@function("make_timestamp")
def _from_epoch_us(count: int) -> Timestamp:
    return Timestamp(EPOCH + MICROSECOND * count)


@function("last_day")
def _last_day(moment: datetime) -> date:
    day = utc(moment).date()
    return day.replace(day=calendar.monthrange(day.year, day.month)[1])


@generic("date", "any")
def _date(value: Expr) -> Expr:
    return cast(value, DATE)


def _months(moment: datetime) -> int:
    return moment.year * 12 + moment.month - 1


def floor(width: Interval, moment: datetime, origin: datetime | None = None) -> datetime:
    """The start of the bucket that holds a moment. By default, weeks start on Monday."""
    if width.length <= 0 or (width.months and (width.days or width.micros)):
        raise ValueError("a bucket's width must be above zero, and in either months or shorter units")
    moment = utc(moment)
    if not width.months:
        return moment - (moment - (origin or _MONDAY)) % timedelta(width.days, 0, width.micros)
    year, month = divmod(
        _months(moment) - (_months(moment) - _months(utc(origin or _JANUARY))) % width.months, 12
    )
    return datetime(year, month + 1, 1, tzinfo=UTC)


@generic("date_trunc datetrunc", TEXT, "any")
def _trunc(unit: Expr, value: Expr) -> Expr:
    value = _moment(value)
    return call(
        Function("time_bucket", floor), [Constant(UNITS[_unit(unit, UNITS)], INTERVAL), value], value.type
    )


@generic("time_bucket", INTERVAL, "date timestamp datetime null", "date timestamp datetime str")
def _bucket(width: Expr, value: Expr, origin: Expr | None = None) -> Expr:
    moments = [_moment(each) for each in unify([value, origin] if origin else [value])]
    start = call(Function("time_bucket", floor), [width, *moments], moments[0].type)
    return cast(start, DATE) if unify([value, origin or value])[0].type.kind == "date" else start


def _crossed(unit: str, start: datetime, end: datetime) -> int:
    width, start, end = UNITS[unit], utc(start), utc(end)
    if width.months:
        return _months(end) // width.months - _months(start) // width.months
    if unit == "week":
        return quotient((end.date() - start.date()).days, 7)
    return micros(end) // width.length - micros(start) // width.length


def _complete(unit: str, start: datetime, end: datetime) -> int:
    if not (width := UNITS[unit]).months:
        return quotient(micros(end) - micros(start), width.length)
    months = _months(utc(end)) - _months(utc(start))
    reached = shifted(start, Interval(months))
    return quotient(months + (reached < end) if end < start else months - (reached > end), width.months)


def _complete_from_the_earlier(unit: str, start: datetime, end: datetime) -> int:
    return -_complete(unit, end, start) if end < start else _complete(unit, start, end)


def _between(name: str, run: Callable[..., int], unit: Expr, start: Expr, end: Expr) -> Expr:
    return call(Function(name, run), [Constant(_unit(unit, UNITS), TEXT), _moment(start), _moment(end)], INT)


generic("date_diff datediff", TEXT, "any", "any")(partial(_between, "date_diff", _crossed))


@generic("date_sub datesub", TEXT, "any", "any")
def _sub(unit: Expr, start: Expr, end: Expr) -> Expr:
    """DuckDB counts a TIMESTAMPTZ's months from the start, even backwards. That shows at a month's end."""
    if "datetime" in (start.type.kind, end.type.kind):
        return _between("date_sub", _complete, unit, start, end)
    return _between("date_sub_local", _complete_from_the_earlier, unit, start, end)


@generic("date_add", "any", "any")
def _add(moment: Expr, span: Expr) -> Expr:
    return arithmetic("+", moment, span)


def interval(unit: str, count: Expr) -> Expr:
    """Only seconds and milliseconds may have a fraction."""
    if unit in ("second", "millisecond") and count.type.kind in ("decimal", "real", "float"):
        run = Function(f"to_{unit}s", lambda number: Interval(0, 0, round(number * UNITS[unit].micros)))
        return call(run, [cast(count, FLOAT)], INTERVAL)
    if count.type.kind not in ("int", "null"):
        raise Mistake(f"An INTERVAL takes a whole number of {unit}s. Use a shorter unit, or CAST.")
    return call(Function(f"to_{unit}s", UNITS[unit].times), [count], INTERVAL)


for _name in ("year", "month", "week", "day", "hour", "minute", "second", "millisecond", "microsecond"):
    generic(f"to_{_name}s", "any")(partial(interval, _name))


@generic("timezone", TEXT, "any")
def _timezone(zone: Expr, value: Expr) -> Expr:
    if isinstance(zone, Constant) and zone.value is not None and zone.value.lower() not in zone_names():
        near = suggest(zone.value, sorted(zone_names().values()))
        raise Mistake(
            f"There is no time zone {zone.text}. {near if len(near) < 80 else 'Use one like Europe/Paris.'}"
        )
    if value.type.kind == "datetime":
        return call(Function("local_time", local_time), [zone, value], TIMESTAMP)
    return call(Function("instant", instant), [zone, _moment(value)], DATETIME)
