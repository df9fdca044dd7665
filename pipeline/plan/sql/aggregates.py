"""SQL's aggregate functions, as the engine's own. Each gives the value of a call as an expression."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pipeline.data.fields import FieldType
from pipeline.dataflow.aggregates.collect import Collect
from pipeline.dataflow.aggregates.functions import Avg, Count, CountDistinct, First, Last, Max, Min, Sum
from pipeline.dataflow.aggregates.statistics import Quantile, StdDev, Variance
from pipeline.expr import logic
from pipeline.expr.casts import cast
from pipeline.expr.functions.nested import packed
from pipeline.expr.functions.registry import apply, fixed
from pipeline.expr.tree import Expr
from pipeline.expr.types import (
    BOOL,
    DIGITS,
    FLOAT,
    INT,
    NUMBERS,
    TEXT,
    TIMESTAMP,
    Mistake,
    decimal,
    list_of,
    nullable,
    sql_name,
    stored,
)
from pipeline.expr.values import constant
from pipeline.plan.sql.relations import Invocation, Sort, changed

ORDERED = ("list", "array_agg", "string_agg", "group_concat", "listagg", "first", "last", "any_value")


class Request(NamedTuple):
    name: str
    args: list[Expr]
    distinct: bool
    where: Expr | None
    order: tuple[Sort, ...]
    column: Callable[[Invocation, FieldType], Expr]
    """Asks for an aggregate to be computed, and gives its column."""

    def takes(self, least: int, most: int = 0) -> list[Expr]:
        if not least <= len(self.args) <= (most or least):
            counts = f"{least} or {most} arguments" if most else f"{least} argument{'s' * (least > 1)}"
            raise Mistake(f"{self.name} takes {counts}, and was given {len(self.args)}.")
        return self.args

    def of_rows_in(self, order: tuple[Sort, ...]) -> "Request":
        """A call that depends on the order of its rows, and gives none, takes that of its table."""
        inherits = self.name in ORDERED and not (self.order or self.distinct)
        return self._replace(order=in_use(order)) if inherits else self

    def plain(self, type: FieldType, cls: Callable[..., Any], *args: Expr, **options: Any) -> Expr:
        def make(*fields: str, where: str | None, order: object) -> Any:
            return cls(*fields, **options, where=where)

        return self.column(
            Invocation(f"{getattr(cls, '__name__', '')}{options or ''}", make, args, self.where), type
        )


def sortable(expr: Expr) -> Expr:
    if not stored(expr.type).scalar:
        raise Mistake(f"Values of {sql_name(expr.type)} cannot be ordered or grouped. Use their parts.")
    return cast(expr, TEXT) if expr.type.kind == "enum" else expr


def in_use(order: tuple[Sort, ...]) -> tuple[Sort, ...]:
    return changed(order, Expr, sortable)


def _number(call: Request, value: Expr) -> Expr:
    if value.type.kind not in (*NUMBERS, "bool", "null"):
        advice = "Use epoch(...) for its seconds." if value.type.kind == "interval" else "CAST it."
        raise Mistake(f"{call.name} takes numbers, and this is a {sql_name(value.type)}. {advice}")
    return cast(value, INT) if value.type.kind in ("bool", "null") else value


def _count(call: Request) -> Expr:
    if not call.takes(0, 1):
        return call.plain(INT, Count)
    [value] = call.args
    if call.distinct:
        return call.plain(INT, CountDistinct, value if stored(value.type).scalar else packed(value))
    if not value.type.scalar:
        value = logic.case([(logic.not_(logic.is_null(value)), logic.TRUE)])
    return call.plain(INT, Count, value)


def _sum(call: Request) -> Expr:
    type = (value := _number(call, *call.takes(1))).type
    total = decimal(max(type.precision, DIGITS), type.scale) if type.kind == "decimal" else type
    return call.plain(nullable(FLOAT if type.kind == "real" else total), Sum, value, distinct=call.distinct)


def _of_numbers(cls: Callable[..., Any], call: Request, **options: Any) -> Expr:
    return call.plain(nullable(FLOAT), cls, _number(call, *call.takes(1)), distinct=call.distinct, **options)


def _count_if(call: Request) -> Expr:
    return _sum(call._replace(args=[logic.boolean(*call.takes(1))]))


def _extreme(cls: Callable[..., Any], call: Request, type: FieldType | None = None) -> Expr:
    value = sortable(*call.takes(1)) if type is None else logic.boolean(*call.takes(1))
    return call.plain(nullable(value.type), cls, value)


def _by_order(cls: Callable[..., Any], call: Request) -> Expr:
    def make(field: str, by: str, *, where: str | None, order: object) -> Any:
        return cls(field, order_by=by, where=where)

    value, by = map(sortable, call.takes(2))
    if call.order:  # which settles a tie
        call = _present(_present(call, by), value)
        return _first(call._replace(order=(Sort(by, cls is Last), *call.order), distinct=False))
    return call.column(Invocation(cls.__name__, make, (value, by), call.where), nullable(value.type))


def _quantile(continuous: bool | None, call: Request) -> Expr:
    """With None, it is the median, which interpolates where it can."""
    value, share = call.takes(2) if continuous is not None else (*call.takes(1), constant(0.5))
    value, q = sortable(value), fixed(cast(share, FLOAT), "The quantile")
    if call.distinct or not 0 <= q <= 1:
        raise Mistake(f"{call.name} takes a share from 0 to 1, and no DISTINCT.")
    if any(term.descending for term in call.order):
        raise Mistake(f"{call.name} counts from the least value. Leave out DESC, and give 1 less the share.")
    interpolates = value.type.kind in (*NUMBERS, "date", "timestamp", "datetime", "time")
    if continuous and not interpolates:
        raise Mistake(f"There are no values between those of a {sql_name(value.type)}. Use quantile_disc.")
    continuous = interpolates and continuous is not False
    type = (
        {"int": FLOAT, "real": FLOAT, "date": TIMESTAMP}.get(value.type.kind, value.type)
        if continuous
        else value.type
    )
    found = call.plain(nullable(type), Quantile, value, q=q, continuous=continuous)
    return cast(found, value.type) if value.type.kind == "real" else found


def _list(call: Request, limit: int | None = None) -> Expr:
    [value] = call.takes(1)
    value = sortable(value) if call.distinct and call.order else value
    if call.distinct and any(term.expr != value for term in call.order):
        raise Mistake(f"With DISTINCT, {call.name} can be ordered only by its own argument.")

    def make(field: str, *, where: str | None, order: Any) -> Any:
        return Collect(field, order_by=order or None, limit=limit, distinct=call.distinct, where=where)

    stored(value.type)
    invocation = Invocation(
        f"list{call.distinct, limit}", make, (value,), call.where, call.order, skips_nulls=False
    )
    return call.column(invocation, nullable(list_of(value.type)))


def _present(call: Request, value: Expr) -> Request:
    return call._replace(
        args=[value], where=logic.and_(call.where or logic.TRUE, logic.not_(logic.is_null(value)))
    )


def _string_agg(call: Request) -> Expr:
    value, separator, *_ = *call.takes(1, 2), constant(",")
    fixed(separator, "The separator")
    return apply("array_to_string", [_list(_present(call, value)), separator])


def _first(call: Request, *, last: bool = False) -> Expr:
    if not call.order:
        raise Mistake(
            f"Rows have no order of their own. Write {call.name}(x ORDER BY ...), or use min or max."
        )
    order = tuple(Sort(expr, down != last, first != last) for expr, down, first in call.order)
    return apply("list_extract", [_list(call._replace(order=order), 1), constant(1)])


def _any_value(call: Request) -> Expr:
    return _first(_present(call, *call.takes(1))) if call.order else _extreme(Min, call)


_BY_NAMES: dict[str, Callable[[Request], Expr]] = {
    "count count_star": _count,
    "count_if countif": _count_if,
    "sum": _sum,
    "avg mean": partial(_of_numbers, Avg),
    "min": partial(_extreme, Min),
    "max": partial(_extreme, Max),
    "bool_and": partial(_extreme, Min, type=BOOL),
    "bool_or": partial(_extreme, Max, type=BOOL),
    "arg_min argmin min_by": partial(_by_order, First),
    "arg_max argmax max_by": partial(_by_order, Last),
    "var_samp variance": partial(_of_numbers, Variance),
    "var_pop": partial(_of_numbers, Variance, population=True),
    "stddev_samp stddev": partial(_of_numbers, StdDev),
    "stddev_pop": partial(_of_numbers, StdDev, population=True),
    "median": partial(_quantile, None),
    "quantile_cont percentile_cont": partial(_quantile, True),
    "quantile_disc quantile percentile_disc": partial(_quantile, False),
    "list array_agg": _list,
    "string_agg group_concat listagg": _string_agg,
    "first": _first,
    "last": partial(_first, last=True),
    "any_value": _any_value,
}
AGGREGATES = {name: make for names, make in _BY_NAMES.items() for name in names.split()}
