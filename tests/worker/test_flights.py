"""The flights example on real Kafka, against the answer that a batch query gave."""

import csv
import shutil
import signal
from datetime import datetime

import pytest

from tests.faults.crew import Crew
from tests.workers import FLIGHTS


@pytest.fixture
def departures(shared):
    with (shared / "data/flights/departures.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: (row["origin"], row["window_start"]))
        return [
            {
                "origin": row["origin"],
                "window_start": datetime.fromisoformat(row["window_start"]),
                "window_end": datetime.fromisoformat(row["window_end"]),
                "flights": int(row["flights"]),
                "avg_delay": pytest.approx(float(row["avg_delay"])) if row["avg_delay"] else None,
                "max_delay": int(row["max_delay"]) if row["max_delay"] else None,
            }
            for row in rows
        ]


def test_one_worker_matches_it_also_after_local_state_is_deleted(deployment, shared, departures, tmp_path):
    flights = deployment(FLIGHTS)
    header, *lines = (shared / "data/flights/feed.csv").read_text().splitlines(keepends=True)
    for number, part in enumerate([lines[:6_000], lines[6_000:]]):
        (file := tmp_path / f"{number}.csv").write_text("".join([header, *part]))
        flights.command("publish", "flights", file)
        flights.catch_up()
        shutil.rmtree(flights.settings.state_dir / flights.plan.name)
    assert flights.rows("departures") == departures

    shutil.rmtree(flights.settings.state_dir)  # and the SQLite file with it
    flights.catch_up()
    assert flights.rows("departures") == departures


@pytest.mark.parametrize("kill", [False, True])
def test_two_workers_match_it_even_if_one_is_killed_mid_run(deployment, shared, departures, kill):
    crew = Crew(flights := deployment(FLIGHTS))
    first, second = crew.start(), crew.start()
    for worker in first, second:
        worker.wait_for_log("Holding 2 tasks")
    if kill:
        crew.order(first, "flushed", "kill")
    flights.command("publish", "flights", shared / "data/flights/feed.csv")
    if kill:
        assert first.wait() == -signal.SIGKILL
    crew.wait_until_caught_up()
    assert flights.rows("departures") == departures
    assert crew.worked_since(second, 0) and (kill or crew.worked_since(first, 0))
