"""Done is always readable, failed never is, and unknown is safe to publish again under the same id."""

import os
import signal
from collections import Counter

import pytest

from pipeline.publish.errors import PublishError
from pipeline.publish.publisher import Publisher
from pipeline.settings import Settings
from tests.publish.samples import Item, decode, ids, messages


@pytest.fixture(scope="module")
def broker(local_kafka, tmp_path_factory):
    with local_kafka(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker
        broker.kill()


@pytest.mark.parametrize("fault", ["pause", "kill"])
def test_each_change_is_done_failed_or_unknown(broker, prefix, fault):
    queue = {"queue.buffering.max.messages": "100", "socket.timeout.ms": "2000"}
    settings = Settings(brokers=broker.brokers, prefix=prefix, kafka=queue, connect_timeout=3)
    publisher = Publisher(settings=settings, delivery_timeout="6s")
    receipts = [publisher.upsert("t", Item(id=f"{n}"), id=f"{n}") for n in range(50)]
    publisher.flush()
    os.kill(broker.pid(), signal.SIGSTOP) if fault == "pause" else broker.kill()
    try:
        with pytest.raises(PublishError, match="the queue has been full for 3 s") as full:
            for n in range(50, 1000):
                receipts.append(publisher.upsert("t", Item(id=f"{n}"), id=f"{n}"))
        with pytest.raises(PublishError, match="again with the same id") as flushed:
            publisher.flush()
    finally:
        os.kill(broker.pid(), signal.SIGCONT) if fault == "pause" else broker.start()
    assert full.value.failed == ["150"]
    assert Counter(receipt.status for receipt in receipts) == {"done": 50, "unknown": 100}
    assert sorted(flushed.value.unknown, key=int) == [f"{n}" for n in range(50, 150)]

    unknown = flushed.value.unknown
    for _ in range(10):
        try:
            for id in unknown:
                publisher.upsert("t", Item(id=id), id=id)
            publisher.flush()
            break
        except PublishError as error:
            unknown = error.unknown
    publisher.close()
    found = Counter(ids(settings, "t"))
    assert set(found) == {f"{n}" for n in range(150)}
    assert [found[f"{n}"] for n in range(50)] == [1] * 50


def test_a_snapshot_whose_rows_are_not_confirmed_never_ends(broker, prefix):
    settings = Settings(brokers=broker.brokers, prefix=prefix, kafka={"socket.timeout.ms": "2000"})

    def rows():
        yield Item(id="a")
        os.kill(broker.pid(), signal.SIGSTOP)
        yield Item(id="b")

    with Publisher(settings=settings, delivery_timeout="2s") as publisher:
        try:
            with pytest.raises(PublishError):
                publisher.snapshot("t", rows())
        finally:
            os.kill(broker.pid(), signal.SIGCONT)
    assert "snapshot_end" not in [
        op for op, _, _ in decode(Item, [m.value() for m in messages(settings, "t")])
    ]
