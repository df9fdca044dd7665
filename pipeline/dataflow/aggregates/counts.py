"""Changes to multisets, with no Python object for a value. All that is here is also compiled.

An *entry* is a multiset's index, then an encoded value. A *change* is some entries, one after another, each
with its length before it and its weight after. No entry is there twice. A *slot* is the number of a group.
"""

from collections.abc import Iterator, Mapping
from itertools import compress, repeat
from typing import TYPE_CHECKING, Any, TypeAlias

from pipeline.data.binary import Cursor, sized, varint
from pipeline.data.native import AVAILABLE, compiled, or_compiled
from pipeline.data.scalars import DecodeError
from pipeline.data.vectors import Vector, values
from pipeline.dataflow.aggregates.layout import NULL

Change: TypeAlias = bytes


def chosen(slots: list[int], items: Any, weights: list[int] | None, where: "Vector | None") -> Iterator[Any]:
    """Each row's slot, item and weight, which is 1 if there are none. `where` says which rows count."""
    rows = zip(slots, items, weights or repeat(1), strict=False)
    return rows if where is None else compress(rows, values(where))


def _entries(change: Change) -> Iterator[tuple[bytes, int, int]]:
    """Each with its weight, and where it starts."""
    cursor = Cursor(change)
    while (start := cursor.position) < len(change):
        if not (entry := cursor.blob()):
            raise DecodeError("a multiset's entry is empty")
        yield entry, cursor.long(), start


@or_compiled
def counts_in(change: Change) -> dict[bytes, int]:
    return {entry: weight for entry, weight, _ in _entries(change)}


@or_compiled
def change_of(counts: Mapping[bytes, int]) -> Change:
    return b"".join([sized(entry) + varint(weight) for entry, weight in counts.items() if weight])


@or_compiled
def entries_in(changes: list[Change]) -> int:
    return sum(1 for change in changes for _ in _entries(change))


@or_compiled
def halved(change: Change) -> tuple[Change, Change]:
    """The first is empty if there are not two entries."""
    starts = [start for _, _, start in _entries(change)] or [0]
    return change[: (middle := starts[len(starts) // 2])], change[middle:]


class PlainCounts:
    """The changes to many groups, while they are being added up."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, bytes], int] = {}

    def __len__(self) -> int:
        """Its entries, with those whose weights have cancelled."""
        return len(self._weights)

    def _add(self, slot: int, entry: bytes, weight: int) -> None:
        self._weights[slot, entry] = self._weights.get((slot, entry), 0) + weight

    def add_values(
        self, slots: list[int], index: int, keys: list[Any], weights: list[int] | None, where: "Vector | None"
    ) -> None:
        """Add each row's encoded value to one multiset of its group, unless it is NULL or None."""
        tag = bytes([index])
        for slot, key, weight in chosen(slots, keys, weights, where):
            if key is not None and key != NULL:
                self._add(slot, tag + key, weight)

    def add_changes(self, slots: list[int], changes: list[Change]) -> None:
        for slot, change in zip(slots, changes, strict=True):
            for entry, weight, _ in _entries(change):
                self._add(slot, entry, weight)

    def changes(self, groups: int) -> list[Change]:
        """One for each slot. Entries are in the order in which they first came."""
        counts: list[dict[bytes, int]] = [{} for _ in range(groups)]
        for (slot, entry), weight in self._weights.items():
            counts[slot][entry] = weight
        return list(map(change_of, counts))


if TYPE_CHECKING:
    Counts = PlainCounts
else:
    Counts = compiled.Counts if AVAILABLE else PlainCounts
