"""join_asof: each left row with the last right row of its key that does not come after it.

Both sides are sorted within a key. A left change is one seek backwards. A right change pairs anew the left
rows from its place up to the next right row. Behind the horizon only each key's last right row is kept.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

import msgspec

from pipeline.data.batch import Batch, digest
from pipeline.data.ordered import turned
from pipeline.dataflow.budget import ROW_BYTES, SLICE
from pipeline.dataflow.context import Context
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.joins.band import NULL, Band, time_place
from pipeline.dataflow.joins.pairs import ABSENT, Listed
from pipeline.dataflow.joins.shape import LEFT, RIGHT, On, Shape, check_how
from pipeline.dataflow.joins.sorted_sides import DUE, ROWS, Entry, SortedSides, all_of, side_tables
from pipeline.dataflow.node import Node, Pin, Requirement, StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import Key
from pipeline.dataflow.state.store import prefix_end
from pipeline.dataflow.state.tables import BEGINNING
from pipeline.durations import to_micros

_TIE_BREAK_BYTES = 256
_NEVER = b"\xff"


@dataclass(frozen=True, eq=False)
class AsofNode(Node):
    shape: Shape
    band: Band
    ends: str | None

    kind = "join_asof"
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
        order: tuple[str, str, str] | None = None,
        keep: Collection[str] = (),
        ends: str | None = None,
    ) -> "AsofNode":
        """`order` is a left field, a comparison and a right field; by default the two times, with >=.

        `ends` is a field of the right's, with the time from which a row matches no more. It is not emitted.
        """
        check_how(name, how, ("inner", "left"))
        shape = Shape.of(
            name, (inputs[LEFT].properties, inputs[RIGHT].properties), on, how, prefix, keep=keep
        )
        shape = replace(shape, dropped=(ends,) if ends else ())
        band = (
            Band.comparing(*order)
            if order
            else Band.between_times(shape.inputs, f"`join_asof` {name!r}", None, 0)
        )
        band.check(shape)
        made = shape.output(type_name, to_one=True, limited=band.low is None and band.meets_horizons(shape))
        return cls(name, inputs, made, shape, band, ends)

    @property
    def tie_break(self) -> list[str]:
        """Of right rows in one place, the greatest in these fields wins."""
        right = self.inputs[RIGHT].properties
        fields = dict.fromkeys([*(right.key or ()), *self.shape.dropped, *right.type.fields])
        fixed = {*self.shape.on[RIGHT], self.band.right}
        return [field for field in fields if field not in fixed and right.type.fields[field].scalar]

    def requirements(self) -> Sequence[Requirement]:
        return self.shape.requirements(frees=self.properties.limited)

    def tables(self) -> Sequence[StateTable]:
        return side_tables(self.shape, (None, "keys") if self.properties.limited else ("rows", "rows"))

    @property
    def lists_from(self) -> Sequence[bytes]:
        return () if self.properties.limited else ROWS

    def reads(self, wanted: frozenset[str]) -> Sequence[frozenset[str] | None]:
        """Any field of the right's may break a tie."""
        return [self.shape.reads(wanted)[LEFT] | {self.band.left}, None]

    def signature(self, names: Names) -> Mapping[str, Any]:
        facts = {"ends": self.ends, "ties by": self.inputs[RIGHT].properties.key}
        return (
            self.shape.signature(self.band.spelled(self.shape))
            | facts
            | {"lateness limit": self.properties.limited}
        )

    def pins(self) -> Iterable[Pin]:
        yield from self.shape.pins()
        for input, field in zip(self.inputs, self.band.fields, strict=True):
            yield Pin(input.type, [field], f"compared in {self.name!r}")

    def code(self) -> Mapping[str, Sequence[object]]:
        return {}

    def build(self, context: Context) -> Operator:
        return AsofJoin(context, self)


class _Walk(msgspec.Struct, array_like=True):
    """The left rows in a range change partners. Each partner comes with the slot at which it ends."""

    cursor: bytes
    stop: bytes
    old: tuple[bytes, bytes]
    new: tuple[bytes, bytes]


class AsofJoin(SortedSides[_Walk]):
    """For the first right row that does not come before, places are inverted."""

    def __init__(self, context: Context, node: AsofNode) -> None:
        band = node.band
        super().__init__(context, node, node.shape, band, [node.properties.limited] * 2, _Walk)
        self._inverted, self._strict = band.low is not None, band.low_open or band.high_open
        self._ties = Key(node.inputs[RIGHT].type, node.tie_break)
        self._ends, self._outer = node.ends, node.shape.how == "left"

    def freed_before(self, side: int) -> int:
        return min(self.state.horizons)

    def output_horizon(self) -> int:
        return self.freed_before(LEFT) if self.frees[LEFT] else BEGINNING

    def places(self, side: int, rows: list[Any]) -> list[bytes]:
        places = super().places(side, rows)
        return turned(places, descending=True) if self._inverted else places

    def slots(
        self, side: int, key: bytes, places: list[bytes], rows: list[Any], packed: list[bytes]
    ) -> list[bytes]:
        if side == LEFT:
            return super().slots(side, key, places, rows, packed)
        return [
            ROWS[RIGHT] + key + place + tie[:_TIE_BREAK_BYTES] + digest(row)
            for place, tie, row in zip(places, self._ties.encode(rows), packed, strict=True)
        ]

    def _end(self, row: Any) -> int | None:
        return to_micros(end) if self._ends and (end := getattr(row, self._ends)) else None

    def admits(self, side: int, half: Batch) -> bool:
        """An old right row may still be the last of its key, and so the partner of every row to come."""
        if side == LEFT:
            return super().admits(side, half)
        if self._ends is None or (
            half.weights[0] > 0 and (self._end(half.rows[0]) or BEGINNING) < self.freed_before(LEFT)
        ):
            self.send_late(side, half, "the rows before that keep the partners that they had")
        return True

    def _partners(
        self, key: bytes, places: Iterable[bytes], *, strict: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        """The last right row up to each place, and the left slot at which it ends.

        Places must fall, so that one seek serves all those that share a partner.
        """
        prefix, found, partner = ROWS[RIGHT] + key, _NEVER, (ABSENT, _NEVER)
        for place in places:
            if found >= (stop := prefix + place if strict else prefix_end(prefix + place)):
                entries = self.entries(prefix + b"\1", stop, reverse=True)
                found, row = next(
                    ((slot, row) for slot, weight, _, row in entries if weight > 0), (b"", ABSENT)
                )
                end = self._end(self.codecs[RIGHT].unpack(row)) if row and self._ends else None
                partner = row, _NEVER if end is None else ROWS[LEFT] + key + time_place(end)
            yield partner

    def _partner(self, key: bytes, place: bytes, *, strict: bool) -> tuple[bytes, bytes]:
        return next(self._partners(key, [place], strict=strict))

    def _shown(self, slot: bytes, partner: tuple[bytes, bytes], weight: int) -> tuple[bytes, int]:
        other = partner[0] if slot < partner[1] else ABSENT
        return other, weight if other or self._outer else 0

    def begin(self, side: int, key: bytes, rows: dict[bytes, int]) -> list[_Walk]:
        packed = list(rows)
        unpacked = self.codecs[side].unpack_many(packed)
        places = self.places(side, unpacked)
        changes = list(
            zip(self.slots(side, key, places, unpacked, packed), places, packed, rows.values(), strict=True)
        )
        if side == RIGHT:
            return self._change_right(key, changes)
        changes.sort()
        live = self._store(LEFT, changes)
        partners = list(self._partners(key, [each[1] for each in reversed(changes)], strict=self._strict))
        for (slot, _, row, _), change, partner in zip(changes, live, reversed(partners), strict=True):
            self.pairs.add(LEFT, row, *self._shown(slot, partner, change))
        return []

    def _store(self, side: int, changes: list[tuple[bytes, bytes, bytes, int]]) -> list[int]:
        """Returns the change in each row's live copies."""
        live = []
        for (slot, place, row, weight), old in zip(
            changes, self.read([each[0] for each in changes]), strict=True
        ):
            self.write(side, slot, place, old, (old[0] + weight, 0, row))
            live.append(max(old[0] + weight, 0) - max(old[0], 0))
        return live

    def _first_left(self, key: bytes, place: bytes) -> bytes:
        """Where the left rows begin that a right row at this place can match."""
        return prefix_end(ROWS[LEFT] + key + place) if self._strict else ROWS[LEFT] + key + place

    def _change_right(self, key: bytes, changes: list[tuple[bytes, bytes, bytes, int]]) -> list[_Walk]:
        places, end = sorted({each[1] for each in changes} - {NULL}), prefix_end(ROWS[LEFT] + key)
        # Most often the change is newer than every left row.
        last, _ = next(self.store.scan(ROWS[LEFT] + key, end, reverse=True), (b"", b""))
        places = [place for place in places if self._first_left(key, place) <= last]
        olds = [self._partner(key, place, strict=False) for place in places]
        self._store(RIGHT, changes)
        starts, walks = [*(self._first_left(key, place) for place in places), end], []
        for at, (place, old) in enumerate(zip(places, olds, strict=True)):
            if (new := self._partner(key, place, strict=False)) != old:
                start = (
                    max(starts[at], min(old[1], new[1])) if self._look_alike(old[0], new[0]) else starts[at]
                )
                walks.append(_Walk(start, min(starts[at + 1], self._next_right(key, place) or end), old, new))
        return walks

    def _next_right(self, key: bytes, place: bytes) -> bytes | None:
        """Where the left rows begin that a later right row matches."""
        prefix = ROWS[RIGHT] + key
        for _, weight, _, row in self.entries(prefix_end(prefix + place), prefix_end(prefix)):
            if weight > 0:
                return self._first_left(key, self.places(RIGHT, [self.codecs[RIGHT].unpack(row)])[0])
        return None

    def _look_alike(self, one: bytes, other: bytes) -> bool:
        """Whether two right rows differ only in their version, or in when they end."""
        if not (one and other):
            return False
        codec, blank = self.codecs[RIGHT], dict.fromkeys([self._ends] if self._ends else ())
        return (
            len(
                {codec.pack(msgspec.structs.replace(row, **blank)) for row in codec.unpack_many((one, other))}
            )
            == 1
        )

    def advance(self, walk: _Walk, room: int) -> tuple[int, bool]:
        steps = 0
        for slot, weight, _, row in self.entries(walk.cursor, walk.stop):
            if steps and self.is_full(steps, room):
                walk.cursor = slot
                return steps, False
            steps += 2 * (1 + len(row) // ROW_BYTES)
            self.pairs.add(LEFT, row, *self._shown(slot, walk.old, -max(weight, 0)))
            self.pairs.add(LEFT, row, *self._shown(slot, walk.new, max(weight, 0)))
        return steps, True

    def convert(self, side: int, slot: bytes, entry: Entry) -> list[_Walk]:
        """Another version may break a tie in another way, so a right row moves by an ordinary change."""
        if side == LEFT:
            return super().convert(side, slot, entry)
        row = self.codecs[RIGHT].current(entry[2])
        key, place, target = self.locate(RIGHT, row)
        return self._change_right(key, [(slot, place, entry[2], -entry[0]), (target, place, row, entry[0])])

    def free(self, side: int, slot: bytes) -> None:
        """A right row frees those before it. It goes itself when the next one is passed, or its own end."""
        weight, _, row = self.read([slot])[0] if side == RIGHT else (0, 0, ABSENT)
        if weight > 0:
            key, _, _ = self.locate(RIGHT, row)
            earlier = [found for found, _ in islice(self.store.scan(ROWS[RIGHT] + key, slot), SLICE)]
            self.store.staged.update(dict.fromkeys(earlier))
            if (end := self._end(self.codecs[RIGHT].unpack(row))) is None:
                return
            if end >= self.freed_before(RIGHT):
                self.store.put(DUE[RIGHT] + time_place(end)[1:] + slot, b"")
                return
        super().free(side, slot)

    def output(self, entry: bytes, partner: bytes) -> Iterator[Listed]:
        start, stop = all_of(LEFT)
        for slot, weight, _, row in self.entries(max(entry, start), stop):
            key, place, _ = self.locate(LEFT, row)
            yield (
                (slot, b""),
                row,
                *self._shown(slot, self._partner(key, place, strict=self._strict), max(weight, 0)),
            )
