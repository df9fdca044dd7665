"""A vector is one column of a batch: a list of values, or compiled `Cells`.

Cells hold integers, times, texts or decimals with no Python object for a value. A text stays where it is in
the record that brought it, so a field that is only passed on is copied once, into its output. No vector is
ever changed, so batches share them freely.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from pipeline.data.native import or_compiled
from pipeline.data.scalars import EPOCH, MAX_MICROS, MICROSECOND, MIN_MICROS, TIMESTAMP, Misfit
from pipeline.errors import RowError

if TYPE_CHECKING:
    from pipeline.data._native import Cells

Vector: TypeAlias = "list[Any] | Cells"


@or_compiled
def values(vector: Vector) -> list[Any]:
    """Its Python values. The list may be shared."""
    assert isinstance(vector, list)
    return vector


def zipped(vectors: Sequence[Vector], size: int) -> list[Any]:
    """For each of `size` rows, its value in one vector, or its tuple of any other number of them."""
    if len(vectors) == 1:
        return values(vectors[0])
    return list(zip(*map(values, vectors), strict=True)) if vectors else [()] * size


def take(vector: Vector, indexes: Sequence[int]) -> Vector:
    """The values at these places, with a null for each -1."""
    return _gather(vector, indexes)


@or_compiled
def _gather(vector: Vector, indexes: Sequence[int]) -> Vector:
    found: Any = vector
    return [None if index == -1 else found[index] for index in indexes]


@or_compiled
def true_places(vector: Vector) -> list[int]:
    return [index for index, value in enumerate(values(vector)) if value]


def micros(vector: Vector, less: int = 0, pane: int = 1) -> list[int]:
    """Datetimes as microseconds since 1970, minus `less`, rounded down to a multiple of `pane`."""
    return _vector_micros(vector, less, pane, _micros)


@or_compiled
def _vector_micros(vector: Vector, less: int, pane: int, count: Callable[[Any], int]) -> list[int]:
    return [(count(moment) - less) // pane * pane for moment in values(vector)]


def latest(vector: Vector, weights: list[int]) -> int | None:
    """The greatest of the `micros` that have a positive weight."""
    return _vector_latest(vector, weights, _micros)


@or_compiled
def _vector_latest(vector: Vector, weights: list[int], count: Callable[[Any], int]) -> int | None:
    times = zip(map(count, values(vector)), weights, strict=True)
    return max((time for time, weight in times if weight > 0), default=None)


def numbers_as_times(counts: Iterable[int]) -> Vector:
    """Microseconds as datetimes in UTC. Raises RowError outside the years 1 to 9999."""
    return _vector_of_times(counts, _moment)


@or_compiled
def _vector_of_times(counts: Iterable[int], moment: Callable[[int], datetime]) -> Vector:
    return list(map(moment, counts))


def _micros(moment: Any) -> int:
    try:
        count: int = TIMESTAMP.lower(moment)
    except Misfit as misfit:
        raise misfit.error("An event time") from None
    return count


def _moment(count: int) -> datetime:
    if not MIN_MICROS <= count <= MAX_MICROS:
        raise RowError(f"The time {count} (microseconds since 1970) is outside the years 1 to 9999.")
    return EPOCH + MICROSECOND * count
