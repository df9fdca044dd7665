"""Row types and shorthands for tests that go through the driver. Times are seconds from START."""

from datetime import UTC, datetime, timedelta

from pipeline import Count, Sum, Topology, Tumbling, record
from pipeline.testing import Driver

START = datetime(2024, 1, 1, tzinfo=UTC)
NOW = START + timedelta(days=1)


def at(seconds):
    return START + timedelta(seconds=seconds)


@record("test.Event", time="at")
class Event:
    at: datetime
    group: str = "a"
    amount: int = 1


@record("test.Order", primary_key="id", time="at")
class Order:
    id: int
    at: datetime = START
    group: str = "a"
    amount: int = 1


def event(seconds=0, **fields):
    return Event(at=at(seconds), **fields)


def topology_of(steps=lambda stream: stream, type=Event, version=1, disable_rules=(), **source):
    """The source "in", then `steps`, then the projection "out"."""
    topology = Topology("test", version=version, disable_rules=disable_rules)
    steps(topology.source("in", type, **source)).materialize("out")
    return topology


def drive(*arguments, partitions=1, **options):
    return Driver(topology_of(*arguments, **options), partitions=partitions, now=NOW)


def by_minute(emit="updates", limit=None, window=None):
    def steps(stream):
        stream = stream.limit_lateness(limit) if limit else stream
        return stream.aggregate(
            "minutes", window=window or Tumbling("60s"), emit=emit, n=Count(), sum=Sum("amount")
        )

    return steps


def send(driver, *seconds, topic="in", **options):
    for each in seconds:
        driver.append(topic, event(each), **options)


def windows(driver, column="n"):
    """A column of each window, by its start."""
    return {(row["window_start"] - START).total_seconds(): row[column] for row in driver.rows("out")}


def column(driver, name):
    return [row[name] for row in driver.rows("out")]
