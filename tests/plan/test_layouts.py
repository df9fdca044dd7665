"""Joins and aggregates keep many rows or values in an entry, unless they were deployed otherwise."""

import pytest

from pipeline import Changelog, CountDistinct, Max, Topology
from pipeline.testing import Driver
from tests.testing.samples import NOW, Event, event

ROWS = 50


def shop(compact, *, with_totals=True, by="group"):
    topology = Topology("layouts", disable_rules=[] if compact else ["compact_state"])
    lefts, rights = (topology.source(name, Event, merge=Changelog()) for name in ("lefts", "rights"))
    lefts.join("pairs", rights, on=by, prefix="right_").to_topic("pairs")
    if with_totals:
        lefts.aggregate("totals", by="group", most=Max("amount"), n=CountDistinct("amount")).materialize(
            "out"
        )
    return topology


def running(topology):
    driver = Driver(topology, partitions=1, now=NOW)
    for amount in range(ROWS):
        driver.append("lefts", event(amount=amount))
    driver.flush()
    return driver


def compact_steps(driver):
    tasks = (task for task in driver._machine.tasks.values() if not task.stage.is_source)
    return {task.stage.name for task in tasks if len(list(task.store.scan(b"\1", b"\xff"))) < ROWS}


def assert_goes_on_rightly(driver):
    driver.retract("lefts", event(amount=ROWS - 1))
    driver.append("lefts", event(amount=0))
    driver.append("rights", event())
    assert driver.rows("out") == [{"group": "a", "most": ROWS - 2, "n": ROWS - 1}]
    assert len(driver.changes("pairs")) == ROWS
    assert driver.metric("unmatched_retractions") == 0


@pytest.mark.parametrize("compact", [True, False])
def test_a_deployed_step_keeps_its_layout_whatever_the_rule_now_says(compact):
    driver = running(shop(compact))
    assert driver.deploy(shop(not compact)) == "free"
    driver.crash()
    assert_goes_on_rightly(driver)
    assert compact_steps(driver) == ({"pairs", "totals"} if compact else set())


def test_a_new_step_beside_old_ones_is_compact():
    driver = running(shop(False))
    driver.redeploy(shop(True, with_totals=False))
    assert [node.name for node in driver._machine.plan.nodes if node.compact] == []
    lefts = (topology := shop(True, with_totals=False)).source("later", Event)
    lefts.aggregate("later", most=Max("amount")).materialize("later")
    driver.redeploy(topology)
    assert [node.name for node in driver._machine.plan.nodes if node.compact] == ["later"]


def test_a_rebuild_takes_the_layout_that_the_rule_gives():
    driver = running(shop(False))
    assert driver.deploy(shop(True, by=("group", "at"))) == "rebuild"
    assert compact_steps(driver) == {"pairs", "totals"}
    assert_goes_on_rightly(driver)
