"""The topics of one partition that a report draws on. Each look reads only what is new since the last."""

from collections.abc import Iterator
from typing import Any

from pipeline.kafka.cluster import Cluster
from pipeline.kafka.schemas import TopicSchemas
from pipeline.ops.status import health
from pipeline.ops.status.letters import OpenLetters
from pipeline.ops.status.model import Count
from pipeline.ops.status.peek import Peek
from pipeline.plan.planner import Plan
from pipeline.runtime import generations
from pipeline.runtime.control_watch import PROGRESS, DeployProgress
from pipeline.runtime.stored_plan import PLAN, StoredPlan

MOST_LETTERS = 10_000
MOST_LETTER_OFFSETS = 200_000
MOST_LATE = 100_000


class Following:
    def __init__(self, cluster: Cluster, plan: Plan) -> None:
        self._cluster, self._plan, self._peek = cluster, plan, Peek(cluster.settings, plan.group)
        self._positions: dict[str, int] = {}
        self._health: dict[bytes, health.HealthReport | None] = {}
        self.generations = generations.Generations()
        self.stored: StoredPlan | None = None
        self.progress: DeployProgress | None = None
        self.schemas = schemas = TopicSchemas(cluster, cluster.settings)
        self.letters = OpenLetters(self._peek, plan.dead_letters, schemas, MOST_LETTERS, MOST_LETTER_OFFSETS)
        self.late = Count()

    def health_reports(self, now: int) -> list[health.HealthReport]:
        return [each for each in self._health.values() if each and now - each.at < health.STALE_AFTER]

    def _unread(self, topic: str, span: range) -> range:
        return range(max(self._positions.get(topic, 0), span.start), span.stop)

    def _read(self, topic: str, span: range) -> Iterator[list[Any]]:
        for seen in self._peek.chunks((topic, 0), span):
            yield seen.messages
            self._positions[topic] = seen.position

    def _spans(self, *topics: str) -> dict[str, range]:
        partitions = [(topic, 0) for topic in topics]
        starts, ends = self._cluster.offsets(partitions, "start"), self._cluster.offsets(partitions, "stable")
        return {at[0]: range(starts[at], ends[at]) for at in partitions}

    def advance(self) -> None:
        plan, root = self._plan, generations.record_topic(self._plan)
        spans = self._spans(root, plan.control)
        for topic in {root, plan.control}:
            for messages in self._read(topic, self._unread(topic, spans[topic])):
                for message in messages:
                    if (key := message.key() or b"") == generations.GENERATIONS.key:
                        self.generations = generations.GENERATIONS.decode(message.value() or b"{}", topic)
                    elif key == PLAN.key and topic == plan.control:
                        self.stored = PLAN.decode(message.value() or b"{}", topic)
                    elif key == PROGRESS.key:
                        self.progress = PROGRESS.decode(message.value() or b"{}", topic)
                    elif key.startswith(health.KEY) and topic == plan.control:
                        self._health[key] = health.read_health(message.value())

    def count_rejected(self) -> None:
        """Call it after reading the positions, so that it counts for all the input that is before those."""
        plan = self._plan
        spans = self._spans(plan.dead_letters, plan.late)
        late = self._unread(plan.late, spans[plan.late])
        for messages in self._read(plan.late, late[-MOST_LATE:]):
            self.late = Count(self.late.count + len(messages), self.late.exact and len(late) <= MOST_LATE)
        self.letters.advance(spans[plan.dead_letters])

    def close(self) -> None:
        self._peek.close()
