import math
from datetime import datetime, timedelta
from random import Random

import msgspec
import pytest

from pipeline import Append, Changelog, Ledger, Snapshot, Upsert, record
from pipeline.data import native
from pipeline.data.types import record_type
from pipeline.data.wire import ChangeEncoder, Op
from pipeline.dataflow.operators.source import Source
from tests.testing.samples import NOW, Order, column, drive, event, send


def amounts(driver):
    return {row["id"]: row["amount"] for row in driver.rows("out")}


def orders(*ids, **fields):
    return [Order(id=id, **fields) for id in ids]


def test_upsert_retracts_the_stored_row_and_not_the_senders():
    driver = drive(type=Order, merge=Upsert())
    driver.append("in", Order(id=1, amount=5))
    driver.flush()
    driver.correct("in", Order(id=1, amount=999), Order(id=1, amount=7))
    assert [half["amount"] for half in driver.changes("out")[-1]] == [5, 7]
    driver.retract("in", Order(id=1, amount=999))
    assert amounts(driver) == {}


def test_upsert_refuses_a_row_that_a_nested_class_spoils_as_it_is_read():
    spoiled = set()

    @record("mergers.Part")
    class Part:
        size: int

        def __post_init__(self):
            if self.size in spoiled:
                msgspec.structs.force_setattr(self, "size", "text")

    @record("mergers.Whole", primary_key="id")
    class Whole:
        id: int
        part: Part

    driver = drive(type=Whole, merge=Upsert())
    for id in range(3):
        driver.upsert("in", Whole(id=id, part=Part(size=id)))
    spoiled.add(1)
    assert [row["id"] for row in driver.rows("out")] == [0, 2] and len(driver.dead_letters()) == 1


def test_upsert_takes_a_null_value_as_a_delete_and_counts_deletes_of_unknown_keys():
    driver = drive(type=Order, partitions=3)
    driver.upsert("in", Order(id=1))
    driver.raw("in", None, (1).to_bytes(8))
    driver.delete("in", Order, 2)
    driver.raw("in", None)
    assert (amounts(driver), driver.metric("unmatched_retractions")) == ({}, 1)
    assert "has no key" in driver.dead_letters()[0].error


def test_a_correction_may_change_the_key():
    driver = drive(type=Order, partitions=3)
    driver.upsert("in", Order(id=1))
    driver.correct("in", Order(id=1), Order(id=2))
    assert amounts(driver) == {2: 1}


@pytest.mark.parametrize("merge", [Append(), Ledger()], ids=repr)
def test_a_merge_that_only_adds_refuses_a_retraction_with_advice(merge):
    driver = drive(type=Order, merge=merge)
    driver.append("in", Order(id=1))
    driver.retract("in", Order(id=1))
    assert amounts(driver) == {1: 1}
    assert "takes only new rows. Use Upsert()" in driver.dead_letters()[0].error


def test_changelog_trusts_whole_changes_and_refuses_a_delete_by_key():
    driver = drive(type=Order, merge=Changelog())
    driver.append("in", Order(id=1))
    driver.correct("in", Order(id=1), Order(id=1, amount=2))
    driver.correct("in", Order(id=1, amount=2), Order(id=1, amount=3))
    driver.delete("in", Order, 1)
    assert amounts(driver) == {1: 3}
    assert "needs the old row" in driver.dead_letters()[0].error


@pytest.mark.parametrize(("within", "kept"), [(None, [1]), ("1h", [1, 4])])
def test_a_ledger_keeps_the_first_row_of_a_key_for_as_long_as_it_remembers(within, kept):
    driver = drive(type=Order, merge=Ledger(within=within))
    for amount, wait in (1, "0s"), (2, "1h"), (3, "1s"), (4, "0s"):
        driver.append("in", Order(id=1, amount=amount))
        driver.advance(wait)
        driver.crash()
    assert sorted(column(driver, "amount")) == kept
    assert driver.metric("duplicates") == 4 - len(kept)


def test_dedupe_drops_repeats_of_an_id_within_its_span_and_then_forgets_it():
    driver = drive(dedupe="10m")
    send(driver, 1, 2, id="same")
    driver.advance("10m")
    send(driver, 3, id="same")
    assert (column(driver, "at"), driver.metric("duplicates")) == ([event(1).at], 2)
    driver.advance("1s")
    send(driver, 4, id="other")
    driver.flush()
    assert not any(b"same" in key for key in driver._machine.tasks["source.in", 0].store.backend.entries)
    send(driver, 5, id="same")
    assert len(driver.rows("out")) == 3


@pytest.mark.parametrize("dedupe", [None, "1h"])
def test_a_snapshot_adds_corrects_and_deletes(dedupe):
    driver = drive(type=Order, merge=Snapshot(), partitions=3, dedupe=dedupe)
    driver.snapshot("in", orders(1, 2, 3))
    assert len(driver.changes("out")) == 3
    driver.snapshot("in", orders(1, 4) + orders(2, amount=9))
    assert (amounts(driver), len(driver.changes("out"))) == ({1: 1, 2: 9, 4: 1}, 6)
    driver.snapshot("in", [])
    assert amounts(driver) == {}


def test_a_snapshot_compares_only_the_fields_named():
    driver = drive(type=Order, merge=Snapshot(compare="group"))
    driver.snapshot("in", orders(1, 2))
    driver.snapshot("in", [Order(id=1, amount=5), Order(id=2, amount=5, group="b")])
    assert amounts(driver) == {1: 1, 2: 5}


def test_an_unfinished_snapshot_deletes_nothing_and_does_not_shield_rows_from_the_next():
    def cut_short():
        yield from orders(*range(100, 700))
        raise OSError

    driver = drive(type=Order, merge=Snapshot(), partitions=2)
    driver.snapshot("in", orders(1, 2))
    with pytest.raises(OSError):
        driver.snapshot("in", cut_short())
    assert {1, 2, 100} <= amounts(driver).keys()
    driver.crash()
    driver.snapshot("in", orders(2))
    assert amounts(driver) == {2: 1}


def test_of_two_overlapping_snapshots_the_overtaken_one_deletes_nothing():
    driver = drive(type=Order, merge=Snapshot())

    def interrupted():
        yield Order(id=1)
        driver.snapshot("in", orders(2))

    driver.snapshot("in", interrupted())
    assert (amounts(driver), driver.metric("ignored_snapshots")) == ({1: 1, 2: 1}, 1)


def test_a_row_that_cannot_be_read_is_not_deleted_by_its_snapshot():
    driver = drive(type=Order, merge=Snapshot())

    def damaged():
        yield Order(id=1)
        driver.raw("in", b"garbage", (2).to_bytes(8))

    driver.snapshot("in", orders(1, 2, 3))
    driver.snapshot("in", damaged())
    assert amounts(driver) == {1: 1, 2: 1}


def test_a_snapshot_deletes_nothing_under_another_merge():
    driver = drive(type=Order)
    driver.snapshot("in", orders(1))
    driver.snapshot("in", orders(2))
    assert (amounts(driver), driver.metric("ignored_snapshots")) == ({1: 1, 2: 1}, 2)


@pytest.mark.parametrize("merge", [Upsert(), Snapshot(), Snapshot(compare="amount")], ids=repr)
def test_a_delete_of_no_row_or_of_another_row_is_counted_and_logged(merge, caplog):
    driver = drive(type=Order, merge=merge)
    for id, amount in (1, 5), (2, 6):
        driver.upsert("in", Order(id=id, amount=5))
        driver.retract("in", Order(id=id, amount=amount))
    driver.delete("in", Order, 3)
    assert (amounts(driver), driver.dead_letters()) == ({}, [])
    assert (driver.metric("mismatched_retractions"), driver.metric("unmatched_retractions")) == (1, 1)
    another, none = caplog.messages
    assert "in[0] at offset 3: a delete's old row is not" in another and "offset 4" in none


@record("mergers.Reading", primary_key=("site", "id"), partition_by="site", time="at")
class Reading:
    site: str
    id: int
    at: datetime
    level: float | None


def all_that_follows_from(seed, caplog):
    """Of any changes, some of which change their key, are misplaced or lie far in the future."""
    random, driver, commits = Random(seed), drive(type=Reading, partitions=2), []
    machine, encode = driver._machine, ChangeEncoder(record_type(Reading)).encode
    write, machine.write = machine.write, lambda commit: (commits.append(dict(commit.state)), write(commit))
    caplog.clear()

    def reading(site, id):
        ahead = timedelta(seconds=random.choices([len(commits), -9, 10**6], [20, 20, 1])[0])
        return Reading(site=site, id=id, at=NOW + ahead, level=random.choice([None, math.nan, 0.0, -0.0]))

    for _ in range(25):
        for _ in range(random.randint(1, 8)):
            key = random.choice("ad"), random.randrange(3)
            old, new, other = reading(*key), reading(*key), reading(key[0], 9)
            sends = [
                (driver.upsert, new),
                (driver.correct, old, new),
                (driver.retract, old),
                (driver.delete, Reading, key),
                (driver.raw, encode(Op.CORRECT, other, new), b"key"),
                (driver.raw, encode(Op.RETRACT, old), b"key"),
            ]
            [(publish, *arguments)] = random.choices(sends, [9, 9, 9, 4, 0.3, 0.3])
            publish("in", *arguments)
        driver.flush()
        commits.append(repr(driver.rows("out")))
    counts = map(driver.metric, ["unmatched_retractions", "mismatched_retractions", "future_events"])
    return (
        commits,
        list(counts),
        [(each.offset, each.error) for each in driver.dead_letters()],
        caplog.messages,
    )


@pytest.mark.skipif(not native.AVAILABLE, reason="only the compiled code reads columns")
@pytest.mark.parametrize("seed", range(6))
def test_upsert_does_by_columns_what_it_does_by_rows(seed, caplog, monkeypatch):
    take, taken = Source._take_as_columns, []
    monkeypatch.setattr(Source, "_take_as_columns", lambda *given: taken.append(take(*given)) or taken[-1])
    by_columns = all_that_follows_from(seed, caplog)
    monkeypatch.setattr(Source, "_take_as_columns", lambda *_: False)
    assert by_columns == all_that_follows_from(seed, caplog)
    assert any(taken)
