"""An executor in a worker: the ordinary transaction loop, in a group of its own, over executor tasks."""

import logging
import time
from collections.abc import Iterator

from pipeline.commands.attempts import Runner
from pipeline.commands.dispatch import Started
from pipeline.commands.task import ExecutorTask, close_subscriber, start_subscriber
from pipeline.data.messages import RecordBatch
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.state.store import Store
from pipeline.dataflow.task import Task
from pipeline.durations import SECOND
from pipeline.kafka.reader import Reader
from pipeline.metrics import GaugeMetric, Metrics
from pipeline.plan.planner import ExecutorStage
from pipeline.runtime.assigned import AssignedTask
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.engine import wall_clock
from pipeline.runtime.processor import Processor
from pipeline.runtime.rocks import LocalState
from pipeline.runtime.slots import Slot

DRAIN_SECONDS = 10.0
_CLOSE_WITHIN = 3 * SECOND
_LONGEST_WAIT = 0.02  # for a handler's news, during which no record is read
_log = logging.getLogger(__name__)


class _AssignedExecutor(AssignedTask):
    def __init__(
        self,
        runtime: RuntimeContext,
        state: LocalState,
        reader: Reader,
        metrics: Metrics,
        activity: Activity,
        stage: ExecutorStage,
        number: int,
        runner: Runner,
    ) -> None:
        super().__init__(runtime, state, reader, metrics, activity, stage, number)
        self._executor, self._runner, self._paused = stage, runner, False
        self._started: Started = {}

    def _new_task(self, store: Store) -> Task:
        runtime, stage = self._runtime, self._executor
        self._paused = False
        return ExecutorTask(
            runtime.deployment,
            stage,
            self.number,
            store,
            wall_clock(),
            self._runner,
            self._started,
            start=runtime.stored.executor_starts[stage.name][self.number],
            halt=self.halt,
            incarnation=runtime.stored.topics[stage.topic].id.encode(),
        )

    def regulate(self, task: ExecutorTask) -> None:
        """A full queue stops the partition's reading until it is half empty."""
        if not self._paused and task.dispatch.fullness >= 1:
            self._paused = True
            self._reader.stop([self.input])
        elif self._paused and task.dispatch.fullness <= 0.5 and not (task.halted or task.unread):
            self._paused = False
            self._reader.start(self.input, task.position)

    def drop(self) -> None:
        if isinstance(self.task, ExecutorTask):
            self.task.dispatch.withdraw()
        super().drop()


class Executor(Processor):
    """It takes a slot of its own, which gives it its own folder, membership and transactional id."""

    def __init__(self, runtime: RuntimeContext, metrics: Metrics, stage: ExecutorStage) -> None:
        self._executor, self._runner = stage, Runner(stage.name, wall_clock)
        self._measured_at = 0.0
        start_subscriber(stage, runtime.plan.topology.name, self._runner)
        slot = Slot(runtime.settings.state_dir / runtime.plan.name / stage.name)
        super().__init__(runtime, slot, metrics, executor=stage)

    def _hold(self, stage: Stage, number: int) -> AssignedTask:
        return _AssignedExecutor(
            self._runtime,
            self._state,
            self._reader,
            self._metrics,
            self.activity,
            self._executor,
            number,
            self._runner,
        )

    def _tasks(self) -> Iterator[tuple[_AssignedExecutor, ExecutorTask]]:
        for assigned, task in self._running():
            if isinstance(assigned, _AssignedExecutor) and isinstance(task, ExecutorTask):
                yield assigned, task

    def _read(self, wait: float) -> list[RecordBatch]:
        if not (self._runner.active or self._runner.news.is_set()):
            return super()._read(min(wait, _LONGEST_WAIT) if self._due_soon() else wait)
        if not (batches := super()._read(0)):
            self._runner.news.wait(min(wait, _LONGEST_WAIT))
        return batches

    def _due_soon(self) -> bool:
        soon = wall_clock() + SECOND // 10
        return any(due is not None and due < soon for due in (t.dispatch.next_due for _, t in self._tasks()))

    def _pump(self, *, starting: bool) -> None:
        self._runner.news.clear()
        self._runner.enforce_timeouts()
        for assigned, task in self._tasks():
            with self._contained(assigned):
                task.pump(wall_clock(), starting=starting)
                assigned.regulate(task)

    def _work(self) -> None:
        super()._work()
        self._pump(starting=True)
        if time.monotonic() - self._measured_at >= 0.5:
            self._measured_at = time.monotonic()
            for assigned, task in self._tasks():
                self._metrics.set(
                    GaugeMetric.COMMANDS_QUEUED, self.name, assigned.number, task.dispatch.queued
                )

    def close(self, drain: bool) -> None:
        for _, task in self._tasks():
            task.dispatch.withdraw(claimed_too=not drain)
        deadline = time.monotonic() + DRAIN_SECONDS
        while drain:
            last = not self._runner.active or time.monotonic() >= deadline
            self._pump(starting=False)
            if last:
                break
            self._runner.news.wait(_LONGEST_WAIT)
        if left := self._runner.running:
            _log.warning("%d handlers of %s are still running, and are abandoned.", left, self.name)
        super().close(drain)
        try:
            close_subscriber(self._executor, self._runner, _CLOSE_WITHIN)
        except Exception:
            _log.exception("%s could not close.", self.name)
        self._runner.close()
        self._slot.release()
