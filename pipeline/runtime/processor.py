"""The transaction loop, which runs all of a worker's tasks. A commit goes in this order:

1. Each task flushes its steps and hands over what it has staged.
2. One transaction takes the outputs, shuffle batches, dead letters, late halves and state of them all.
3. Once all that is in the log, the position of every one of those tasks is added, under the group generation
   that gave us the tasks. This is what stops a worker that has lost them.
4. The transaction commits.
5. Only then is local state written, with the changelog's offset.

If 2, 3 or 4 fails, or its outcome is unknown, every task is dropped and restored from its changelog.
"""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from pipeline.backoff import Backoff
from pipeline.data.messages import RecordBatch, value_sizes
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.context import Origin, PartitionHalted
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.state.store import Checkpoint, StateError
from pipeline.dataflow.task import Commit, Task, room_for_input
from pipeline.errors import BrokerError
from pipeline.kafka.cluster import Partition
from pipeline.kafka.members import Members
from pipeline.kafka.reader import Reader
from pipeline.kafka.transactions import CommitFailed, Outdated, StateWrites, Transactions
from pipeline.logs import about
from pipeline.metrics import CounterMetric, Metrics
from pipeline.plan.edits import rebuild_advice
from pipeline.plan.planner import ExecutorStage
from pipeline.runtime.assigned import AssignedTask
from pipeline.runtime.cadence import Cadence, Turn
from pipeline.runtime.commit_reporter import CommitReporter
from pipeline.runtime.compaction import CompactionWatch
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.engine import wall_clock
from pipeline.runtime.epochs import EpochLink
from pipeline.runtime.history import deployed_in
from pipeline.runtime.housekeeping import Housekeeping
from pipeline.runtime.idleness import find_idle
from pipeline.runtime.local_shuffle import LocalShuffle
from pipeline.runtime.needs import needs
from pipeline.runtime.pacing import CommitSize
from pipeline.runtime.profiling import Profiling
from pipeline.runtime.requests import Requests
from pipeline.runtime.rocks import LocalState
from pipeline.runtime.samples import SampleKeeper
from pipeline.runtime.slots import Slot
from pipeline.runtime.vouching import Vouching

BATCH_RECORDS = 8_000
_BACKLOG_RECORDS = 4_000
_ROUND_SECONDS = 1.0
"""How long the tasks work before the group is served and their work is committed."""
_LEAST_TURN_SECONDS = 0.05
"""Each task that has had a turn adds partitions to the commit, so a few long turns beat many short ones."""
_PAUSE_BYTES, _PAUSE_RECORDS = 64 << 10, 500

_log = logging.getLogger(__name__)


def _is_well_supplied(task: Task) -> bool:
    """A pause costs a call to the client and a new fetch, which is more than holding a few records does."""
    return (
        sum(len(batch.messages) for batch in task.unread) >= _PAUSE_RECORDS
        or sum(value_sizes(batch.messages)[0] for batch in task.unread) >= _PAUSE_BYTES
    )


class Processor:
    def __init__(
        self,
        runtime: RuntimeContext,
        slot: Slot,
        metrics: Metrics,
        reader: Reader | None = None,
        *,
        executor: ExecutorStage | None = None,
    ) -> None:
        """It runs the plan's stages, or else one executor."""
        self._runtime, self._slot, self._metrics = runtime, slot, metrics
        plan, settings = runtime.plan, runtime.settings
        self._state = LocalState(slot.path, cache_bytes=settings.cache_mb << 20)
        stages: list[Stage] = [executor] if executor else list(plan.stages.values())
        self.name, self._group = (executor.name, executor.group) if executor else ("stream", plan.group)
        self.agents, self._stages = [stage.name for stage in stages], {stage.topic: stage for stage in stages}
        self._depths = {stage: depth for depth, stage in enumerate(stages)}  # each after those that feed it
        self._inputs = {stage.changelog: stage.topic for stage in stages}
        self._shuffles = {stage.topic for stage in stages if not (executor or stage.is_source)}
        self._members = Members(settings, self._group, self._stages, slot.id)
        self._reader = reader or Reader(settings, self._group)
        self._local = LocalShuffle(plan, self._reader.end)
        written = [need.name for need in needs(plan) if need.role != "source" and not need.external]
        batch_bytes = min(1_000_000, *(runtime.deployment.max_bytes[topic] for topic in written))
        self._transactions = Transactions(settings, plan.worker_prefix + slot.id, written, batch_bytes)
        self._reader.look_up([*self._stages, *self._inputs])
        self._reader.start((plan.control, 0), None)
        frontier = None if executor else runtime.frontier
        self._epochs = frontier and EpochLink(runtime, frontier, self._reader)
        self._housekeeping = Housekeeping(runtime, self._state)
        self._assignment: dict[Partition, AssignedTask] = {}
        self._requests = Requests(runtime.deployment.schemas)
        self._read_at = self._active_at = time.monotonic()
        self._cadence = Cadence(settings.commit_interval, self._read_at)
        self._backlog = self._has_joined = self._full = False
        self._trouble = ""
        self._size, self._backoff, self.activity = CommitSize(settings), Backoff(0.05, 5.0), Activity()
        self._compaction = CompactionWatch(runtime, [] if executor else stages)
        self._reporter, self._profiling = CommitReporter(runtime, metrics), Profiling(self._contained)
        self._vouching = Vouching(runtime.cluster, self._reader, frontier)
        sampled = runtime.cluster, plan, runtime.deployment, runtime.stored.revision.harmless, self.activity
        self._samples = None if executor else SampleKeeper(*sampled)

    def not_ready(self) -> list[str]:
        reasons = [self._trouble, self.activity.hung]
        if not self._members.joined:
            reasons.append(self._members.trouble or "waiting to join the group")
        reasons += map(AssignedTask.not_ready, list(self._assignment.values()))
        return list(dict.fromkeys(filter(None, reasons)))

    def troubles(self) -> list[str]:
        """The reasons that are neither a halt, a restore nor a rebalance. Safe from other threads."""
        assignment = list(self._assignment.values())
        recovering = any(assigned.restore for assigned in assignment)  # from a trouble that is over
        reasons = self.activity.hung, self._members.trouble, "" if recovering else self._trouble
        return list(dict.fromkeys(filter(None, (*reasons, *(assigned.trouble for assigned in assignment)))))

    def first_halt(self) -> PartitionHalted | None:
        """Of those that have been committed, where `pipeline status` finds them. Safe from other threads."""
        halted = (assigned for assigned in list(self._assignment.values()) if assigned.halt_committed)
        return next((assigned.halt for assigned in halted), None)

    def _running(self) -> list[tuple[AssignedTask, Task]]:
        return [
            (assigned, assigned.task) for assigned in self._assignment.values() if assigned.task is not None
        ]

    @contextmanager
    def _contained(self, assigned: AssignedTask) -> Iterator[None]:
        """One task's trouble leaves the others, and their staged work, alone."""
        with about(stage=assigned.stage.name, partition=assigned.number):
            try:
                yield
            except PartitionHalted as halt:
                assigned.stop_at(halt)
            except StateError as error:
                assigned.lose_state(error)
            except BrokerError as error:
                assigned.wait_out(error)

    def _report(self, error: BrokerError) -> None:
        """A rebalance is no trouble: the tasks are opened again at once."""
        if isinstance(error, Outdated):
            _log.info("%s Going back to the last commit.", error)
        elif self._backoff.failed(str(error)):
            _log.warning("%s Going back to the last commit.", error)
        self._trouble = str(error)
        self._metrics.add(CounterMetric.RECOVERIES, self.name)

    def poll(self) -> dict[str, list[RecordBatch]]:
        self._slot.keep()
        if self._samples:
            self._samples.check()
        if not self._has_joined:
            self._state.create(self.agents)  # while the group forms
        self._follow_group()
        self._open_tasks()
        running = self._running()
        # Tasks that are slow to take what was read must neither be given more, nor starve the others.
        if behind := [
            assigned
            for assigned, task in running
            if task.unread and assigned.input not in self._reader.paused and _is_well_supplied(task)
        ]:
            working = any(assigned.task and assigned.task.backlogged for assigned in behind)
            if working and time.monotonic() - self._read_at < _ROUND_SECONDS:
                return {}
            for assigned in behind:
                self._reader.pause(assigned.input)
        if self._is_at_rest(running):
            self._reader.doze(self._active_at)
        wait = 0.05 if self._backlog else self._cadence.wait(time.monotonic())
        batches = self._read(
            0.002 if self._full or any(task.busy or task.backlogged for _, task in running) else wait
        )
        self._read_at = time.monotonic()
        self._active_at = self._read_at if batches else self._active_at
        self._backlog = sum(len(batch.messages) for batch in batches) >= _BACKLOG_RECORDS
        work: dict[str, list[RecordBatch]] = {}
        for batch in batches:
            if batch.topic in self._stages:
                work.setdefault(self._stages[batch.topic].name, []).append(batch)
            elif self._epochs and batch.topic == self._runtime.plan.epochs:
                self._epochs.read(batch.messages)
            elif restoring := self._restoring((batch.topic, batch.partition)):
                with self._contained(restoring):
                    restoring.apply(batch)
            else:
                self._requests.read(batch.messages)
                if deployed := list(deployed_in(batch.messages)):
                    self._runtime.deployment.history.add(deployed)
                    for _, task in running:
                        task.touch()  # there may be rows to migrate
        while self._reader.out_of_range:
            self._lose_position(self._reader.out_of_range.pop())
        return work

    def _is_at_rest(self, running: list[tuple[AssignedTask, Task]]) -> bool:
        if not self._members.joined or len(running) < len(self._assignment):
            return False
        return not any(task.backlogged or task.due for _, task in running)

    def _restoring(self, changelog: Partition) -> AssignedTask | None:
        return self._assignment.get((self._inputs.get(changelog[0], ""), changelog[1]))

    def _read(self, wait: float) -> list[RecordBatch]:
        return self._reader.read(BATCH_RECORDS, wait)

    def _hold(self, stage: Stage, number: int) -> AssignedTask:
        return AssignedTask(
            self._runtime, self._state, self._reader, self._metrics, self.activity, stage, number
        )

    def _follow_group(self) -> None:
        lost = self._members.poll()
        for partition in lost & self._assignment.keys():
            self._assignment.pop(partition).close()
        gained = self._members.owned - self._assignment.keys()
        for topic, number in gained:
            if number >= self._runtime.deployment.partitions[topic]:
                self._runtime.check_topics()
            self._assignment[topic, number] = self._hold(self._stages[topic], number)
        if lost or gained:
            self._active_at = time.monotonic()
            _log.info(
                "Holding %d tasks (%d gained, %d given up)", len(self._assignment), len(gained), len(lost)
            )
        if self._members.joined and not self._has_joined:
            self._has_joined = True
            if not self._assignment:
                _log.info("Joined %s. Standing by until a task is free.", self._group)

    def _open_tasks(self) -> None:
        if not self._backoff.due:
            return None
        closed = [assigned for assigned in self._assignment.values() if assigned.can_open]
        try:
            if not self._transactions.ready:
                self._transactions.open()
        except CommitFailed as error:
            return self._report(error)
        try:
            # Asked first, so that the state for each of these positions lies before its changelog's end.
            inputs = [assigned.input for assigned in closed]
            committed = self._runtime.cluster.committed(self._group, inputs)
            fed = {to.topic for assigned in closed for to, _ in assigned.stage.feeds}
            shuffles = chain(self._shuffles.intersection(topic for topic, _ in inputs), fed)
            wanted = chain((each.changelog for each in closed), *map(self._runtime.partitions, shuffles))
            self._local.written(ends := self._runtime.cluster.offsets(wanted, "end"))
        except BrokerError as error:
            self._housekeeping.check_topics()
            return self._report(error)
        for assigned in self._assignment.values():
            if assigned.task is None:
                with self._contained(assigned):
                    if assigned in closed:
                        assigned.open(ends[assigned.changelog], *committed.get(assigned.input, (0, "")))
                    assigned.run_if_restored()
                    if assigned.task:
                        self._compaction.adopt(assigned.task, assigned.committed_at)
        return None

    def _lose_position(self, partition: Partition) -> None:
        self._housekeeping.check_topics()
        if assigned := self._restoring(partition):
            assigned.lose_state(
                StateError(f"{assigned.label} has an offset that its changelog lacks", damaged=True)
            )
        elif (assigned := self._assignment.get(partition)) and assigned.task:
            reason = "the topic no longer holds that offset, so input has been lost: retention, most likely. "
            assigned.stop_at(
                PartitionHalted(
                    Origin(*partition, assigned.task.position),
                    reason + rebuild_advice(self._runtime.plan, damaged=True),
                )
            )
        elif partition[0] in (self._runtime.plan.control, self._runtime.plan.epochs):
            self._reader.start(partition, None)

    def handle(self, batches: list[RecordBatch]) -> None:
        for batch in batches:
            assigned = self._assignment[batch.topic, batch.partition]
            if assigned.task is not None:
                if batch.messages:
                    self._cadence.read(shuffled=batch.topic in self._shuffles)
                with self._contained(assigned):
                    self._compaction.check(assigned.task, batch, wall_clock())
                    assigned.task.offer(batch)

    def _work(self) -> None:
        """The tasks share the round's time, and those that have had a turn go last in the next."""
        running = self._running()
        if not (
            waiting := [
                (assigned, task) for assigned, task in running if task.backlogged and not task.suspended
            ]
        ):
            return
        room = room_for_input(self._size.rows) - sum(task.load for _, task in running)
        ends_at = time.monotonic() + _ROUND_SECONDS
        for turn, (assigned, task) in enumerate(sorted(waiting, key=lambda pair: pair[0].served_at)):
            if turn and (room <= 0 or time.monotonic() >= ends_at):
                break
            assigned.served_at = time.monotonic()
            with self._contained(assigned):
                load, now = task.load, time.monotonic()
                share = max((ends_at - now) / (len(waiting) - turn), _LEAST_TURN_SECONDS)
                task.work(wall_clock(), self._size.rows, room, now + share)
                room -= task.load - load
                if task.halted:
                    self._reader.stop([assigned.input])
                elif not task.unread:
                    self._reader.resume(assigned.input)
        self._full |= room <= 0

    def settle(self) -> None:
        self._work()
        tasks = [task for _, task in self._running()]
        turn = self._cadence.due(time.monotonic(), backlog=self._backlog or any(t.backlogged for t in tasks))
        if turn is Turn.REGULAR or self._full or any(task.busy for task in tasks):
            self._profiling.run(self._assignment.values(), self._cadence.flowing)
            self._commit()
            self._housekeeping.run(list(self._assignment.values()))
            self._compaction.sample([task for _, task in self._running()], wall_clock())
            self.activity.review()
            if self._samples:
                self._samples.write()
        elif turn is Turn.RELAY:
            self._commit(turn)

    def _commit(self, turn: Turn = Turn.REGULAR) -> None:
        began, full, self._full = time.monotonic(), self._full, False
        prepared = self._prepare(turn) if self._transactions.ready else []
        shuffled = any(task.stage.feeds and commit.records for _, task, commit in prepared)
        if self._transactions.ready and not self._write(prepared, full):
            for assigned in self._assignment.values():
                assigned.drop()
            prepared.clear()
            gc.collect()  # the dropped tasks are in cycles, and hold all that was not committed
        self._cadence.committed(turn, began, time.monotonic(), shuffled=shuffled)

    def _write(self, prepared: list[tuple[AssignedTask, Task, Commit]], full: bool) -> bool:
        """Returns False if the tasks must go back to their last commit."""
        if not prepared:
            if len(self._running()) == len(self._assignment):
                self._note_success()
            return True
        commits, generations = [commit for _, _, commit in prepared], self._members.generations()
        try:
            self._runtime.depend_on({commit.topic for commit in commits if commit.position})
        except BrokerError as error:
            self._report(error)
            return False
        written, began = sum(map(len, commits)), time.monotonic()
        self._active_at, marks = began, self._epochs.records(commits) if self._epochs else ()
        try:
            ends = self._transactions.commit(
                chain(*(commit.records for commit in commits), marks),
                [StateWrites((commit.changelog, commit.partition), commit.state) for commit in commits],
                [
                    assigned.group_offset(task, commit, generations[commit.topic])
                    for assigned, task, commit in prepared
                ],
            )
        except CommitFailed as error:
            self._report(error)
            if not isinstance(error, Outdated):
                self._size.failed(written)
            return False
        self._size.committed(
            written, time.monotonic() - began, full=full or any(task.busy for _, task, _ in prepared)
        )
        self._local.written(ends)
        if self._epochs:
            self._epochs.committed()
        for assigned, task, commit in prepared:
            assigned.note_commit(commit)
            self._requests.applied(assigned.stage.name, assigned.number)
            self._reporter.report(assigned, commit)
            with self._contained(assigned):
                task.committed(Checkpoint(assigned.changelog_id, ends[assigned.changelog], wall_clock()))
        self._note_success()
        return True

    def _note_success(self) -> None:
        """Until the work that failed has been done, the pauses go on growing."""
        self._trouble = ""
        if self._backoff.trouble and all(assigned.has_recovered for assigned in self._assignment.values()):
            self._backoff.succeeded()

    def _prepare(self, turn: Turn) -> list[tuple[AssignedTask, Task, Commit]]:
        """Once the commit is full, the other tasks keep their work, and go first in the next."""
        running, now = self._running(), wall_clock()
        if turn is Turn.RELAY:
            running = [(assigned, task) for assigned, task in running if task.stage.topic in self._shuffles]
        else:
            find_idle(self._runtime.cluster, self._reader, (task for _, task in running), now)
            self._vouching.run((task for _, task in running), now := wall_clock())
        for _, task in running:
            task.wake(now)
            task.propose(now)
        prepared, room, began = [], self._size.rows, time.monotonic()
        for assigned, task in sorted(running, key=self._place_in_commit):
            assigned.left_out = False
            batches = self._local.batches(task)
            if not (batches or task.due or self._requests.waiting(*assigned.id)):
                continue
            if room <= 0 or time.monotonic() - began > 2 * _ROUND_SECONDS:
                assigned.left_out = self._full = True
                continue
            assigned.prepared_at = time.monotonic()
            with self._contained(assigned):
                for letter in self._requests.offer(*assigned.id, task.receptive):
                    task.redrive(letter)
                rest = batches and task.hand(
                    batches, wall_clock(), self._size.rows, began + 2 * _ROUND_SECONDS
                )
                if (commit := task.prepare(wall_clock(), self._size.rows, 2 * _ROUND_SECONDS)) is not None:
                    prepared.append((assigned, task, commit))
                    room -= len(commit)
                    if batches:
                        self._local.taken(task, rest)
                    self._local.add(task, commit)
        self._local.finish()
        return prepared

    def _place_in_commit(self, pair: tuple[AssignedTask, Task]) -> tuple[int, float]:
        """After those left out, a stage follows those that feed it, so that it can take their batches."""
        assigned, _ = pair
        return -1 if assigned.left_out else self._depths[assigned.stage], assigned.prepared_at

    def close(self, drain: bool) -> None:
        if drain:
            self._work()
            self._commit()
            while self._full and any(task.load for _, task in self._running()):
                self._commit()
        if drain and not self._trouble:
            self._housekeeping.purge(list(self._assignment.values()))
            if self._samples:
                self._samples.check()
                self._samples.write(last=True)
        for assigned in self._assignment.values():
            assigned.close()
        self._state.close()
        self._members.close()
        self._transactions.close()
        self._reader.close()
