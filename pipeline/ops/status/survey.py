"""Gathers the facts of a report. It reads Kafka, changes nothing, and needs no worker and no sink."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from pipeline.data.scalars import MAX_MICROS, MIN_MICROS
from pipeline.dataflow.stage import Stage
from pipeline.dataflow.status import TaskStatus
from pipeline.durations import SECOND, from_micros, to_micros
from pipeline.errors import PipelineError
from pipeline.kafka.cluster import Cluster, Partition
from pipeline.ops.status.captures import Captures
from pipeline.ops.status.deploys import backfill_notes, deploying
from pipeline.ops.status.edits import filling, stale
from pipeline.ops.status.epochs import Statuses, explain_epochs
from pipeline.ops.status.following import Following
from pipeline.ops.status.lag import Lags
from pipeline.ops.status.model import Finding, Kind, Part, PartitionStatus, Report
from pipeline.ops.status.operators import explain_operators
from pipeline.ops.status.verdicts import WITHIN, judge
from pipeline.ops.status.windows import explain_windows
from pipeline.plan.planner import Plan
from pipeline.runtime.generations import live_plan
from pipeline.runtime.moves import moved_inputs
from pipeline.runtime.stored_plan import StoredPlan, read_plan
from pipeline.settings import Settings


def open_survey(plan: Plan, settings: Settings) -> "Survey":
    """Of the generation that is live."""
    cluster = Cluster(settings)
    plan = live_plan(cluster, plan)
    if (stored := read_plan(cluster, plan)) is None:
        raise PipelineError(
            f"{plan.name} has never run on {settings.brokers}. Check --brokers and --prefix, or start it "
            "with `pipeline run`."
        )
    return Survey(cluster, plan, stored)


def _parts(plan: Plan) -> Iterator[Part]:
    """Each comes after its inputs."""
    stages = plan.stages.values()

    def running(wanted: Iterable[object]) -> list[str]:
        nodes = list(wanted)
        return [stage.name for stage in stages if any(node in nodes for node in stage.nodes)]

    def part(name: str, kind: Kind, topic: str, group: str, inputs: list[str]) -> Part:
        return Part(name=name, kind=kind, topic=topic, group=group, inputs=inputs)

    for stage in stages:
        inputs = [sender.name for sender in stages if any(to is stage for to, _ in sender.feeds)]
        yield part(stage.name, "source" if stage.is_source else "stage", stage.topic, plan.group, inputs)
    for each in plan.executors.values():
        writers = running([n for n in plan.senders if plan.topic_of(n) == each.topic])
        writers += running([n for n in plan.outputs if plan.topic_of(n) == each.topic])
        yield part(each.name, "executor", each.topic, each.group, writers)
    for found in plan.projections.values():
        yield part(f"sink.{found.name}", "sink", found.topic, found.group, [found.stage.name])
    for node in plan.archives:
        yield part(node.name, "archive", plan.topic_of(node), plan.archive_group(node), running([node]))


def _time(micros: int) -> datetime | None:
    return from_micros(min(micros, MAX_MICROS)) if micros >= MIN_MICROS else None


def _seconds_since(micros: int, now: datetime) -> float:
    return round(max(to_micros(now) - micros, 0) / SECOND, 3)


def _partition(number: int, position: int, metadata: str, now: datetime) -> PartitionStatus:
    if (status := TaskStatus.of(metadata)) is None:
        return PartitionStatus(partition=number, position=position)
    return PartitionStatus(
        partition=number,
        position=position,
        lag_seconds=_seconds_since(status.suspended_at, now) if status.suspended_at else None,
        watermark=_time(status.watermark),
        horizon=_time(status.horizon),
        idle=status.idle,
        busy=status.busy,
        state_bytes=status.state_bytes or None,
        halted=status.halted or None,
        committed_at=_time(status.at) if status.at else None,
    )


def _least(times: list[datetime | None], waited_for: bool) -> datetime | None:
    """A partition with no time holds back whatever waits for it, and is otherwise of no account."""
    return None if waited_for and None in times else min(filter(None, times), default=None)


def _sum_up(part: Part, stage: Stage | None) -> None:
    partitions = part.partitions
    part.lag = sum(each.lag for each in partitions)
    part.lag_seconds = max((p.lag_seconds for p in partitions if p.lag_seconds is not None), default=None)
    part.state_bytes = sum(each.state_bytes or 0 for each in partitions) or None
    if stage is None:
        return
    awake = [each for each in partitions if not (stage.is_source and each.idle)]
    if awake:
        part.watermark = _least([each.watermark for each in awake], stage.timed)
    else:
        part.watermark = max((each.watermark for each in partitions if each.watermark), default=None)
    part.horizon = _least([each.horizon for each in awake or partitions], stage.timed and bool(awake))


class Survey:
    """Use it from one thread. It keeps its clients and its place from one look to the next."""

    def __init__(self, cluster: Cluster, plan: Plan, stored: StoredPlan) -> None:
        self._cluster, self._plan, self._stored = cluster, plan, stored
        self._lags, self.following = Lags(cluster, plan.group), Following(cluster, plan)
        self._captures = Captures(cluster, plan)

    def look(self, within: float = WITHIN, window: datetime | None = None) -> Report:
        """Input may wait for `within` seconds and still be current. `window` is a time to explain."""
        plan, following = self._plan, self.following
        following.advance()
        parts, broken, notes = self._present()
        broken += [
            Finding("stale", [name], text) for name, text in moved_inputs(plan, following.schemas).items()
        ]
        now = datetime.now(UTC)
        statuses = self._measure(parts, now)
        health_reports = following.health_reports(to_micros(now))
        restores = {(stage, number): left for each in health_reports for stage, number, left in each.restores}
        for part in parts:
            for each in part.partitions:
                each.restore_remaining = restores.get((part.name, each.partition)) if part.workers else None
            _sum_up(part, plan.stages.get(part.name))
        within += 2 * self._cluster.settings.commit_interval
        windows, held = explain_windows(plan, {part.name: part for part in parts}, now, within, window)
        epochs, late = explain_epochs(parts, statuses, now, within) if plan.consistent else (None, [])
        operators, hotspots, crowded = explain_operators(plan, parts, statuses, to_micros(now))
        notes += crowded
        troubles = [trouble for each in health_reports for trouble in each.troubles.items()]
        manned = any(part.workers for part in parts)
        captures, amiss = self._captures.look(now, within, troubles, manned=manned)
        broken += amiss
        verdict, summary, findings = judge(
            parts,
            troubles,
            [*broken, *late, *stale(plan, following.stored or self._stored), *self._filling, *held],
            within,
        )
        if slow := [each.slow for each in health_reports if each.slow]:
            notes += slow[1:] if verdict == "behind" else slow
            summary += f" {slow[0]}" if verdict == "behind" else ""
        following.count_rejected()
        letters = following.letters.count
        if verdict == "current" and (letters.count or not letters.exact):
            summary += f" Open dead letters: {letters}."
        return Report(
            topology=plan.root,
            generation=plan.generation,
            at=now,
            verdict=verdict,
            summary=summary,
            findings=findings,
            workers=max((part.workers for part in parts), default=0),
            parts=parts,
            operators=operators,
            hotspots=hotspots,
            windows=windows,
            epochs=epochs,
            dead_letters=letters,
            late=following.late,
            notes=notes + backfill_notes(following.generations, plan.generation),
            deploy=deploying(following.generations, following.progress, to_micros(now)),
            captures=captures,
        )

    def _present(self) -> tuple[list[Part], list[Finding], list[str]]:
        """The parts whose topics are as the workers left them, with a partition each, and what is amiss."""
        parts, broken, notes = [], [], []
        planned = list(_parts(self._plan))
        topics = self._cluster.describe(part.topic for part in planned)
        for part in planned:
            before, now = self._stored.topics.get(part.topic), topics.get(part.topic)
            if before is None:
                notes.append(f"{part.name} is in this code, and has never run.")
            elif not now or now.partitions != before.partitions or (before.has_id and now.id != before.id):
                grown = now and now.partitions != before.partitions and now.id == before.id
                what = "has been given partitions" if grown else "has been deleted"
                text = (
                    f"Topic {part.topic} {what}, and the state no longer matches it. Run `pipeline deploy`."
                )
                broken.append(Finding("halted", [part.name], text))
            else:
                part.partitions = [PartitionStatus(partition=n, position=0) for n in range(before.partitions)]
                parts.append(part)
        return parts, broken, notes

    def _start(self, part: Part) -> list[int] | None:
        starts = self._stored.starts if part.kind == "source" else self._stored.executor_starts
        return starts.get(part.topic if part.kind == "source" else part.name)

    def _measure(self, parts: list[Part], now: datetime) -> Statuses:
        cluster, statuses = self._cluster, {}
        self._filling: list[Finding] = []
        rounds: list[dict[Partition, PartitionStatus]] = []  # two parts may read one topic
        for group in dict.fromkeys(part.group for part in parts):
            members = [part for part in parts if part.group == group]
            read = [(part.topic, each.partition) for part in members for each in part.partitions]
            committed, workers = cluster.committed(group, read), cluster.members(group)
            oldest = cluster.offsets([at for at in read if at not in committed], "start")
            for part in members:
                part.workers, begins = workers, self._start(part)
                for number in range(len(part.partitions)):
                    at = part.topic, number
                    found = committed.get(at) or (max(oldest[at], begins[number] if begins else 0), "")
                    part.partitions[number] = _partition(number, *found, now)
                    if status := TaskStatus.of(found[1]):
                        statuses[part.name, number] = status
                if part.kind in ("source", "stage"):
                    self._filling += filling(self._plan.stages[part.name], committed)
                if (round := next((r for r in rounds if (part.topic, 0) not in r), None)) is None:
                    rounds.append(round := {})
                round.update(((part.topic, each.partition), each) for each in part.partitions)
        for round in rounds:
            positions = {at: each.position for at, each in round.items()}
            for at, lag in self._lags.behind(positions, now.timestamp()).items():
                each = round[at]
                waits = [seconds for seconds in (each.lag_seconds, lag.seconds) if seconds is not None]
                each.lag, each.blocked_seconds = lag.records, lag.blocked_seconds
                each.lag_seconds = max(waits, default=None)
        return statuses

    def close(self) -> None:
        self._lags.close()
        self.following.close()
