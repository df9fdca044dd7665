"""Shuffle batches that are handed to a task in the commit that makes them."""

import pytest

from pipeline import Append, Count, Sum, Topology
from pipeline.dataflow.state.tables import OPERATORS
from pipeline.testing import Driver
from tests.faults.small import Event


def shop(**options):
    topology = Topology("shop", **options)
    totals = topology.source("events", Event, merge=Append()).aggregate(
        "totals", by="kind", total=Sum("amount")
    )
    totals.aggregate("sizes", by="total", kinds=Count()).materialize("sizes")
    return topology


class Run:
    """One partition, whose tasks commit only when they are told to."""

    def __init__(self, driver=None, **options):
        self.driver = driver or Driver(shop(**options))
        self.machine, self._id = self.driver._machine, 0

    def task(self, stage):
        return self.machine.tasks[stage, 0]

    def commit_source(self, kinds, hands_on=True, limit=1_000):
        for kind in kinds:
            self._id += 1
            self.driver.append("events", Event(id=self._id, kind=kind))
        self.machine.feed(self.task("source.events"))
        self.machine.limit = limit
        self.machine.commit(self.task("source.events"), lambda: hands_on)
        self.machine.limit = 1_000

    def written(self):
        """How many records each shuffle has had, and the projection."""
        topics = "totals.shuffle", "sizes.shuffle", "sizes.projection"
        return [self.machine.log.end(f"shop-v1.{topic}", 0) for topic in topics]


def test_one_commit_takes_rows_through_every_stage_and_is_stored_as_it_always_was():
    (run := Run()).commit_source("aab")
    assert run.written() == [0, 0, 2]
    assert run.task("totals").store.get(OPERATORS + b"/handed") == b"\x91\x01"
    run.machine.restart()
    assert (run.task("totals").position, run.task("totals").handed) == (0, 1)
    assert run.driver.rows("sizes") == [{"total": 1, "kinds": 1}, {"total": 2, "kinds": 1}]


def test_a_batch_does_not_overtake_one_that_went_through_the_log():
    (run := Run()).commit_source("a", hands_on=False)
    run.commit_source("a")
    assert run.written() == [2, 0, 0]
    run.machine.run()
    run.commit_source("a")
    assert run.written()[0] == 2
    assert run.driver.rows("sizes") == [{"total": 3, "kinds": 1}]


def test_what_does_not_fit_the_budget_goes_through_the_log_once():
    (run := Run()).commit_source(map(str, range(200)), limit=8)
    assert (run.task("totals").handed, run.written()[0]) == (1, 1)
    run.machine.restart()
    assert run.driver.rows("sizes") == [{"total": 1, "kinds": 200}]


def fussy():
    """Its step after the shuffle fails until the list that is returned too has been emptied."""
    broken = [ValueError("not yet")]

    def check(row):
        if broken:
            raise broken[0]
        return True

    topology = Topology("shop")
    events = topology.source("events", Event, merge=Append())
    events.aggregate("totals", by="kind", total=Sum("amount")).filter(check).materialize("totals")
    return Run(Driver(topology)), broken


def test_letters_from_handed_batches_name_where_the_task_stood_and_are_redriven_in_order():
    run, broken = fussy()
    run.commit_source("a")
    run.commit_source("a")
    letters = run.driver.dead_letters()
    assert [(each.topic, each.offset) for each in letters] == [("shop-v1.totals.shuffle", 0)] * 3
    assert run.machine.log.end("shop-v1.totals.shuffle", 0) == 0
    broken.clear()
    run.driver.redrive()
    assert (run.driver.rows("totals"), run.driver.dead_letters()) == ([{"kind": "a", "total": 2}], [])


def test_a_handed_batch_that_halts_its_task_goes_to_the_log_and_is_read_after_a_restart():
    run, broken = fussy()
    run.commit_source(map(str, range(101)))
    run.commit_source("0")
    assert (run.machine.halts["totals", 0].offset, run.task("totals").handed) == (0, 0)
    assert run.machine.log.end("shop-v1.totals.shuffle", 0) == 2
    broken.clear()
    run.machine.restart()
    assert [row["total"] for row in run.driver.rows("totals")] == [2] + [1] * 100
    assert run.driver.dead_letters() == []


@pytest.mark.parametrize("options", [{"disable_rules": "local_shuffle"}, {"consistent": True}])
def test_nothing_is_handed_over_where_that_is_ruled_out(options):
    (run := Run(**options)).commit_source("ab")
    assert run.written()[0] > 0 == run.task("totals").handed
    assert run.driver.rows("sizes") == [{"total": 1, "kinds": 2}]
