"""Hands shuffle batches straight to the tasks that this worker holds, in the commit that makes them.

The writer's commit and the reader's are in one transaction, so either both happen or neither does. What a
reader cannot take at once goes through Kafka, as everything does for another worker's tasks.

A task is handed batches only once it has read its partition to the end, so they overtake nothing. For each
writer's own batches that is exact: the end is at least where this worker's last commit, or the writer's
earlier owner, left it. For other workers' batches it is as recent as the last fetch.
"""

from collections.abc import Callable, Mapping, Sequence

from pipeline.dataflow.task import Commit, Task
from pipeline.kafka.cluster import Partition
from pipeline.plan.planner import Plan
from pipeline.plan.rules import LOCAL_SHUFFLE


class LocalShuffle:
    def __init__(self, plan: Plan, fetched_end: Callable[[Partition], int]) -> None:
        # Epochs are cut by offsets, and a rebuild's shuffles are also written by the deploy.
        allowed = LOCAL_SHUFFLE in plan.topology._rules and not (plan.consistent or plan.staging)
        shuffled = [stage for stage in plan.stages.values() if allowed and not stage.is_source]
        self._topics = {
            stage.topic
            for stage in shuffled
            if all(need.exchange.can_be_local for need in stage.nodes[0].requirements() if need.exchange)
        }
        self._fetched_end = fetched_end
        self._ends: dict[Partition, int] = {}
        self._waiting: dict[Partition, list[tuple[Commit, int]]] = {}
        self._shortened: dict[int, Commit] = {}

    def written(self, ends: Mapping[Partition, int]) -> None:
        """Say where partitions end: after each commit, and for those that a task feeds, before it runs."""
        for at, end in ends.items():
            if at[0] in self._topics:
                self._ends[at] = max(end, self._ends.get(at, 0))

    def add(self, task: Task, commit: Commit) -> None:
        """Note the batches of a commit that is being prepared."""
        for index, (topic, partition, _, _) in enumerate(commit.records if task.stage.feeds else ()):
            if topic in self._topics:
                self._waiting.setdefault((topic, partition), []).append((commit, index))

    def batches(self, task: Task) -> list[bytes]:
        """Those that the task may be handed now, in order."""
        at = task.stage.topic, task.partition
        if at not in self._waiting or not task.has_read(max(self._ends[at], self._fetched_end(at))):
            return []
        return [commit.records[index][3] or b"" for commit, index in self._waiting[at]]

    def taken(self, task: Task, rest: Sequence[bytes]) -> None:
        """Call it once the task's own commit is prepared. `rest` is what it left of its batches."""
        places = self._waiting.pop(at := (task.stage.topic, task.partition))
        for (commit, index), value in zip(places, [*[None] * (len(places) - len(rest)), *rest], strict=True):
            commit.records[index] = *at, None, value
            self._shortened[id(commit)] = commit

    def finish(self) -> None:
        """Take what has been handed over out of the commits."""
        for commit in self._shortened.values():
            commit.records = [each for each in commit.records if each[3] or each[0] not in self._topics]
        self._waiting, self._shortened = {}, {}
