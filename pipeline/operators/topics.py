"""Writes a stream to an output topic, in our envelope: as a full changelog, or as the latest row a key."""

from dataclasses import dataclass
from typing import Any

from pipeline.changelog.halves import DERIVED
from pipeline.changelog.messages import Outgoing
from pipeline.errors import RowError
from pipeline.operators.context import Context, Progress
from pipeline.operators.projection import NetByKey, Tallying
from pipeline.operators.shuffle import Key
from pipeline.records.keys import Placement
from pipeline.records.types import RecordType
from pipeline.records.wire import ChangeEncoder, Op, new_id

_OVERHEAD = 1_024  # the frame, the envelope, and Kafka's batch header


@dataclass(frozen=True)
class OutputTopic:
    name: str
    partitions: int
    max_bytes: int
    source: str  # for the envelope


class _Writer:
    def __init__(self, context: Context, type: RecordType, topic: OutputTopic) -> None:
        self._context, self._topic = context, topic
        self._encoder, self.placement = ChangeEncoder(type, source=topic.source), Placement(type)
        self.room = topic.max_bytes - _OVERHEAD

    def too_large(self, size: int) -> RowError:
        return RowError(
            f"The row and its key take {size:,} bytes, and {self._topic.name} has room for {self.room:,}. "
            "Raise the topic's max.message.bytes and restart, or make the row smaller."
        )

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


class KeyedTopic(NetByKey):
    def __init__(
        self, name: str, context: Context, type: RecordType, topic: OutputTopic, compacted: bool
    ) -> None:
        super().__init__(name, context, type, Key.of(type, type.primary_key))
        self._writer, self._compacted = _Writer(context, type, topic), compacted

    def _fitting(self, half: tuple[Any, bytes] | None) -> tuple[Any, int]:
        """The row, unless it is too large for the topic, and its size."""
        if half is None:
            return None, 0
        row, packed = half
        # A key is made of the row's fields, so only a large row is worth measuring exactly.
        size = len(packed) if 8 * len(packed) < self._writer.room else self._writer.sizes([row], [packed])[0]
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
        self._writer = _Writer(context, type, topic)

    def pack(self, rows: list[Any]) -> list[bytes]:
        packed = super().pack(rows)
        room = self._writer.room
        if 8 * max(map(len, packed)) >= room and (size := max(self._writer.sizes(rows, packed))) > room:
            raise self._writer.too_large(size)
        return packed

    def flush(self, progress: Progress) -> Progress:
        net = list(zip(self.codec.unpack_many(list(self.pending)), self.pending.values(), strict=True))
        self.pending.clear()
        retractions = [(Op.RETRACT, row, None) for row, weight in net if weight < 0 for _ in range(-weight)]
        self._writer.write(
            retractions + [(Op.APPEND, None, row) for row, weight in net for _ in range(weight)]
        )
        return progress
