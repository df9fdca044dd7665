"""The loops of aggregates that run once a row, a value or a group. Each is also compiled.

`slots` has, for each row, the number of its group. With no `weights`, each row counts once, and with `where`,
only those count for which it is true. A *block* has many entries in one value of the store: its version, and
then a change (see counts.py) whose entries are in order.
"""

from collections.abc import Iterator
from itertools import repeat
from operator import add
from typing import Any

from pipeline.data.native import or_compiled
from pipeline.data.scalars import DecodeError
from pipeline.data.vectors import Vector, values
from pipeline.dataflow.aggregates.counts import Change, change_of, chosen, counts_in
from pipeline.dataflow.aggregates.layout import NULL, Group, Summary
from pipeline.dataflow.state.arrangement import shortfall

EMPTY_BLOCK = b"\x01"


@or_compiled
def number_groups(
    numbers: dict[int, dict[bytes, int]],
    known: list[bytes],
    starts: list[int],
    keys: list[bytes],
    panes: list[int],
) -> list[int]:
    """The index of each key and pane in `known` and `starts`. New ones are appended, and put in `numbers`."""
    found = []
    for key, pane in zip(keys, panes, strict=True):
        found.append(numbers.setdefault(pane, {}).setdefault(key, len(known)))
        if found[-1] == len(known):
            known.append(key)
            starts.append(pane)
    return found


@or_compiled
def add_at(
    totals: list[int],
    slots: list[int],
    terms: "Vector | None",
    weights: list[int] | None,
    where: "Vector | None",
) -> None:
    """Add each term that is not null to its group's total. With no terms, each is 1."""
    for slot, term, weight in chosen(slots, repeat(1) if terms is None else values(terms), weights, where):
        if term is not None:
            totals[slot] += term * weight


@or_compiled
def keep_best(
    best: list[Any],
    slots: list[int],
    keys: list[Any],
    weights: list[int] | None,
    where: "Vector | None",
    greatest: bool,
) -> None:
    """Keep each group's least or greatest key, among those that are added and are not null."""
    for slot, key, weight in chosen(slots, keys, weights, where):
        held = best[slot]
        if key != NULL and weight > 0 and (held is None or (key > held if greatest else key < held)):
            best[slot] = key


@or_compiled
def add_totals(groups: list[Group], columns: list[list[int]]) -> list[int]:
    """Add a column to each term. Returns the indexes of the groups that are left with no rows."""
    for group, terms in zip(groups, zip(*columns, strict=True), strict=True):
        group.totals = tuple(map(add, group.totals, terms))
    return [at for at, group in enumerate(groups) if group.totals[0] <= 0]


def _widen_ends(summary: Summary, value: bytes) -> None:
    summary.least, summary.greatest = min(summary.least or value, value), max(summary.greatest, value)


@or_compiled
def keep_winners(groups: list[Group], changes: list[Change], winners: frozenset[int]) -> list[Change]:
    """Apply the entries of multisets that keep only their ends. Returns the rest of each change."""
    each = list(map(counts_in, changes))
    for group, counts in zip(groups, each, strict=False):
        for entry, weight in counts.items():
            if entry[0] in winners and weight > 0:
                _widen_ends(summary := group.summaries[entry[0]], entry[1:])
                summary.distinct = summary.distinct or 1
    return [change_of({entry: n for entry, n in some.items() if entry[0] not in winners}) for some in each]


def _note(summary: Summary, entry: bytes, old: int, new: int, gone: list[bytes] | None) -> int:
    summary.distinct += (new > 0) - (old > 0)
    summary.negative += (new < 0) - (old < 0)
    if gone is not None and old <= 0 < new:
        _widen_ends(summary, entry[1:])
    elif gone is not None and new <= 0 < old:
        gone.append(entry)
    return shortfall(old, new)


@or_compiled
def summarize(
    summaries: tuple[Summary, ...], change: dict[bytes, int], olds: Iterator[int], gone: list[bytes]
) -> int:
    """Bring summaries up to a change, given the count that each entry had, but for ends that have gone.

    The entries that are no longer held are appended to `gone`. Returns how many retractions found no value.
    """
    return sum(
        _note(summaries[entry[0]], entry, old, old + weight, gone)
        for (entry, weight), old in zip(change.items(), olds, strict=False)
    )


def held_in(block: bytes) -> Change:
    if not block.startswith(EMPTY_BLOCK):
        raise DecodeError("a block of values is of a later version")
    return block[len(EMPTY_BLOCK) :]


@or_compiled
def merge_block(
    block: bytes, change: Change, summaries: tuple[Summary, ...], unordered: dict[int, int], gone: list[bytes]
) -> tuple[bytes, int]:
    """Add a change to a block, and `summarize` it. The ends of `unordered` multisets are not kept."""
    counts, lacking = counts_in(held_in(block)), 0
    for entry, weight in sorted(counts_in(change).items()):
        old = counts.get(entry, 0)
        counts[entry] = new = old + weight
        lacking += _note(summaries[entry[0]], entry, old, new, None if entry[0] in unordered else gone)
    return EMPTY_BLOCK + change_of(dict(sorted(counts.items()))), lacking


@or_compiled
def into_buckets(prefix: bytes, change: Change, homes: dict[int, int]) -> tuple[dict[bytes, Change], Change]:
    """The change to each bucket, by its key, and the change to the multisets that have no home.

    A bucket is a block for the multisets of one home, and for the values that differ in their last four bits
    alone. An entry there is a multiset's index and a value's last byte.
    """
    buckets: dict[bytes, dict[bytes, int]] = {}
    rest = {}
    for entry, weight in counts_in(change).items():
        if entry[0] in homes:
            key = prefix + bytes([homes[entry[0]], *entry[1:-1], entry[-1] & 0xF0])
            buckets.setdefault(key, {})[entry[:1] + entry[-1:]] = weight
        else:
            rest[entry] = weight
    return {key: change_of(counts) for key, counts in buckets.items()}, change_of(rest)
