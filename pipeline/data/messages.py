"""What a task reads and writes, whether the log is Kafka or a list in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Protocol, TypeAlias

from pipeline.data.native import or_compiled

MAX_ROW_BYTES = 3 << 20
MAX_BATCH_BYTES = 8 << 20
"""The max.message.bytes of internal topics, and the most that some managed clusters allow."""
MAX_INTERNAL_BYTES = MAX_BATCH_BYTES - (64 << 10)
"""The largest record on them, less its batch's overhead: room for a join's two rows, or a row and its key."""


class Message(Protocol):
    """The part of confluent-kafka's Message that tasks use. Wrapping each would cost more than decoding."""

    def key(self) -> bytes | None: ...

    def value(self) -> bytes | None: ...

    def offset(self) -> int: ...

    def timestamp(self) -> tuple[int, int]:
        """Its kind (LOG_APPEND_TIME or not), and milliseconds."""


LOG_APPEND_TIME = 2


@dataclass(slots=True)
class RecordBatch:
    """Consecutive records of one partition. Offsets may have gaps.

    From Kafka, `messages` is a compiled `MessageBlock`, which makes an object for a record only when one is
    asked for, and a new one each time. Its slices cost nothing, and `ChangeDecoder.scan` reads it in place.
    """

    topic: str
    partition: int
    messages: Sequence[Message]
    position: int  # where reading goes on: past these records, and any transaction markers after them
    at_end: bool  # nothing more could be read


Outgoing: TypeAlias = tuple[str, int, bytes | None, bytes | None]
"""Topic, partition, key and value. A named tuple would cost a third as much to make as to send."""


def outgoing(
    topic: str, partitions: Iterable[int], keys: Iterable[bytes | None], values: Iterable[bytes | None]
) -> Iterator[Outgoing]:
    """Records from their columns."""
    return zip(repeat(topic), partitions, keys, values)


@or_compiled
def values_of(messages: Sequence[Message]) -> list[bytes | None]:
    return [message.value() for message in messages]


@or_compiled
def value_sizes(messages: Sequence[Message]) -> tuple[int, int]:
    """The bytes in all the values, and in the largest."""
    each = [len(message.value() or b"") for message in messages]
    return sum(each), max(each, default=0)


@or_compiled
def log_times(messages: Sequence[Message]) -> list[int]:
    """Kafka's timestamps, in microseconds."""
    return [message.timestamp()[1] * 1_000 for message in messages]


class Record:
    """A Message that did not come from Kafka."""

    __slots__ = ("_key", "_millis", "_offset", "_value")

    def __init__(self, key: bytes | None, value: bytes | None, offset: int, millis: int) -> None:
        self._key, self._value, self._offset, self._millis = key, value, offset, millis

    def key(self) -> bytes | None:
        return self._key

    def value(self) -> bytes | None:
        return self._value

    def offset(self) -> int:
        return self._offset

    def timestamp(self) -> tuple[int, int]:
        return LOG_APPEND_TIME, self._millis


class Replayed(Record):
    """Made from an archive, and so in our envelope whatever the format of its topic."""

    __slots__ = ()
