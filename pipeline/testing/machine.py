"""A worker with no threads and no I/O: the real tasks, over a log in memory and a clock set by hand."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from random import Random
from typing import Any

from pipeline.commands.task import ExecutorTask
from pipeline.data.formats.registry import MemoryRegistry
from pipeline.data.history import History
from pipeline.data.types import RecordType
from pipeline.data.wire import MemorySchemas
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.context import PartitionHalted
from pipeline.dataflow.deployment import Deployment
from pipeline.dataflow.epochs.frontier import frontier_of
from pipeline.dataflow.epochs.tasks import new_task
from pipeline.dataflow.letters import DeadLetter
from pipeline.dataflow.reports import decode_reports
from pipeline.dataflow.sampling import Samples
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.state.memory import MemoryBackend
from pipeline.dataflow.state.store import Checkpoint, Store
from pipeline.dataflow.state.tables import END
from pipeline.dataflow.status import TaskStatus
from pipeline.dataflow.task import Commit, Task
from pipeline.dataflow.trials import differing, try_sample
from pipeline.durations import to_micros
from pipeline.metrics import Metrics
from pipeline.ops.deploy.routes import Kind, choose_route
from pipeline.plan.edits import check_edit, next_revision, stale_warnings, with_fills
from pipeline.plan.planner import Plan
from pipeline.plan.staleness import marked, reasons_to_rebuild, sampled_changes
from pipeline.plan.stored import Revision
from pipeline.plan.topology import Topology
from pipeline.plan.versions import check_versions, news
from pipeline.runtime.local import BATCH, LocalRunner
from pipeline.runtime.local_shuffle import LocalShuffle
from pipeline.runtime.memory_log import MemoryLog
from pipeline.runtime.needs import check_schemas, output_types, published_types, topic_names
from pipeline.runtime.subjects import register_frames
from pipeline.testing.executors import Executors
from pipeline.testing.results import Past
from pipeline.testing.switching import rebuild

_KAFKA_MAX_BYTES = 1_048_588  # the broker's default
_EXACT_STOPS = 200


class Machine(LocalRunner):
    plan: Plan
    history: History

    def __init__(
        self, topology: Topology, partitions: int, now: int, max_failures: int, random: Random | None = None
    ) -> None:
        super().__init__(MemoryLog(partitions), now, random)
        self.partitions, self._max_failures = partitions, max_failures
        self.schemas, self.metrics, self.registry = MemorySchemas(), Metrics(), MemoryRegistry()
        self.halts: dict[tuple[str, int], PartitionHalted] = {}
        self.commanded: dict[str, RecordType] = {}  # the types of the commands that earlier code has sent
        self._histories: dict[str, History] = {}
        self._revisions: dict[str, Revision] = {}
        self._samples: dict[str, Samples] = {}
        self._starts: dict[tuple[str, int], int] = {}
        self._generations: dict[str, int] = {}  # the live one, by the topology's root
        self._latest = 1
        self._committed: dict[tuple[str, int], tuple[int, TaskStatus]] = {}  # by changelog
        self._until: Mapping[tuple[str, int], tuple[int, TaskStatus]] = {}  # what a rebuild follows
        self.pasts: dict[str, Past] = {}  # by projection topic
        self._started = now
        self._deploy(Plan(topology, may_be_empty=True))

    def fresh(self, topology: Topology) -> "Machine":
        """As this one began, for another topology. It can read what has been published to this one."""
        other = Machine(topology, self.partitions, self._started, self._max_failures)
        other.registry.copy_from(self.registry)
        for source in other.plan.sources.values():
            other.schemas.copy_from(self.schemas, source.type.name)
        return other

    def reports(self, kind: type, topic: str) -> Sequence[Any]:
        return decode_reports(kind, self.log.records(topic), self.schemas)

    def open_letters(self) -> list[DeadLetter]:
        letters = {letter.id: letter for letter in self.reports(DeadLetter, self.plan.dead_letters)}
        return [letter for letter in letters.values() if letter.status != "redriven"]

    def history_of(self, plan: Plan) -> History:
        return self._histories.setdefault(plan.name, History(self.schemas))

    def _deploy(self, plan: Plan, fill: bool = False, harmless: bool = False) -> None:
        history = self.history_of(plan)
        found = [*check_edit(plan, fill=fill, harmless=harmless), *check_versions(plan, history)]
        changes = {} if harmless else sampled_changes(plan.steps, self._differing(plan))
        for warning in found or stale_warnings(plan, changes):
            warnings.warn(warning, stacklevel=4)
        plan = with_fills(plan) if fill else plan
        for type in published_types(plan, self.schemas):
            self.schemas.register(type.name, type.version, type.schema)
        history.add(news(plan, history))
        if self.tasks:
            self.executors.close()
            for sender in self.plan.senders:
                self.commanded |= sender.sending.types
        revision = marked(next_revision(plan, harmless=harmless), changes)
        samples = self._samples.setdefault(plan.name, Samples())
        self.plan, self.history, self._revisions[plan.name] = plan, history, revision
        names = topic_names(plan)
        counts, sizes = dict.fromkeys(names, self.partitions), dict.fromkeys(names, _KAFKA_MAX_BYTES)
        frames = register_frames(plan, self.registry, enveloped=False)
        published = output_types(plan, self.schemas)
        self.deployment = Deployment(
            plan,
            counts,
            sizes,
            self.schemas,
            self._max_failures,
            history,
            self.registry,
            frames,
            published,
            samples,
        )
        if harmless:
            samples.redo(plan.nodes, partial(try_sample, self.deployment, Activity()))
        self.frontier = frontier_of(self.deployment, plan.stages.values(), 1)
        log = self.log
        self.local_shuffle = LocalShuffle(plan, lambda at: log.end(*at))
        weak = weakref.proxy(self)  # The executors' finalizer holds their clock, and would keep us for ever.
        self.executors: Executors = Executors(self.deployment, plan.executors, lambda: weak.now)
        self.restart()

    def _differing(self, plan: Plan) -> list[str]:
        """Steps with state are tried on their samples only now, so that a test sees no extra calls before."""
        if (samples := self._samples.get(plan.name)) is None:
            return []
        if plan.name == self.plan.name:
            samples.complete(self.plan.nodes, partial(try_sample, self.deployment, Activity()))
        return list(differing(self.deployment, Activity(), plan.nodes, samples))

    def code_changes(self, plan: Plan) -> list[str]:
        """Why the results in the state of the stored plan that `plan` follows are not this code's."""
        return reasons_to_rebuild(plan.steps, plan.stored, self._differing(plan)) if plan.stored else []

    def as_stored(self, topology: Topology) -> Plan:
        """Its plan, as the live generation would run it."""
        plan = Plan(topology, may_be_empty=True)
        plan = plan.of_generation(self._generations.get(plan.root, 1))
        return plan.following(self._revisions.get(plan.name))

    def redeploy(self, topology: Topology, *, fill: bool = False, harmless: bool = False) -> None:
        self._deploy(self.as_stored(topology), fill, harmless)

    def deploy(self, topology: Topology, *, force: bool = False) -> Kind:
        """Whatever the tasks have not committed is lost, as when workers are killed."""
        plan = self.as_stored(topology)
        known = self.code_changes(plan) + ["It was asked for"] * force
        route = choose_route(plan, self.history_of(plan), known, lambda topic: bool(self.log.records(topic)))
        if route.kind == "rebuild":
            check_schemas(plan, self.schemas)
            rebuild(self, plan)
        else:
            self._deploy(plan, fill=True)
        return route.kind

    def committed(self, stage: Stage, partition: int) -> tuple[int, TaskStatus]:
        return self._committed.get((stage.changelog, partition), (0, TaskStatus(1)))

    def stage(self, plan: Plan, until: Mapping[tuple[str, int], tuple[int, TaskStatus]]) -> None:
        """Run a rebuild in the live generation's place."""
        for name, stage in plan.stages.items():
            if stage.source and stage.source.start == "latest" and (live := self.plan.stages.get(name)):
                for number in range(self.partitions):
                    self._starts[stage.changelog, number] = self._starts[live.changelog, number]
        self._until = until
        self._deploy(plan)

    def next_generation(self) -> int:
        self._latest += 1
        return self._latest

    def go_live(self, plan: Plan) -> None:
        self._until, self._generations[plan.root] = {}, plan.generation
        self.redeploy(plan.topology)

    def lag(self, task: Task) -> int:
        until = self._until.get((task.stage.topic, task.partition))
        return super().lag(task) if until is None else max(until[0] - task.position, 0)

    def goes_idle(self, task: Task) -> bool:
        until = self._until.get((task.stage.topic, task.partition))
        return (
            super().goes_idle(task)
            if until is None
            else until[1].idle and task.can_idle and not self.lag(task)
        )

    def feed(self, task: Task, most: int = BATCH) -> bool:
        return super().feed(task, min(most, self.lag(task)) if self._until else most)

    def restart(self) -> None:
        self.tasks.clear()
        self.halts.clear()
        for stage in (*self.plan.stages, *self.plan.executors):
            for partition in range(self.partitions):
                self.replace(stage, partition)

    def replace(self, name: str, partition: int) -> None:
        """Lose a task, with its staged work and its local state, and restore it from the changelog."""
        stage, backend = self.plan.executors.get(name) or self.plan.stages[name], MemoryBackend()
        batch = self.log.read(stage.changelog, partition)
        backend.write(
            {m.key() or b"": m.value() for m in batch.messages}, Checkpoint("", batch.position, self.now)
        )
        halt = self.halts.get((name, partition))
        if name in self.plan.executors:
            self.tasks[name, partition] = self.executors.task(name, partition, Store(backend, 0), halt)
            return
        if (stage.changelog, partition) not in self._starts:
            self._starts[stage.changelog, partition] = self._first_position(stage, partition)
        start = self._starts[stage.changelog, partition]
        self.tasks[name, partition] = new_task(
            self.frontier,
            self.deployment,
            stage,
            partition,
            Store(backend, 0),
            self.now,
            start=start,
            halt=halt,
        )

    def _first_position(self, stage: Stage, partition: int) -> int:
        if stage.source is None or (start := stage.source.start) == "earliest":
            return 0
        since = to_micros(start) // 1_000 if isinstance(start, datetime) else END
        batch = self.log.read(stage.topic, partition)
        return next((m.offset() for m in batch.messages if m.timestamp()[1] >= since), batch.position)

    def halt(self, task: Task, halt: PartitionHalted) -> None:
        self.halts[task.stage.name, task.partition] = halt
        self.replace(task.stage.name, task.partition)

    def commit(self, task: Task, hands_on: Callable[[], bool] | None = None) -> bool:
        if isinstance(task, ExecutorTask):
            self.executors.work(task)
        return super().commit(task, hands_on)

    def write(self, commit: Commit) -> None:
        self._committed[commit.changelog, commit.partition] = commit.position, commit.status
        for record in commit.records:
            self.log.append(record, self.now)
        for key, value in commit.state.items():
            self.log.append((commit.changelog, commit.partition, key, value), self.now)
        for (metric, step), amount in commit.counts.items():
            self.metrics.add(metric, step, amount)

    def advance(self, micros: int) -> None:
        """Move the wall clock, stopping at each moment when a partition falls idle or a retry is due.

        It stops for the steps' timers too, but once there have been many, for several at a time.
        """
        self.run()
        target, stops = self.now + micros, 0
        while self.now < target:
            dues = (due for task in self.tasks.values() if (due := task.idle_at()) is not None)
            soonest = self.now + (1 if (stops := stops + 1) <= _EXACT_STOPS else micros // _EXACT_STOPS + 1)
            wakes = (max(due, soonest) for task in self.tasks.values() if (due := task.wakes_at) is not None)
            self.now = min([target, *wakes, *(at for at in (*dues, *self.executors.dues()) if at > self.now)])
            self.run()
