"""Blocks, buckets, panes and sessions' ends write less state, and give the results of the plain ways."""

from itertools import product
from random import Random

import msgspec
import pytest

from pipeline import Append, Changelog, Count, CountDistinct, Hopping, Max, Min, Percentile, Session, Sum
from pipeline.dataflow.aggregates import multisets, panes
from pipeline.dataflow.operators import aggregate
from pipeline.dataflow.state.tables import EDGES, GROUPS, INSTANTS, RUNNING, TASK, VALUES
from tests.testing.samples import at, drive, event


def stored(driver, *tables):
    tasks = driver._machine.tasks.values()
    return [entry for task in tasks for table in tables for entry in task.store.scan_prefix(table)]


def writes(driver):
    """A list that gets the number of entries of state in each commit."""
    machine, sizes = driver._machine, []
    write = machine.write
    machine.write = lambda commit: (sizes.append(len(commit.state)), write(commit))
    return sizes


def filtered(rows):
    counts = {"all": CountDistinct("amount"), "odd": CountDistinct("amount", where="amount % 2 = 1")}
    ends = {"least": Min("amount", where="amount > 5"), "most": Max("amount", where="amount > 5")}
    return rows.aggregate("a", by="group", **counts, **ends)


@pytest.mark.parametrize("largest", [30, 400, multisets.LARGEST_BLOCK])
def test_values_are_counted_rightly_in_a_block_and_once_they_have_left_it(largest, monkeypatch):
    monkeypatch.setattr(multisets, "LARGEST_BLOCK", largest)
    random, driver, held = Random(largest), drive(filtered), []
    for turn in range(16):
        for _ in range(len(held) // 3 if turn < 15 else len(held)):
            driver.retract("in", held.pop(random.randrange(len(held))))
        for _ in range(15 if turn < 15 else 0):
            held.append(event(group=random.choice("aab"), amount=random.randrange(-20, 300 // (turn + 1))))
            driver.append("in", held[-1])
        expected = []
        for group in sorted({row.group for row in held}):
            values = {row.amount for row in held if row.group == group}
            large, odd = [n for n in values if n > 5], [n for n in values if n > 0 and n % 2]
            expected.append(
                [group, len(values), len(odd), min(large, default=None), max(large, default=None)]
            )
        assert [list(row.values()) for row in driver.rows("out")] == expected
        if turn == 8:
            assert bool(stored(driver, VALUES)) == (largest <= 400)
    assert stored(driver, GROUPS, VALUES) == []


def test_filtered_counts_of_neighbouring_values_share_entries():
    driver = drive(filtered, merge=Append())
    for amount in range(1_600):
        driver.append("in", event(amount=amount))
    assert driver.rows("out") == [{"group": "a", "all": 1_600, "odd": 800, "least": 6, "most": 1_599}]
    assert len(stored(driver, VALUES)) == 100


@pytest.mark.parametrize("kind", [Max, CountDistinct])
def test_a_group_whose_values_share_no_entries_keeps_to_the_budget(kind, monkeypatch):
    monkeypatch.setattr(multisets, "LARGEST_BLOCK", 30)
    monkeypatch.setattr(aggregate, "LONGEST_SLICE", 1)
    driver = drive(lambda rows: rows.aggregate("a", n=Count(), found=kind("amount", where="amount > 0")))
    driver._machine.limit, sizes = 200, writes(driver)
    for number in range(1, 1_501):
        driver.append("in", event(amount=100 * number))
    assert driver.rows("out") == [{"n": 1_500, "found": 150_000 if kind is Max else 1_500}]
    assert max(sizes) <= 2 * 200


def test_blocks_that_fill_at_once_leave_their_groups_over_several_commits(monkeypatch):
    driver, groups = drive(lambda rows: rows.aggregate("a", by="group", top=Max("amount"))), range(60)
    monkeypatch.setattr(multisets, "LARGEST_BLOCK", 1_000)
    for turn in range(10):
        for group, amount in product(groups, range(8 * turn, 8 * turn + 8)):
            driver.append("in", event(group=str(group), amount=amount))
        driver.flush()
    assert stored(driver, VALUES) == []
    driver._machine.limit, sizes = 300, writes(driver)
    for group, amount in product(groups, range(80, 88)):
        driver.append("in", event(group=str(group), amount=amount))
    assert [row["top"] for row in driver.rows("out")] == [87] * 60
    assert len(stored(driver, VALUES)) == 60 * 88
    assert max(sizes) <= 2 * 300


def test_blocks_and_buckets_are_stored_as_ever(monkeypatch):
    driver = drive(lambda rows: rows.aggregate("a", n=CountDistinct("amount", where="amount > 0")))
    driver.append("in", event(amount=17))
    driver.flush()
    assert [value.hex() for _, value in stored(driver, GROUPS)] == [
        "95009101919401c400c40000c40d01140001800000000000001102c4020202"
    ]
    monkeypatch.setattr(multisets, "LARGEST_BLOCK", 0)
    driver.append("in", event(amount=18))
    driver.flush()
    assert [(key.hex(), value.hex()) for key, value in stored(driver, VALUES)] == [
        ("21800000000000000000018000000000000010", "010400110204001202")
    ]


def hopping(emit, size="41s"):
    def steps(rows):
        columns = {"n": Count(), "sum": Sum("amount"), "top": Max("amount"), "least": Min("amount")}
        columns["half"] = Percentile("amount % 3", 0.5)
        rows = rows.limit_lateness("20s") if emit == "final" else rows
        return rows.aggregate("a", by="group", window=Hopping(size, "2s"), emit=emit, **columns)

    return steps


@pytest.mark.parametrize(
    ("emit", "merge", "limit", "upgrade_at"),
    [
        ("after_watermark", Changelog, 7, 0),
        ("after_watermark", Append, 500, 0),
        ("after_watermark", Changelog, 500, 4),
        ("final", Append, 11, 4),
        ("final", Changelog, 500, 0),
    ],
)
def test_panes_give_what_changing_each_window_gives(emit, merge, limit, upgrade_at, monkeypatch):
    random, held, plain, paned = Random(limit), [], *(drive(hopping(emit), merge=merge()) for _ in "12")
    paned._machine.limit = limit
    for turn in range(9):
        gone = [held.pop(random.randrange(len(held))) for _ in range(len(held) // 4 * (merge is Changelog))]
        now = 9 * turn + 100 * (turn > 6)
        new = [
            event(
                now - random.choice([0, 1, 2, 3, 15, 50]),
                group=random.choice("aab"),
                amount=random.randrange(99),
            )
            for _ in range(8)
        ]
        held += new
        for driver in plain, paned:
            monkeypatch.setattr(panes, "LEAST_OVERLAP", 8 if driver is paned and turn >= upgrade_at else 99)
            driver.crash()
            for publish, rows in (driver.retract, gone), (driver.append, new):
                for row in rows:
                    publish("in", row)
            if turn == 8:
                assert stored(driver, EDGES) or driver is plain
                driver.watermark("in", at(1_000))
            driver.flush()
        assert paned.rows("out") == plain.rows("out")
    assert len(plain.rows("out")) > 100
    assert stored(paned, EDGES, RUNNING) == []
    assert emit != "final" or len(paned.changes("out")) == len(plain.rows("out"))


def test_a_row_in_1440_waiting_windows_writes_no_more_than_one_in_10():
    totals = []
    for size in "20s", "2880s":
        sizes = writes(driver := drive(hopping("after_watermark", size)))
        for amount in range(20):
            driver.append("in", event(group=str(amount), amount=amount))
        driver.flush()
        totals.append(sum(sizes))
    assert totals[0] == totals[1]


def test_panes_are_stored_as_ever_in_a_format_that_the_first_release_refuses():
    window = Hopping("10s", "1s")
    driver = drive(
        lambda rows: rows.aggregate("a", by="group", window=window, emit="after_watermark", n=Count())
    )
    driver.append("in", event())
    driver.watermark("in", at(1))
    driver.flush()
    assert [(key.hex(), value.hex()) for key, value in stored(driver, EDGES, RUNNING)] == [
        ("2680060dd710c8f8c001610000", "9204ff"),
        ("2701610000", "920401"),
    ]
    assert max(msgspec.msgpack.decode(value)[0] for _, value in stored(driver, TASK)) == 2


@pytest.mark.parametrize("more", [{}, {"top": Max("amount"), "kinds": CountDistinct("amount")}])
def test_sessions_of_rows_that_are_only_added_keep_few_instants(more):
    def steps(rows):
        columns = {"n": Count(), "sum": Sum("amount"), **more}
        return rows.aggregate("a", by="group", window=Session("5s"), **columns)

    random, few, every = (
        Random(0),
        *(drive(steps, merge=merge(), partitions=2) for merge in (Append, Changelog)),
    )
    for _ in range(6):
        for start in random.sample(range(0, 120, 3), 5):
            for tenth in range(15):
                row = event(start + tenth / 10, group="ab"[start % 2], amount=random.randrange(9))
                few.append("in", row, partition=tenth % 2)
                every.append("in", row)
        assert few.rows("out") == every.rows("out")
    assert 2 * len(stored(few, INSTANTS)) < len(stored(every, INSTANTS))
