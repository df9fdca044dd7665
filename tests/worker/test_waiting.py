"""What a worker does while Kafka or a sink keeps it waiting."""

import threading
from itertools import groupby
from types import SimpleNamespace

import pytest

from pipeline import Settings
from pipeline.errors import StopTimedOut
from pipeline.ops.deploy import serving
from pipeline.ops.worker import caught_up
from pipeline.ops.worker.cutover import Superseded
from pipeline.plan.planner import Plan
from pipeline.sinks.contract import SinkUnavailable
from tests.faults import bazaar


def test_each_lasting_trouble_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(caught_up, "_QUIET_SECONDS", 0)
    waiting = object.__new__(caught_up.CaughtUp)
    waiting.cancelled, waiting._check = threading.Event(), lambda: None
    troubles = ["PostgreSQL is starting.", "PostgreSQL is down.", "PostgreSQL is down."]

    def ask():
        if troubles:
            raise SinkUnavailable(troubles.pop())
        return 7

    assert waiting._patiently(ask) == 7
    assert [line.partition(". ")[2] for line in caplog.messages] == [
        "PostgreSQL is down.",
        "PostgreSQL is starting.",
    ]


def test_a_wide_topology_is_awaited_in_as_many_turns_as_it_is_deep():
    plan, steps = Plan(bazaar.topology, ""), []
    waiting = object.__new__(caught_up.CaughtUp)
    waiting._runtime, waiting._ends = SimpleNamespace(plan=plan), {}
    waiting._note_ends = lambda topic: steps.append(("noted", topic))
    waiting._ends_reached = lambda stage, ends: steps.append(("read", stage.topic))
    waiting._await_own_work = lambda stages, stage: steps.append(("done", stage.topic))
    waiting._await_stages()
    for stage in plan.stages.values():
        noted, read, done = (steps.index((step, stage.topic)) for step in ("noted", "read", "done"))
        assert noted < read < done
        assert all(done < steps.index(("noted", fed.topic)) for fed, _ in stage.feeds)
    turns = [step for step, _ in groupby(step for step, _ in steps)].count("noted")
    assert (len(plan.stages), turns) == (21, 3)


@pytest.mark.parametrize(("cause", "raised"), [(Superseded("Deployed."), Superseded), (None, StopTimedOut)])
def test_a_worker_that_a_deploy_stops_during_an_outage_starts_again(monkeypatch, tmp_path, cause, raised):
    def run(self):
        raise StopTimedOut("Kafka did not answer.") from cause

    monkeypatch.setattr(serving._Serving, "run", run)
    monkeypatch.setattr(serving, "Cluster", lambda settings: None)
    monkeypatch.setattr(serving.Starting, "hand_on", lambda self: None)
    with pytest.raises(raised):
        serving.serve(None, Settings(state_dir=tmp_path), "shop.py")
