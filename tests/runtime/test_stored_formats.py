"""Golden samples of all that tasks store. If one changes, running deployments need a new format number."""

import json
from pathlib import Path

import msgspec
import pytest

from pipeline import (
    Count,
    DeadLetter,
    Late,
    Ledger,
    Max,
    PartitionHalted,
    PipelineError,
    Session,
    Snapshot,
    Sum,
    Topology,
)
from pipeline.data.messages import Record
from pipeline.data.types import record_type
from pipeline.data.wire import ChangeEncoder, Op, read_envelope
from pipeline.dataflow.reports import decode_reports
from pipeline.dataflow.state import tables
from pipeline.plan.edits import check_edit
from pipeline.plan.planner import Plan
from pipeline.plan.stored import Outline
from pipeline.testing import Driver
from tests.testing.samples import NOW, Event, Order, at

GOLDEN = Path(__file__).with_name("stored_formats.json")


def topology():
    top = Topology("golden", disable_rules="compact_state")  # as the first release deployed it
    orders = top.source("orders", Order, merge=Snapshot())
    entries = top.source("entries", Order, merge=Ledger(within="1h"), dedupe="1h")
    limited = orders.limit_lateness("60s")
    limited.aggregate(
        "visits", by="group", window=Session("10s"), n=Count(), sum=Sum("amount"), top=Max("amount")
    ).materialize("visits")
    orders.join("pairs", entries, on="id", prefix="entry_").materialize("pairs")
    orders.map(lambda row: Order(id=0, at=row.at)).materialize("latest")
    top.source("events", Event).aggregate("stays", window=Session("10s"), n=Count()).materialize("stays")
    return top


def written():
    """The driver after a fixed history, and every record that its tasks wrote, by topic."""
    driver, records = Driver(topology(), now=NOW), {}
    append = driver._machine.log.append

    def noting(record, now):
        if (topic := record[0]).startswith("golden-"):
            records.setdefault(topic, []).append(
                [None if each is None else each.hex() for each in record[2:]]
            )
        append(record, now)

    driver._machine.log.append = noting
    rows = [Order(id=1, at=at(100), amount=2**62), Order(id=2, at=at(105), amount=-3), Order(id=3, at=at(1))]
    driver.snapshot("orders", rows, id="snapshot")
    driver.append("entries", Order(id=1), id="entry")
    driver.retract("events", Event(at=at(100)), id="stray")
    driver.raw("orders", b"garbage", (9).to_bytes(8))
    driver.flush()
    return driver, records


def live(records):
    return {key: value for key, value in dict(records).items() if value is not None}


@pytest.fixture
def golden():
    return json.loads(GOLDEN.read_text())


def test_parcels_state_and_projections_are_written_as_they_always_were(golden):
    _, records = written()
    assert records.keys() == golden["records"].keys()
    for topic, found in records.items():
        if topic.endswith(".state"):
            assert live(found) == live(golden["records"][topic]), topic
        elif topic.endswith((".shuffle", ".projection")):
            assert found == golden["records"][topic], topic


def test_the_samples_hold_every_table(golden):
    states = [records for topic, records in golden["records"].items() if topic.endswith(".state")]
    held = {bytes.fromhex(key[:2]) for records in states for key, value in records if value is not None}
    named = {value for name, value in vars(tables).items() if name.isupper() and isinstance(value, bytes)}
    of_commands = {bytes([first]) for first in range(0x60, 0x67)}  # sampled beside their own tests
    of_captures = {tables.LAST_ROWS, tables.OVERWRITTEN}  # sampled in formats/test_deletes.py
    of_format_2 = {tables.BACKLOG, tables.OWN, tables.SCOPED}  # sampled in test_unfinished_work.py
    of_format_2.add(tables.UNDO)  # sampled in dataflow/test_filling.py
    of_format_2.add(tables.PAIRED_LETTERS)  # sampled in joins/test_stored_bytes.py
    of_format_2 |= {tables.PENDING, tables.HELD}  # sampled in epochs/test_formats.py
    of_format_2 |= {tables.EDGES, tables.RUNNING}  # sampled in dataflow/test_aggregate_storage.py
    assert held | of_commands | of_captures | of_format_2 == named | set(tables.JOIN_SIDES)


@pytest.mark.parametrize(("kind", "topic"), [(DeadLetter, "dead-letters"), (Late, "late")])
def test_reports_are_read_and_written_as_they_always_were(golden, kind, topic):
    driver, _ = written()
    [(_, value)] = golden["records"][f"golden-v1.{topic}"]
    value = bytes.fromhex(value)
    [report] = decode_reports(kind, [Record(None, value, 0, 0)], driver._machine.schemas)
    assert [report] == (driver.late() if kind is Late else driver.dead_letters())
    encoder, op = ChangeEncoder(record_type(kind), source="golden"), Op.APPEND if kind is Late else Op.UPSERT
    assert (
        encoder.encode(op, None, report, id=read_envelope(value).id, system_time=driver._machine.now) == value
    )


def test_stored_state_is_taken_up_again(golden):
    driver = Driver(topology(), now=NOW)
    machine = driver._machine
    for topic, records in golden["records"].items():
        for record in records:
            machine.log.append(
                (topic, 0, *(None if each is None else bytes.fromhex(each) for each in record)), 0
            )
    machine.restart()
    for task in machine.tasks.values():
        machine.log.purge(task.stage.topic, 0, task.position)
    driver.delete("orders", Order, 1)
    [visit] = driver.rows("visits")
    assert (visit["window_start"], visit["n"], visit["sum"], visit["top"]) == (at(105), 1, -3, -3)
    assert driver.rows("pairs") == []


def test_a_stored_outline_still_matches_its_topology(golden):
    stored, plan = msgspec.convert(golden["outline"], Outline), Plan(topology())
    assert stored.structure == Outline.of(plan.steps).structure
    assert check_edit(plan.following(stored.revision())) == []


def test_a_parcel_of_another_format_halts_its_task():
    driver = Driver(topology(), now=NOW)
    parcel = msgspec.msgpack.encode([2, "source.orders", "orders", 0, 0])
    driver._machine.log.append(("golden-v1.visits.shuffle", 0, None, parcel), 0)
    with pytest.raises(PartitionHalted, match="not a shuffle batch of format 1"):
        driver.flush()


def test_state_of_a_newer_format_is_refused():
    driver = Driver(topology(), now=NOW)
    driver._machine.log.append(("golden-v1.visits.state", 0, tables.TASK, b"\x91\x03"), 0)
    with pytest.raises(PipelineError, match=r"format 3.*Upgrade"):
        driver.crash()
