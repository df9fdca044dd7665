"""to_topic: writes a stream to an output topic: as a full changelog, or as the latest row a key.

Plain rows, with no envelope to say what they do, can only be the latter, or rows that are never retracted.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import not_
from typing import Any

from pipeline.data.batch import DERIVED, Batch
from pipeline.data.columns import longest
from pipeline.data.formats.choices import ConfluentAvro, Format, Json
from pipeline.data.formats.encoding import PlainEncoder
from pipeline.data.keys import Placement, murmur2_partitions
from pipeline.data.messages import Outgoing, outgoing
from pipeline.data.rows import RowCodec
from pipeline.data.types import RecordType
from pipeline.data.vectors import micros
from pipeline.data.wire import ChangeEncoder
from pipeline.dataflow.budget import SLICE, Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.deployment import Deployment, Names, suffix_of
from pipeline.dataflow.epochs.brackets import BracketWriter
from pipeline.dataflow.epochs.placing import ByOutputPartition
from pipeline.dataflow.node import Catalog, Node, Requirement
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.operators.output import NetByKey, OutputNode
from pipeline.dataflow.properties import Key, Order
from pipeline.dataflow.sources.mergers import APPEND, CORRECT, DELETE, RETRACT, UPSERT
from pipeline.errors import DefinitionError, RowError

_OVERHEAD = 1_024  # the frame, the envelope, and Kafka's batch header
_OPS = (APPEND, APPEND), (RETRACT, CORRECT)  # by whether there is an old row, and a new one


@dataclass(frozen=True)
class OutputTopic:
    name: str
    partitions: int
    max_bytes: int
    source: str  # for the envelope
    format: Format | None = None
    frames: Mapping[str, bytes] = field(default_factory=dict)  # by subject
    staged: str | None = None  # where the records go in its place
    type: RecordType | None = None  # as it is published

    @classmethod
    def of(cls, deployment: Deployment, name: str, format: Format | None = None) -> "OutputTopic":
        sizes = deployment.partitions[name], deployment.max_bytes.get(name, 0)
        return cls(name, *sizes, deployment.names.topology_name, format, deployment.frames)


@dataclass(frozen=True, eq=False)
class TopicNode(OutputNode):
    topic: str
    compacted: bool
    format: Format | None
    bracketed: tuple[str, ...] = field(default=(), kw_only=True)
    """If its topic has each epoch in brackets, all the topology's topics that do."""

    kind = "to_topic"

    @classmethod
    def of(cls, topic: str, input: Node, compacted: bool, format: Format | None) -> "TopicNode":
        rows, key = input.properties, input.type.primary_key
        if compacted and not key:
            raise DefinitionError(
                f"A compacted topic holds the latest row for each key, and {rows.type.name} has no primary "
                "key. Give it one, or leave out `compacted`."
            )
        if format is not None and format not in (Json(), ConfluentAvro()):
            raise DefinitionError(f"An output's `format` is Json() or ConfluentAvro(), not {format!r}.")
        nulls = format is not None and not rows.append_only
        if nulls and not key:
            raise DefinitionError(
                f"Plain rows can be taken back only by key, and {rows.type.name} has no primary key. Give "
                f"it one, or leave out the `format` of {topic!r}, or if no row is ever retracted, say so "
                "with the source's merge=Append()."
            )
        if compacted or nulls or (key and rows.key is not None):
            rows = replace(rows, key=key, order=Order.SCATTERED if rows.key is None else rows.order)
        else:
            rows = replace(rows, key=None)
        return cls(f"topic.{topic}", (input,), rows, topic, compacted, format)

    def topic_in(self, names: Names) -> str:
        return names.prefix + self.topic + suffix_of(names.topics_generation)

    def staged_in(self, names: Names) -> str:
        """A deploy's rebuild writes the same records here, to be compared with those of the topic."""
        return f"{names.name}.{self.topic}.staged"

    @property
    def takes_corrections(self) -> bool:
        """Plain rows of a stream that only grows promise their readers that none is ever taken back."""
        return self.format is None or self.compacted or not self.properties.append_only

    def requirements(self) -> Sequence[Requirement]:
        [need] = super().requirements()
        return [
            replace(need, exchange=ByOutputPartition(self.type, self.topic_in)) if self.bracketed else need
        ]

    def bracket_writer(self, deployment: Deployment) -> BracketWriter:
        name, origin = self.topic_in(deployment.names), deployment.names.topology_name
        type, frame = deployment.published.get(name, self.type), deployment.frames.get(f"{name}-value")
        return BracketWriter(
            origin, ChangeEncoder(type, source=origin, frame=frame), compacted=self.compacted
        )

    def signature(self, names: Names) -> Mapping[str, Any]:
        return {
            **super().signature(names),
            "compacted": self.compacted,
            "format": self.format and self.format._name,
        }

    def register(self, catalog: Catalog) -> None:
        catalog.topics.append(self)

    def build(self, context: Context) -> Operator:
        deployment, names = context.deployment, context.deployment.names
        topic = replace(
            OutputTopic.of(deployment, self.topic_in(names), self.format),
            staged=self.staged_in(names) if names.staging else None,
            type=deployment.published.get(self.topic_in(names)),
        )
        if self.properties.key is None:
            return KeylessTopic(context, self.type, topic)
        return KeyedTopic(context, self.type, topic, self.compacted)


class _Writer:
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic) -> None:
        self._context, self._topic = context, topic
        frame = topic.frames.get(f"{topic.name}-value")
        self._encoder = ChangeEncoder(topic.type or type, source=topic.source, frame=frame)
        self._name, self.placement = topic.staged or topic.name, Placement(type)
        self.codec, self._time = RowCodec(type), (topic.type or type).time
        self.room = topic.max_bytes - _OVERHEAD

    def too_large(self, size: int) -> RowError:
        return RowError(
            f"The row and its key take {size:,} bytes, and {self._topic.name} has room for {self.room:,}. "
            "Raise the topic's max.message.bytes and restart, or make the row smaller."
        )

    def surely_fits(self, packed_size: int) -> bool:
        """A key is made of the row's fields, so only a large row is worth measuring exactly."""
        return 8 * packed_size < self.room

    def sizes(self, packed: list[bytes]) -> list[int]:
        keys = self.placement.keys(self.codec.unpack_many(packed))
        return [len(row) + len(key or b"") for row, key in zip(packed, keys, strict=True)]

    def records(
        self, ops: list[int], befores: list[Any], afters: list[Any], newest: Batch | None = None
    ) -> Iterator[Outgoing]:
        """From packed rows. A DELETE is written as a tombstone. `newest` has each change's last half."""
        if not ops:
            return iter(())
        if newest is None:
            newest = Batch.unpacked(self.codec, _newest(befores, afters), [1] * len(ops))
        packed = newest.pack(self.codec, any_size=True)
        keys, partitions = self.placement.place(newest, packed, self._topic.partitions)
        times = micros(newest.vector(self._time)) if self._time else None
        values: Sequence[bytes | None] = self._encoder.encode_packed(
            [RETRACT if op == DELETE else op for op in ops] if DELETE in ops else ops,
            befores,
            afters,
            self._context.now,
            times,
        )
        if DELETE in ops:
            values = [None if op == DELETE else value for op, value in zip(ops, values, strict=True)]
        return outgoing(self._name, partitions, keys, values)


def _newest(befores: list[Any], afters: list[Any]) -> list[Any]:
    return [before if after is None else after for before, after in zip(befores, afters, strict=True)]


class _PlainWriter(_Writer):
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic, format: Format) -> None:
        super().__init__(context, type, topic)
        self._plain = PlainEncoder(topic.name, type, format, topic.frames)
        self._routed = not type.primary_key or type.partition_by not in ((), type.primary_key)

    def surely_fits(self, packed_size: int) -> bool:
        return self._plain.most_bytes(packed_size) < self.room

    def sizes(self, packed: list[bytes]) -> list[int]:
        rows = self.codec.unpack_many(packed)
        pairs = zip(self._plain.keys(rows), self._plain.values(rows), strict=True)
        return [len(key or b"") + len(value) for key, value in pairs]

    def records(
        self, ops: list[int], befores: list[Any], afters: list[Any], newest: Batch | None = None
    ) -> Iterator[Outgoing]:
        # Not the batch's own rows, which may have a function's own time zones and subclasses.
        rows = self.codec.unpack_many(_newest(befores, afters))
        keys, count = self._plain.keys(rows), self._topic.partitions
        if self._routed:
            partitions = self.placement.partitions(rows, self.placement.keys(rows), count)
        else:
            partitions = murmur2_partitions([key or b"" for key in keys], count)
        encoded = iter(self._plain.values(list(compress(rows, afters))))
        values = [None if after is None else next(encoded) for after in afters]
        return outgoing(self._name, partitions, keys, values)


def _writer(context: Context, type: RecordType, topic: OutputTopic) -> _Writer:
    return _PlainWriter(context, type, topic, topic.format) if topic.format else _Writer(context, type, topic)


class KeyedTopic(NetByKey):
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic, compacted: bool) -> None:
        super().__init__(context, type, Key(type, type.primary_key))
        self._writer, self._compacted = _writer(context, type, topic), compacted or bool(topic.format)

    def _size(self, packed: bytes | None) -> int:
        if packed is None or self._writer.surely_fits(len(packed)):
            return len(packed or b"")
        return self._writer.sizes([packed])[0]

    def _fitting(self, keys: list[bytes], olds: list[Any], news: list[Any]) -> Iterator[tuple[Any, Any]]:
        """The changes without the rows that are too large, and in two where the halves fit only apart."""
        room = self._writer.room
        for key, old, new in zip(keys, olds, news, strict=True):
            old_size, new_size = self._size(old), self._size(new)
            if key in self.context.watched:
                self.context.overtake(key)
            if new_size > room:
                self.reject(self.codec.unpack(new), 1, DERIVED, self._writer.too_large(new_size), watch=key)
            elif new:
                self.context.succeeded()
            old, new = old if old_size <= room else None, new if new_size <= room else None
            if old and new and old_size + new_size > room and not self._compacted:
                yield from ((old, None), (None, new))
            elif old or new:
                yield old, new

    def _write(self, keys: list[bytes], olds: list[Any], news: list[Any]) -> None:
        if self.context.watched or not self._writer.surely_fits(longest(olds + news)):
            changes = list(self._fitting(keys, olds, news))
            olds, news = [old for old, _ in changes], [new for _, new in changes]
        elif any(news):
            self.context.succeeded()
        if self._compacted:
            ops = [UPSERT if new else DELETE for new in news]
            olds = [None if new else old for old, new in zip(olds, news, strict=True)]
        else:
            ops = [_OPS[bool(old)][bool(new)] for old, new in zip(olds, news, strict=True)]
        self.context.send(self._writer.records(ops, olds, news))

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        befores, afters = self.take()
        keys, news = list(afters), list(afters.values())
        for start in range(0, len(keys), SLICE):
            part = slice(start, start + SLICE)
            self._write(keys[part], list(map(befores.get, keys[part])), news[part])
        return least(inputs)


class KeylessTopic(Operator):
    """Passes net weights on as retractions and then appends. It needs no state and no shuffle.

    An append is encoded at once, while its row is at hand, and withdrawn if the same commit retracts it.
    """

    def __init__(self, context: Context, type: RecordType, topic: OutputTopic) -> None:
        super().__init__(context)
        self._writer = _writer(context, type, topic)
        self._codec = self._writer.codec
        self._added: list[bytes] = []
        self._appends: list[Outgoing] = []  # one for each of those
        self._retracted: Counter[bytes] = Counter()

    @property
    def held(self) -> int:
        return len(self._added) + len(self._retracted)

    def _pack(self, batch: Batch) -> list[bytes]:
        packed, writer = batch.pack(self._codec), self._writer
        if not writer.surely_fits(longest(packed)) and (size := max(writer.sizes(packed))) > writer.room:
            raise writer.too_large(size)
        return packed

    def process(self, port: int, batch: Batch) -> None:
        for packed, taken in self.attempt(self._pack, batch):
            weights = taken.weights
            if weights.count(1) < len(weights):
                adds = [weight > 0 for weight in weights]
                for at in compress(range(len(adds)), map(not_, adds)):
                    self._retracted[packed[at]] -= weights[at]
                if max(weights) > 1:
                    taken = taken.take([at for at, weight in enumerate(weights) for _ in range(weight)])
                else:
                    taken = taken.where(adds)
                packed = taken.pack(self._codec)
            self._added += packed
            self._appends += self._writer.records([APPEND] * len(taken), [None] * len(taken), packed, taken)

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        appends, retracted = self._appends, self._retracted
        if retracted:
            kept = [True] * len(appends)
            for at in compress(range(len(kept)), map(retracted.__contains__, self._added)):
                if retracted[row := self._added[at]]:
                    retracted[row] -= 1
                    kept[at] = False
            appends = list(compress(appends, kept))
            rows = list(retracted.elements())
            self.context.send(self._writer.records([RETRACT] * len(rows), rows, [None] * len(rows)))
        self.context.send(appends)
        self._added, self._appends, self._retracted = [], [], Counter()
        return least(inputs)
