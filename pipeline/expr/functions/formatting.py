"""strftime. Names are English whatever the locale, so every worker gives the same text."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache, partial

from pipeline.expr.functions.registry import fixed, function, generic
from pipeline.expr.intervals import utc
from pipeline.expr.python import call
from pipeline.expr.tree import Expr, Function
from pipeline.expr.types import DATETIME, TEXT, Mistake

DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_CODE = re.compile(r"%(-?.?)", re.DOTALL)
_SHORTHANDS = {"T": "%H:%M:%S", "X": "%H:%M:%S", "x": "%Y-%m-%d", "c": "%Y-%m-%d %H:%M:%S"}


@function("dayname")
def _dayname(moment: datetime) -> str:
    return DAYS[utc(moment).weekday()]


@function("monthname")
def _monthname(moment: datetime) -> str:
    return MONTHS[utc(moment).month - 1]


def _number(code: str, moment: datetime) -> str:
    text = moment.strftime(f"%{code[-1]}")
    return str(int(text)) if code[0] == "-" else text


_WRITERS: dict[str, Callable[[datetime], str]] = {
    **{code: partial(_number, code) for code in (*"dmyHIMSfjUWVuw", *(f"-{each}" for each in "dmyHIMSj"))},
    "Y": lambda moment: f"{moment.year:04}",
    "G": lambda moment: f"{moment.isocalendar().year:04}",
    "g": lambda moment: f"{moment.microsecond // 1000:03}",
    "A": _dayname,
    "a": lambda moment: _dayname(moment)[:3],
    "B": _monthname,
    "b": lambda moment: _monthname(moment)[:3],
    "p": lambda moment: "PM" if moment.hour >= 12 else "AM",
    "z": lambda moment: "+00",
    "%": lambda moment: "%",
}


@lru_cache(maxsize=256)
def parts_of(format: str) -> list[str]:
    """Text and codes, by turns."""
    return _CODE.split(_CODE.sub(lambda code: _SHORTHANDS.get(code[1], code[0]), format))


def check_codes(format: Expr, known: str) -> None:
    for code in parts_of(fixed(format, "The format"))[1::2]:
        if code not in known.split():
            raise Mistake(f"The format has %{code}, which is not supported. Use %{known.replace(' ', ' %')}.")


def _write(moment: datetime, format: str) -> str:
    moment = utc(moment)
    return "".join([_WRITERS[part](moment) if at % 2 else part for at, part in enumerate(parts_of(format))])


@generic("strftime", DATETIME, TEXT)
def _strftime(moment: Expr, format: Expr) -> Expr:
    check_codes(format, " ".join(_WRITERS))
    return call(Function("strftime", _write), [moment, format], TEXT)
