"""A source partition's clock: the highest event time that it has seen and can believe."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pipeline.data import columns
from pipeline.data.batch import Batch
from pipeline.data.messages import LOG_APPEND_TIME, Message, log_times
from pipeline.data.vectors import latest, micros
from pipeline.dataflow.state.tables import BEGINNING


@dataclass(frozen=True)
class Timing:
    field: str | None
    watermark_delay: int
    idle_after: int | None
    max_ahead: int


def _vouched_for(timing: Timing, messages: Sequence[Message], time: int) -> bool:
    """Whether no record is too early for that time. The broker's own timestamps rise through a batch."""
    kind, first = messages[0].timestamp()
    return time <= (first * 1_000 if kind == LOG_APPEND_TIME else min(log_times(messages))) + timing.max_ahead


def event_times(timing: Timing, rows: list[Any]) -> list[int]:
    """The time of each record's new row, or BEGINNING if it has none."""
    if timing.field is None:
        return [BEGINNING] * len(rows)
    found = columns.times([row for row in rows if row is not None], timing.field)
    taking = iter(found)
    return found if len(found) == len(rows) else [BEGINNING if row is None else next(taking) for row in rows]


def half_times(timing: Timing, halves: Batch, count: int) -> list[int]:
    """The same, from the halves of `count` records."""
    times = [BEGINNING] * count
    if timing.field is not None:
        found = micros(halves.vector(timing.field))
        if len(found) == count and -1 not in halves.weights:
            return found
        for origin, weight, time in zip(halves.origins, halves.weights, found, strict=True):
            if weight > 0:
                times[origin] = time
    return times


def highest_time(timing: Timing, messages: Sequence[Message], halves: Batch) -> int | None:
    """The highest of `half_times`, unless any may be in doubt."""
    found = None if timing.field is None else latest(halves.vector(timing.field), halves.weights)
    return BEGINNING if found is None else found if _vouched_for(timing, messages, found) else None


def doubt(timing: Timing, messages: Sequence[Message], times: list[int]) -> int:
    """Put BEGINNING for each time that is far ahead of its Kafka timestamp. Returns how many there were."""
    doubted = 0
    if (highest := max(times)) > BEGINNING and not _vouched_for(timing, messages, highest):
        for index, stamp in enumerate(log_times(messages)):
            if times[index] > stamp + timing.max_ahead:
                times[index] = BEGINNING
                doubted += 1
    return doubted


def running_max(start: int, times: list[int]) -> list[int]:
    """The clock as each record found it, and at the end, as the last left it."""
    return list(accumulate(times, max, initial=start))
