"""Partials: rows that have been added up by group and pane, and are yet to be added to the stored groups."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from pipeline.data.vectors import take, values
from pipeline.dataflow.aggregates.counts import Change, Counts, change_of, counts_in, entries_in, halved
from pipeline.dataflow.aggregates.exact import narrow, widen
from pipeline.dataflow.aggregates.loops import add_at, number_groups
from pipeline.dataflow.state.backlog import PIECE_BYTES, Backlog, parts
from pipeline.dataflow.state.store import Store

T = TypeVar("T")
_GROUP_BYTES = 16  # few are smaller, so this tells without encoding them that partials must be divided


class Partials(msgspec.Struct, array_like=True):
    """Parallel columns."""

    keys: list[bytes]
    panes: list[int]
    totals: list[list[Any]]  # a column for each term; when stored or sent, narrowed
    values: list[Change]  # to the multisets; no column if the aggregate has none

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, part: slice) -> Self:
        totals = [column[part] for column in self.totals]
        return type(self)(self.keys[part], self.panes[part], totals, self.values[part])

    @property
    def entries(self) -> int:
        """How many entries of state they change, if each is in one window."""
        return len(self.keys) + entries_in(self.values)

    def pick(self, indexes: Sequence[int]) -> "Partials":
        places = tuple(indexes)

        def of(column: list[T]) -> list[T]:
            return values(take(column, places)) if column else []

        return Partials(of(self.keys), of(self.panes), list(map(of, self.totals)), of(self.values))

    def narrowed(self) -> "Partials":
        return replace(self, totals=list(map(narrow, self.totals)))

    def halves(self) -> "tuple[Partials, Partials] | None":
        """None if they cannot be divided. A single group's totals go last, behind its values."""
        if (count := len(self)) > 1:
            return self[: count // 2], self[count // 2 :]
        first, second = halved(self.values[0] if self.values else b"")
        if not first:
            return None
        return replace(self, totals=[[0] for _ in self.totals], values=[first]), replace(
            self, values=[second]
        )

    def pieces(self, most_bytes: int, *, as_maps: bool = False) -> Iterator[bytes]:
        """Of narrowed partials, encoded as `EncodedPartials`."""
        size, encoded = _GROUP_BYTES * len(self) + sum(map(len, self.values)), b""
        if size <= most_bytes or len(self) == 1:
            changes = list(map(counts_in, self.values)) if as_maps else self.values
            size = len(encoded := msgspec.msgpack.encode((self.keys, self.panes, self.totals, changes)))
        if size > most_bytes and len(self) > 1:
            for part in parts(len(self), size, most_bytes):
                yield from self[part].pieces(most_bytes, as_maps=as_maps)
        elif size > most_bytes and (halves := self.halves()):
            for half in halves:
                yield from half.pieces(most_bytes, as_maps=as_maps)
        else:
            yield encoded


class EncodedPartials(Partials):
    """As they are stored or sent. Unless the aggregate is compact, a change is a map of weights."""

    values: list[Change | dict[bytes, int]]  # type: ignore[assignment]

    def opened(self) -> Partials:
        changes = [each if isinstance(each, bytes) else change_of(each) for each in self.values]
        return Partials(self.keys, self.panes, list(map(widen, self.totals)), changes)


def backlog_of_partials(store: Store, name: str, *, as_maps: bool) -> Backlog[Partials]:
    return Backlog(
        store,
        name,
        lambda piece: msgspec.msgpack.decode(piece, type=EncodedPartials).opened(),
        lambda partials: partials.narrowed().pieces(PIECE_BYTES, as_maps=as_maps),
    )


class Sums:
    """Partials that are being added up, so that each key and pane is there once."""

    def __init__(self, width: int, values_a_row: int = 1) -> None:
        self._values_a_row = values_a_row
        self.held = Partials([], [], [[] for _ in range(width)], [])
        """Without their values, which are in `counts`."""
        self.counts: Counts | None = None
        self._numbers: dict[int, dict[bytes, int]] = {}

    def __len__(self) -> int:
        """In rows of a budget."""
        return len(self.held.keys) + len(self.counts or ()) // self._values_a_row

    def slots(self, keys: list[bytes], panes: list[int]) -> list[int]:
        """The place of each key and pane. New ones get totals of zero."""
        held = self.held
        slots = number_groups(self._numbers, held.keys, held.panes, keys, panes)
        if new := len(held.keys) - len(held.totals[0]):
            for totals in held.totals:
                totals.extend(repeat(0, new))
        return slots

    def add(self, other: Partials) -> None:
        slots = self.slots(other.keys, other.panes)
        for totals, terms in zip(self.held.totals, other.totals, strict=True):
            add_at(totals, slots, terms, None, None)
        if other.values:
            self.counting().add_changes(slots, other.values)

    def counting(self) -> Counts:
        """Once this has been called, the total has a column of values."""
        if self.counts is None:
            self.counts = Counts()
        return self.counts

    def total(self) -> Partials:
        return replace(self.held, values=[] if self.counts is None else self.counts.changes(len(self.held)))
