"""Calls with OVER. Each becomes one or two columns of the `over` step, and an expression on those."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlglot import exp

from pipeline.data.fields import FieldType
from pipeline.dataflow.aggregates.collect import Nth
from pipeline.dataflow.aggregates.functions import Count
from pipeline.dataflow.over.functions import Frame, Framed, Rank, Shift
from pipeline.errors import suggest
from pipeline.expr import logic
from pipeline.expr.arithmetic import arithmetic
from pipeline.expr.casts import cast, coerce
from pipeline.expr.functions.registry import fixed
from pipeline.expr.syntax import Syntax
from pipeline.expr.tree import Expr
from pipeline.expr.types import FLOAT, INT, NUMBERS, Mistake, nullable, stored
from pipeline.expr.values import constant
from pipeline.plan.sql.aggregates import AGGREGATES, ORDERED, Request, sortable
from pipeline.plan.sql.relations import Invocation, Sort

if TYPE_CHECKING:
    from pipeline.plan.sql.block import Block

_ONE = constant(1)


class Windowing(NamedTuple):
    """A column that waits for its `over` step."""

    by: tuple[Expr, ...]
    order: tuple[Sort, ...]
    call: Invocation
    inherits: bool = False  # it has no order, and depends on that of its table


class _Window(NamedTuple):
    column: Callable[[Invocation, FieldType], Expr]
    frame: Frame
    skips_nulls: bool

    def framed(self, call: Invocation, type: FieldType, frame: Frame | None = None) -> Expr:
        frame = frame or self.frame

        def make(*fields: str, **options: Any) -> Framed:
            return Framed(call.make(*fields, **options), frame)

        return self.column(call._replace(name=f"{call.name} {frame}", make=make), type)

    def rank(self, kind: Any) -> Expr:
        return self.column(Invocation(kind, lambda **_: Rank(kind)), INT)

    def rows(self, end: int | None = None) -> Expr:
        return self.framed(Invocation("Count", lambda **_: Count()), INT, Frame("range", None, end))

    def nth(self, value: Expr, n: int, frame: Frame | None = None) -> Expr:
        stored(value.type)
        where = logic.not_(logic.is_null(value)) if self.skips_nulls else None
        call = Invocation(f"nth {n}", lambda field, where, order: Nth(field, n, where=where), (value,), where)
        return self.framed(call, nullable(value.type), frame)


def _whole(expr: Expr, what: str, least: int | None = None) -> int:
    value = fixed(expr, what)
    if expr.type.kind != "int" or (least is not None and value < least):
        raise Mistake(f"{what} must be a whole number{'' if least is None else f' from {least}'}.")
    return int(value)


def _shift(window: _Window, call: Request) -> Expr:
    value, *options = call.takes(1, 3)
    offset = _whole(options[0], "The offset") if options else 1
    offset, args = (
        -offset if call.name == "lag" else offset,
        (value, *(coerce(d, value.type) for d in options[1:])),
    )
    stored(value.type)
    if window.skips_nulls and offset:
        if offset < -1:
            raise Mistake("With IGNORE NULLS, it can look back by one value. Filter the nulls out first.")
        frame = Frame("rows", None, -1) if offset < 0 else Frame("rows", 1, None)
        return logic.coalesce(window.nth(value, offset, frame), *args[1:])

    def make(field: str, default: str | None = None, **_: object) -> Shift:
        return Shift(field, offset, default)

    return window.column(Invocation(f"shift {offset}", make, args), nullable(value.type))


def _percent_rank(window: _Window, call: Request) -> Expr:
    before, others = (arithmetic("-", each, _ONE) for each in (window.rank("rank"), window.rows()))
    return logic.case(
        [(logic.compare(">", others, constant(0)), arithmetic("/", before, others))], constant(0.0)
    )


def _ntile(window: _Window, call: Request) -> Expr:
    """The first buckets have one row more than the rest."""
    buckets, rows = constant(_whole(call.takes(1)[0], "The number of buckets", 1)), window.rows()
    before, size = arithmetic("-", window.rank("row_number"), _ONE), arithmetic("//", rows, buckets)
    large, spare = arithmetic("+", size, _ONE), arithmetic("%", rows, buckets)
    in_large = logic.compare("<", before, arithmetic("*", spare, large))
    later = arithmetic("//", arithmetic("-", before, spare), size)
    return arithmetic("+", logic.case([(in_large, arithmetic("//", before, large))], later), _ONE)


WINDOW_FUNCTIONS: dict[str, Callable[[_Window, Request], Expr]] = {
    "row_number": lambda window, call: window.rank(call.name),
    "rank": lambda window, call: window.rank(call.name),
    "dense_rank": lambda window, call: window.rank(call.name),
    "percent_rank": _percent_rank,
    "cume_dist": lambda window, _: arithmetic("/", window.rows(0), window.rows()),
    "ntile": _ntile,
    "lag": _shift,
    "lead": _shift,
    "first_value": lambda window, call: window.nth(call.takes(1)[0], 1),
    "last_value": lambda window, call: window.nth(call.takes(1)[0], -1),
    "nth_value": lambda window, call: window.nth(call.takes(2)[0], _whole(call.args[1], "The place", 1)),
}
_OF_PEERS = ("rank", "dense_rank", "percent_rank", "cume_dist")
_WITH_NO_ARGUMENT = ("row_number", *_OF_PEERS)


def _offset(block: "Block", node: Syntax, unit: str, order: tuple[Sort, ...]) -> Any:
    offset = block(node)
    if unit == "rows":
        return _whole(offset, "A frame's number of rows", 0)
    if len(order) != 1:
        raise Mistake("A RANGE frame with an offset needs exactly one term in ORDER BY.")
    kind, value = order[0].expr.type.kind, fixed(offset, "A frame's offset")
    if kind == "real":  # the frame's ends would have to be rounded to 32 bits
        raise Mistake("A RANGE frame with an offset cannot be ordered by a REAL. Cast it to DOUBLE.")
    if (
        offset.type.kind == "interval"
        and kind in ("date", "timestamp", "datetime", "time")
        and not value.months
    ):
        span: Any = timedelta(value.days, 0, value.micros)
    elif offset.type.kind == "int" and kind == "date":
        span = timedelta(value)
    elif offset.type.kind in NUMBERS and kind in NUMBERS and (offset.type.kind != "float" or kind == "float"):
        span = fixed(cast(offset, FLOAT), "It") if kind == "float" else value
    else:
        raise Mistake("A RANGE offset is a number for numbers, and an INTERVAL of days or less for times.")
    if span < span * 0:
        raise Mistake("A frame's offset cannot be negative.")
    return span


def _frame(block: "Block", spec: Syntax | None, order: tuple[Sort, ...]) -> Frame:
    if spec is None:
        return Frame("range", None, 0)
    unit: Any = spec.text("kind").lower()
    if unit not in ("rows", "range") or spec.args.get("exclude"):
        raise Mistake("A frame is ROWS or RANGE, with no EXCLUDE. For GROUPS, use RANGE over a dense_rank().")
    ends: list[Any] = []
    for end, wrong in (("start", "following"), ("end", "preceding")):
        given, side = spec.args.get(end) or "CURRENT ROW", spec.text(f"{end}_side").lower()
        if isinstance(given, str):
            if side == wrong:
                raise Mistake(f"A frame cannot {end} at UNBOUNDED {side.upper()}.")
            ends.append(0 if given.upper() == "CURRENT ROW" else None)
        else:
            offset = _offset(block, given, unit, order) or 0
            ends.append(-offset if side == "preceding" else offset)
    return Frame(unit, *ends)


def _clauses(block: "Block", node: Syntax, seen: tuple[str, ...] = ()) -> dict[str, Any]:
    """Its own, with those of the named window that it builds on."""
    own = {part: node.args[part] for part in ("partition_by", "order", "spec") if node.args.get(part)}
    if not (name := node.text("alias").lower()):
        return own
    if name not in block.windows or name in seen:
        raise Mistake(f"There is no window {name!r}. {suggest(name, block.windows.keys() - set(seen))}")
    return _clauses(block, block.windows[name], (*seen, name)) | own


def window_call(block: "Block", node: exp.Window) -> Expr:
    block.source.only(node, "this", "partition_by", "order", "spec", "alias", "over")
    function, clauses = node.this, _clauses(block, node)
    skipping = next(
        (each for each in (function, *function.expressions) if isinstance(each, exp.IgnoreNulls)), None
    )
    by = tuple(sortable(block(each)) for each in clauses.get("partition_by", ()))
    order = tuple(block.sort(each) for each in clauses["order"].expressions) if "order" in clauses else ()

    def column(call: Invocation, type: FieldType) -> Expr:
        return block.defer(Windowing(by, order, call, inherits), call.name.partition(" ")[0], type)

    frame, call = _frame(block, clauses.get("spec"), order), block.request(function, column)
    positioned = frame.unit == "rows" or call.name in (*ORDERED, *WINDOW_FUNCTIONS)
    inherits = bool(block.scope.order) and not order and positioned and call.name not in _OF_PEERS
    if inherits and frame.unit == "range":  # all its rows are still peers
        frame = Frame("range", None, None)
    window = _Window(column, frame, skipping is not None)
    call = call._replace(column=window.framed)
    if call.name == "any_value" and (order or inherits) and not (call.order or call.where or call.distinct):
        return window._replace(skips_nulls=True).nth(call.takes(1)[0], 1)
    if call.name in ("first", "last") and not call.order:
        call = call._replace(name=f"{call.name}_value")
    if call.name in AGGREGATES and not skipping:
        return AGGREGATES[call.name](call)
    if call.name not in WINDOW_FUNCTIONS:
        raise Mistake(f"{call.name} is not a window function. {suggest(call.name, WINDOW_FUNCTIONS)}")
    if call.distinct or call.where or call.order or (call.args and call.name in _WITH_NO_ARGUMENT):
        raise Mistake(f"{call.name} takes no such argument, and no DISTINCT, FILTER or ORDER BY of its own.")
    return WINDOW_FUNCTIONS[call.name](window, call)
