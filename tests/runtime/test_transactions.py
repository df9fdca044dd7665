from contextlib import closing

import msgspec
import pytest

from pipeline.kafka.cluster import Cluster, TopicSpec
from pipeline.kafka.transactions import CommitFailed, StateWrites, Transactions
from pipeline.settings import Settings


def test_a_producer_that_is_fenced_while_it_logs_fails_its_commit_and_can_open_again(kafka, prefix):
    settings, topic = Settings(brokers=kafka), f"{prefix}t"
    (cluster := Cluster(settings)).ensure([TopicSpec(topic, 1)])
    talkative = msgspec.structs.replace(settings, kafka={"debug": "eos,msg"})
    with closing(Transactions(talkative, topic, [topic])) as old:
        old.open()
        with closing(Transactions(settings, topic, [topic])) as new:
            new.open()
        with pytest.raises(CommitFailed):
            old.commit([(topic, 0, None, b"fenced")], [])
        old.open()
        old.commit([(topic, 0, None, b"kept")], [])
    assert [message.value() for message in cluster.read(topic)] == [b"kept"]


@pytest.mark.parametrize(("queue", "batch_bytes"), [("7", 1_000_000), ("1000", 200)])
def test_a_commit_larger_than_the_clients_queue_or_batch_keeps_its_order(kafka, prefix, queue, batch_bytes):
    settings = Settings(brokers=kafka, kafka={"queue.buffering.max.messages": queue})
    (cluster := Cluster(settings)).ensure([TopicSpec(topic := f"{prefix}t", 3)])
    records = [(topic, n % 2, b"key %d" % n, b"value %d" % n) for n in range(40)]
    entries = {b"entry %d" % n: None if n % 3 else b"%d" % n for n in range(17)}
    with closing(Transactions(settings, topic, [topic], batch_bytes)) as transactions:
        transactions.open()
        ends = transactions.commit(iter(records), [StateWrites((topic, 2), entries)])
        assert ends == {(topic, 0): 20, (topic, 1): 20, (topic, 2): 17}
    found = [(topic, each.partition(), each.key(), each.value()) for each in cluster.read(topic)]
    written = [*records[::2], *records[1::2], *((topic, 2, *entry) for entry in entries.items())]
    assert sorted(found, key=lambda record: record[1]) == written
