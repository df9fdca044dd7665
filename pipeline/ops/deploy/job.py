"""One run of `pipeline deploy`, from its claim to the moment when every output is right."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from pipeline.errors import PipelineError
from pipeline.kafka.cluster import Cluster
from pipeline.notify.announcing import announce_swap
from pipeline.ops.deploy.captures import retire_captures
from pipeline.ops.deploy.claim import Claim, Overtaken
from pipeline.ops.deploy.differences import Differences
from pipeline.ops.deploy.outlook import Options, Outlook, look
from pipeline.ops.deploy.rebuild import Rebuilding
from pipeline.ops.replay.removal import belongings, groups_of, remove
from pipeline.ops.worker.caught_up import CaughtUp
from pipeline.ops.worker.starting import is_any_starting
from pipeline.ops.worker.worker import run_worker
from pipeline.plan.planner import Plan
from pipeline.runtime.deploy import RuntimeContext, deploy
from pipeline.runtime.generations import Candidate, Generations, read_generations
from pipeline.runtime.staleness import declare_harmless
from pipeline.runtime.stored_plan import as_stored
from pipeline.settings import Settings

_RETURN_SECONDS = 8.0  # for workers to load their code again and join
_START_SECONDS = 120.0  # the same, for one that shares the state folder and is known to be on its way
_log = logging.getLogger(__name__)


class Audience(Protocol):
    def report(self, what: str, done: int, total: int) -> None: ...

    def tell(self, outlook: Outlook) -> None: ...

    def accept(self, differences: Differences) -> None:
        """Returns only if the switch is to go ahead."""


class _Unmanned(Exception):
    pass


def _inputs(plan: Plan) -> Iterator[tuple[str, str]]:
    """Each topic that a worker of this plan reads, with the group that it reads it in."""
    yield from ((plan.group, stage.topic) for stage in plan.stages.values())
    yield from ((stage.group, stage.topic) for stage in plan.executors.values())
    yield from ((each.group, each.topic) for each in plan.projections.values())
    yield from ((plan.archive_group(node), plan.topic_of(node)) for node in plan.archives)


def is_manned(cluster: Cluster, plan: Plan) -> bool:
    """Whether each part of the plan has a worker. Workers of earlier code lack its new parts."""
    held = set()
    for group in {group for group, _ in _inputs(plan)}:
        found = cluster.describe_group(group)
        for member in found.members if found else ():
            held |= {(group, each.topic) for each in member.assignment.topic_partitions}
    return held.issuperset(_inputs(plan))


def _stays_manned(cluster: Cluster, plan: Plan) -> bool:
    """For just after a worker has left. While a group rebalances, Kafka shows members with no partitions."""
    deadline, groups = time.monotonic() + _RETURN_SECONDS, {group for group, _ in _inputs(plan)}
    while not is_manned(cluster, plan):
        if time.monotonic() > deadline or not all(map(cluster.members, groups)):
            return False
        time.sleep(0.1)
    return True


def _replacing(candidate: Candidate | None, now: Generations) -> Generations:
    """Makes this the candidate. One that another deploy left is to be deleted."""
    if now.candidate and now.rebuild and not (candidate and candidate.number == now.candidate.number):
        now = replace(now.with_deploy(spent=(*now.deploy.spent, now.candidate.number)), candidate=None)
    if candidate is None or (now.rebuild and now.candidate):
        return now
    if now.candidate or now.latest >= candidate.number:
        raise PipelineError("A backfill has begun meanwhile. Run this again.")
    return replace(now, candidate=candidate, latest=candidate.number)


class Deploy:
    def __init__(self, plan: Plan, settings: Settings, options: Options) -> None:
        self._plan, self._cluster, self._options = plan, Cluster(settings), options
        self.manned = False
        """Afterwards, whether workers of this code are running."""

    def look(self) -> Outlook:
        return look(self._cluster, self._plan, read_generations(self._cluster, self._plan), self._options)

    def run(self, audience: Audience) -> None:
        """If a deploy of the same code overtakes it, it waits for that one, and sees to what is left."""
        overtaken = False
        while True:
            claim = Claim(self._cluster, self._plan, audience.report)
            try:
                if overtaken:
                    claim.await_others()
                claim.take()
                return self._run(claim, audience, overtaken)
            except Overtaken as reason:
                _log.warning("%s", reason)
                overtaken = True
            finally:
                claim.release()

    def _run(self, claim: Claim, audience: Audience, overtaken: bool) -> None:
        cluster, plan, found = self._cluster, self._plan, claim.generations
        options = self._options
        if overtaken and found.candidate is None:
            options = options._replace(rebuild=False)
        outlook = look(cluster, plan, found, options)
        audience.tell(outlook)
        claim.route = outlook.route.kind
        had_workers = any(map(cluster.members, groups_of(cluster, plan.of_generation(found.live))))
        if outlook.candidate or found.rebuild:
            claim.change(partial(_replacing, outlook.candidate))
        if outlook.candidate:
            self._rebuild(claim, audience)
        live = plan.of_generation(claim.generations.live)
        if options.harmless and not outlook.candidate:
            declare_harmless(cluster, as_stored(cluster, live))
        runtime = deploy(live, cluster.settings, roll_back=True, fill=True)
        if outlook.candidate:
            announce_swap(runtime.plan)
        elif live.code_ids & {*found.replaced_code} or (outlook.route.kind == "free" and not overtaken):
            claim.change(partial(_reloading, live.code_ids, found.deploy.reloads + 1))
        claim.enter("catching up")
        self._catch_up(runtime, claim, _RETURN_SECONDS if had_workers else 0)
        self._clean_up(runtime.plan, claim)
        retire_captures(cluster, runtime.plan)

    def _rebuild(self, claim: Claim, audience: Audience) -> None:
        with ExitStack() as stack:
            rebuilding = Rebuilding(self._cluster, self._plan, claim, stack)
            if not (claim.generations.rebuild and claim.generations.rebuild.writing_at):
                rebuilding.build(self._options.rate)
                claim.enter("asking")
                audience.accept(rebuilding.differences)
                rebuilding.cut(lossy=self._options.partial)
            rebuilding.finish()

    def _catch_up(self, runtime: RuntimeContext, claim: Claim, patience: float) -> None:
        """Where no worker of this code does the work, this process is one for as long as it takes."""
        cluster, plan = self._cluster, runtime.plan
        began = manned_at = looked_at = time.monotonic()

        def check() -> None:
            nonlocal manned_at, looked_at
            claim.check()
            if (now := time.monotonic()) - looked_at >= 0.5 or not patience:
                expected = now - began < _START_SECONDS and is_any_starting(cluster.settings.state_dir)
                looked_at, manned_at = now, now if expected or is_manned(cluster, plan) else manned_at
                if now - manned_at > patience:
                    raise _Unmanned

        try:
            CaughtUp(runtime, claim.report, check).wait()
            while not is_manned(cluster, plan):
                check()
                time.sleep(0.1)
            self.manned = True
        except _Unmanned:
            run_worker(plan, replace(cluster.settings, web_port=0), claim.report)
            self.manned = _stays_manned(cluster, plan)

    def _clean_up(self, plan: Plan, claim: Claim) -> None:
        """What cannot be deleted now is left for the next deploy."""
        cluster, left = self._cluster, list(claim.generations.deploy.spent)
        try:
            cluster.delete_topics(list(cluster.describe(node.staged_in(plan) for node in plan.outputs)))
            for number in list(left):
                found = belongings(cluster, plan.of_generation(number))
                if not any(map(cluster.members, found.groups)):
                    remove(cluster, found)
                    left.remove(number)
        except PipelineError as error:
            _log.warning("Not all of the earlier generations' topics could be deleted. %s", error)
        if tuple(left) != claim.generations.deploy.spent:
            claim.change(lambda now: now.with_deploy(spent=tuple(left)))

    def finish(self, dead: str) -> None:
        """Write the rest of the difference of a deploy of this code, which has fallen silent."""
        claim = Claim(self._cluster, self._plan, lambda *_: None)
        claim.route = "rebuild"
        try:
            with suppress(Overtaken), ExitStack() as stack:
                claim.take(dead)
                if claim.generations.rebuild and claim.generations.rebuild.writing_at:
                    _log.warning("The deploy of %s was cut short. Finishing its switch.", self._plan.root)
                    Rebuilding(self._cluster, self._plan, claim, stack).finish()
        except PipelineError as error:
            _log.error("This worker could not finish the switch. %s Run `pipeline deploy` again.", error)
        finally:
            claim.release()


def _reloading(code: set[str], reloads: int, now: Generations) -> Generations:
    replaced = tuple(each for each in now.replaced_code if each not in code)
    return replace(now.with_deploy(reloads=reloads), replaced_code=replaced)
