"""What a deploy can learn of a generation from Kafka alone: where it has come to, and what it has left
undone.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from pipeline.dataflow.deployment import Names
from pipeline.dataflow.shuffle import ShuffleBatch
from pipeline.dataflow.stage import in_layers
from pipeline.dataflow.status import TaskStatus
from pipeline.errors import BrokerError
from pipeline.kafka.cluster import Cluster, Partition
from pipeline.kafka.schemas import TopicSchemas
from pipeline.kafka.topic_calls import TopicInfo
from pipeline.ops.deploy.differences import Statuses
from pipeline.ops.deploy.log import Predecessor
from pipeline.ops.replay.removal import groups_of
from pipeline.plan.planner import Plan
from pipeline.runtime.epochs import is_torn
from pipeline.runtime.generations import ReplayError
from pipeline.runtime.history import read_history
from pipeline.runtime.stored_plan import read_plan

_FRESH_SECONDS = 0.1
_LEAVE_SECONDS = 120.0
_OUTPUT_SECONDS = 30.0


class Snapshot(NamedTuple):
    positions: dict[Partition, int]  # in the sources
    statuses: Statuses
    idle: set[Partition]


class Generation:
    def __init__(self, cluster: Cluster, plan: Plan, number: int) -> None:
        """Raises LookupError if it has no stored plan."""
        self._cluster, self.plan = cluster, plan.of_generation(number)
        if (stored := read_plan(cluster, self.plan)) is None:
            raise LookupError(number)
        self.stored, own = stored, self.plan
        names = Names(
            own.topology_name, own.topology.version, own.prefix, number, False, stored.revision.heritage
        )
        history = read_history(cluster, own, TopicSchemas(cluster, cluster.settings))
        self.predecessor = Predecessor(names, stored.revision, history)
        then = stored.every_topic
        self._intact = {
            name: now
            for name, now in cluster.describe(then).items()
            if now.id == then[name].id.partition("@")[0]
        }
        same = {name: topic for name, topic in self._intact.items() if name in stored.topics}
        self._sources = [same[name] for name in stored.starts if name in same]
        shuffles = {name: self.predecessor.topic(name, "shuffle") for name in stored.revision.steps}
        self._shuffles = {name: same[topic] for name, topic in shuffles.items() if topic in same}
        self._changelogs = [
            t for name, t in same.items() if name.startswith(own.name) and name.endswith(".state")
        ]

    def is_intact(self, topic: str) -> bool:
        """Whether it has had this topic, which has not been deleted or made again since."""
        return topic in self._intact

    def _committed(self, topics: Sequence[TopicInfo] = ()) -> dict[Partition, tuple[int, TaskStatus]]:
        topics = topics or (*self._sources, *self._shuffles.values())
        every = [(topic.name, number) for topic in topics for number in range(topic.partitions)]
        found = self._cluster.committed(self.plan.group, every)
        return {
            at: (offset, TaskStatus.of(metadata) or TaskStatus(1))
            for at in every
            for offset, metadata in [found.get(at, (0, ""))]
        }

    def snapshot(self) -> Snapshot:
        found, sources = self._committed(), {topic.name for topic in self._sources}
        return Snapshot(
            {at: offset for at, (offset, _) in found.items() if at[0] in sources},
            {
                name: [found[topic.name, number][1] for number in range(topic.partitions)]
                for name, topic in self._shuffles.items()
            },
            {at for at, (_, status) in found.items() if status.idle},
        )

    def last_epoch(self) -> int:
        """0 unless it is consistent."""
        return max((status.epoch for _, status in self._committed().values()), default=0)

    def is_torn(self) -> bool:
        """Whether it is consistent, and its sources have stopped at a point that it would not show."""
        return is_torn(self._cluster, self.plan, {each.name: each.partitions for each in self._sources})

    def groups(self) -> list[str]:
        return groups_of(self._cluster, self.plan)

    def _layers(self) -> list[list[TopicInfo]]:
        """The shuffles, each in a later layer than those that feed it. An epoch goes through all at once."""
        if self.last_epoch():
            return [list(self._shuffles.values())]
        inputs = {
            name: step.inputs or () for name, step in self.stored.revision.steps.items() if not step.retired
        }
        return in_layers(self._shuffles, inputs)

    def await_outputs(self, wanted: Callable[[], bool]) -> bool:
        """Until what it has read by now has gone through every stage, for as long as that is `wanted`.

        Returns whether it has.
        """
        deadline = time.monotonic() + _OUTPUT_SECONDS
        for topics in filter(None, (self._sources, *self._layers())):
            every = [(topic.name, number) for topic in topics for number in range(topic.partitions)]
            ends = dict.fromkeys(every, 0) if topics is self._sources else self._cluster.offsets(every, "end")
            epoch = 0  # that consistent tasks must show
            while True:
                found = self._committed(topics)
                for at, (offset, status) in found.items():
                    if at in ends and offset >= ends[at] and not status.busy:
                        del ends[at]
                        epoch = max(epoch, status.needs)
                if not ends and all(status.shown >= epoch for _, status in found.values()):
                    break
                if not wanted():
                    return False
                stuck = time.monotonic() > deadline or any(found[at][1].halted for at in ends)
                if stuck or not self._cluster.members(self.plan.group):
                    return not any(self.unfinished())
                time.sleep(0.05)
        return True

    def await_stop(self, check: Callable[[], None]) -> None:
        """Until its workers have left, and no transaction of theirs can still commit."""
        groups, deadline = self.groups(), time.monotonic() + _LEAVE_SECONDS
        while groups := [group for group in groups if self._cluster.members(group)]:
            if time.monotonic() > deadline:
                raise ReplayError(
                    f"Workers are still in the group {groups[0]}. Stop them, and run this again."
                )
            check()
            time.sleep(0.05)
        every = [(topic.name, number) for topic in self._changelogs for number in range(topic.partitions)]
        ends = self._cluster.offsets(every, "end")
        while any(stable < ends[at] for at, stable in self._cluster.offsets(every, "stable").items()):
            check()
            time.sleep(0.1)

    def unfinished(self) -> Iterator[str]:
        """The stages with rows in hand or in their shuffles, and the topics of sources with work in hand."""
        found, decode = self._committed(), msgspec.msgpack.Decoder(ShuffleBatch).decode

        def has_rows(value: bytes | None) -> bool:
            with suppress(msgspec.DecodeError):
                return bool((sent := decode(value or b"")).rows or sent.partials)
            return False

        yield from {at[0] for at, (_, status) in found.items() if status.busy and at[0] in self.stored.starts}
        for name, topic in self._shuffles.items():
            every = [(topic.name, number) for number in range(topic.partitions)]
            oldest = self._cluster.offsets(every, "start")
            starts = {at[1]: max(found[at][0], oldest[at]) for at in every}
            unread = self._cluster.read(topic.name, None, starts)
            in_hand = any(found[at][1].busy or found[at][1].unapplied for at in every)
            if in_hand or any(has_rows(each.value()) for each in unread):
                yield name


class Positions(Mapping[Partition, int]):
    """A generation's committed positions in its sources, as they move."""

    def __init__(self, generation: Generation) -> None:
        self._generation, self._at = generation, -math.inf
        self._known = generation.snapshot()

    def _fresh(self) -> Snapshot:
        if time.monotonic() - self._at > _FRESH_SECONDS:
            with suppress(BrokerError):
                self._known = self._generation.snapshot()
            self._at = time.monotonic()
        return self._known

    def idle_from(self, partition: Partition) -> float | None:
        known = self._fresh()
        if partition not in known.positions:
            return None
        return known.positions[partition] if partition in known.idle else math.inf

    def __getitem__(self, partition: Partition) -> int:
        return self._fresh().positions[partition]

    def __iter__(self) -> Iterator[Partition]:
        return iter(self._known.positions)

    def __len__(self) -> int:
        return len(self._known.positions)
