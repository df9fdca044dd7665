"""Where the values of groups' multisets are stored.

As the first release has it, each distinct value is an entry of state. An entry costs more to write than
a hundred bytes do, so a *compact* aggregate has two other ways:

- While a group has few values, they are a block inside the group's own entry.
- Beyond that, values that are only counted go into buckets, which all the filtered counts of a field share.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from pipeline.dataflow.aggregates.counts import Change, counts_in, entries_in
from pipeline.dataflow.aggregates.grouping import Grouping
from pipeline.dataflow.aggregates.layout import Group, Multiset, Summary
from pipeline.dataflow.aggregates.loops import (
    EMPTY_BLOCK,
    held_in,
    into_buckets,
    keep_winners,
    merge_block,
    summarize,
)
from pipeline.dataflow.budget import ROW_BYTES
from pipeline.dataflow.state.arrangement import WEIGHT, Arrangement
from pipeline.dataflow.state.store import Store
from pipeline.dataflow.state.tables import VALUES

# A block is written whole, so it may be only so large, and larger by so much for each byte of its change.
BLOCK_BYTES, BYTES_A_CHANGE, LARGEST_BLOCK = 2 << 10, 12, 16 << 10


def is_inline(group: Group) -> bool:
    return not group.values_at.startswith(VALUES)


class Multisets:
    def __init__(self, grouping: Grouping, store: Store) -> None:
        self._store, self._values = store, Arrangement(store, WEIGHT)
        multisets, self._winners = grouping.layout.multisets, grouping.only_winners
        self._whole = len(multisets) > len(self._winners)
        self._summing = {each.index: each for each in multisets if each.terms}
        counted = [each for each in multisets if grouping.compact and each.only_counted]
        first = {each.field: each.index for each in reversed(counted)}
        self._homes = {each.index: first[each.field] for each in counted}
        self._values_a_row, self.work = grouping.values_a_row, 0
        """What has been written beyond what the changed values count for, in rows of a budget."""
        self.entries_a_value = 1.0
        """What was last written for each changed value outside its group's entry. Buckets make it less."""

    def read(self, group: Group, multiset: Multiset) -> Iterator[tuple[Any, int]]:
        tag, decode = bytes([multiset.index]), multiset.codec.decode
        if is_inline(group):
            return ((decode(value), count) for value, count in _held(group, tag))
        prefix = group.values_at + tag
        return ((decode(key[len(prefix) :]), count) for key, count, _ in self._values.scan(prefix))

    def make_room(self, slots: list[bytes], groups: list[Group], changes: list[Change], room: int) -> int:
        """Move out the blocks that their changes would make too large, until its `work` passes `room`.

        Returns how many of the groups, from the first on, are ready for `add`.
        """
        for at, change in enumerate(changes if self._whole else ()):
            size = len(groups[at].values_at) + len(change)
            large = size > LARGEST_BLOCK or size > BLOCK_BYTES + BYTES_A_CHANGE * len(change)
            if large and change and is_inline(groups[at]):
                if self.work > room:
                    return at
                self._move_out(slots[at], groups[at])
        return len(groups)

    def add(self, groups: list[Group], changes: list[Change]) -> dict[int, int]:
        """Returns, by a group's index, how many retractions found no value."""
        if self._winners:
            changes = keep_winners(groups, changes, self._winners)
        lacking: dict[int, int] = {}
        outside: list[tuple[int, Group, Change]] = []
        gone: list[bytes] = []
        written = 0
        for at, change in enumerate(changes if self._whole else ()):
            group = groups[at]
            if not change:
                continue
            if not is_inline(group):
                outside.append((at, group, change))
                continue
            group.values_at, lacking[at] = merge_block(
                group.values_at, change, group.summaries, self._homes, gone
            )
            written += len(group.values_at)
            if gone:
                self._mend_ends(group, gone)
        self.work += written // ROW_BYTES
        return lacking | self._add_outside(outside) if outside else lacking

    def _move_out(self, slot: bytes, group: Group) -> None:
        held, group.values_at = held_in(group.values_at), VALUES + slot[1:]
        kept = enumerate(group.summaries)
        group.summaries = tuple(each if index in self._winners else Summary() for index, each in kept)
        self._add_outside([(0, group, held)])
        self.work += entries_in([held]) // self._values_a_row

    def _add_outside(self, changes: list[tuple[int, Group, Change]]) -> dict[int, int]:
        lacking, staged = dict.fromkeys((at for at, _, _ in changes), 0), len(self._store.staged)
        changed = entries_in([change for *_, change in changes])
        if self._homes:
            changes = self._add_to_buckets(changes, lacking)
        each = [(at, group, counts_in(change)) for at, group, change in changes]
        entries = [group.values_at + entry for _, group, change in each for entry in change]
        counts = self._values.add(entries, [weight for *_, change in each for weight in change.values()])
        olds, again, gone = iter(counts), iter(counts), list[bytes]()
        for at, group, change in each:
            lacking[at] += summarize(group.summaries, change, olds, gone)
            if gone:
                self._mend_ends(group, gone)
            if self._summing:
                for (entry, weight), old in zip(change.items(), islice(again, len(change)), strict=True):
                    if entry[0] in self._summing and (sign := (old + weight > 0) - (old > 0)):
                        group.totals = self._summing[entry[0]].count(group.totals, entry[1:], sign)
        written = len(self._store.staged) - staged
        self.work += max(written - changed // self._values_a_row, 0)
        if written:
            self.entries_a_value = written / changed
        return lacking

    def _add_to_buckets(
        self, changes: list[tuple[int, Group, Change]], lacking: dict[int, int]
    ) -> list[tuple[int, Group, Change]]:
        """Returns the changes that are left."""
        homes, staged, left = self._homes, self._store.staged, []
        parted = [into_buckets(group.values_at, change, homes) for _, group, change in changes]
        stored = iter(self._store.read([key for buckets, _ in parted for key in buckets]))
        for (at, group, _), (buckets, rest) in zip(changes, parted, strict=True):
            for key, change in buckets.items():
                block, short = merge_block(next(stored) or EMPTY_BLOCK, change, group.summaries, homes, [])
                staged[key] = None if block == EMPTY_BLOCK else block
                lacking[at] += short
            if rest:
                left.append((at, group, rest))
        return left

    def _mend_ends(self, group: Group, gone: list[bytes]) -> None:
        """It empties `gone`."""
        for entry in gone:
            tag, value, summary = entry[:1], entry[1:], group.summaries[entry[0]]
            if not summary.distinct:
                summary.least = summary.greatest = b""
            if value == summary.least:
                summary.least = self._outermost(group, tag, summary, reverse=False)
            if value == summary.greatest:
                summary.greatest = self._outermost(group, tag, summary, reverse=True)
        gone.clear()

    def _outermost(self, group: Group, tag: bytes, summary: Summary, *, reverse: bool) -> bytes:
        if is_inline(group):
            return _held(group, tag)[-1 if reverse else 0][0]
        # Starting from the old extreme skips the tombstones of all the extremes before it.
        prefix = group.values_at + tag
        bounds = prefix + summary.least, prefix + summary.greatest + b"\0"
        return next(self._values.scan(prefix, *bounds, reverse=reverse))[0][len(prefix) :]


def _held(group: Group, tag: bytes) -> list[tuple[bytes, int]]:
    """The values of one multiset in a group's block, in order, with their counts."""
    counts = counts_in(held_in(group.values_at))
    return [(entry[1:], count) for entry, count in counts.items() if count > 0 and entry.startswith(tag)]
