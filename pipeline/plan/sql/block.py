"""The expressions of one SELECT.

An aggregate, a window function or a subquery becomes a column that does not exist yet. `attach` adds what
computes it, once the clause's input is known.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlglot import exp

from pipeline.data.fields import FieldType
from pipeline.expr import logic
from pipeline.expr.casts import cast
from pipeline.expr.functions.nested import item_type
from pipeline.expr.functions.registry import apply
from pipeline.expr.syntax import Syntax
from pipeline.expr.translator import COMPARISONS, Translator, is_clock
from pipeline.expr.tree import Column, Expr, operands
from pipeline.expr.types import BOOL, DATE, INT, TIMESTAMP, Mistake, nullable, sql_name
from pipeline.expr.values import constant
from pipeline.plan.sql import subqueries
from pipeline.plan.sql.aggregates import AGGREGATES, Request, in_use, sortable
from pipeline.plan.sql.clock import NOW, with_bounds
from pipeline.plan.sql.decorrelation import dependent_join
from pipeline.plan.sql.relations import (
    Aggregate,
    Invocation,
    Over,
    Project,
    Relation,
    Result,
    Sort,
    columns_in,
    filtered,
    fresh,
)
from pipeline.plan.sql.scope import Scope
from pipeline.plan.sql.subqueries import Computation, Existence, Lookup
from pipeline.plan.sql.window_functions import WINDOW_FUNCTIONS, Windowing, window_call

if TYPE_CHECKING:
    from pipeline.plan.sql.binder import Binder

_ALLOWED_IN = {
    "An aggregate": ("SELECT", "HAVING", "QUALIFY", "ORDER BY", "a window function"),
    "A window function": ("SELECT", "QUALIFY", "ORDER BY"),
    "unnest": ("SELECT",),
    "now()": ("WHERE", "HAVING", "QUALIFY"),
}
_INSTEAD = {
    "An aggregate": "Use HAVING, or compute it in a subquery.",
    "A window function": "Use QUALIFY, or compute it in a subquery.",
    "unnest": "Put it in FROM.",
    "now()": "Every row would keep changing. Compare it in WHERE, as in `at > now() - INTERVAL 1 HOUR`.",
}


class Item(NamedTuple):
    """A column that waits for a list to be unnested."""

    items: Expr


class Grouping(NamedTuple):
    keys: tuple[Expr, ...]


Deferred = Lookup | Existence | Computation | Windowing | Item | Grouping


def _listed(node: Syntax) -> bool:
    return not isinstance(node.unnest(), exp.Query | exp.Values)


class Block(Translator):
    def __init__(self, binder: "Binder", scope: Scope, windows: Mapping[str, Syntax] | None = None) -> None:
        super().__init__(binder.source, binder.environment)
        self._binder, self.scope, self.windows = binder, scope, windows or {}
        self.deferred: dict[str, Deferred] = {}
        self.aggregates: dict[str, Invocation] = {}
        self.prefer: Callable[[str], Expr | None] = lambda name: None
        """What a bare name stands for ahead of any column, outside aggregates."""
        self.situation = ""
        """The clause or the kind of call that is being read, as messages name it."""
        scope.aggregate = self._aggregate_column
        self._columns: dict[Any, Column] = {}
        self._subqueries: dict[int, Expr] = {}

    def __call__(self, node: Syntax) -> Expr:
        return self.scope.padded(super().__call__(node))

    @contextmanager
    def clause(self, name: str) -> Iterator[None]:
        before, self.situation = self.situation, name
        try:
            yield
        finally:
            self.situation = before

    def _check(self, what: str) -> None:
        if self.situation not in _ALLOWED_IN[what]:
            raise Mistake(f"{what} cannot be used in {self.situation}. {_INSTEAD[what]}")

    def _other_functions(self) -> Iterable[str]:
        return *AGGREGATES, *WINDOW_FUNCTIONS

    def column(self, parts: list[str], node: Syntax) -> tuple[Expr, list[str]]:
        if len(parts) == 1 and self.situation != "an aggregate" and (found := self.prefer(parts[0])):
            return found, []
        return self.scope.resolve(parts)

    def subquery(self, node: Syntax) -> Result:
        if self.situation in ("a table function", "VALUES", "LIMIT"):
            raise Mistake(f"A subquery cannot be used in {self.situation}. Join it, or use a parameter.")
        return self._binder.subquery(node, self.scope)

    def sort(self, node: Syntax, expr: Expr | None = None, *, used: bool = True) -> Sort:
        self.source.only(node, "this", "desc", "nulls_first")
        expr, how = expr or self(node.this), (bool(node.args.get(f)) for f in ("desc", "nulls_first"))
        with self.source.at(node):
            return Sort(sortable(expr) if used else expr, *how)

    def defer(self, what: Deferred, stem: str, type: FieldType) -> Column:
        key = (*what[:2], what.inherits, what.call.identity) if isinstance(what, Windowing) else what
        if (found := self._columns.get((stem, key))) is None:
            found = self._columns[stem, key] = fresh(stem, type)
            self.deferred[found.name] = what
        return found

    def _reads_own(self, value: Any) -> bool:
        own = {each.column.name for each in self.scope.entries} | self.deferred.keys()
        return bool(columns_in(value) & own)

    def _aggregate_column(self, call: Invocation, type: FieldType) -> Expr:
        """An aggregate that reads only an enclosing query's columns belongs to that query."""
        if columns_in(call) and not self._reads_own(call):
            outer = self.scope.outer
            if outer is None or outer.aggregate is None:
                raise Mistake("This aggregate reads only another table's columns. Compute it in a subquery.")
            return outer.aggregate(call, type)
        self._check("An aggregate")
        if (key := call.identity) not in self._columns:
            self._columns[key] = fresh(call.name, type)
            self.aggregates[self._columns[key].name] = call
        return self._columns[key]

    def request(self, node: Syntax, column: Callable[[Invocation, FieldType], Expr]) -> Request:
        """Reads the call of an aggregate or of a window function."""
        where, order, distinct, args = None, list[Syntax](), False, []
        while not isinstance(node, exp.Anonymous):
            if isinstance(node, exp.Filter):
                where = logic.boolean(self(node.expression.this))
            elif isinstance(node, exp.WithinGroup):
                order = node.expression.expressions
            elif not isinstance(node, exp.IgnoreNulls | exp.RespectNulls):
                raise Mistake("Only an aggregate or a window function can have OVER or FILTER.")
            node = node.this
        name, ahead = node.name.lower(), node.expressions[::-1]
        while ahead:
            arg = ahead.pop()
            if isinstance(arg, exp.Distinct):
                distinct, ahead = True, ahead + arg.expressions[::-1]
            elif isinstance(arg, exp.Order):
                order, ahead = arg.expressions, [*ahead, arg.this]
            elif isinstance(arg, exp.RespectNulls) or (
                isinstance(arg, exp.IgnoreNulls)
                and name in ("first", "last", *WINDOW_FUNCTIONS)
                and self.situation != "an aggregate"
                and not order
            ):
                ahead.append(arg.this)
            elif not (isinstance(arg, exp.Star) and name == "count" and not distinct):
                args.append(self(arg))
        sorts = tuple(map(self.sort, order))
        if name.startswith("percentile_"):
            if len(sorts) != 1 or sorts[0].descending:
                raise Mistake(f"Write {name}(share) WITHIN GROUP (ORDER BY x), in ascending order.")
            args = [sorts[0].expr, *args]
        return Request(name, args, distinct, where, sorts, column)

    def special(self, node: Syntax) -> Expr | None:
        name = node.name.lower() if isinstance(node, exp.Anonymous) else ""
        if name in self.environment.functions:
            return None
        if name in AGGREGATES or isinstance(node, exp.Filter | exp.WithinGroup):
            with self.clause("an aggregate"):
                call = self.request(node, self._aggregate_column)
            if call.name not in AGGREGATES:
                raise Mistake(f"{call.name} is not an aggregate, so it cannot have FILTER or WITHIN GROUP.")
            order = self.scope.order if self.scope.order and self._reads_own(tuple(call.args)) else ()
            return AGGREGATES[call.name](call.of_rows_in(order))
        if isinstance(node, exp.Window):
            self._check("A window function")
            with self.clause("a window function"):
                return window_call(self, node)
        if name.startswith(("approx_", "reservoir_")):
            raise Mistake("Nothing is approximated. Use count(DISTINCT x) or quantile_disc(x, share).")
        if name in WINDOW_FUNCTIONS:
            raise Mistake(f"{name} needs OVER (...).")
        if name in ("grouping", "grouping_id"):
            self._check("An aggregate")
            return self.defer(Grouping(tuple(map(self, node.expressions))), name, INT)
        if isinstance(node, exp.Unnest | exp.Explode) or name == "unnest":
            self._check("unnest")
            with self.clause("a window function"):
                items = self.list_in(node)
            return self.defer(Item(items), "item", nullable(item_type(items)))
        if is_clock(node):
            self._check("now()")
            day = isinstance(node, exp.CurrentDate) or name in ("today", "current_date")
            return cast(NOW, DATE if day else TIMESTAMP if isinstance(node, exp.Localtimestamp) else NOW.type)
        # An alias is translated in each clause that uses it, and its subquery must give one column in all.
        if id(node) not in self._subqueries and (found := self._with_subquery(node, name)) is not None:
            self._subqueries[id(node)] = found
        return self._subqueries.get(id(node))

    def list_in(self, node: Syntax) -> Expr:
        if len(args := node.expressions or [node.this]) != 1:
            raise Mistake(
                "unnest takes one list. To go through several together, call it for each in SELECT."
            )
        if (items := self(args[0])).type.kind not in ("list", "null"):
            raise Mistake(f"unnest takes a list, and this is a {sql_name(items.type)}.")
        return items

    def _with_subquery(self, node: Syntax, name: str) -> Expr | None:
        if isinstance(node, exp.Query | exp.Values):
            return subqueries.scalar(self, node)
        if isinstance(node, exp.Exists) or (name == "exists" and len(node.expressions) == 1):
            return subqueries.exists(self, self.subquery(node.expressions[0] if name else node.this).relation)
        if (name == "array" or isinstance(node, exp.Array)) and len(node.expressions) == 1:
            bare = isinstance(node.expressions[0], exp.Select | exp.SetOperation)
            return subqueries.array(self, node.expressions[0]) if bare else None
        if isinstance(node, exp.In):
            query = node.args.get("query") or next(
                (e for e in node.expressions if isinstance(e, exp.Values)), None
            )
            return subqueries.quantified(self, "=", node.this, query) if query else None
        if type(node) in COMPARISONS and isinstance(right := node.expression, exp.Any | exp.All):
            comparison, every = COMPARISONS[type(node)], isinstance(right, exp.All)
            if not _listed(right.this):
                return subqueries.quantified(self, comparison, node.this, right.this, every=every)
            if (comparison, every) != ("=", False):
                raise Mistake(
                    "A list can follow only = ANY. For other comparisons, use list_min or list_max."
                )
            items, value = self(right.this), self(node.this)
            has_null = logic.not_(logic.is_null(apply("list_position", [items, constant(None)])))
            found = logic.and_(logic.not_(logic.is_null(items)), apply("list_contains", [items, value]))
            return logic.or_(found, logic.and_(has_null, logic.UNKNOWN))
        return None

    def attach(self, relation: Relation, value: Any, base: Relation | None = None) -> Relation:
        """Adds the deferred columns that some expressions read. `base` has the same rows, or more."""
        base = base or relation
        for name in sorted(columns_in(value) & self.deferred.keys()):
            if name not in relation.columns:
                relation = self._attached(relation, name, base)
        return relation

    def _prepared(self, relation: Relation, subquery: Relation, base: Relation) -> Relation:
        return self.attach(relation, tuple(subquery.free_columns(frozenset(self.deferred))), base)

    def _attached(self, relation: Relation, name: str, base: Relation) -> Relation:
        match what := self.deferred[name]:
            case Computation(expr):
                return Project(self.attach(relation, expr, base), {name: expr})
            case Lookup(subquery):
                return dependent_join("left", self._prepared(relation, subquery, base), subquery, base=base)
            case Existence(subquery):
                mark = fresh("found", nullable(BOOL))
                marks = Aggregate(subquery, {mark.name: logic.TRUE}, {})
                joined = dependent_join("left", self._prepared(relation, subquery, base), marks, base=base)
                return Project(joined, {name: logic.not_(logic.is_null(mark))})
            case Windowing(by, order, _, inherits):
                calls = {
                    other: each.call
                    for other, each in self.deferred.items()
                    if isinstance(each, Windowing) and each._replace(call=what.call) == what
                }
                order = in_use(self.scope.order) if inherits else order
                return Over(self.attach(relation, (by, order, calls), base), by, order, calls)
        word = "unnest" if isinstance(what, Item) else "grouping"
        raise Mistake(
            f"{word} cannot be used here. Put it in a subquery, or in the select list of a GROUP BY."
        )

    def test(self, node: Syntax, clause: str) -> Expr:
        with self.clause(clause), self.source.at(node):
            return with_bounds(logic.when_true(logic.boolean(self(node))))

    def filter(self, relation: Relation, condition: Expr) -> Relation:
        """Tests that read an outer query's columns come last, where a join can take them."""
        tests, known = logic.conjuncts(condition), relation.columns | self.deferred.keys()
        base = relation = filtered(relation, *(test for test in tests if test.columns <= relation.columns))
        correlated = []
        for test in (test for test in tests if not test.columns <= base.columns):
            [asked] = operands(test, "NOT") or [test]
            if isinstance(asked, Column) and isinstance(found := self.deferred.get(asked.name), Existence):
                prepared = self._prepared(relation, found.relation, base)
                relation = dependent_join(
                    "semi" if asked is test else "anti", prepared, found.relation, base=base
                )
            elif test.columns <= known:
                relation = filtered(self.attach(relation, test, base), test)
            else:
                correlated.append(test)
        return filtered(self.attach(relation, tuple(correlated), base), *correlated)
