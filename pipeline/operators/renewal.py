"""Rewrites a task's stored rows in their type's current version, when `pipeline schema migrate` asks.

The task does this itself, between its other work and in its own transactions, so no newer write can be
overwritten. Its place is part of its state, so it goes on after a crash.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from pipeline.operators.context import Context, Progress
from pipeline.operators.step import Step
from pipeline.records.binary import varint
from pipeline.records.types import RecordType
from pipeline.state.store import prefix_end

MOST_A_COMMIT = 10_000


class RowTable(NamedTuple):
    """A range of a task's state whose entries hold packed rows."""

    step: str
    prefix: bytes
    type: RecordType
    row: Callable[[bytes], bytes | None]  # from an entry's value


class _Place(msgspec.Struct, array_like=True):
    version: int
    request: int
    cursor: bytes | None  # None once the table is done


class _Note(msgspec.Struct, array_like=True):
    places: dict[bytes, _Place] = {}


class Renewal(Step):
    """Flushes before the steps that own the tables."""

    def __init__(self, context: Context, tables: Sequence[RowTable], owners: Callable[[str], Step]) -> None:
        super().__init__("/renewal", context)
        self._tables, self._owner = tables, owners
        self._note = self.load_note(_Note)

    def flush(self, progress: Progress) -> Progress:
        for table in self._tables:
            type = table.type
            deployed = self.context.history.deployed(type.name, type.version)
            if deployed is None or not deployed.rewrites:
                continue
            place = self._note.places.get(table.prefix)
            if place is None or (place.version, place.request) != (type.version, deployed.rewrites):
                place = self._note.places[table.prefix] = _Place(
                    type.version, deployed.rewrites, table.prefix
                )
            if place.cursor is not None:
                place.cursor = self._advance(table, place.cursor)
                self.context.busy |= place.cursor is not None
                self.save_note(self._note)
        return progress

    def _advance(self, table: RowTable, cursor: bytes) -> bytes | None:
        entries = list(islice(self.context.store.scan(cursor, prefix_end(table.prefix)), MOST_A_COMMIT + 1))
        current, owner = varint(table.type.version), self._owner(table.step)
        for key, value in entries[:MOST_A_COMMIT]:
            if (row := table.row(value)) is not None and not row.startswith(current):
                owner.renew(key, value)
        return entries[-1][0] if len(entries) > MOST_A_COMMIT else None
