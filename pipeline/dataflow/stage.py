"""A stage: the nodes that run together, between shuffles. It reads exactly one topic."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, TypeVar

from pipeline.dataflow.node import Node, StateTable
from pipeline.dataflow.state.tables import SCOPED

if TYPE_CHECKING:
    from pipeline.dataflow.operators.source import SourceNode

T = TypeVar("T")


@dataclass(eq=False)
class Stage:
    name: str
    topic: str
    changelog: str
    nodes: list[Node] = field(default_factory=list)  # each after its inputs
    source: "SourceNode | None" = None  # the first of those, unless the topic is a shuffle
    unshuffled: set[str] = field(default_factory=set)  # those that are here because a shuffle was removed
    feeds: list[tuple["Stage", int]] = field(default_factory=list)  # with the port
    waits_for: dict[int, list["Stage"]] = field(default_factory=dict)  # by port, those whose marks it needs
    timed: bool = False  # its progress matters to it or to a later stage
    wants_clocks: bool = False
    fills: Mapping[str, int] = field(default_factory=dict)  # for each step added by a fill, its number
    senders: dict[int, list["Stage"]] = field(default_factory=dict)  # by port
    vouched: bool = False  # it or a later stage must know up to what moment the sources have been read

    @property
    def is_source(self) -> bool:
        return self.source is not None

    @property
    def timeless(self) -> bool:
        return self.source is not None and self.source.timing.field is None

    @property
    def resends(self) -> bool:
        """Whether it writes to its own topic."""
        return any(need.feedback for node in self.nodes[:1] for need in node.requirements())

    def fill_between(self, input: Node, node: Node) -> int:
        """The number of the fill that gives `node` the earlier rows of `input`, or 0."""
        number = self.fills.get(node.name, 0)
        return number if input in self.nodes and number > self.fills.get(input.name, 0) else 0

    @property
    def last_fill(self) -> int:
        """The latest that its tasks take part in, or 0."""
        fed = [(to.nodes[0].inputs[port], to.nodes[0]) for to, port in self.feeds]
        edges = [*fed, *((input, node) for node in self.nodes[1:] for input in node.inputs)]
        return max((self.fill_between(*edge) for edge in edges), default=0)

    def scope(self, node: Node) -> bytes:
        """What the keys of a node's state start with. Two nodes of one kind must not share a table."""
        return SCOPED + node.name.encode() + b"\0" if node.name in self.unshuffled else b""

    def row_tables(self) -> Iterator[tuple[Node, StateTable]]:
        """The tables that hold packed rows."""
        return ((node, table) for node in self.nodes for table in node.tables() if table.type is not None)


def in_layers(stages: Mapping[str, T], inputs: Mapping[str, Iterable[str]]) -> list[list[T]]:
    """Each stage is in a later layer than those that feed it. `inputs` may also name steps between them."""
    depths: dict[str, int] = {}
    for name in TopologicalSorter(inputs).static_order():
        depths[name] = max(map(depths.__getitem__, inputs.get(name, ())), default=0) + (name in stages)
    layers: dict[int, list[T]] = {}
    for name, stage in stages.items():
        if name in depths:
            layers.setdefault(depths[name], []).append(stage)
    return [layers[depth] for depth in sorted(layers)]
