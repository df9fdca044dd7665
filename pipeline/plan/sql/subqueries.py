"""Subqueries in expressions. Each becomes lookups and existences, which joins can answer."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from sqlglot import exp

from pipeline.data.fields import FieldType
from pipeline.expr import logic
from pipeline.expr.functions.registry import apply
from pipeline.expr.logic import NEGATED, UNKNOWN, and_, compare, is_null, not_, or_
from pipeline.expr.syntax import Syntax
from pipeline.expr.tree import Column, Constant, Expr
from pipeline.expr.types import BOOL, Mistake, list_of, nullable
from pipeline.expr.values import constant
from pipeline.plan.sql.aggregates import AGGREGATES, Request, in_use
from pipeline.plan.sql.relations import (
    Aggregate,
    Invocation,
    Relation,
    Result,
    Sort,
    Values,
    filtered,
    fresh,
    is_single,
    peeled,
)

if TYPE_CHECKING:
    from pipeline.plan.sql.block import Block


class Lookup(NamedTuple):
    """A relation with at most one row for each outer row. Its columns are null where it has none."""

    relation: Relation


class Existence(NamedTuple):
    relation: Relation


class Computation(NamedTuple):
    expr: Expr


def _looked_up(block: "Block", relation: Relation, expr: Expr) -> Expr:
    """An expression on a lookup's columns. A count of no rows is 0, and any other aggregate null."""
    own, lookup = {}, Lookup(relation)
    for part in expr.walk():
        if isinstance(part, Column) and part.name in relation.columns:
            block.deferred[part.name] = lookup
            column = Column(part.name, nullable(part.type))
            counts = (
                isinstance(relation, Aggregate) and part.name in relation.calls and not part.type.nullable
            )
            own[part.name] = logic.coalesce(column, constant(0)) if counts else column
    return expr.substitute(own)


def _aggregated(
    block: "Block", relation: Relation, *calls: tuple[str, list[Expr]], order: tuple[Sort, ...] = ()
) -> list[Expr]:
    invocations: dict[str, Invocation] = {}

    def column(call: Invocation, type: FieldType) -> Expr:
        invocations[(made := fresh(call.name, type)).name] = call
        return made

    values = [AGGREGATES[name](Request(name, args, False, None, order, column)) for name, args in calls]
    aggregate = Aggregate(relation, {}, invocations)
    return [_looked_up(block, aggregate, each) for each in values]


def _only_column(result: Result) -> Column:
    if len(result.columns) != 1:
        raise Mistake(f"This subquery must give one column, and gives {len(result.columns)}.")
    return result.columns[0]


def scalar(block: "Block", node: Syntax) -> Expr:
    result = block.subquery(node)
    value, (core, tests, computed) = _only_column(result), peeled(result.relation)
    if isinstance(core, Values) and core.rows == [[]] and not tests:
        return value.substitute(computed)
    if isinstance(core, Aggregate) and core.total and not tests:
        return _looked_up(block, replace(core, total=False), value.substitute(computed))
    if is_single(result.relation):
        return _looked_up(block, result.relation, value)
    if value.type.item or value.type.records:
        count, items = _aggregated(block, result.relation, ("count", []), ("list", [value]))
        only = apply("list_extract", [items, constant(1)])
    else:
        count, only = _aggregated(block, result.relation, ("count", []), ("min", [value]))
    several = apply("error", [constant("a subquery that stands for one value gave more than one row")])
    return logic.case([(compare(">", count, constant(1)), several)], only)


def array(block: "Block", node: Syntax) -> Expr:
    result = block.subquery(node)
    value = _only_column(result)
    [items] = _aggregated(block, result.relation, ("list", [value]), order=in_use(result.order))
    return logic.coalesce(items, Constant([], list_of(value.type)))


def exists(block: "Block", relation: Relation) -> Expr:
    return block.defer(Existence(relation), "found", BOOL)


def quantified(block: "Block", name: str, left: Syntax, node: Syntax, *, every: bool = False) -> Expr:
    """`left = ANY (node)` is true if some row makes it so, else null if some row leaves it open."""
    if every:
        return not_(quantified(block, NEGATED[name], left, node))
    result = block.subquery(node)
    values = [block(each) for each in (left.expressions if isinstance(left, exp.Tuple) else [left])]
    if len(values) != len(result.columns) or (len(values) > 1 and name != "="):
        raise Mistake(
            f"This compares {len(values)} values with a subquery of {len(result.columns)} columns. Give both "
            "as many, and compare several only by IN."
        )
    pairs = [logic.comparable(pair, ordered=name != "=") for pair in zip(values, result.columns, strict=True)]
    for pair in pairs:
        if pair[0].columns and not isinstance(pair[0], Column):
            pair[0] = block.defer(Computation(pair[0]), "value", pair[0].type)
    if len(pairs) > 1:
        test = and_(*(compare("=", *pair) for pair in pairs))
        open_ = exists(block, filtered(result.relation, is_null(test))) if test.type.nullable else logic.FALSE
        return or_(exists(block, filtered(result.relation, test)), and_(open_, UNKNOWN))
    [(ours, theirs)] = pairs
    if name == "=":
        found = exists(block, filtered(result.relation, compare("=", ours, theirs)))
    else:
        ends = {"<>": ("min", "max"), "<": ("max",), "<=": ("max",)}.get(name, ("min",))
        extremes = _aggregated(block, result.relation, *((end, [theirs]) for end in ends))
        found = or_(*(logic.coalesce(compare(name, ours, each), logic.FALSE) for each in extremes))
    if not (ours.type.nullable or theirs.type.nullable):
        return found
    # Unlike a count, this changes only when the subquery gets its first row or null, or loses its last.
    [has_null] = _aggregated(block, result.relation, ("max", [is_null(theirs)]))
    return or_(found, and_(not_(is_null(has_null)), or_(is_null(ours), has_null), UNKNOWN))
