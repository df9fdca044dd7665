"""A step of a topology, as data. A node tells the planner and the tools all that they need to know of it."""

import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from pipeline.data.types import RecordType
from pipeline.dataflow.context import Context
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import Properties
from pipeline.dataflow.shuffle import Exchange

if TYPE_CHECKING:
    from pipeline.dataflow.operators.aggregate import AggregateNode
    from pipeline.dataflow.operators.archive import ArchiveNode
    from pipeline.dataflow.operators.projection import ProjectionNode
    from pipeline.dataflow.operators.source import SourceNode
    from pipeline.dataflow.operators.to_commands import CommandsNode
    from pipeline.dataflow.operators.to_topic import TopicNode
    from pipeline.dataflow.wiring import Wiring


@dataclass(frozen=True, kw_only=True)
class Requirement:
    """What a node needs of one input."""

    exchange: Exchange | None
    """How the rows cross a shuffle to it. With None, it runs wherever they are made."""
    clustered_by: tuple[str, ...] | None
    """It needs no shuffle if rows that agree on these columns are in one task. None: it always needs one."""
    watermark: Literal["waits", "passes", "ignores"]
    """Whether its results wait for the input's watermark, or only its own watermark does, or nothing."""
    clocks: bool = False
    """It judges each half by the clock of the source partition that it came from."""
    feedback: bool = False
    """It sends rows back to its own shuffle."""
    vouched: bool = False
    """It must know up to what moment every source before it has been read to its end."""


class StateTable(NamedTuple):
    """A range of an operator's state. `holds` and `grows` are words for `pipeline plan`."""

    prefix: bytes
    holds: str
    grows: str | None  # with what; None if time frees it, or its size is fixed
    type: RecordType | None = None  # of the packed rows in it, if it has any
    row: Callable[[bytes], bytes | None] = bytes  # from an entry's value
    by_bytes: bool = False  # whether a row is found by its bytes
    part: str = ""  # the operator that keeps it, if that only works for the node's own


class Pin(NamedTuple):
    """Fields whose values are in keys or in sums, where no migration can reach them."""

    type: RecordType
    fields: Iterable[str]
    use: str
    ordered: bool = False  # the order of the type's fields matters too


@dataclass
class Catalog:
    """The nodes that something outside a task must serve, or explain."""

    sources: list["SourceNode"] = field(default_factory=list)
    topics: list["TopicNode"] = field(default_factory=list)
    projections: list["ProjectionNode"] = field(default_factory=list)
    archives: list["ArchiveNode"] = field(default_factory=list)
    senders: list["CommandsNode"] = field(default_factory=list)
    windows: list["AggregateNode"] = field(default_factory=list)

    @classmethod
    def of(cls, nodes: Iterable["Node"]) -> "Catalog":
        catalog = cls()
        for node in nodes:
            node.register(catalog)
        return catalog

    @property
    def outputs(self) -> list["Node"]:
        return [*self.topics, *self.projections, *self.archives, *self.senders]


def _keeping_recipe(of: Callable[..., "Node"]) -> Callable[..., "Node"]:
    signature = inspect.signature(of)

    @wraps(of)
    def make(*given: Any, **named: Any) -> "Node":
        recipe = partial(make, **signature.bind(*given, **named).arguments)
        return replace(of(*given, **named), recipe=recipe)

    return make


@dataclass(frozen=True, eq=False)
class Node(ABC):
    """Its name is its identity: state, dead letters and commands are stored under it."""

    name: str
    inputs: tuple["Node", ...]
    properties: Properties
    recipe: "partial[Node] | None" = field(default=None, kw_only=True, repr=False)
    """The call of its class's `of` that made it. The planner repeats that when an input's type changes."""

    unnamed: bool = field(default=False, kw_only=True, repr=False)
    """It is a stateless step with a default name."""
    compact: bool = field(default=False, kw_only=True, repr=False)
    """It comes from `with_compact_state`, and so cannot read the state of one that does not."""

    kind: ClassVar[str]
    unordered: ClassVar[Mapping[str, str]] = {}
    """Arguments of `of` whose order changes no result, each with the fact of the signature that holds it."""
    stateless: ClassVar[bool] = False
    """Nothing that it stores depends on earlier rows, so it may come and go. It runs in every stage that
    makes its input."""
    starts_anywhere: ClassVar[bool] = False
    """It takes nothing back, so it can be added to a stream that has already run."""
    needs_log: ClassVar[bool] = False
    """Its results depend on changes that were taken back, so its input's current rows cannot fill it."""

    def __init_subclass__(cls) -> None:
        if of := vars(cls).get("of"):
            cls.of = classmethod(_keeping_recipe(of.__func__))  # type: ignore[attr-defined]

    @abstractmethod
    def requirements(self) -> Sequence[Requirement]:
        """One for each input."""

    @abstractmethod
    def tables(self) -> Sequence[StateTable]: ...

    @abstractmethod
    def signature(self, names: Names) -> Mapping[str, Any]:
        """All that its state depends on, but for its inputs and code. Each value is stored as its `repr`."""

    @abstractmethod
    def pins(self) -> Iterable[Pin]: ...

    @abstractmethod
    def code(self) -> Mapping[str, Sequence[object] | str]:
        """The user's code that its results depend on, by a suffix for its name. Text stands for itself."""

    def options(self) -> Mapping[str, object]:
        """For a source, what decides the rows that it makes of a record, where that is not the default."""
        return {}

    @abstractmethod
    def build(self, context: Context) -> Operator: ...

    def wire(self, wiring: "Wiring", context: Context, inputs: Sequence[Sequence[Operator]]) -> Operator:
        """Add its operator to a task. A node that has several overrides this, and returns the last."""
        return wiring.add(self.build(context), inputs, self.inputs[0].type if self.inputs else None)

    def reads(self, wanted: frozenset[str]) -> Sequence[frozenset[str] | None]:
        """The columns that it needs of each input, to make the wanted ones. None stands for all."""
        return [None] * len(self.inputs)

    def register(self, catalog: Catalog) -> None:  # noqa: B027
        """Only sources, outputs and windows are listed."""

    @property
    def type(self) -> RecordType:
        return self.properties.type

    @property
    def partitioned_by(self) -> tuple[str, ...] | None:
        """The columns that place its rows, where that does not follow from its input."""
        return None

    @property
    def has_clock(self) -> bool:
        """Whether each half that it emits comes with its source partition's clock."""
        return False

    @property
    def lists_from(self) -> Sequence[bytes]:
        """The prefixes of the tables that its operator's `listing` reads.

        Empty unless its state holds all of its output. A new step after it is then filled from the sources.
        """
        return ()

    def remade(self, inputs: Sequence["Node"]) -> "Node":
        """As its recipe would make it from other inputs, under the same name."""
        assert self.recipe is not None
        supply = iter(inputs)

        def reading(argument: Any) -> Any:
            if isinstance(argument, Node):
                return next(supply)
            return tuple(map(reading, argument)) if type(argument) is tuple else argument

        made = self.recipe(**{name: reading(each) for name, each in self.recipe.keywords.items()})
        return replace(made, name=self.name, unnamed=self.unnamed)

    def with_compact_state(self) -> "Node":
        """The same step with many rows or values in an entry of state, or itself if it has no such layout."""
        return self

    def as_deployed(self, signature: Mapping[str, str]) -> "Node":
        """Itself, or a node with the same results that keeps a choice which the stored signature shows."""
        return self

    @property
    def follows_time(self) -> bool:
        """Whether its results change as time passes, though no row comes."""
        return False

    @property
    def row_by_row(self) -> bool:
        """Whether it keeps nothing, so that a fill can pass rows from the state before it through a copy."""
        return self.stateless

    def summary(self) -> str:
        """What it does, in a few words for `pipeline plan`."""
        keys = [", ".join(need.clustered_by) for need in self.requirements() if need.clustered_by]
        return f"by {' = '.join(keys)}" if keys else ""

    def cautions(self) -> list[str]:
        """Why it may not scale, for `pipeline plan`."""
        needs = zip(self.requirements(), self.inputs, strict=False)
        alone = any(need.exchange and need.clustered_by == () and i.properties.key != () for need, i in needs)
        return [
            "it has no key, so all of its work lands on one task, and more workers do not share it"
        ] * alone

    def heads(self) -> list["Node"]:
        """The nearest nodes with state whose rows reach this one's output, one for each path."""
        return [head for input in self.inputs for head in input.heads()] if self.stateless else [self]

    @property
    def default_names(self) -> "DefaultNames | None":
        """Unless the user named it, the names that it may have been deployed under."""
        return None

    def likeness(self) -> Sequence[object]:
        """What tells it from others of its kind, if it has no name."""
        return [part for parts in self.code().values() for part in parts]


class DefaultNames(NamedTuple):
    """`stem`, and then `stem`, `mark` and a number. They end with `family`, wherever the node stands."""

    stem: str
    mark: str
    family: str

    def could_be(self, name: str) -> bool:
        return bool(re.search(rf"(^|/){re.escape(self.family)}({self.mark}\d+)?$", name))

    def each(self) -> Iterator[str]:
        yield self.stem
        yield from (f"{self.stem}{self.mark}{number}" for number in count(2))
