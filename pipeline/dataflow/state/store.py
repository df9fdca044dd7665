"""The store that operators read and write.

Writes are staged in memory and reach the backend only after the Kafka transaction that carries them has
committed. To undo them, drop the store.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from typing import NamedTuple, Protocol

from sortedcontainers import SortedList

from pipeline.dataflow.state.cache import Cache
from pipeline.errors import PipelineError

_LAST_NOTED = b"\xff"
_NOTED_BYTES = 256  # of a value, which cost as much to step over as one more key
_owners = count()


class StateError(PipelineError):
    """Local state could not be read or written. If it is `damaged`, only a restore can mend it."""

    def __init__(self, message: str, *, damaged: bool) -> None:
        super().__init__(message)
        self.damaged = damaged


class Checkpoint(NamedTuple):
    """How much of which changelog a backend holds, and when it last held all of it."""

    topic_id: str
    offset: int
    fresh_at: int


class Backend(Protocol):
    def checkpoint(self) -> Checkpoint | None: ...

    def get_many(self, keys: list[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]: ...

    def write(self, changes: Mapping[bytes, bytes | None], checkpoint: Checkpoint) -> None:
        """Apply the changes (None deletes) and the checkpoint, all or nothing."""

    def size(self) -> int:
        """Roughly how many bytes it holds."""


def prefix_end(prefix: bytes) -> bytes:
    """The first key after all those that start with `prefix`."""
    head = prefix.rstrip(b"\xff")
    return head[:-1] + bytes([head[-1] + 1])


class Store:
    """`cache` is one that it shares, or the bytes for its own. With any, all writes must go through it."""

    def __init__(self, backend: Backend, cache: Cache | int) -> None:
        self.backend, self._owner = backend, next(_owners)
        self.cache = Cache(cache) if isinstance(cache, int) else cache
        self.staged: dict[bytes, bytes | None] = {}
        # Most commits never scan, so staged keys are sorted only on demand.
        self._staged_order: SortedList[bytes] = SortedList()
        self._noted, self._lapses = b"", 0
        self._credit = 16  # how many of the backend's keys `_note_keys` may go through

    def put(self, key: bytes, value: bytes | None) -> None:
        """Stage a write. None deletes."""
        self.staged[key] = value

    def get(self, key: bytes) -> bytes | None:
        return self.read([key])[0]

    def get_many(self, keys: Iterable[bytes]) -> dict[bytes, bytes | None]:
        listed = list(keys)
        return dict(zip(listed, self.read(listed), strict=True)) if listed else {}

    def read(self, keys: list[bytes]) -> list[bytes | None]:
        """The value of each key, in their order."""
        found, unknown = self.cache.find(self._owner, keys, self.staged, self._noted_below())
        if not unknown:
            return found
        wanted = keys if len(unknown) == len(keys) else [keys[at] for at in unknown]
        fetched = self._fetch(wanted)
        if self.cache.limit:
            self.cache.keep(self._owner, dict(zip(wanted, fetched, strict=True)))
            self._credit += fetched.count(None)
        if wanted is keys:
            return fetched
        for at, value in zip(unknown, fetched, strict=True):
            found[at] = value
        return found

    def _noted_below(self) -> bytes:
        """The cache's filter has all the backend's keys below this one."""
        if self._lapses != self.cache.lapses:
            self._noted, self._lapses, self._credit = b"", self.cache.lapses, 0
        return self._noted

    def _note_keys(self) -> None:
        """Tell the filter of keys that are older than it, about one for each look-up that it would spare."""
        if not self.cache.limit or self._noted_below() == _LAST_NOTED or self._credit <= 0:
            return
        keys, reached = [], _LAST_NOTED
        for key, value in self.backend.scan(self._noted, _LAST_NOTED, False):
            if self._credit <= 0:
                reached = key
                break
            keys.append(key)
            self._credit -= 1 + len(value) // _NOTED_BYTES
        self.cache.note(self._owner, keys)
        self._noted = reached

    def _fetch(self, keys: list[bytes]) -> list[bytes | None]:
        return self.backend.get_many(keys)

    def _walk(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        return self.backend.scan(start, stop, reverse)

    def scan(self, start: bytes, stop: bytes, *, reverse: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """Entries with `start <= key < stop`, in key order. Do not write while iterating."""
        if start >= stop:
            return
        staged = self.staged
        self._staged_order.update(islice(reversed(staged), len(staged) - len(self._staged_order)))
        ours = self._staged_order.irange(start, stop, inclusive=(True, False), reverse=reverse)
        head = next(ours, None)
        for key, value in self._walk(start, stop, reverse):
            while head is not None and (head >= key if reverse else head <= key):
                if (written := staged[head]) is not None:
                    yield head, written
                head = next(ours, None)
            if key not in staged:
                yield key, value
        while head is not None:
            if (written := staged[head]) is not None:
                yield head, written
            head = next(ours, None)

    def scan_prefix(self, prefix: bytes) -> list[tuple[bytes, bytes]]:
        return list(self.scan(prefix, prefix_end(prefix)))

    def page(
        self, prefix: bytes, cursor: bytes, count: int
    ) -> tuple[list[tuple[bytes, bytes]], bytes | None]:
        """Up to `count` entries under a prefix, from the key `cursor` on, and the next key if any is left."""
        entries = list(islice(self.scan(max(cursor, prefix), prefix_end(prefix)), count + 1))
        return entries[:count], entries[count][0] if len(entries) > count else None

    def settle(self, checkpoint: Checkpoint) -> None:
        """Make the staged writes, now committed to the changelog, part of local state."""
        self._note_keys()
        self.backend.write(self.staged, checkpoint)
        self.cache.keep(self._owner, self.staged, True)
        self.staged = {}
        self._staged_order.clear()


class ScopedStore(Store):
    """The part of another store whose keys have one prefix. Its writes are staged there by `hand_over`."""

    def __init__(self, whole: Store, prefix: bytes) -> None:
        super().__init__(whole.backend, 0)
        self._whole, self._prefix = whole, prefix

    def _fetch(self, keys: list[bytes]) -> list[bytes | None]:
        return self._whole.read([self._prefix + key for key in keys])

    def _walk(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        entries = self._whole.scan(self._prefix + start, self._prefix + stop, reverse=reverse)
        length = len(self._prefix)
        return ((key[length:], value) for key, value in entries)

    def hand_over(self) -> None:
        prefix = self._prefix
        self._whole.staged.update(
            zip([prefix + key for key in self.staged], self.staged.values(), strict=True)
        )
        self.staged = {}
        self._staged_order.clear()
