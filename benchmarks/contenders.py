"""Who takes part: how each is started, what it promises, and how its output is written."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from benchmarks.environments import ROOT, Environment, java_peer, python_peer
from benchmarks.workloads import OURS
from tests.promises.upgrade import release

Spelling = Literal["envelope", "bare", "confluent", "faust"]


@dataclass(frozen=True)
class Contender:
    title: str
    guarantee: str
    launch: Callable[[str], Environment]
    """From the name of a job."""
    writes: Spelling = "bare"
    output: str = ".out"
    """What follows the run's name in the name of its output topic."""


def _ours(job: str, module: str = "topologies") -> Environment:
    module = "functions" if job == "shuffles" else module
    worker = ["pipeline", "run", f"benchmarks.{module}:{'passthrough' if job == 'latency' else job}"]
    arguments = ["benchmarks.publishing"] if job == "publishing" else worker
    libraries = "confluent-kafka", "rocksdict"
    return Environment([sys.executable, "-m", *arguments], {name: version(name) for name in libraries})


def _functions(job: str) -> Environment:
    return _ours(job, "functions")


def _remote(job: str) -> Environment:
    """One worker that shuffles as if each task were on another."""
    command, versions = _functions(job)
    return Environment(["env", "BENCH_REMOTE=1", *command], versions)


def _released(job: str) -> Environment:
    path = os.pathsep.join([str(release.installed()), str(ROOT)])
    return Environment(
        ["env", f"PYTHONPATH={path}", *_functions(job).command], {"commit": release.RELEASE[:7]}
    )


def _python(peer: str) -> Callable[[str], Environment]:
    def launch(job: str) -> Environment:
        command, versions = python_peer(peer)
        return Environment([*command, job], versions)

    return launch


def _kafka_streams(job: str) -> Environment:
    command, versions = java_peer("kafka_streams", "kafka-streams", "avro", "rocksdbjni")
    collector = "-XX:+UseG1GC" if job == "latency" else "-XX:+UseParallelGC"
    return Environment([*command, "-Xmx1g", collector, "bench.Main", job], versions)


def _flink(job: str) -> Environment:
    command, versions = java_peer("flink", "flink-runtime", "flink-connector-kafka", "avro")
    options = ["-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", "-Dorg.apache.avro.fastread=true"]
    opened = [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in ("lang", "util")]
    return Environment([*command, *options, *opened, "bench.Main"], versions)


CONTENDERS = {
    OURS: Contender(
        "pipeline", "exactly once; publishing is idempotent, with a receipt a row", _ours, "envelope"
    ),
    "functions": Contender("pipeline, Python functions", "exactly once", _functions, "envelope"),
    "remote": Contender("pipeline, all through Kafka", "exactly once", _remote, "envelope"),
    "release": Contender("pipeline 0.1.0", "exactly once", _released, "envelope"),
    "flink": Contender("Flink SQL", "exactly once", _flink),
    "pathway": Contender("Pathway", "none: persistence is off, and state is in memory", _python("pathway")),
    "kafka-streams": Contender("Kafka Streams", "exactly once (`exactly_once_v2`)", _kafka_streams),
    "bytewax": Contender("Bytewax", "none: recovery is off, and state is in memory", _python("bytewax")),
    "quix": Contender("Quix Streams", "at least once", _python("quix")),
    "faust": Contender("Faust", "at least once", _python("faust"), "faust", "-minutes-changelog"),
    "confluent": Contender("AvroSerializer", "idempotent", _python("confluent"), "confluent"),
    "bare": Contender("Bare loop", "none: it commits nothing", _python("confluent")),
}
SLOW = "bytewax", "quix", "faust"
"""These run only when they are named."""
