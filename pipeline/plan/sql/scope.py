"""The names that an expression in a query can use."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.data.fields import FieldType
from pipeline.errors import suggest
from pipeline.expr.translator import find
from pipeline.expr.tree import Column, Expr
from pipeline.expr.types import Mistake, nullable
from pipeline.plan.sql.relations import Invocation, Sort


class Entry(NamedTuple):
    table: str
    name: str
    column: Column
    merged: bool = False
    """USING has put another in its place, so only its table's name reaches it."""

    def padded(self) -> "Entry":
        """As it is on a side of an outer join that may be missing."""
        return self._replace(column=Column(self.column.name, nullable(self.column.type)))


def named(entries: Sequence[Entry], name: str) -> list[Entry]:
    """Within a table, a name that is spelled just so wins over one that differs in case."""
    near = [each for each in entries if each.name.lower() == name.lower()]
    return [e for e in near if e.name in find(name, [each.name for each in near if each.table == e.table])]


@dataclass
class Scope:
    entries: Sequence[Entry] = ()
    outer: "Scope | None" = None
    alias: Callable[[str], Expr | None] = field(default=lambda name: None)
    """The select list's expression of that name."""
    aggregate: Callable[[Invocation, FieldType], Expr] | None = None
    """Has the query that these names belong to compute an aggregate, and gives its column."""
    alias_reads: int = 0
    missing: set[Expr] = field(default_factory=set)
    """The terms of the GROUP BY that some grouping set leaves out."""
    order: tuple[Sort, ...] = ()
    """That of the rows, if they are those of one subquery that has an ORDER BY."""

    def _levels(self) -> Iterator["Scope"]:
        yield self
        yield from self.outer._levels() if self.outer else ()

    @property
    def aliases_read(self) -> int:
        """How often a name has stood for an alias, here or further out."""
        return sum(scope.alias_reads for scope in self._levels())

    def padded(self, expr: Expr) -> Expr:
        """A term that a grouping set leaves out may be null, and what is built on it must know that."""
        if expr.columns and any(expr in scope.missing for scope in self._levels()):
            expr = copy(expr)
            expr.type = nullable(expr.type)
        return expr

    def of_table(self, table: str) -> list[Entry]:
        return [each for each in self.entries if each.table.lower() == table.lower()]

    def visible(self) -> list[Entry]:
        return [each for each in self.entries if not each.merged]

    def resolve(self, parts: list[str]) -> tuple[Expr, list[str]]:
        for scope in self._levels():
            for length in (2, 1):
                entries = scope.visible() if length == 1 else scope.of_table(parts[0])
                found = named(entries, parts[length - 1]) if len(parts) >= length else []
                if len(found) > 1:
                    choices = " or ".join(f"{each.table}.{each.name}" for each in found[:2])
                    advice = (
                        f"Write {choices}."
                        if found[0].table != found[1].table
                        else "Give each its own alias."
                    )
                    raise Mistake(f"{'.'.join(parts[:length])!r} names more than one column. {advice}")
                if found:
                    return found[0].column, parts[length:]
            if not (len(parts) > 1 and scope.of_table(parts[0])) and (expr := scope.alias(parts[0])):
                scope.alias_reads += 1
                return expr, parts[1:]
        entries = [each for scope in self._levels() for each in scope.entries]
        if len(parts) == 1:
            raise Mistake(
                f"There is no column {parts[0]!r}. {suggest(parts[0], {e.name: 0 for e in entries})}"
            )
        if own := [each.name for each in entries if each.table.lower() == parts[0].lower()]:
            raise Mistake(f"{parts[0]} has no column {parts[1]!r}. {suggest(parts[1], own)}")
        tables = {each.table: 0 for each in entries if each.table}
        raise Mistake(f"There is no table {parts[0]!r} here. {suggest(parts[0], tables)}")
