"""The workloads: what goes in, what must come out, and who takes part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, Literal

from benchmarks import expected, orders
from benchmarks.orders import Change, KeyedOrder, Minute, Order, Sale, Total
from benchmarks.publishing import POOL

OURS = "pipeline"


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    job: str
    """What each contender calls its program for this."""
    input: type
    changes: Callable[[int], Iterable[Change]]
    output: type
    compute: Callable[[Any], Iterable[Any]]
    result: Literal["latest by key", "every record", "table"]
    peers: tuple[str, ...] = ()
    paced: bool = False
    """Orders arrive at a steady rate, and each is timed. Otherwise they are a backlog."""
    workers: int = 1

    @property
    def contenders(self) -> list[str]:
        return [OURS, *self.peers]

    def expected(self, records: int) -> expected.Expected:
        return expected.Expected(self.output, self.compute(self.changes(records)))


def _published(count: int) -> Iterable[KeyedOrder]:
    return islice(cycle(orders.keyed_orders(POOL)), count)


_ALL = (
    Workload(
        "window",
        "Window, 1,000 groups",
        *("window", Order, orders.orders, Minute, expected.minutes, "latest by key"),
        ("functions", "bare", "kafka-streams", "bytewax", "quix", "faust"),
    ),
    Workload(
        "wide",
        "Window, a group for each record",
        *("window", Order, orders.scattered_orders, Minute, expected.minutes, "latest by key"),
        ("kafka-streams", "bytewax", "quix"),
    ),
    Workload(
        "corrections",
        "Corrections",
        *("corrections", KeyedOrder, orders.corrections, Total, expected.totals, "latest by key"),
        ("kafka-streams",),
    ),
    Workload(
        "passthrough",
        "Pass-through",
        *("passthrough", Order, orders.orders, Sale, expected.sales, "every record"),
        ("functions", "bare", "kafka-streams", "quix"),
    ),
    Workload(
        "projection",
        "Projection into PostgreSQL",
        *("projection", KeyedOrder, orders.keyed_orders, KeyedOrder, iter, "table"),
        ("bare", "quix"),
    ),
    Workload(
        "publishing",
        "Publishing",
        *("publishing", KeyedOrder, _published, KeyedOrder, iter, "every record"),
        ("confluent",),
    ),
    Workload(
        "latency",
        "Latency at 10,000 records a second",
        *("latency", Order, orders.orders, Sale, expected.sales, "every record"),
        ("kafka-streams",),
        paced=True,
    ),
    Workload(
        "shuffles",
        "Latency through four shuffles",
        *("shuffles", Order, orders.orders, Total, expected.renamed_totals, "latest by key"),
        ("remote", "release"),
        paced=True,
    ),
    *(
        Workload(
            f"hopping-{size}",
            f"{size:,} windows",
            *(
                f"hopping_{size}",
                Order,
                orders.slow_orders,
                Minute,
                partial(expected.hops, size),
                "latest by key",
            ),
        )
        for size in (10, 1_440)
    ),
    Workload(
        "hot-sum",
        "A count and a sum",
        *("hot_sum", Order, orders.skewed_orders, Total, expected.totals, "latest by key"),
        workers=4,
    ),
    Workload(
        "hot-top",
        "The top three",
        *("hot_top", Order, orders.skewed_orders, Order, expected.largest, "every record"),
        workers=4,
    ),
)
WORKLOADS = {workload.name: workload for workload in _ALL}
