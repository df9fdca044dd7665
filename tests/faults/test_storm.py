"""Overlapping faults on servers of the test's own, judged against the batch oracle."""

import os
import random
import time
from contextlib import ExitStack, closing

import pytest

from tests.faults.bazaar_trade import BAZAAR, BazaarTrade
from tests.faults.crew import Crew
from tests.faults.storm import TIMEOUTS, Storm
from tests.servers.postgres import Postgres
from tests.servers.redis import Redis
from tests.workers import Deployment

SEED = int(os.environ.get("PIPELINE_TEST_SEED", "1"))


@pytest.fixture
def weather(local_kafka, tmp_path, monkeypatch):
    def make(nodes, workers):
        kafka = stack.enter_context(local_kafka(tmp_path / "kafka", nodes=nodes))
        stack.callback(kafka.kill)
        postgres = stack.enter_context(Postgres(tmp_path / "postgres"))
        redis = stack.enter_context(Redis(tmp_path / "redis"))
        monkeypatch.setenv("MARKET_POSTGRES", postgres.url)
        monkeypatch.setenv("MARKET_REDIS", redis.url)
        monkeypatch.setenv("MARKET_EDITION", "0")
        market = stack.enter_context(Deployment(BAZAAR, tmp_path, brokers=kafka.brokers, kafka=TIMEOUTS))
        trade, crew = stack.enter_context(closing(BazaarTrade(market, SEED))), Crew(market)
        return trade, crew, Storm(crew, kafka, postgres, redis, size=workers, seed=SEED)

    with ExitStack() as stack:
        yield make


def survive(trade, crew, storm, faults, changes, per_second):
    with trade.flowing(per_second):
        storm.blow(faults)
        storm.calm()
    trade.publish(changes - trade.changes)
    crew.wait_until_caught_up(300)
    storm.calm()
    assert trade.differences() == {}


@pytest.mark.timeout(1_500)
def test_a_short_storm_leaves_every_output_equal_to_the_batch_query(weather):
    trade, crew, storm = weather(nodes=1, workers=2)
    faults = [
        *("kill -9 at random", "zombie at random", "zombie when sink-read", "worker added or removed"),
        *("local state deleted", "local state corrupted", "worker added or removed", "broker killed"),
        *("PostgreSQL killed", "Redis killed", "table dropped", "kill -9 when sink-written"),
        "deploy that dies after switch",
    ]
    random.Random(SEED).shuffle(faults)
    survive(trade, crew, storm, faults, changes=10_000, per_second=50)


@pytest.mark.soak
@pytest.mark.timeout(3_600)
def test_every_kind_of_fault_on_three_brokers_leaves_every_output_equal_to_the_batch_query(weather):
    """The traffic is light enough for two cores, on which a rebuild cannot keep up with the long storm."""
    trade, crew, storm = weather(nodes=3, workers=3)
    faults = list(storm.faults())
    random.Random(SEED).shuffle(faults)
    survive(trade, crew, storm, faults, changes=20_000, per_second=30)


@pytest.mark.soak
@pytest.mark.timeout(3 * 3_600)
def test_a_long_storm_on_three_brokers_leaves_every_output_equal_to_the_batch_query(weather, capsys):
    trade, crew, storm = weather(nodes=3, workers=3)
    began, shuffling, rounds = time.monotonic(), random.Random(SEED), 0
    # Outputs are judged after each round, before a later rebuild or correction could hide a fault's trace.
    while storm.counts.total() < 200:
        faults = [*storm.faults(), "worker added or removed", "kill -9 at random"]
        shuffling.shuffle(faults)
        share = min((storm.counts.total() + len(faults)) / 200, 1)
        with capsys.disabled():
            survive(trade, crew, storm, faults, changes=int(share * 1_000_000), per_second=1_200)
            rounds += 1
            print(f"Round {rounds}: all outputs are right after {trade.changes:,} changes", flush=True)
    with capsys.disabled():
        print(f"\nSeed {SEED}: {storm.counts.total()} faults over {trade.changes:,} changes", end=" ")
        print(f"in {time.monotonic() - began:.0f} s. All outputs were right after each of {rounds} rounds.")
        for name, count in sorted(storm.counts.items()):
            print(f"{count:5}  {name}")
