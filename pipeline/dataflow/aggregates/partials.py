"""Partials: rows that have been added up by group and pane, and are yet to be added to the stored groups."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from pipeline.data.vectors import take, values
from pipeline.dataflow.aggregates.exact import narrow, widen
from pipeline.dataflow.aggregates.loops import add_at, merge_at, number_groups
from pipeline.dataflow.state.backlog import PIECE_BYTES, Backlog, parts
from pipeline.dataflow.state.store import Store

T = TypeVar("T")
_ENTRY_BYTES = 16  # few are smaller, so this tells without encoding them that partials must be divided


class Partials(msgspec.Struct, array_like=True):
    """Parallel columns."""

    keys: list[bytes]
    panes: list[int]
    totals: list[list[Any]]  # a column for each term; when stored or sent, narrowed
    values: list[dict[bytes, int]]  # changes to the multisets; no column if the aggregate has none

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> "Partials":
        totals = [column[part] for column in self.totals]
        return Partials(self.keys[part], self.panes[part], totals, self.values[part])

    @property
    def entries(self) -> int:
        """How many entries of state they change, if each is in one window."""
        return len(self.keys) + sum(map(len, self.values))

    def pick(self, indexes: Sequence[int]) -> "Partials":
        places = tuple(indexes)

        def of(column: list[T]) -> list[T]:
            return values(take(column, places)) if column else []

        return Partials(of(self.keys), of(self.panes), list(map(of, self.totals)), of(self.values))

    def narrowed(self) -> "Partials":
        return replace(self, totals=list(map(narrow, self.totals)))

    def widened(self) -> "Partials":
        return replace(self, totals=list(map(widen, self.totals)))

    def halves(self) -> "tuple[Partials, Partials] | None":
        """None if they cannot be divided. A single group's totals go last, behind its values."""
        if (count := len(self)) > 1:
            return self[: count // 2], self[count // 2 :]
        if not self.values or len(self.values[0]) < 2:
            return None
        entries, nothing = iter(self.values[0].items()), [[0] for _ in self.totals]
        first, second = dict(islice(entries, len(self.values[0]) // 2)), dict(entries)
        return replace(self, totals=nothing, values=[first]), replace(self, values=[second])

    def pieces(self, most_bytes: int) -> Iterator[bytes]:
        """Of narrowed partials, encoded."""
        size, encoded = _ENTRY_BYTES * self.entries, b""
        if size <= most_bytes or len(self) == 1:
            size = len(encoded := msgspec.msgpack.encode(self))
        if size > most_bytes and len(self) > 1:
            for part in parts(len(self), size, most_bytes):
                yield from self[part].pieces(most_bytes)
        elif size > most_bytes and (halves := self.halves()):
            for half in halves:
                yield from half.pieces(most_bytes)
        else:
            yield encoded


def backlog_of_partials(store: Store, name: str) -> Backlog[Partials]:
    return Backlog(
        store,
        name,
        lambda piece: msgspec.msgpack.decode(piece, type=Partials).widened(),
        lambda partials: partials.narrowed().pieces(PIECE_BYTES),
    )


class Sums:
    """Partials that are being added up, so that each key and pane is there once."""

    def __init__(self, width: int, values_a_row: int = 1) -> None:
        self._values_a_row = values_a_row
        self.partials = Partials([], [], [[] for _ in range(width)], [])
        self.values = 0
        """How many entries their changes to multisets have."""
        self._numbers: dict[int, dict[bytes, int]] = {}

    def __len__(self) -> int:
        """In rows of a budget."""
        return len(self.partials.keys) + self.values // self._values_a_row

    def slots(self, keys: list[bytes], panes: list[int]) -> list[int]:
        """The place of each key and pane. New ones get totals of zero."""
        held = self.partials
        slots = number_groups(self._numbers, held.keys, held.panes, keys, panes)
        if new := len(held.keys) - len(held.totals[0]):
            for totals in held.totals:
                totals.extend(repeat(0, new))
        return slots

    def add(self, other: Partials) -> None:
        slots = self.slots(other.keys, other.panes)
        for totals, terms in zip(self.partials.totals, other.totals, strict=True):
            add_at(totals, slots, terms, None, None)
        if other.values:
            self.values += merge_at(self.partials.values, slots, other.values)
