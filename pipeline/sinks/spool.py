"""The records that a feed has read, and may not write until their epoch is complete in every partition."""

import sqlite3
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from operator import methodcaller
from pathlib import Path

import msgspec

from pipeline.data.messages import Message, Record, value_sizes
from pipeline.kafka.cluster import Partition

MOST_BYTES = 32 << 20
_RECORD_BYTES = 300  # what the client holds beside a record's value
_load = msgspec.msgpack.Decoder(list[tuple[bytes | None, bytes | None, int]]).decode


def _size(messages: Sequence[Message]) -> int:
    return value_sizes(messages)[0] + _RECORD_BYTES * len(messages)


class Spool:
    """What does not fit in memory goes to a scratch file, which is of no use after a restart."""

    def __init__(self, file: Path) -> None:
        self._file, self._bytes = file, 0
        self._database: sqlite3.Connection | None = None
        self._runs: defaultdict[Partition, deque[Sequence[Message] | int]] = defaultdict(deque)
        self.clear()

    def holds(self, partition: Partition) -> bool:
        return bool(self._runs[partition])

    def add(self, partition: Partition, messages: Sequence[Message]) -> None:
        if self._bytes < MOST_BYTES:
            self._bytes += _size(messages)
            self._runs[partition].append(messages)
            return
        if self._database is None:
            self._database = sqlite3.connect(self._file, isolation_level=None, check_same_thread=False)
            self._database.executescript(
                "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE runs (run BLOB)"
            )
        run = msgspec.msgpack.encode([(each.key(), each.value(), each.offset()) for each in messages])
        self._runs[partition].append(
            self._database.execute("INSERT INTO runs VALUES (?)", [run]).lastrowid or 0
        )

    def take(self, partition: Partition, end: int) -> Iterator[Sequence[Message]]:
        """The records before that offset, a run at a time."""
        runs = self._runs[partition]
        while runs:
            if isinstance(run := runs.popleft(), int):
                run = self._unspill(run)
            else:
                self._bytes -= _size(run)
            if count := bisect_left(run, end, key=methodcaller("offset")):
                yield run[:count]
            if rest := run[count:]:
                self._bytes += _size(rest)
                runs.appendleft(rest)
                return

    def _unspill(self, row: int) -> list[Message]:
        assert self._database is not None
        [run] = self._database.execute("SELECT run FROM runs WHERE rowid = ?", [row]).fetchone()
        self._database.execute("DELETE FROM runs WHERE rowid = ?", [row])
        return [Record(*record, 0) for record in _load(run)]

    def clear(self) -> None:
        if self._database is not None:
            self._database.close()
        self._file.unlink(missing_ok=True)
        self._database, self._bytes = None, 0
        self._runs.clear()
