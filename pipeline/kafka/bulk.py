"""Clients that move records a batch a call.

confluent-kafka makes a Python object, and several calls, for each record. That is half the cost of a job with
no state. So records go straight to and from the librdkafka inside its clients, and it does all the rest.
Where that cannot be done, as without compiled code, records go through confluent-kafka too.
"""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
    cimpl,
)

from pipeline.data import native
from pipeline.data.messages import Message
from pipeline.data.writes import KeysAndValues
from pipeline.kafka.cluster import Partition
from pipeline.kafka.config import PLUGINS, complaint
from pipeline.kafka.failures import open_client
from pipeline.kafka.fairness import Progress

if TYPE_CHECKING:
    from pipeline.kafka._bulk import Handle

_AT_ONCE = 512  # records, which are then still in the CPU's cache when they are copied and freed
_LANE_0_SECONDS = 0.002  # a wait there hears nothing of the others


@cache
def _compiled() -> Any:
    """The compiled module, if it was built, and this librdkafka can load it as a plugin."""
    with suppress(ImportError):
        from pipeline.kafka import _bulk

        if _bulk.bind(os.fsencode(cimpl.__file__)) and complaint({PLUGINS: _bulk.__file__}) is None:
            return _bulk
    return None


def _open(kind: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> "tuple[Any, Handle | None]":
    if not native.AVAILABLE or (module := _compiled()) is None:
        return open_client(kind, config), None
    plugins = ";".join(filter(None, (config.get(PLUGINS), module.__file__)))
    handle = module.Handle(lambda: open_client(kind, config | {PLUGINS: plugins}))
    return handle.client, handle or None


class Run(NamedTuple):
    """Consecutive records of a partition, or else an error. Its end counts as one."""

    partition: Partition
    first: int  # offset
    last: int
    content: bytes | list[Any] | KafkaError


def messages_in(contents: Sequence[Any]) -> Sequence[Message]:
    """The records of some runs."""
    if contents and all(type(each) is bytes for each in contents):
        return native.compiled.MessageBlock.of(contents)
    return list(chain(*(messages_in([each]) if type(each) is bytes else each for each in contents)))


def _take(handle: "Handle", most: int, timeout: float, progress: Mapping[int, Progress]) -> list[Any]:
    """A little from every lane, and then always from the one that is furthest behind."""
    deadline, runs = time.monotonic() + timeout, list[Any]()
    taken = dict.fromkeys(range(handle.lanes), 0)

    def gives(lane: int, wanted: int, seconds: float = 0) -> bool:
        nonlocal most
        count, some = handle.take(lane, wanted := min(wanted, most), math.ceil(seconds * 1_000))
        most, taken[lane] = most - count, taken.get(lane, 0) + count
        runs.extend(some)
        return count == wanted

    def share_read(lane: int) -> float:
        done, size = progress.get(lane, (0, 0))
        return (done + taken[lane]) / size if size else 0

    while most > 0:
        little = max(min(most // (4 * len(taken) or 1), _AT_ONCE // 8), 1)
        stocked = [lane for lane in sorted(taken, key=share_read) if most > 0 and gives(lane, little)]
        while stocked and most > 0:
            if not gives(lane := min(stocked, key=share_read), _AT_ONCE):
                stocked.remove(lane)
        if most <= 0 or (left := deadline - time.monotonic()) <= 0:
            break
        gives(0, _AT_ONCE, min(left, _LANE_0_SECONDS) if any(progress) else left)
    return runs


def _place(message: Any) -> tuple[str, int, bool]:
    return message.topic(), message.partition(), message.error() is None


class BulkConsumer:
    def __init__(self, config: dict[str, Any]) -> None:
        self.client, self._handle = _open(Consumer, config)
        self.assigned: dict[Partition, int] = {}
        """With the lane of each."""
        self.unheard: dict[Partition, float] = {}
        """When each was assigned, by `time.monotonic`, until its first record or its end."""

    def assign(self, partitions: Mapping[Partition, tuple[int | None, int]]) -> None:
        """Each has an offset, or None for the oldest, and a lane."""
        if partitions:
            self.assigned |= {at: lane for at, (_, lane) in partitions.items()}
            self.unheard |= dict.fromkeys(partitions, time.monotonic())
            self._divert()
            offsets = ((at, OFFSET_BEGINNING if n is None else n) for at, (n, _) in partitions.items())
            self.client.incremental_assign([TopicPartition(*at, offset) for at, offset in offsets])

    def unassign(self, partitions: Sequence[Partition]) -> None:
        if partitions:
            self.client.incremental_unassign([TopicPartition(*at) for at in partitions])
        for partition in partitions:
            del self.assigned[partition]
            self.unheard.pop(partition, None)

    def _divert(self) -> None:
        """An `unassign` undoes this a moment after it has returned, so it is repeated until it works."""
        if self._handle:
            for partition in self.unheard:
                self._handle.divert(*partition, self.assigned[partition])

    def end(self, partition: Partition) -> int:
        return int(self.client.get_watermark_offsets(TopicPartition(*partition), cached=True)[1])

    def consume(self, most: int, timeout: float, progress: Mapping[int, Progress]) -> list[Run]:
        """Waits until there are `most` records, or for `timeout` seconds. `progress` is by lane."""
        # The client's own call also serves its callbacks, and gives the errors that are not a partition's.
        messages, runs = self.client.consume(most, 0 if self._handle else timeout), list[Run]()
        for (topic, number, is_sound), group in groupby(messages, _place):
            if is_sound:
                some = list(group)
                runs.append(Run((topic, number), some[0].offset(), some[-1].offset(), some))
            else:
                runs += (Run((topic, number), 0, each.offset() or 0, each.error()) for each in group)
        if self._handle:
            self._divert()
            runs += (
                Run((topic, number), first, last, found if isinstance(found, bytes) else KafkaError(*found))
                for topic, number, first, last, found in _take(self._handle, most, timeout, progress)
            )
        for partition, _, _, content in runs if self.unheard else ():
            if not isinstance(content, KafkaError) or content.code() == KafkaError._PARTITION_EOF:
                self.unheard.pop(partition, None)
        return runs

    def close(self) -> None:
        if self._handle:
            self._handle.release()
        with suppress(KafkaException):
            self.client.close()


Send = Callable[[Partition, KeysAndValues], int]
"""Queues records for one partition. Returns how many, from the first on, the producer had room for."""


def open_producer(config: dict[str, Any]) -> tuple[Any, Send]:
    producer, handle = _open(Producer, config)

    def send_each(at: Partition, batch: KeysAndValues) -> int:
        for done, (key, value) in enumerate(zip(*batch, strict=True)):
            try:
                producer.produce(at[0], value, key, at[1])
            except BufferError:
                return done
        return len(batch[0])

    def send(at: Partition, batch: KeysAndValues) -> int:
        """It may also stop at a record that is refused. The producer's own call then says why."""
        queued, passed_over = handle.produce(*at, *batch) if handle else (send_each(at, batch), 0)
        if passed_over:
            raise KafkaException(KafkaError(passed_over))
        return queued

    return producer, send
