"""join: the node of every join of two changing streams, and the operator of one that has only equalities.

Most inner joins run `joins/inner.py` instead, and other joins with a condition run `joins/ranges.py`.

Each side is an arrangement, under the join key. A change to one side is stored, and then paired with the
other side as that stands. The pairing goes on from a cursor, so one row that joins millions takes as many
commits as it needs. In an outer join, a key with no rows on one side acts as if it had a row of nulls there.
A semi or anti join sees only that stand-in of its right side, so it reads the left rows only when the first
right row comes or the last one goes.

Rows are found by their digest, so all those under one key have one version a side, which is stored with the
key's sizes. A key of other versions is rewritten before it is changed.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, ClassVar, TypeAlias

import msgspec

from pipeline.data.batch import DIGEST_BYTES, Batch, digest
from pipeline.data.columns import consolidate
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.joins.band import Band
from pipeline.dataflow.joins.condition import Condition, fields_read
from pipeline.dataflow.joins.inner import InnerJoin
from pipeline.dataflow.joins.packs import first_row
from pipeline.dataflow.joins.pairs import (
    ABSENT,
    MOST_BYTES,
    Listed,
    Pairs,
    Pending,
    Rows,
    dump_changes,
    halves,
    is_too_large,
)
from pipeline.dataflow.joins.ranges import RangeJoin, freed_sides
from pipeline.dataflow.joins.runs import PLACE_BYTES
from pipeline.dataflow.joins.shape import LEFT, RIGHT, SIDE_NAMES, On, Shape
from pipeline.dataflow.joins.sorted_sides import ROWS, side_tables
from pipeline.dataflow.node import Node, Pin, Requirement, StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.state.arrangement import WEIGHT_ROW, Arrangement
from pipeline.dataflow.state.backlog import Backlog
from pipeline.dataflow.state.tables import JOIN_SIDES, JOIN_SIZES
from pipeline.expr.tree import Expr
from pipeline.metrics import CounterMetric

_NEGATIVE, _VERSIONS = 2, 3  # in a key's sizes, after each side's live rows

Change: TypeAlias = tuple[bytes, int, Rows, bytes | None]
"""A key, a side and its rows. Once they are stored, also the other side's next entry to pair."""

_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


@dataclass(frozen=True, eq=False)
class JoinNode(Node):
    shape: Shape
    band: Band | None
    where: Condition | None

    kind = "join"
    unordered: ClassVar = {"on": "on"}

    @classmethod
    def of(
        cls,
        name: str,
        type_name: str,
        inputs: tuple[Node, Node],
        on: On,
        how: str,
        prefix: str,
        *,
        where: Expr | None = None,
        band: Band | None = None,
        nulls_equal: Collection[str] = (),
        keep: Collection[str] = (),
    ) -> "JoinNode":
        """With nothing in `on`, one task has every row. `Shape` says what `nulls_equal` and `keep` are."""
        sides = inputs[LEFT].properties, inputs[RIGHT].properties
        shape = Shape.of(name, sides, on, how, prefix, nulls_equal, keep)
        condition = Condition.of(shape, where)
        if band:
            band.check(shape)
        elif condition:
            band, condition = condition.split(shape)
        limited = shape.timed_by is not None and freed_sides(shape, band)[shape.timed_by]
        made = shape.output(type_name, plain=not (band or condition), limited=limited)
        return cls(name, inputs, made, shape, band, condition)

    def with_compact_state(self) -> Node:
        shape, band = self.shape, self.band
        fits = (
            shape.how == "inner"
            and not any(freed_sides(shape, band))
            and (not band or band.is_counted(shape))
        )
        return replace(self, compact=True) if fits else self

    @property
    def _plain(self) -> bool:
        return not (self.band or self.where or self.compact)

    def requirements(self) -> Sequence[Requirement]:
        return self.shape.requirements(frees=any(freed_sides(self.shape, self.band)))

    def tables(self) -> Sequence[StateTable]:
        if self.compact:
            return side_tables(self.shape, ["rows"] * 2, partial(first_row, PLACE_BYTES if self.band else 0))
        if not self._plain:
            return side_tables(
                self.shape, [None if freed else "rows" for freed in freed_sides(self.shape, self.band)]
            )
        return [
            StateTable(
                prefix, f"every row of its {name} side", "rows", input.type, WEIGHT_ROW.row, by_bytes=True
            )
            for prefix, name, input in zip(JOIN_SIDES, SIDE_NAMES, self.inputs, strict=True)
        ]

    @property
    def lists_from(self) -> Sequence[bytes]:
        if self._plain:
            return [JOIN_SIZES, *JOIN_SIDES]
        return () if any(freed_sides(self.shape, self.band)) else ROWS

    def reads(self, wanted: frozenset[str]) -> Sequence[frozenset[str] | None]:
        return list(map(frozenset.union, self.shape.reads(wanted), fields_read(self.band, self.where)))

    def _match(self) -> list[str]:
        match = [self.band.spelled(self.shape)] if self.band else []
        return match + ([f"where {self.where.expr}"] if self.where else [])

    def summary(self) -> str:
        parts = self.shape.how, super().summary(), self.band, self.where and f"where {self.where.expr}"
        return ", ".join(map(str, filter(None, parts)))

    def cautions(self) -> list[str]:
        paired = self.shape.pairs or self.where
        crossed = paired and not (self.shape.on[LEFT] or self.band)
        if crossed and all(input.properties.key != () for input in self.inputs):
            cross = "it is a cross product: each row meets every row of the other side. Join on an equality"
            return [cross, *super().cautions()]
        return super().cautions()

    def signature(self, names: Names) -> Mapping[str, Any]:
        limited = any(freed_sides(self.shape, self.band))
        return self.shape.signature(*self._match(), *["with a lateness limit"] * limited)

    def pins(self) -> Iterable[Pin]:
        yield from self.shape.pins()
        for input, fields in zip(self.inputs, fields_read(self.band, self.where), strict=True):
            yield Pin(input.type, sorted(fields), f"compared in {self.name!r}")

    def code(self) -> Mapping[str, Sequence[object]]:
        return self.where.code() if self.where else {}

    def build(self, context: Context) -> Operator:
        if self._plain:
            return Join(context, self)
        return (InnerJoin if self.compact else RangeJoin)(context, self, self.shape, self.band, self.where)


class Join(Operator):
    def __init__(self, context: Context, node: JoinNode) -> None:
        super().__init__(context)
        shape, types = node.shape, [input.type for input in node.inputs]
        self._codecs, self._versions = list(map(context.codec, types)), [type.version for type in types]
        self._how, self._emits_pairs = shape.how, shape.pairs
        self._padded = [shape.shows_unmatched(RIGHT), shape.shows_unmatched(LEFT)]
        self._sides = Arrangement(context.store, WEIGHT_ROW)
        self._pending, self._pairs = Pending(shape, self._codecs), Pairs(shape, node.type, self._codecs)
        self._backlog: Backlog[list[Change]] = Backlog(context.store, context.name, self._load, dump_changes)

    @property
    def held(self) -> int:
        return self._pending.count

    @property
    def more(self) -> bool:
        return bool(self._backlog)

    def process(self, port: int, batch: Batch) -> None:
        self._pending.add(port, batch)

    def migrate(self, key: bytes, value: bytes) -> None:
        side, (weight, row) = JOIN_SIDES.index(key[:1]), WEIGHT_ROW.read(value)
        rows, codec = self._pending.sides[side].setdefault(key[1:-DIGEST_BYTES], {}), self._codecs[side]
        if row.startswith(codec.prefix):  # what was made from its bytes is retracted as it was made
            consolidate(rows, (row, codec.canonical(row)), (-weight, weight))

    def _load(self, piece: bytes) -> list[Change]:
        changes = msgspec.msgpack.decode(piece, type=list[Change])
        for _, side, rows, cursor in changes:
            if cursor is None:
                self._pending.renew(side, rows)
        return changes

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        self._backlog.append(self._pending.take(None))
        for changes in self._backlog.slices(budget):
            self._backlog.put_back(self._apply(changes, budget))
            self.emit(self._pairs.take(net=self._how not in ("inner", "left")))
        self._backlog.save()
        self.context.count(CounterMetric.UNMATCHED_RETRACTIONS, self._sides.take_unmatched())
        # A change on one side retracts the other's rows of any age, so nothing downstream may be freed.
        return least(inputs).without_horizon()

    def _apply(self, changes: list[Change], budget: Budget) -> list[Change]:
        """Returns what did not fit the slice."""
        store, pairs, nothing = self.context.store, self._pairs.weights, [0, 0, 0, *self._versions]
        slots, staged, room = [JOIN_SIZES + change[0] for change in changes], store.staged, budget.room
        work, rest = 0, []
        for at, (slot, found) in enumerate(zip(slots, store.read(slots), strict=True)):
            key, side, rows, cursor = changes[at]
            stored = staged.get(slot, found)  # a key may have several changes
            sizes = _decode(stored) if stored else list(nothing)
            if (left := room - max(work, len(pairs))) <= 0 or self._pairs.bytes > MOST_BYTES:
                rest = changes[at:]
                break
            if cursor is None:
                if sizes[_VERSIONS:] != self._versions:
                    rest = [*self._convert(key, sizes, left), *changes[at:]]
                    work += left
                elif len(rows) > 1 and is_too_large(rows, room):
                    rest = [*((key, side, part, None) for part in halves(rows)), *changes[at + 1 :]]
                else:
                    work += len(rows)
                    rows = self._store(key, side, rows, sizes)
                staged[slot] = None if sizes == nothing else _encode(sizes)
                if rest:
                    break
            if rows and (cursor := self._pair(key, side, rows, cursor, sizes, left)):
                rest = [(key, side, rows, cursor), *changes[at + 1 :]]
                break
        budget.spend(max(work, len(pairs), 1) - len(changes), self._pairs.bytes)
        return rest

    def _store(self, key: bytes, side: int, changes: Rows, sizes: list[int]) -> Rows:
        """Add changes to one side, and keep its size. Returns the change to the rows that are live."""
        prefix, live, had = JOIN_SIDES[side] + key, {}, bool(sizes[side])
        olds = self._sides.add([prefix + digest(row) for row in changes], changes.values(), changes)
        for old, (row, weight) in zip(olds, changes.items(), strict=True):
            new = old + weight
            sizes[side] += (new > 0) - (old > 0)
            if new < 0 or old < 0:
                sizes[_NEGATIVE] += (new < 0) - (old < 0)
                weight = max(new, 0) - max(old, 0)
            if weight:
                live[row] = weight
        if side == RIGHT and not self._emits_pairs:
            live = {}
        if had != bool(sizes[side]) and (self._padded[side] or (side == RIGHT and not self._emits_pairs)):
            live[ABSENT] = self._stand_in(side, sizes[side]) - self._stand_in(side, had)
        return live

    def _stand_in(self, side: int, size: int) -> int:
        """1 if, with this many rows, a side acts as if it had a row of nulls. A semi join's does if it has
        any.
        """
        return bool(size) * side if self._how == "semi" else self._padded[side] and not size

    def _pair(
        self, key: bytes, side: int, rows: Rows, cursor: bytes | None, sizes: list[int], room: int
    ) -> bytes | None:
        """Pair changed rows with the other side's, from the cursor on. Returns where to go on, or None."""
        pairs = self._pairs
        ours, theirs, weights = pairs.sides[side], pairs.sides[1 - side], pairs.weights
        if sizes[1 - side] and (self._emits_pairs or side == RIGHT):
            others: Iterable[tuple[bytes, int, bytes]] = self._sides.scan(JOIN_SIDES[1 - side] + key, cursor)
        elif self._how != "inner" and self._stand_in(1 - side, sizes[1 - side]):
            others = [(b"", 1, ABSENT)]
        else:
            return None
        size, end, left = sum(map(len, rows)), len(ours) + room, sizes[1 - side]
        for entry, weight, other in others:
            if len(ours) >= end or (pairs.bytes > MOST_BYTES and entry):
                return entry
            ours += rows
            theirs += [other] * len(rows)
            weights += rows.values() if weight == 1 else [weight * each for each in rows.values()]
            pairs.bytes += size + len(other) * len(rows)
            if not (left := left - 1):
                break
        return None

    def _convert(self, key: bytes, sizes: list[int], most: int) -> list[Change]:
        """Rewrite some of a key's rows. Returns retractions that were waiting, and may now meet their rows.

        Two rows may become one. A side has version 0 while it is half done.
        """
        side = next(side for side in (LEFT, RIGHT) if sizes[_VERSIONS + side] != self._versions[side])
        prefix, codec, store = JOIN_SIDES[side] + key, self._codecs[side], self.context.store
        place = JOIN_SIZES + key + b"\0"
        version, cursor = _decode(stored) if (stored := store.get(place)) else (0, None)
        cursor = cursor if version == self._versions[side] else None
        entries = list(islice(self._sides.entries(prefix, cursor), most + 1))
        cursor = entries.pop()[0] if len(entries) > most else None
        if cursor or stored:
            store.put(place, cursor and _encode((self._versions[side], cursor)))
        live: Rows = {}
        waiting: Rows = {}
        for slot, weight, row in entries:
            if not row.startswith(codec.prefix):
                self._sides.remove([slot])
                consolidate(live if weight > 0 else waiting, (codec.current(row),), (weight,))
                sizes[side if weight > 0 else _NEGATIVE] -= 1
        olds = self._sides.add([prefix + digest(row) for row in live], live.values(), live)
        sizes[side] += olds.count(0)
        sizes[_VERSIONS + side] = 0 if cursor else self._versions[side]
        return [(key, side, waiting, None)] if waiting else []

    def listing(self, cursor: bytes, count: int) -> tuple[Batch, bytes | None]:
        return self._pairs.listing(self._output, cursor, count)

    def _output(self, entry: bytes, partner: bytes) -> Iterator[Listed]:
        for side in (LEFT, RIGHT) if self._padded[LEFT] else (LEFT,):
            for slot, weight, row in self._sides.entries(JOIN_SIDES[side], max(entry, JOIN_SIDES[side])):
                key, weight = slot[1:-DIGEST_BYTES], max(weight, 0)
                size = _decode(self.context.store.get(JOIN_SIZES + key) or b"")[1 - side]
                if not (resume := partner if slot == entry else None):
                    left, right = (row, ABSENT) if side == LEFT else (ABSENT, row)
                    yield (slot, b""), left, right, weight * self._stand_in(1 - side, size)
                if side == LEFT and weight and size and self._emits_pairs:
                    for found, copies, other in self._sides.scan(JOIN_SIDES[RIGHT] + key, resume):
                        yield (slot, found), row, other, weight * copies
