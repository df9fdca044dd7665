import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import (
    Avg,
    Count,
    CountDistinct,
    Max,
    Min,
    Percentile,
    Precision,
    Sum,
    SumsAggregate,
    ValuesAggregate,
    record,
)
from pipeline.dataflow.state.memory import MemoryBackend
from tests.testing.samples import column, drive, event


@record("test.Reading")
class Reading:
    value: float | None


def test_a_maximum_survives_the_retraction_of_its_value():
    driver = drive(lambda stream: stream.aggregate("top", top=Max("amount")))
    for amount in 5, 9, 9, 8:
        driver.append("in", event(amount=amount))
    seen = [column(driver, "top")]
    for amount in 9, 9, 8, 5:
        driver.retract("in", event(amount=amount))
        seen.append(column(driver, "top"))
    assert seen == [[9], [9], [8], [5], []]


@pytest.mark.parametrize("disabled", [[], ["compact_state"]])
def test_200_000_values_under_one_key_survive_a_restart_and_a_change_reads_few_of_them(disabled, monkeypatch):
    def steps(stream):
        many = stream.flat_map(lambda row: [{"value": row.value + n} for n in range(100 if row.value else 1)])
        return many.aggregate("top", top=Max("value"), least=Min("value"), distinct=CountDistinct("value"))

    driver = drive(steps, Reading, disable_rules=disabled)
    for start in range(2_000):
        driver.append("in", Reading(value=start * 100.0 + 1))
    driver.append("in", Reading(value=0.0))
    driver.flush()
    driver.crash()
    assert driver.rows("out") == [{"top": 200_000, "least": 0, "distinct": 200_001}]
    changelog = driver._machine.log.records(driver._machine.plan.stages["top"].changelog)
    if not disabled:  # a commit takes more values than it can store, and they wait in larger entries
        changelog = {entry.key(): entry for entry in changelog}.values()
    assert max(len(entry.value() or b"") for entry in changelog) < 200

    read, scan = [], MemoryBackend.scan
    monkeypatch.setattr(MemoryBackend, "scan", lambda *given: (read.append(e) or e for e in scan(*given)))
    driver.retract("in", Reading(value=0.0))
    assert driver.rows("out") == [{"top": 200_000, "least": 1, "distinct": 200_000}]
    assert 0 < len(read) < 5


@settings(max_examples=40)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1), st.lists(st.floats()))
def test_float_sums_are_exact_whatever_came_and_went(staying, leaving):
    driver = drive(lambda s: s.aggregate("all", sum=Sum("value"), avg=Avg("value")), Reading, partitions=2)
    for value in leaving + staying:
        driver.append("in", Reading(value=value))
    driver.flush()
    for value in leaving:
        driver.retract("in", Reading(value=value))
    exact = sum(map(Fraction, staying))
    assert driver.rows("out") == [{"sum": float(exact), "avg": float(exact / len(staying))}]


def test_a_decimal_sum_keeps_more_digits_than_the_decimal_context():
    @record("test.Payment")
    class Payment:
        amount: Annotated[Decimal, Precision(32, 2)]

    driver = drive(lambda stream: stream.aggregate("all", sum=Sum("amount")), Payment)
    for amount in "9" * 30 + ".99", "0.02":
        driver.append("in", Payment(amount=Decimal(amount)))
    assert column(driver, "sum") == [Decimal("1" + "0" * 30 + ".01")]


@settings(max_examples=40)
@given(st.lists(st.floats(-1e300, 1e300), min_size=1), st.sampled_from([0, 0.1, 0.5, 0.95, 1]))
def test_a_percentile_is_within_one_percent(values, q):
    driver = drive(lambda stream: stream.aggregate("all", p=Percentile("value", q)), Reading)
    for value in values:
        driver.append("in", Reading(value=value))
    exact = sorted(values)[max(math.ceil(Fraction(str(q)) * len(values)) - 1, 0)]
    assert column(driver, "p") == [pytest.approx(exact, rel=0.01, abs=0)]


def test_a_sum_too_large_for_its_column_is_a_dead_letter_until_it_fits_again():
    driver = drive(lambda stream: stream.aggregate("all", by="group", sum=Sum("amount")))
    for group, amount in ("a", 2**62), ("a", 2**62), ("b", 1):
        driver.append("in", event(group=group, amount=amount))
    assert column(driver, "sum") == [1]
    assert "group 'a'" in driver.dead_letters()[0].error
    driver.retract("in", event(amount=2**62))
    driver.redrive()
    assert (column(driver, "sum"), driver.dead_letters()) == ([2**62, 1], [])


@pytest.mark.parametrize(
    "steps",
    [
        lambda stream: stream,
        lambda stream: stream.aggregate("all", n=Count(), top=Max("amount")),
        lambda stream: stream.join(
            "pairs", stream.filter(lambda _: False), on="group", how="left", prefix="r_"
        ),
    ],
    ids=["projection", "aggregate", "join"],
)
def test_a_retraction_of_a_row_never_added_is_counted_and_not_shown(steps):
    driver = drive(steps)
    driver.retract("in", event())
    assert (driver.rows("out"), driver.metric("unmatched_retractions")) == ([], 1)
    driver.append("in", event())
    assert driver.changes("out") == []
    driver.append("in", event())
    assert len(driver.rows("out")) == 1


class Variance(SumsAggregate):
    def terms(self, row) -> tuple[int, float, float] | None:
        return None if row.value is None else (1, row.value, row.value**2)

    def result(self, n, total, squares) -> float | None:
        return squares / n - (total / n) ** 2 if n else None


class Listing(ValuesAggregate):
    def result(self, values: Iterator[tuple[float, int]]) -> str:
        return " ".join(f"{count}x{value:g}" for value, count in values)


def test_the_users_own_aggregates_follow_retractions():
    driver = drive(lambda s: s.aggregate("all", variance=Variance(), values=Listing("value")), Reading)
    for value in 9.0, 1.0, None, 3.0, 3.0, 1.0:
        driver.append("in", Reading(value=value))
    assert column(driver, "values") == ["2x1 2x3 1x9"]
    driver.retract("in", Reading(value=9.0))
    assert driver.rows("out") == [{"variance": 1.0, "values": "2x1 2x3"}]


def test_a_row_on_which_the_users_terms_raise_touches_no_column():
    driver = drive(lambda stream: stream.aggregate("all", n=Count(), variance=Variance()), Reading)
    for value in 1.0, 1e200, 3.0:
        driver.append("in", Reading(value=value))
    assert driver.rows("out") == [{"n": 2, "variance": 1.0}]
    [letter] = driver.dead_letters()
    assert letter.offset == 1 and letter.error.startswith("OverflowError")


def test_a_value_too_long_to_group_by_is_a_dead_letter():
    driver = drive(lambda stream: stream.aggregate("all", by="group", n=Count()))
    driver.append("in", event(group="x" * 65_537))
    assert driver.rows("out") == []
    assert "too long to group by" in driver.dead_letters()[0].error
