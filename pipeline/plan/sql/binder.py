"""Resolves a query's names, and gives its relation: common table expressions, set operations and VALUES."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp

from pipeline.dataflow.node import Node
from pipeline.errors import suggest
from pipeline.expr.casts import unify
from pipeline.expr.syntax import Source, Syntax
from pipeline.expr.text import Environment
from pipeline.expr.translator import find
from pipeline.expr.tree import Column, Constant, Expr
from pipeline.expr.types import Mistake, common
from pipeline.plan.sql.block import Block
from pipeline.plan.sql.from_clause import From, Tables
from pipeline.plan.sql.relations import Result, Scan, Union, Values, changed, fresh, one_row, shared
from pipeline.plan.sql.scope import Entry, Scope
from pipeline.plan.sql.select import Select
from pipeline.plan.sql.set_operations import combined

MOST_TABLES = 500
_MODIFIERS = ("with_", "order", "limit", "offset")
_CLAUSES = ("expressions", "from_", "joins", "where", "group", "having", "windows", "qualify", "distinct")
_NO_RECURSION = (
    "A query cannot read itself, since recursion is not supported. Join once for each level that you need."
)


@dataclass(eq=False)
class _Definition:
    """A common table expression. One that is read several times is computed once."""

    result: Result | None = None
    is_shared: bool = False


class Binder:
    def __init__(
        self, source: Source, environment: Environment, tables: Mapping[str, Node], whole: Syntax
    ) -> None:
        self.source, self.environment, self._tables = source, environment, tables
        self.read: list[Node] = []
        self._defined: dict[str, _Definition] = {}
        self._uses = Counter(each.name.lower() for each in whole.find_all(exp.Table, exp.Column))
        selects = [each for each in whole.find_all(exp.Select) if each is not whole]
        self._copies = Counter(selects)
        self._repeated: dict[tuple[object, ...], Result] = {}

    def subquery(self, node: Syntax, outer: Scope | None) -> Result:
        """One that is written several times, and does not depend on where, is computed once too."""
        aliases_read = outer.aliases_read if outer else 0
        result, inner = self.query(node, outer), node.this if isinstance(node, exp.Subquery) else node
        if outer and outer.aliases_read > aliases_read:  # the alias of a constant leaves no free column
            return result
        if any(node.args.get(each) for each in _MODIFIERS) and inner is not node:
            return result
        if not isinstance(inner, exp.Select) or self._copies[inner] < 2 or result.relation.free:
            return result
        key = (inner, *result.names, *map(self._defined.get, sorted(self._names_in(inner))))
        return _again(self._repeated.setdefault(key, result))

    def _names_in(self, node: Syntax) -> set[str]:
        return {each.name.lower() for each in node.find_all(exp.Table, exp.Column)} & self._defined.keys()

    def query(self, node: Syntax, outer: Scope | None) -> Result:
        before = self._defined
        try:
            with self.source.at(node):
                if definitions := node.args.get("with_"):
                    self._define(definitions, outer)
                return self._query(node, outer)
        finally:
            self._defined = before

    def _define(self, node: Syntax, outer: Scope | None) -> None:
        self.source.only(node, "expressions", "recursive")
        for each in node.expressions:
            self.source.only(each, "this", "alias", "materialized")
            name = each.alias.lower()
            if node.args.get("recursive"):
                self._defined = self._defined | {name: _Definition()}
            with self.source.at(each):
                result = self.renamed(self.query(each.this, outer), each.args["alias"])
            self._defined = self._defined | {name: _Definition(result, self._uses[name] > 1)}

    def _query(self, node: Syntax, outer: Scope | None) -> Result:
        if isinstance(node, exp.Select):
            self.source.only(node, *_MODIFIERS, *_CLAUSES)
            if not node.expressions:
                raise Mistake("SELECT needs a column.")
            first = node.args.get("from_")
            tables = (
                From(self)(first.this, node.args.get("joins") or (), outer)
                if first
                else Tables(one_row(), [])
            )
            if (group := node.args.get("group")) and group.find(exp.GroupingSets, exp.Rollup, exp.Cube):
                tables = tables.apart()
            scope = Scope(tables.entries, outer, order=tables.order)
            return Select(self, node, scope, node.expressions).bind(tables.relation)
        if isinstance(node, exp.SetOperation):
            result = self._set_operation(node, outer)
        elif isinstance(node, exp.Subquery | exp.Paren):
            self.source.only(node, *_MODIFIERS, "this", "alias", "joins")
            result = self.query(node.this, outer)
        elif isinstance(node, exp.Values):
            self.source.only(node, *_MODIFIERS, "expressions", "alias", "joins")
            result = self._values(node.expressions, outer)
        else:
            raise Mistake(
                "This is not a query. Only SELECT, VALUES and set operations on them are supported."
            )
        if not any(node.args.get(each) for each in _MODIFIERS[1:]):
            return result
        entries = [Entry("", *pair) for pair in zip(result.names, result.columns, strict=True)]
        return Select(self, node, Scope(entries, outer, order=result.order), [exp.Star()]).bind(
            result.relation
        )

    def _set_operation(self, node: Syntax, outer: Scope | None) -> Result:
        """A run of one kind of UNION is one operation."""
        self.source.only(node, *_MODIFIERS, "this", "expression", "distinct", "by_name")
        kind, once, by_name = node.key, bool(node.args.get("distinct")), bool(node.args.get("by_name"))
        operands, left = [node.expression], node.this
        while (
            kind == left.key == "union"
            and all(left.args.get(each) == node.args.get(each) for each in ("distinct", "by_name"))
            and not any(map(left.args.get, _MODIFIERS))
        ):
            operands, left = [left.expression, *operands], left.this
        return combined(
            kind, [self.query(each, outer) for each in (left, *operands)], once=once, by_name=by_name
        )

    def _values(self, tuples: Sequence[Syntax], outer: Scope | None) -> Result:
        block = Block(self, Scope((), outer))
        with block.clause("VALUES"):
            rows = [
                list(map(block, each.expressions if isinstance(each, exp.Tuple) else [each]))
                for each in tuples
            ]
        if len(set(map(len, rows))) != 1:
            raise Mistake("The rows of VALUES must be of one length.")
        columns = [unify(each) for each in zip(*rows, strict=True)]
        made = [fresh(f"col{at}", common(each.type for each in column)) for at, column in enumerate(columns)]
        names, constants = (
            [f"col{at}" for at in range(len(made))],
            [[e.value for e in row if isinstance(e, Constant)] for row in zip(*columns, strict=True)],
        )
        if all(len(row) == len(made) for row in constants):
            return Result(Values({each.name: each.type for each in made}, constants), names, made)
        outputs = {each.name: tuple(column) for each, column in zip(made, columns, strict=True)}
        return Result(Union((one_row(),) * len(rows), outputs), names, made)

    def table(self, node: Syntax) -> Result:
        name = ".".join(part.name for part in node.parts)  # type: ignore[attr-defined]
        if definition := self._defined.get(name.lower()):
            if definition.result is None:
                raise Mistake(_NO_RECURSION)
            return _again(definition.result) if definition.is_shared else definition.result
        if len(found := find(name, self._tables)) != 1:
            raise Mistake(
                f"There is no table {name!r}. {suggest(name, [*self._tables, *self._defined])} A query can "
                "read the sources, by topic, and the named steps before it."
            )
        self.read.append(table := self._tables[found[0]])
        if len(self.read) > MOST_TABLES:
            raise Mistake(f"A query may name tables {MOST_TABLES} times. Split it into several.")
        columns = [fresh(field, type) for field, type in table.type.fields.items()]
        fields = {column.name: field for column, field in zip(columns, table.type.fields, strict=True)}
        return Result(Scan(table, fields), list(table.type.fields), columns)

    def renamed(self, result: Result, alias: Syntax | None) -> Result:
        """With the names that an alias gives, and a number after any name that comes twice."""
        given = [each.name for each in (alias.args.get("columns") or () if alias else ())]
        if len(given) > len(result.names):
            raise Mistake(f"This names {len(given)} columns, and there are {len(result.names)}.")
        names: list[str] = []
        for name in (*given, *result.names[len(given) :]):
            numbered = (f"{name}_{number}" if number else name for number in range(len(names) + 1))
            names.append(next(each for each in numbered if each not in names))
        return result._replace(names=names)


def _again(result: Result) -> Result:
    read = (part for sort in result.order for part in sort.expr.walk() if isinstance(part, Column))
    olds = [*result.columns, *(each for each in read if each.name in result.relation.columns)]
    relation, news = shared(result.relation, olds)
    renamed = {old.name: new for old, new in zip(olds, news, strict=True)}
    order = changed(result.order, Expr, lambda expr: expr.substitute(renamed))
    return Result(relation, result.names, news[: len(result.columns)], order)
