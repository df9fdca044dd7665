import asyncio
import threading

import pytest
from msgspec.structs import replace

from pipeline.errors import RowError
from pipeline.publish.async_publisher import AsyncPublisher
from pipeline.publish.errors import PublishError
from tests.publish.samples import Item, decode, ids, messages


def run(settings, body):
    async def main():
        async with AsyncPublisher(settings=settings) as publisher:
            await body(publisher)

    asyncio.run(main())


def test_awaiting_a_call_or_its_receipt_waits_until_it_is_durable(settings):
    async def body(publisher):
        first = await publisher.append("t", Item(id="a"), id="1")
        assert first.status == "done"
        assert await first is await first.wait(0) is first
        second = publisher.append("t", Item(id="a"), id="2")
        assert await asyncio.gather(second.wait(), second) == [second, second]
        assert ids(settings, "t") == ["1", "2"]

    run(settings, body)


def test_calls_keep_their_order_through_set_up_and_a_full_queue(settings):
    async def body(publisher):
        for n in range(3000):
            receipt = publisher.upsert("t", Item(id="a"), id=f"{n}")
            if n % 500 == 499:
                await receipt

    run(replace(settings, kafka={"queue.buffering.max.messages": "50"}), body)
    assert ids(settings, "t") == [f"{n}" for n in range(3000)]


def test_a_slow_snapshot_blocks_later_calls_but_not_the_loop(settings):
    loop_ran = threading.Event()

    def rows():
        yield Item(id="a")
        assert loop_ran.wait(30)
        yield Item(id="b")

    async def body(publisher):
        snapshot = publisher.snapshot("t", rows())
        publisher.delete("t", Item, "a")
        with pytest.raises(PublishError) as error:
            await snapshot.wait(0.05)
        assert error.value.unknown == [snapshot.id]
        loop_ran.set()

    run(settings, body)
    ops = [op for op, _, _ in decode(Item, [m.value() for m in messages(settings, "t")])]
    assert ops == ["snapshot_begin", "upsert", "upsert", "snapshot_end", "delete"]


def test_a_bad_row_is_refused_at_the_call_or_by_its_snapshot(settings):
    async def body(publisher):
        with pytest.raises(RowError, match=r"Item\.count"):
            publisher.append("t", Item(id="a", count=None))
        with pytest.raises(RowError, match=r"Item\.count"):
            await publisher.snapshot("t", [Item(id="a"), Item(id="b", count=None)])

    run(settings, body)


def test_with_the_broker_down_calls_return_and_the_flush_lists_them_all(no_broker):
    async def body(publisher):
        receipts = [publisher.append("t", Item(id="a")) for _ in range(2000)]
        with pytest.raises(PublishError, match="Cannot reach Kafka") as error:
            await publisher.flush(60)
        assert sorted(error.value.failed) == sorted(receipt.id for receipt in receipts)

    run(no_broker, body)


def test_cancelling_a_wait_does_not_unsend_the_change(settings):
    async def body(publisher):
        waiting = asyncio.ensure_future(publisher.append("t", Item(id="a"), id="1"))
        await asyncio.sleep(0)
        waiting.cancel()

    run(settings, body)
    assert ids(settings, "t") == ["1"]
