"""A task's open dead letters.

The task keeps an entry in its state for each, and removes it in the transaction that redrives it, so a
letter re-enters once. Where order by key matters, the entry also learns when a later change overtakes it.
"""

from collections.abc import Collection
from typing import Any

import msgspec

from pipeline.changelog.messages import MAX_ROW_BYTES
from pipeline.changelog.tables import OPEN_LETTERS
from pipeline.operators.letters import DeadLetter
from pipeline.records.types import record_type
from pipeline.state.store import Store


class _Entry(msgspec.Struct, array_like=True):
    step: str
    watched: bytes | None
    overtaken: bool = False


class Mailbox:
    def __init__(self, stage: str, partition: int, store: Store, serial: int) -> None:
        self._stage, self._partition, self._store = stage, partition, store
        self.serial = serial
        self.letters: list[DeadLetter] = []
        self._watched: dict[str, dict[bytes, list[str]]] = {}
        stored = store.scan_prefix(OPEN_LETTERS)
        for key, value in sorted(stored, key=lambda item: len(item[0])):  # by serial number
            entry = msgspec.msgpack.decode(value, type=_Entry)
            if entry.watched is not None:
                self._watch(entry.step, entry.watched, key[1:].decode())

    def _watch(self, step: str, key: bytes, id: str) -> None:
        self._watched.setdefault(step, {}).setdefault(key, []).append(id)

    def _put(self, id: str, entry: _Entry | None) -> None:
        self._store.put(OPEN_LETTERS + id.encode(), None if entry is None else msgspec.msgpack.encode(entry))

    def post(self, *, step: str, watch: bytes | None = None, **fields: Any) -> None:
        """Write a letter. A later change to the key `watch`, at this step, will bar its redrive."""
        self.serial += 1
        id = f"{self._stage}:{self._partition}:{self.serial}"
        if sum(len(fields.get(name) or b"") for name in ("key", "value")) > 2 * MAX_ROW_BYTES:
            fields |= {"key": None, "value": None, "truncated": True}
            watch = None
        self.letters.append(DeadLetter(id=id, status="open", stage=self._stage, step=step, **fields))
        self._put(id, _Entry(step, watch))
        if watch is not None:
            self._watch(step, watch, id)

    def watched(self, step: str) -> Collection[bytes]:
        return self._watched.get(step, ())

    def overtake(self, step: str, key: bytes, by: str | None = None) -> None:
        """Note that `key` has changed: by a new record, or by a letter, which overtakes only earlier ones."""
        ids = self._watched.get(step, {}).pop(key, [])
        earlier = ids.index(by) if by in ids else len(ids)
        for id in ids[:earlier]:
            if self.is_open(id):
                self._put(id, _Entry(step, None, overtaken=True))
        for id in ids[earlier + 1 :]:
            self._watch(step, key, id)

    def is_open(self, id: str) -> bool:
        return self._store.get(OPEN_LETTERS + id.encode()) is not None

    def close(self, letter: DeadLetter, refusal: str = "") -> bool:
        """Close an open letter. Returns whether it may re-enter its step."""
        entry = msgspec.msgpack.decode(self._store.get(OPEN_LETTERS + letter.id.encode()) or b"", type=_Entry)
        self._put(letter.id, None)
        if letter.truncated:
            refusal = "Its content could not be kept: it was too large, or did not fit its type."
        elif entry.overtaken:
            refusal = "Its key has changed since, and a redrive would undo that change."
        elif entry.watched is not None and not refusal:
            self.overtake(entry.step, entry.watched, by=letter.id)
        status = "refused" if refusal else "redriven"
        fields = record_type(DeadLetter).as_dict(letter)
        fields.update(status=status, note=refusal)
        self.letters.append(DeadLetter(**fields))
        return not refusal
