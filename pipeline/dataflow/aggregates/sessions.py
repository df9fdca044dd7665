"""Session windows under late and retracted rows.

A session is an ordinary group whose membership can change. Beside the groups, each key's rows are kept added
up by instant. When sessions merge or split, the instants that change sides are taken from one group and given
to another. Extending a session costs the same however long it is; a merge costs the smaller of the two.
One merge or split is never divided among commits, but each is charged to the budget.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import add, attrgetter

import msgspec

from pipeline.data.columns import consolidate
from pipeline.dataflow.aggregates.counts import change_of, counts_in
from pipeline.dataflow.aggregates.exact import narrow, widen
from pipeline.dataflow.aggregates.grouping import Grouping
from pipeline.dataflow.aggregates.groups import Groups, load_group
from pipeline.dataflow.aggregates.layout import Group
from pipeline.dataflow.aggregates.partials import Partials
from pipeline.dataflow.budget import Budget
from pipeline.dataflow.state.arrangement import WEIGHT, Arrangement, shortfall
from pipeline.dataflow.state.backlog import Backlog
from pipeline.dataflow.state.store import Store, prefix_end
from pipeline.dataflow.state.tables import (
    END,
    GROUPS,
    INSTANT_VALUES,
    INSTANTS,
    OPERATORS,
    SESSIONS,
    UNMATCHED_INSTANTS,
    key_time,
    time_key,
)
from pipeline.dataflow.state.timers import KEY_AT, Timers, time_of

_SERIAL = OPERATORS + b"/sessions"
_MOST_STEPS = 6  # over the sessions of other keys, before a scan starts anew
_LAST = attrgetter("last")
_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode


class Delta(msgspec.Struct, gc=False):
    """A change to a group's totals and multisets."""

    totals: list[int]
    values: dict[bytes, int]

    def add(self, other: "Delta") -> None:
        self.totals = list(map(add, self.totals, other.totals))
        if other.values:
            consolidate(self.values, other.values, other.values.values())

    def negated(self) -> "Delta":
        return Delta([-total for total in self.totals], {value: -n for value, n in self.values.items()})


@dataclass(slots=True)
class _Session:
    first: int
    last: int
    size: int  # instants
    delta: Delta
    stored_last: int | None = None  # None for a session that is new in this commit
    touched: bool = False

    def add(self, delta: Delta, instants: int) -> None:
        self.delta.add(delta)
        self.size += instants
        self.touched = True


class Sessions(Groups):
    def __init__(self, grouping: Grouping, store: Store, gap: int) -> None:
        super().__init__(grouping, store)
        self._gap = gap
        self._moved = 0  # the instants and values that merges and splits have gone through in this slice
        self._instant_values, self._unmatched = Arrangement(store, WEIGHT), Timers(store, UNMATCHED_INSTANTS)

    def is_behind(self, pane: int, horizon: int) -> bool:
        return pane < horizon

    def spread(self, waiting: Backlog[Partials], budget: Budget) -> Partials:
        """Only `apply` can tell an instant's session. They are put in order, to change each key once."""
        partials = waiting.pop()
        by_time = sorted(range(len(partials)), key=partials.panes.__getitem__)
        partials = partials.pick(sorted(by_time, key=partials.keys.__getitem__))
        # Values may come ahead of their instant's totals, which must then stay where they are.
        return self._thinned(partials) if self._grouping.only_ends and not self._multisets else partials

    def _thinned(self, partials: Partials) -> Partials:
        """Of each stretch that is a gap long, the instants between the first and the last join the first."""
        stretches = list(zip(partials.keys, [time // self._gap for time in partials.panes], strict=True))
        times = list(partials.panes)
        for at in range(1, len(times) - 1):
            if stretches[at - 1] == stretches[at + 1]:
                times[at] = times[at - 1]
        return self._summed([Partials(partials.keys, times, partials.totals, [])], 0)

    def apply(self, partials: Partials, waiting: Backlog[Partials], budget: Budget) -> dict[bytes, Group]:
        """A session that moves leaves its old slot empty."""
        keys, times = partials.keys, partials.panes
        places = {time: time_key(time) for time in set(times)}
        entries = [INSTANTS + key + places[time] for key, time in zip(keys, times, strict=True)]
        encoded = map(_encode, zip(*map(narrow, partials.totals), strict=True))
        instants = list(zip(entries, encoded, strict=True))  # as they are stored if they are new
        stored, touched, at = self._store.read(entries), list[tuple[bytes, _Session]](), 0
        fresh = [found is None and count > 0 for found, count in zip(stored, partials.totals[0], strict=True)]
        self._moved = 0
        for key, stop, loaded in self._load(keys, times):
            if self._moved > budget.room:
                break
            live = list(loaded)
            while at < stop and self._moved <= budget.room:
                if fresh[at] and (end := self._extend(partials, instants, fresh, at, stop, live)) > at:
                    at = end
                    continue
                values = counts_in(partials.values[at]) if partials.values else {}
                delta = Delta([column[at] for column in partials.totals], values)
                self._change(key, times[at], stored[at], delta, live)
                at += 1
            ended = (session for session in loaded if not session.size)
            touched.extend((key, session) for session in chain(live, ended) if session.touched)
        budget.spend(self._moved)
        waiting.put_back(partials[at:])
        return self._regroup(touched, budget)

    def _extend(
        self,
        partials: Partials,
        instants: list[tuple[bytes, bytes]],
        fresh: list[bool],
        start: int,
        stop: int,
        live: list[_Session],
    ) -> int:
        """Add at once the new instants that fall in one session, and join it to no other.

        Returns the index of the first that does not.
        """
        times, gap, end = partials.panes, self._gap, start
        session = live[at := self._reached(times[start], live)]
        limit = live[at + 1].first - gap if at + 1 < len(live) else END
        if times[start] > limit:
            return start
        session.first = min(session.first, times[start])
        while end < stop and fresh[end] and times[end] <= limit and times[end] < session.last + gap:
            session.last = max(session.last, times[end])
            end += 1
        self._store.staged.update(instants[start:end])
        delta = Delta([sum(column[start:end]) for column in partials.totals], {})
        for index, change in enumerate(map(counts_in, partials.values[start:end]), start):
            entries = [INSTANT_VALUES + instants[index][0][1:] + value for value in change]
            self._instant_values.add(entries, change.values(), new=True)
            consolidate(delta.values, change, change.values())
        session.add(delta, end - start)
        return end

    def _nothing(self) -> Delta:
        return Delta([0] * self._width, {})

    def _reached(self, time: int, live: list[_Session]) -> int:
        """The index of the first session that a new instant joins. An empty one is made if there is none."""
        at = bisect_left(live, time - self._gap + 1, key=_LAST)
        if at == len(live) or live[at].first >= time + self._gap:
            live.insert(at, _Session(time, time, 0, self._nothing()))
        return at

    def _load(self, keys: list[bytes], times: list[int]) -> list[tuple[bytes, int, list[_Session]]]:
        """Each key, the index at which its instants end, and in order the sessions that those can reach.

        One scan serves keys that are near each other.
        """
        found, at, end = [], 0, prefix_end(SESSIONS + keys[-1])
        entries: Iterator[tuple[bytes, bytes]] = iter(())
        entry = stored = b""
        while at < len(keys):
            key, stop, sessions = keys[at], bisect_right(keys, keys[at], at), []
            prefix = SESSIONS + key
            start, steps = prefix + time_key(times[at] - self._gap + 1), 0 if entry else _MOST_STEPS
            while entry < start:
                if (steps := steps + 1) > _MOST_STEPS:
                    entries = self._store.scan(start, end)
                entry, stored = next(entries, (end, b""))
            while entry.startswith(prefix):
                (first, size), last = _decode(stored), key_time(entry[-8:])
                if first >= times[stop - 1] + self._gap:
                    break
                sessions.append(_Session(first, last, size, self._nothing(), last))
                entry, stored = next(entries, (end, b""))
            found.append((key, at := stop, sessions))
        return found

    def _change(
        self, key: bytes, time: int, stored: bytes | None, delta: Delta, live: list[_Session]
    ) -> None:
        """Apply a change to one instant. An instant is in a session only while its row count is positive."""
        old = widen(_decode(stored)) if stored else [0] * self._width
        new = list(map(add, old, delta.totals))
        self.unmatched += shortfall(old[0], new[0])
        at = bisect_left(live, time - self._gap + 1, key=_LAST)
        leaving = self._sum(key, time, time)[0] if new[0] <= 0 < old[0] else None
        held = self._write(key, time, new, delta.values, known=stored is not None)
        if (unmatched := held and new[0] <= 0) != (stored is not None and old[0] <= 0):
            self._unmatched.set(time, key, b"" if unmatched else None)
        if leaving is not None:
            live[at].add(leaving.negated(), -1)
            self._shrink(key, time, live, at)
        elif old[0] > 0:
            live[at].add(delta, 0)
        elif new[0] > 0:
            at = self._reached(time, live)
            if at + 1 < len(live) and live[at + 1].first < time + self._gap:
                self._merge(key, live, at)
            session = live[at]
            session.first, session.last = min(session.first, time), max(session.last, time)
            session.add(delta if stored is None else self._sum(key, time, time)[0], 1)

    def _write(self, key: bytes, time: int, totals: list[int], values: dict[bytes, int], known: bool) -> bool:
        """Returns whether the instant still holds anything."""
        instant, store = key + time_key(time), self._store
        prefix = INSTANT_VALUES + instant
        if values:
            self._instant_values.add([prefix + value for value in values], values.values(), new=not known)
        held = any(totals) or (self._multisets and next(store.scan(prefix, prefix_end(prefix)), None))
        store.put(INSTANTS + instant, _encode(narrow(totals)) if held else None)
        return bool(held)

    def _instants(self, key: bytes, first: int, last: int, reverse: bool) -> Iterator[tuple[int, list[int]]]:
        for entry, stored in self._store.scan(*_span(INSTANTS, key, first, last), reverse=reverse):
            if (totals := widen(_decode(stored)))[0] > 0:
                yield key_time(entry[-8:]), totals

    def _sum(self, key: bytes, first: int, last: int) -> tuple[Delta, int]:
        """All that the instants in a span hold, and how many they are."""
        delta, times = self._nothing(), set()
        for time, totals in self._instants(key, first, last, False):
            delta.totals = list(map(add, delta.totals, totals))
            times.add(time_key(time))
        start = len(INSTANT_VALUES) + len(key)
        span = _span(INSTANT_VALUES, key, first, last)
        for entry, count, _ in self._instant_values.entries(INSTANT_VALUES, *span) if self._multisets else ():
            if entry[start : start + 8] in times:
                value = entry[start + 8 :]
                delta.values[value] = delta.values.get(value, 0) + count
        return delta, len(times)

    def _move(self, key: bytes, first: int, last: int, source: _Session, target: _Session) -> None:
        delta, instants = self._sum(key, first, last)
        self._moved += instants + 2 * len(delta.values)
        source.add(delta.negated(), -instants)
        target.add(delta, instants)

    def _merge(self, key: bytes, live: list[_Session], at: int) -> None:
        earlier, later = live[at], live[at + 1]
        smaller, larger = (earlier, later) if earlier.size < later.size else (later, earlier)
        self._move(key, smaller.first, smaller.last, smaller, larger)
        larger.first, larger.last = earlier.first, later.last
        live[at : at + 2] = [larger]

    def _shrink(self, key: bytes, time: int, live: list[_Session], at: int) -> None:
        """Mend a session that has lost the instant at `time`."""
        session = live[at]
        before = next((t for t, _ in self._instants(key, session.first, time - 1, True)), None)
        after = next((t for t, _ in self._instants(key, time + 1, session.last, False)), None)
        if before is None and after is not None:
            session.first = after
        elif after is None and before is not None:
            session.last = before
        elif before is None or after is None:
            del live[at]
        elif after - before >= self._gap:
            if before - session.first < session.last - after:
                part, session.first = _Session(session.first, before, 0, self._nothing()), after
            else:
                part, session.last, at = _Session(after, session.last, 0, self._nothing()), before, at + 1
            self._move(key, part.first, part.last, session, part)
            live.insert(at, part)

    def _slot(self, key: bytes, last: int) -> bytes:
        return GROUPS + time_key(last + self._gap) + key

    def _regroup(self, touched: list[tuple[bytes, _Session]], budget: Budget) -> dict[bytes, Group]:
        """Move each session's group to the slot of its new end. One may take a slot that another has left."""
        store = self._store
        serial = int.from_bytes(store.get(_SERIAL) or b"")
        stored = store.get_many(
            [self._slot(k, s.stored_last) for k, s in touched if s.stored_last is not None]
        )
        moved = []
        for key, session in touched:
            if session.stored_last is None:
                serial += 1
                group = self.new(session.first, serial.to_bytes(8))
                store.put(_SERIAL, serial.to_bytes(8))
            else:
                group = load_group(stored[self._slot(key, session.stored_last)] or b"")
                store.put(self._slot(key, session.stored_last), None)
                store.put(SESSIONS + key + time_key(session.stored_last), None)
            moved.append(group)
        deltas = [session.delta for _, session in touched]
        totals = [[delta.totals[term] for delta in deltas] for term in range(self._width)]
        self.add(
            moved,
            totals,
            [change_of(delta.values) for delta in deltas] if self._multisets else [],
            budget,
        )
        groups = {}
        for (key, session), group in zip(touched, moved, strict=True):
            if session.size:
                group.start = session.first
                groups[self._slot(key, session.last)] = group
                store.put(SESSIONS + key + time_key(session.last), _encode((session.first, session.size)))
            elif group.shown is not None:
                self.withdrawn.append(group.shown)
        return groups

    def free(self, slot: bytes, group: Group, budget: Budget) -> bool:
        key, last = slot[KEY_AT:], time_of(slot) - self._gap
        if not (self._forget(key, group.start, last, budget) and super().free(slot, group, budget)):
            return False
        self._store.put(SESSIONS + key + time_key(last), None)
        return True

    def _forget(self, key: bytes, first: int, last: int, budget: Budget) -> bool:
        tables = (INSTANTS, INSTANT_VALUES) if self._multisets else (INSTANTS,)
        return all(self.delete(*_span(table, key, first, last), budget) for table in tables)

    def free_unmatched(self, horizon: int, budget: Budget) -> bool:
        timers = self._unmatched
        for entries in timers.due(timers.entry(horizon), budget):
            for entry, _ in entries:
                if not self._forget(entry[KEY_AT:], time_of(entry), time_of(entry), budget):
                    timers.cursor = entry
                    return True
                self._store.put(entry, None)
        return timers.more


def _span(table: bytes, key: bytes, first: int, last: int) -> tuple[bytes, bytes]:
    return table + key + time_key(first), table + key + time_key(last + 1)
