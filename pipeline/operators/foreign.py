"""The head of the stage of a source in someone else's format.

With no state to keep by key, it merges on the spot. Otherwise it cannot count on how the topic is keyed or
placed, so it only decodes and keeps the clock, and forwards each change to the partition of its primary key.
"""

from dataclasses import replace
from types import SimpleNamespace

import msgspec

from pipeline.changelog.merge import Append, Ledger
from pipeline.changelog.mergers import APPEND, DELETE, SKIP, SNAPSHOT_BEGIN, UPSERT, Arrivals
from pipeline.changelog.messages import Replayed
from pipeline.durations import from_micros
from pipeline.errors import RowError
from pipeline.formats.choices import Debezium
from pipeline.formats.decoding import Events, RowDecoder
from pipeline.formats.keys import Evidence, KeyReader
from pipeline.formats.registry import Registry
from pipeline.operators.clock import log_times
from pipeline.operators.context import Context, PartitionHalted, Progress
from pipeline.operators.intake import Intake, Reading
from pipeline.operators.letters import DeadLetter
from pipeline.operators.regroup import RECORD, TRUNCATE, Entry, OrderedSender
from pipeline.operators.step import Step
from pipeline.records.rows import RowCodec
from pipeline.records.wire import Changes, Op, SchemaStore


class ForeignIntake(Intake):
    """For Append() and Changelog()."""

    def __init__(
        self, name: str, context: Context, reading: Reading, schemas: SchemaStore, decoder: RowDecoder
    ) -> None:
        super().__init__(name, context, reading, schemas)
        self._foreign, self._debezium = decoder, isinstance(decoder.format, Debezium)

    def _decode(self, values: list[bytes | None]) -> Changes:
        if isinstance(self.context.messages[0], Replayed):
            return super()._decode(values)
        events = self._foreign.decode(values, [message.key() for message in self.context.messages])
        self._bar_truncates(events, "this source keeps no rows that it could take back")
        if self._debezium:
            # Its tombstones follow a delete, and are only there for compaction.
            events.ops = [SKIP if value is None else op for op, value in zip(events.ops, values, strict=True)]
            for index in events.tombstones:
                events.ops[index] = SKIP
        return events

    def _bar_truncates(self, events: Events, reason: str) -> None:
        if not events.truncates:
            return
        index = min(events.truncates)
        if self.context.redriving:
            events.failures[index] = RowError("It is a truncate, which cannot be applied out of its turn.")
            events.truncates.clear()
            return
        after = from_micros((self.context.messages[index].timestamp()[1] + 1) * 1_000).isoformat()
        raise PartitionHalted(
            self.context.origin(index),
            f"the table was truncated, and {reason}. Start again from just after it: raise the topology's "
            f"version, and give the source start=datetime.fromisoformat({after!r}).",
        )


class _Note(msgspec.Struct, array_like=True):
    evidence: Evidence = msgspec.field(default_factory=Evidence)
    deleted: bytes | None = None  # the Kafka key of Debezium's last delete


class Forwarder(ForeignIntake):
    """For Upsert() and Ledger().

    A record that fails, but shows its primary key, is forwarded whole. It becomes a dead letter at the merge,
    which sees every later change to that key, from whichever partition.
    """

    def __init__(
        self,
        name: str,
        context: Context,
        reading: Reading,
        schemas: SchemaStore,
        decoder: RowDecoder,
        registry: Registry | None,
    ) -> None:
        super().__init__(name, context, replace(reading, merge=Append()), schemas, decoder)
        self._adds_only = isinstance(reading.merge, Ledger)
        self._codec = RowCodec(reading.type)
        self._keys_step = Step(f"{name}/keys", context)
        self._keys_note = self._keys_step.load_note(_Note)
        self._keys = KeyReader(decoder, registry, self._keys_note.evidence)

    def read(self) -> None:
        context, messages = self.context, self.context.messages
        values, keys = [message.value() for message in messages], [message.key() for message in messages]
        events = self._foreign.decode(values, keys)
        for index in events.tombstones:
            values[index] = None
        self._keys.opener.forget_missing()
        if self._adds_only:
            self._bar_truncates(events, "Ledger() never takes a row back")
        elif self._reading.partitions > 1 or context.redriving:
            self._bar_truncates(events, "a truncate has no order against the changes on other partitions")
        timed = list(events.afters)
        for index, fields in events.unfinished.items():
            timed[index] = SimpleNamespace(**fields)
        self._arrivals = Arrivals(events.ops, events.befores, timed, keys, events.controls, list)
        if context.redriving:
            context.clocks = [context.clock]
        else:
            self._move_clock()
        entries = self._entries(events, values, keys)
        self._write_letters()
        for follower in self.followers:
            if isinstance(follower, OrderedSender):
                follower.take(entries)

    def _entries(self, events: Events, values: list[bytes | None], keys: list[bytes | None]) -> list[Entry]:
        context, size = self.context, len(values)
        rows = [row for row in events.afters if row is not None]
        whole = zip(self._placement.keys(rows), self._codec.pack_many(rows), strict=True)
        clocks = context.clocks if self._reading.limited else [0] * size
        times = log_times(context.messages) if self._adds_only else [0] * size
        truncates = set(events.truncates)
        entries: list[Entry] = []
        for index, message in enumerate(context.messages):
            when, key = (message.offset(), clocks[index], times[index]), keys[index]
            if index in events.displaced:
                entries.append((DELETE, events.displaced[index], None, None, *when))
            if events.afters[index] is not None:
                primary, packed = next(whole)
                if events.ops[index] in (APPEND, UPSERT):
                    entries.append((UPSERT, primary or b"", packed, None, *when))
                    if key is not None and self._keys.learning:
                        self._keys.learn(key, primary or b"")
                    self._keys_note.deleted = None
                    continue
            if index in truncates:
                entries.append((TRUNCATE, b"", None, None, *when))
            elif index in events.keys and (index in events.failures or index in events.unfinished):
                entries.append((RECORD, events.keys[index], values[index], key, *when))
            elif index in events.failures:
                self.refuse(index, events.failures[index])
            else:
                try:
                    if (gone := self._deleted(index, events, values[index], key)) is not None:
                        entries.append((DELETE, gone, None, None, *when))
                except RowError as error:
                    self.refuse(index, error)
        return entries

    def _deleted(self, index: int, events: Events, value: bytes | None, key: bytes | None) -> bytes | None:
        """The primary key that a record with no new row deletes, if any. Raises RowError."""
        op, note = events.ops[index], self._keys_note
        if op == SKIP or op >= SNAPSHOT_BEGIN:
            return None
        if self._debezium and value is None and (self._adds_only or note.deleted == (key or b"")):
            return None
        if self._adds_only:
            raise RowError(
                f"The op is {Op(op).name.lower()}. This source merges by Ledger(), which takes only new "
                "rows. Use Upsert()."
            )
        primary = events.keys[index] if index in events.keys else self._keys.read(key)
        note.deleted = key or b"" if self._debezium else None
        return primary

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        blind = "It has no Kafka key, so a later change to its row could not be noticed."
        if self.context.mailbox.close(letter, blind if letter.key is None else ""):
            self.read()

    def flush(self, progress: Progress) -> Progress:
        self._keys_step.save_note(self._keys_note)
        return super().flush(progress)
