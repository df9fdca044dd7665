"""Records go to and from Kafka alike, a batch a call or through confluent-kafka's own calls."""

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import product
from random import Random

import pytest
from confluent_kafka import Consumer, TopicPartition

from pipeline.data import native
from pipeline.errors import BrokerError
from pipeline.kafka import bulk, fairness
from pipeline.kafka.cluster import Cluster, TopicSpec
from pipeline.kafka.config import consumer_config
from pipeline.kafka.reader import Reader
from pipeline.kafka.transactions import Transactions
from pipeline.settings import Settings
from tests.data.conftest import compiled  # noqa: F401
from tests.servers.waiting import wait_for


class Topic(ExitStack):
    def __init__(self, brokers, name, partitions=4, **kafka):
        super().__init__()
        self.name, self.settings = name, Settings(brokers=brokers, kafka=kafka)
        (cluster := Cluster(self.settings)).ensure([TopicSpec(name, partitions)])
        self.cluster, self.reader = cluster, self.enter_context(closing(Reader(self.settings, name)))

    def write(self, records, batch_bytes=100_000):
        with closing(Transactions(self.settings, self.name, [self.name], batch_bytes)) as writer:
            writer.open()
            ends = writer.commit([(self.name, *record) for record in records], [])
        wait_for(lambda: self.cluster.offsets(ends, "stable") == self.cluster.offsets(ends, "end"))
        return ends

    def fill(self, partitions, count):
        noise = Random(0).randbytes
        self.write((at, None, b"%08d" % n + noise(100)) for at in range(partitions) for n in range(count))
        for at in range(partitions):
            self.reader.start((self.name, at), 0)

    def batches(self, partitions, most=4_000):
        """Until those partitions are at their ends."""
        left = set(partitions)
        while left:
            for batch in wait_for(lambda: self.reader.read(most, 0.05), 10):
                left -= {batch.partition} if batch.at_end else set()
                yield batch


@pytest.fixture(params=["bulk", "plain"])
def topic(request, kafka, prefix, monkeypatch):
    if request.param == "bulk":
        request.getfixturevalue("compiled")
    else:
        monkeypatch.setattr(bulk, "_compiled", lambda: None)
    with ExitStack() as stack:

        def make(**options):
            made = stack.enter_context(Topic(kafka, f"{prefix}t", **options))
            assert (made.reader._consumer._handle is not None) == (request.param == "bulk")
            return made

        yield make


def spelled(messages):
    return [(each.key(), each.value(), each.offset(), each.timestamp()) for each in messages]


def test_what_is_written_is_what_it_and_another_client_read(topic):
    pairs, made = list(product([None, b"", b"\0a", bytes(5_000)], repeat=2)) * 100, topic()
    assert made.write((2, *pair) for pair in pairs) == {(made.name, 2): len(pairs)}
    made.reader.start((made.name, 2), None)
    ours = [each for batch in made.batches([2], 700) for each in spelled(batch.messages)]
    with closing(Consumer(consumer_config(made.settings, **{"group.id": made.name}))) as other:
        other.assign([TopicPartition(made.name, 2, 0)])
        assert ours == spelled(other.consume(len(pairs), 60))
    assert [each[:2] for each in ours] == pairs


def test_a_full_queue_loses_and_repeats_no_record(topic):
    made, values = topic(**{"queue.buffering.max.messages": "7"}), [b"%d" % n for n in range(100)]
    made.write((0, None, value) for value in values)
    made.reader.start((made.name, 0), 0)
    assert [each.value() for batch in made.batches([0]) for each in batch.messages] == values


@pytest.mark.parametrize("after", [0, 1, 5])
def test_a_record_that_the_client_refuses_fails_the_whole_commit(topic, after):
    made, records = topic(), [(0, None, b"a"), (0, None, bytes(9 << 20)), *[(0, None, b"b")] * after]
    with pytest.raises(BrokerError, match=r"max\.message\.bytes"):
        made.write(records, batch_bytes=20 << 20)
    made.write([(0, None, b"only")])
    made.reader.start((made.name, 0), 0)
    assert [each.value() for batch in made.batches([0]) for each in batch.messages] == [b"only"]


def test_a_partition_is_heard_however_often_it_is_started_again(topic):
    (made := topic(**{"fetch.wait.max.ms": "1"})).fill(1, 50)
    for position in Random(1).choices(range(50), k=300):
        made.reader.start((made.name, 0), position)
        assert next(made.batches([0], 1)).messages[0].offset() == position


def test_a_client_that_goes_back_by_itself_repeats_no_record(topic):
    (made := topic()).fill(1, 50)
    offsets = [each.offset() for batch in made.batches([0]) for each in batch.messages]
    made.reader._consumer.client.seek(TopicPartition(made.name, 0, 10))
    made.write([(0, None, b"new")])
    while len(offsets) <= 50:
        offsets += [each.offset() for batch in made.batches([0]) for each in batch.messages]
    assert offsets == [*range(50), 51]


def test_an_offset_that_is_gone_is_reported(topic):
    (made := topic()).fill(1, 50)
    made.cluster.purge({(made.name, 0): 20})
    wait_for(lambda: not made.reader.read(10, 0.05) and made.reader.out_of_range == [(made.name, 0)], 60)


def test_lanes_and_turns_that_keep_changing_lose_and_repeat_no_record(topic, monkeypatch):
    for name, value in ("LANES", 3), ("LONG_BACKLOG", 9_000), ("LANE_SECONDS", 0), ("TURN_SECONDS", 0.02):
        monkeypatch.setattr(fairness, name, value)
    (made := topic(partitions=6)).fill(6, 20_000)
    numbers, layouts = defaultdict(list), set()
    for batch in made.batches(range(6), 500):
        numbers[batch.partition] += [int(each.value()[:8]) for each in batch.messages]
        layouts.add(frozenset(made.reader._consumer.assigned.items()))
        time.sleep(0.003)  # a slow step, so that there are many turns
    assert numbers == {at: list(range(20_000)) for at in range(6)}
    assert any(lane for layout in layouts for _, lane in layout)
    assert any(len(layout) < 6 for layout in layouts)


def test_the_partitions_of_a_backlog_are_read_side_by_side(compiled, kafka, prefix):  # noqa: F811
    with Topic(kafka, f"{prefix}t") as made:
        made.fill(4, 100_000)
        positions = dict.fromkeys(range(4), 0)
        for batch in made.batches(range(4)):
            assert isinstance(batch.messages, native.compiled.MessageBlock) or not batch.messages
            positions[batch.partition] = batch.position
            if batch.position >= 100_000:
                break
            time.sleep(0.003)  # a slow step, behind which the client's queues fill
        assert min(positions.values()) > 50_000


def test_a_closed_client_is_not_touched(compiled, kafka, prefix):  # noqa: F811
    with Topic(kafka, f"{prefix}t") as made:
        handle = made.reader._consumer._handle
    for call in (
        lambda: handle.take(0, 1, 0),
        lambda: handle.divert("t", 0, 0),
        lambda: handle.produce("t", 0, [], []),
    ):
        with pytest.raises(RuntimeError, match="closed"):
            call()
