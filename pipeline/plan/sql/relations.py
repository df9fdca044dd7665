"""The relational algebra that a query is planned in.

Every column has an identifier of its own, so a relation need not say which columns it passes on: all but an
aggregate and a union pass on all. What nothing reads is left out when nodes are made. A column that no input
provides is free: it belongs to an enclosing query.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self, TypeVar

from pipeline.data.fields import FieldType
from pipeline.dataflow.aggregates.windows import Hopping, Session
from pipeline.dataflow.node import Node
from pipeline.expr.logic import TRUE, and_
from pipeline.expr.tree import Column, Expr

T = TypeVar("T")

_serials = count()


def fresh(stem: str, type: FieldType) -> Column:
    """Identifiers sort in the order that they were made, so a plan never depends on the order of a set."""
    return Column(f"{next(_serials):012}:{stem}", type)


def stem_of(column: str) -> str:
    return column.partition(":")[2]


class Sort(NamedTuple):
    expr: Expr
    descending: bool = False
    nulls_first: bool = False


class Invocation(NamedTuple):
    """An aggregate or a window function. `make` takes the fields that hold its arguments, then `where` and
    `order`, and gives what the node takes."""

    name: str
    make: Callable[..., Any]
    args: tuple[Expr, ...] = ()
    where: Expr | None = None
    order: tuple[Sort, ...] = ()
    skips_nulls: bool = True

    @property
    def identity(self) -> tuple[object, ...]:
        return self.name, self.args, self.where, self.order


def parts(value: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from parts(each, kind)


def changed(value: T, kind: Any, change: Callable[[Any], Any]) -> T:
    """With `change` applied to each part of a kind, in tuples and dicts too."""
    made: Any = value
    if isinstance(value, kind):
        made = change(value)
    elif isinstance(value, dict):
        made = {key: changed(each, kind, change) for key, each in value.items()}
    elif isinstance(value, tuple):
        made = getattr(value, "_make", tuple)([changed(each, kind, change) for each in value])
    return made  # type: ignore[no-any-return]


def columns_in(value: Any) -> frozenset[str]:
    return frozenset[str]().union(*(each.columns for each in parts(value, Expr)))


@dataclass(frozen=True, eq=False, repr=False)
class Relation:
    @cached_property
    def _values(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def inputs(self) -> tuple["Relation", ...]:
        return tuple(parts(self._values, Relation))

    def _visible(self) -> Iterable[Iterable[str]]:
        return (input.columns for input in self.inputs)

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset[str]().union(*self._visible())

    @cached_property
    def reads(self) -> frozenset[str]:
        return columns_in(self._values)

    @cached_property
    def free(self) -> frozenset[str]:
        own = self.reads.difference(*(input.columns for input in self.inputs))
        return own.union(*(input.free for input in self.inputs))

    def with_parts(self, kind: Any, change: Callable[[Any], Any]) -> Self:
        return replace(self, **changed(self._values, kind, change))

    def free_columns(self, among: frozenset[str]) -> list[Column]:
        found, ahead, seen = {}, [self], set[Relation]()
        while ahead:
            seen.add(each := ahead.pop())
            for part in (part for expr in parts(each._values, Expr) for part in expr.walk()):
                if isinstance(part, Column) and part.name in among:
                    found[part.name] = part
            ahead += (input for input in each.inputs if input not in seen and input.free & among)
        return [found[name] for name in sorted(self.free & among)]


def rewritten(relation: Relation, change: Callable[[Expr], Expr]) -> Relation:
    """For a change to free columns."""
    done: dict[Relation, Relation] = {}

    def visit(part: Relation | Expr) -> Relation | Expr:
        if isinstance(part, Expr):
            return change(part)
        if part.free and part not in done:
            done[part] = part.with_parts((Relation, Expr), visit)
        return done.get(part, part)

    visit(relation)
    return done.get(relation, relation)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Relation):
    node: Node
    fields: Mapping[str, str]

    def _visible(self) -> Iterable[Iterable[str]]:
        return [self.fields]


@dataclass(frozen=True, eq=False, repr=False)
class Values(Relation):
    types: Mapping[str, FieldType]
    rows: list[list[Any]]

    def _visible(self) -> Iterable[Iterable[str]]:
        return [self.types]


def one_row() -> Values:
    return Values({}, [[]])


@dataclass(frozen=True, eq=False, repr=False)
class Project(Relation):
    input: Relation
    computed: dict[str, Expr]

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.input.columns, self.computed


@dataclass(frozen=True, eq=False, repr=False)
class Filter(Relation):
    input: Relation
    condition: Expr


def filtered(relation: Relation, *conditions: Expr) -> Relation:
    return relation if (condition := and_(*conditions)) == TRUE else Filter(relation, condition)


def projected(relation: Relation, exprs: Iterable[tuple[str, Expr]]) -> tuple[Relation, list[Column]]:
    """A column for each expression. The text beside it only makes the plan easier to read."""
    computed, columns = {}, []
    for stem, expr in exprs:
        if not (isinstance(expr, Column) and expr.name in relation.columns):
            column = fresh(stem, expr.type)
            computed[column.name], expr = expr, column
        columns.append(expr)
    return Project(relation, computed) if computed else relation, columns


@dataclass(frozen=True, eq=False, repr=False)
class Join(Relation):
    how: str
    left: Relation
    right: Relation
    condition: Expr = TRUE
    asof: bool = False

    def _visible(self) -> Iterable[Iterable[str]]:
        return (
            [self.left.columns] if self.how in ("semi", "anti") else [self.left.columns, self.right.columns]
        )


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(Relation):
    """A group with no rows has no row, unless it is a `total`."""

    input: Relation
    keys: dict[str, Expr]
    calls: dict[str, Invocation]
    total: bool = False
    window: Hopping | Session | None = None
    time: Expr | None = None
    bounds: tuple[str, ...] = ()  # the window's start and end

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.keys, self.calls, self.bounds


def distinct(relation: Relation, columns: list[Column]) -> tuple[Aggregate, list[Column]]:
    keys = {each: fresh(stem_of(each.name), each.type) for each in columns}
    return Aggregate(relation, {new.name: old for old, new in keys.items()}, {}), [
        keys[each] for each in columns
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Union(Relation):
    """With one branch, it gives new identifiers to a relation that is used in several places. Nothing is
    pushed into that, so it is computed once."""

    branches: tuple[Relation, ...]
    outputs: dict[str, tuple[Expr, ...]]  # for each branch

    def _visible(self) -> Iterable[Iterable[str]]:
        return [self.outputs]


def shared(relation: Relation, columns: Iterable[Column]) -> tuple[Union, list[Column]]:
    pairs = [(fresh(stem_of(each.name), each.type), each) for each in columns]
    return Union((relation,), {new.name: (old,) for new, old in pairs}), [new for new, _ in pairs]


@dataclass(frozen=True, eq=False, repr=False)
class Over(Relation):
    input: Relation
    by: tuple[Expr, ...]
    order: tuple[Sort, ...]
    calls: dict[str, Invocation]

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.input.columns, self.calls


@dataclass(frozen=True, eq=False, repr=False)
class Top(Relation):
    input: Relation
    by: tuple[Expr, ...]
    order: tuple[Sort, ...]
    most: int | None
    place: str
    ranking: str = "row_number"

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.input.columns, [self.place]


@dataclass(frozen=True, eq=False, repr=False)
class Unnest(Relation):
    input: Relation
    items: Expr
    item: str
    outer: bool = False

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.input.columns, [self.item]


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Relation):
    input: Relation
    copies: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Windowed(Relation):
    """Each row with the bounds of each window that holds its time. `by` is for sessions."""

    input: Relation
    window: Hopping | Session
    time: Expr
    by: tuple[Expr, ...]
    bounds: tuple[str, str]

    def _visible(self) -> Iterable[Iterable[str]]:
        return self.input.columns, self.bounds


class Result(NamedTuple):
    """What a query gives."""

    relation: Relation
    names: list[str]
    columns: list[Column]
    order: tuple[Sort, ...] = ()
    """It costs nothing unless the query that reads the rows depends on their order, as with a LIMIT."""


def peeled(relation: Relation) -> tuple[Relation, list[Expr], dict[str, Expr]]:
    """What lies under filters and projections, with their conditions and columns in its terms."""
    if not isinstance(relation, Filter | Project):
        return relation, [], {}
    core, conditions, computed = peeled(relation.input)
    if isinstance(relation, Filter):
        return core, [*conditions, relation.condition.substitute(computed)], computed
    return (
        core,
        conditions,
        computed | {name: each.substitute(computed) for name, each in relation.computed.items()},
    )


def is_single(relation: Relation) -> bool:
    """Whether it is sure to have one row at most."""
    match peeled(relation)[0]:
        case Union(branches=[only]):
            return is_single(only)
        case Aggregate(keys=keys, window=None):
            return not keys
        case Top(by=(), most=0 | 1, ranking="row_number"):
            return True
    return False
