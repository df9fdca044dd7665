"""A source in someone else's format.

With no state to keep by key, it merges on the spot. Otherwise it cannot count on how the topic is keyed or
placed, so it only decodes and keeps the clock, and forwards each change to the partition of its primary key.
"""

from collections.abc import Sequence
from types import SimpleNamespace

import msgspec

from pipeline.data.formats.choices import Debezium
from pipeline.data.formats.debezium import EventDecoder
from pipeline.data.formats.decoding import Events, RowDecoder
from pipeline.data.formats.keys import Evidence, KeyReader
from pipeline.data.formats.registry import Registry
from pipeline.data.messages import Message, Replayed, log_times
from pipeline.data.rows import RowCodec
from pipeline.data.wire import Changes, Op
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, PartitionHalted, Progress
from pipeline.dataflow.deployment import Deployment
from pipeline.dataflow.letters import DeadLetter
from pipeline.dataflow.node import StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.operators.merge import RECORD, TRUNCATE, Entry
from pipeline.dataflow.operators.source import Source, SourceNode
from pipeline.dataflow.sources.mergers import APPEND, DELETE, SKIP, SNAPSHOT_BEGIN, UPSERT, Arrivals
from pipeline.dataflow.sources.old_rows import LastRows
from pipeline.dataflow.sources.strategies import Append, Changelog, Ledger, Merge, Upsert
from pipeline.dataflow.state import tables
from pipeline.errors import RowError

_REBUILD = "raise the topology's version"
_OTHER_KEY = (
    "an update has no old row, and the topic is not keyed by the type's primary key. If an update changes "
    "that key, the old row STAYS. Key the type as the table is keyed, or read whole events from a table with "
    "REPLICA IDENTITY FULL."
)


class ExternalSourceNode(SourceNode):
    """If it is `keyed`, a MergeNode follows it, since its topic may not be placed by the primary key."""

    @property
    def partitioned_by(self) -> None:
        return None

    def decoder(self, deployment: Deployment) -> RowDecoder:
        assert self.format is not None
        upserts = isinstance(self.merge, Upsert)
        return EventDecoder(
            self.type, self.format, self.registry(deployment, "value"), deployment.history, upserts
        )

    def registry(self, deployment: Deployment, part: str) -> Registry | None:
        registry = deployment.registry
        return registry and registry.for_subject(f"{self.topic_in(deployment.names)}-{part}")

    def tables(self) -> Sequence[StateTable]:
        checked = isinstance(self.merge, Changelog) and isinstance(self.format, Debezium)
        return [StateTable(tables.LAST_ROWS, "a digest of each key's last row", "keys")] * checked

    def build(self, context: Context) -> Operator:
        return Forwarder(context, self) if self.keyed else ExternalSource(context, self, self.merge)


class _State(msgspec.Struct, array_like=True):
    evidence: Evidence = msgspec.field(default_factory=Evidence)
    deleted: bytes | None = None  # the Kafka key of the last record, if that was a delete event
    truncated_at: dict[str, int | str] = {}  # the option, as it was when this state began
    digested: int = 0  # the number of partitions, if LastRows has had every row of this one


class ExternalSource(Source):
    """For Append() and Changelog()."""

    def __init__(self, context: Context, node: ExternalSourceNode, merge: Merge) -> None:
        super().__init__(context, node, merge)
        self._external = decoder = node.decoder(context.deployment)
        format = decoder.format
        self._whole_events = isinstance(format, Debezium) and not format.flattened
        self._truncated_at = dict(format.truncated_at or {}) if isinstance(format, Debezium) else {}
        self._keys_context = context.part("keys")
        self._keys_state = state = self._keys_context.load(_State)
        trusting = isinstance(merge, Changelog)
        if context.store.get(tables.TASK) is None:
            state.truncated_at, state.digested = self._truncated_at, self._partitions if trusting else 0
        complete = state.digested == self._partitions
        self._last_rows = LastRows(context.store, self, decoder, complete) if trusting else None

    def _decode(self, values: list[bytes | None]) -> Changes:
        if isinstance(self.context.input.messages[0], Replayed):
            self._keys_state.digested = 0
            if self._last_rows:
                self._last_rows.complete = False
            return super()._decode(values)
        keys = [message.key() for message in self.context.input.messages]
        events = self._events(list(values), keys, tombstones_count=not self._whole_events)
        self._bar_truncates(events, "this source keeps no rows that it could take back")
        if self._last_rows and events.captured:
            self._last_rows.check(events, keys)
        return events

    def _events(self, values: list[bytes | None], keys: list[bytes | None], tombstones_count: bool) -> Events:
        """A tombstone that follows its delete is only there for compaction, and so never counts."""
        state = self._keys_state
        if self._truncated_at and self._truncated_at != state.truncated_at:
            raise PartitionHalted(
                self.context.input.origin(0),
                "`truncated_at` has been given to a source that has already read rows from before the "
                f"truncate, and they would stay. To start from nothing, {_REBUILD}.",
            )
        events = self._external.decode(values, keys)
        for index in events.tombstones:
            values[index] = None
        if events.deletes or state.deleted is not None or not tombstones_count:
            deleted = None if self.context.input.redriving else state.deleted
            for index, (value, key) in enumerate(zip(values, keys, strict=True)):
                if value is not None:
                    deleted = key or b"" if index in events.deletes else None
                elif deleted == (key or b"") or not tombstones_count:
                    events.ops[index] = SKIP
            if not self.context.input.redriving:
                state.deleted = deleted
        return events

    def _bar_truncates(self, events: Events, reason: str) -> None:
        if not events.truncates:
            return
        index = min(events.truncates)
        if self.context.input.redriving:
            events.failures[index] = RowError("It is a truncate, which cannot be applied out of its turn.")
            events.truncates.clear()
            return
        position = events.truncates[index]
        if position and isinstance(self._external.format, Debezium):
            cure = f"Start again from just after it: {_REBUILD}, and give Debezium() truncated_at={position}."
        else:
            cure = (
                "It gives no position in the database's log, so start again from a snapshot: stop the "
                "connector, note the time, and start it with snapshot.mode=always. Then "
                f"{_REBUILD}, and give the source that time as its `start`."
            )
        raise PartitionHalted(
            self.context.input.origin(index), f"the table was truncated, and {reason}. {cure}"
        )

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        self._keys_context.save(self._keys_state)
        return super().flush(inputs, budget)


class Forwarder(ExternalSource):
    """For Upsert() and Ledger().

    A record that fails, but shows its primary key, is forwarded whole. It becomes a dead letter at the merge,
    which sees every later change to that key, from whichever partition.
    """

    def __init__(self, context: Context, node: ExternalSourceNode) -> None:
        super().__init__(context, node, Append())
        self._adds_only = isinstance(node.merge, Ledger)
        self._codec = RowCodec(node.type)
        self._keys = KeyReader(
            self._external, node.registry(context.deployment, "key"), self._keys_state.evidence
        )

    def process(self, port: int, messages: Sequence[Message]) -> int:
        context = self.context
        values, keys = [message.value() for message in messages], [message.key() for message in messages]
        events = self._events(values, keys, tombstones_count=not (self._adds_only and self._whole_events))
        self._keys.opener.forget_missing()
        if self._adds_only:
            self._bar_truncates(events, "Ledger() never takes a row back")
        elif self._partitions > 1 or context.input.redriving:
            self._bar_truncates(events, "a truncate has no order against the changes on other partitions")
        timed = list(events.afters)
        for index, fields in events.unfinished.items():
            timed[index] = SimpleNamespace(**fields)
        self._arrivals = Arrivals(events.ops, events.befores, timed, keys, events.controls, list)
        if context.input.redriving:
            context.input.clocks = [context.input.clock]
        else:
            self._move_clock()
        entries = self._entries(events, values, keys)
        if events.blind and not self._keys.trusted:
            self._look_for_other_key(min(events.blind), keys)
        self._write_letters()
        self.emit(entries)
        return 0

    def _look_for_other_key(self, index: int, keys: list[bytes | None]) -> None:
        named = self._external.key_fields(keys[index])
        if named and not named.issuperset(self._node.type.primary_key):
            self.warn(index, _OTHER_KEY)

    def _entries(self, events: Events, values: list[bytes | None], keys: list[bytes | None]) -> list[Entry]:
        context, size = self.context, len(values)
        rows = [row for row in events.afters if row is not None]
        whole = zip(self._placement.keys(rows), self._codec.pack_many(rows), strict=True)
        clocks = context.input.clocks if self.context.input.wants_clocks else [0] * size
        times = log_times(context.input.messages)
        olds = dict(zip(events.olds, self._codec.pack_many(list(events.olds.values())), strict=True))
        clues = {index: msgspec.msgpack.encode(clue) for index, clue in events.clues.items()}
        entries: list[Entry] = []
        for index, message in enumerate(context.input.messages):
            when, key = (message.offset(), clocks[index], times[index]), keys[index]
            if index in events.displaced:
                entries.append((DELETE, events.displaced[index], olds.get(index), clues.get(index), *when))
            if events.afters[index] is not None:
                primary, packed = next(whole)
                if events.ops[index] in (APPEND, UPSERT):
                    entries.append((UPSERT, primary or b"", packed, clues.get(index), *when))
                    if key is not None and self._keys.learning:
                        self._keys.learn(key, primary or b"")
                    continue
            if index in events.truncates:
                entries.append((TRUNCATE, b"", None, None, *when))
            elif index in events.keys and (index in events.failures or index in events.unfinished):
                entries.append((RECORD, events.keys[index], values[index], key, *when))
            elif index in events.failures:
                self.refuse(index, events.failures[index])
            else:
                try:
                    if (gone := self._deleted(index, events, key)) is not None:
                        entries.append((DELETE, gone, olds.get(index), clues.get(index), *when))
                except RowError as error:
                    self.refuse(index, error)
        return entries

    def _deleted(self, index: int, events: Events, key: bytes | None) -> bytes | None:
        """The primary key that a record with no new row deletes, if any. Raises RowError."""
        op = events.ops[index]
        if op == SKIP or op >= SNAPSHOT_BEGIN:
            return None
        if self._adds_only:
            raise RowError(
                f"The op is {Op(op).name.lower()}. This source merges by Ledger(), which takes only new "
                "rows. Use Upsert()."
            )
        return events.keys[index] if index in events.keys else self._keys.read(key)

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        blind = "It has no Kafka key, so a later change to its row could not be noticed."
        if self.context.letters.close(letter, blind if letter.key is None else ""):
            self.process(0, self.context.input.messages)
