"""FROM: tables, table functions and joins."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sqlglot import exp

from pipeline.errors import suggest
from pipeline.expr import logic
from pipeline.expr.casts import cast
from pipeline.expr.functions.nested import item_type
from pipeline.expr.functions.registry import apply
from pipeline.expr.syntax import Syntax
from pipeline.expr.tree import Column, Expr
from pipeline.expr.types import DATETIME, INT, MOMENTS, Mistake, sql_name
from pipeline.plan.sql.aggregates import sortable
from pipeline.plan.sql.block import Block
from pipeline.plan.sql.decorrelation import dependent_join
from pipeline.plan.sql.join_conditions import as_of
from pipeline.plan.sql.lists import unnested
from pipeline.plan.sql.relations import (
    Join,
    Project,
    Relation,
    Result,
    Sort,
    Windowed,
    filtered,
    fresh,
    one_row,
    projected,
)
from pipeline.plan.sql.scope import Entry, Scope, named
from pipeline.plan.sql.time_windows import USAGE, window_of

if TYPE_CHECKING:
    from pipeline.plan.sql.binder import Binder

TABLE_FUNCTIONS = (*USAGE, "unnest", "range", "generate_series")


class Tables(NamedTuple):
    relation: Relation
    entries: list[Entry]
    order: tuple[Sort, ...] = ()  # which no join keeps

    def apart(self) -> "Tables":
        """With a column for each name, since a grouping set may keep one copy of a column and not another."""
        names = {each.column.name: each.name for each in self.entries if each.merged}
        entries, copies = [], dict[str, Expr]()
        for entry in self.entries:
            column = entry.column
            if names.setdefault(column.name, entry.name) != entry.name:
                column = fresh(entry.name, column.type)
                copies[column.name] = entry.column
            entries.append(entry._replace(column=column))
        return Tables(Project(self.relation, copies), entries, self.order) if copies else self


def _is_comma(join: Syntax) -> bool:
    return not any(join.args.get(part) for part in ("kind", "side", "method", "on", "using"))


class From:
    def __init__(self, binder: "Binder") -> None:
        self._binder, self._source = binder, binder.source

    def __call__(self, first: Syntax, joins: Sequence[Syntax], outer: Scope | None) -> Tables:
        """A comma binds less tightly than JOIN."""
        groups: list[tuple[Syntax, list[Syntax]]] = [(first, [])]
        for join in (*(first.args.get("joins") or ()), *joins):
            if _is_comma(join):
                groups.append((join.this, list(join.this.args.get("joins") or ())))
            else:
                groups[-1][1].append(join)
        whole = None
        for start, rest in groups:
            around = Scope(whole.entries, outer) if whole else outer
            group = self._table(start, around)
            for join in rest:
                with self._source.at(join.args.get("on") or join):
                    group = self._join(group, join, around)
            with self._source.at(start):
                if whole:
                    joined = dependent_join("inner", whole.relation, group.relation)
                    group = Tables(joined, whole.entries + group.entries)
            whole = group
        assert whole is not None
        return whole

    def _table(self, node: Syntax, outer: Scope | None) -> Tables:
        alias, default = node.args.get("alias"), ""
        if isinstance(node, exp.Lateral):
            self._source.only(node, "this", "alias", "joins", "ordinality")
        ordinality = node.args.get("ordinality")
        node = node.this if isinstance(node, exp.Lateral) else node
        alias = alias or node.args.get("alias")
        call = node.this if isinstance(node, exp.Table) else node
        with self._source.at(node):
            if isinstance(node, exp.Subquery) and (
                isinstance(node.this, exp.Table)
                or node.this.args.get("alias")
                or (isinstance(node.this, exp.Subquery) and node.this.args.get("joins"))
            ):
                self._source.only(node, "this", "alias", "joins")
                inner = self(node.this, (), outer)
                if not alias:
                    return inner
                shown = [each for each in inner.entries if not each.merged]
                result = Result(
                    inner.relation,
                    [each.name for each in shown],
                    [each.column for each in shown],
                    inner.order,
                )
            elif isinstance(node, exp.Query | exp.Values):
                result = self._binder.subquery(node, outer)
            elif isinstance(call, exp.Anonymous | exp.Unnest):
                self._source.only(node, "this", "expressions", "alias", "joins", "offset", "ordinality")
                counted = ordinality or node.args.get("ordinality") or node.args.get("offset")
                result, default = self._function(call, outer, counted)
            elif isinstance(node, exp.Table):
                self._source.only(node, "this", "db", "catalog", "alias", "joins")
                result, default = self._binder.table(node), node.name
            else:
                raise Mistake("This cannot be read from. Use a source, a step or a subquery.")
            names = self._binder.renamed(result, alias).names
        table = alias.name if alias and alias.name else default
        entries = [Entry(table, *pair) for pair in zip(names, result.columns, strict=True)]
        return Tables(result.relation, entries, result.order)

    def _function(self, node: Syntax, outer: Scope | None, counted: object) -> tuple[Result, str]:
        name = "unnest" if isinstance(node, exp.Unnest) else node.name.lower()
        if name not in TABLE_FUNCTIONS:
            raise Mistake(f"There is no table function {name!r}. {suggest(name, TABLE_FUNCTIONS)}")
        if name in USAGE:
            return self._windowed(name, node.expressions, outer)
        block = Block(self._binder, Scope((), outer))
        with block.clause("a table function"):
            items = (
                block.list_in(node) if name == "unnest" else apply(name, list(map(block, node.expressions)))
            )
        item, place = fresh(name, item_type(items)), fresh("ordinality", INT)
        relation = unnested(one_row(), {item.name: items}, place.name if counted else None)
        if not counted:
            return Result(relation, [name], [item]), name
        return Result(relation, [name, getattr(counted, "name", "ordinality")], [item, place]), name

    def _windowed(self, name: str, args: list[Syntax], outer: Scope | None) -> tuple[Result, str]:
        spans = 2 if name == "hop" else 1
        if len(args) < 2 + spans or (len(args) > 2 + spans and name != "session"):
            raise Mistake(f"Write {USAGE[name]}.")
        if not isinstance(args[0], exp.Column | exp.Query):
            raise Mistake(f"The first argument is a table or a subquery, as in {USAGE[name]}.")
        is_table = isinstance(args[0], exp.Column)
        rows = self._binder.table(args[0]) if is_table else self._binder.subquery(args[0], outer)
        table = args[0].name if is_table else ""
        pairs = list(zip(rows.names, rows.columns, strict=True))
        block = Block(self._binder, Scope([Entry(table, *pair) for pair in pairs], outer))
        with block.clause("a table function"):
            time, *rest = map(block, args[1:])
        if time.type.kind not in MOMENTS:
            raise Mistake(f"The time in {USAGE[name]} must be a timestamp, and is a {sql_name(time.type)}.")
        start, end = bounds = [fresh(each, DATETIME) for each in ("window_start", "window_end")]
        timed = (
            filtered(rows.relation, logic.not_(logic.is_null(time))) if time.type.nullable else rows.relation
        )
        by = tuple(sortable(each) and each for each in rest[spans:])
        relation = Windowed(
            timed, window_of(name, rest[:spans]), cast(time, DATETIME), by, (start.name, end.name)
        )
        kept = [pair for pair in pairs if pair[0].lower() not in ("window_start", "window_end")]
        names, columns = [each for each, _ in kept], [each for _, each in kept]
        return Result(relation, [*names, "window_start", "window_end"], columns + bounds, rows.order), table

    def _join(self, left: Tables, node: Syntax, outer: Scope | None) -> Tables:
        self._source.only(node, "this", "kind", "side", "method", "on", "using")
        kind, side, method = (node.text(part).lower() for part in ("kind", "side", "method"))
        how = kind if kind in ("semi", "anti") else side or "inner"
        if method not in ("", "natural", "asof") or (kind in ("semi", "anti") and side):
            raise Mistake(
                f"{f'{method or side} {kind}'.upper().strip()} JOIN is not supported. Rows have no position: "
                "join on a column."
            )
        if node.meta.get("needs_condition") and not (node.args.get("on") or node.args.get("using")):
            raise Mistake("This join has no ON or USING. To pair every row with every other, use CROSS JOIN.")
        right = self(node.this, (), Scope(left.entries, outer))
        if (how in ("right", "full") or method == "asof") and right.relation.free & left.relation.columns:
            raise Mistake("Only the right side of an inner or a left join can use the left side's columns.")
        block = Block(self._binder, Scope(left.entries + right.entries, outer))
        pairs = self._pairs(left, right, node)
        tests = [logic.compare("=", ours.column, theirs.column) for ours, theirs in pairs]
        if method == "asof" and pairs:
            tests[-1] = logic.compare(">=", *(each.column for each in pairs[-1]))
        if on := node.args.get("on"):
            tests.append(block.test(on, "WHERE" if how == "inner" and not method else "the ON of this join"))
        relation = _joined(
            block, how, left.relation, right.relation, logic.and_(*tests), asof=method == "asof"
        )
        if how in ("semi", "anti"):
            return Tables(relation, left.entries)
        return _merged(relation, how, left.entries, right.entries, pairs)

    def _pairs(self, left: Tables, right: Tables, node: Syntax) -> list[tuple[Entry, Entry]]:
        sides = [Scope(side.entries).visible() for side in (left, right)]
        names = [each.name for each in node.args.get("using") or ()]
        if node.text("method").lower() == "natural":
            names = [each.name for each in sides[0] if named(sides[1], each.name)]
            if not names:
                raise Mistake("The sides of this NATURAL JOIN have no column in common. Use CROSS JOIN.")
        pairs = []
        for name in dict.fromkeys(names):
            ours, theirs = (named(side, name) for side in sides)
            if len(ours) != 1 or len(theirs) != 1:
                raise Mistake(f"Each side of this join must have exactly one column named {name!r}. Use ON.")
            pairs.append((ours[0], theirs[0]))
        return pairs


def _on_one_side(block: Block, name: str, left: Relation, right: Relation) -> tuple[Relation, Relation]:
    """The sides of a join, with a subquery of its condition computed on the one whose columns it uses."""
    if name in left.columns | right.columns:
        return left, right
    column = Column(name, INT)
    if (made := block.attach(left, column)).free.isdisjoint(right.columns):
        return made, right
    if (made := block.attach(right, column)).free.isdisjoint(left.columns):
        return left, made
    raise Mistake(
        "A subquery in the ON of a full or an as-of join can use only one side's columns. Write a left join, "
        "and add the unmatched right rows with UNION ALL."
    )


def _joined(
    block: Block, how: str, left: Relation, right: Relation, condition: Expr, *, asof: bool
) -> Relation:
    asked = sorted(condition.columns & block.deferred.keys())
    for name in asked if asof or how == "full" else ():
        left, right = _on_one_side(block, name, left, right)
    has_subquery = bool(asked) and how != "full"
    if asof:
        join = Join(how, left, right, condition, asof=True)
        as_of(join)
        return join
    if how == "inner":
        return block.filter(dependent_join(how, left, right), condition)
    if not has_subquery:
        return dependent_join(how, left, right, condition)
    kept, other = (right, left) if how == "right" else (left, right)
    return dependent_join("left" if how == "right" else how, kept, block.filter(other, condition))


def _merged(
    relation: Relation, how: str, lefts: list[Entry], rights: list[Entry], pairs: list[tuple[Entry, Entry]]
) -> Tables:
    """A column of USING stands where the left's did."""
    entries, partners = [], dict(pairs)
    for entry in lefts:
        ours = entry.padded() if how in ("right", "full") else entry
        if theirs := partners.get(entry):
            full = logic.coalesce(ours.column, theirs.padded().column)
            value = {"right": theirs.column, "full": full}.get(how, ours.column)
            relation, [column] = projected(relation, [(entry.name, value)])
            entries.append(Entry("", entry.name, column))
        entries.append(ours._replace(merged=True) if theirs else ours)
    for entry in rights:
        theirs = entry.padded() if how in ("left", "full") else entry
        entries.append(theirs._replace(merged=True) if entry in partners.values() else theirs)
    return Tables(relation, entries)
