"""Waits until the input that is present now has reached every output, whichever workers do the work.

It goes layer by layer: note the ends of some stages' topics, wait for the committed positions to pass them,
and only then note the ends of those that they feed. No lag anywhere would prove nothing while another worker
has a transaction open.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import TypeVar

from pipeline.dataflow.epochs.frontier import makes_epochs
from pipeline.dataflow.operators.archive import ArchiveNode
from pipeline.dataflow.stage import Stage, in_layers
from pipeline.dataflow.status import TaskStatus
from pipeline.errors import BrokerError, PipelineError
from pipeline.kafka.cluster import Partition
from pipeline.kafka.failures import Denied
from pipeline.ops.worker.captures import CaptureGoal, captured
from pipeline.plan.planner import Projection
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.engine import wall_clock
from pipeline.runtime.requests import queued
from pipeline.sinks.contract import SinkUnavailable
from pipeline.sinks.feed import deployed_table
from pipeline.sinks.tables import sink_of

T = TypeVar("T")
Report = Callable[[str, int, int], None]
"""Told what is being counted, such as "records read by hourly", how many are done, and of how many."""

_QUIET_SECONDS = 10.0
_log = logging.getLogger(__name__)


class _Cancelled(Exception):
    pass


class CaughtUp:
    """`check` is called while waiting, and raises if there is no point in going on.

    `cut` gives the offsets at which the sources end, if not where they end now.
    """

    def __init__(
        self,
        runtime: RuntimeContext,
        report: Report,
        check: Callable[[], None],
        cut: Mapping[Partition, int] | None = None,
    ) -> None:
        self._runtime, self._report, self._check = runtime, report, check
        self.cancelled = threading.Event()
        self.awaited = ""
        """The step that was last reported on."""
        stages = runtime.plan.stages.values()
        self._topics = [stage.topic for stage in stages]
        self._fills = {stage.topic: stage.last_fill for stage in stages}
        self._ends = {stage.topic: self._note_ends(stage.topic) for stage in stages if stage.is_source}
        self._finishing_swap = cut is not None  # the next generation's executors go on where these stop
        self._captures = [] if cut is not None else [CaptureGoal(runtime, each) for each in captured(runtime)]
        for partition, end in (cut or {}).items():
            self._ends[partition[0]][partition] = end
        # A halt that an earlier run left behind is tried again by this one. It counts only once a live worker
        # has reported it anew.
        inputs = [at for stage in runtime.plan.stages.values() for at in runtime.partitions(stage.topic)]
        read = {runtime.plan.group: inputs} if inputs else {}
        read |= {stage.group: runtime.partitions(stage.topic) for stage in runtime.plan.executors.values()}
        self._inherited = {
            group: self._patiently(partial(runtime.cluster.committed, group, partitions))
            for group, partitions in read.items()
        }

    def _patiently(self, ask: Callable[[], T]) -> T:
        """A trouble that lasts is logged, since the workers that would say so may be on other machines."""
        quiet_until, said = time.monotonic() + _QUIET_SECONDS, set[str]()
        while not self.cancelled.is_set():
            self._check()
            try:
                return ask()
            except Denied:
                raise
            except (BrokerError, SinkUnavailable) as error:
                if time.monotonic() >= quiet_until and str(error) not in said:
                    said.add(str(error))
                    _log.warning("Still waiting to see the outputs catch up. %s", error)
                self.cancelled.wait(0.5)
        raise _Cancelled

    def _note_ends(self, topic: str) -> dict[Partition, int]:
        return self._patiently(lambda: self._runtime.cluster.offsets(self._runtime.partitions(topic), "end"))

    def _stage_positions(
        self, ends: Mapping[Partition, int], group: str = "", due_by: int = 0
    ) -> dict[Partition, int]:
        """Of the tasks that have nothing left to do, and nothing that was due by that time."""
        plan = self._runtime.plan
        positions, group = {}, group or plan.group
        for partition, found in self._runtime.cluster.committed(group, ends).items():
            if partition in ends:
                status = TaskStatus.of(found[1])
                if status and status.halted and found != self._inherited[group].get(partition):
                    raise PipelineError(status.halted)
                filled = status and status.filled >= self._fills.get(partition[0], 0)
                working = not status or status.busy or status.halted or 0 < status.due_at <= due_by
                if not working and (filled or group != plan.group):
                    positions[partition] = found[0]
        return positions

    def _await(
        self,
        step: str,
        ends: Mapping[Partition, int],
        ask: Callable[[], Mapping[Partition, int]],
        counted: str = "records read by",
    ) -> None:
        self.awaited = step
        first: int | None = None
        while True:
            positions = self._patiently(ask)
            left = sum(max(end - positions.get(partition, 0), 0) for partition, end in ends.items())
            first = max(first or 0, left)
            self._report(f"{counted} {step}", first - left, first)
            if not left and positions.keys() >= ends.keys():
                return
            self.cancelled.wait(0.1 if left < 50_000 else 0.5)

    def _await_captures(self) -> None:
        waiting = self._captures
        while waiting := [
            each for each in waiting if not self._patiently(partial(each.is_reached, self._report))
        ]:
            self.cancelled.wait(0.1)
        if self._captures:
            self._ends = {topic: self._note_ends(topic) for topic in self._ends}

    def _await_redrives(self) -> None:
        def ask() -> set[str]:
            if self._topics:
                self._stage_positions(
                    {at: 0 for topic in self._topics for at in self._runtime.partitions(topic)}
                )
            for stage in self._runtime.plan.executors.values():
                self._stage_positions(dict.fromkeys(self._runtime.partitions(stage.topic), 0), stage.group)
            return queued(self._runtime.cluster, self._runtime.plan)

        left = first = self._patiently(ask)
        while left:
            self.awaited = "redrives"
            self._report("dead letters redriven", len(first) - len(left), len(first))
            self.cancelled.wait(0.2)
            left = left & self._patiently(ask)

    def _now(self, partitions: Mapping[Partition, int]) -> int:
        """A worker's clock may be ahead of ours."""
        found = self._patiently(
            partial(self._runtime.cluster.committed, self._runtime.plan.group, partitions)
        )
        return max(
            [wall_clock(), *(status.at for _, text in found.values() if (status := TaskStatus.of(text)))]
        )

    def _await_stages(self) -> None:
        stages, by_epochs = list(self._runtime.plan.stages.values()), self._runtime.plan.consistent
        senders = {s.name: [each.name for port in s.senders.values() for each in port] for s in stages}
        # An epoch takes its effects through every stage, so no stage need wait for another.
        for layer in [stages] if by_epochs else in_layers(self._runtime.plan.stages, senders):
            for stage, ends in [(s, self._ends.get(s.topic) or self._note_ends(s.topic)) for s in layer]:
                self._ends_reached(stage, ends)
            self._await_epoch(stages)
            for stage in layer:
                self._await_own_work(stages, stage)

    def _await_own_work(self, stages: list[Stage], stage: Stage) -> None:
        """What a stage has left to do once it has read its input: its timers, and what it sends itself."""
        if stage.vouched or any(node.follows_time for node in stage.nodes):
            ends = dict.fromkeys(self._runtime.partitions(stage.topic), 0)
            undue = partial(self._stage_positions, ends, due_by=self._now(ends))
            self._await(stage.name, ends, undue, "waiting for the timers of")
            self._await_epoch(stages, stage)
        if stage.resends:
            self._ends_reached(stage, self._note_ends(stage.topic))
            self._await_epoch(stages, stage)

    def _ends_reached(self, stage: Stage, ends: Mapping[Partition, int]) -> None:
        self._await(stage.name, ends, partial(self._stage_positions, ends))

    def _await_epoch(self, stages: list[Stage], after: Stage | None = None) -> None:
        """In a consistent topology, until the outputs have an epoch with all that the tasks have read."""
        if not self._runtime.plan.consistent:
            return

        def statuses(some: list[Stage]) -> dict[Partition, TaskStatus]:
            partitions = [at for stage in some for at in self._runtime.partitions(stage.topic)]
            found = self._runtime.cluster.committed(self._runtime.plan.group, partitions)
            return {at: status for at, (_, text) in found.items() if (status := TaskStatus.of(text))}

        def arrived(stage: Stage) -> dict[Partition, int]:
            self._stage_positions(everyone)  # which raises at a halt
            return {at: each.shown >= epoch for at, each in statuses([stage]).items()}

        everyone = {at: 0 for stage in stages for at in self._runtime.partitions(stage.topic)}
        found = self._patiently(partial(statuses, [after] if after else stages)).values()
        epoch = max((each.needs or each.epoch for each in found), default=0)
        for stage in (stage for stage in stages if not makes_epochs(stage)):
            partitions = dict.fromkeys(self._runtime.partitions(stage.topic), 1)
            self._await(stage.name, partitions, partial(arrived, stage), "tasks finished in")

    def _await_executors(self) -> None:
        """Outcomes that this topology reads go round once more. A loop could go round for ever."""
        executors = sorted(self._runtime.plan.executors.values(), key=lambda stage: stage.outcomes is None)
        read_back = {stage.outcomes for stage in executors if stage.outcomes} & self._ends.keys()
        for again in (False, True) if read_back else (False,):
            if again:
                self._ends |= {topic: self._note_ends(topic) for topic in read_back}
                self._await_stages()
            for stage in executors:
                ends = self._note_ends(stage.topic)
                self._await(stage.name, ends, partial(self._stage_positions, ends, stage.group))

    def _await_projection(self, projection: Projection, ends: Mapping[Partition, int]) -> None:
        table, topic = deployed_table(self._runtime, projection), projection.topic
        with closing(sink_of(projection, self._runtime.settings)) as sink:
            self._await(
                f"sink.{projection.name}",
                ends,
                lambda: {(topic, number): at.offset for number, at in sink.positions(table).items()},
            )

    def _await_archive(self, node: ArchiveNode) -> None:
        ends = self._note_ends(self._runtime.plan.topic_of(node))
        committed = partial(self._runtime.cluster.committed, self._runtime.plan.archive_group(node), ends)
        self._await(node.name, ends, lambda: {at: offset for at, (offset, _) in committed().items()})

    def wait(self, *, only_tables: bool = False, tables: bool = True) -> bool:
        """Returns False if it was cancelled."""
        try:
            self._await_captures()
            self._await_redrives()
            self._await_stages()
            if not self._finishing_swap:
                self._await_executors()
            if self._runtime.plan.staging:
                return True
            # All ends are noted first. Under traffic, each table would otherwise wait for newer input.
            projections = self._runtime.plan.projections.values() if tables else ()
            for projection, ends in [(each, self._note_ends(each.topic)) for each in projections]:
                self._await_projection(projection, ends)
            if only_tables:
                return True
            for node in self._runtime.plan.archives:
                self._await_archive(node)
        except _Cancelled:
            return False
        return True
