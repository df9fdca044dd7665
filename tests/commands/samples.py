"""Types and small topologies for the tests of commands."""

from datetime import UTC, datetime

from pipeline import Topology, record
from pipeline.testing import Driver

NOW = datetime(2024, 5, 1, 12, tzinfo=UTC)


@record("test.Mail", partition_by="to")
class Mail:
    to: str
    text: str = ""


@record("test.Ping")
class Ping:
    number: int = 0


def handling(function, type=Mail, *, partitions=1, **rules):
    topology = Topology("post")
    topology.command("jobs", type, **rules)(function)
    return Driver(topology, partitions=partitions, now=NOW)


def endings(driver):
    return [(outcome.id, outcome.status, outcome.attempts) for outcome in driver.outcomes("jobs")]
