"""Every topic that a plan needs, with its settings and the reason for it."""

from dataclasses import dataclass, replace

from pipeline.changelog.messages import MAX_INTERNAL_BYTES
from pipeline.operators.letters import DeadLetter, Late
from pipeline.operators.outcomes import CommandOutcome
from pipeline.plan.nodes import SourceNode
from pipeline.plan.planner import Plan
from pipeline.records.types import RecordType, record_type
from pipeline.transport.cluster import SOURCE_TOPIC_CONFIG

_DAY_MS = 86_400_000
# The limit is on a compressed batch, which may hold smaller records ahead of the largest.
_INTERNAL = {"max.message.bytes": str(MAX_INTERNAL_BYTES + (64 << 10)), "segment.bytes": str(64 << 20)}
_KEPT = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_COMPACTED = {
    "cleanup.policy": "compact",
    "delete.retention.ms": str(7 * _DAY_MS),
    "segment.ms": str(_DAY_MS),
}


@dataclass(frozen=True)
class Need:
    name: str
    role: str
    config: dict[str, str]
    partitions: int | str | None = None  # a number, the topic whose number it must equal, or any
    external: bool = False
    read_back: bool = False  # an output that a subscriber of the same topology reads

    @property
    def internal(self) -> bool:
        return self.role not in ("source", "output", "commands", "outcomes", "executor state")


def needs(plan: Plan) -> list[Need]:
    """Those that another's partitions must equal come first."""
    found = []
    for stage in plan.stages.values():
        if isinstance(stage.head, SourceNode):
            external = stage.head.external
            found.append(
                Need(stage.topic, "source", {} if external else dict(SOURCE_TOPIC_CONFIG), None, external)
            )
        else:
            found.append(Need(stage.topic, "shuffle", _KEPT | _INTERNAL))
    for output in plan.outputs:
        config = dict(SOURCE_TOPIC_CONFIG) | (_COMPACTED if output.compacted else {})
        found.append(Need(plan.topic_of(output), "output", config))
    found = _with_commands(found, plan)
    found += [
        Need(stage.changelog, "state", _COMPACTED | _INTERNAL, stage.topic) for stage in plan.stages.values()
    ]
    found += [
        Need(p.topic, "projection", _COMPACTED | _INTERNAL, p.stage.topic) for p in plan.projections.values()
    ]
    return [
        *found,
        *(Need(plan.journal_of(node), "journal", _KEPT | _INTERNAL, 1) for node in plan.archives),
        Need(plan.control, "control", _COMPACTED | _INTERNAL, 1),
        Need(plan.dead_letters, "dead letters", _COMPACTED | _INTERNAL, 1),
        Need(plan.late, "late", _KEPT | _INTERNAL, 1),
    ]


def _with_commands(found: list[Need], plan: Plan) -> list[Need]:
    """A topic may be both written and read here, and is listed once."""
    named, config = {need.name: need for need in found}, dict(SOURCE_TOPIC_CONFIG)
    for stage in plan.executors.values():
        role, external = "commands" if stage.outcomes else "source", stage.node.external
        need = named.setdefault(
            stage.topic, Need(stage.topic, role, {} if external else config, None, external)
        )
        if need.role == "output":
            named[need.name] = replace(need, read_back=True)
        if stage.outcomes:
            named[stage.outcomes] = Need(stage.outcomes, "outcomes", config)
        named[stage.changelog] = Need(stage.changelog, "executor state", _COMPACTED | _INTERNAL, stage.topic)
    for topic in () if plan.backfilling else map(plan.topic_of, plan.senders):
        named[topic] = Need(topic, "commands", config)
    return list(named.values())


def topic_names(plan: Plan) -> list[str]:
    return [need.name for need in needs(plan)]


def published_types(plan: Plan) -> list[RecordType]:
    """The types that a worker writes in our envelope, whose schemas readers must be able to find."""
    handled = (each.node.handlers.values() for each in plan.executors.values() if not each.node.external)
    commands = [handler.type for handlers in handled for handler in handlers]
    outcomes = [record_type(CommandOutcome)] if plan.executors else []
    return [
        record_type(DeadLetter),
        record_type(Late),
        *outcomes,
        *commands,
        *(output.shape.type for output in plan.outputs),
    ]
