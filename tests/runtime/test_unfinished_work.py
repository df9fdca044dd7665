"""Format 2 of a task's state: work that outlasts a commit. It must end right, whatever happens meanwhile."""

import json
from collections import Counter
from datetime import datetime
from itertools import count
from pathlib import Path

import msgspec
import pytest

from pipeline import Collect, Count, Hopping, Lag, Max, Snapshot, Sum, Topology
from pipeline.dataflow.state.tables import BACKLOG, OPERATORS, OWN, SCOPED, TASK
from pipeline.testing import Driver
from tests.testing.samples import NOW, at
from tests.versions.shop import define

GOLDEN = Path(__file__).with_name("unfinished_work.json")
Mail = define("work.Mail", 1, {"id": int})
FIELDS = {"id": int, "group": int, "at": datetime}
Group = define("work.Group", 1, {"group": int, "name": str}, primary_key="group")
ROWS = {
    1: define("work.Row", 1, FIELDS, primary_key="id", time="at"),
    2: define("work.Row", 2, FIELDS | {"note": str}, {"note": "new"}, primary_key="id", time="at"),
}
BARE = {
    1: define("work.Bare", 1, {"group": int}),
    2: define("work.Bare", 2, {"group": int, "note": str}, {"note": "new"}),
}


def bare(rows, version):
    return rows.map(lambda row: {"group": row.group}, into=BARE[version])


def copies(top, rows, version):
    return bare(rows, version).join("pairs", top.source("groups", Group), on="group")


def best(rows, by=None):
    return rows.top("best", 25, by=by, order_by="id DESC", rank="place")


def running(rows):
    columns = {"total": Sum("id"), "most": Max("id"), "ids": Collect("id"), "before": Lag("id")}
    return rows.over("best", order_by="at", columns=columns).over(
        "moving", order_by="at", rows=2, low=Max("id")
    )


def scoped(top, rows, version):
    pairs = rows.join("pairs", top.source("groups", Group), on="group")
    pairs.aggregate("hops", by="group", window=Hopping("3s", "1s"), n=Count()).materialize("out")


# The steps, and what the key starts with that shows the work to be unfinished.
CASES = {
    "snapshot": (lambda top, rows, _: rows.materialize("out"), OPERATORS + b"/snapshot/swept"),
    "join": (
        lambda top, rows, _: rows.join("pairs", top.source("groups", Group), on="group").materialize("out"),
        BACKLOG + b"pairs\0",
    ),
    "aggregate": (
        lambda top, rows, _: rows.aggregate(
            "hops", window=Hopping("3s", "1s"), n=Count(), top=Max("id")
        ).materialize("out"),
        BACKLOG + b"hops/slots\0",
    ),
    "scoped": (scoped, SCOPED + b"hops\0" + BACKLOG),
    "projection": (lambda *args: copies(*args).materialize("out"), BACKLOG + b"projection.out"),
    "topic": (lambda *args: copies(*args).to_topic("out"), BACKLOG + b"topic.out/copies\0"),
    "commands": (
        lambda top, rows, _: rows.map(lambda row: row).to_commands(
            "out", lambda row: Mail(id=row.id), once_per="id"
        ),
        BACKLOG + b"to_commands.out",
    ),
    "distinct": (
        lambda top, rows, _: rows.map(lambda row: row).distinct("each").materialize("out"),
        BACKLOG + b"each\0",
    ),
    "groups": (lambda top, rows, _: best(rows, "at").materialize("out"), BACKLOG + b"best/groups\0"),
    "top": (lambda top, rows, _: best(rows).materialize("out"), BACKLOG + b"best\0"),
    "ranks": (lambda top, rows, _: best(rows).materialize("out"), BACKLOG + b"best/walks\0"),
    "over": (lambda top, rows, _: running(rows).materialize("out"), BACKLOG + b"best/marks\0"),
    "repeats": (
        lambda top, rows, version: (
            bare(rows, version).over("best", order_by="group", n=Count()).materialize("out")
        ),
        BACKLOG + b"best/copies\0",
    ),
    "skip": (lambda top, rows, _: rows.aggregate("sums", by="id", n=Count()).materialize("out"), None),
}
CASES |= {"compact aggregate": CASES["aggregate"], "compact join": (CASES["join"][0], BACKLOG + b"pairs")}


def topology(case, version=1):
    off = [
        "reuse_source_key",
        *["prune_columns"] * (case == "scoped"),
        *["compact_state"] * ("compact" not in case),
    ]
    top = Topology("work", disable_rules=off)
    CASES[case][0](top, top.source("rows", ROWS[version], merge=Snapshot()), version)
    return top


def begun(case, version=1, written=None):
    """A driver with input that it has yet to read."""
    driver = Driver(topology(case, version), now=NOW)
    machine, append = driver._machine, driver._machine.log.append
    if written is not None:
        machine.log.append = lambda record, now: (written.append(record), append(record, now))
    rows = [ROWS[1](id=id, group=0, at=at(id % 3)) for id in range(6)]
    driver.snapshot("rows", rows, id="first")
    if case == "snapshot":
        driver.snapshot("rows", rows[2:4], id="second")
    if "source.groups" in machine.plan.stages:
        driver.upsert("groups", Group(group=0, name="a"), id="group")
    return driver


def commits(driver):
    """Yields after each commit. A source that feeds other stages has room for all of its input."""
    machine, moved = driver._machine, True
    shrinks = machine.plan.senders or machine.plan.stages.keys() & {"each", "best"}
    while moved:
        moved = False
        for place in list(machine.tasks):
            small = not machine.tasks[place].stage.is_source or len(machine.tasks) == 1
            while True:
                # Where rows do not fan out, they are left over only if the budget shrinks.
                machine.limit = 2 if small and not shrinks else 1_000
                fed = machine.feed(machine.tasks[place])
                machine.limit = 2 if small else 1_000
                if not (machine.commit(machine.tasks[place]) or fed):
                    break
                moved = True
                yield


def unfinished(driver, case):
    """The entries that hold the case's unfinished work, with its task's own and those of the newer tables."""
    prefix = CASES[case][1]
    for task in driver._machine.tasks.values():
        saved = task.store.get(TASK)
        entries = task.store.scan_prefix(prefix) if prefix else []
        if entries or (saved and not prefix and msgspec.msgpack.decode(saved)[4:] > [0]):
            entries += [(TASK, saved), *task.store.scan_prefix(OWN), *task.store.scan_prefix(SCOPED)]
            return {key.hex(): value.hex() for key, value in entries}
    return None


def result(driver, case):
    found = driver.commands("out") if case == "commands" else driver.rows("out")
    assert found and driver.dead_letters() == [] and unfinished(driver, case) is None
    return Counter(map(repr, found))


def half_way(case):
    driver = begun(case, written=(written := []))
    state = next(filter(None, (unfinished(driver, case) for _ in commits(driver))))
    return {
        "state": state,
        "records": [[topic, key and key.hex(), value and value.hex()] for topic, _, key, value in written],
    }


@pytest.mark.parametrize("case", CASES)
def test_unfinished_work_is_stored_as_it_always_was(case):
    state = half_way(case)["state"]
    assert state == json.loads(GOLDEN.read_text())[case]["state"]
    # The first release would lose a backlog, and so must refuse it. It can do a sweep again.
    assert msgspec.msgpack.decode(bytes.fromhex(state["01"]))[0] == (1 if case == "snapshot" else 2)


@pytest.mark.parametrize("case", CASES)
def test_stored_unfinished_work_is_finished(case):
    driver = Driver(topology(case), now=NOW)
    machine, golden = driver._machine, json.loads(GOLDEN.read_text())[case]
    for topic, *record in golden["records"]:
        machine.log.append((topic, 0, *(None if each is None else bytes.fromhex(each) for each in record)), 0)
    machine.restart()
    assert unfinished(driver, case) == golden["state"]
    assert result(driver, case) == result(begun(case), case)


@pytest.mark.parametrize("case", CASES)
def test_a_crash_at_every_point_of_it_changes_nothing(case):
    driver, met = begun(case), 0
    for _ in commits(driver):
        if unfinished(driver, case):
            met += 1
            driver._machine.restart()
    assert met and result(driver, case) == result(begun(case), case)


@pytest.mark.filterwarnings("ignore:The code of step")
@pytest.mark.parametrize("case", CASES)
def test_a_new_version_of_the_rows_can_be_deployed_at_any_point_of_it(case):
    def finish(driver):
        driver._machine.redeploy(topology(case, 2))
        driver.delete("rows", ROWS[2], 2)
        for _ in commits(driver):
            pass
        return result(driver, case)

    done = begun(case)
    done.flush()
    expected = finish(done)
    for turn in count():
        driver = begun(case)
        points = (True for _ in commits(driver) if unfinished(driver, case))
        if not all(next(points, False) for _ in range(turn + 1)):
            break
        assert finish(driver) == expected, turn
    assert turn


def test_a_sweep_that_an_older_worker_finished_does_not_shorten_the_next():
    driver, key = begun("snapshot"), CASES["snapshot"][1]
    [task] = driver._machine.tasks.values()
    *_, cursor = filter(None, (task.store.get(key) for _ in commits(driver)))
    task.store.put(key, cursor)  # the first release knows nothing of it, and so leaves it
    driver.snapshot("rows", [ROWS[1](id=9, group=0, at=at(0))], id="third")
    assert [row["id"] for row in driver.rows("out")] == [9]
