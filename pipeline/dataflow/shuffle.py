"""How rows cross from one stage to the next. A record on a shuffle topic packs many changes from one task.

It may end with a mark, the writer's progress. Marks travel in band, behind the rows that they speak for, so a
watermark can never overtake them.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import accumulate, repeat
from operator import add
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from pipeline.data.batch import Batch
from pipeline.data.columns import consolidate_by
from pipeline.data.keys import murmur2_partitions
from pipeline.data.rows import RowCodec
from pipeline.data.types import RecordType
from pipeline.dataflow.aggregates.partials import EncodedPartials, Partials
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import Key
from pipeline.dataflow.state.tables import BEGINNING
from pipeline.durations import SECOND

FORMAT = 1
SHUFFLE_BYTES = 512 << 10
VOUCHING = "/read"
"""Ends a writer's name in a record whose mark has, for a watermark, the moment up to which the sources have
been read. The first release takes it for the mark of a stage that it does not wait for."""
T = TypeVar("T")


class ShuffleBatch(msgspec.Struct, array_like=True):
    format: int
    stage: str
    topic: str  # the writer's input, and with `offsets`, the origin of each row
    partition: int
    port: int  # which input of the node that it is for: a join's right side is 1
    rows: list[bytes] = []
    weights: list[int] = []
    offsets: list[int] = []
    partials: EncodedPartials | None = None
    mark: Progress | None = None


@dataclass(frozen=True)
class Destination:
    topic: str
    partitions: int
    port: int
    marked: bool  # whether anything downstream waits on event time
    wants_clocks: bool = False
    vouched: bool = False


class Exchange(ABC):
    """Both ends of a shuffle into one input of a node. This one takes whole rows."""

    can_be_local: ClassVar[bool] = True
    """Whether a record may be handed straight to a task on the same worker, and never be written."""

    def __init__(self, type: RecordType) -> None:
        self.type = type

    @abstractmethod
    def writer(self, context: Context, destination: Destination) -> "ShuffleWriter": ...

    def items(self, sent: ShuffleBatch) -> Sequence[Any] | Partials:
        """What a record holds. It can be taken in slices, and over several commits."""
        return sent.rows

    def batch(self, context: Context, codec: RowCodec, sent: ShuffleBatch, items: Any, start: int) -> Sized:
        """A slice of those items, from `start`, as the operator takes them."""
        end = start + len(items)
        if sent.offsets:
            context.input.sources = sent.topic, sent.partition, sent.offsets[start:end]
        return Batch.unpacked(codec, items, sent.weights[start:end], range(len(items)))

    def after(self, sent: ShuffleBatch, count: int) -> ShuffleBatch:
        """The record without its first `count` rows or partials. Only for one that `can_be_local`."""
        rest = {name: getattr(sent, name)[count:] for name in ("rows", "weights", "offsets")}
        return msgspec.structs.replace(sent, **rest, partials=sent.partials and sent.partials[count:])

    def packed_rows(self, sent: ShuffleBatch) -> list[bytes]:
        return sent.rows

    def progress(self, context: Context, combined: Progress) -> Progress:
        """The input's progress, from that of all the writers."""
        return combined


class ShuffleWriter(Operator):
    """The end of a stage. Subclasses collect changes, and `post` what they have at each flush."""

    def __init__(self, context: Context, destination: Destination) -> None:
        super().__init__(context)
        self.destination = destination
        self._posted: dict[int, list[ShuffleBatch]] = defaultdict(list)
        self._marked: Progress | None = None
        self._marked_at, self._vouched = 0, BEGINNING

    def post(self, partition: int, **content: Any) -> None:
        context = self.context
        sender = FORMAT, context.stage, context.input.topic, context.partition, self.destination.port
        self._posted[partition].append(ShuffleBatch(*sender, **content))

    def spread(self, keys: list[bytes], items: Sequence[T]) -> dict[int, list[T]]:
        """The items for each partition, placed by their keys."""
        spread: dict[int, list[T]] = defaultdict(list)
        for partition, item in zip(murmur2_partitions(keys, self.destination.partitions), items, strict=True):
            spread[partition].append(item)
        return spread

    def _vouch(self) -> None:
        input = self.context.input
        if input.settled and input.read_to > self._vouched:
            self._vouched = input.read_to
            for partition in range(self.destination.partitions):
                self.post(partition, mark=Progress(input.read_to))
                self._posted[partition][-1].stage += VOUCHING

    def _can_wait(self, progress: Progress) -> bool:
        """An idle stage's drift is marked twice a second at most. A leap is not drift, and goes at once."""
        marked = self._marked
        if marked is None or not progress.idle or marked[1:] != progress[1:]:
            return False
        just_marked = 0 < self.context.now - self._marked_at < SECOND // 2
        return just_marked and progress.watermark - marked.watermark < 2 * SECOND

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        progress, destination = least(inputs), self.destination
        if destination.marked and progress != self._marked and not self._can_wait(progress):
            self._marked, self._marked_at = progress, self.context.now
            for partition in range(destination.partitions):
                if not self._posted[partition]:
                    self.post(partition)
                self._posted[partition][-1].mark = progress
        if destination.vouched:
            self._vouch()
        self.context.send(
            (destination.topic, partition, None, msgspec.msgpack.encode(batch))
            for partition, batches in self._posted.items()
            for batch in batches
        )
        self._posted.clear()
        return progress


def cut(items: list[T], size: Callable[[T], int], key: Callable[[T], object]) -> Iterator[list[T]]:
    """Cut items into a record's worth each, if possible between keys, to keep a correction whole."""
    return (items[part] for part in _cuts(map(size, items), lambda at: key(items[at])))


def _cuts(sizes: Iterable[int], key: Callable[[int], object]) -> Iterator[slice]:
    before, start = list(accumulate(sizes, initial=0)), 0
    while start < (count := len(before) - 1):
        end = min(bisect_right(before, before[start] + SHUFFLE_BYTES), count)
        while end < count and before[end] - before[start] <= 4 * SHUFFLE_BYTES and key(end) == key(end - 1):
            end += 1
        yield slice(start, end)
        start = end


def spread_by(type: RecordType) -> tuple[str, ...]:
    """Fields that tell rows apart. Their bytes would not do: those change with the type's version."""
    return type.primary_key or ((type.time,) if type.time else ())


class RowExchange(Exchange):
    """Sends each row's net weight to the partition of its `fields`, or with None, of its bytes.

    Rows with a null there, or in those of them that are `strict`, may be dropped, or spread by other fields
    so as not to crowd one partition.
    """

    def __init__(
        self,
        type: RecordType,
        fields: Sequence[str] | None,
        nulls: Literal["keep", "drop", "spread"] = "keep",
        strict: Sequence[str] | None = None,
    ) -> None:
        super().__init__(type)
        self.fields, self.strict = fields, Key(type, (fields or ()) if strict is None else strict)
        self.nulls = nulls if any(type.fields[field].nullable for field in self.strict.fields) else "keep"

    def writer(self, context: Context, destination: Destination) -> ShuffleWriter:
        return RowWriter(context, destination, self)


class RowWriter(ShuffleWriter):
    def __init__(self, context: Context, destination: Destination, exchange: RowExchange) -> None:
        super().__init__(context, destination)
        type, self._nulls, self._strict = exchange.type, exchange.nulls, exchange.strict.fields
        self._codec = RowCodec(type)
        self._key = None if exchange.fields is None else Key(type, exchange.fields)
        self._spread = Key(type, spread_by(type)) if self._nulls == "spread" else None
        self._pending: dict[int, dict[bytes, int]] = {}  # each row's net weight, by partition

    @property
    def held(self) -> int:
        return sum(map(len, self._pending.values()))

    def _partitions(self, batch: Batch, packed: list[bytes]) -> list[int]:
        keys = packed if self._key is None else self._key.of(batch)
        if self._spread and not all(whole := self._whole(batch)):
            apart = self._spread.of(batch)
            keys = [
                key if is_whole else other for key, other, is_whole in zip(keys, apart, whole, strict=True)
            ]
        return murmur2_partitions(keys, self.destination.partitions)

    def _route(self, batch: Batch) -> tuple[list[int], list[bytes]]:
        packed = batch.pack(self._codec)
        return self._partitions(batch, packed), packed

    def _whole(self, batch: Batch) -> list[bool]:
        """Which rows have no null where it matters."""
        return [None not in each for each in zip(*map(batch.column, self._strict), strict=True)]

    def process(self, port: int, batch: Batch) -> None:
        if self._nulls == "drop" and not (batch := batch.where(self._whole(batch))):
            return
        for (partitions, packed), taken in self.attempt(self._route, batch):
            consolidate_by(self._pending, partitions, packed, taken.weights)

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        pending, self._pending = self._pending, {}
        for partition, net in pending.items():
            keys = rows = list(net)
            weights = list(net.values())
            if self._key is not None and min(weights, default=0) < 0:  # a correction's halves stay together
                keys = self._key.of(Batch.unpacked(self._codec, rows, weights))
                order = sorted(range(len(keys)), key=keys.__getitem__)
                keys, rows = list(map(keys.__getitem__, order)), list(map(rows.__getitem__, order))
                weights = list(map(weights.__getitem__, order))
            for part in _cuts(map(add, map(len, rows), repeat(8)), keys.__getitem__):
                self.post(partition, rows=rows[part], weights=weights[part])
        return super().flush(inputs, budget)
