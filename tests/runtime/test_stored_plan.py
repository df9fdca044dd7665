"""The plan on the control topic, and the status beside each committed position, as they are stored."""

import json

import msgspec
import pytest

from pipeline import (
    Avg,
    Calendar,
    Count,
    CountDistinct,
    First,
    Hopping,
    Last,
    Max,
    Min,
    Percentile,
    Session,
    Sum,
    Tumbling,
)
from pipeline.dataflow.status import TaskStatus
from pipeline.kafka.cluster import TopicInfo
from pipeline.plan.edits import PlanChanged
from pipeline.plan.stored import Outline, Revision, Step
from pipeline.runtime import stored_plan
from pipeline.runtime.stored_plan import StoredPlan

PLAN = b"""{
    "format": 1,
    "outline": {"structure": {"source.t": {"merge": "Upsert"}}, "code": {"t.map": "0a1b"}, "python": "3.11"},
    "topics": {"t": {"name": "t", "partitions": 2, "id": "6Ud0cJ1PQdKyNTDHtzfB3w"}},
    "starts": {"t": [0, 7]},
    "cluster": "MkU3OEVBNTcwNTJENDM2Qk"
}"""
PLAN_2 = b"""{
    "format": 2,
    "topics": {"t": {"name": "t", "partitions": 2, "id": "6Ud0cJ1PQdKyNTDHtzfB3w"}},
    "starts": {"t": [0, 7]},
    "cluster": "MkU3OEVBNTcwNTJENDM2Qk",
    "executor_starts": {"commands.mail": [3]},
    "retired_topics": {"u": {"name": "u", "partitions": 1, "id": "7Ud0cJ1PQdKyNTDHtzfB3w"}},
    "steps": {
        "number": 3,
        "steps": {
            "source.t": {"signature": {"merge": "'Upsert'"}, "inputs": [], "kind": "source"},
            "source.t/map": {
                "inputs": ["source.t"], "code": {"": "0a1b"}, "likeness": "2c", "place": "3d",
                "stateless": true, "starts_anywhere": true, "kind": "map"
            },
            "totals": {"inputs": ["source.t/map"], "unshuffled": true, "retired": 2, "kind": "aggregate"},
            "pairs": {"kind": "join", "compact": true}
        },
        "python": "3.11", "code_id": "4e", "digest": "5f", "earlier": ["6a"]
    }
}"""
TOPICS = {"t": TopicInfo("t", 2, "6Ud0cJ1PQdKyNTDHtzfB3w")}
decode_plan = stored_plan.PLAN.decode
STATUS = '{"format":1,"watermark":5,"horizon":4,"busy":true,"halted":"why","halted_at":9,"changelog":"id"}'


def test_a_plan_of_format_1_is_read():
    outline = Outline({"source.t": {"merge": "Upsert"}}, {"t.map": "0a1b"}, "3.11")
    plan = decode_plan(PLAN, "control")
    assert plan == StoredPlan(1, TOPICS, {"t": [0, 7]}, "MkU3OEVBNTcwNTJENDM2Qk", outline=outline)
    assert plan.revision.steps == {
        "source.t": Step({"merge": "Upsert"}),
        "t.map": Step(code={"": "0a1b"}, stateless=True, starts_anywhere=True),
    }


def test_a_plan_of_format_2_is_read_and_written_as_it_always_was():
    steps = {
        "source.t": Step({"merge": "'Upsert'"}, (), kind="source"),
        "source.t/map": Step({}, ("source.t",), {"": "0a1b"}, "2c", "3d", True, True, kind="map"),
        "totals": Step(inputs=("source.t/map",), unshuffled=True, retired=2, kind="aggregate"),
        "pairs": Step(kind="join", compact=True),
    }
    plan = StoredPlan(
        stored_plan.FORMAT,
        TOPICS,
        {"t": [0, 7]},
        "MkU3OEVBNTcwNTJENDM2Qk",
        {"commands.mail": [3]},
        {"u": TopicInfo("u", 1, "7Ud0cJ1PQdKyNTDHtzfB3w")},
        Revision(3, steps, "3.11", "4e", "5f", ("6a",)),
    )
    assert decode_plan(PLAN_2, "control") == plan
    assert json.loads(msgspec.json.encode(plan)) == json.loads(PLAN_2)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (b'{"format": 3}', "Upgrade"),
        (b'{"format": 2}', "ours"),
        (b'{"format": 1}', "ours"),
        (b"\xff", "ours"),
    ],
)
def test_a_newer_or_foreign_plan_is_refused(value, advice):
    with pytest.raises(PlanChanged, match=advice):
        decode_plan(value, "control")


def test_the_status_is_read_and_written_as_it_always_was():
    status = TaskStatus(1, watermark=5, horizon=4, busy=True, halted="why", halted_at=9, changelog="id")
    assert (TaskStatus.of(STATUS), msgspec.json.encode(status).decode()) == (status, STATUS)
    full = STATUS.replace("}", ',"idle":true,"at":8,"state_bytes":7}')
    assert TaskStatus.of(full) == msgspec.structs.replace(status, idle=True, at=8, state_bytes=7)
    suspended = STATUS.replace("}", ',"suspended_at":6}')
    assert TaskStatus.of(suspended) == msgspec.structs.replace(status, suspended_at=6)
    assert TaskStatus.of("") is TaskStatus.of("set by hand") is None


@pytest.mark.parametrize(
    ("part", "stored"),
    [
        (Count(), "Count(field=None)"),
        *((kind("x"), f"{kind.__name__}(field='x')") for kind in (Sum, Avg, Min, Max, CountDistinct)),
        (First("x"), "First(field='x', order_by=None)"),
        (Last("x", order_by="y"), "Last(field='x', order_by='y')"),
        (Percentile("x", 0.95), "Percentile(field='x', q=0.95)"),
        (Tumbling("60s"), "Tumbling('1m')"),
        (Hopping("1d", "90m"), "Hopping('1d', '90m')"),
        (Session("1500ms"), "Session('1500ms')"),
        (Calendar("week", tz="Europe/Berlin"), "Calendar('week', tz='Europe/Berlin')"),
    ],
    ids=str,
)
def test_aggregates_and_windows_keep_the_spelling_that_stored_plans_have(part, stored):
    # A new option that showed here would make every deployed plan look changed.
    assert repr(part) == stored
