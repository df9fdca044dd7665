"""The four topics of a capture, and the records that one commit puts on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from pipeline.changelog.messages import Outgoing
from pipeline.errors import BrokerError
from pipeline.formats.registry import Registry, confluent_frame
from pipeline.keyspace.cells import CELL_CODEC, Work
from pipeline.keyspace.ops import Cell, KeyOp
from pipeline.records.envelope import change_schema, now
from pipeline.records.keys import murmur2_partitions
from pipeline.records.types import RecordType, record_type
from pipeline.records.wire import ChangeEncoder, Op
from pipeline.transport.cluster import SOURCE_TOPIC_CONFIG, Cluster, TopicInfo, TopicSpec

_DAY_MS = 86_400_000
_LEAST_MESSAGE_BYTES = 1_000_000
_KEPT = SOURCE_TOPIC_CONFIG | {"cleanup.policy": "delete", "max.message.bytes": str(2 << 20)}
_COMPACTED = _KEPT | {
    "cleanup.policy": "compact",
    "delete.retention.ms": str(7 * _DAY_MS),
    "segment.ms": str(_DAY_MS),
    "segment.bytes": str(64 << 20),
}


@dataclass(frozen=True)
class Topics:
    ops: TopicInfo
    cells: TopicInfo
    latest: TopicInfo
    state: TopicInfo

    def all(self) -> list[TopicInfo]:
        return [self.ops, self.cells, self.latest, self.state]


def ensure_topics(cluster: Cluster, name: str) -> Topics:
    """`name` has the prefix. A topic that someone else made for us must not lose what we put there."""
    specs = [
        TopicSpec(name, 1, _KEPT),
        TopicSpec(f"{name}.cells", None, _KEPT),
        TopicSpec(f"{name}.latest", None, _COMPACTED),
        TopicSpec(f"{name}.state", 1, _COMPACTED),
    ]
    found = cluster.ensure(specs)
    for spec in specs:
        config, policy = cluster.topic_config(spec.name), spec.config["cleanup.policy"]
        if config["cleanup.policy"] != policy or int(config["max.message.bytes"]) < _LEAST_MESSAGE_BYTES:
            raise BrokerError(
                f"Topic {spec.name} must have cleanup.policy={policy}, and a max.message.bytes of at least "
                f"{_LEAST_MESSAGE_BYTES}. It has {config['cleanup.policy']} "
                f"and {config['max.message.bytes']}."
            )
    return Topics(*found.values())


class Records:
    """`source` goes in each envelope. With a registry, each topic's schema is registered at once."""

    def __init__(self, topics: Topics, source: str, registry: Registry | None = None) -> None:
        def encoder(topic: TopicInfo, type: RecordType) -> ChangeEncoder:
            frame = None
            if registry is not None:
                frame = confluent_frame(registry.register(f"{topic.name}-value", change_schema(type.schema)))
            return ChangeEncoder(type, source=source, frame=frame)

        self._topics = topics
        self._ops = encoder(topics.ops, record_type(KeyOp))
        self._cells = encoder(topics.cells, record_type(Cell))
        self._latest = encoder(topics.latest, record_type(Cell))

    def of(self, work: Work) -> Iterator[Outgoing]:
        topics, time, count = self._topics, now(), len(work.ops)
        values = self._ops.encode_many([Op.APPEND.value] * count, [None] * count, work.ops, None, time)
        logged = _outgoing(topics.ops, repeat(0), repeat(None), values)
        if not work.cells:
            return logged
        keys = [key for key, _, _ in work.cells]
        befores = _rows([old for _, old, _ in work.cells])
        afters = _rows([new for _, _, new in work.cells])
        append, retract, correct = Op.APPEND.value, Op.RETRACT.value, Op.CORRECT.value
        ops = [append if old is None else retract if new is None else correct for _, old, new in work.cells]
        values = self._cells.encode_many(ops, befores, afters, None, time)
        # The namespace and the key are the first two fields of the Kafka key, and choose the partition.
        either = [old if new is None else new for old, new in zip(befores, afters, strict=True)]
        routes = [
            key[: 8 + len(row.namespace.encode()) + len(row.key)]
            for key, row in zip(keys, either, strict=True)
        ]
        changed = _outgoing(topics.cells, murmur2_partitions(routes, topics.cells.partitions), keys, values)

        live = [row for row in afters if row is not None]
        count = len(live)
        upserts = iter(self._latest.encode_many([Op.UPSERT.value] * count, [None] * count, live, None, time))
        latest = [None if row is None else next(upserts) for row in afters]
        places = murmur2_partitions(routes, topics.latest.partitions)
        return chain(logged, changed, _outgoing(topics.latest, places, keys, latest))


def _outgoing(topic: TopicInfo, *columns: Iterable[Any]) -> Iterator[Outgoing]:
    """A named tuple's own constructor is a Python function, which this avoids."""
    return map(tuple.__new__, repeat(Outgoing), zip(repeat(topic.name), *columns))


def _rows(packed: list[bytes | None]) -> list[Any]:
    rows = iter(CELL_CODEC.unpack_many([data for data in packed if data is not None]))
    return [None if data is None else next(rows) for data in packed]
