"""A new generation that starts from a source's state ends with the source's current rows, and loses no
change.
"""

import json
from datetime import timedelta
from random import Random

import msgspec
import pytest

from pipeline import (
    ConfluentAvro,
    Count,
    Debezium,
    Json,
    Ledger,
    Snapshot,
    Sum,
    Topology,
    Tumbling,
    migration,
    record,
)
from pipeline.data.history import Deployed, History
from pipeline.data.types import record_type
from pipeline.dataflow import seed as seeds
from pipeline.dataflow.state.memory import MemoryBackend
from pipeline.ops.replay.seeding import seeder
from pipeline.ops.replay.seeding.live import OldSource
from pipeline.ops.replay.seeding.rows import StoredRows
from pipeline.runtime.generations import ReplayError, Seed, Seeded
from pipeline.testing import Driver
from tests.testing.samples import NOW, Order, at


@record("seeding.Row", primary_key="id")
class Row:
    id: int
    n: int


SOURCES = {
    "envelope": {},
    "dedupe": {"dedupe": "1h"},
    "snapshot": {"merge": Snapshot()},
    "ledger": {"merge": Ledger()},
    "json": {"format": Json()},
    "json ledger": {"format": Json(), "merge": Ledger()},
    "avro": {"format": ConfluentAvro()},
    "debezium": {"format": Debezium()},
    "consistent": {"consistent": True},
    "consistent json": {"consistent": True, "format": Json()},
}


def counted(version, type=Row, consistent=False, **options):
    topology = Topology("t", version=version, consistent=consistent)
    rows = topology.source("rows", type, **options)
    rows.materialize("rows")
    rows.aggregate("total", rows=Count(), sum=Sum("id")).materialize("total")
    return topology


class MemoryReading:
    def __init__(self, log):
        self._log = log

    def span(self, topic, partition):
        return range(self._log._starts.get((topic, partition), 0), self._log.end(topic, partition))

    def read(self, topic, partition, start):
        return iter(self._log.read(topic, partition, max(start, self.span(topic, partition).start)).messages)

    def between(self, topic, partition, span):
        return iter(self._log.read(topic, partition, span.start, len(span)).messages if span else ())


def grow(driver, count):
    """Publishers go by the new count. The tasks that there are go on by the old one."""
    machine = driver._machine
    machine.partitions = machine.log._partitions = count
    for partitions in machine.log._topics.values():
        partitions += ([] for _ in range(count - len(partitions)))


def trim(driver):
    for task in driver._machine.tasks.values():
        if task.stage.is_source:
            driver._machine.log.purge(task.stage.topic, task.partition, task._input.position)


def succeed(driver, topology, seed=None, *, staging=False):
    """A driver of the next topology, on the same log, whose source starts from the state of this one's."""
    old = driver._machine
    after = Driver(topology, partitions=old.partitions, now=driver.now)
    new, [(topic, source)] = after._machine, old.plan.sources.items()
    new.log, new.history._schemas, new.plan.staging = old.log, old.schemas, staging
    new.schemas._schemas = old.schemas._schemas
    vars(new.registry).update(vars(old.registry))
    count = old.deployment.partitions[topic]
    rows = StoredRows(new.plan.sources[topic].type, source.type.name, old.history)
    before = OldSource(
        old.plan.name, count, count * bool(source.format), [0] * count, source.timing.field, rows
    )
    seed = seed or Seed(1, moved=count != old.partitions)

    def write(records):
        for each in records:
            old.log.append(each, old.now)

    scratch, log = lambda _: MemoryBackend(), MemoryReading(old.log)
    made = seeder.Seeder(new.plan, new.deployment, topic, before, seed, log, scratch, write, old.now)
    made.run()
    write(made.last)
    new.restart()
    return after


class Producer:
    def __init__(self, kind, random):
        self.kind, self.random, self.rows, self.sent = kind, random, {}, []

    def change(self, driver):
        driver._machine.now += 1_000
        id, n = self.random.randrange(25), self.random.randrange(100)
        gone = id in self.rows and self.random.random() < 0.3 and "ledger" not in self.kind
        if self.kind == "dedupe" and self.sent and self.random.random() < 0.3:
            row, envelope = self.random.choice(self.sent)
            driver.upsert("rows", row, id=envelope)
            return
        self._send(driver, id, None if gone else {"id": id, "n": n})
        if gone:
            del self.rows[id]
        elif "ledger" not in self.kind or id not in self.rows:
            self.rows[id] = n

    def _send(self, driver, id, row):
        key = json.dumps({"id": id})
        if self.kind == "debezium":
            event = {"op": "u", "after": row} if row else {"op": "d", "before": {"id": id}}
            driver.raw("rows", json.dumps(event), key)
        elif self.kind == "avro":
            frame = driver.register_schema(record_type(Row).schema)
            driver.raw("rows", row and frame + bytes([2 * id, 2 * (row["n"] % 64)]), key)
            row and row.update(n=row["n"] % 64)
        elif "json" in self.kind:
            driver.raw("rows", row and json.dumps(row), key)
        elif row:
            self.sent.append((Row(**row), driver.upsert("rows", Row(**row)).id))
        else:
            driver.delete("rows", Row, id)

    def check(self, driver):
        rows = {id: n % 64 if self.kind == "avro" else n for id, n in self.rows.items()}
        assert {row["id"]: row["n"] for row in driver.rows("rows")} == rows
        assert driver.rows("total") == [{"rows": len(rows), "sum": sum(rows)}]
        assert driver.dead_letters() == []


def dawdle(driver, random):
    """Some work is done, and some is left in the shuffles."""
    machine = driver._machine
    for place in random.choices(list(machine.tasks), k=random.randrange(12)):
        machine.step(random, [place])


@pytest.mark.parametrize("grown", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_the_new_generation_has_the_current_rows(kind, grown, monkeypatch):
    monkeypatch.setattr(seeder, "_QUIET_SECONDS", -1)
    for seed in range(4):
        random = Random(seed)
        driver, producer = Driver(counted(1, **SOURCES[kind]), partitions=2, now=NOW), Producer(kind, random)
        for part in range(3):
            if grown and part == 2:
                grow(driver, 5)
            for _ in range(30):
                producer.change(driver)
            # The first part is read to its end. In the last, a worker meets keys that have moved.
            driver.flush() if part == 0 else None if grown and part == 2 and "format" in SOURCES[
                kind
            ] else dawdle(driver, random)
        replayed = "ledger" in kind or (seed % 3 == 0 and kind != "snapshot")
        if not replayed:
            trim(driver)
        start = (
            Seed(1, rows=False, rewind=[0] * driver._machine.partitions, moved=grown) if replayed else None
        )
        driver = succeed(driver, counted(2, **SOURCES[kind]), start)
        driver._machine.limit = 5
        for _ in range(20):
            producer.change(driver)
            dawdle(driver, random)
            if random.random() < 0.2:
                driver._machine.restart()
        producer.check(driver)
        assert not any(task.store.get(seeds.KEY) for task in driver._machine.tasks.values())


def test_a_change_that_is_merged_while_the_state_is_being_copied_is_not_lost(monkeypatch):
    driver, producer = Driver(counted(1, format=Json()), partitions=1, now=NOW), Producer("json", Random(0))
    machine, read = driver._machine, MemoryReading.read
    producer.change(driver)
    driver.flush()

    def read_while_it_works(self, topic, partition, start):
        if topic.endswith("source.rows.state") and not start:
            producer.change(driver)
            machine.feed(source := machine.tasks["source.rows", 0])
            machine.commit(source, hands_on=lambda: True)
        return read(self, topic, partition, start)

    monkeypatch.setattr(MemoryReading, "read", read_while_it_works)
    producer.check(succeed(driver, counted(2, format=Json())))


def test_what_was_never_read_waits_until_the_generation_is_live(monkeypatch):
    monkeypatch.setattr(seeder, "_QUIET_SECONDS", -1)

    def windows(version):
        topology = Topology("t", version=version)
        rows = topology.source("rows", Order, idle_after=None).limit_lateness("10s")
        rows.aggregate("w", window=Tumbling("10s"), n=Count()).materialize("w")
        return topology

    driver = Driver(windows(1), now=NOW + timedelta(days=1))
    for id, time in enumerate([1, 2, 35, 3, 36]):
        driver.upsert("rows", Order(id=id, at=at(time)))
    before = driver.rows("w")
    grow(driver, 2)
    for id in range(10, 30):
        driver.upsert("rows", Order(id=id, at=at(27 + id)))
    driver = succeed(driver, windows(2), Seed(1, rows=False, rewind=[0, 0], moved=True), staging=True)
    assert (driver.rows("w"), len(driver.late())) == (before, 1)
    driver._machine.plan.staging, driver._machine.limit = False, 2
    driver._machine.restart()
    assert ([row["n"] for row in driver.rows("w")], len(driver.late())) == ([2, 5, 10, 7], 1)


@pytest.mark.parametrize("format", [None, Json()])
def test_dead_letters_are_judged_anew_unless_their_keys_have_changed(format):
    def picky(refused):
        @record("seeding.Picky", primary_key="id")
        class Picky:
            id: int
            n: int

            def __post_init__(self):
                if self.n in refused:
                    raise ValueError("no")

        return Picky

    lenient, strict, mended = picky(()), picky((1, 2)), picky((2,))
    driver = Driver(counted(1, strict, format=format), partitions=2, now=NOW)
    for id, n in (1, 1), (2, 2), (3, 1), (3, 5), (4, 0):
        if format:
            driver.raw("rows", json.dumps({"id": id, "n": n}), str(id))
        else:
            driver.upsert("rows", lenient(id=id, n=n))
    assert len(driver.dead_letters()) == 3
    trim(driver)
    driver = succeed(driver, counted(2, mended, format=format))
    assert [tuple(row.values()) for row in driver.rows("rows")] == [(1, 1), (3, 5), (4, 0)]
    assert len(driver.dead_letters()) == 1
    with pytest.warns(UserWarning, match="differently"):
        driver.redeploy(counted(2, lenient, format=format))
    driver.redrive()
    assert (len(driver.rows("rows")), driver.dead_letters()) == (4, [])


def test_a_snapshot_goes_on_where_it_was_and_one_that_keys_moved_under_is_asked_for_again(monkeypatch):
    monkeypatch.setattr(seeder, "_QUIET_SECONDS", -1)

    def half_read():
        driver = Driver(counted(1, merge=Snapshot()), partitions=2, now=NOW)
        driver.snapshot("rows", [Row(id=id, n=0) for id in range(20)])
        driver.flush()
        driver.snapshot("rows", [Row(id=id, n=1) for id in range(10)])
        for task in list(driver._machine.tasks.values())[:2]:
            driver._machine.feed(task, 3)
            driver._machine.commit(task)
        trim(driver)
        return driver

    wanted = [{"id": id, "n": 1} for id in range(10)]
    assert succeed(half_read(), counted(2, merge=Snapshot())).rows("rows") == wanted
    grow(driver := half_read(), 3)
    with pytest.raises(ReplayError, match="Publish a whole snapshot again"):
        succeed(driver, counted(2, merge=Snapshot()))
    driver.snapshot("rows", [Row(**row) for row in wanted])
    assert succeed(driver, counted(3, merge=Snapshot())).rows("rows") == wanted


def test_stored_rows_become_the_new_version_and_a_new_time_field_sets_the_clock():
    @record("seeding.Row", primary_key="id", version=2, time="at")
    class Timed:
        id: int
        at: type(NOW)

    migration(Timed, from_version=1)(lambda row: row | {"at": at(row["n"])})
    driver = Driver(counted(1), now=NOW + timedelta(days=1))
    for id, n in enumerate([1, 2, 25]):
        driver.upsert("rows", Row(id=id, n=n))
    driver.flush()
    trim(driver)
    topology = Topology("t", version=2)
    rows = topology.source("rows", Timed)
    rows.aggregate("w", window=Tumbling("10s"), emit="after_watermark", n=Count()).materialize("w")
    assert [row["n"] for row in succeed(driver, topology).rows("w")] == [2]


def test_which_fields_state_cannot_supply():
    def rows(inner, **fields):
        part = record("seeding.Part")(type("Part", (), {"__annotations__": inner}))
        annotations = {"id": int, "parts": list[part]} | {name: kind for name, (kind, _) in fields.items()}
        defaults = {name: default for name, (_, default) in fields.items()}
        return record_type(
            record("seeding.Whole")(type("Whole", (), {"__annotations__": annotations} | defaults))
        )

    old = rows(
        {"a": int}, same=(int, 0), wider=(int, 0), dropped=(str, ""), binary=(str | None, None), zero=(int, 0)
    )
    new = rows(
        {"a": int, "b": int},
        same=(int | None, 0),
        wider=(float, 0),
        binary=(bytes | None, None),
        zero=(int, 1),
        new=(int, 0),
    )
    (history := History()).add([stored := Deployed.of(old)])
    state = StoredRows(new, old.name, history)
    assert state.unknown(stored, external=False) == ["parts.b", "new"]
    assert state.unknown(stored, external=True) == ["parts.b", "binary", "zero", "new"]
    assert list(state.obstacles()) == ["parts[...].b is new and has no default"]


def test_seeds_are_stored_as_they_always_were():
    assert (
        msgspec.json.encode(Seed(1, True, [4], True))
        == b'{"generation":1,"rows":true,"rewind":[4],"moved":true}'
    )
    assert msgspec.json.encode(Seeded(1, {"t": False})) == b'{"format":1,"moved":{"t":false}}'
    driver = Driver(counted(1), now=NOW)
    driver.upsert("rows", Row(id=1, n=2))
    driver.flush()
    log = succeed(driver, counted(2))._machine.log
    written = {each.key(): each.value() for each in log.records("t-v2.source.rows.state")}
    assert written[
        b"\x04/seed/read\0" + (1 << 62).to_bytes(8)
    ] == b"\x91\x93\xc4\x03\x02\x02\x04\x01\xd3\x80" + bytes(7)
    assert written[b"\x02/seed"] == b"\x92" + (b"\xd3\x80" + bytes(7)) * 2
