"""Start-up: checks a plan against the one that made the state, creates its topics, and stores it."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import Literal

from pipeline.dataflow.deployment import Deployment
from pipeline.dataflow.epochs.frontier import Frontier, frontier_of
from pipeline.dataflow.operators.source import SourceNode
from pipeline.dataflow.sampling import Samples
from pipeline.durations import SECOND
from pipeline.errors import BrokerError
from pipeline.kafka.cluster import Cluster, TopicInfo
from pipeline.kafka.failures import Denied
from pipeline.kafka.registry import open_registry
from pipeline.kafka.schemas import TopicSchemas, schemas_topic
from pipeline.kafka.specs import message_limit, tombstone_life
from pipeline.notify.worker import SchemaPublished
from pipeline.plan.edits import (
    PlanChanged,
    check_edit,
    is_barred,
    is_superseded,
    next_revision,
    rebuild_advice,
    with_fills,
)
from pipeline.plan.planner import Plan
from pipeline.plan.staleness import changes_in
from pipeline.plan.stored import Revision
from pipeline.plan.versions import check_versions, news
from pipeline.runtime.access import worker_topics
from pipeline.runtime.generations import to_deploy
from pipeline.runtime.history import read_history, record
from pipeline.runtime.incarnations import Incarnations
from pipeline.runtime.moves import moved_inputs, post_moves
from pipeline.runtime.needs import Need, check_room, needs, output_types, published_types
from pipeline.runtime.samples import mark_stale
from pipeline.runtime.stored_plan import FORMAT, PLAN, StoredPlan, read_plan, unplanned_state
from pipeline.runtime.subjects import register_frames
from pipeline.settings import Settings

# The topics that state depends on.
_BOUND = ("source", "shuffle", "state", "projection", "journal", "executor state")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RuntimeContext:
    """A plan that is deployed on a cluster."""

    plan: Plan
    settings: Settings
    cluster: Cluster
    deployment: Deployment
    stored: StoredPlan
    safe_for: dict[str, int]
    """For how long a copy of a compacted topic may fall behind before it could miss a delete."""
    incarnations: Incarnations
    announce: Callable[[object], object] = lambda event: None
    """Takes one of the worker's own events. It neither blocks nor raises."""

    @cached_property
    def frontier(self) -> Frontier | None:
        """For the one engine that runs a consistent plan's stages."""
        interval = round(self.settings.commit_interval * SECOND)
        return frontier_of(self.deployment, self.plan.stages.values(), interval)

    def partitions(self, topic: str) -> list[tuple[str, int]]:
        return [(topic, number) for number in range(self.deployment.partitions[topic])]

    def check_topics(self) -> None:
        self.incarnations.check(self.stored.topics.values())

    def depend_on(self, topics: Iterable[str]) -> None:
        """Call it before state is committed for these topics. Raises BrokerError or PlanChanged."""
        self.incarnations.secure(self.stored.topics[topic] for topic in topics)


def _create(cluster: Cluster, settings: Settings, wanted: list[Need]) -> dict[str, TopicInfo]:
    external = [need.name for need in wanted if need.external]
    found = cluster.describe(external)
    if missing := [name for name in external if name not in found]:
        raise BrokerError(
            f"Topic {missing[0]} does not exist at {settings.brokers}. It is external: never created."
        )
    free = [need.spec() for need in wanted if not (need.external or isinstance(need.partitions, str))]
    found |= cluster.ensure([*free, schemas_topic(settings)])
    tied = {need.name: (need, found[need.partitions]) for need in wanted if isinstance(need.partitions, str)}
    found |= cluster.ensure(need.spec(leader.partitions) for need, leader in tied.values())
    for name, (_, leader) in tied.items():
        if found[name].partitions != leader.partitions:
            raise BrokerError(
                f"Topic {name} has {found[name].partitions} partitions, and must have as many as "
                f"{leader.name}, which has {leader.partitions}. Have it created again with that many."
            )
    return found


def _inspect(
    cluster: Cluster, wanted: list[Need], topics: dict[str, TopicInfo], *, in_use: bool
) -> dict[str, dict[str, str]]:
    """The settings of the topics that we write, which someone else may have created for us."""
    for need in wanted:
        if need.role == "journal" and not in_use and (count := topics[need.name].partitions) > 1:
            raise BrokerError(
                f"Topic {need.name} has {count} partitions, so as many workers would write its archive at "
                "once. Have it created again with one."
            )
    specs = [need.spec() for need in wanted if need.role != "source" and not need.external]
    return cluster.inspect([*specs, schemas_topic(cluster.settings)], in_use=in_use)


def _identify(
    cluster: Cluster, plan: Plan, before: StoredPlan | None, bound: dict[str, TopicInfo], changelogs: set[str]
) -> tuple[dict[str, TopicInfo], str]:
    """The topics and the cluster, as local state and sinks' tables will name what they are copies of.

    Without topic ids, copies from before a reset would pass for copies of the new topics. So the time of the
    control topic's first record, on which workers that start together agree, is added.
    """
    if before is not None:
        kept = {name: before.every_topic.get(name, topic) for name, topic in bound.items()}
        return kept, before.cluster if before.cluster.partition("/")[0] == cluster.id else cluster.id
    if all(topic.has_id for topic in bound.values()):
        return bound, cluster.id
    born = next((message.timestamp()[1] for message in cluster.read(plan.control, [0])), 0)
    stamped = {name: replace(bound[name], id=f"{bound[name].id}@{born}") for name in changelogs}
    return bound | stamped, f"{cluster.id}/{born}"


def _start(cluster: Cluster, source: SourceNode, topic: TopicInfo) -> list[int]:
    at: Literal["start", "stable"] | datetime
    at = (
        source.start
        if isinstance(source.start, datetime)
        else "start"
        if source.start == "earliest"
        else "stable"
    )
    partitions = [(topic.name, number) for number in range(topic.partitions)]
    offsets = cluster.offsets(partitions, at)
    return [offsets[partition] for partition in partitions]


def _earliest(cluster: Cluster, topic: TopicInfo) -> list[int]:
    offsets = cluster.offsets([(topic.name, number) for number in range(topic.partitions)], "start")
    return [offset for _, offset in sorted(offsets.items())]


def _executor_start(cluster: Cluster, before: StoredPlan | None, name: str, topic: TopicInfo) -> list[int]:
    """What is stored under the name may be for another topic, and must not skip any of this one."""
    earliest = _earliest(cluster, topic)
    begun = before.executor_starts.get(name, []) if before and topic.name in before.every_topic else []
    return list(map(min, begun, earliest)) if len(begun) == len(earliest) else earliest


class _Overtaken(Exception):
    """Another worker stored a plan after this one had read it."""


def deploy(
    plan: Plan,
    settings: Settings,
    first_starts: dict[str, list[int]] | None = None,
    *,
    store: bool = True,
    roll_back: bool = False,
    fill: bool = False,
    harmless: bool = False,
    announce: Callable[[object], object] = lambda event: None,
) -> RuntimeContext:
    """The context's plan is this one, with the names and shuffles of the stored one.

    Code that was deployed before the stored plan's replaces that plan only if told to `roll_back`.
    New steps on old streams are refused, unless told to `fill` them from state. Changed code marks the
    results as stale, unless it is `harmless`, which also clears earlier marks.
    """
    cluster = Cluster(settings)
    for warning in check_room(plan):
        _log.warning("%s", warning)
    while True:
        try:
            before = read_plan(cluster, plan)
        except Denied:
            cluster.require(worker_topics(plan))  # which names all that is missing
            raise
        plan = to_deploy(cluster, plan, before.revision if before else None)
        with suppress(_Overtaken):
            return _deploy(
                cluster, plan, before, first_starts or {}, store, roll_back, fill, harmless, announce
            )


def _deploy(
    cluster: Cluster,
    plan: Plan,
    before: StoredPlan | None,
    first_starts: dict[str, list[int]],
    store: bool,
    roll_back: bool,
    fill: bool,
    harmless: bool,
    announce: Callable[[object], object],
) -> RuntimeContext:
    settings, wanted, incarnations = cluster.settings, needs(plan), Incarnations(cluster, plan, store=store)
    if store:  # An ACL that is missing might otherwise be found only at night, by the first dead letter.
        cluster.require(worker_topics(plan))
    if store and not roll_back and is_barred(plan, plan.stored):
        raise PlanChanged(
            f"A deploy has replaced this code of {plan.topology.name!r}. Start this worker with the code "
            "that was deployed. To go back to this code, run `pipeline deploy` with it."
        )
    warnings = check_edit(plan, fill=fill, harmless=harmless)
    for warning in () if fill else warnings:  # They advise a deploy, and only a deploy fills.
        _log.warning("%s", warning)
    plan = with_fills(plan) if fill else plan
    recorded = before.every_topic if before else {}
    incarnations.check([recorded[need.name] for need in wanted if need.name in recorded])
    schemas = TopicSchemas(cluster, settings, inspected=True)
    history = read_history(cluster, plan, schemas)
    for warning in (
        *check_versions(plan, history),
        *plan.left_behind(),
        *moved_inputs(plan, schemas).values(),
    ):
        _log.warning("%s", warning)
    registry = open_registry(settings)
    frames = register_frames(plan, registry)
    topics = _create(cluster, settings, wanted)
    configs = _inspect(cluster, wanted, topics, in_use=before is not None)
    if store:
        _refuse_state_with_no_plan(cluster, plan, before)

    own = [node.type for node in plan.sources.values() if not node.external]
    for type in (*published_types(plan, schemas), *own) if store else ():
        new = schemas.find(type.name, type.version) is None
        schemas.register(type.name, type.version, type.schema)
        if new:
            announce(SchemaPublished(topology=plan.root, type=type.name, version=type.version))
    record(cluster, plan, history, news(plan, history) if store else ())
    stored = _next(
        cluster, plan, before, first_starts, wanted, topics, next_revision(plan, harmless=harmless)
    )
    if store:
        _store(cluster, plan, before, stored, roll_back)
        incarnations.secure(stored.topics.values())
        if before is None and plan.generation == 1:  # After a reset, its topics are written again.
            post_moves(schemas, plan, plan)

    partitions = {name: topic.partitions for name, topic in topics.items()}
    max_bytes = {name: message_limit(config) for name, config in configs.items()}
    safe_for = {name: tombstone_life(config) for name, config in configs.items()}
    published = output_types(plan, schemas)
    samples = Samples() if store and settings.samples else None
    deployment = Deployment(
        plan,
        partitions,
        max_bytes,
        schemas,
        settings.max_failures,
        history,
        registry,
        frames,
        published,
        samples,
        capturing=True,
    )
    return RuntimeContext(plan, settings, cluster, deployment, stored, safe_for, incarnations, announce)


def _refuse_state_with_no_plan(cluster: Cluster, plan: Plan, before: StoredPlan | None) -> None:
    """Only the stored plan says what the state means, and how it is laid out."""
    if written := unplanned_state(cluster, plan, before):
        if read_plan(cluster, plan) != before:
            raise _Overtaken
        if before is not None:
            raise PlanChanged(f"Topic {written[0]} holds the state of a removed step. {rebuild_advice(plan)}")
        raise PlanChanged(
            f"Topic {written[0]} holds state, but {plan.control} has lost the plan that says how to read it. "
            "Raise the topology's `version`, or run `pipeline reset`, to compute the results again."
        )


def _next(
    cluster: Cluster,
    plan: Plan,
    before: StoredPlan | None,
    first_starts: dict[str, list[int]],
    wanted: list[Need],
    topics: dict[str, TopicInfo],
    revision: Revision,
) -> StoredPlan:
    """What has been left out is still recorded, since its state is still there to come back to."""
    starts = dict(before.starts) if before else {}
    for name, node in plan.sources.items():
        known = starts if before else first_starts
        starts[name] = known.get(name) or _start(cluster, node, topics[name])
    executor_starts = (before.executor_starts if before else {}) | {
        name: _executor_start(cluster, before, name, topics[stage.topic])
        for name, stage in plan.executors.items()
    }
    read = {stage.topic for stage in (*plan.stages.values(), *plan.executors.values())}
    bound = {need.name: topics[need.name] for need in wanted if need.role in _BOUND or need.name in read}
    changelogs = {need.name for need in wanted if need.role in ("state", "executor state")}
    bound, place = _identify(cluster, plan, before, bound, changelogs)
    gone = {name: topic for name, topic in before.every_topic.items() if name not in bound} if before else {}
    return StoredPlan(FORMAT, bound, starts, place, executor_starts, gone, revision)


def _store(
    cluster: Cluster, plan: Plan, before: StoredPlan | None, after: StoredPlan, roll_back: bool
) -> None:
    if is_superseded(plan) and not roll_back:
        _log.warning(
            "Newer code of %s has been deployed since this was. This worker runs, and leaves that plan "
            "stored. If you are going back to this code on purpose, run `pipeline plan --store` with it.",
            plan.name,
        )
        # If it ran on this state before, the change from it has been marked, or declared harmless.
        if plan.stored and not plan.stored.harmless:
            mark_stale(cluster, plan, changes_in(plan.steps, plan.stored))
    elif after != before:
        PLAN.update(cluster, plan.control, plan.worker_prefix, partial(_replacing, before, after))


def _replacing(before: StoredPlan | None, after: StoredPlan, found: StoredPlan | None) -> StoredPlan:
    if found not in (before, after):
        raise _Overtaken
    return after
