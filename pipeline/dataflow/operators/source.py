"""source: decodes records, drops repeats, moves the clock, and merges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from pipeline.data.batch import Batch
from pipeline.data.captured import PostgresOutbox, PostgresTable
from pipeline.data.columns import longest
from pipeline.data.envelope import EPOCH_MARK
from pipeline.data.formats.choices import Format
from pipeline.data.keys import Placement
from pipeline.data.messages import MAX_ROW_BYTES, Message, log_times, value_sizes, values_of
from pipeline.data.rows import RowCodec
from pipeline.data.wire import ChangeDecoder, Changes, NewerVersion, SchemaConflict
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, PartitionHalted, Progress
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.letters import DeadLetter, describe
from pipeline.dataflow.node import Catalog, Node, Pin, Requirement, StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import typed
from pipeline.dataflow.sources.clock import Timing, doubt, event_times, half_times, highest_time, running_max
from pipeline.dataflow.sources.mergers import (
    CORRECT,
    DELETE,
    RETRACT,
    SKIP,
    SNAPSHOT_BEGIN,
    SNAPSHOT_END,
    WATERMARK,
    Arrivals,
    ChangelogMerger,
    UpsertMerger,
    build_merger,
    list_rows,
    merge_tables,
)
from pipeline.dataflow.sources.notices import Notices
from pipeline.dataflow.sources.strategies import Ledger, Merge, Snapshot, Upsert
from pipeline.dataflow.state import tables
from pipeline.dataflow.state.recent import RecentKeys
from pipeline.dataflow.state.tables import BEGINNING, END
from pipeline.durations import SECOND
from pipeline.errors import RowError
from pipeline.metrics import CounterMetric

if TYPE_CHECKING:
    from pipeline.dataflow.wiring import Wiring

_WAKING_SLACK = 120 * SECOND  # for the commit that announces a waking, and for skew between machines
_KEY_CHANGED = "The correction changes the primary key. Send a delete and an upsert."
_PLACE = "Its producer must place keys as Java does (in librdkafka, partitioner=murmur2_random)."


@dataclass(frozen=True, eq=False)
class SourceNode(Node):
    topic: str
    merge: Merge
    timing: Timing
    start: Literal["earliest", "latest"] | datetime
    dedupe: int | None
    external: bool
    format: Format | None
    capture: PostgresTable | PostgresOutbox | None = None

    kind = "source"

    @property
    def keyed(self) -> bool:
        """Whether its merge goes by primary key."""
        return isinstance(self.merge, Upsert | Snapshot | Ledger)

    @property
    def keeps_rows(self) -> bool:
        return isinstance(self.merge, Upsert | Snapshot)

    @property
    def partitioned_by(self) -> tuple[str, ...] | None:
        """A keyed merge refuses a record that is anywhere else."""
        return (self.type.partition_by or self.type.primary_key) if self.keyed else None

    @property
    def has_clock(self) -> bool:
        return True

    @property
    def lists_from(self) -> Sequence[bytes]:
        return [tables.ROWS] * (self.keeps_rows and self.format is None)

    def topic_in(self, names: Names) -> str:
        return self.topic if self.external else names.prefix + self.topic

    def requirements(self) -> Sequence[Requirement]:
        return ()

    def tables(self) -> Sequence[StateTable]:
        ids = [StateTable(tables.IDS, "recent envelope ids", None)] * (self.dedupe is not None)
        return [*merge_tables(self.merge, self.type), *ids]

    def signature(self, names: Names) -> Mapping[str, Any]:
        facts = {"merge": type(self.merge).__name__, "time": self.timing.field, "topic": self.topic_in(names)}
        keyed = {"key": typed(self.type, self.type.primary_key), "partition_by": self.type.partition_by}
        rows = {"rows": self.type.name} if self.keeps_rows else {}
        return {**facts, "type": self.type.name, **(keyed if self.keyed else {}), **rows}

    def pins(self) -> Iterable[Pin]:
        return [Pin(self.type, self.type.primary_key if self.keyed else (), f"the key of {self.name!r}")]

    def code(self) -> Mapping[str, Sequence[object]]:
        return {}

    def options(self) -> Mapping[str, object]:
        merging: dict[str, object] = {}
        if isinstance(self.merge, Snapshot):
            merging["compare"] = self.merge._compared()
        elif isinstance(self.merge, Ledger) and (span := self.merge._span()) is not None:
            merging["within"] = span
        if (format := self.format) is None:
            return merging
        given = {
            each.name: value
            for each in fields(format)
            if (value := getattr(format, each.name)) != each.default
        }
        return {"format": type(format).__name__, **given, **merging}

    def register(self, catalog: Catalog) -> None:
        catalog.sources.append(self)

    def wire(self, wiring: "Wiring", context: Context, inputs: Sequence[Sequence[Operator]]) -> Operator:
        return wiring.add(self.build(context), inputs, self.type)

    def build(self, context: Context) -> Operator:
        return Source(context, self, self.merge)


class SourceState(msgspec.Struct, array_like=True):
    clock: int = BEGINNING
    log_time: int = 0
    idle: bool = False
    risky_before: int = BEGINNING


class Source(Operator):
    """It takes the log's records themselves."""

    def __init__(self, context: Context, node: SourceNode, merge: Merge) -> None:
        super().__init__(context)
        self._node, self._partitions = node, context.deployment.partitions[context.input.topic]
        self._decoder = ChangeDecoder(node.type, context.deployment.history)
        self._placement = Placement(node.type)
        self._stored = context.codec(node.type)
        self._merger = build_merger(merge, self._stored, context.store, self)
        self._ids = RecentKeys(context.store, tables.IDS, tables.IDS_BY_AGE, node.dedupe)
        self._timing = node.timing
        if node.capture is not None and context.deployment.capturing:
            # A snapshot's rows come in any order, and silence is an outage. Only watermarks tell the time.
            self._timing = replace(node.timing, field=None, idle_after=None)
        self._state = state = context.load(SourceState)
        context.input.clock, context.input.risky_before = state.clock, state.risky_before
        self._heard(idle=state.idle and self._timing is node.timing)
        self._more = False
        self._arrivals = Arrivals([], [], [], [], {}, list)
        self._refused: dict[int, Exception] = {}
        self._notices = Notices(context)
        self.takes_misplaced = False
        """Whether it has the keys of all partitions in its store, as while a rebuild moves them."""
        self.misplaced_at = 0  # the Kafka timestamp of the last such record

    @property
    def more(self) -> bool:
        return self._more

    def _heard(self, *, idle: bool) -> None:
        input, after = self.context.input, self._timing.idle_after
        input.idle, input.idle_at = idle, None if idle or after is None else self.context.now + after

    def refuse(self, index: int, error: Exception) -> None:
        self._refused[index] = error
        self._skip(index, self.context.input.messages[index].key())

    def _skip(self, index: int, key: bytes | None = None) -> None:
        arrivals = self._arrivals
        if self._merger.keyed:
            arrivals.keys[index] = key
        arrivals.ops[index], arrivals.befores[index], arrivals.afters[index] = SKIP, None, None

    def count(self, counter: CounterMetric, amount: int = 1) -> None:
        self.context.count(counter, amount)

    def warn(self, index: int, text: str) -> None:
        self._notices.warn(index, text)

    def process(self, port: int, messages: Sequence[Message]) -> int:
        context = self.context
        if self._take_as_columns(messages):
            return 0
        changes = self._decode(values := values_of(messages))
        for index, error in sorted(changes.failures.items()):
            if isinstance(error, NewerVersion | SchemaConflict):
                raise PartitionHalted(context.input.origin(index), str(error))
        if isinstance(self._node.merge, Snapshot) and SNAPSHOT_END in changes.ops:
            # An end may delete more rows than a commit holds, so it is read alone, and until it is done.
            if len(messages) > 1:
                context.input.messages = first = messages[: changes.ops.index(SNAPSHOT_END) or 1]
                return len(messages) - len(first) + self.process(port, first)
            if not self._sweep(changes.controls[0][0]):
                return 1
        if context.input.admit and not context.input.redriving:
            if (count := context.input.admit(changes, messages)) == 0:
                context.input.budget.limit = 0
                return len(messages)
            if count < len(messages):
                context.input.messages = first = messages[:count]
                return len(messages) - count + self.process(port, first)
        keys: list[bytes | None] = [None] * len(values) if self._merger.keyed else []
        times = cache(self._log_times)
        self._arrivals = Arrivals(changes.ops, changes.befores, changes.afters, keys, changes.controls, times)
        for index, error in changes.failures.items():
            self.refuse(index, error)
        if longest(values) > MAX_ROW_BYTES:
            for index, value in enumerate(values):
                if value and len(value) > MAX_ROW_BYTES:
                    self.refuse(
                        index, RowError(f"The record has {len(value):,} bytes, over {MAX_ROW_BYTES:,}.")
                    )
        if self._merger.keyed:
            self._find_keys(changes)
        if self._node.dedupe is not None:
            self._drop_repeats(changes, values)
        if context.input.redriving:
            context.input.clocks = [context.input.clock]
        else:
            self._move_clock()
        batch = self._merger.merge(self._arrivals)
        self._write_letters()
        self.emit(batch)
        return 0

    def _take_as_columns(self, messages: Sequence[Message]) -> bool:
        """Does nothing, and returns False, if any record needs a look of its own."""
        input, node, merger = self.context.input, self._node, self._merger
        if node.dedupe is not None or node.format is not None or input.redriving:
            return False
        upserts, deletes = type(merger) is UpsertMerger, dict[int, bytes | None]()
        _, largest = value_sizes(messages)
        if (merger.keyed and (not upserts or self.context.watched)) or largest > MAX_ROW_BYTES:
            return False
        retractions = upserts or isinstance(merger, ChangelogMerger)
        rows = self._decoder.scan(messages, retractions=retractions, deletes=deletes if upserts else None)
        if not rows or (keyed := self._keyed(messages, rows, deletes) if upserts else ()) is None:
            return False
        if input.admit:  # which takes them all, since none is a control
            input.admit(Changes([], [], [], []), messages)
        highest = None if input.wants_clocks else highest_time(self._timing, messages, rows)
        self._advance(half_times(self._timing, rows, len(messages)) if highest is None else [highest], {})
        if keyed and isinstance(merger, UpsertMerger):
            rows = merger.replace(range(len(messages)), *keyed)
        self.context.succeeded()
        self.emit(rows)
        return True

    def _keyed(
        self, messages: Sequence[Message], rows: Batch, deletes: dict[int, bytes | None]
    ) -> tuple[list[Any], list[Any], list[Any]] | None:
        """Each record's key, its packed new row, and if it has none, the old row that it names.

        None if a row does not fit, or a key is missing, changed or misplaced.
        """
        try:
            news: list[Any] = list(rows.pack(self._stored, any_size=True))
        except RowError:
            return None
        found, homes = self._placement.place(rows, news, self._partitions)
        keys, origins, befores = list(found), rows.origins, [None] * len(messages)
        for at in reversed([at for at, weight in enumerate(rows.weights) if weight < 0]):
            if at + 1 == len(origins) or origins[at + 1] != origins[at]:
                befores[origins[at]], news[at] = self._stored.unpack(news[at]), None
            elif found[at] == found[at + 1]:
                del keys[at], news[at]
            else:
                return None
        for index, given in deletes.items():
            if (key := messages[index].key() if given is None else given) is None:
                return None
            try:
                homes.append(self._placement.partition_of_key(key, self._partitions))
            except (RowError, ValueError):
                return None
            keys.insert(index, key)
            news.insert(index, None)
        return (keys, news, befores) if homes.count(self.context.partition) == len(homes) else None

    def _sweep(self, snapshot: str) -> bool:
        """Returns whether every row that the snapshot lacks has been deleted."""
        input, done = self.context.input, False
        input.clocks = [input.clock]
        for count in input.budget.slices():
            gone, done = self._merger.sweep(snapshot, count)
            input.budget.spend(size=sum(map(len, gone)))
            self.emit(Batch(self._stored.unpack_many(gone), [-1] * len(gone), [0] * len(gone)))
            if done:
                break
        return done

    def _decode(self, values: list[bytes | None]) -> Changes:
        return self._decoder.decode(values, ids=self._node.dedupe is not None)

    def _log_times(self) -> list[int]:
        times = running_max(self._state.log_time, log_times(self.context.input.messages))[1:]
        self._state.log_time = times[-1]
        return times

    def _drop_repeats(self, changes: Changes, values: list[bytes | None]) -> None:
        times = self._arrivals.log_times()
        # Controls are left alone: they are harmless twice, and a snapshot's end has the id of its begin.
        indexes = [
            index
            for index, op in enumerate(changes.ops)
            if SKIP < op < SNAPSHOT_BEGIN and values[index] is not None
        ]
        ids: list[Any] = changes.ids or []
        new = self._ids.admit([ids[index].encode() for index in indexes], [times[index] for index in indexes])
        for index, is_new in zip(indexes, new, strict=True):
            if not is_new:
                self._skip(index)
        self.count(CounterMetric.DUPLICATES, new.count(False))

    def _find_keys(self, changes: Changes) -> None:
        """Fill in each record's primary key, and refuse those that belong to another partition."""
        arrivals, placement, partitions = self._arrivals, self._placement, self._partitions
        rows, ops, here = changes.afters, arrivals.ops, self.context.partition
        if RETRACT in ops:
            rows = [old if new is None else new for old, new in zip(changes.befores, rows, strict=True)]
        bare = [index for index, row in enumerate(rows) if row is None]
        present = [row for row in rows if row is not None] if bare else rows
        keys: list[Any] = placement.keys(present)
        homes = placement.partitions(present, keys, partitions)
        for index in bare:
            keys.insert(index, arrivals.keys[index])
            homes.insert(index, here)
        arrivals.keys[:] = keys
        for index in bare:
            if ops[index] == DELETE:
                arrivals.keys[index] = key = changes.keys.get(index, self.context.input.messages[index].key())
                try:
                    if key is None:
                        raise RowError("A null value deletes a key, and this record has no key.")
                    homes[index] = placement.partition_of_key(key, partitions)
                except (RowError, ValueError) as error:
                    self.refuse(index, error)
        if CORRECT in ops:
            corrected = [index for index, op in enumerate(ops) if op == CORRECT]
            old_keys = placement.keys([arrivals.befores[index] for index in corrected])
            for index, key in zip(corrected, old_keys, strict=True):
                if key != keys[index]:
                    self.refuse(index, RowError(_KEY_CHANGED))
        for index, home in enumerate(homes if homes.count(here) < len(homes) else ()):
            if home != here and self.takes_misplaced:
                self.misplaced_at = max(self.misplaced_at, self.context.input.messages[index].timestamp()[1])
            elif home != here:
                self.refuse(index, RowError(f"Its key belongs on partition {home} of {partitions}. {_PLACE}"))

    def _move_clock(self) -> None:
        arrivals = self._arrivals
        marks = {at for at, (id, _) in arrivals.controls.items() if id.startswith(EPOCH_MARK)}
        if len(marks) < len(arrivals.ops):  # they come to every partition, and must not keep one from idling
            controls = arrivals.controls.items()
            published = {at: time for at, (_, time) in controls if arrivals.ops[at] == WATERMARK}
            self._advance(event_times(self._timing, arrivals.afters), published)

    def _advance(self, times: list[int], watermarks: Mapping[int, int]) -> None:
        """Move the clock by each record's event time. A published watermark is always believed."""
        context, state, timing, input = self.context, self._state, self._timing, self.context.input
        if input.idle:
            state.risky_before = input.risky_before = context.now + timing.max_ahead + _WAKING_SLACK
        self._heard(idle=False)
        self.count(CounterMetric.FUTURE_EVENTS, doubt(timing, input.messages, times))
        for index, time in watermarks.items():
            times[index] = time
        input.clocks = running_max(state.clock, times) if input.wants_clocks else ()
        state.clock = input.clock = max(state.clock, max(times))

    def _write_letters(self) -> None:
        """In log order, so that runs of failures count rightly, and a later change overtakes a letter."""
        context, keys, refused = self.context, self._arrivals.keys, self._refused
        watching = not context.input.redriving and context.watched
        for index, message in enumerate(context.input.messages if refused or watching else ()):
            key = keys[index] if keys else None
            if index in refused:
                content = {"kind": "record", "key": message.key(), "value": message.value(), "watch": key}
                context.failed(index, describe(refused[index]), **content)
            else:
                context.succeeded()
                if key is not None:
                    context.overtake(key)
        if not refused:
            context.succeeded()
        refused.clear()

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        blind = self._merger.keyed and letter.key is None
        refusal = "It has no Kafka key, so a later change to its row could not be noticed." if blind else ""
        if self.context.letters.close(letter, refusal):
            self.process(0, self.context.input.messages)

    def listing(self, cursor: bytes, count: int) -> tuple[Batch, bytes | None]:
        return list_rows(self.context.store, self._stored, cursor, count)

    def migrate(self, key: bytes, value: bytes) -> None:
        self.context.store.put(key, self._stored.current(value))

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        state, input = self._state, self.context.input
        self._ids.forget(state.log_time, budget)
        self._more = self._merger.flush(state.log_time, budget) or self._ids.expiries.more
        state.idle = input.idle
        self.context.save(state)
        if input.ended:
            return Progress(END)
        return Progress(max(state.clock - self._node.timing.watermark_delay, BEGINNING), idle=state.idle)
