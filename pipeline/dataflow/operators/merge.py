"""The merge of a source in an external format. The shuffle to it, unlike the others, keeps changes in order.

Upserts do not add up as weights do, so nothing is consolidated. Each change takes along its offset and its
source partition's clock: dead letters name the source, and lateness is judged as it would have been there.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from pipeline.data.batch import Batch, pack_checked
from pipeline.data.formats.decoding import RowDecoder
from pipeline.data.keys import murmur2_partitions
from pipeline.data.rows import RowCodec
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.letters import DeadLetter, describe
from pipeline.dataflow.node import Node, Pin, Requirement, StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.shuffle import Destination, Exchange, ShuffleBatch, ShuffleWriter, cut
from pipeline.dataflow.sources.clock import running_max
from pipeline.dataflow.sources.mergers import (
    DELETE,
    SKIP,
    UPSERT,
    Arrivals,
    build_merger,
    list_rows,
    merge_tables,
)
from pipeline.dataflow.sources.notices import Notices
from pipeline.dataflow.sources.old_rows import StoredRows
from pipeline.dataflow.sources.strategies import Merge
from pipeline.dataflow.state import tables
from pipeline.dataflow.state.store import prefix_end
from pipeline.dataflow.state.tables import BEGINNING
from pipeline.errors import RowError
from pipeline.metrics import CounterMetric

if TYPE_CHECKING:
    from pipeline.dataflow.operators.external_source import ExternalSourceNode

RECORD, TRUNCATE = 100, 101
"""Beside UPSERT and DELETE: a record that the merge must decode for itself, and the loss of every row."""

Entry: TypeAlias = tuple[int, bytes, bytes | None, bytes | None, int, int, int]
"""The op, the primary key, a packed row or a RECORD's value, a RECORD's Kafka key, then the offset, the clock
and Kafka's time at the source. A shuffle batch's one "row" is a list of these. This is a stored format.

A DELETE may have its old row. A DELETE or an UPSERT may have a Clue in place of the Kafka key. A release that
knows of neither passes them over."""

_open = msgspec.msgpack.Decoder(list[Entry]).decode


def entries_in(sent: ShuffleBatch) -> list[Entry]:
    return [entry for load in sent.rows for entry in _open(load)]


def _size(entry: Entry) -> int:
    return len(entry[1]) + len(entry[2] or b"") + len(entry[3] or b"") + 40


@dataclass(frozen=True, eq=False)
class MergeNode(Node):
    source: "ExternalSourceNode"

    kind = "merge"

    @property
    def partitioned_by(self) -> tuple[str, ...]:
        return self.type.primary_key

    @property
    def has_clock(self) -> bool:
        return True

    @property
    def lists_from(self) -> Sequence[bytes]:
        return [tables.ROWS] * self.source.keeps_rows

    def requirements(self) -> Sequence[Requirement]:
        return [Requirement(exchange=_InOrder(self.type), clustered_by=None, watermark="passes")]

    def tables(self) -> Sequence[StateTable]:
        return merge_tables(self.source.merge, self.type)

    def signature(self, names: Names) -> Mapping[str, Any]:
        """The source's has all that there is."""
        return {}

    def pins(self) -> Iterable[Pin]:
        return ()

    def code(self) -> Mapping[str, Sequence[object]]:
        return {}

    def build(self, context: Context) -> Operator:
        return Merging(context, self.source.merge, self.source.decoder(context.deployment))


class _InOrder(Exchange):
    # A generation that starts from a live merge's state copies that first, and its source's later. It finds
    # the changes in between only in the shuffle.
    can_be_local = False

    def writer(self, context: Context, destination: Destination) -> ShuffleWriter:
        return _Writer(context, destination)

    def items(self, sent: ShuffleBatch) -> list[Entry]:
        return entries_in(sent)

    def batch(self, context: Context, codec: RowCodec, sent: ShuffleBatch, items: Any, start: int) -> Any:
        context.input.sources = sent.topic, sent.partition, [entry[4] for entry in items]
        return items

    def packed_rows(self, sent: ShuffleBatch) -> list[bytes]:
        return [row for op, _, row, *_ in self.items(sent) if op == UPSERT and row]

    def progress(self, context: Context, combined: Progress) -> Progress:
        """The task gets the slowest clock of the source's partitions, which a lateness limit counts from."""
        context.input.clock = combined.horizon
        return combined._replace(horizon=BEGINNING)


class _Writer(ShuffleWriter):
    def __init__(self, context: Context, destination: Destination) -> None:
        super().__init__(context, destination)
        self._pending: dict[int, list[Entry]] = defaultdict(list)

    @property
    def held(self) -> int:
        return sum(map(len, self._pending.values()))

    def process(self, port: int, entries: list[Entry]) -> None:
        count = self.destination.partitions
        for home, entry in zip(murmur2_partitions([e[1] for e in entries], count), entries, strict=True):
            for partition in range(count) if entry[0] == TRUNCATE else (home,):
                self._pending[partition].append(entry)

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        for partition, entries in self._pending.items():
            for load in cut(entries, _size, id):
                self.post(partition, rows=[msgspec.msgpack.encode(load)])
        self._pending.clear()
        progress = least(inputs)
        # Clocks are combined as horizons are, so that is how this one travels.
        marked = (
            progress._replace(horizon=self.context.input.clock) if self.destination.wants_clocks else progress
        )
        super().flush([marked], budget)
        return progress


class _State(msgspec.Struct, array_like=True):
    log_time: int = 0


class Merging(Operator):
    def __init__(self, context: Context, merge: Merge, decoder: RowDecoder) -> None:
        super().__init__(context)
        self._decoder, self._type = decoder, decoder.type
        self._codec = context.codec(decoder.type)
        self._merger = build_merger(merge, self._codec, context.store, self)
        self._state = context.load(_State)
        self._arrivals = Arrivals([], [], [], [], {}, list)
        self._refused: dict[int, Exception] = {}
        self._notices, self._more = Notices(context), False
        self._stored = StoredRows(context.store, self, decoder, self._codec)

    def refuse(self, index: int, error: Exception) -> None:
        self._refused[index] = error
        self._arrivals.ops[index], self._arrivals.afters[index] = SKIP, None

    def count(self, counter: CounterMetric, amount: int = 1) -> None:
        self.context.count(counter, amount)

    def warn(self, index: int, text: str) -> None:
        self._notices.warn(index, text)

    @property
    def more(self) -> bool:
        return self._more

    def process(self, port: int, entries: list[Entry]) -> int:
        """A truncate may delete more rows than a commit holds, so it is taken alone, and until it is done."""
        input, ops = self.context.input, [entry[0] for entry in entries]
        run, clock = entries[: (ops.index(TRUNCATE) or 1) if TRUNCATE in ops else None], input.clock
        input.clocks, input.log_times = [entry[5] for entry in run], lambda index: entries[index][6]
        input.clock = max(input.clocks)
        if ops[0] != TRUNCATE:
            self.emit(self._merge(run))
        elif not self._truncate():
            run = []
        input.clock = clock
        return len(entries) - len(run)

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        primary = self.context.letters.watch_of(letter.id) or b""
        if self.context.letters.close(letter):
            self.emit(self._merge([(RECORD, primary, letter.value, letter.key, letter.offset, 0, 0)]))

    def listing(self, cursor: bytes, count: int) -> tuple[Batch, bytes | None]:
        return list_rows(self.context.store, self._codec, cursor, count)

    def migrate(self, key: bytes, value: bytes) -> None:
        self.context.store.put(key, self._codec.current(value))

    def _truncate(self) -> bool:
        """Returns whether no row is left."""
        context, store, budget = self.context, self.context.store, self.context.input.budget
        for key in list(context.watched):
            context.overtake(key)
        for table in tables.OVERWRITTEN, tables.ROWS:
            start, counts = table, budget.slices()
            while first := next(store.scan(start, prefix_end(table)), None):
                if not (count := next(counts, 0)):
                    return False
                entries = dict(islice(store.scan(first[0], prefix_end(table)), count))
                store.staged.update(dict.fromkeys(entries))
                budget.spend(size=sum(map(len, entries.values())))
                rows = self._codec.unpack_many(entries.values() if table == tables.ROWS else ())
                start = max(entries)
                self.emit(Batch(rows, [-1] * len(rows), [0] * len(rows)))
        return True

    def _merge(self, run: list[Entry]) -> Batch:
        rows = iter(self._codec.unpack_many([entry[2] or b"" for entry in run if entry[0] == UPSERT]))
        times = running_max(self._state.log_time, [entry[6] for entry in run])[1:]
        self._state.log_time = times[-1]
        self._arrivals = arrivals = Arrivals(
            [entry[0] for entry in run],
            [None] * len(run),
            [next(rows) if entry[0] == UPSERT else None for entry in run],
            [entry[1] for entry in run],
            {},
            lambda: times,
        )
        if RECORD in arrivals.ops:
            self._finish(run, self._decode(run))
        if clued := {at: entry for at, entry in enumerate(run) if entry[3] and entry[0] != RECORD}:
            self._stored.check(arrivals, clued)
        halves = self._merger.merge(arrivals)
        self._write_letters(run)
        return halves

    def _decode(self, run: list[Entry]) -> dict[int, dict[str, Any]]:
        """Decode the records that came whole. Returns those that lack some fields."""
        arrivals, unfinished = self._arrivals, {}
        indexes = [index for index, entry in enumerate(run) if entry[0] == RECORD]
        events = self._decoder.decode([run[at][2] for at in indexes], [run[at][3] for at in indexes])
        for at, index in enumerate(indexes):
            row = events.afters[at]
            key = events.keys.get(at) if row is None else self._decoder.key_of(row)
            arrivals.ops[index], arrivals.afters[index] = events.ops[at], row
            if at in events.failures:
                self.refuse(index, events.failures[at])
            elif key != run[index][1]:
                self.refuse(
                    index, RowError("Its primary key is no longer read as it was when it first came.")
                )
            elif at in events.unfinished:
                unfinished[index] = events.unfinished[at]
        return unfinished

    def _finish(self, run: list[Entry], unfinished: dict[int, dict[str, Any]]) -> None:
        """Take the fields that were not sent from the row as it stands just before each change."""
        context, arrivals = self.context, self._arrivals
        keys = {run[index][1] for index in unfinished}
        stored = context.store.get_many([tables.ROWS + key for key in keys])
        latest = {slot[1:]: packed and self._codec.unpack(packed) for slot, packed in stored.items()}
        behind = set() if context.input.redriving else {k for k in keys if k in context.watched}
        for index, (_, key, *_) in enumerate(run):
            if key not in keys:
                continue
            if index in unfinished:
                try:
                    arrivals.afters[index] = self._filled(unfinished[index], latest[key], key in behind)
                except Exception as error:  # the type's own __post_init__ may raise anything
                    self.refuse(index, error)
            if arrivals.ops[index] == SKIP:
                behind.add(key)
            else:
                behind.discard(key)
                latest[key] = None if arrivals.ops[index] == DELETE else arrivals.afters[index]

    def _filled(self, sent: dict[str, Any], old: Any, behind: bool) -> Any:
        unsent = [name for name in self._type.fields if name not in sent]
        problem = f"Debezium did not send {', '.join(unsent)}, which had not changed, and"
        if behind:
            raise RowError(f"{problem} an earlier change to the row is a dead letter. Redrive them in order.")
        if old is None:
            raise RowError(
                f"{problem} no earlier row has this key. Have the connector snapshot the table, or give the "
                "table REPLICA IDENTITY FULL."
            )
        row = self._type.cls(**sent, **{name: getattr(old, name) for name in unsent})
        return self._codec.unpack(pack_checked(self._codec, [row])[0])

    def _write_letters(self, run: list[Entry]) -> None:
        context, refused = self.context, self._refused
        watching = not context.input.redriving and context.watched
        for index, (_, primary, value, key, *_) in enumerate(run if refused or watching else ()):
            if index in refused:
                error = describe(refused[index])
                context.failed(index, error, kind="record", key=key, value=value, watch=primary)
            elif not context.input.redriving:
                context.succeeded()
                context.overtake(primary)
        if not refused:
            context.succeeded()
        refused.clear()

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        self._more = self._merger.flush(self._state.log_time, budget)
        self.context.save(self._state)
        return least(inputs)
