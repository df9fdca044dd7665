"""Writes a projection to its compacted topic: one record a key, holding the row, or null once it is gone.

The topic is the projection's lasting copy. A sink follows it, and can be rebuilt from it at any time.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from pipeline.changelog.halves import Halves, consolidate, digest
from pipeline.changelog.messages import Outgoing
from pipeline.changelog.tables import COPIES
from pipeline.metrics import Tally
from pipeline.operators.context import Context, Progress
from pipeline.operators.renewal import MOST_A_COMMIT
from pipeline.operators.shuffle import Key, refuse_newer
from pipeline.operators.step import Step, pack_checked
from pipeline.records.rows import RowCodec
from pipeline.records.types import RecordType
from pipeline.state.store import prefix_end

FORMAT = b"\x01"
"""The first byte of each value. The packed row follows."""


class NetByKey(Step):
    """Collapses a commit's changes to each key into one. Its input must retract a row, then replace it."""

    def __init__(self, name: str, context: Context, type: RecordType, key: Key) -> None:
        super().__init__(name, context)
        self.codec, self._key = RowCodec(type), key
        self._befores: dict[bytes, tuple[Any, bytes]] = {}
        self._afters: dict[bytes, tuple[Any, bytes] | None] = {}

    def _route(self, rows: list[Any]) -> Iterator[tuple[bytes, tuple[Any, bytes]]]:
        return zip(self._key.encode(rows), zip(rows, self.codec.pack_many(rows), strict=True), strict=True)

    def push(self, halves: Halves) -> None:
        befores, afters = self._befores, self._afters
        for (key, row), weight in zip(self._route(halves.rows), halves.weights, strict=True):
            if weight < 0 and key not in afters:
                befores[key] = row
            afters[key] = row if weight > 0 else None

    def take(self) -> Iterator[tuple[bytes, tuple[Any, bytes] | None, tuple[Any, bytes] | None]]:
        """Each key that changed, with its row and that row's bytes, before and after."""
        befores, afters = self._befores, self._afters
        self._befores, self._afters = {}, {}
        for key, after in afters.items():
            before = befores.get(key)
            if (before and before[1]) != (after and after[1]):
                yield key, before, after


class KeyedProjection(NetByKey):
    def __init__(self, name: str, context: Context, type: RecordType, key: Key, topic: str) -> None:
        super().__init__(name, context, type, key)
        self._topic = topic

    def flush(self, progress: Progress) -> Progress:
        topic, partition = self._topic, self.context.partition
        self.context.outgoing += [
            Outgoing(topic, partition, key, FORMAT + after[1] if after else None)
            for key, _, after in self.take()
        ]
        return progress


class Tallying(Step):
    """Collapses a commit's halves into a net weight for each distinct row."""

    def __init__(self, name: str, context: Context, type: RecordType) -> None:
        super().__init__(name, context)
        self.codec = RowCodec(type)
        self.pending: dict[bytes, int] = {}

    def pack(self, rows: list[Any]) -> list[bytes]:
        return pack_checked(self.codec, rows)

    def push(self, halves: Halves) -> None:
        for packed, taken in self.attempt(self.pack, halves):
            consolidate(self.pending, packed, taken.weights)


class _Note(msgspec.Struct, array_like=True):
    version: int = 1
    cursor: bytes | None = None  # from here on, the copies may be of older versions


class KeylessProjection(Tallying):
    """Stores each row's multiplicity, and gives each copy a key of its own: the row's digest and a number.

    A row's bytes choose its partition. So under a new version every stored row is withdrawn and, lifted,
    given to `resend`, to meet its retractions where they now go. Weights add, so either may come first.
    """

    def __init__(self, name: str, context: Context, type: RecordType, topic: str, resend: Step) -> None:
        super().__init__(name, context, type)
        self._topic, self._resend, self._stored = topic, resend, context.codec(type)
        self._note = self.load_note(_Note)

    def _move_older_rows(self) -> None:
        note, context, type = self._note, self.context, self.codec.record_type
        if note.version != type.version:
            refuse_newer(type, note.version)
            note.version, note.cursor = type.version, COPIES
        if note.cursor is None:
            return
        entries = list(islice(context.store.scan(note.cursor, prefix_end(COPIES)), MOST_A_COMMIT + 1))
        note.cursor = entries.pop()[0] if len(entries) > MOST_A_COMMIT else None
        context.busy |= note.cursor is not None
        self.save_note(note)
        copies = (msgspec.msgpack.decode(entry) for _, entry in entries)
        if older := {row: weight for weight, row in copies if not row.startswith(self.codec.prefix)}:
            self._resend.push(Halves.derived(self._stored.unpack_many(older), list(older.values())))
            consolidate(self.pending, list(older), [-weight for weight in older.values()])

    def flush(self, progress: Progress) -> Progress:
        context = self.context
        self._move_older_rows()
        slots = [COPIES + digest(row) for row in self.pending]
        stored = context.store.get_many(slots)
        for slot, (row, weight) in zip(slots, self.pending.items(), strict=True):
            old = msgspec.msgpack.decode(found)[0] if (found := stored[slot]) else 0
            new = old + weight
            context.store.put(slot, msgspec.msgpack.encode((new, row)) if new else None)
            context.count(Tally.UNMATCHED_RETRACTIONS, self.name, max(min(old, 0) - new, 0))
            value = FORMAT + row if weight > 0 else None
            for copy in range(max(min(old, new), 0), max(old, new)):
                context.outgoing.append(
                    Outgoing(self._topic, context.partition, slot[1:] + copy.to_bytes(8), value)
                )
        self.pending.clear()
        return progress
