"""The clauses of one SELECT, in the order that SQL applies them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from sqlglot import exp

from pipeline.errors import suggest
from pipeline.expr import logic
from pipeline.expr.syntax import Syntax
from pipeline.expr.translator import find, name_for
from pipeline.expr.tree import Column, Constant, Expr
from pipeline.expr.types import INT, Mistake
from pipeline.plan.sql.aggregates import in_use, sortable
from pipeline.plan.sql.block import Block, Grouping, Item
from pipeline.plan.sql.group_by import GroupBy
from pipeline.plan.sql.lists import unnested
from pipeline.plan.sql.relations import (
    Relation,
    Result,
    Sort,
    Top,
    changed,
    columns_in,
    distinct,
    filtered,
    fresh,
    projected,
)
from pipeline.plan.sql.scope import Entry, Scope, named
from pipeline.plan.sql.window_functions import Windowing

if TYPE_CHECKING:
    from pipeline.plan.sql.binder import Binder


class Output(NamedTuple):
    name: str
    given: Syntax | Expr
    node: Syntax


class Select:
    """`node` has the clauses. For a set operation, they are only ORDER BY and LIMIT, on its columns."""

    def __init__(self, binder: "Binder", node: Syntax, scope: Scope, listed: Sequence[Syntax]) -> None:
        self._node, self._source, self._scope = node, binder.source, scope
        windows = {each.name.lower(): each for each in node.args.get("windows") or ()}
        self._block, self._expanding = Block(binder, scope, windows), list[int]()
        self._translated: dict[tuple[int, str], Expr] = {}
        self._group: GroupBy | None = None
        self._outputs = [output for each in listed for output in self._expand(each)]
        self._aliases = {o.name: at for at, o in enumerate(self._outputs) if isinstance(o.node, exp.Alias)}
        scope.alias = self._alias

    def _name(self, node: Syntax) -> str:
        """A column keeps its own spelling, in whatever case the query has it."""
        if isinstance(node, exp.Column):
            entries = self._scope.of_table(node.table) if node.table else self._scope.visible()
            if found := named(entries, node.name):
                return found[0].name
        return name_for(node)

    def _expand(self, node: Syntax) -> list[Output]:
        if not (isinstance(node, exp.Star) or (isinstance(node, exp.Column) and node.is_star)):
            return [Output(self._name(node), node.unalias(), node)]
        star, table = (node.this, node.table) if isinstance(node, exp.Column) else (node, "")
        self._source.only(star, "except_", "replace", "rename")
        if not (entries := self._scope.of_table(table) if table else self._scope.visible()):
            self._source.refuse(node, f"There is no table {table!r} here." if table else "A * needs a FROM.")
        outputs = [Output(each.name, each.column, node) for each in entries]
        for option in ("except_", "replace", "rename"):
            for each in star.args.get(option) or ():
                old = each.this if option == "rename" else each
                name, owner = old.alias_or_name, old.text("table").lower() if option != "replace" else ""
                names = find(name, [entry.name for entry in entries])
                places = [
                    at
                    for at, e in enumerate(entries)
                    if e.name in names and owner in ("", e.table.lower()) and outputs[at].name
                ]
                if not places:
                    self._source.refuse(each, self._why_missing(name, "" if table else owner, entries))
                for at in places:
                    given = each.this if option == "replace" else outputs[at].given
                    dropped = option == "except_" or (option == "replace" and at != places[0])
                    outputs[at] = Output("" if dropped else each.alias, given, each)
        return [each for each in outputs if each.name]

    def _why_missing(self, name: str, owner: str, entries: Sequence[Entry]) -> str:
        if owner and any(each.merged for each in named(self._scope.of_table(owner), name)):
            return f"USING has made one column of {name!r}. Name it without its table."
        return f"There is no column {name!r}. {suggest(name, (each.name for each in entries))}"

    def _output(self, at: int) -> Expr:
        if isinstance(given := self._outputs[at].given, Expr):
            return given
        if (key := (at, self._block.situation)) not in self._translated:
            self._expanding.append(at)
            try:
                self._translated[key] = self._block(given)
            finally:
                self._expanding.pop()
        return self._translated[key]

    def _alias(self, name: str) -> Expr | None:
        """An expression in the list can use only the aliases before it."""
        earlier = {alias: at for alias, at in self._aliases.items() if all(at < i for i in self._expanding)}
        if not (found := find(name, earlier)):
            return None
        value = self._output(earlier[found[-1]])
        return (
            value
            if not self._group or self._block.situation == "an aggregate"
            else self._group.unfolded(value)
        )

    def _values(self) -> list[Expr]:
        with self._block.clause("SELECT"):
            return [self._output(at) for at in range(len(self._outputs))]

    def _having(self, group: GroupBy) -> Expr:
        """Here alone, an alias comes before a column that is not grouped by."""
        if not (having := self._node.args.get("having")):
            return logic.TRUE
        block, before = self._block, self._block.prefer
        block.prefer = lambda name: None if self._expanding or group.has_column(name) else self._alias(name)
        test, block.prefer = block.test(having.this, "HAVING"), before
        return test

    def _term(self, node: Syntax, *, outputs_first: bool) -> Expr:
        """In GROUP BY and ORDER BY, a number is a place in the select list."""
        while isinstance(node, exp.Paren):
            node = node.this
        if isinstance(node, exp.Literal) and node.is_int:
            if not 1 <= int(node.name) <= len(self._outputs):
                self._source.refuse(node, f"The select list has no column number {node.name}.")
            return self._output(int(node.name) - 1)
        if outputs_first and isinstance(node, exp.Column) and not node.table:
            places = {each.name: at for at, each in enumerate(self._outputs)} | self._aliases
            if found := find(node.name, places):
                return self._output(places[found[0]])
        return self._block(node)

    def _order(self, values: list[Expr]) -> list[tuple[Syntax, Expr]]:
        terms = order.expressions if (order := self._node.args.get("order")) else []
        if len(terms) == 1 and (
            terms[0].this.is_star or (isinstance(terms[0].this, exp.Var) and terms[0].name == "ALL")
        ):
            return [(terms[0], value) for value in values]
        return [(each, self._term(each.this, outputs_first=True)) for each in terms]

    def bind(self, relation: Relation) -> Result:
        block, args = self._block, self._node.args
        if where := args.get("where"):
            with self._source.at(where):
                relation = block.filter(relation, block.test(where.this, "WHERE"))
        with block.clause("GROUP BY"):
            group = self._group = GroupBy(
                block, args.get("group"), self._values, lambda each: self._term(each, outputs_first=False)
            )
        values, having = self._values(), self._having(group)
        qualify = block.test(args["qualify"].this, "QUALIFY") if args.get("qualify") else logic.TRUE
        with block.clause("ORDER BY"):
            order = self._order(values)
            on = args["distinct"].args.get("on") if isinstance(args.get("distinct"), exp.Distinct) else None
            firsts = [self._term(each, outputs_first=True) for each in (on.expressions if on else ())]
        grouped = group.is_given or args.get("having") or block.aggregates
        if grouped or any(isinstance(each, Grouping) for each in block.deferred.values()):
            self._scope.order = ()
            with self._source.at(args.get("group") or self._node):
                relation = group.apply(relation)
            values = [
                group.above(value, output.node) for value, output in zip(values, self._outputs, strict=True)
            ]
            having, qualify = (
                group.above(having, args.get("having")),
                group.above(qualify, args.get("qualify")),
            )
            order = [(node, group.above(expr, node)) for node, expr in order]
            firsts = [group.above(each, on) for each in firsts]
        with self._source.at(self._node):
            relation = self._after_grouping(
                relation, having, qualify, (*values, *(e for _, e in order), *firsts)
            )
            relation, columns = projected(relation, zip((o.name for o in self._outputs), values, strict=True))
            limited = bool(args.get("limit") or args.get("offset"))
            used = limited or bool(on)
            sorts = tuple(block.sort(node, expr, used=used) for node, expr in order) or self._scope.order
            sorts = in_use(sorts) if used else sorts
            if on:
                relation = Top(relation, tuple(map(sortable, firsts)), sorts, 1, fresh("place", INT).name)
            elif isinstance(args.get("distinct"), exp.Distinct):
                relation, columns = distinct(relation, columns)
                sorts = self._among(sorts, dict(zip(values, columns, strict=True)), limited and bool(order))
            relation = self._limited(relation, sorts) if limited else relation
        return Result(relation, [each.name for each in self._outputs], columns, sorts)

    def _after_grouping(
        self, relation: Relation, having: Expr, qualify: Expr, read: tuple[Expr, ...]
    ) -> Relation:
        block = self._block
        relation = block.filter(relation, having)
        windows = tuple(
            Column(name, INT) for name, each in block.deferred.items() if isinstance(each, Windowing)
        )
        relation = block.filter(block.attach(relation, windows), qualify)
        if lists := {name: each.items for name, each in block.deferred.items() if isinstance(each, Item)}:
            relation = unnested(block.attach(relation, lists), lists)
        return block.attach(relation, read)

    def _among(self, sorts: tuple[Sort, ...], columns: dict[Expr, Column], needed: bool) -> tuple[Sort, ...]:
        """The order in terms of what a DISTINCT keeps, or none if it cannot be."""
        sorts = changed(sorts, Expr, lambda expr: expr.replace(columns.get))
        if columns_in(sorts) <= columns_in(tuple(columns.values())):
            return sorts
        if needed:
            self._source.refuse(
                self._node.args["order"], "With DISTINCT, ORDER BY can use only what is selected."
            )
        return ()

    def _count(self, node: Syntax | None) -> int | None:
        if node is None or (isinstance(node, exp.Column | exp.Var) and node.name.upper() == "ALL"):
            return None
        with self._block.clause("LIMIT"), self._source.at(node):
            count = self._block(node)
            if (
                not isinstance(count, Constant)
                or count.type.kind not in ("int", "null")
                or (count.value or 0) < 0
            ):
                raise Mistake("LIMIT and OFFSET take a constant whole number, from 0.")
        return None if count.value is None else int(count.value)

    def _limited(self, relation: Relation, sorts: tuple[Sort, ...]) -> Relation:
        limit, offset = self._node.args.get("limit"), self._node.args.get("offset")
        options = limit and limit.args.get("limit_options")
        if options and (options.args.get("percent") or options.args.get("with_ties")):
            self._source.refuse(limit, "PERCENT and WITH TIES are not supported. Use QUALIFY, with rank().")
        most = self._count(
            limit and (limit.args.get("expression") or limit.args.get("count") or exp.Literal.number(1))
        )
        skipped, place = self._count(offset and offset.expression) or 0, fresh("place", INT)
        top = Top(relation, (), sorts, None if most is None else most + skipped, place.name)
        return filtered(top, logic.compare(">", place, Constant(skipped, INT))) if skipped else top
