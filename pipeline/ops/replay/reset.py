"""The destructive way: every generation's state, internal topics and tables go. Sources and archives stay."""

from contextlib import closing

from pipeline.capture.databases import driver
from pipeline.capture.errors import CaptureError
from pipeline.capture.registry import read_registry
from pipeline.kafka.cluster import Cluster
from pipeline.ops.replay.origins import describe_loss, offsets_of
from pipeline.ops.replay.removal import belongings, remove
from pipeline.ops.replay.tables import ownership
from pipeline.plan.planner import Plan, Projection
from pipeline.runtime.generations import ReplayError, read_generations, record_topic
from pipeline.settings import Settings
from pipeline.sinks.consistent import ConsistentSink, prefix_name
from pipeline.sinks.contract import ForeignTable
from pipeline.sinks.tables import sink_of, table_of


class Reset:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._plan, self._settings, self._cluster = plan, settings, Cluster(settings)
        self._generations = read_generations(self._cluster, plan)
        plans = [plan]
        if candidate := self._generations.candidate:
            plans.append(plan.of_generation(candidate.number, backfilling=True))
        self._tables = [(each, prefix_name(its)) for its in plans for each in its.projections.values()]
        self.projections: list[Projection] = [projection for projection, _ in self._tables]
        self.belongings = [
            belongings(self._cluster, plan.of_generation(number))
            for number in range(self._generations.latest, 0, -1)
        ]
        # Last, so that a reset that is cut short still knows its generations when it is run again.
        self.belongings[-1].topics.extend(self._cluster.describe([record_topic(plan)]))
        self._registry = read_registry(self._cluster, plan)
        self.captures = self._registry.of_topology(plan)
        self._refuse_if_running()

    def _refuse_if_running(self) -> None:
        for group in (*(group for found in self.belongings for group in found.groups), *self.captures):
            if count := self._cluster.members(group):
                raise ReplayError(
                    f"Workers are running: the group {group} has {count}. Stop them first. One that was "
                    "killed counts until its session times out."
                )

    def losses(self) -> list[str]:
        """The input that a new run will not find."""
        found = [
            f"What has been published through the outbox of {each.address}, and not yet relayed, is lost."
            for each in self.captures.values()
            if each.relayed and not each.retired
        ]
        for name, topic in self._cluster.describe(self._plan.sources).items():
            if describe_loss(name, [0] * topic.partitions, offsets_of(self._cluster, topic)):
                found.append(f"Topic {name} has lost its earliest records, so a new run will lack them.")
        return found

    def run(self) -> list[str]:
        """Returns what is left for a person to do."""
        if read_generations(self._cluster, self._plan) != self._generations:
            raise ReplayError("A backfill has begun or ended meanwhile. Nothing was deleted.")
        self._refuse_if_running()
        left = []
        for capture, entry in self.captures.items():
            with driver():
                from pipeline.capture.retiring import drop_from_database, retire
            try:
                if not entry.retired:
                    drop_from_database(self._cluster, self._plan, entry)
            except CaptureError as error:
                left.append(str(error))
            retire(self._registry, self._cluster, capture, forget=True)
        for projection, prefix in self._tables:
            with closing(sink_of(projection, self._settings)) as sink:
                if not hasattr(sink, "drop"):
                    left.append(
                        f"A {type(sink).__name__} cannot drop table {projection.table!r}. Drop it yourself."
                    )
                    continue
                try:
                    sink.drop(table_of(projection), ownership(self._plan, projection, self._cluster))
                except ForeignTable as error:
                    left.append(str(error))
                    continue
                if isinstance(sink, ConsistentSink):
                    sink.forget_prefix([projection.table], prefix)
        for found in self.belongings:
            remove(self._cluster, found)
        return left
