"""Hopping windows that wait to be shown, and overlap a lot. A change costs the same however many it is in.

A window has no groups until it is about to be shown, when it is *opened*. Until then a change is two *edges*:
it is added at the first window that holds its pane, and taken away after the last. Opening a window adds its
edges to the *running* sums, which are then just what the window holds, and copies those into its groups.

Both tables have *cells*: a group's key for its totals, and that key and an entry for a value of a multiset.
A cell holds the length of the group's key, and then its numbers.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from operator import add

import msgspec

from pipeline.dataflow.aggregates.counts import change_of, counts_in
from pipeline.dataflow.aggregates.exact import narrow, widen
from pipeline.dataflow.aggregates.grouping import Grouping
from pipeline.dataflow.aggregates.partials import Partials, backlog_of_partials
from pipeline.dataflow.aggregates.windows import Hopping
from pipeline.dataflow.budget import SLICE, Budget
from pipeline.dataflow.context import Context
from pipeline.dataflow.state.backlog import Backlog
from pipeline.dataflow.state.store import prefix_end
from pipeline.dataflow.state.tables import BEGINNING, EDGES, END, GROUPS, RUNNING, time_key
from pipeline.dataflow.state.timers import KEY_AT, Timers, time_of

LEAST_OVERLAP = 8
"""With fewer windows for a pane, it is cheaper to change each."""
_SEEK_AFTER = 8  # values of a multiset of which only the ends matter
_Entries = list[tuple[bytes, bytes]]
_PAST_RUNNING = prefix_end(RUNNING)
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


def keeps_panes(grouping: Grouping) -> bool:
    window = grouping.window
    return isinstance(window, Hopping) and window._overlap >= LEAST_OVERLAP and grouping.emit != "updates"


class _State(msgspec.Struct, array_like=True):
    opened_to: int = BEGINNING
    cursor: bytes | None = None  # in the running sums, while the window that ends at `opened_to` is opened


def _cell(stored: bytes) -> list[int]:
    return widen(_decode(stored))


def _sum(held: list[int] | None, cell: list[int]) -> list[int]:
    return cell if held is None else [cell[0], *map(add, held[1:], cell[1:])]


class Panes:
    """`shown_to` is the first slot that is hidden. Those before it count as opened, whoever stored them."""

    def __init__(self, context: Context, grouping: Grouping, shown_to: bytes) -> None:
        assert isinstance(grouping.window, Hopping)
        self._context, self._store, self._grouping = context, context.store, grouping
        self._window, self._state = grouping.window, context.load(_State)
        if self._state.opened_to == BEGINNING and shown_to != GROUPS:
            self._state.opened_to = time_of(shown_to) if shown_to.startswith(GROUPS) else END
        self.waiting = backlog_of_partials(context.store, context.name, as_maps=not grouping.compact)

    @property
    def opened_to(self) -> int:
        """Windows that end by this time have groups, to which a change must be added."""
        return self._state.opened_to

    @property
    def more(self) -> bool:
        return self._state.cursor is not None or bool(self.waiting)

    def save(self) -> None:
        self.waiting.save()
        self._context.save(self._state)

    def work(self, by_pane: Backlog[Partials], by_slot: Backlog[Partials], budget: Budget) -> None:
        """Do some of what is left. Both queues must be empty, and get changes to windows that are open."""
        if self._state.cursor is None:
            for partials in self.waiting.slices(budget):
                by_pane.append(self._add_edges(partials, budget))
        elif self._pass_edges(budget) and (count := budget.take()):
            by_slot.append(self._copy(self._state.cursor, count, budget))

    def open_next(self, reached: int, by_slot: Backlog[Partials], budget: Budget) -> bool:
        """Begin to open the next windows that hold anything. Returns False if none ends by `reached`."""
        state, store, most = self._state, self._store, min(budget.left, SLICE)
        if (end := self._window._end_after(state.opened_to)) <= reached:
            running = list(islice(store.scan(RUNNING, _PAST_RUNNING), most + 1))
            due = store.scan(EDGES + time_key(end), Timers(store, EDGES).after(reached))
            edges = list(islice(due, most + 1 if len(running) <= most else 0))
            if running or edges:
                end = end if running else time_of(edges[0][0])
                until = time_of(edges[-1][0]) - 1 if len(edges) > most else reached
                if len(running) <= most and end <= until:
                    by_slot.append(self._sweep(running, edges, end, until, budget))
                else:
                    state.opened_to, state.cursor = end, RUNNING
                return True
        state.opened_to = max(state.opened_to, reached)
        return False

    def _sweep(self, running: _Entries, edges: _Entries, end: int, until: int, budget: Budget) -> Partials:
        """Open a slice's worth of windows in memory, given all the running sums, and the edges to `until`."""
        sums = {key[1:]: _cell(stored) for key, stored in running}
        ends, at, cells = [time_of(key) for key, _ in edges], 0, list[tuple[int, bytes, list[int]]]()
        while end <= until and len(cells) < SLICE and len(cells) <= budget.left:
            for key, stored in edges[at : (at := bisect_right(ends, end, at))]:
                if any((cell := _sum(sums.pop(key[KEY_AT:], None), _cell(stored)))[1:]):
                    sums[key[KEY_AT:]] = cell
            cells += [(end, key, cell) for key, cell in sums.items()]
            self._state.opened_to = end
            end = end + self._window._every if sums else ends[at] if at < len(ends) else END + 1
        for key, _ in edges[:at]:
            self._store.put(key, None)
        for key in dict.fromkeys(key[KEY_AT:] for key, _ in edges[:at]):
            self._store.put(RUNNING + key, _encode(narrow(sums[key])) if key in sums else None)
        budget.spend(2 * at + 1, sum(len(key) for _, key, _ in cells))
        return self._changes(cells)

    def _add_edges(self, partials: Partials, budget: Budget) -> Partials:
        """Returns the partials that are also in windows that are open."""
        window, opened_to, late = self._window, self._state.opened_to, []
        unopened, cells = window._end_after(opened_to), list[tuple[bytes, list[int]]]()
        changes = list(map(counts_in, partials.values)) or [{}] * len(partials)
        rows = zip(partials.keys, partials.panes, changes, *partials.totals, strict=True)
        for at, (key, pane, change, *totals) in enumerate(rows):
            first, beyond = window._end_after(pane), window._end_after(pane + window._size)
            if first <= opened_to:
                late.append(at)
            if (first := max(first, unopened)) < beyond:
                for end, sign in (first, 1), (beyond, -1):
                    edge = EDGES + time_key(end) + key
                    cells.append((edge, [len(key), *[sign * total for total in totals]]))
                    cells += [(edge + entry, [len(key), sign * weight]) for entry, weight in change.items()]
        budget.spend(max(len(cells) - len(partials), 0), sum(len(key) for key, _ in cells))
        self._add(cells)
        return partials.pick(late)

    def _add(self, cells: list[tuple[bytes, list[int]]]) -> None:
        stored = self._store.get_many({key for key, _ in cells})
        sums = {key: _cell(found) for key, found in stored.items() if found}
        for key, cell in cells:
            sums[key] = _sum(sums.get(key), cell)
        for key, cell in sums.items():
            self._store.put(key, _encode(narrow(cell)) if any(cell[1:]) else None)

    def _pass_edges(self, budget: Budget) -> bool:
        """Bring the running sums up to the window that is being opened. Returns whether that is done."""
        end = self._state.opened_to
        edges = Timers(self._store, EDGES, EDGES + time_key(end))
        for entries in edges.due(edges.after(end), budget) if self._state.cursor == RUNNING else ():
            self._add([(RUNNING + key[KEY_AT:], _cell(stored)) for key, stored in entries])
            self._store.staged.update(dict.fromkeys(key for key, _ in entries))
            budget.spend(len(entries), sum(len(key) for key, _ in entries))
        return not edges.more

    def _copy(self, cursor: bytes, count: int, budget: Budget) -> Partials:
        """The next of the running sums, as changes to the window's slots."""
        state = self._state
        cells = list(islice(self._running(cursor), count + 1))
        state.cursor = cells.pop()[0] if len(cells) > count else None
        budget.spend(max(len(cells), 1) - count, sum(len(key) for key, _ in cells))
        return self._changes([(state.opened_to, key[1:], cell) for key, cell in cells])

    def _changes(self, cells: list[tuple[int, bytes, list[int]]]) -> Partials:
        """From cells, each with its window's end, and its key less the table."""
        layout, zeros = self._grouping.layout, [0] * self._grouping.layout.width
        totals: dict[bytes, list[int]] = {}
        values: dict[bytes, dict[bytes, int]] = {}
        for end, key, (length, *numbers) in cells:
            slot = GROUPS + time_key(end) + key[:length]
            if entry := key[length:]:
                totals.setdefault(slot, zeros)
                values.setdefault(slot, {})[entry] = numbers[0]
            else:
                totals[slot] = numbers
        return Partials(
            list(totals),
            [time_of(slot) - self._window._size for slot in totals],
            list(map(list, zip(*totals.values(), strict=True))),
            [change_of(values.get(slot, {})) for slot in totals] if layout.multisets else [],
        )

    def _running(self, start: bytes | None) -> Iterator[tuple[bytes, list[int]]]:
        """It leaps to the end of a long multiset whose other values cannot win."""
        store, winners = self._store, self._grouping.only_winners
        while start:
            entries, start, multiset, run = store.scan(start, _PAST_RUNNING), None, b"", 0
            for key, stored in entries:
                yield key, (cell := _cell(stored))
                if len(key) > (at := 1 + cell[0]) and key[at] in winners:
                    multiset, run = key[: at + 1], run + 1 if key[: at + 1] == multiset else 1
                    if run == _SEEK_AFTER:
                        start = prefix_end(multiset)
                        for last, held in islice(store.scan(key + b"\0", start, reverse=True), 1):
                            yield last, _cell(held)
                        break
