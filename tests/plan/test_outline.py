"""What a redeploy may change. A warning that no test expects is an error here."""

import re
from operator import attrgetter

import pytest

from pipeline import Changelog, Count, Max, PlanChanged, Sum, Tumbling
from pipeline.testing import Driver
from tests.testing.samples import NOW, Order, column, topology_of

pytestmark = pytest.mark.filterwarnings("error")


def deploy(before=lambda stream: stream, name="totals", source=None, **changes):
    options = {"by": "group", "window": Tumbling("1h"), "n": Sum("amount")} | changes
    return topology_of(lambda stream: before(stream).aggregate(name, **options), Order, **source or {})


def running(topology):
    driver = Driver(topology, now=NOW)
    driver.upsert("in", Order(id=1, amount=5))
    return driver


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"window": Tumbling("2h")}, "had window Tumbling"),
        ({"by": "id"}, "had by"),
        ({"n": Max("amount")}, "had columns"),
        ({"extra": Count()}, "had columns"),
        ({"emit": "after_watermark"}, "had emit"),
        ({"name": "renamed"}, "'renamed' is new, and would miss"),
        ({"source": {"merge": Changelog()}}, "had merge 'Upsert'"),
        ({"before": lambda stream: stream.limit_lateness("1h")}, "had lateness limit False"),
        ({"before": lambda stream: stream.union(stream)}, "had input"),
    ],
)
def test_a_change_that_state_cannot_follow_is_refused_and_the_old_topology_runs_on(change, told):
    driver = running(deploy())
    with pytest.raises(PlanChanged, match=rf"(?s){told}.*pipeline backfill"):
        driver.redeploy(deploy(**change))
    assert column(driver, "n") == [5]


def test_a_new_version_reads_its_sources_again():
    driver = running(deploy())
    driver.redeploy(deploy(n=Count(), source={"version": 2}))
    assert column(driver, "n") == [1]


def test_the_same_code_and_new_timings_keep_their_state_in_silence():
    driver = running(deploy(lambda stream: stream.filter(lambda row: row.amount > 1)))
    driver.redeploy(deploy(lambda s: s.filter(lambda row: row.amount > 1), source={"idle_after": "1h"}))
    driver.upsert("in", Order(id=1, amount=7))
    assert column(driver, "n") == [7]


def test_a_changed_value_in_a_closure_is_a_warning():
    def above(least):
        return deploy(lambda stream: stream.filter(lambda row: row.amount > least))

    with pytest.warns(UserWarning, match="source.in/filter.*backfill"):
        running(above(1)).redeploy(above(2))


def test_a_new_source_with_outputs_of_its_own_may_be_added():
    driver, topology = running(deploy()), deploy()
    topology.source("more", Order).materialize("more")
    driver.redeploy(topology)
    driver.upsert("more", Order(id=2))
    assert (column(driver, "n"), len(driver.rows("more"))) == ([5], 1)


class Above:
    def __init__(self, least):
        self.least = least

    def __call__(self, row):
        return row.amount > self.least


def matching(text):
    pattern = re.compile(text)
    return lambda row: pattern.match(row.group)


@pytest.mark.parametrize(
    ("make", "old", "new"), [(Above, 1, 2), (attrgetter, "id", "amount"), (matching, "a", "b")]
)
def test_a_changed_callable_object_or_pattern_is_a_warning(make, old, new):
    def filtered(value):
        return deploy(lambda stream: stream.filter(make(value)))

    driver = running(filtered(old))
    driver.redeploy(filtered(old))
    with pytest.warns(UserWarning, match="source.in/filter"):
        driver.redeploy(filtered(new))
