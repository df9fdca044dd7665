"""Arithmetic. Integers and decimals are exact and checked, and floats follow IEEE 754."""

import math
import operator
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NoReturn

from pipeline.data.fields import FieldType
from pipeline.expr.casts import EXACT, cast, coerce, fitting, is_literal, is_rounded, single
from pipeline.expr.intervals import Interval, quotient, shifted, shifted_in_zone, utc
from pipeline.expr.python import call
from pipeline.expr.tree import Constant, Expr, Function
from pipeline.expr.types import (
    DATE,
    DATETIME,
    DIGITS,
    FLOAT,
    INT,
    INTERVAL,
    MOMENTS,
    NUMBERS,
    TIME,
    TIMESTAMP,
    Mistake,
    common,
    decimal,
    sql_name,
    whole_digits,
)

_CHECKED = f"v if {-(2**63)} <= (v := %s) <= {2**63 - 1} else {{run}}()"


def _overflow() -> NoReturn:
    raise OverflowError("the result is out of range for BIGINT")


def checked(number: int) -> int:
    return number if -(2**63) <= number < 2**63 else _overflow()


def _nonzero(divisor: Any) -> Any:
    if not divisor:
        raise ZeroDivisionError("division by zero")
    return divisor


def divide(one: float, other: float) -> float:
    return one / other if other else one * math.copysign(math.inf, other)


def _float_remainder(one: float, other: float) -> float:
    return math.fmod(one, other) if other and not math.isinf(one) else math.nan


_OF_INTS: dict[str, Callable[[int, int], int]] = {
    "//": lambda one, other: checked(quotient(one, _nonzero(other))),
    "%": lambda one, other: abs(one) % abs(_nonzero(other)) * (-1 if one < 0 else 1),
}
_OF_FLOATS: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": divide,
    "//": lambda one, other: one / float(_nonzero(other)),
    "%": _float_remainder,
}
_OF_DECIMALS: dict[str, Callable[[Any, Any], Any]] = {
    "+": EXACT.add,
    "-": EXACT.subtract,
    "*": lambda one, other: EXACT.fma(one, other, 0),  # which has no -0
    "%": lambda one, other: EXACT.plus(EXACT.remainder(one, _nonzero(other))),
}


def _infix(name: str, run: Callable[..., Any], one: Expr, other: Expr, type: FieldType) -> Expr:
    return call(Function(name, run, infix=True), [one, other], type)


def _whole_digits(expr: Expr) -> int:
    small = isinstance(expr, Constant) and expr.type.kind == "int" and abs(expr.value or 0) < 2**31
    return 10 if small else whole_digits(expr.type)


def _of_decimals(name: str, one: Expr, other: Expr) -> Expr:
    wholes, scales = [_whole_digits(one), _whole_digits(other)], [one.type.scale, other.type.scale]
    whole, scale = (sum(wholes), sum(scales)) if name == "*" else (max(wholes) + (name != "%"), max(scales))
    most, run = max(DIGITS, one.type.precision, other.type.precision), _OF_DECIMALS[name]
    if scale > most:
        raise Mistake(
            f"The product would have {scale} decimal places, and {most} is the most. Round a factor."
        )
    if whole + scale <= most:
        return _infix(name, run, one, other, decimal(whole + scale, scale))
    fit = fitting(decimal(most, scale))
    return _infix(name, lambda a, b: fit(run(a, b)), one, other, decimal(most, scale))


def _of_numbers(name: str, one: Expr, other: Expr) -> Expr:
    type = common([one.type, other.type])
    if type.kind == "int" and name in _OF_INTS:
        return _infix(name, _OF_INTS[name], one, other, INT)
    if type.kind == "int" and name != "/":
        return call(
            Function(name, _overflow, _CHECKED % f"{{0}} {name} {{1}}", infix=True), [one, other], INT
        )
    if type.kind == "decimal" and name in _OF_DECIMALS:
        return _of_decimals(name, one, other)
    run = _OF_FLOATS[name]
    if type.kind == "real":
        return _infix(name, lambda a, b: single(run(a, b)), cast(one, type), cast(other, type), type)
    function = Function(name, run, f"{{0}} {name} {{1}}" if name in "+-*" else "", infix=True)
    return call(function, [cast(one, FLOAT), cast(other, FLOAT)], FLOAT)


def _later_in_the_day(clock: time, by: Interval) -> time:
    return (datetime.combine(date(2000, 1, 1), clock) + timedelta(0, 0, by.micros % 86_400_000_000)).time()


def _of_times(name: str, one: Expr, other: Expr) -> Expr | None:
    kinds = one.type.kind, other.type.kind
    match name, *kinds:
        case ("+", "interval" | "int" | "time", "date" | "timestamp" | "datetime") | (
            "+",
            "interval",
            "time",
        ):
            return _of_times(name, other, one)
        case "*", "int", "interval":
            return _of_times(name, other, one)
        case "*", "interval", "int":
            return _infix(name, Interval.times, one, other, INTERVAL)
        case ("-", _, "interval") | ("-", "date", "int"):
            return _of_times("+", one, negate(other))
        case "+", "interval", "interval":
            return _infix(name, Interval.plus, one, other, INTERVAL)
        case "+", "time", "interval":
            return _infix(name, _later_in_the_day, one, other, TIME)
        case "+", "date", "int":
            return _infix(name, lambda day, days: day + timedelta(days), one, other, DATE)
        case "+", "date", "time":
            return _infix(name, lambda day, clock: datetime.combine(day, clock, UTC), one, other, TIMESTAMP)
        case "+", "date" | "timestamp" | "datetime", "interval":
            type, shift = (DATETIME, shifted_in_zone) if kinds[0] == "datetime" else (TIMESTAMP, shifted)
            return _infix(name, shift, cast(one, type), other, type)
        case "-", "date", "date":
            return _infix(name, lambda a, b: (a - b).days, one, other, INT)
    if name == "-" and set(kinds) <= set(MOMENTS):
        type = common([one.type, other.type])
        return _infix(
            name, lambda a, b: Interval.of(utc(a) - utc(b)), cast(one, type), cast(other, type), INTERVAL
        )
    return None


def _beside(expr: Expr, other: Expr) -> Expr:
    """A null or a literal takes its type from the other operand."""
    if expr.type.kind == "null":
        if other.type.kind in ("timestamp", "datetime", "time", "interval"):
            return cast(expr, INTERVAL)
        return cast(expr, other.type if other.type.kind in NUMBERS else INT)
    if not (is_literal(expr) and other.type.kind in (*NUMBERS, *MOMENTS)):
        return expr
    made = coerce(expr, other.type)
    if other.type.kind in ("int", "decimal") and is_rounded(expr, made):
        raise Mistake(
            f"{expr.text} is text, and as a {sql_name(other.type)} it would be rounded. Give a number."
        )
    return made


def arithmetic(name: str, one: Expr, other: Expr) -> Expr:
    one, other = _beside(one, other), _beside(other, one)
    if one.type.kind in NUMBERS and other.type.kind in NUMBERS:
        return _of_numbers(name, one, other)
    if (made := _of_times(name, one, other)) is None:
        advice = "Join text with ||." if one.type.kind == other.type.kind == "str" else "CAST one of them."
        raise Mistake(f"There is no {sql_name(one.type)} {name} {sql_name(other.type)}. {advice}")
    return made


def negate(expr: Expr) -> Expr:
    match expr.type.kind:
        case "int" | "null":
            return call(Function("-", _overflow, _CHECKED % "-{0}"), [expr], INT)
        case "decimal":
            return call(Function("-", EXACT.minus), [expr], expr.type)
        case "real" | "float":
            return call(Function("-", operator.neg, "-{0}"), [expr], expr.type)
        case "interval":
            return call(Function("-", lambda span: span.times(-1)), [expr], INTERVAL)
    raise Mistake(f"A {sql_name(expr.type)} has no negative.")
