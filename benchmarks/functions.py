"""Our side of the workloads that call Python functions. They keep to the API of 0.1.0, which runs one."""

import os
from typing import Any

from benchmarks.orders import Minute, Order, Sale, Total
from pipeline import Count, Sum, Topology, Tumbling, record

INPUT = os.environ.get("BENCH_INPUT", "orders")


@record("bench.Part")
class Part:
    store: str
    orders: int
    cents: int


def is_paid(order: Order) -> bool:
    return order.status != "cancelled"


def to_sale(order: Order) -> Sale:
    total = order.quantity * order.cents
    return Sale(order_id=order.order_id, store=order.store, total=total, placed_at=order.placed_at)


def renamed(total: Total) -> Part:
    """A new name, so that the next aggregate needs another shuffle."""
    return Part(store=f"{total.store}+", orders=total.orders, cents=total.cents)


window = Topology("window")
paid = window.source(INPUT, Order, external=True).filter(is_paid)
minutes = paid.aggregate(
    "minutes", by="store", window=Tumbling("1m"), into=Minute, orders=Count(), cents=Sum("cents")
)
minutes.to_topic("out", compacted=True)

passthrough = Topology("passthrough")
passthrough.source(INPUT, Order, external=True).filter(is_paid).map(to_sale, into=Sale).to_topic("out")

_REMOTE: dict[str, Any] = {"disable_rules": "local_shuffle"} if os.environ.get("BENCH_REMOTE") else {}
shuffles = Topology("shuffles", **_REMOTE)
totals = shuffles.source(INPUT, Order, external=True).aggregate(
    "first", by="store", into=Total, orders=Count(), cents=Sum("cents")
)
for name in "second", "third", "fourth":
    parts = totals.map(renamed, into=Part)
    totals = parts.aggregate(name, by="store", into=Total, orders=Sum("orders"), cents=Sum("cents"))
totals.to_topic("out", compacted=True)
