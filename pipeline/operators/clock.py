"""A source partition's clock: the highest event time that it has seen and can believe."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import Any

from pipeline.changelog.messages import LOG_APPEND_TIME, Message
from pipeline.changelog.tables import BEGINNING
from pipeline.records.columns import micros


@dataclass(frozen=True)
class Timing:
    field: str | None
    watermark_delay: int
    idle_after: int | None
    max_ahead: int


def log_times(messages: Sequence[Message]) -> list[int]:
    return [message.timestamp()[1] * 1_000 for message in messages]


def believed_times(
    timing: Timing, messages: Sequence[Message], rows: list[Any], watermarks: dict[int, int]
) -> tuple[list[int], int]:
    """For each record, the time that it moves the clock to, or BEGINNING. Also how many were not believed.

    An event is not believed if it is far ahead of its Kafka timestamp. A published watermark always is.
    """
    times, doubted = [BEGINNING] * len(rows), 0
    if timing.field is not None:
        present = [row for row in rows if row is not None]
        found = micros(map(attrgetter(timing.field), present))
        taking = iter(found)
        times = found if len(found) == len(rows) else [BEGINNING if r is None else next(taking) for r in rows]
        kind, first = messages[0].timestamp()
        # The broker's timestamps rise through a batch, so the first can vouch for the rest.
        if kind != LOG_APPEND_TIME or max(times) > first * 1_000 + timing.max_ahead:
            for index, stamp in enumerate(log_times(messages)):
                if times[index] > stamp + timing.max_ahead:
                    times[index] = BEGINNING
                    doubted += 1
    for index, time in watermarks.items():
        times[index] = time
    return times, doubted


def running_max(start: int, times: list[int]) -> list[int]:
    """The clock as each record found it, and at the end, as the last left it."""
    return list(accumulate(times, max, initial=start))
