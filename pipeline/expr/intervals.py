"""SQL's INTERVAL, and the arithmetic of times. A month has no fixed length, and in UTC a day has."""

import calendar
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

SECOND, HOUR, DAY = 1_000_000, 3_600_000_000, 86_400_000_000


class Interval(NamedTuple):
    months: int = 0
    days: int = 0
    micros: int = 0

    @classmethod
    def of(cls, span: timedelta) -> "Interval":
        micros = span // timedelta(microseconds=1)
        return cls(0, days := quotient(micros, DAY), micros - days * DAY)

    @property
    def length(self) -> int:
        """In microseconds, with 30 days to a month, which is how intervals are compared."""
        return (self.months * 30 + self.days) * DAY + self.micros

    def plus(self, other: "Interval") -> "Interval":
        return Interval(self.months + other.months, self.days + other.days, self.micros + other.micros)

    def times(self, count: int) -> "Interval":
        return Interval(self.months * count, self.days * count, self.micros * count)

    def __str__(self) -> str:
        parts = [f"{n} {unit}" for n, unit in zip(self, ("months", "days", "us"), strict=True) if n]
        return f"INTERVAL '{' '.join(parts) or '0 us'}'"


UNITS = {
    "millennium": Interval(12_000),
    "century": Interval(1200),
    "decade": Interval(120),
    "year": Interval(12),
    "quarter": Interval(3),
    "month": Interval(1),
    "week": Interval(0, 7),
    "day": Interval(0, 1),
    "hour": Interval(0, 0, HOUR),
    "minute": Interval(0, 0, 60 * SECOND),
    "second": Interval(0, 0, SECOND),
    "millisecond": Interval(0, 0, 1000),
    "microsecond": Interval(0, 0, 1),
}
_SHORT = {
    "millennium": "millennia",
    "century": "centuries",
    "year": "y yr yrs",
    "month": "mon mons",
    "week": "w weekofyear",
    "day": "d dayofmonth",
    "hour": "h hr hrs",
    "minute": "m min mins",
    "second": "s sec secs",
    "millisecond": "ms msec msecs",
    "microsecond": "us usec usecs",
    "dayofweek": "dow weekday",
    "dayofyear": "doy",
}
_SPELLINGS = {short: unit for unit, shorts in _SHORT.items() for short in shorts.split()}
_SPELLINGS |= {f"{unit}s": unit for unit in UNITS}
_TERM = re.compile(
    r" *([+-]?\d+(?:\.\d{1,6})?) *([a-z]+) *| *(-?)(\d+):(\d\d)(?::(\d\d(?:\.\d{1,6})?))? *$", re.ASCII
)


def unit_name(text: str) -> str:
    return _SPELLINGS.get(text.lower(), text.lower())


def _counted(unit: Interval, count: Decimal) -> Interval:
    if count == int(count):
        return unit.times(int(count))
    if unit.months:
        raise ValueError("an INTERVAL takes whole months and years")
    days = int(count * unit.days)
    return Interval(0, days, int(count * unit.length) - days * DAY)


def parse_interval(text: str) -> Interval:
    total, at, text = Interval(), 0, text.lower()
    while (term := _TERM.match(text, at)) and (not term[2] or unit_name(term[2]) in UNITS):
        if term[2]:
            total = total.plus(_counted(UNITS[unit_name(term[2])], Decimal(term[1])))
        else:
            micros = (int(term[4]) * 60 + int(term[5])) * 60 * SECOND + int(Decimal(term[6] or 0) * SECOND)
            total = total.plus(Interval(0, 0, -micros if term[3] else micros))
        if (at := term.end()) == len(text):
            return total
    raise ValueError("the text is not an INTERVAL, such as '1 day 90 minutes'")


def quotient(one: int, other: int) -> int:
    """Rounded towards zero, as in SQL."""
    whole = abs(one) // abs(other)
    return whole if (one < 0) == (other < 0) else -whole


def utc(moment: datetime) -> datetime:
    """A row that a user's function made may have its time in any zone."""
    return moment if moment.tzinfo is UTC else moment.astimezone(UTC)


def shifted(moment: datetime, by: Interval) -> datetime:
    moment = utc(moment)
    if by.months:
        year, month = divmod(moment.year * 12 + moment.month - 1 + by.months, 12)
        moment = moment.replace(year, month + 1, min(moment.day, calendar.monthrange(year, month + 1)[1]))
    return moment + timedelta(by.days, 0, by.micros)


def shifted_in_zone(moment: datetime, by: Interval) -> datetime:
    """DuckDB moves a TIMESTAMPTZ by the hours before the months, if any part of the interval is negative."""
    if by.months and min(by) < 0:
        return shifted(utc(moment) + timedelta(0, 0, by.micros), Interval(by.months, by.days))
    return shifted(moment, by)


@lru_cache(maxsize=1)
def zone_names() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


@lru_cache(maxsize=1024)
def _zone(name: str) -> ZoneInfo:
    if name.lower() not in zone_names():
        raise ValueError("there is no such time zone")
    return ZoneInfo(zone_names()[name.lower()])


def local_time(zone: str, moment: datetime) -> datetime:
    return moment.astimezone(_zone(zone)).replace(tzinfo=UTC, fold=0)


def instant(zone: str, moment: datetime) -> datetime:
    """A local time that happens twice is the later, and one that is skipped is moved on."""
    return max(utc(utc(moment).replace(tzinfo=_zone(zone), fold=fold)) for fold in (0, 1))
