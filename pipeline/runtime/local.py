"""Runs tasks with no threads and no I/O, over a log in memory. The driver and `verify` are built on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from random import Random

from pipeline.dataflow.budget import MOST_ROWS
from pipeline.dataflow.context import PartitionHalted
from pipeline.dataflow.epochs.frontier import Frontier
from pipeline.dataflow.state.store import Checkpoint
from pipeline.dataflow.task import Commit, Task
from pipeline.runtime.local_shuffle import LocalShuffle
from pipeline.runtime.memory_log import MemoryLog

BATCH = 10_000


class LocalRunner(ABC):
    """With `random`, tasks take turns in a drawn order, with batches and budgets of drawn sizes.

    Some commits then hand their shuffle batches straight on, as a worker's do.
    """

    def __init__(self, log: MemoryLog, now: int, random: Random | None = None) -> None:
        self.log, self.now, self.random = log, now, random
        self.tasks: dict[tuple[str, int], Task] = {}  # by stage and partition, each after those that feed it
        self.limit = MOST_ROWS
        self.frontier: Frontier | None = None  # if the tasks go by epochs
        self.local_shuffle: LocalShuffle | None = None
        self._speeds: dict[tuple[str, int], int] = {}
        self._moment = self._published = 0

    @abstractmethod
    def write(self, commit: Commit) -> None:
        """Put its records where they go."""

    def halt(self, task: Task, halt: PartitionHalted) -> None:
        raise halt

    def lag(self, task: Task) -> int:
        return self.log.end(task.stage.topic, task.partition) - task.position

    def feed(self, task: Task, most: int = BATCH) -> bool:
        """Let a task read up to `most` records. Returns whether it had any."""
        if not task.receptive:
            return False
        if not task.unread:
            task.offer(self.log.read(task.stage.topic, task.partition, task.position, most))
        had = any(batch.messages for batch in task.unread)
        if self.frontier and task.stage.vouched and not task.stage.is_source:  # it flushes as it reads
            self._vouch(task)
        try:
            task.work(self.now, self.limit)
        except PartitionHalted as halt:
            self.halt(task, halt)
        return had

    def goes_idle(self, task: Task) -> bool:
        return (due := task.idle_at()) is not None and due <= self.now and not self.lag(task)

    def commit(self, task: Task, hands_on: Callable[[], bool] | None = None) -> bool:
        """Returns whether there was anything to commit.

        `hands_on` says, for each later task that could be handed its batches, whether it is.
        """
        try:
            commit = self._prepare(task)
        except PartitionHalted as halt:
            self.halt(task, halt)
            return True
        if commit is None:
            return False
        if self.frontier and task.stage.nodes:
            commit.records += self.frontier.records(marks := self.frontier.marks([commit.close]))
            self.frontier.hear(marks)
        for each, made in [(task, commit), *(self._hand_on(task, commit, hands_on) if hands_on else ())]:
            self.write(made)
            each.committed(Checkpoint("", 0, self.now))
            if not each.stage.is_source:
                self.log.purge(made.topic, made.partition, made.position)
        return True

    def _prepare(self, task: Task) -> Commit | None:
        if self.goes_idle(task):
            task.become_idle()
        if task.stage.vouched:
            self._vouch(task)
        return task.prepare(self.now, self.limit)

    def _hand_on(self, first: Task, commit: Commit, wanted: Callable[[], bool]) -> list[tuple[Task, Commit]]:
        if (local := self.local_shuffle) is None:
            return []
        local.written({(t.stage.topic, t.partition): 0 for t in self.tasks.values()})
        local.add(first, commit)
        prepared = []
        for task in [task for task in self.tasks.values() if task is not first]:
            if (batches := local.batches(task)) and wanted():
                try:
                    rest = task.hand(batches, self.now, self.limit)
                    made = self._prepare(task)
                except PartitionHalted as halt:
                    self.halt(task, halt)
                    continue
                assert made is not None
                local.taken(task, rest)
                local.add(task, made)
                prepared.append((task, made))
        local.finish()
        return prepared

    def _vouch(self, task: Task) -> None:
        """A new moment begins whenever the sources have grown."""
        ends = (self.log.end(t.stage.topic, t.partition) for t in self.tasks.values() if t.stage.source)
        if (published := sum(ends)) != self._published:
            self._moment, self._published = self._moment + 1, published
        task.count_moments(self._moment)
        if task.stage.is_source and self.lag(task) <= 0:
            task.vouch(self._moment)

    def step(self, random: Random, among: list[tuple[str, int]]) -> tuple[str, int]:
        """One task reads a little, and may commit. Some are much slower than others, and so are overtaken."""
        [at] = random.choices(among, [self._speeds.setdefault(at, random.choice([1, 5, 20])) for at in among])
        limit, lag = self.limit, self.lag(self.tasks[at])
        self.limit = min(limit, random.choice([2, 7, 30 + lag, limit, limit]))
        self.feed(self.tasks[at], random.choice([1, 1, 2, 5, 100 + lag // 4]))
        if (chance := random.random()) < 0.7:
            self.commit(self.tasks[at], (lambda: random.random() < 0.7) if chance < 0.25 else None)
        self.limit = limit
        return at

    def run(self) -> None:
        """Process everything."""
        while self.random and (among := [at for at, task in self.tasks.items() if self._has_work(task)]):
            self.step(self.random, among)
        while self._pass():
            pass

    def _has_work(self, task: Task) -> bool:
        working = task.load or task.busy or (task.receptive and self.lag(task))
        return task.owes or (not task.halted and bool(working))

    def _pass(self) -> bool:
        """Stages are in order, so it is only rows that come back round that need a second."""
        for at in list(self.tasks):
            while self.feed(self.tasks[at]) | self.commit(self.tasks[at]):
                pass
        return any(task.owes or (task.receptive and self.lag(task) > 0) for task in self.tasks.values())
