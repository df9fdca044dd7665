"""Runs: rows of one key and side of a join, as one string of bytes. `data/_runs.pxi` has the same, compiled.

A run is a number, and then each item's weight, size and bytes, with numbers as Avro writes them. An item is a
row's place in the band, if the join has one, and then the packed row. A run that is `merged` has its items in
order, each once.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise, repeat
from typing import TypeAlias

from pipeline.data.binary import Cursor, varint
from pipeline.data.native import or_compiled
from pipeline.data.scalars import DecodeError
from pipeline.dataflow.state.arrangement import shortfall

PLACE_BYTES = 9
"""A byte that says that it is not null, and a number of eight."""
DONE = -1

Reach: TypeAlias = tuple[int | None, int | None]
"""The least and the most by which one place may exceed another. Both are included, and None is no bound."""


def _checked(number: int) -> int:
    if not -(1 << 63) <= number < 1 << 63:
        raise OverflowError("a weight is longer than 64 bits")
    return number


@or_compiled
def write_run(number: int, items: Iterable[bytes], weights: Iterable[int]) -> bytes:
    each = zip(items, weights, strict=True)
    return varint(number) + b"".join(varint(_checked(w)) + varint(len(item)) + item for item, w in each)


@or_compiled
def read_run(run: bytes) -> tuple[int, list[bytes], list[int]]:
    number, items, weights = (cursor := Cursor(run)).long(), [], []
    while cursor.position < len(run):
        weights.append(cursor.long())
        items.append(cursor.take(cursor.long()))
    return number, items, weights


@or_compiled
def run_length(run: bytes) -> int:
    return len(read_run(run)[1])


@or_compiled
def extend_runs(
    runs: dict[bytes, bytearray],
    keys: list[bytes],
    places: list[bytes] | None,
    rows: list[bytes],
    weights: list[int],
) -> None:
    """Put each row at the end of its key's run."""
    for key, place, row, weight in zip(keys, places or repeat(b"", len(keys)), rows, weights, strict=True):
        runs.setdefault(key, bytearray(1)).extend(write_run(0, [place + row], [weight])[1:])


@or_compiled
def merged(run: bytes) -> bytes:
    """With its items in order, the weights of equal ones added up, and those that cancel left out."""
    sums: dict[bytes, int] = {}
    for item, weight in zip(*read_run(run)[1:], strict=True):
        sums[item] = _checked(sums.get(item, 0) + weight)
    items = sorted(filter(sums.get, sums))
    return write_run(0, items, map(sums.__getitem__, items))


@or_compiled
def merge_pack(
    pack: bytes | None, changes: bytes, earned: int, most_rows: int, most_bytes: int
) -> tuple[bytes | None, bytes, int] | None:
    """Add changes to a merged run whose number is its credit.

    It gains `earned` and the bytes of the changes, and loses the bytes of the new run. Returns that run,
    unless it is empty; the change to the live rows; and how many retractions found no row.
    Returns None if the credit was negative or would be, or if the run would be too large.
    """
    credit, held, copies = read_run(pack or b"\0")
    if credit < 0:
        return None
    if any(one >= other for one, other in pairwise(held)):
        raise DecodeError("a pack is out of order")
    rows, live, unmatched = dict(zip(held, copies, strict=True)), {}, 0
    for item, weight in zip(*read_run(merged(changes))[1:], strict=True):
        old = rows.get(item, 0)
        new = rows[item] = _checked(old + weight)
        unmatched = _checked(unmatched + shortfall(old, new))
        if change := max(new, 0) - max(old, 0):
            live[item] = change
    items = sorted(filter(rows.get, rows))
    body = write_run(0, items, map(rows.__getitem__, items))[1:]
    credit = _checked(credit + earned + len(changes) - len(body))
    if credit < 0 or len(items) > most_rows or len(body) > most_bytes:
        return None
    return varint(credit) + body if body else None, write_run(0, live, live.values()), unmatched


@or_compiled
def pair_runs(
    ours: bytes,
    theirs: bytes,
    reach: Reach | None,
    start: tuple[int, int],
    into: tuple[list[bytes], list[bytes], list[int]],
    room: int,
    room_bytes: int,
) -> tuple[int, int, int]:
    """Add our rows, their partners among the live ones of `theirs`, and each pair's weight, to three lists.

    `reach` is from their places to ours, or None if items have none. With one, `ours` is merged. It starts at
    one of their items and one of ours, and stops once it has added `room` pairs, or more than `room_bytes`.
    Returns the two items to go on from, of which the first may be DONE, and the bytes that it added.
    """
    (_, items, weights), (_, others, copies) = read_run(ours), read_run(theirs)
    (low, high), width = reach or (None, None), 0 if reach is None else PLACE_BYTES
    if any(len(item) < width for item in items + others):
        raise DecodeError("an item has no place")
    places, rows = (
        [int.from_bytes(item[1:width]) for item in items if width],
        [item[width:] for item in items],
    )
    (first, skip), size = start, 0
    for at in range(max(first, 0), len(others)):
        if copies[at] > 0:
            place, other = int.from_bytes(others[at][1:width]), others[at][width:]
            begin = 0 if low is None else bisect_left(places, place + low)
            for index in range(
                max(begin, skip), len(items) if high is None else bisect_right(places, place + high)
            ):
                if room <= 0 or size > room_bytes:
                    return at, index, size
                into[0].append(rows[index])
                into[1].append(other)
                into[2].append(weights[index] * copies[at])
                room, size = room - 1, size + len(rows[index]) + len(other)
        skip = 0
    return DONE, 0, size


@or_compiled
def rows_once(rows: list[bytes]) -> tuple[list[bytes], list[int]]:
    """The rows without repeats in succession, and each one's index among those. An empty one has -1."""
    once, indexes, last = list[bytes](), [], None
    for row in rows:
        if row and row is not last:
            once.append(last := row)
        indexes.append(len(once) - 1 if row else -1)
    return once, indexes
