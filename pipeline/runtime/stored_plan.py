"""The plan on the control topic. It also records which incarnation of each topic the state belongs to."""

import msgspec

from pipeline.kafka.cluster import Cluster, TopicInfo
from pipeline.kafka.control import ControlRecord
from pipeline.plan.edits import PlanChanged
from pipeline.plan.planner import Plan
from pipeline.plan.stored import Outline, Revision

FORMAT = 2


class StoredPlan(msgspec.Struct, omit_defaults=True):
    format: int
    topics: dict[str, TopicInfo]
    starts: dict[str, list[int]]  # for each source, where each partition's first run begins
    cluster: str
    executor_starts: dict[str, list[int]] = {}
    retired_topics: dict[str, TopicInfo] = {}
    steps: Revision | None = None
    outline: Outline | None = None  # in place of the steps, in format 1

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.outline is None):
            raise ValueError("it has no steps")

    @property
    def every_topic(self) -> dict[str, TopicInfo]:
        return self.retired_topics | self.topics

    @property
    def revision(self) -> Revision:
        return self.steps or (self.outline or Outline({}, {}, "")).revision()


PLAN = ControlRecord(b"plan", StoredPlan, FORMAT, PlanChanged)


def read_plan(cluster: Cluster, plan: Plan) -> StoredPlan | None:
    return PLAN.read(cluster, plan.control)


def as_stored(cluster: Cluster, plan: Plan) -> Plan:
    """With the names and shuffles that its deployment has."""
    stored = read_plan(cluster, plan)
    return plan.following(stored.revision if stored else None)


def unplanned_state(cluster: Cluster, plan: Plan, stored: StoredPlan | None) -> list[str]:
    """The plan's changelogs that hold state, though the stored plan does not know them.

    The first release dropped a removed step from its plan. What `to_commands` has sent is right to keep.
    """
    known = stored.every_topic if stored else {}
    changelogs = (stage.changelog for stage in plan.stages.values() if not stage.nodes[0].starts_anywhere)
    topics = cluster.describe([name for name in changelogs if name not in known]).values()
    partitions = [(topic.name, number) for topic in topics for number in range(topic.partitions)]
    starts, ends = cluster.offsets(partitions, "start"), cluster.offsets(partitions, "end")
    return sorted({at[0] for at in partitions if ends[at] > starts[at]})
