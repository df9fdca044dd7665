"""Operators take fields. An expression in a key, an order or an aggregate becomes a hidden column before
them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pipeline.data.types import RecordType, derive
from pipeline.dataflow.node import Node
from pipeline.dataflow.operators.expressions import SelectNode, anonymous
from pipeline.errors import DefinitionError
from pipeline.expr import logic
from pipeline.expr.casts import cast
from pipeline.expr.text import Environment, Params, condition, named
from pipeline.expr.tree import Column, Expr
from pipeline.expr.types import NUMBERS, Mistake, common
from pipeline.plan.graph import Graph


def copies(type: RecordType, fields: Collection[str] | None = None) -> dict[str, Expr]:
    return {
        name: Column(name, each) for name, each in type.fields.items() if fields is None or name in fields
    }


def as_column(expr: Expr) -> Expr:
    return expr if isinstance(expr, Column) else logic.canonical(expr)


def fitted(columns: Mapping[str, Expr], into: RecordType, what: str) -> dict[str, Expr]:
    """The columns as the fields of a class of the user's. No digit is dropped unless they cast it away."""
    if columns.keys() != into.fields.keys():
        raise DefinitionError(
            f"{what} has the columns {', '.join(columns)}, and {into.name} has {', '.join(into.fields)}. "
            "Give both the same names."
        )
    found = {}
    for name, wanted in into.fields.items():
        has = columns[name].type
        widens = {has.kind, wanted.kind} <= set(NUMBERS) and NUMBERS.index(has.kind) <= NUMBERS.index(
            wanted.kind
        )
        alike = len({has.kind, wanted.kind}) == 1 or {has.kind, wanted.kind} in (
            {"str", "enum"},
            {"timestamp", "datetime"},
        )
        try:
            if has.kind != "null" and (
                not (widens or alike) or (wanted.kind == "decimal" and has.scale > wanted.scale)
            ):
                raise Mistake
            found[name] = cast(columns[name], wanted)
        except Mistake:
            raise DefinitionError(
                f"{what} gives {name} as {has}, and in {into.name} it is {wanted}. CAST it."
            ) from None
    return found


def of_one_type(inputs: Sequence[Node], type_name: str | None) -> list[Node]:
    """For each input of a union, a step that makes its rows of a type that holds them all."""
    types = [input.type for input in inputs]
    if odd := types[0].fields.keys() ^ types[1].fields.keys():
        raise DefinitionError(
            f"`union` needs the same columns on both sides, and only one has {', '.join(sorted(odd))}. Make "
            "them alike with `select`."
        )
    fields = {}
    for name in types[0].fields:
        try:
            fields[name] = common(type.fields[name] for type in types)
        except Mistake as mistake:
            raise DefinitionError(f"`union` has two types for the column {name!r}: {mistake}") from None
    version = sum(type.version - 1 for type in types) + 1
    rows = derive(type_name or anonymous([type.name for type in types]), fields, version=version)
    columns = ({name: cast(each, fields[name]) for name, each in copies(type).items()} for type in types)
    return [SelectNode.of(input, each, into=rows) for input, each in zip(inputs, columns, strict=True)]


class Computed:
    """The hidden columns of one input of the step called `name`."""

    def __init__(self, graph: Graph, input: Node, name: str, params: Params = None, side: str = "") -> None:
        self._graph, self._input, self._name, self._side = graph, input, name, side
        self._environment = Environment(params, graph.functions)
        self._columns: dict[str, Expr] = {}
        self.hidden: list[str] = []

    def condition(self, text: object, what: str) -> Expr:
        return condition(text, self._input.type.fields, what, self._environment.params, self._graph.functions)

    def field(self, text: object, what: str, *, visible: bool = False, where: object = None) -> str:
        """The field that has the expression's value, or null unless `where` holds. A `visible` one is named
        by AS, or else after its text."""
        name, expr = named(text, self._input.type.fields, what, self._environment)
        if where is not None:
            expr = logic.case([(self.condition(where, what), expr)])
        if isinstance(expr, Column) and (expr.name == name or not visible):
            return expr.name
        if not visible:
            return self.add(expr)
        if name in self._input.type.fields or self._columns.setdefault(name, as_column(expr)) != as_column(
            expr
        ):
            raise DefinitionError(
                f"{what} makes a column named {name!r}, and there is one. Give it another with AS."
            )
        return name

    def add(self, expr: Expr) -> str:
        """Its name follows from the expression, so that it does not depend on the order of the columns."""
        name = f"_{self._side}{expr.digest}"
        if self._columns.get(name, expr).type.kind != expr.type.kind:  # 0.5 and 0.5e0 have one text
            name += expr.type.kind
        if name not in self._columns:
            self._columns[name] = as_column(expr)
            self.hidden.append(name)
        return name

    def node(self) -> Node:
        if not self._columns:
            return self._input
        node = SelectNode.of(
            self._input, copies(self._input.type) | dict(sorted(self._columns.items())), as_input=True
        )
        name = f"{self._name}/{self._side or 'with'}_columns"
        return self._graph.add(
            replace(node, name=name), f"a step named {self._name!r}. Give each its own name."
        )


def without(graph: Graph, node: Node, hidden: Collection[str]) -> tuple[Node, Node | None]:
    """The step's own node, and the one that drops its hidden columns, if any reach its output."""
    shown = [name for name in node.type.fields if name not in hidden]
    if len(shown) == len(node.type.fields):
        return node, None
    sides, name = node.type.sides, f"{node.name}/shown"
    if sides and node.type is node.inputs[0].type and shown == list(sides.left.fields):
        return node, replace(
            SelectNode.of(node, copies(node.type, shown), into=sides.left, as_input=True), name=name
        )
    type_name = graph.type_name(node.name)
    if node.recipe and node.type.name == type_name:
        node = node.recipe(type_name=f"{type_name}_unhidden")
    return node, replace(SelectNode.of(node, copies(node.type, shown), type_name, as_input=True), name=name)
