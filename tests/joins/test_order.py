"""An inner join emits a key's changes as they came, whichever layout it has."""

import pytest

from pipeline import Append, Changelog, Topology, record
from pipeline.testing import Driver
from tests.testing.samples import NOW, Event, event

pytestmark = pytest.mark.parametrize("disabled", [[], ["compact_state"]])


@record("order.Rate")
class Rate:
    group: str = "a"
    rate: int = 2


def joined(disabled, steps):
    topology = Topology("order", disable_rules=disabled)
    rates = topology.source("rates", Rate, merge=Changelog())
    steps(topology.source("events", Event, merge=Append()).join("pairs", rates, on="group"))
    driver = Driver(topology, partitions=1, now=NOW)
    driver.append("rates", Rate())
    driver.flush()
    return driver


@pytest.mark.parametrize("limit", [7, 1_000])
def test_the_rows_of_a_key_keep_their_order(disabled, limit):
    driver = joined(disabled, lambda pairs: pairs.to_topic("out"))
    driver._machine.limit, amounts = limit, list(range(40, 0, -1))
    for amount in amounts:
        driver.append("events", event(amount=amount))
    assert [after["amount"] for _, after in driver.changes("out")] == amounts
