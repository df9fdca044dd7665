"""A backlog: the changes that an operator has taken, and has not yet had the budget to apply.

It is a queue in memory. Only what is still there at the end of a flush goes into state, to be committed with
the position of the input that brought it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar

import msgspec

from pipeline.dataflow.budget import Budget
from pipeline.dataflow.state.store import Store, prefix_end
from pipeline.dataflow.state.tables import BACKLOG

PIECE_BYTES = 64 << 10
_MIDDLE = 1 << 62  # so that pieces can be numbered on from both ends


class Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


T = TypeVar("T", bound=Sliceable)
Weighted = list[tuple[bytes, int]]
"""The commonest run: packed rows with their weights."""
load_weighted = msgspec.msgpack.Decoder(Weighted).decode


def parts(count: int, size: int, most_bytes: int) -> Iterator[slice]:
    """Two or more slices of `count` items that have `size` bytes in all. Most are within `most_bytes`."""
    step = max(count * most_bytes * 3 // (4 * max(size, most_bytes)), 1)
    return (slice(start, start + step) for start in range(0, count, step))


def in_pieces(items: Any) -> Iterator[bytes]:
    if len(encoded := msgspec.msgpack.encode(items)) <= PIECE_BYTES or len(items) == 1:
        yield encoded
    else:
        for part in parts(len(items), len(encoded), PIECE_BYTES):
            yield from in_pieces(items[part])


class Backlog(Generic[T]):
    """Items come and go in runs, such as lists. `dump` gives a run as pieces, and `load` reads one."""

    def __init__(
        self,
        store: Store,
        name: str,
        load: Callable[[bytes], T],
        dump: Callable[[T], Iterable[bytes]] = in_pieces,
    ) -> None:
        self._store, self._load, self._dump = store, load, dump
        self._prefix = prefix = BACKLOG + name.encode() + b"\0"
        self._front: deque[tuple[T, int]] = deque()  # each with how much of it has been taken
        self._back: deque[T] = deque()
        self._first = self._next = _MIDDLE  # the stored pieces, which lie between those two
        if first := next(store.scan(prefix, prefix_end(prefix)), None):
            last, _ = next(store.scan(prefix, prefix_end(prefix), reverse=True))
            self._first, self._next = int.from_bytes(first[0][-8:]), int.from_bytes(last[-8:]) + 1

    def __bool__(self) -> bool:
        return bool(self._front or self._back or self._first < self._next)

    @property
    def held(self) -> int:
        return sum(map(len, self._back))

    def append(self, run: T) -> None:
        if len(run):
            self._back.append(run)

    def put_back(self, run: T) -> None:
        if len(run):
            self._front.appendleft((run, 0))

    def _next_run(self) -> tuple[T, int]:
        if self._front:
            return self._front.popleft()
        if self._first == self._next:
            return self._back.popleft(), 0
        key, self._first = self._prefix + self._first.to_bytes(8), self._first + 1
        run = self._load(self._store.get(key) or b"")
        self._store.put(key, None)
        return run, 0

    def pop(self) -> T:
        run, start = self._next_run()
        return run[start:] if start else run

    def slices(self, budget: Budget) -> Iterator[T]:
        """Take items from the front for as long as the budget lasts. Some may be put back meanwhile."""
        while self and budget.left:
            run, start = self._next_run()
            end = start + budget.take(len(run) - start)
            if end < len(run):
                self._front.appendleft((run, end))
            if end > start:
                yield run[start:end]

    def save(self) -> None:
        """Call it at the end of each flush."""
        for piece in reversed([piece for run, start in self._front for piece in self._dump(run[start:])]):
            self._first -= 1
            self._store.put(self._prefix + self._first.to_bytes(8), piece)
        for piece in (piece for run in self._back for piece in self._dump(run)):
            self._store.put(self._prefix + self._next.to_bytes(8), piece)
            self._next += 1
        self._front.clear()
        self._back.clear()
