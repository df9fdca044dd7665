"""now() in a filter. A comparison is solved for the clock, which gives when each row enters or leaves."""

from datetime import UTC, datetime

from pipeline.expr.arithmetic import arithmetic, negate
from pipeline.expr.casts import cast
from pipeline.expr.functions.registry import apply
from pipeline.expr.intervals import Interval
from pipeline.expr.logic import MIRRORED, and_, case, compare, conjuncts
from pipeline.expr.tree import Call, Constant, Expr, Function, operands
from pipeline.expr.types import BOOL, DATETIME, INTERVAL, MOMENTS, Mistake

NOW = Call(Function("now"), [], DATETIME)
ENTERS, LEAVES = Function("now() >="), Function("now() <")

_TICK, _DAY = Constant(Interval(0, 0, 1), INTERVAL), Constant(Interval(0, 1), INTERVAL)
_PAST, _FUTURE = (Constant(datetime(year, 1, 1, tzinfo=UTC), DATETIME) for year in (500, 9500))
_UNSOLVED = (
    "now() can only be compared with a row's own time, in a condition that is joined to the others by AND, "
    "as "
    "in `at > now() - INTERVAL 24 HOUR`. It may be moved by days or shorter units, or truncated. For two "
    "cases, use UNION ALL."
)


def has_clock(expr: Expr) -> bool:
    return "now()" in expr.text and any(each is NOW for each in expr.walk())


def is_bound(test: Expr) -> bool:
    return isinstance(test, Call) and test.function in (ENTERS, LEAVES)


def _fixed(span: Expr) -> Expr:
    if span.type.kind == "int":
        return arithmetic("*", _DAY, span)
    if not (isinstance(span, Constant) and isinstance(span.value, Interval)) or span.value.months:
        raise Mistake(_UNSOLVED)
    return span


def _with_room(time: Expr) -> Expr:
    """9999-12-31 often stands for never, and cannot be moved on. No clock tells it from a nearer time."""
    return case([(compare(">", time, _FUTURE), _FUTURE), (compare("<", time, _PAST), _PAST)], time)


def _first_reaching(moving: Expr, value: Expr) -> Expr:
    """The first instant at which `moving`, which never falls, is `value` or more."""
    if moving is NOW:
        return value
    assert isinstance(moving, Call)
    name, args = moving.function.name, moving.args
    if name in ("CAST<TIMESTAMP>", "CAST<TIMESTAMPTZ>"):
        return _first_reaching(args[0], value)
    if name == "+" and not has_clock(args[1]):
        return _first_reaching(args[0], arithmetic("-", value, _fixed(args[1])))
    width, inner = (_DAY, args[0]) if name == "CAST<DATE>" else (args[0], args[-1])
    if name not in ("CAST<DATE>", "time_bucket") or len(args) > 2 or not isinstance(width, Constant):
        raise Mistake(_UNSOLVED)
    return _first_reaching(
        inner, arithmetic("+", apply("time_bucket", [width, arithmetic("-", value, _TICK)]), width)
    )


def _solved(name: str, moving: Expr, value: Expr) -> Expr:
    if has_clock(value):
        moving, value, name = value, moving, MIRRORED[name]
    if has_clock(value):
        raise Mistake(_UNSOLVED)
    if (spans := operands(moving, "LENGTH_OF")) and (ends := operands(spans[0], "-")) and len(ends) == 2:
        if not isinstance(value, Constant) or value.value is None:
            raise Mistake(_UNSOLVED)
        span = Constant(Interval(0, 0, value.value), INTERVAL, value.parameter)
        if has_clock(ends[0]):
            return _solved(name, ends[0], arithmetic("+", _with_room(ends[1]), span))
        return _solved(MIRRORED[name], ends[1], arithmetic("+", _with_room(ends[0]), negate(span)))
    if moving.type.kind not in MOMENTS:
        raise Mistake(_UNSOLVED)
    value = cast(value, DATETIME)
    reaches = value if moving is NOW else _first_reaching(moving, _with_room(value))
    passes = _first_reaching(moving, arithmetic("+", _with_room(value), _TICK))
    enters, leaves = {"=": (reaches, passes), ">=": (reaches, None), ">": (passes, None)}.get(
        name, (None, reaches if name == "<" else passes)
    )
    return and_(*(Call(bound, [at], BOOL) for bound, at in ((ENTERS, enters), (LEAVES, leaves)) if at))


def with_bounds(condition: Expr) -> Expr:
    """With ENTERS and LEAVES in place of each comparison with the clock."""
    tests = []
    for test in conjuncts(condition):
        if has_clock(test):
            if not isinstance(test, Call) or test.function.name not in ("=", "<", "<=", ">", ">="):
                raise Mistake(_UNSOLVED)
            test = _solved(test.function.name, *test.args)
        tests.append(test)
    return and_(*tests)
