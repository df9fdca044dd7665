"""Cuts a topology into stages at each shuffle, from what its nodes declare, and names what it needs in Kafka.

Stateless steps run wherever their input is made, so after a union they run in several stages.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from pipeline.dataflow.deployment import Names, suffix_of
from pipeline.dataflow.node import Catalog, Node
from pipeline.dataflow.operators.archive import ArchiveNode
from pipeline.dataflow.operators.projection import ProjectionNode
from pipeline.dataflow.operators.source import SourceNode
from pipeline.dataflow.stage import Stage
from pipeline.errors import DefinitionError, suggest
from pipeline.plan.fills import fill_numbers
from pipeline.plan.gating import with_gates
from pipeline.plan.handlers import ExecutorNode
from pipeline.plan.identity import as_deployed
from pipeline.plan.layouts import laid_out
from pipeline.plan.ordering import in_stored_order
from pipeline.plan.pruning import pruned
from pipeline.plan.rules import COMPACT_STATE, PRUNE_COLUMNS, rule_for
from pipeline.plan.stored import Outline, Reaches, Revision, Step, code_ids, describe, digest_of
from pipeline.plan.topology import Topology


class _HasTopic(Protocol):
    def topic_in(self, names: Names) -> str: ...


@dataclass(eq=False, kw_only=True)
class ExecutorStage(Stage):
    """Its names hold no version and no generation: what has been run must not run again after a rebuild."""

    node: ExecutorNode
    group: str
    outcomes: str | None

    @property
    def is_source(self) -> bool:
        return True


@dataclass(frozen=True)
class Projection:
    node: ProjectionNode
    stage: Stage
    topic: str
    group: str
    table: str

    @property
    def name(self) -> str:
        return self.node.projection


class Plan(Names):
    """Given the `stored` plan of a deployment, it keeps that one's names, shuffles and order of columns."""

    def __init__(
        self,
        topology: Topology,
        prefix: str = "",
        *,
        generation: int = 1,
        backfilling: bool = False,
        stored: Revision | None = None,
        reaches: Reaches | None = None,
        may_be_empty: bool = False,
    ) -> None:
        heritage = stored.heritage if stored else None
        super().__init__(topology.name, topology.version, prefix, generation, backfilling, heritage)
        self.topology, self.stored, self._reaches = topology, stored, reaches or Reaches()
        self.consistent = topology.consistent
        self.nodes = self._written = _leading_to_outputs(topology)
        if not (self.nodes or topology._handlers.executors or may_be_empty):
            raise DefinitionError(
                f"Topology {topology.name!r} has no output. End a stream with `materialize`, `to_topic` or "
                "`to_commands`, or add a command handler."
            )
        self.ambiguities: list[str] = []
        ordered = self.nodes if stored is None else in_stored_order(self.nodes, stored.steps, self)
        self._begun = stored.steps if stored and stored.number else {}  # in this generation
        deployed = {name: step for name, step in self._begun.items() if not step.retired}
        self.nodes = pruned(ordered, deployed, PRUNE_COLUMNS in topology._rules)
        if stored is not None:
            written = self._as_written if len(self.nodes) == len(ordered) else describe(self.nodes, self)
            self.nodes, self.ambiguities = as_deployed(self.nodes, written, stored)
        self.nodes = laid_out(self.nodes, self._begun, COMPACT_STATE in topology._rules)
        if heritage is not None:
            self.nodes = [_continuing(node, heritage.histories) for node in self.nodes]
        if self.consistent:
            self.nodes = with_gates(self.nodes, self)
        self.catalog = catalog = Catalog.of(self.nodes)
        self.outputs, self.archives, self.senders = catalog.topics, catalog.archives, catalog.senders
        # By topic.
        self.sources: dict[str, SourceNode] = {node.topic_in(self): node for node in catalog.sources}
        if len(self.sources) < len(catalog.sources):
            raise DefinitionError(
                f"Two sources of {topology.name!r} are the same topic, once it is prefixed."
            )
        self.stages: dict[str, Stage] = {}
        self._homes: dict[str, list[Stage]] = {}
        self._partitioning: dict[Node, tuple[str, ...] | None] = {}
        self._fills = fill_numbers(self.nodes, stored)
        self._timed = _timed_inputs(self.nodes)
        for node in self.nodes:
            self._place(node)
        for stage in self.stages.values():  # a merge is given its source's clocks through the shuffle
            stage.wants_clocks |= any(target.wants_clocks for target, _ in stage.feeds)
        for stage in reversed(self.stages.values()):
            stage.vouched |= len(stage.waits_for) > 1 or any(target.vouched for target, _ in stage.feeds)
        self.projections = {node.projection: self._project(node) for node in catalog.projections}
        running = () if backfilling else topology._handlers.executors.values()
        self.executors = {node.name: self._executor(node) for node in running}
        self._check_command_topics()

    def of_generation(self, generation: int, *, backfilling: bool = False) -> "Plan":
        stored = self.stored if generation == self.generation else None
        return Plan(
            self.topology,
            self.prefix,
            generation=generation,
            backfilling=backfilling,
            stored=stored,
            reaches=self._reaches,
            may_be_empty=True,
        )

    def following(self, stored: Revision | None) -> "Plan":
        return Plan(
            self.topology,
            self.prefix,
            generation=self.generation,
            backfilling=self.backfilling,
            stored=stored,
            reaches=self._reaches,
            may_be_empty=True,
        )

    @cached_property
    def _as_written(self) -> dict[str, Step]:
        return describe(self._written, self, reaches=self._reaches)

    @cached_property
    def steps(self) -> dict[str, Step]:
        unshuffled = {name for stage in self.stages.values() for name in stage.unshuffled}
        return describe(self.nodes, self, unshuffled, self._reaches)

    @cached_property
    def digest(self) -> str:
        """Of the topology's code and structure, whatever is stored."""
        return digest_of(self._as_written)

    @cached_property
    def code_id(self) -> str:
        """The same, less the edges between stateless steps. The first release goes by this."""
        return digest_of(Outline.of(self._as_written))

    @property
    def code_ids(self) -> set[str]:
        return code_ids(self.code_id, self._as_written)

    def homes(self, node: Node) -> list[Stage]:
        """The stages in which the node runs."""
        return self._homes[node.name]

    def _place(self, node: Node) -> None:
        needs = node.requirements()
        partitioning = self._partitioning[node.inputs[0]] if len(needs) == 1 else None
        homes = list(dict.fromkeys(stage for input in node.inputs for stage in self.homes(input)))
        if any(need.exchange for need in needs) and self._can_stay(node, homes, partitioning):
            homes[0].unshuffled.add(node.name)
        elif not needs or any(need.exchange for need in needs):
            homes, partitioning = [self._new_stage(node)], needs[0].clustered_by if needs else None
        for stage in homes:
            stage.nodes.append(node)
            stage.wants_clocks |= any(need.clocks for need in needs)
            stage.vouched |= any(need.vouched for need in needs)
        self._homes[node.name] = homes
        follows = partitioning is not None and node.properties.preserved.issuperset(partitioning)
        self._partitioning[node] = partitioning if follows else node.partitioned_by

    def _can_stay(self, node: Node, homes: list[Stage], partitioning: tuple[str, ...] | None) -> bool:
        rule = rule_for(node.requirements()[0], homes[0], partitioning, (node, 0) in self._timed)
        before = self._begun.get(node.name)
        return rule is not None and (rule in self.topology._rules if before is None else before.unshuffled)

    def _new_stage(self, head: Node) -> Stage:
        source = next((each for each in self.catalog.sources if each is head), None)
        topic = source.topic_in(self) if source else f"{self.name}.{head.name}.shuffle"
        stage = self.stages[head.name] = Stage(
            head.name, topic, f"{self.name}.{head.name}.state", source=source, fills=self._fills
        )
        for port, input in enumerate(head.inputs):
            for sender in self.homes(input):
                sender.feeds.append((stage, port))
                stage.senders.setdefault(port, []).append(sender)
                if (head, port) in self._timed:
                    stage.waits_for.setdefault(port, []).append(sender)
                    stage.timed = sender.timed = True
        return stage

    def _project(self, node: ProjectionNode) -> Projection:
        table = f"{node.table}__g{self.generation}" if self.backfilling and not self.staging else node.table
        [stage] = self._homes[node.name.partition("/")[0]]  # a history is written beside its projection
        return Projection(node, stage, node.topic_in(self), f"{self.name}.{node.projection}.sink", table)

    def _executor(self, node: ExecutorNode) -> ExecutorStage:
        group = f"{self.prefix}{self.topology.name}.{node.name}"
        outcomes = None if node.subscriber else f"{self.prefix}{node.topic}.outcomes"
        return ExecutorStage(
            node.name, node.topic_in(self), f"{group}.state", node=node, group=group, outcomes=outcomes
        )

    def _check_command_topics(self) -> None:
        commands = {self.topic_of(node) for node in self.senders}
        commands |= {stage.topic for stage in self.executors.values() if stage.outcomes}
        changes = {stage.topic for stage in self.stages.values()} | set(map(self.topic_of, self.outputs))
        changes |= {stage.outcomes or stage.topic for stage in self.executors.values()}
        if both := commands & changes:
            raise DefinitionError(f"Topic {min(both)!r} would carry both commands and rows. Use two topics.")

    @property
    def task_groups(self) -> list[str]:
        """The consumer groups in which tasks run."""
        return [*([self.group] if self.stages else []), *(stage.group for stage in self.executors.values())]

    def topic_of(self, node: _HasTopic) -> str:
        return node.topic_in(self)

    def left_behind(self) -> list[str]:
        """A warning for each subscriber that reads the output of an earlier generation."""
        *earlier, own = map(suffix_of, range(1, self.topics_generation + 1))
        moved = {self.prefix + out.topic + suffix: out.topic for out in self.outputs for suffix in earlier}
        return [
            f"{node.name} reads {topic}, which generation {self.generation} does not write. To hear its "
            f'output, from the beginning, subscribe to "{moved[topic]}{own}" under a new name.'
            for node in self.topology._handlers.executors.values()
            if (topic := self.topic_of(node)) in moved
        ]

    def archive_group(self, node: ArchiveNode) -> str:
        return f"{self.name}.{node.archive}.archive"

    def projection(self, name: str) -> Projection:
        if name not in self.projections:
            advice = suggest(name, self.projections)
            raise DefinitionError(f"Topology {self.topology.name!r} has no projection {name!r}. {advice}")
        return self.projections[name]


def _continuing(node: Node, histories: dict[str, tuple[str, ...]]) -> Node:
    if isinstance(node, ProjectionNode) and histories.get(node.projection):
        return node.continuing(histories[node.projection])
    return node


def _timed_inputs(nodes: list[Node]) -> set[tuple[Node, int]]:
    """The inputs whose watermarks something waits for. Marks are sent only to these."""
    timed, wanted = set(), set()
    for node in reversed(nodes):
        for port, need in enumerate(node.requirements()):
            if need.watermark == "waits" or (need.watermark == "passes" and node in wanted):
                timed.add((node, port))
                wanted.add(node.inputs[port])
    return timed


def _leading_to_outputs(topology: Topology) -> list[Node]:
    nodes = list(topology._graph.nodes.values())
    needed = set(topology._graph.catalog.outputs)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in nodes if node in needed]
