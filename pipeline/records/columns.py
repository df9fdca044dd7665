"""Whole columns of times, between datetimes and microseconds since 1970."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pipeline.errors import RowError
from pipeline.records import native
from pipeline.records.scalars import EPOCH, MAX_MICROS, MICROSECOND, MIN_MICROS, TIMESTAMP, Misfit


def micros(moments: Iterable[datetime]) -> list[int]:
    """Aware datetimes, of any zone, as microseconds. Raises RowError for anything else."""
    if native.AVAILABLE:
        return native.compiled.micros(moments, _micros)
    return [_micros(moment) for moment in moments]


def moments(micros: Iterable[int]) -> list[datetime]:
    """Microseconds as datetimes in UTC. Raises RowError outside the years 1 to 9999."""
    if native.AVAILABLE:
        return native.compiled.moments(micros, _moment)
    return [_moment(count) for count in micros]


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
