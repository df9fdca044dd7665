"""Reads committed records from whichever partitions it is given, a batch a partition."""

import time
from collections.abc import Iterable
from typing import Any

from confluent_kafka import KafkaError

from pipeline.data.messages import RecordBatch, value_sizes
from pipeline.errors import BrokerError
from pipeline.kafka.bulk import BulkConsumer, Run, messages_in
from pipeline.kafka.cluster import Partition
from pipeline.kafka.config import consumer_config
from pipeline.kafka.failures import ConnectionWatch, Denied, is_about_group, is_forbidden, look_up
from pipeline.kafka.fairness import Fairness, Progress
from pipeline.settings import Settings

_SILENCE = 15.0
_QUIET_SECONDS, _DOZE_SECONDS = 1.0, 0.5
_READ_BYTES = 16 << 20
# The client unpacks a whole fetch at once, before it looks at its queue's limit, and a fetch of repetitive
# records grows hundreds of times over. A broker gives a larger batch all the same, one at a time.
_FETCH_BYTES = 512 << 10
# Records that are fetched much further ahead have left the CPU's cache by the time that they are read.
_DEFAULTS = {"fetch.max.bytes": _FETCH_BYTES, "queued.min.messages": 8_000}
_WIDE, _LONGEST_FETCH_MS = 100, 250


class Reader:
    """Use it from one thread. It names `group` only because the client insists; it never joins or commits."""

    def __init__(self, settings: Settings, group: str, partitions: int = 0) -> None:
        """`partitions` is how many it may come to read."""
        self._settings, self._watch = settings, ConnectionWatch(settings)
        ours = {"group.id": group, "error_cb": self._watch.note}
        self._config = _DEFAULTS | consumer_config(settings, **ours)
        if partitions > _WIDE and "fetch.wait.max.ms" not in settings.kafka:
            # Every fetch lists every partition. One that waits longer delays no record, but only a `start`.
            self._config["fetch.wait.max.ms"] = min(partitions, _LONGEST_FETCH_MS)
        # The client wants that to be no more than a fetch, and a consumer has no other use for it.
        self._config["message.max.bytes"] = max(int(self._config["fetch.max.bytes"]), 1_000)
        self._consumer = BulkConsumer(self._config)
        self._reading: dict[Partition, int | None] = {}  # where each goes on
        self._restarted: set[Partition] = set()  # since the last read
        self._began: dict[Partition, int] = {}  # each one's first offset since it was last at its end
        self._fairness = Fairness(self._backlogs, time.monotonic())
        self._looked_up: set[str] = set()
        self.paused: dict[Partition, int | None] = {}
        self._early: list[Run] = []  # what woke `doze`
        self._most = 16  # records that are likely to fit _READ_BYTES
        self.out_of_range: list[Partition] = []
        """Partitions that no longer hold the position asked for. Reading of them has stopped."""

    def look_up(self, topics: Iterable[str]) -> None:
        """Best called before the first read. After it, each topic's request waits behind a fetch."""
        for topic in topics:
            if topic not in self._looked_up:
                self._looked_up.add(topic)
                if not look_up(self._consumer.client, topic):
                    return

    def start(self, partition: Partition, position: int | None) -> None:
        """Read from `position`, or if it is None, from the oldest record. Anything prefetched is dropped."""
        self.stop([partition])
        self.look_up([partition[0]])
        self._restarted.add(partition)
        self._reading[partition] = position

    def stop(self, partitions: Iterable[Partition] | None = None) -> None:
        wanted = {*self._reading, *self.paused} if partitions is None else set(partitions)
        for partition in wanted:
            self.paused.pop(partition, None)
        self._early = [run for run in self._early if run.partition not in wanted]
        for partition in self._reading.keys() & wanted:
            del self._reading[partition]
            self._began.pop(partition, None)

    def _consume(self, most: int, timeout: float) -> list[Run]:
        """Each change of assignment waits on the client's threads, so they are made together, here.

        A partition changes lanes by being assigned again, so its records are never in two at once.
        """
        consumer, lanes, resting = self._consumer, self._fairness.lanes, self._fairness.resting
        wanted = {at: lanes.get(at, 0) for at in self._reading if at not in resting}
        if self._restarted or wanted != consumer.assigned:
            stale = [
                at
                for at, lane in consumer.assigned.items()
                if wanted.get(at) != lane or at in self._restarted
            ]
            consumer.unassign(stale)
            new = {
                at: (self._reading[at], lane) for at, lane in wanted.items() if at not in consumer.assigned
            }
            consumer.assign(new)
            self._restarted.clear()
        progress = {lane: self._progress(at) for at, lane in lanes.items() if at in wanted}
        return consumer.consume(most, timeout, progress)

    def _progress(self, partition: Partition) -> Progress:
        position = self._reading[partition] or 0
        began = self._began.get(partition, position)
        return Progress(position - began, max(self.end(partition) - began, 1))

    def pause(self, partition: Partition) -> None:
        """Give nothing more of it until `resume`, which goes on from the same place."""
        position = self._reading.get(partition, -1)
        if position != -1:
            Reader.stop(self, [partition])
            self.paused[partition] = position

    def resume(self, partition: Partition) -> None:
        if partition in self.paused:
            Reader.start(self, partition, self.paused[partition])

    def end(self, partition: Partition) -> int:
        """Where it ended at the last fetch, with any open transactions. Negative before the first."""
        return self._consumer.end(partition)

    def _backlogs(self) -> dict[Partition, int]:
        left = ((at, self.end(at) - (position or 0)) for at, position in self._reading.items())
        return {at: count for at, count in left if count > 0}

    def idle_from(self, partition: Partition) -> float | None:
        """If it follows another run, the position at which that found the partition idle, or infinity."""
        return None

    def bound(self, partition: Partition) -> int | None:
        """The offset past which it will not read for now, if there is one."""
        return None

    def doze(self, active_at: float) -> None:
        """Wait a while for the first record, if the caller has had nothing to do since well before now.

        A read waits out its whole time, so it must be short. This ends as soon as anything comes, and so
        spares an idle worker most of its rounds. `active_at` is by `time.monotonic`.
        """
        if not self._early and time.monotonic() - active_at >= _QUIET_SECONDS:
            self._early = self._consume(1, _DOZE_SECONDS)

    def read(self, most: int, timeout: float) -> list[RecordBatch]:
        """Waits until there are `most` records, or about 16 MB of them, or for `timeout` seconds."""
        most = min(most, self._most)
        runs, self._early = self._early, []
        runs += self._consume(most - len(runs), timeout) if most > len(runs) else []
        batches = self._batches(runs)
        if count := sum(len(batch.messages) for batch in batches):
            fitting = _READ_BYTES * count // max(sum(value_sizes(each.messages)[0] for each in batches), 1)
            self._most = max(min(fitting, max(self._most, 16 * count)), 1)
        served = {(batch.topic, batch.partition) for batch in batches if batch.messages}
        self._fairness.note(served, count >= most, time.monotonic())
        if count < most and any(time.monotonic() - at > _SILENCE for at in self._consumer.unheard.values()):
            self._reconnect()
        return batches

    def _batches(self, runs: list[Run]) -> list[RecordBatch]:
        contents: dict[Partition, list[Any]] = {}
        ends: dict[Partition, tuple[int, bool]] = {}
        for partition, first, last, content in runs:
            at_end = isinstance(content, KafkaError)
            if isinstance(content, KafkaError) and content.code() != KafkaError._PARTITION_EOF:
                self._failed(partition, content)
            elif partition not in self._reading or partition in self._restarted:
                continue
            elif not at_end and first < (self._reading[partition] or 0):
                # The answer to an earlier start's search for the oldest offset can send the client back.
                self._restarted.add(partition)
            else:
                contents.setdefault(partition, []).extend([] if at_end else [content])
                self._reading[partition] = position = last if at_end else last + 1
                ends[partition] = position, at_end
        batches = {at: RecordBatch(*at, messages_in(each), *ends[at]) for at, each in contents.items()}
        for at, batch in batches.items():
            if batch.at_end:
                self._began.pop(at, None)
            else:
                self._began.setdefault(at, batch.messages[0].offset())
        return list(batches.values())

    def _reconnect(self) -> None:
        """A partition always answers, if only with its end. After an outage a client can stay deaf."""
        positions, self._reading = self._reading, {}
        self.close()
        self._consumer = BulkConsumer(self._config)
        self._looked_up.clear()
        for partition, position in positions.items():
            self.start(partition, position)

    def _failed(self, partition: Any, error: KafkaError) -> None:
        if error.code() == KafkaError._AUTO_OFFSET_RESET and partition in self._reading:
            self.stop([partition])
            self.out_of_range.append(partition)
        elif is_forbidden(error) and not is_about_group(error):
            raise Denied.of(self._settings, f"Read on topic {partition[0]}")
        elif error.code() in _UNREADABLE:
            raise BrokerError(f"Could not read {partition[0]}[{partition[1]}]: {self._watch.cause(error)}")

    def close(self) -> None:
        self._consumer.close()


# The client would skip such a batch and carry on or, after a fatal error, fall silent.
_UNREADABLE = (
    KafkaError._FATAL,
    KafkaError._BAD_MSG,
    KafkaError._BAD_COMPRESSION,
    KafkaError._NOT_IMPLEMENTED,
)
