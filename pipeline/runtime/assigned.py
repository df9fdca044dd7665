"""A partition that this worker holds. It is closed, restoring or running, and can always be closed again."""

import logging
from contextlib import suppress

import msgspec

from pipeline.backoff import Backoff
from pipeline.data.columns import sizes
from pipeline.data.messages import RecordBatch
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.context import PartitionHalted
from pipeline.dataflow.epochs.tasks import new_task
from pipeline.dataflow.profiling.profiler import Profiler
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.state.store import StateError, Store
from pipeline.dataflow.status import TaskStatus
from pipeline.dataflow.task import Commit, Task
from pipeline.errors import BrokerError
from pipeline.kafka.reader import Reader
from pipeline.kafka.transactions import GroupOffset
from pipeline.metrics import CounterMetric, GaugeMetric, Metrics
from pipeline.notify.announcing import halted
from pipeline.plan.edits import PlanChanged, check_fills, rebuild_advice
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.engine import wall_clock
from pipeline.runtime.restore import Restore, open_local
from pipeline.runtime.rocks import LocalState, RocksBackend

_log = logging.getLogger(__name__)


class AssignedTask:
    def __init__(
        self,
        runtime: RuntimeContext,
        state: LocalState,
        reader: Reader,
        metrics: Metrics,
        activity: Activity,
        stage: Stage,
        number: int,
    ) -> None:
        self._runtime, self._reader, self._metrics, self._activity = runtime, reader, metrics, activity
        self.stage, self.number, self.label = stage, number, f"{stage.name}[{number}]"
        self.input, self.changelog = (stage.topic, number), (stage.changelog, number)
        self._state, self.id = state, (stage.name, number)
        self.changelog_id = runtime.stored.topics[stage.changelog].id
        self.task: Task | None = None
        self.profiler: Profiler | None = None
        self.restore: Restore | None = None
        self.halt: PartitionHalted | None = None
        self.committed: int | None = None  # the input position
        self.halt_committed = False
        self._backend: RocksBackend | None = None
        self._least = 0, 0  # the position and the hand-overs that restored state must have reached
        self.served_at = self.prepared_at = 0.0
        self.left_out = False  # of the last commit, which was full
        self.committed_at = 0  # as the group had it when this was opened
        self._disk, self._lookups = Backoff(5.0, 5.0), Backoff(1.0)
        self._dropped_at = self._suspended_at = self._worked_at = 0
        self._profiled = False
        self._status: TaskStatus | None = None  # of the last commit

    @property
    def trouble(self) -> str:
        return self._disk.trouble or self._lookups.trouble

    def not_ready(self) -> str:
        if self.halt is not None:
            return str(self.halt)
        return self.trouble or ("" if self.task else f"restoring {self.label}")

    @property
    def can_open(self) -> bool:
        return self.task is None and self.restore is None and self._disk.due and self._lookups.due

    def open(self, end: int, committed: int, metadata: str) -> None:
        """Start restoring, up to the changelog's `end`. The rest is what the group holds for the input."""
        now, status = wall_clock(), TaskStatus.of(metadata)
        self._least = (
            (committed, status.handed) if status and status.changelog == self.changelog_id else (0, 0)
        )
        self.committed_at, self._suspended_at = (status.at, status.suspended_at) if status else (0, 0)
        self._backend = open_local(
            self._state, self.id, self.changelog_id, end, now - self._runtime.safe_for[self.stage.changelog]
        )
        self.restore = Restore(self.label, self._backend, self.changelog_id, end, now)
        if self.restore.remaining:
            self._reader.start(self.changelog, self.restore.start or None)

    def apply(self, batch: RecordBatch) -> None:
        if self.restore is not None:
            self.restore.apply(batch)
            self._metrics.add(CounterMetric.RESTORED_RECORDS, self.stage.name, len(batch.messages))

    def run_if_restored(self) -> None:
        if self.restore is None or self._backend is None:
            return
        self.restore.report()
        self._metrics.set(GaugeMetric.RESTORE_REMAINING, self.stage.name, self.number, self.restore.remaining)
        if self.restore.remaining:
            return
        self._reader.stop([self.changelog])
        self.task = self._new_task(Store(self._backend, self._state.cache))
        check_fills(self._runtime.plan, self.task.last_fill)
        if (position := self.task.position) < self._least[0] or self.task.handed < self._least[1]:
            self.task = None
            offsets = f"is for offset {position} of {self.stage.topic}, and {self._least[0]} was committed"
            raise PlanChanged(
                f"{self.stage.changelog}[{self.number}] has lost records: its state "
                f"{offsets if position < self._least[0] else 'is older than its last commit'}. Going on "
                f"would give wrong results. {rebuild_advice(self._runtime.plan, damaged=True)}"
            )
        self.restore = None
        if self.stage.nodes:
            scan, keys = self._backend.read_through, self._runtime.settings.samples
            self.profiler = Profiler(self.task, self._activity, scan, keys=keys)
        self._disk.succeeded()
        if not self.task.halted:
            self._reader.start(self.input, self.task.position)

    def _new_task(self, store: Store) -> Task:
        runtime = self._runtime
        start = runtime.stored.starts[self.stage.topic][self.number] if self.stage.is_source else 0
        return new_task(
            runtime.frontier,
            runtime.deployment,
            self.stage,
            self.number,
            store,
            wall_clock(),
            start=start,
            halt=self.halt,
            activity=self._activity,
        )

    @property
    def has_recovered(self) -> bool:
        """Whether the task has come as far again as it had when it was last dropped."""
        return self.task is not None and (self.task.position >= self._dropped_at or self.task.halted)

    def publish_profile(self, task: Task) -> None:
        """A commit that is made only for this keeps the last one's time, by which silence is judged."""
        self._profiled = True
        task.touch()

    def group_offset(self, task: Task, commit: Commit, generation: object) -> GroupOffset:
        """The commit's position, with the status that is kept beside it."""
        now = wall_clock()
        self._suspended_at = (self._suspended_at or now) if task.suspended else 0
        is_same = (commit.position, commit.status, len(commit)) == (self.committed, self._status, 1)
        if not (self._profiled and self._worked_at and is_same):
            self._worked_at = now
        self._profiled = False
        status = msgspec.structs.replace(
            commit.status,
            halted_at=now if commit.status.halted else 0,
            changelog=self.changelog_id,
            at=self._worked_at,
            state_bytes=task.store.backend.size() + sizes(commit.state)[0],
            suspended_at=self._suspended_at,
            profile=self.profiler.profile if self.profiler and not commit.status.halted else None,
        )
        return GroupOffset(self.input, commit.position, msgspec.json.encode(status).decode(), generation)

    def note_commit(self, commit: Commit) -> None:
        self.committed, self.halt_committed = commit.position, bool(commit.status.halted)
        self._status = commit.status
        if self.profiler:
            self.profiler.committed(commit)
        if self._lookups.trouble and self.has_recovered:
            _log.info("%s has resumed", self.label)
            self._lookups.succeeded()

    def wait_out(self, error: BrokerError) -> None:
        """A schema could not be looked up or registered, so the work since the last commit is done later."""
        if self._lookups.failed(str(error)):
            _log.warning("%s %s is paused, and will be tried again.", error, self.label)
        self._metrics.add(CounterMetric.RECOVERIES, self.stage.name)
        self.drop()

    def drop(self) -> None:
        """Forget all that is not committed. The next `open` goes on from the changelog."""
        self._reader.stop([self.input, self.changelog])
        self._dropped_at = self.task.offered if self.task else self._dropped_at
        self.task = self.restore = self.profiler = None

    def stop_at(self, halt: PartitionHalted) -> None:
        """Do the work before the halt again, commit it, and go no further."""
        _log.error("%s", halt)
        self._runtime.announce(halted(self._runtime.plan, *self.input, halt))
        self.halt = halt.with_traceback(None)
        self.drop()

    def lose_state(self, error: StateError) -> None:
        self.close()
        if error.damaged:
            _log.warning("%s. Restoring %s from nothing.", error, self.label)
            with suppress(StateError):  # which the next `open` meets again
                self._state.wipe(*self.id)
        elif self._disk.failed(str(error)):
            _log.error("%s. Nothing is lost, and %s will be tried again.", error, self.label)

    def close(self) -> None:
        self.drop()
        self._backend = None
        self._state.release(*self.id)
        self._metrics.forget(self.stage.name, self.number)
