"""The windowed workload: seven-field orders, a Python filter, and a count and a sum a store a minute."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from random import Random

from pipeline import Count, Sum, Topology, Tumbling, record

STORES = 1_000
START = datetime(2026, 1, 1, tzinfo=UTC)


@record("bench.Order", time="placed_at")
class Order:
    order_id: str
    store: str
    customer: int
    status: str
    quantity: int
    cents: int
    placed_at: datetime


def orders(count: int) -> Iterator[Order]:
    """A thousand orders a second of event time, a tenth of them cancelled. The same ones every time."""
    random = Random(1)
    for number in range(count):
        yield Order(
            order_id=f"o-{number}",
            store=f"store-{random.randrange(STORES)}",
            customer=random.randrange(1_000_000),
            status="cancelled" if random.random() < 0.1 else "paid",
            quantity=random.randrange(1, 6),
            cents=random.randrange(100, 20_000),
            placed_at=START + timedelta(milliseconds=number),
        )


topology = Topology("window")
paid = topology.source("orders", Order).filter(lambda order: order.status != "cancelled")
minutes = paid.aggregate("minutes", by="store", window=Tumbling("1m"), orders=Count(), cents=Sum("cents"))
minutes.materialize("sales")
