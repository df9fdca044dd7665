"""The operator of an inner join that frees nothing. Its sides are packs, and it makes no object of a row.

A change is stored, and is then paired with the live rows of the other side that are in its band. That walk
may outlast the budget, and then goes on in the next commit, before any other change. A further condition is
computed afterwards, on the columns of a slice of pairs. A row is found by its bytes, so after a new version
of either side's type, a task rewrites all that it holds before it takes more input.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import TypeAlias

import msgspec

from pipeline.data.batch import Batch
from pipeline.data.rows import RowCodec
from pipeline.dataflow.budget import ROW_BYTES, SLICE, Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.joins.band import NULL, Band
from pipeline.dataflow.joins.condition import Condition, PairTest
from pipeline.dataflow.joins.packs import Entry, Packs, is_spread
from pipeline.dataflow.joins.pairs import ABSENT, MOST_BYTES, Listed, Pairs
from pipeline.dataflow.joins.runs import (
    DONE,
    PLACE_BYTES,
    extend_runs,
    merged,
    pair_runs,
    read_run,
    run_length,
    write_run,
)
from pipeline.dataflow.joins.shape import LEFT, RIGHT, Shape
from pipeline.dataflow.joins.sorted_sides import ROWS, all_of, with_short_texts
from pipeline.dataflow.letters import DeadLetter
from pipeline.dataflow.node import Node
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import Key
from pipeline.dataflow.sorting import texts_among
from pipeline.dataflow.state.backlog import Backlog, in_pieces
from pipeline.dataflow.state.store import prefix_end
from pipeline.metrics import CounterMetric

_KEYS_READ = 128  # at once: each may bring two full packs

Change: TypeAlias = tuple[bytes, int, bytes]  # a key, a side and a run


class _Walk(msgspec.Struct, array_like=True, gc=False):
    """A change to the live rows, which is stored already, and how far it has been paired."""

    side: int
    key: bytes
    run: bytes
    slot: bytes = b""  # of the other side's entry, if its rows are spread
    start: tuple[int, int] = (0, 0)


class _State(msgspec.Struct, array_like=True):
    versions: tuple[int, int] | None = None
    converting: bytes | None = None  # from this key on, rows may be of other versions


class InnerJoin(Operator):
    def __init__(
        self, context: Context, node: Node, shape: Shape, band: Band | None, where: Condition | None
    ) -> None:
        super().__init__(context)
        types, store = [input.type for input in shape.inputs], context.store
        self._codecs, self._band = list(map(context.codec, types)), band
        self._keys, self._width = list(map(Key, types, shape.on)), PLACE_BYTES if band else 0
        self._axes = [band.axis(shape, side) for side in (LEFT, RIGHT)] if band else []
        self._reaches = [band.closed(1 - side) if band else None for side in (LEFT, RIGHT)]
        self._texts = list(map(texts_among, types, shape.on)) if band or where else [[], []]
        self._test = PairTest(context, where, shape, self._codecs) if where else None
        self._packs, self._pairs = Packs(store, self._width), Pairs(shape, node.type, self._codecs)
        self._pending: list[dict[bytes, bytearray]] = [{}, {}]
        self._retracted, self._held = set[bytes](), 0  # the keys of the left's pending retractions
        self._changes: Backlog[list[Change]] = Backlog(store, context.name, self._load, _dump)
        self._walks = Backlog(store, f"{context.name}/walks", msgspec.msgpack.Decoder(list[_Walk]).decode)
        self._state = state = context.load(_State)
        if state.versions != (versions := (types[LEFT].version, types[RIGHT].version)):
            state.versions, state.converting = versions, state.versions and ROWS[LEFT]

    @property
    def held(self) -> int:
        return self._held

    @property
    def more(self) -> bool:
        return bool(self._changes or self._walks or self._state.converting)

    def process(self, port: int, batch: Batch) -> None:
        batch = with_short_texts(self.context, port, batch, self._texts[port], self._codecs[port])
        places = self._axes[port].of(batch) if self._axes else None
        if places and NULL in places:  # which matches nothing
            matching = [place != NULL for place in places]
            batch, places = batch.where(matching), list(compress(places, matching))
        keys, weights = self._keys[port].of(batch), batch.weights
        extend_runs(self._pending[port], keys, places, batch.pack(self._codecs[port]), weights)
        if port == LEFT and min(weights, default=0) < 0:
            self._retracted.update([key for key, weight in zip(keys, weights, strict=True) if weight < 0])
        self._held += len(batch)

    def _take(self) -> list[Change]:
        """Where both sides of a key change, this order makes no pair that would at once be taken back."""
        (lefts, rights), retracted, changes = self._pending, self._retracted, []
        self._pending, self._retracted, self._held = [{}, {}], set(), 0
        while lefts:  # from the end, so that each run is held twice only for a moment
            key, pending = lefts.popitem()
            run, gone = bytes(pending), None
            if key in rights and key in retracted:
                rows = list(zip(*read_run(_as_in(run, merged(run)))[1:], strict=True))
                gone, run = (_run_of([row for row in rows if row[1] * sign > 0]) for sign in (-1, 1))
            changes.append((key, LEFT, run))
            if key in rights:
                changes.append((key, RIGHT, bytes(rights.pop(key))))
            if gone:
                changes.append((key, LEFT, gone))
        changes.reverse()
        return changes + [(key, RIGHT, bytes(rights.pop(key))) for key in list(rights)]

    def _load(self, piece: bytes) -> list[Change]:
        """Rows may have waited in the backlog while their version changed."""
        changes, width = [], self._width
        for key, side, run in msgspec.msgpack.decode(piece, type=list[Change]):
            (_, items, weights), codec = read_run(run), self._codecs[side]
            if items and not items[0].startswith(codec.prefix, width):
                run = write_run(0, [item[:width] + codec.current(item[width:]) for item in items], weights)
            changes.append((key, side, run))
        return changes

    def migrate(self, key: bytes, value: bytes) -> None:
        """Rows are rewritten without being asked."""

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        self._changes.append(self._take())
        while budget.left and self.more:
            if self._walks:
                count, walks = budget.take(1), self._walks.pop()
                steps = self._resume(walks, budget.room if count else 0)
            elif self._state.converting:
                count = budget.take(1)
                steps = self._convert(self._state.converting, budget.room if count else 0)
            else:
                changes = next(self._changes.slices(budget), [])
                count, steps = len(changes), self._apply(changes, budget.room)
            budget.spend(max(steps, 1) - count, self._pairs.bytes)
            self.emit(self._pairs.take(net=False, test=self._test))
        self._changes.save()
        self._walks.save()
        self.context.save(self._state)
        self.context.count(CounterMetric.UNMATCHED_RETRACTIONS, self._packs.unmatched)
        self._packs.unmatched = 0
        # A change on one side retracts the other's rows of any age, so nothing downstream may be freed.
        return least(inputs).without_horizon()

    def _apply(self, changes: list[Change], room: int) -> int:
        """Returns how many steps it took. What does not fit is put back."""
        packs, pairs, store, steps = self._packs, self._pairs, self.context.store, 0
        staged, add, packs.moved = store.staged.get, packs.add, 0
        for first in range(0, len(changes), _KEYS_READ):
            some = changes[first : first + _KEYS_READ]
            heads = [ROWS[side ^ other] + key for key, side, _ in some for other in (0, 1)]
            found = store.read(heads)
            reading = sum(map(len, filter(None, found))) // ROW_BYTES
            each = zip(some, heads[::2], found[::2], heads[1::2], found[1::2], strict=True)
            for at, ((key, side, run), ours, stored, theirs, other) in enumerate(each, first):
                if steps + packs.moved >= room or pairs.bytes > MOST_BYTES:
                    rest = [(key, side, run)]
                elif not (count := run_length(run)):
                    continue
                elif count > 1 and (count > max(room, 2) or len(run) > MOST_BYTES):
                    rest = [(key, side, half) for half in _halves(run)]
                else:
                    # A key may have several changes, so what was read for it may be out of date.
                    live = add(ours, staged(ours, stored), run, count)
                    if not (other := staged(theirs, other)):
                        steps += count
                        continue
                    if count > 1 and not self._band:
                        live = _as_in(run, live)
                    taken, over = self._pair(walk := _Walk(side, key, live), other, room - steps)
                    steps += taken if taken > count else count
                    if over:
                        continue
                    self._walks.put_back([walk])
                    rest = []
                self._changes.put_back(rest + changes[at + 1 :])
                return steps + packs.moved + reading
            steps += reading
        return steps + packs.moved

    def _resume(self, walks: list[_Walk], room: int) -> int:
        steps = done = 0
        while done < len(walks) and steps < room and self._pairs.bytes <= MOST_BYTES:
            walk = walks[done]
            other = self.context.store.get(ROWS[1 - walk.side] + walk.key)
            taken, over = self._pair(walk, other, room - steps) if other else (0, True)
            steps, done = steps + max(taken, 1), done + over
        self._walks.put_back(walks[done:])
        return steps

    def _pair(self, walk: _Walk, other: bytes, room: int) -> tuple[int, bool]:
        """`other` is the other side's head, or a run of its rows. Returns the steps, and if it is over."""
        if is_spread(other):
            return self._pair_spread(walk, room)
        pairs, side = self._pairs, walk.side
        into, before = (pairs.sides[side], pairs.sides[1 - side], pairs.weights), len(pairs.weights)
        at, index, size = pair_runs(
            walk.run, other, self._reaches[side], walk.start, into, room, MOST_BYTES - pairs.bytes
        )
        pairs.bytes, walk.start = pairs.bytes + size, (at, index)
        return len(pairs.weights) - before, at == DONE

    def _pair_spread(self, walk: _Walk, room: int) -> tuple[int, bool]:
        ranges, steps = self._ranges(walk.side, walk.key, read_run(walk.run)[1]), 0
        entries = chain.from_iterable(
            self.context.store.scan(max(start, resume), stop)
            for resume in [walk.slot]
            for start, stop in ranges
        )
        entry = next(entries, None)
        while entry and steps < room and self._pairs.bytes <= MOST_BYTES:
            slots, run = list[bytes](), bytearray(1)
            while entry and len(slots) < min(room - steps, SLICE) and len(run) <= MOST_BYTES:
                slots.append(entry[0])
                run += entry[1][1:]
                entry = next(entries, None)
            taken, over = self._pair(walk, bytes(run), room - steps)
            steps += max(taken, len(slots) if over else walk.start[0])
            if not over:
                walk.slot, walk.start = slots[walk.start[0]], (0, walk.start[1])
                return steps, False
            walk.slot, walk.start = entry[0] if entry else b"", (0, 0)
        return steps, entry is None

    def _ranges(self, side: int, key: bytes, items: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Where the other side's spread rows match these items, in order and without overlap."""
        head = ROWS[1 - side] + key
        if not (items and (band := self._band)):
            yield from [(head + b"\0", prefix_end(head))] * bool(items)
            return
        start, stop = band.partners(side, head, items[0][:PLACE_BYTES])
        for item in items[1:]:
            low, high = band.partners(side, head, item[:PLACE_BYTES])
            if low > stop:
                yield start, stop
                start = low
            stop = high
        yield start, stop

    def _convert(self, start: bytes, room: int) -> int:
        side, entries, steps = ROWS.index(start[: len(ROWS[LEFT])]), list[Entry](), 0
        self._state.converting = ROWS[RIGHT] if side == LEFT else None
        for entry in self._packs.entries(start, all_of(side)[1]):
            if steps >= room:
                self._state.converting = entry.slot
                break
            entries.append(entry)
            steps += len(entry.items) + sum(map(len, entry.items)) // ROW_BYTES
        lives = [(entry.head, self._packs.convert(entry, self._codecs[side])) for entry in entries]
        self._walks.append(
            [_Walk(side, head[len(ROWS[side]) :], run) for head, run in lives if run_length(run)]
        )
        return steps

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        """Weights add, so this is right whatever has become of the two rows meanwhile."""
        if self.context.letters.close(letter) and not letter.truncated:
            left, right = map(RowCodec.current, self._codecs, (letter.value or b"", letter.key or b""))
            self._pairs.add(LEFT, left, right, letter.weight)
            self.emit(self._pairs.take(net=False, test=self._test))

    def listing(self, cursor: bytes, count: int) -> tuple[Batch, bytes | None]:
        return self._pairs.listing(self._output, cursor, count)

    def _items(self, start: bytes, stop: bytes, resume: bytes) -> Iterator[tuple[bytes, bytes, bytes, int]]:
        """From `resume` on, each item's place in a listing, its head, itself, and its live weight."""
        for slot, head, items, weights in self._packs.entries(max(start, resume[:-2]), stop):
            for at in range(int.from_bytes(resume[-2:]) if slot == resume[:-2] else 0, len(items)):
                yield slot + at.to_bytes(2), head, items[at], max(weights[at], 0)

    def _output(self, entry: bytes, partner: bytes) -> Iterator[Listed]:
        width, test, last = self._width, self._test, None
        for place, head, item, weight in self._items(*all_of(LEFT), entry):
            if not (resume := partner if place == entry else b""):
                yield (place, b""), item[width:], ABSENT, 0
            if head != last:  # a pack is read once for all the left rows of its key
                last, theirs = head, ROWS[RIGHT] + (key := head[len(ROWS[LEFT]) :])
                spread = is_spread(self.context.store.get(theirs) or b"\0")
                pack = [] if spread else list(self._items(theirs, theirs + b"\0", b""))
                slots = [theirs + other[:width] + b"\0" for _, _, other, _ in pack]
            [(start, stop)] = self._ranges(LEFT, key, [item])
            first = max(bisect_left(slots, start), int.from_bytes(resume[-2:]))
            others = self._items(start, stop, resume) if spread else pack[first : bisect_left(slots, stop)]
            for found, _, other, copies in others if weight else ():
                holds = not test or test.holds(item[width:], other[width:], 0)
                yield (place, found), item[width:], other[width:], weight * copies * holds


def _run_of(rows: list[tuple[bytes, int]]) -> bytes:
    return write_run(0, [item for item, _ in rows], [weight for _, weight in rows])


def _as_in(run: bytes, net: bytes) -> bytes:
    """`net`, which is merged and has only items of `run`, in the order in which those came."""
    if len(net) == len(run) and net == merged(run):
        return run
    weights = dict(zip(*read_run(net)[1:], strict=True))
    return _run_of([(item, weights.pop(item)) for item in read_run(run)[1] if item in weights])


def _halves(run: bytes) -> tuple[bytes, bytes]:
    _, items, weights = read_run(_as_in(run, merged(run)))
    half = len(items) // 2
    return write_run(0, items[:half], weights[:half]), write_run(0, items[half:], weights[half:])


def _dump(changes: list[Change]) -> Iterator[bytes]:
    """A hot key's run may be more than an entry of state can hold."""

    def parts(run: bytes) -> list[bytes]:
        large = len(run) > MOST_BYTES and run_length(run) > 1
        return [part for half in _halves(run) for part in parts(half)] if large else [run]

    return in_pieces([(key, side, part) for key, side, run in changes for part in parts(run)])
