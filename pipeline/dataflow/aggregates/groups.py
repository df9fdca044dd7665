"""Stored groups, and how a change is added to them.

A group's slot is its window's end followed by its key, so the groups that a watermark lets out, or a horizon
frees, are one range of the store.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import add, attrgetter

import msgspec

from pipeline.dataflow.aggregates.counts import Change
from pipeline.dataflow.aggregates.exact import narrow, widen
from pipeline.dataflow.aggregates.grouping import Grouping
from pipeline.dataflow.aggregates.layout import Group, Summary
from pipeline.dataflow.aggregates.loops import EMPTY_BLOCK, add_totals
from pipeline.dataflow.aggregates.multisets import Multisets, is_inline
from pipeline.dataflow.aggregates.partials import Partials, Sums
from pipeline.dataflow.aggregates.windows import Calendar, Hopping
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.state.arrangement import shortfall
from pipeline.dataflow.state.backlog import Backlog
from pipeline.dataflow.state.store import Store, prefix_end
from pipeline.dataflow.state.tables import END, GROUPS, VALUES, time_key

_encode = msgspec.msgpack.Encoder().encode
_decode_group = msgspec.msgpack.Decoder(Group).decode
_TOTALS = attrgetter("totals")


def load_groups(stored: Iterable[bytes]) -> list[Group]:
    groups = list(map(_decode_group, stored))
    if bytes in set(map(type, chain.from_iterable(map(_TOTALS, groups)))):
        for group in groups:
            group.totals = tuple(widen(list(group.totals)))
    return groups


def load_group(stored: bytes) -> Group:
    return load_groups([stored])[0]


def has_values(group: Group) -> bool:
    return any(summary.distinct or summary.negative for summary in group.summaries)


def _stored(groups: Iterable[Group]) -> list[bytes | None]:
    return [_encode(g) if g.totals[0] or any(g.totals) or has_values(g) else None for g in groups]


class Groups:
    """Groups in windows whose bounds are fixed, or in no window."""

    def __init__(self, grouping: Grouping, store: Store) -> None:
        self._grouping, self._store = grouping, store
        self._width, self._multisets = grouping.layout.width, len(grouping.layout.multisets)
        self._zeros, self.values = (0,) * self._width, Multisets(grouping, store)
        self.opened_to = END  # later windows get their changes from panes.py
        self.unmatched = 0  # retractions seen of rows that were not there
        self.withdrawn: list[bytes] = []  # shown rows of groups that no longer have a slot

    def windows(self, pane: int, until: int) -> list[tuple[int, int]]:
        """Hopping windows that end after `until` are left out."""
        if isinstance(window := self._grouping.window, Hopping):
            return window._windows(pane, until)
        return window._windows(pane) if isinstance(window, Calendar) else [(0, 0)]

    def is_behind(self, pane: int, horizon: int) -> bool:
        """Whether a change in this pane would touch state that the horizon frees."""
        if isinstance(window := self._grouping.window, Hopping):
            return window._end_after(pane) <= horizon
        return pane < horizon and self.windows(pane, END)[0][1] <= horizon

    def new(self, start: int, identity: bytes) -> Group:
        if not self._multisets:
            return Group(start, self._zeros, (), b"")
        summaries = tuple([Summary() for _ in range(self._multisets)])
        return Group(
            start, self._zeros, summaries, EMPTY_BLOCK if self._grouping.compact else VALUES + identity
        )

    def spread(self, waiting: Backlog[Partials], budget: Budget) -> Partials:
        """Take the next partials, and give one a group: its key is the slot, its pane the window's start.

        A pane may be in thousands of windows, so it takes only as many as the budget has groups for.
        """
        window = self._grouping.window
        if not isinstance(window, Hopping) or window._overlap == 1:
            spread = self._spread(waiting.pop())
            return spread if len(set(spread.keys)) == len(spread) else self._summed([spread], 0)
        return self._summed(
            self._overlapping(waiting, max(budget.left // window._overlap, 1), budget), budget.left
        )

    def _overlapping(self, waiting: Backlog[Partials], most: int, budget: Budget) -> Iterator[Partials]:
        while waiting:
            partials = waiting.pop()
            if partials.entries > most and partials.panes != sorted(partials.panes):
                partials = partials.pick(sorted(range(len(partials)), key=partials.panes.__getitem__))
            while partials.entries > most and (halves := partials.halves()):
                partials, rest = halves
                waiting.put_back(rest)
            yield self._spread(partials)
            if budget.overdue:
                return

    def apply(self, partials: Partials, waiting: Backlog[Partials], budget: Budget) -> dict[bytes, Group]:
        """Add partials from `spread` to their groups. Gives each group by its slot, to be saved.

        Those that turn out not to fit the budget are put back in `waiting`.
        """
        slots, zeros = partials.keys, self._zeros
        stored = self._store.read(slots)
        loaded, places = (
            iter(load_groups(filter(None, stored))),
            zip(stored, partials.panes, slots, strict=True),
        )
        if self._multisets:
            groups = [next(loaded) if found else self.new(at, slot[1:]) for found, at, slot in places]
        else:
            groups = [next(loaded) if found else Group(at, zeros, (), b"") for found, at, _ in places]
        if (ready := self.values.make_room(slots, groups, partials.values, budget.room)) < len(groups):
            waiting.put_back(partials[ready:])
            partials, slots, groups = partials[:ready], slots[:ready], groups[:ready]
        self.add(groups, partials.totals, partials.values, budget)
        return dict(zip(slots, groups, strict=True))

    def _spread(self, partials: Partials) -> Partials:
        """A copy of each partial for each of its windows, by slot and start."""
        windows = {pane: self.windows(pane, self.opened_to) for pane in set(partials.panes)}
        heads = {pane: [GROUPS + time_key(end) for _, end in each] for pane, each in windows.items()}
        starts = {pane: [start for start, _ in each] for pane, each in windows.items()}
        panes, copies = partials.panes, list(chain.from_iterable(map(starts.__getitem__, partials.panes)))
        if set(map(len, windows.values())) != {1}:
            partials = partials.pick([at for at, pane in enumerate(panes) for _ in windows[pane]])
        slots = list(map(add, chain.from_iterable(map(heads.__getitem__, panes)), partials.keys))
        return Partials(slots, copies, partials.totals, partials.values)

    def _summed(self, pieces: Iterable[Partials], enough: int) -> Partials:
        """It takes no more pieces once they change `enough` entries of state."""
        sums = Sums(self._width)
        for piece in pieces:
            sums.add(piece)
            if len(sums) >= enough:
                break
        return sums.total()

    def add(self, groups: list[Group], totals: list[list[int]], values: list[Change], budget: Budget) -> None:
        """`totals` has a column for each term. `values` may be empty."""
        empty = add_totals(groups, totals)
        lacking = self.values.add(groups, values) if values else {}
        self.unmatched += sum(lacking.values())
        budget.spend(self.values.work)
        self.values.work = 0
        for at in empty:
            after = groups[at].totals
            before = after[0] - totals[0][at]
            short = max(shortfall(before, after[0]), after[0] == 0 and before >= 0 and any(after))
            self.unmatched += max(short - lacking.get(at, 0), 0)

    def save(self, groups: dict[bytes, Group]) -> None:
        """Store groups. One goes only when every accumulator is zero: a count of 0 with a sum of 2 stays."""
        held = groups.values()
        try:
            stored = _stored(held)
        except OverflowError:
            for group in held:
                group.totals = tuple(narrow(list(group.totals)))
            stored = _stored(held)
        self._store.staged.update(zip(groups, stored, strict=True))

    def free(self, slot: bytes, group: Group, budget: Budget) -> bool:
        """Delete a group, with all that it holds. Returns False if the budget ran out first."""
        outside = has_values(group) and not is_inline(group)
        if outside and not self.delete(group.values_at, prefix_end(group.values_at), budget):
            return False
        self._store.put(slot, None)
        return True

    def free_unmatched(self, horizon: int, budget: Budget) -> bool:
        """Delete what waits outside any group for rows that would now be late. True if more is left."""
        return False

    def delete(self, start: bytes, stop: bytes, budget: Budget) -> bool:
        """Returns whether the range is now empty."""
        most = max(budget.left, 1)
        keys = [key for key, _ in islice(self._store.scan(start, stop), most + 1)]
        self._store.staged.update(dict.fromkeys(keys[:most]))
        budget.spend(len(keys))
        return len(keys) <= most
