"""Small topologies for single faults. Variables in the environment stand for a change of code."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pipeline import Count, Max, Sum, Topology, Tumbling, record

TALLY, CLICKS, PADDED = (f"{Path(__file__).resolve()}:{name}" for name in ("tally", "clicks", "padded"))
START = datetime(2024, 1, 1, tzinfo=UTC)


@record("small.Event", primary_key="id")
class Event:
    id: int
    kind: str = "a"
    amount: int = 1


@record("small.Click", time="at")
class Click:
    at: datetime


def click(seconds):
    return Click(at=START + timedelta(seconds=seconds))


def publish(deployment, events):
    """Takes events, or their ids."""
    with deployment.publisher() as publisher:
        for event in events:
            publisher.upsert("events", Event(id=event) if isinstance(event, int) else event)


def counted(deployment):
    return sum(row["events"] for row in deployment.rows("totals"))


def checked(event):
    if event.amount < 0 and not os.environ.get("SMALL_MENDED"):
        raise ValueError("a negative amount")
    return event


def pad(event):
    if event.amount < 0:
        raise ValueError("x" * 10_000_000)
    return Event(id=event.id, kind="x" * event.amount)


_start = os.environ.get("SMALL_START", "earliest")
tally = Topology("tally", disable_rules=os.environ.get("SMALL_DISABLED", "").split())
events = tally.source("events", Event, start=_start if _start.isalpha() else datetime.fromisoformat(_start))
events.map(checked).aggregate(
    "totals", by="kind", events=Count(), total=Sum("amount"), most=Max("amount")
).materialize("totals", sink=os.environ.get("SMALL_SINK"))
events.materialize("events")

clicks = Topology("clicks")
clicks.source("clicks", Click, idle_after=os.environ.get("SMALL_IDLE")).limit_lateness(
    os.environ.get("SMALL_LIMIT", "0s")
).aggregate("minutes", window=Tumbling("60s"), emit="after_watermark", clicks=Count()).materialize("minutes")

padded = Topology("padded")
padded.source("events", Event).map(pad).to_topic("padded")
