"""strptime. Python's own follows the locale, splits digits any way that fits, and has a day 366 in 2025."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from string import whitespace

from pipeline.expr.functions.formatting import DAYS, MONTHS, check_codes, parts_of
from pipeline.expr.functions.registry import fixed, generic
from pipeline.expr.logic import lenient
from pipeline.expr.python import call
from pipeline.expr.tree import Expr, Function
from pipeline.expr.types import DATETIME, TEXT, TIMESTAMP, Mistake

_WIDTHS = {"Y": 4, "j": 3, "f": 6} | dict.fromkeys("ymdHIMS", 2)
_NAMES = {"B": MONTHS, "b": [name[:3] for name in MONTHS], "A": DAYS, "a": [name[:3] for name in DAYS]}
_PATTERNS = {
    **{code: rf"\d{{1,{width}}}+" for code, width in _WIDTHS.items()},
    **{code: f"(?i:{'|'.join(names)})" for code, names in _NAMES.items()},
    "p": "(?i:AM|PM)",
    "z": r"Z|[+-]\d\d(?::\d\d(?::\d\d)?+|\d\d)?+",
    "%": "%",
}
_KNOWN = " ".join((*_PATTERNS, *(f"-{code}" for code in "dmHIMS")))
_SAME_PART = ("Yy", "mbBj", "dj", "HI", *"MSfpz")
_MONTH_NUMBERS = {name[:3].lower(): number for number, name in enumerate(MONTHS, 1)}


@lru_cache(maxsize=256)
def _pattern(format: str) -> tuple[re.Pattern[str], list[str]]:
    """With the code of each group."""
    parts = [part[-1] if at % 2 else part for at, part in enumerate(parts_of(format.strip(whitespace)))]
    pieces = (
        f"({_PATTERNS[part]})" if at % 2 else r"\s++".join(map(re.escape, re.split(r"(?a)\s+", part)))
        for at, part in enumerate(parts)
    )
    return re.compile(rf"\s*+{''.join(pieces)}\s*+", re.ASCII), parts[1::2]


def _day(given: dict[str, str]) -> datetime:
    year = int(given.get("Y", 1900))
    if "y" in given:
        year = int(given["y"]) + (1900 if int(given["y"]) >= 69 else 2000)
    if "j" in given:
        day = datetime(year, 1, 1, tzinfo=UTC) + timedelta(int(given["j"]) - 1)
        if day.year != year:
            raise ValueError("the year has no such day")
        return day
    name = given.get("b") or given.get("B")
    month = _MONTH_NUMBERS[name[:3].lower()] if name else int(given.get("m", 1))
    return datetime(year, month, int(given.get("d", 1)), tzinfo=UTC)


def _hour(given: dict[str, str]) -> int:
    hour = int(given.get("H") or given.get("I") or 0)
    if ("I" in given and not 1 <= hour <= 12) or ("p" in given and hour > 12):
        raise ValueError("a clock of 12 hours has no such hour")
    return hour % 12 + 12 * (given["p"].upper() == "PM") if "p" in given else hour


def _offset(text: str) -> timedelta:
    digits = text[1:].replace(":", "").ljust(6, "0")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:4]), seconds=int(digits[4:]))
    return -offset if text[0] == "-" else offset


def _read(text: str, format: str) -> datetime:
    pattern, codes = _pattern(format)
    if not (found := pattern.fullmatch(text)):
        raise ValueError("the text does not fit the format")
    given = dict(zip(codes, found.groups(), strict=True))
    moment = _day(given).replace(
        hour=_hour(given),
        minute=int(given.get("M", 0)),
        second=int(given.get("S", 0)),
        microsecond=int(given.get("f", "").ljust(6, "0")),
    )
    return moment - _offset(given["z"]) if "z" in given else moment


@generic("strptime", TEXT, TEXT)
def _strptime(text: Expr, format: Expr) -> Expr:
    check_codes(format, _KNOWN)
    _, codes = _pattern(fixed(format, "The format"))
    for part in _SAME_PART:
        if len(twice := [code for code in codes if code in part]) > 1:
            raise Mistake(
                f"%{twice[0]} and %{twice[1]} in the format give the same part of a time. Keep one."
            )
    return call(Function("strptime", _read), [text, format], DATETIME if "z" in codes else TIMESTAMP)


@generic("try_strptime", TEXT, TEXT)
def _try_strptime(text: Expr, format: Expr) -> Expr:
    return lenient(_strptime(text, format), text)
