"""Time inside the engine is a whole number of microseconds. This module converts to and from it."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TypeAlias

from pipeline.errors import DefinitionError

Duration: TypeAlias = timedelta | str

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
SECOND = 1_000_000

_UNITS = {"w": 604_800 * SECOND, "d": 86_400 * SECOND, "h": 3_600 * SECOND, "m": 60 * SECOND}
_UNITS |= {"s": SECOND, "ms": 1_000, "us": 1}
_PART = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) ?(ms|us|[wdhms]) ?")
_LONGEST = 1_000 * 366 * _UNITS["d"]


def duration_micros(value: Duration, what: str, *, zero: bool = False) -> int:
    """The length of a `timedelta` or of text such as "90s" or "1h30m". `what` names it in errors."""
    if isinstance(value, timedelta):
        micros = value // MICROSECOND
    elif isinstance(value, str) and value and not _PART.sub("", value):
        micros = int(sum(Decimal(number) * _UNITS[unit] for number, unit in _PART.findall(value)))
    else:
        raise DefinitionError(
            f'{what} is {value!r}, which is not a duration. Give a timedelta, or text such as "90s", '
            '"1h" or "2d".'
        )
    if micros < 0 or (micros == 0 and not zero):
        raise DefinitionError(f"{what} is {value!r}, but must be {'zero or more' if zero else 'above zero'}.")
    if micros > _LONGEST:
        raise DefinitionError(f"{what} is {value!r}, but must be under 1,000 years.")
    return micros


def duration_text(micros: int) -> str:
    """The shortest exact spelling of a duration in one unit."""
    unit = next(unit for unit, size in _UNITS.items() if unit != "w" and micros % size == 0)
    return f"{micros // _UNITS[unit]}{unit}" if micros else "0s"


def to_micros(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


def from_micros(micros: int) -> datetime:
    return EPOCH + MICROSECOND * micros
