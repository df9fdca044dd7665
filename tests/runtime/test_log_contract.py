"""What tasks assume of a log holds for the driver's, in memory, and for Kafka."""

from contextlib import ExitStack, closing

import pytest

from pipeline.kafka.cluster import Cluster, TopicSpec
from pipeline.kafka.reader import Reader
from pipeline.kafka.transactions import Transactions
from pipeline.runtime.memory_log import MemoryLog
from pipeline.settings import Settings
from tests.servers.waiting import wait_for


class InMemory:
    def __init__(self):
        self._log = MemoryLog(2)

    def commit(self, partition, *pairs):
        for key, value in pairs:
            self._log.append(("t", partition, key, value), 0)

    def read(self, partition, position, most):
        return self._log.read("t", partition, position, most)

    def end(self, partition):
        return self._log.end("t", partition)

    def purge(self, partition, before):
        self._log.purge("t", partition, before)


class OnKafka:
    def __init__(self, stack, brokers, topic):
        self._topic, self._cluster = topic, Cluster(settings := Settings(brokers=brokers))
        self._cluster.ensure([TopicSpec(topic, 2)])
        self._reader = stack.enter_context(closing(Reader(settings, topic)))
        self._writer = stack.enter_context(closing(Transactions(settings, topic, [topic])))
        self._writer.open()

    def commit(self, partition, *pairs):
        self._writer.commit([(self._topic, partition, *pair) for pair in pairs], [])
        at = [(self._topic, partition)]
        wait_for(lambda: self._cluster.offsets(at, "stable") == self._cluster.offsets(at, "end"))

    def read(self, partition, position, most):
        """Starts afresh each time, with whatever the last call had prefetched still in the client."""
        self._reader.stop()
        self._reader.start((self._topic, partition), position)
        [batch] = wait_for(lambda: self._reader.read(most, 0.1), 60)
        return batch

    def end(self, partition):
        return self._cluster.offsets([(self._topic, partition)], "end")[self._topic, partition]

    def purge(self, partition, before):
        self._cluster.purge({(self._topic, partition): before})


@pytest.fixture(params=["memory", "kafka"])
def log(request, prefix):
    with ExitStack() as stack:
        in_memory = request.param == "memory"
        yield InMemory() if in_memory else OnKafka(stack, request.getfixturevalue("kafka"), f"{prefix}t")


def to_end(log, partition, position=0, most=3):
    pairs = []
    while True:
        batch = log.read(partition, position, most)
        assert all(position <= message.offset() < batch.position for message in batch.messages)
        pairs += [(message.key(), message.value()) for message in batch.messages]
        position = batch.position
        if batch.at_end:
            return pairs, position


def numbered(numbers):
    return [(None, b"%d" % number) for number in numbers]


def test_an_empty_partition_says_that_it_is_at_its_end(log):
    assert to_end(log, 0) == ([], 0)


def test_each_partition_keeps_its_order_and_tells_null_from_empty(log):
    pairs = [(b"a", b"1"), (b"a", None), (None, b""), (b"", b"2")]
    log.commit(0, *pairs[:2])
    log.commit(1, (b"other", b"x"))
    log.commit(0, *pairs[2:])
    assert to_end(log, 0) == (pairs, log.end(0))


def test_reading_can_go_back_or_forward_and_gives_nothing_stale(log):
    log.commit(0, *numbered(range(5_000)))
    for position in 0, 4_000, 10, 11, 11, 4_990, 0, 2_500:
        assert log.read(0, position, 5).messages[0].value() == b"%d" % position


def test_a_reader_whose_client_has_gone_deaf_goes_on_where_it_was(kafka, prefix, monkeypatch):
    with ExitStack() as stack:
        log = OnKafka(stack, kafka, topic := f"{prefix}t")
        log.commit(0, *numbered(range(3)))
        log.commit(1, *numbered([3]))
        reader, values = log._reader, [log.read(0, 0, 1).messages[0].value()]
        reader.start((topic, 1), 0)
        reader._consume(0, 0)  # which makes the assignment
        reader._consumer.client.unassign()
        monkeypatch.setattr("pipeline.kafka.reader._SILENCE", 3)

        def read_on():
            values.extend(message.value() for batch in reader.read(9, 0.1) for message in batch.messages)
            return len(values) >= 4

        wait_for(read_on, 60)
        assert sorted(values) == [b"0", b"1", b"2", b"3"]


def test_a_purge_moves_no_offset(log):
    log.commit(0, *numbered(range(3)))
    _, position = to_end(log, 0)
    log.commit(0, *numbered(range(3, 6)))
    log.purge(0, position)
    assert to_end(log, 0, position) == (numbered(range(3, 6)), log.end(0))
