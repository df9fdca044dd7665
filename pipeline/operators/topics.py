"""Writes a stream to an output topic: as a full changelog, or as the latest row a key.

Plain rows, with no envelope to say what they do, can only be the latter, or rows that are never retracted.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.changelog.halves import DERIVED
from pipeline.changelog.messages import Outgoing
from pipeline.errors import RowError
from pipeline.formats.choices import Format
from pipeline.formats.encoding import PlainEncoder
from pipeline.operators.context import Context, Progress
from pipeline.operators.projection import NetByKey, Tallying
from pipeline.operators.shuffle import Key
from pipeline.records.keys import Placement, murmur2_partitions
from pipeline.records.types import RecordType
from pipeline.records.wire import ChangeEncoder, Op, new_id

_OVERHEAD = 1_024  # the frame, the envelope, and Kafka's batch header


@dataclass(frozen=True)
class OutputTopic:
    name: str
    partitions: int
    max_bytes: int
    source: str  # for the envelope
    format: Format | None = None
    frames: Mapping[str, bytes] = field(default_factory=dict)  # by subject


class _Writer:
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic) -> None:
        self._context, self._topic = context, topic
        frame = topic.frames.get(f"{topic.name}-value")
        self._encoder, self.placement = ChangeEncoder(type, source=topic.source, frame=frame), Placement(type)
        self.room = topic.max_bytes - _OVERHEAD

    def too_large(self, size: int) -> RowError:
        return RowError(
            f"The row and its key take {size:,} bytes, and {self._topic.name} has room for {self.room:,}. "
            "Raise the topic's max.message.bytes and restart, or make the row smaller."
        )

    def surely_fits(self, packed_size: int) -> bool:
        """A key is made of the row's fields, so only a large row is worth measuring exactly."""
        return 8 * packed_size < self.room

    def sizes(self, rows: list[Any], packed: list[bytes]) -> list[int]:
        keys = self.placement.keys(rows)
        return [len(row) + len(key or b"") for row, key in zip(packed, keys, strict=True)]

    def write(self, changes: list[tuple[Op, Any, Any]]) -> None:
        """Write (op, before, after). A DELETE is written as a tombstone."""
        if not changes:
            return
        rows = [before if after is None else after for _, before, after in changes]
        keys = self.placement.keys(rows)
        partitions = self.placement.partitions(rows, keys, self._topic.partitions)
        full = [change for change in changes if change[0] is not Op.DELETE]
        ops, befores, afters = ([change[at] for change in full] for at in range(3))
        values = iter(
            self._encoder.encode_many(ops, befores, afters, [new_id() for _ in full], self._context.now)
        )
        self._context.outgoing += [
            Outgoing(self._topic.name, partition, key, None if change[0] is Op.DELETE else next(values))
            for change, partition, key in zip(changes, partitions, keys, strict=True)
        ]


class _PlainWriter(_Writer):
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic, format: Format) -> None:
        super().__init__(context, type, topic)
        self._plain = PlainEncoder(topic.name, type, format, topic.frames)
        self._routed = not type.primary_key or type.partition_by not in ((), type.primary_key)

    def surely_fits(self, packed_size: int) -> bool:
        return self._plain.most_bytes(packed_size) < self.room

    def sizes(self, rows: list[Any], packed: list[bytes]) -> list[int]:
        pairs = zip(self._plain.keys(rows), self._plain.values(rows), strict=True)
        return [len(key or b"") + len(value) for key, value in pairs]

    def write(self, changes: list[tuple[Op, Any, Any]]) -> None:
        rows = [before if after is None else after for _, before, after in changes]
        keys, count = self._plain.keys(rows), self._topic.partitions
        if self._routed:
            partitions = self.placement.partitions(rows, self.placement.keys(rows), count)
        else:
            partitions = murmur2_partitions([key or b"" for key in keys], count)
        values = iter(self._plain.values([after for _, _, after in changes if after is not None]))
        self._context.outgoing += [
            Outgoing(self._topic.name, partition, key, None if after is None else next(values))
            for (_, _, after), partition, key in zip(changes, partitions, keys, strict=True)
        ]


def _writer(context: Context, type: RecordType, topic: OutputTopic) -> _Writer:
    return _PlainWriter(context, type, topic, topic.format) if topic.format else _Writer(context, type, topic)


class KeyedTopic(NetByKey):
    def __init__(
        self, name: str, context: Context, type: RecordType, topic: OutputTopic, compacted: bool
    ) -> None:
        super().__init__(name, context, type, Key.of(type, type.primary_key))
        self._writer, self._compacted = _writer(context, type, topic), compacted or bool(topic.format)

    def _fitting(self, half: tuple[Any, bytes] | None) -> tuple[Any, int]:
        """The row, unless it is too large for the topic, and its size."""
        if half is None:
            return None, 0
        row, packed = half
        size = (
            len(packed) if self._writer.surely_fits(len(packed)) else self._writer.sizes([row], [packed])[0]
        )
        return (row if size <= self._writer.room else None), size

    def flush(self, progress: Progress) -> Progress:
        changes: list[tuple[Op, Any, Any]] = []
        mailbox = self.context.mailbox
        for key, before_half, after_half in self.take():
            (before, before_size), (after, after_size) = self._fitting(before_half), self._fitting(after_half)
            if key in mailbox.watched(self.name):
                mailbox.overtake(self.name, key)
            if after_half and after is None:
                self.reject(after_half[0], 1, DERIVED, self._writer.too_large(after_size), watch=key)
            elif after_half:
                self.context.succeeded(self.name)
            if after is None:
                if before is not None:
                    changes.append((Op.DELETE if self._compacted else Op.RETRACT, before, None))
            elif self._compacted or before is None:
                changes.append((Op.UPSERT if self._compacted else Op.APPEND, None, after))
            elif before_size + after_size <= self._writer.room:
                changes.append((Op.CORRECT, before, after))
            else:
                changes += [(Op.RETRACT, before, None), (Op.APPEND, None, after)]
        self._writer.write(changes)
        return progress


class KeylessTopic(Tallying):
    """Passes net weights on as appends and retractions. It needs no state and no shuffle."""

    def __init__(self, name: str, context: Context, type: RecordType, topic: OutputTopic) -> None:
        super().__init__(name, context, type)
        self._writer = _writer(context, type, topic)

    def pack(self, rows: list[Any]) -> list[bytes]:
        packed = super().pack(rows)
        writer, longest = self._writer, max(map(len, packed))
        if not writer.surely_fits(longest) and (size := max(writer.sizes(rows, packed))) > writer.room:
            raise writer.too_large(size)
        return packed

    def flush(self, progress: Progress) -> Progress:
        net = list(zip(self.codec.unpack_many(list(self.pending)), self.pending.values(), strict=True))
        self.pending.clear()
        retractions = [(Op.RETRACT, row, None) for row, weight in net if weight < 0 for _ in range(-weight)]
        self._writer.write(
            retractions + [(Op.APPEND, None, row) for row, weight in net for _ in range(weight)]
        )
        return progress
