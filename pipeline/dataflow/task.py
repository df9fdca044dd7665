"""A task: one stage on one partition. The worker and the driver both run these, and nothing else.

A task does no I/O. It takes records, and hands over everything that they caused as one Commit. If that cannot
be committed, the task is thrown away and another is made from the last committed state.
"""

import math
import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller

import msgspec

from pipeline.data.columns import sizes
from pipeline.data.messages import MAX_INTERNAL_BYTES, Outgoing, Record, RecordBatch
from pipeline.data.rows import UnreadableRow
from pipeline.data.scalars import DecodeError
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.budget import MOST_ROWS
from pipeline.dataflow.context import Context, Origin, PartitionHalted, Progress, Records, Staging, least
from pipeline.dataflow.deployment import Deployment
from pipeline.dataflow.epochs.marks import Close
from pipeline.dataflow.feeding import Feeder
from pipeline.dataflow.letter_index import LetterIndex
from pipeline.dataflow.letters import DeadLetter
from pipeline.dataflow.migration import StateMigration
from pipeline.dataflow.pins import pin_clocks
from pipeline.dataflow.reports import Reports, request_key
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.state.store import Checkpoint, Store
from pipeline.dataflow.state.tables import TASK
from pipeline.dataflow.status import MOST_CLOCKS, TaskStatus, abridged
from pipeline.dataflow.wiring import Vertex, Wiring
from pipeline.errors import PipelineError
from pipeline.metrics import CounterMetric

FORMAT = 2
"""Of everything in a task's state and changelog. Format 2 adds unfinished work and panes. State with
neither is marked as 1, so that a worker of the first release can still take it over."""


class SavedTask(msgspec.Struct, array_like=True):
    """The position is kept with the state that it belongs to. A group's offsets can expire, or be reset."""

    format: int
    position: int = 0
    letters: int = 0
    caught_up_at: int = 0
    skip: int = 0


class _Handed(msgspec.Struct, array_like=True):
    """It has an entry of its own, which a worker of the first release leaves alone."""

    times: int = 0


@dataclass
class Commit:
    topic: str
    partition: int
    position: int
    status: TaskStatus
    records: list[Outgoing]
    changelog: str
    state: dict[bytes, bytes | None]
    counts: Counter[tuple[CounterMetric, str]]
    letters: list[DeadLetter]
    close: Close | None = None  # of an epoch

    def __len__(self) -> int:
        return len(self.records) + len(self.state)


class Task:
    """`halt`, from an earlier life of this task, is where it must stop. `start` is its first position."""

    def __init__(
        self,
        deployment: Deployment,
        stage: Stage,
        partition: int,
        store: Store,
        now: int,
        *,
        start: int = 0,
        halt: PartitionHalted | None = None,
        activity: Activity | None = None,
    ) -> None:
        self.stage, self.partition, self.store, self._halt = stage, partition, store, halt
        stored = store.get(TASK)
        if stored is not None and (found := msgspec.msgpack.decode(stored)[0]) > FORMAT:
            raise PipelineError(
                f"{stage.changelog} has state of format {found}, from a newer release. Upgrade."
            )
        saved = SavedTask(1, start) if stored is None else msgspec.msgpack.decode(stored, type=SavedTask)
        self.position, self.is_new = saved.position, stored is None
        self.caught_up_at = saved.caught_up_at
        """On a compacted source, the last time at which it is known to have read all of its partition."""
        self.unread: deque[RecordBatch] = deque()
        self._input = Records(stage.topic, partition, saved.position, stage.wants_clocks)
        letters = LetterIndex(stage.name, partition, store, saved.letters)
        self._staging = Staging(
            deployment, stage.name, store, self._input, letters, activity or Activity(), now
        )
        self._handing = Context("/handed", self._staging)
        self._handed = _Handed() if stage.is_source else self._handing.load(_Handed)
        self._wiring = self._wire()
        self._vertices = list(self._wiring.vertices.values())
        self._first = self._vertices[0].operator
        self.clocks = [vertex.operator.clock for vertex in self._vertices if vertex.operator.clock]
        self._feeder = Feeder(self._input, self._held, saved.skip)
        self._migration = StateMigration(Context("/renewal", self._staging), stage, self._wiring.vertices)
        self._status: TaskStatus | None = None
        self._skip, self._frozen = saved.skip, self.halted
        self.suspended = any(vertex.more for vertex in self._vertices)
        """Whether an operator has more to do, before the task can take input again."""
        self._busy, self._stirred = self.suspended and not self._frozen, True

    def _wire(self) -> Wiring:
        return Wiring(self.stage, self._staging)

    @property
    def wiring(self) -> Wiring:
        return self._wiring

    @cached_property
    def _reports(self) -> Reports:
        """Made on first use: its encoders cost more than all the rest of a task."""
        return Reports(self._staging.deployment)

    @property
    def halted(self) -> bool:
        return self._halt is not None and self.position >= self._halt.offset

    @property
    def handed(self) -> int:
        """How often it has taken batches that were never in its partition. Its position does not tell."""
        return self._handed.times

    @property
    def last_fill(self) -> int:
        """The latest fill that has begun in its state."""
        return self._wiring.fills.latest

    @property
    def filling(self) -> set[str]:
        """The new steps, in any stage, that may still lack rows from this task's state."""
        done, last = self._wiring.fills.state.done, self.stage.last_fill
        return {name for name, number in self.stage.fills.items() if done < number <= last}

    @property
    def receptive(self) -> bool:
        """Whether it can take more records, and redrives."""
        return not (self.halted or self.suspended)

    @property
    def backlogged(self) -> bool:
        """Whether `work` has anything to go on with, once the task is not suspended."""
        return bool(self.unread)

    @property
    def owes(self) -> bool:
        """Whether other tasks wait for it to close an epoch that it can close."""
        return False

    def propose(self, now: int) -> None:
        """Ask for an epoch if it needs one. Call it on all tasks before a commit, so that they share it."""

    @property
    def busy(self) -> bool:
        """Whether it has work left for the next commit, with or without more input."""
        return self._busy

    @property
    def due(self) -> bool:
        """Whether `prepare` could find anything to commit. An idle shuffle's watermark follows the clock."""
        return self._stirred or self._busy or (self._vertices[0].progress.idle and not self.stage.is_source)

    def _held(self) -> int:
        held = sum(vertex.operator.held for vertex in self._vertices) + len(self._staging.outgoing)
        held += len(self._staging.late) + len(self._staging.letters.letters)
        return held + len(self.store.staged) + sum(len(scope.staged) for scope in self._wiring.scopes)

    @property
    def load(self) -> int:
        """About how many things the next commit must write, and until then, memory must hold."""
        return self._feeder.load if self._stirred else 0

    @property
    def offered(self) -> int:
        """Where the next batch begins."""
        return self.unread[-1].position if self.unread else self.position

    def touch(self) -> None:
        """Make it commit, though nothing has changed."""
        self._stirred, self._status = True, None

    @contextmanager
    def _halting(self) -> Iterator[None]:
        """State that this code cannot read halts the task at its last commit."""
        self._stirred = True
        try:
            yield
        except DecodeError as error:
            reason, history = str(error), self._staging.deployment.history
            if not isinstance(error, UnreadableRow):  # a key, as with an enum's symbol that is new to us
                history.refresh()
                for type in {vertex.takes for vertex in self._vertices if vertex.takes}:
                    newest = max((each.version for each in history.of(type.name)), default=0)
                    if newest > type.version:
                        reason += f" {type.name} has a version {newest}, and this code has {type.version}."
            raise PartitionHalted(
                Origin(self.stage.topic, self.partition, self._input.position), reason
            ) from None
        finally:
            self._input.messages, self._input.sources, self._input.redriving = (), None, False

    def offer(self, batch: RecordBatch) -> None:
        """Queue a batch for `work`."""
        if self._halt is not None and batch.position > (end := self._halt.offset):
            kept = batch.messages[: bisect_left(batch.messages, end, key=methodcaller("offset"))]
            batch = RecordBatch(batch.topic, batch.partition, kept, end, at_end=False)
        self.unread.append(batch)

    def work(
        self, now: int, limit: int = MOST_ROWS, room: int | None = None, deadline: float = math.inf
    ) -> None:
        """Read what was offered, until the load has grown by `room` or the monotonic clock passes `deadline`.

        `limit` is the budget of the commit to come. Raises PartitionHalted, after which the task must be
        replaced.
        """
        staging, input, readers = self._staging, self._input, self._wiring.readers
        self._begin_reading(now, limit, room, deadline)
        while self.unread and not self.suspended:
            messages = (batch := self.unread[0]).messages
            with self._halting():
                if readers:
                    done = self._feeder.read_shuffle(readers, messages, limit)
                else:
                    done = self._feeder.read_source(self._first, messages)
            input.budget.end_slice()
            staging.counts[CounterMetric.RECORDS, self.stage.name] += done
            input.caught_up = batch.at_end and done == len(messages)
            if done < len(messages):
                self.position = max(self.position, messages[done].offset())
                self.unread[0] = replace(batch, messages=messages[done:])
                return
            self.position = max(self.position, self.unread.popleft().position)

    def _begin_reading(self, now: int, limit: int, room: int | None, deadline: float) -> None:
        staging, budget = self._staging, self._input.budget
        staging.now, staging.limit, staging.spending = now, limit, budget
        budget.renew(room_for_input(limit) - self.load if room is None else room, deadline)

    def has_read(self, end: int) -> bool:
        """Whether it has taken all of its partition up to there, and can take more."""
        is_behind = self._feeder.skip or self.offered < end or any(batch.messages for batch in self.unread)
        return self._halt is None and not (self.suspended or is_behind)

    def hand(self, batches: list[bytes], now: int, limit: int, deadline: float = math.inf) -> list[bytes]:
        """Take shuffle batches that are not in its partition, which it `has_read`. Otherwise as `work`.

        Returns what did not fit the budget, as batches again.
        """
        self._begin_reading(now, limit, None, deadline)
        messages = [Record(None, each, self.position, now // 1_000) for each in batches]
        with self._halting():
            rest = batches[(done := self._feeder.read_shuffle(self._wiring.readers, messages, limit)) :]
            if self._feeder.skip:
                rest[0] = self._feeder.give_up(self._wiring.readers, rest[0])
        self._input.budget.end_slice()
        self._staging.counts[CounterMetric.RECORDS, self.stage.name] += done
        self._handed.times += 1
        self._handing.save(self._handed)
        return rest

    def redrive(self, letter: DeadLetter) -> None:
        """Let a dead letter re-enter where it left, unless that has been done already."""
        staging, input = self._staging, self._input
        staging.outgoing.append((staging.deployment.names.control, 0, request_key(letter.id), None))
        with self._halting():
            if not staging.letters.is_open(letter.id):
                return
            if (vertex := self._wiring.vertices.get(letter.step)) is None or vertex.takes is None:
                staging.letters.close(letter, "Its step is no longer in the topology.")
                return
            input.messages, input.clocks = [Record(letter.key, letter.value, letter.offset, 0)], [input.clock]
            input.redriving, input.sources = True, (letter.topic, letter.partition, [letter.offset])
            with self._wiring.fills.redriving(letter):
                vertex.operator.redrive(letter, vertex.operator.context.codec(vertex.takes))

    def idle_at(self) -> int | None:
        """When this source partition may be declared idle, if it is caught up and anything waits on it."""
        waited_for = self.stage.timed and self._input.caught_up and not self.halted
        return self._input.idle_at if waited_for else None

    @property
    def can_idle(self) -> bool:
        """Whether it is a source partition that silence would make idle, and is not idle yet."""
        return self.stage.timed and self._input.idle_at is not None and not (self.halted or self.unread)

    def become_idle(self) -> None:
        self._input.idle, self._input.idle_at, self._stirred = True, None, True

    @property
    def wakes_at(self) -> int | None:
        """When, by the wall clock, a step will have work though no input comes."""
        running = (clock for clock in self.clocks if clock.is_wall and clock.pinned is None)
        dues = (clock.due for clock in running if clock.due is not None)
        return min(dues, default=None) if self.clocks and not self.halted else None

    def wake(self, now: int) -> None:
        self._stirred |= (due := self.wakes_at) is not None and due <= now

    def vouch(self, moment: int) -> None:
        """This source's task has read all that its partition held at that moment."""
        self._input.read_to, self._stirred = moment, True

    def count_moments(self, moment: int) -> None:
        """For a runner whose wall clock stands still while records are published."""
        self._staging.moment = moment

    def _due_at(self) -> int:
        waits = (vertex.operator.waiting_since for vertex in self._vertices) if self.stage.vouched else ()
        return min((max(each, 1) for each in (self.wakes_at, *waits) if each is not None), default=0)

    def end_input(self) -> None:
        """There will be no more, so every window can come out."""
        self._input.ended = self._stirred = True

    def _flush(self, seconds: float) -> None:
        """An operator waits while one that it feeds has more to do, so backlogs cannot pile up."""
        staging, waiting = self._staging, set[Vertex]()
        for vertex in reversed(self._vertices) if self.suspended else ():
            if vertex.more or vertex in waiting:
                waiting.update(vertex.inputs)
        self._wiring.fills.check()
        if self.clocks and staging.deployment.names.staging and self._wiring.readers:
            pin_clocks(self._wiring.readers[0].marks, self.clocks)
        migrating = self.suspended or self._migration.advance()
        self._input.settled = not self.suspended
        for vertex in self._vertices:
            if vertex not in waiting:
                operator, context = vertex.operator, vertex.operator.context
                staging.spending = budget = vertex.budget
                budget.renew(staging.limit, time.monotonic() + seconds)
                inputs = [each.progress for each in vertex.inputs] or [Progress()]
                progress = context.activity.run(context.name, context.task, 0, operator.flush, inputs, budget)
                budget.end_slice()
                vertex.more = operator.more
                self._input.settled &= not vertex.more
                vertex.progress = vertex.progress if vertex.more else progress
        self.suspended = any(vertex.more for vertex in self._vertices)
        for scope in self._wiring.scopes:
            scope.hand_over()
        self._busy = self._wiring.filling(not self.suspended) or self.suspended or migrating

    def prepare(self, now: int, limit: int = MOST_ROWS, seconds: float = math.inf) -> Commit | None:
        """The work since the last commit, or None if there is none. Raises as `work` does.

        Each operator may add `limit` rows to it, and take `seconds` over them.
        """
        staging, input, feeder, state = self._staging, self._input, self._feeder, self.store.staged
        staging.now, staging.limit = now, limit
        if not self._frozen:
            with self._halting():
                self._flush(seconds)
        self._frozen, self._stirred = self._frozen or (self.halted and not self._busy), False
        feeder.items = feeder.bytes = 0
        halted = abridged(str(self._halt)) if self.halted else ""
        watermark, _, idle = least([self._vertices[port].progress for port in self.stage.waits_for or [0]])
        horizon = max(vertex.progress.horizon for vertex in self._vertices)
        status = TaskStatus(1, watermark, horizon, self._busy, halted, idle=idle, due_at=self._due_at())
        status.filled, status.handed = self._wiring.fills.state.done, self.handed
        status.clocks = tuple(clock.applied for clock in self.clocks[:MOST_CLOCKS])
        records, letters = staging.outgoing, staging.letters.letters
        if letters or staging.late:
            records = records + self._reports.encode(letters, staging.late, now)
        moved = (self.position, feeder.skip) != (input.position, self._skip)
        if not (records or state or moved or self._busy or status != self._status):
            return None
        if sizes(state)[1] > MAX_INTERNAL_BYTES:
            origin = Origin(self.stage.topic, self.partition, input.position)
            raise PartitionHalted(origin, f"an entry of state has outgrown {MAX_INTERNAL_BYTES:,} bytes.")
        least_format = max(vertex.operator.format for vertex in self._vertices)
        saved = [
            FORMAT if self.suspended or feeder.skip else least_format,
            self.position,
            staging.letters.serial,
        ]
        saved += [self.caught_up_at, feeder.skip] if self.caught_up_at or feeder.skip else []
        self.store.put(TASK, msgspec.msgpack.encode(saved))
        counts, stage = +staging.counts, self.stage
        staging.outgoing, staging.late, staging.letters.letters, staging.counts = [], [], [], Counter()
        input.position, self._skip, self._status = self.position, feeder.skip, status
        return Commit(
            stage.topic,
            self.partition,
            self.position,
            status,
            records,
            stage.changelog,
            state,
            counts,
            letters,
        )

    def committed(self, checkpoint: Checkpoint) -> None:
        self.store.settle(checkpoint)
        self._wiring.fills.committed()


def room_for_input(limit: int) -> int:
    """Less than the budget, so that a flush which emits a row for each that came seldom leaves any over."""
    return limit * 3 // 4
