"""GROUP BY, and the rewriting of the clauses after it in terms of its keys and aggregates."""

from collections.abc import Callable
from itertools import product

from sqlglot import exp

from pipeline.expr import logic
from pipeline.expr.syntax import Syntax
from pipeline.expr.tree import Column, Constant, Expr
from pipeline.expr.types import INT, Mistake, nullable
from pipeline.plan.sql.aggregates import sortable
from pipeline.plan.sql.block import Block, Grouping
from pipeline.plan.sql.grouping_sets import expanded
from pipeline.plan.sql.relations import (
    Aggregate,
    Relation,
    changed,
    columns_in,
    fresh,
    parts,
    rewritten,
    stem_of,
)
from pipeline.plan.sql.scope import named
from pipeline.plan.sql.subqueries import Computation
from pipeline.plan.sql.window_functions import Windowing

MOST_SETS = 64
_Sets = list[tuple[Expr, ...]]


def _spelling(node: Syntax) -> str:
    return node.unnest().sql(identify=True, comments=False).lower()


class GroupBy:
    def __init__(
        self,
        block: Block,
        node: Syntax | None,
        values: Callable[[], list[Expr]],
        term: Callable[[Syntax], Expr],
    ) -> None:
        self._block, self._term = block, term
        self._sets: _Sets = [()]
        self._keys: dict[Expr, Column] = {}
        self._spellings: dict[Expr, list[Syntax]] = {}
        self._below: frozenset[str] = frozenset()
        self.is_given = node is not None  # GROUP BY ALL counts only if it finds a key
        if node is not None:
            block.source.only(node, "expressions", "all")
            with block.source.at(node):
                if node.args.get("all") and not node.expressions:
                    self._sets = [
                        tuple(each for each in values() if each.columns and not self._is_aggregated(each))
                    ]
                    self.is_given = bool(self._sets[0])
                else:
                    self._sets = self._product([self._sets_of(each) for each in node.expressions])
        if len(self._sets) > 1:
            self._check_spellings()
        for expr in dict.fromkeys(expr for each in self._sets for expr in each):
            if missing := not all(expr in each for each in self._sets):
                block.scope.missing.add(expr)
            stem = stem_of(expr.name) if isinstance(expr, Column) else "key"
            self._keys[expr] = fresh(stem, nullable(expr.type, expr.type.nullable or missing))

    def _check_spellings(self) -> None:
        """Standard SQL takes two spellings of a value for one term, and DuckDB for two."""
        for first, *others in self._spellings.values():
            for other in others:
                in_every_set = isinstance(first.parent, exp.Group) and isinstance(other.parent, exp.Group)
                if not in_every_set and _spelling(other) != _spelling(first):
                    self._block.source.refuse(
                        other,
                        "An earlier term of these grouping sets has the same value. Write the two alike, or "
                        "make them two columns of a subquery.",
                    )

    def unfolded(self, expr: Expr) -> Expr:
        """A constant that a grouping set leaves out is no longer one."""
        return self._keys[expr] if not expr.columns and expr in self._block.scope.missing else expr

    def _is_aggregated(self, expr: Expr) -> bool:
        deferred = (self._block.deferred.get(name) for name in expr.columns)
        return bool(expr.columns & self._block.aggregates.keys()) or any(
            isinstance(each, Windowing | Grouping) for each in deferred
        )

    def _product(self, factors: list[_Sets]) -> _Sets:
        sets: _Sets = [()]
        for factor in factors:
            if len(sets) * len(factor) > MOST_SETS:
                raise Mistake(f"A GROUP BY may have {MOST_SETS} grouping sets. Split it, and use UNION ALL.")
            sets = [one + other for one, other in product(sets, factor)]
        return sets

    def _sets_of(self, node: Syntax) -> _Sets:
        if isinstance(node, exp.Tuple):
            return self._product([self._sets_of(each) for each in node.expressions])
        if not isinstance(node, exp.GroupingSets | exp.Rollup | exp.Cube):
            self._spellings.setdefault(term := self._term(node), []).append(node)
            return [(term,)]
        inner = [each for part in node.expressions for each in self._sets_of(part)]
        if isinstance(node, exp.Rollup):
            return [sum(inner[:count], ()) for count in range(len(inner), -1, -1)]
        return self._product([[each, ()] for each in inner]) if isinstance(node, exp.Cube) else inner

    def has_column(self, name: str) -> bool:
        entries = named(self._block.scope.visible(), name)
        return any(entry.column in each for entry in entries for each in self._sets)

    def apply(self, relation: Relation) -> Relation:
        block, several = self._block, len(self._sets) > 1
        for expr in self._keys:
            sortable(expr)
        keys = {column.name: expr for expr, column in self._keys.items()}
        self._below = relation.columns
        made = Aggregate(
            block.attach(relation, (keys, block.aggregates)), keys, dict(block.aggregates), self._sets == [()]
        )
        number = fresh("grouping_set", INT)
        for name, what in block.deferred.items():
            if isinstance(what, Grouping):
                block.deferred[name] = Computation(self._mask(what, number))
            else:
                block.deferred[name] = changed(what, (Expr, Relation), self._in_keys)
        sets = [frozenset(self._keys[expr].name for expr in each) for each in self._sets]
        return expanded(made, sets, number.name) if several else made

    def _mask(self, asked: Grouping, number: Column) -> Expr:
        terms: dict[Expr, Expr] = {column: expr for expr, column in self._keys.items()}
        keys = [terms.get(key, key) for key in asked.keys]
        if not keys or not all(key in self._keys for key in keys):
            raise Mistake("grouping takes terms of the GROUP BY.")
        masks = [Constant(int("".join("01"[key not in each] for key in keys), 2), INT) for each in self._sets]
        arms = [(logic.compare("=", number, Constant(at, INT)), mask) for at, mask in enumerate(masks[:-1])]
        return logic.case(arms, masks[-1])

    def _in_keys(self, part: Expr | Relation) -> Expr | Relation:
        if isinstance(part, Relation):
            return rewritten(part, self._with_keys)
        return self._with_keys(part)

    def _with_keys(self, expr: Expr) -> Expr:
        return expr.replace(lambda part: self._keys.get(part) if part.columns else part)

    def _ungrouped(self, names: frozenset[str]) -> frozenset[str]:
        found = names & self._below
        for what in filter(None, map(self._block.deferred.get, names)):
            inner = columns_in(what).union(*(each.free for each in parts(what, Relation)))
            found |= self._ungrouped(inner)
        return found

    def above(self, expr: Expr, node: Syntax | None) -> Expr:
        made = self._with_keys(self.unfolded(expr))
        if stray := self._ungrouped(made.columns):
            self._block.source.refuse(
                node,
                f"{stem_of(min(stray))!r} has many values in a group. Put it in GROUP BY, or in an "
                "aggregate.",
            )
        return made
