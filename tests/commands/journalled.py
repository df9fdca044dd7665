"""A topology with only handlers and a subscriber, which note each call in a file that survives a kill."""

import asyncio
import os
import time
from pathlib import Path

from pipeline import Subscriber, Topology, record


@record("test.Job", partition_by="key")
class Job:
    key: str
    seconds: float = 0.0
    failures: int = 0
    gate: str = ""  # a file to wait for


@record("test.AsyncJob")
class AsyncJob:
    seconds: float = 0.0


def note(name, *words):
    with open(Path(os.environ["JOURNAL"]) / name, "ab", buffering=0) as file:
        file.write(" ".join(map(str, words)).encode() + b"\n")


def called(context):
    spare = context.expires_at.timestamp() - time.time() if context.expires_at else 1
    note("calls", context.id, context.attempt, spare)


topology = Topology("journalled")


@topology.command("jobs", Job, retries=3, concurrency=8, backoff="200ms", timeout="5m")
def run(job, context):
    called(context)
    time.sleep(job.seconds)
    while job.gate and not os.path.exists(job.gate):
        time.sleep(0.02)
    if context.attempt <= job.failures and not (Path(os.environ["JOURNAL"]) / "mended").exists():
        raise OSError("not yet")


@topology.command("jobs", AsyncJob, concurrency=8)
async def run_async(job, context):
    called(context)
    await asyncio.sleep(job.seconds)


class Listener(Subscriber):
    types = (Job,)

    def on_event(self, event):
        note("events", event.payload.key, event.id)

    def close(self):
        note("events", "closed")


class Announcements(Subscriber):
    def on_event(self, event):
        note("announced", event.type, event.payload)


topology.subscribe("events", Listener(), concurrency=4)
topology.announce_to(Announcements())
