"""An aggregate's combiner: rows are added up by group and pane before they are shuffled."""

import functools
from collections.abc import Iterator, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from pipeline.data.batch import Batch
from pipeline.data.columns import longest
from pipeline.data.rows import RowCodec
from pipeline.data.vectors import Vector
from pipeline.dataflow.aggregates.grouping import Grouping
from pipeline.dataflow.aggregates.loops import add_at, keep_best
from pipeline.dataflow.aggregates.partials import Partials, Sums
from pipeline.dataflow.aggregates.windows import Session
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.context import Context, Progress, least
from pipeline.dataflow.shuffle import SHUFFLE_BYTES, Destination, Exchange, ShuffleBatch, ShuffleWriter, cut
from pipeline.dataflow.sorting import LONGEST_KEPT, check_lengths, texts_among
from pipeline.dataflow.state.tables import BEGINNING


class _Measured(NamedTuple):
    keys: list[bytes]
    panes: list[int]
    terms: "list[tuple[Vector | None, Vector | None]]"  # each with its condition
    values: "list[tuple[list[bytes], Vector | None]]"
    times: list[int]  # if sessions keep only their ends


class Adder:
    """Adds rows up, a column at a time."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping, self._multisets = grouping, grouping.layout.multisets
        self._texts = texts_among(grouping.input, {*grouping.by.fields, *grouping.layout.kept_fields})
        self._plain = all(each.field is not None for each in self._multisets)
        window = grouping.window
        self._gap = window._gap if grouping.only_ends and isinstance(window, Session) else 0
        self._reset()

    def _reset(self) -> None:
        self._sums = Sums(self._grouping.layout.width, self._grouping.values_a_row)
        winners = (each for each in self._multisets if each.index in self._grouping.only_winners)
        self._best: dict[tuple[int, str], list[Any]] = {
            (each.index, end): [] for each in winners for end in sorted(each.uses)
        }
        self._firsts: list[Any] = []
        self._lasts: list[Any] = []

    def measure(self, batch: Batch) -> _Measured:
        """All the work that can fail on a bad row. It changes nothing."""
        grouping, keys = self._grouping, self._grouping.by.of(batch)

        def flags(where: str | None) -> "Vector | None":
            return None if where is None else batch.vector(where)

        encoded: dict[object, list[bytes]] = {}
        values = []
        for multiset in self._multisets:
            if (shared := multiset.field or multiset.index) not in encoded:
                encoded[shared] = multiset.encoded(batch)
            values.append((encoded[shared], flags(multiset.where)))
        if self._texts and (not self._plain or max(map(longest, [keys, *encoded.values()])) > LONGEST_KEPT):
            check_lengths(batch.rows, self._texts)
        window, time, times = grouping.window, grouping.time, []
        if self._gap and time:
            panes, times = time.in_batch(batch, self._gap), time.in_batch(batch)
        elif window and time:
            panes = window._panes(functools.partial(time.in_batch, batch))
        else:
            panes = [0] * len(batch)
        addends = grouping.layout.addends
        terms = [(vector, flags(where)) for vectors, where in addends for vector in vectors(batch)]
        return _Measured(keys, panes, terms, values, times)

    def add(self, measured: _Measured, weights: list[int]) -> None:
        sums, held = self._sums, self._sums.held
        slots = sums.slots(measured.keys, measured.panes)
        signed = None if weights.count(1) == len(weights) else weights
        for totals, (terms, where) in zip(held.totals, [(None, None), *measured.terms], strict=True):
            add_at(totals, slots, terms, signed, where)
        for index, (values, where) in enumerate(measured.values):
            if index not in self._grouping.only_winners:
                sums.counting().add_values(slots, index, values, signed, where)
        ends: list[tuple[list[Any], list[Any], Vector | None, bool]] = [
            (best, *measured.values[index], end == "greatest") for (index, end), best in self._best.items()
        ]
        if self._gap:
            ends += [(self._firsts, measured.times, None, False), (self._lasts, measured.times, None, True)]
        for best, keys, where, greatest in ends:
            best.extend(repeat(None, len(held) - len(best)))
            keep_best(best, slots, keys, signed, where, greatest)

    def __len__(self) -> int:
        return len(self._sums)

    def take(self) -> Partials:
        """The net change to each group since the last call."""
        sums = self._sums
        for (index, _), best in self._best.items():
            sums.counting().add_values(list(range(len(best))), index, best, None, None)
        partials = sums.total()
        if self._gap:
            self._part_ends(partials)
        self._reset()
        if all(partials.totals[0]):
            return partials
        moved = map(any, zip(*partials.totals, partials.values or repeat(0), strict=False))
        return partials.pick(list(compress(range(len(partials)), moved)))

    def _part_ends(self, partials: Partials) -> None:
        """A pane is a gap long, so its rows share a session. All but the last move to the first's time."""
        partials.panes = self._firsts
        for at, (first, last) in enumerate(zip(self._firsts[:], self._lasts, strict=True)):
            if first != last:
                partials.totals[0][at] -= 1
                partials.keys.append(partials.keys[at])
                partials.panes.append(last)
        added = len(partials) - len(self._lasts)
        for term, totals in enumerate(partials.totals):
            totals += [int(term == 0)] * added
        partials.values += [b""] * (added if self._multisets else 0)


class _State(msgspec.Struct, array_like=True):
    horizon: int = BEGINNING


class PartialExchange(Exchange):
    def __init__(self, grouping: Grouping) -> None:
        super().__init__(grouping.input)
        self._grouping = grouping

    def writer(self, context: Context, destination: Destination) -> ShuffleWriter:
        return _Combiner(context, destination, self._grouping)

    def items(self, sent: ShuffleBatch) -> Sequence[Any] | Partials:
        return sent.partials.opened() if sent.partials else sent.rows

    def batch(self, context: Context, codec: RowCodec, sent: ShuffleBatch, items: Any, start: int) -> Any:
        return items if sent.partials else super().batch(context, codec, sent, items, start)


class _Combiner(ShuffleWriter):
    """Sends partials. A row whose window may have been freed goes whole, to be reported if it is late."""

    def __init__(self, context: Context, destination: Destination, grouping: Grouping) -> None:
        super().__init__(context, destination)
        self._grouping, self._adder, self._codec = grouping, Adder(grouping), RowCodec(grouping.input)
        self._time = grouping.time if grouping.frees else None
        self._state = context.load(_State)
        self._whole: list[tuple[bytes, bytes, int, int]] = []

    @property
    def held(self) -> int:
        return len(self._adder) + len(self._whole)

    def _route(self, batch: Batch) -> Iterator[tuple[bytes, bytes]]:
        return zip(self._grouping.by.of(batch), batch.pack(self._codec), strict=True)

    def process(self, port: int, batch: Batch) -> None:
        input = self.context.input
        safe_from = max(self._state.horizon, input.risky_before)
        if self._time and min(found := self._time.in_batch(batch)) < safe_from:
            for routed, taken in self.attempt(self._route, batch.where([time < safe_from for time in found])):
                for (key, row), weight, origin in zip(routed, taken.weights, taken.origins, strict=True):
                    self._whole.append((key, row, weight, input.origin(origin).offset))
            batch = batch.where([time >= safe_from for time in found])
        if len(batch):
            for measured, taken in self.attempt(self._adder.measure, batch):
                self._adder.add(measured, taken.weights)

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        whole, self._whole = self._whole, []
        for partition, items in self.spread([item[0] for item in whole], whole).items():
            for load in cut(items, lambda item: len(item[1]) + 16, itemgetter(3)):
                _, rows, weights, offsets = map(list, zip(*load, strict=True))
                self.post(partition, rows=rows, weights=weights, offsets=offsets)
        if self._adder:
            partials = self._adder.take().narrowed()
            for partition, indexes in self.spread(partials.keys, range(len(partials))).items():
                for piece in partials.pick(indexes).pieces(SHUFFLE_BYTES, as_maps=not self._grouping.compact):
                    self.post(partition, partials=msgspec.Raw(piece))
        if self._time:
            self._state.horizon = max(self._state.horizon, least(inputs).horizon)
            self.context.save(self._state)
        return super().flush(inputs, budget)
