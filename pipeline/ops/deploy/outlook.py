"""What a deploy would do, why, and how much it would read. Looking changes nothing."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from msgspec import UNSET

from pipeline.kafka.cluster import Cluster
from pipeline.kafka.schemas import TopicSchemas
from pipeline.ops.deploy.captures import check_captures
from pipeline.ops.deploy.databases import Databases
from pipeline.ops.deploy.differences import heritage_of
from pipeline.ops.deploy.kafka_log import is_whole
from pipeline.ops.deploy.live import Generation
from pipeline.ops.deploy.routes import Route, choose_route
from pipeline.ops.replay.origins import Loss, choose_starts
from pipeline.plan.planner import Plan
from pipeline.runtime.generations import Candidate, Generations, Rebuild, ReplayError
from pipeline.runtime.incarnations import Incarnations, TopicChanged
from pipeline.runtime.needs import check_room, check_schemas, needs
from pipeline.runtime.staleness import code_changes
from pipeline.runtime.stored_plan import unplanned_state


class Options(NamedTuple):
    rebuild: bool = False
    partial: bool = False
    harmless: bool = False
    rate: int | None = None


class Outlook(NamedTuple):
    route: Route
    records: int  # at most, by offsets
    candidate: Candidate | None = None  # that a rebuild begins, or goes on with


def _unread(cluster: Cluster, plan: Plan, starts: dict[str, list[int]]) -> int:
    """From these offsets, or from the oldest, to the ends of the sources."""
    topics = cluster.describe(plan.sources).values()
    every = [(topic.name, number) for topic in topics for number in range(topic.partitions)]
    oldest, ends = cluster.offsets(every, "start"), cluster.offsets(every, "end")
    given = {(name, number): offset for name, some in starts.items() for number, offset in enumerate(some)}
    return sum(max(ends[at] - given.get(at, oldest[at]), 0) for at in every)


def _faults(cluster: Cluster, plan: Plan, generation: Generation) -> Iterator[str]:
    """Why a generation's state cannot go on with its topics as they are."""
    recorded = generation.stored.every_topic
    try:
        Incarnations(cluster, plan, store=False).check(
            [recorded[n.name] for n in needs(plan) if n.name in recorded]
        )
    except TopicChanged as change:
        yield change.fault
        return
    for topic in unplanned_state(cluster, plan, generation.stored):
        yield f"Topic {topic} holds the state of a removed step"
    positions = {at: n for at, n in generation.snapshot().positions.items() if n and at[0] in plan.sources}
    if not plan.backfilling:
        for (topic, number), oldest in cluster.offsets(positions, "start").items():
            if positions[topic, number] < oldest:
                yield f"Topic {topic} has lost records of partition {number} that were never read"


def _earlier_tables(cluster: Cluster, plan: Plan) -> Iterator[str]:
    """Raises ForeignTable for a table that is someone else's."""
    with closing(Databases(cluster, plan)) as databases:
        for projection in plan.projections.values():
            held = databases.holding(projection)
            if held and held.owner.partition("@")[0] != projection.topic:
                yield f"Table {projection.table!r} has the rows of {held.owner.partition('@')[0]}"


def _resumable(cluster: Cluster, plan: Plan, found: Generations, fresh: Rebuild) -> bool:
    """Whether the record's candidate was begun by this code, and can still go on."""
    if not (found.candidate and found.rebuild and found.rebuild.digest == plan.digest):
        return False
    try:
        own = Generation(cluster, plan, found.candidate.number)
    except LookupError:
        return found.rebuild.heritage == fresh.heritage
    staged = plan.of_generation(found.candidate.number, backfilling=True).following(own.stored.revision)
    if code_changes(cluster, staged) or any(_faults(cluster, staged, own)):
        return False
    return found.rebuild.irrevocable or found.rebuild.heritage == fresh.heritage


def look(cluster: Cluster, plan: Plan, found: Generations, options: Options) -> Outlook:
    """Raises if the code cannot be deployed."""
    check_captures(cluster, plan)
    backfill = found.candidate if found.rebuild is None else None
    if backfill and backfill.swapping:
        raise ReplayError(
            f"A swap to generation {backfill.number} has begun. Finish it with `pipeline backfill --swap`, "
            "or call it off with `pipeline backfill --drop`."
        )
    try:
        live = Generation(cluster, plan, found.live)
    except LookupError:
        return Outlook(Route("free", [f"{plan.name} has never run."]), _unread(cluster, plan, {}))
    plan = live.plan.following(live.stored.revision)
    known = [*_faults(cluster, plan, live), *_earlier_tables(cluster, plan)]
    known += () if options.harmless else code_changes(cluster, plan)
    known += ["A switch was cut short, and must be finished"] * bool(
        found.rebuild and found.rebuild.irrevocable
    )
    known += ["It was asked for"] * options.rebuild

    def has_records(topic: str) -> bool:
        there = cluster.describe([topic]).get(topic)
        return any(
            cluster.offsets([(topic, n) for n in range(there.partitions if there else 0)], "end").values()
        )

    route = choose_route(plan, live.predecessor.history, known, has_records, harmless=options.harmless)
    check_schemas(plan, TopicSchemas(cluster, cluster.settings))
    positions: dict[str, list[int]] = {}
    for (topic, _), offset in live.snapshot().positions.items():
        positions.setdefault(topic, []).append(offset)
    if route.kind != "rebuild":
        return Outlook(route, _unread(cluster, plan, positions))
    if backfill:
        raise ReplayError(
            f"This takes a rebuild, and generation {backfill.number} is being backfilled. First discard that "
            "with `pipeline backfill --drop`, or make it live with `pipeline backfill --swap`."
        )
    candidate = _candidate(cluster, plan, found, live, options)
    starts = dict(candidate.starts)
    for topic, seed in (candidate.seeds or {}).items():
        starts[topic] = seed.rewind or positions.get(topic, [])
        how = "starts from its state" if seed.rows else "is read in the order of its timestamps"
        why = "has records from when it had fewer partitions" if seed.moved else "has lost its early records"
        route.reasons.append(f"Source {topic} {how}, since its log {why}.")
    return Outlook(route, _unread(cluster, plan, starts), candidate)


def _candidate(
    cluster: Cluster, plan: Plan, found: Generations, live: Generation, options: Options
) -> Candidate:
    def rebuild(starts: dict[str, list[int]]) -> Rebuild:
        before = live.stored.starts
        further = any(any(map(int.__lt__, some, before.get(name, ()))) for name, some in starts.items())
        heritage = heritage_of(plan, live.predecessor, reads_further_back=further)
        return Rebuild(plan.digest, heritage, torn=bool(found.rebuild and found.rebuild.irrevocable))

    if found.candidate and _resumable(cluster, plan, found, rebuild(found.candidate.starts)):
        return found.candidate
    check_room(plan.of_generation(found.latest + 1))
    trimmed = [
        Loss(
            f"Topic {plan.topic_of(node)} has lost its earliest records, so what its readers hold cannot be "
            "known. A row that was last written there would be sent again, and could not be taken back."
        )
        for node in plan.outputs
        if node.takes_corrections and not node.compacted and not is_whole(cluster, plan.topic_of(node))
    ]
    starts, archives, seeds = choose_starts(cluster, plan, None, options.partial, trimmed)
    made = rebuild(starts)
    return Candidate(found.latest + 1, plan.code_id, starts, archives, made.torn, made, seeds or UNSET)
