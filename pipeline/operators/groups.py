"""Stored groups, and how a change is added to them.

A group's slot is its window's end followed by its key, so the groups that a watermark lets out, or a horizon
frees, are one range of the store.
"""

from collections.abc import Iterable
from operator import add

import msgspec

from pipeline.changelog.halves import consolidate
from pipeline.changelog.tables import GROUPS, VALUES, time_key
from pipeline.operators.exact import narrow, widen
from pipeline.operators.layout import Group, Summary
from pipeline.operators.partials import Grouping
from pipeline.operators.windows import Session
from pipeline.state.store import Store, prefix_end

KEY_AT = len(GROUPS) + 8

_encode = msgspec.msgpack.encode
_decode = msgspec.msgpack.decode
_decode_group = msgspec.msgpack.Decoder(Group).decode


class Delta(msgspec.Struct, gc=False):
    """A change to a group's totals and multisets."""

    totals: list[int]
    values: dict[bytes, int]

    def add(self, other: "Delta") -> None:
        self.totals = list(map(add, self.totals, other.totals))
        if other.values:
            consolidate(self.values, list(other.values), list(other.values.values()))

    def negated(self) -> "Delta":
        return Delta([-total for total in self.totals], {value: -n for value, n in self.values.items()})

    def copy(self) -> "Delta":
        return Delta(self.totals, dict(self.values))


def load_group(stored: bytes) -> Group:
    group = _decode_group(stored)
    group.totals = widen(group.totals)
    return group


def has_values(group: Group) -> bool:
    return any(summary.distinct or summary.owed for summary in group.summaries)


class Groups:
    """Groups in windows whose bounds are fixed, or in no window."""

    def __init__(self, grouping: Grouping, store: Store) -> None:
        self._grouping, self._store = grouping, store
        self._width, self._multisets = grouping.layout.width, len(grouping.layout.multisets)
        self.unmatched = 0  # retractions seen of rows that were not there
        self.withdrawn: list[bytes] = []  # shown rows of groups that no longer have a slot

    def windows(self, pane: int) -> list[tuple[int, int]]:
        window = self._grouping.window
        return [(0, 0)] if window is None or isinstance(window, Session) else window._windows(pane)

    def is_behind(self, pane: int, horizon: int) -> bool:
        """Whether a change in this pane would touch state that the horizon frees."""
        return pane < horizon and self.windows(pane)[0][1] <= horizon

    def new(self, start: int, identity: bytes) -> Group:
        summaries = [Summary() for _ in range(self._multisets)]
        return Group(start, [0] * self._width, summaries, VALUES + identity if summaries else b"")

    def apply(self, deltas: dict[tuple[bytes, int], Delta]) -> dict[bytes, Group]:
        """Add deltas, given by key and pane. Returns the groups touched, by slot, for `save`."""
        prefixes: dict[int, list[tuple[bytes, int]]] = {}
        by_slot: dict[tuple[bytes, int], Delta] = {}
        for (key, pane), delta in deltas.items():
            if (windows := prefixes.get(pane)) is None:
                windows = prefixes[pane] = [
                    (GROUPS + time_key(end), start) for start, end in self.windows(pane)
                ]
            for prefix, start in windows:
                own = delta if len(windows) == 1 else delta.copy()
                if (held := by_slot.setdefault((prefix + key, start), own)) is not own:
                    held.add(own)
        stored = self._store.get_many([slot for slot, _ in by_slot])
        groups = {
            slot: load_group(found) if (found := stored[slot]) else self.new(start, slot[1:])
            for slot, start in by_slot
        }
        self.add(list(zip(groups.values(), by_slot.values(), strict=True)))
        return groups

    def add(self, changes: list[tuple[Group, Delta]]) -> None:
        counts = self._store.get_many(g.values_at + value for g, delta in changes for value in delta.values)
        for group, delta in changes:
            before = group.totals[0]
            group.totals = totals = list(map(add, group.totals, delta.totals))
            owed = self._add_values(group, delta.values, counts) if delta.values else 0
            if totals[0] <= 0:
                owed = max(owed, min(before, 0) - totals[0], totals[0] == 0 and before >= 0 and any(totals))
            self.unmatched += owed

    def _add_values(self, group: Group, values: dict[bytes, int], counts: dict[bytes, bytes | None]) -> int:
        store, owed = self._store, 0
        gone = set()
        for entry, weight in values.items():
            key, summary, value = group.values_at + entry, group.summaries[entry[0]], entry[1:]
            old = _decode(stored) if (stored := counts[key]) else 0
            new = old + weight
            store.put(key, _encode(new) if new else None)
            summary.owed += (new < 0) - (old < 0)
            owed += max(min(old, 0) - new, 0)
            if old <= 0 < new:
                summary.least = min(summary.least or value, value)
                summary.greatest = max(summary.greatest, value)
                summary.distinct += 1
            elif new <= 0 < old:
                summary.distinct -= 1
                gone.add(entry)
        for index, summary in enumerate(group.summaries if gone else ()):
            tag = bytes([index])
            if not summary.distinct:
                summary.least = summary.greatest = b""
                continue
            if tag + summary.least in gone:
                summary.least = self._outermost(group.values_at + tag, summary, reverse=False)
            if tag + summary.greatest in gone:
                summary.greatest = self._outermost(group.values_at + tag, summary, reverse=True)
        return owed

    def _outermost(self, prefix: bytes, summary: Summary, *, reverse: bool) -> bytes:
        # Starting from the old extreme skips the tombstones of all the extremes before it.
        entries = self._store.scan(prefix + summary.least, prefix + summary.greatest + b"\0", reverse=reverse)
        return next(key for key, count in entries if _decode(count) > 0)[len(prefix) :]

    def save(self, groups: dict[bytes, Group]) -> None:
        """Store groups. One goes only when every accumulator is zero: a count of 0 with a sum of 2 stays."""
        put = self._store.put
        for slot, group in groups.items():
            if any(group.totals) or has_values(group):
                group.totals = narrow(group.totals)
                put(slot, _encode(group))
            else:
                put(slot, None)

    def free(self, slot: bytes, group: Group) -> None:
        self._store.put(slot, None)
        if has_values(group):
            self.delete(self._store.scan(group.values_at, prefix_end(group.values_at)))

    def delete(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        for key, _ in list(entries):
            self._store.put(key, None)
