"""Loops over whole columns. They run once a record, so each is also compiled, with the same results."""

from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter
from typing import Any

from pipeline.data.native import or_compiled
from pipeline.data.vectors import micros, numbers_as_times, values, zipped


@or_compiled
def column(rows: list[Any], field: str) -> list[Any]:
    return list(map(attrgetter(field), rows))


def project(rows: list[Any], fields: tuple[str, ...]) -> list[Any]:
    """Each row's value of one field, or its tuple of any other number of them."""
    return zipped([column(rows, field) for field in fields], len(rows))


def times(rows: list[Any], field: str, less: int = 0, pane: int = 1) -> list[int]:
    """A datetime field as microseconds since 1970, minus `less`, rounded down to a multiple of `pane`."""
    return micros(column(rows, field), less, pane)


def moments(counts: Iterable[int]) -> list[datetime]:
    """Microseconds as datetimes in UTC. Raises RowError outside the years 1 to 9999."""
    return values(numbers_as_times(counts))


@or_compiled
def longest(values: list[Any]) -> int:
    """The greatest length, counting None as 0."""
    return max(map(len, filter(None, values)), default=0)


@or_compiled
def sizes(entries: dict[bytes, bytes | None]) -> tuple[int, int]:
    """The bytes in all the entries, and in the largest."""
    each = [len(key) + len(value or b"") for key, value in entries.items()]
    return sum(each), max(each, default=0)


@or_compiled
def consolidate(into: dict[Any, int], items: Iterable[Any], weights: Iterable[int]) -> None:
    """Add weights to a multiset, dropping whatever cancels out.

    Rows are counted by their packed bytes, since a row may hold a list, or a NaN that is not equal to itself.
    """
    for item, weight in zip(items, weights, strict=True):
        if total := into.get(item, 0) + weight:
            into[item] = total
        else:
            into.pop(item, None)


@or_compiled
def consolidate_by(
    into: dict[Any, dict[Any, int]], keys: Iterable[Any], items: Iterable[Any], weights: Iterable[int]
) -> None:
    """As `consolidate`, into a multiset for each key. One that empties stays."""
    for key, item, weight in zip(keys, items, weights, strict=True):
        consolidate(into.setdefault(key, {}), (item,), (weight,))
