"""One contender runs one query, from Kafka to Kafka."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from benchmarks.arena import Arena, Heat
from benchmarks.contenders import CONTENDERS
from benchmarks.nexmark.answers import Answer, Delta, batch_query
from benchmarks.nexmark.feed import TYPES, Feed
from benchmarks.peers.flink import script as flink
from benchmarks.peers.flink.queries import KEYS, NOT_CORRECTED, QUERIES
from benchmarks.timing import Failed, Running
from benchmarks.workloads import OURS
from pipeline.data.codec import schema_codec
from pipeline.data.wire import ChangeDecoder, MemorySchemas
from topologies.nexmark import nexmark

_WARM_UP, _WARM_SECONDS = ("q0", "q3", "q5", "q9", "q11", "q16", "q19", "q1"), 4


class Trial(NamedTuple):
    query: str
    corrected: bool = False
    tenfold: bool = False

    @property
    def name(self) -> str:
        return self.query + "-corrected" * self.corrected + "-tenfold" * self.tenfold

    @property
    def bids(self) -> bool:
        return self.query not in ("q3", "q8")

    def events(self, records: int) -> int:
        """Corrections cost several times as much. Without bids, a query reads too few events to be timed."""
        return records * (10 if self.tenfold or not self.bids else 1) // (2 if self.corrected else 1)

    @property
    def feed(self) -> tuple[bool, bool, bool]:
        """Trials that agree on this read the same topics."""
        return self.tenfold, self.corrected, self.bids

    @property
    def contenders(self) -> list[str]:
        if self.tenfold:
            return [OURS]
        return [
            OURS,
            "flink",
            *["pathway"] * (not self.corrected and self.query in ("q0", "q4", "q17", "q20")),
        ]


SUITES = {
    "nexmark": [Trial(query) for query in QUERIES],
    "nexmark-corrected": [Trial(query, corrected=True) for query in QUERIES if query not in NOT_CORRECTED],
    "nexmark-tenfold": [Trial(query, tenfold=True) for query in ("q4", "q9", "q20")],
}
TRIALS = {trial.name: trial for suite in SUITES.values() for trial in suite}


def _our_delta(trial: Trial, name: str, keys: list[Any], values: list[Any]) -> Delta:
    results: list[Any] = []
    nexmark(
        [trial.query],
        append_only=not trial.corrected,
        with_old_rows=True,
        output=lambda _, rows: results.append(rows),
        name=name,
    )
    changes = ChangeDecoder(results[0]._node.type, MemorySchemas()).decode(values)
    for error in changes.failures.values():
        raise Failed(f"Its output cannot be read: {error}")
    halves = changes.afters, changes.befores
    return Delta(*([msgspec.structs.astuple(row) for row in half if row is not None] for half in halves))


def _flink_delta(trial: Trial, answer: Answer, keys: list[Any], values: list[Any]) -> Delta:
    decode = schema_codec(flink.avro_schema(answer.columns)).decode
    if trial.query in KEYS or not trial.corrected:
        return Delta(list(map(decode, values)))
    kinds = (flink.INSERT, flink.UPDATE_AFTER), (flink.DELETE, flink.UPDATE_BEFORE)
    return Delta(*([decode(value[:-1]) for value in values if value.endswith(kind)] for kind in kinds))


def _pathway_delta(keys: list[Any], values: list[Any]) -> Delta:
    rows = list(map(msgspec.json.decode, values))
    return Delta(*([row for row in rows if row["diff"] == sign] for sign in (1, -1)))


class Nexmark:
    """Keeps the feeds, and Flink's JVM, from one trial to the next."""

    def __init__(self, arena: Arena, records: int) -> None:
        self._arena, self._records = arena, records
        self._feeds: dict[object, Feed] = {}
        self._answers: dict[Trial, Answer] = {}
        self._jvm: Running | None = None

    def measure(self, trial: Trial, contender: str, readers: Sequence[str]) -> dict[str, float]:
        """`readers` are all who will read this trial's feed, in this trial or a later one."""
        if trial.feed not in self._feeds:
            events = trial.events(self._records)
            self._feeds[trial.feed] = Feed(self._arena, events, trial.corrected, trial.bids, readers)
        feed = self._feeds[trial.feed]
        if trial not in self._answers:
            self._answers = {trial: feed.answer(trial.query)}
        answer = self._answers[trial]
        with Heat(self._arena, feed.prefix(contender)) as heat:
            if contender == "flink":
                heat.open_topic(partial(_flink_delta, trial, answer), keyed=trial.query in KEYS)
                jvm = self._warm_jvm(feed)
                heat.enter_context(self._job(jvm, heat, feed, trial.query))
                heat.join(jvm)
            elif contender == OURS:
                # Topologies that share a prefix share their sources. Their own names keep the rest apart.
                heat.env |= {
                    "PIPELINE_PREFIX": feed.prefix(OURS),
                    "BENCH_OUTPUT": feed.prefix(OURS) + heat.name,
                    "BENCH_QUERY": trial.name,
                }
                heat.open_topic(partial(_our_delta, trial, heat.name))
                heat.start([sys.executable, "-m", "pipeline", "run", "benchmarks.nexmark.topology:topology"])
            else:
                heat.open_topic(_pathway_delta)
                heat.start(CONTENDERS[contender].launch(trial.query).command)
            return heat.time(answer)

    def _warm_jvm(self, feed: Feed) -> Running:
        if self._jvm is None or not self._jvm.child.running:
            folder = self._arena.folder / self._arena.new_name()
            folder.mkdir()
            self._jvm = jvm = Running(CONTENDERS["flink"].launch("").command, os.environ, folder / "log")
            self._arena.callback(jvm.child.kill)
            for query in (query for query in _WARM_UP if not (feed.corrected and query in NOT_CORRECTED)):
                with Heat(self._arena, feed.prefix("flink")) as heat, suppress(Failed):
                    output = heat.open_topic(lambda keys, values: None)
                    empty = output.mark()
                    heat.enter_context(self._job(jvm, heat, feed, query))
                    jvm.await_ready(heat.deadline)
                    until = time.monotonic() + _WARM_SECONDS
                    while time.monotonic() < until and output.mark() == empty:
                        time.sleep(0.1)
        return self._jvm

    @contextmanager
    def _job(self, jvm: Running, heat: Heat, feed: Feed, query: str) -> Iterator[None]:
        """A JVM that does not come out of its job is killed, and the next trial warms another."""
        tables = {name: feed.columns(f"FROM {name}") for name in TYPES}
        tables["results"] = feed.columns(batch_query(query))
        (draft := heat.folder / "job.sql").write_text(
            flink.script(query, tables, feed.corrected, heat.env, heat.folder)
        )
        jvm.forget()
        job = draft.replace(jvm.log.with_name("job.sql"))
        try:
            yield
        finally:
            job.unlink()
            until = time.monotonic() + 30
            while jvm.child.running and b"DONE\n" not in jvm.said():
                if time.monotonic() > until:
                    jvm.child.kill()
                time.sleep(0.02)
