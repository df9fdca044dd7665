"""Expressions and conditions in aggregates, lists, measures of spread, and keeping only the winners."""

import math
import statistics
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from random import Random
from typing import Annotated

import duckdb
import pytest

from pipeline import (
    Append,
    Changelog,
    Collect,
    Count,
    CountDistinct,
    Debezium,
    DefinitionError,
    First,
    Hopping,
    Json,
    Lag,
    Last,
    Max,
    Min,
    PartitionHalted,
    Percentile,
    PlanChanged,
    Precision,
    StdDev,
    Sum,
    Topology,
    Variance,
    record,
)
from pipeline.data.types import FieldType, derive
from pipeline.dataflow.aggregates.statistics import Quantile
from pipeline.dataflow.state.tables import VALUES
from pipeline.testing import Driver
from tests.testing.samples import NOW, at


@record("options.Place")
class Place:
    town: str


@record("options.Line", primary_key="id")
class Line:
    id: int
    sku: str | None
    quantity: int
    price: Annotated[Decimal, Precision(9, 2)]
    places: list[Place]


LINES = [
    Line(id=1, sku="b", quantity=2, price=Decimal("1.50"), places=[Place(town="Ulm")]),
    Line(id=2, sku="A", quantity=0, price=Decimal("4.00"), places=[]),
    Line(id=3, sku=None, quantity=5, price=Decimal("0.10"), places=[]),
    Line(id=4, sku="b", quantity=1, price=Decimal("1.50"), places=[]),
]


def of_lines(**options):
    topology = Topology("options")
    topology.source("lines", Line).aggregate("all", **options).materialize("out")
    return topology


def loaded(**options):
    driver = Driver(of_lines(**options), partitions=2)
    for line in LINES:
        driver.upsert("lines", line)
    return driver


@pytest.mark.parametrize(
    ("aggregate", "before", "after"),
    [
        (Sum("quantity * price"), Decimal("5.00"), Decimal("2.00")),
        (Sum("10 // quantity", where="quantity <> 0"), 17, 12),
        (Sum("price", distinct=True), Decimal("5.60"), Decimal("5.60")),
        (Sum("quantity", where="id = 1"), 2, None),
        (Count(where="sku = 'b'"), 2, 1),
        (CountDistinct("quantity % 2", where="quantity > 0"), 2, 1),
        (First("upper(sku)", order_by="-quantity * id"), "B", "B"),
        (Collect("sku"), ["A", "b", "b", None], ["A", "b", None]),
        (Collect("sku", distinct=True, where="sku IS NOT NULL"), ["A", "b"], ["A", "b"]),
        (Collect("id", order_by="quantity * price DESC", limit=2), [1, 4], [4, 3]),
        (Collect("id", order_by="sku DESC NULLS FIRST"), [3, 1, 4, 2], [3, 4, 2]),
        (Collect("places", where="id = 1"), [[{"town": "Ulm"}]], None),
        (
            Collect("sku", "quantity * 2 AS twice", order_by="id", limit=1),
            [{"sku": "b", "twice": 4}],
            [{"sku": "A", "twice": 0}],
        ),
    ],
    ids=repr,
)
def test_a_result_before_and_after_a_delete(aggregate, before, after):
    driver = loaded(x=aggregate)
    assert driver.rows("out") == [{"x": before}]
    driver.delete("lines", Line, 1)
    assert driver.rows("out") == [{"x": after}] and not driver.dead_letters()


def test_groups_may_be_expressions_with_parameters():
    driver = loaded(by=("lower(sku) AS name", "quantity > $few AS many"), params={"few": 1}, n=Count())
    assert tuple(driver.rows("out")[0].items()) == (("name", None), ("many", True), ("n", 1))
    assert len(driver.rows("out")) == 4


def test_a_column_may_still_be_called_params():
    assert list(loaded(params=Count(), most=Max("id")).rows("out")[0].items()) == [("params", 4), ("most", 4)]


def test_what_the_first_release_stored_as_text_is_spelled_the_same():
    made = [
        Count(),
        Count("a"),
        Sum("a"),
        Min("a"),
        First("a"),
        Last("a", order_by="b"),
        Percentile("a", 0.5),
    ]
    assert list(map(repr, made)) == [
        "Count(field=None)",
        "Count(field='a')",
        "Sum(field='a')",
        "Min(field='a')",
        "First(field='a', order_by=None)",
        "Last(field='a', order_by='b')",
        "Percentile(field='a', q=0.5)",
    ]


@pytest.mark.parametrize("edit", [Sum("quantity * 3"), Sum("quantity * 2", where="id > 1"), Sum("quantity")])
def test_an_edited_expression_is_refused(edit):
    driver = loaded(x=Sum("quantity * 2"))
    driver.redeploy(of_lines(x=Sum("quantity*2")))
    with pytest.raises(PlanChanged):
        driver.redeploy(of_lines(x=edit))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sum(lambda row: row.price), "Sum was given a function.*`map`"),
        (lambda: Count(where=lambda row: True), "Count was given a function, and takes `where` as text"),
        (lambda: Max(3), "as text, not 3"),
        (lambda: Sum("quantity * prise"), "(?s)'x' of aggregate 'all'.*Did you mean 'price'"),
        (lambda: Sum("upper(sku)"), "upper.*needs an int, a float or a Decimal"),
        (lambda: Sum("quantity", where="sku"), "`where`"),
        (lambda: Variance("price", population="yes"), "True or False"),
        (lambda: Collect(), "needs a field"),
        (lambda: Collect("id", limit=0), "whole number"),
        (lambda: Collect("id", "id"), "two fields of one name"),
        (lambda: Collect("id", order_by="sku", distinct=True), "only by what it collects"),
        (lambda: Lag("id"), "`over`"),
    ],
)
def test_a_mistake_is_named_when_the_topology_is_built(make, message):
    with pytest.raises(DefinitionError, match=message):
        of_lines(x=make())


def of_values(type, values, **columns):
    kind = derive("options.Value", {"value": type}).cls
    topology = Topology("values")
    topology.source("values", kind, merge=Changelog()).aggregate("all", **columns).materialize("out")
    driver = Driver(topology, partitions=2)
    for value in values:
        driver.append("values", kind(value=value))
    return driver, kind


@pytest.mark.parametrize("passing", [1e300, 5e-324, math.inf, math.nan])
def test_a_variance_is_exact_whatever_has_come_and_gone(passing):
    values = [1e9 + Random(seed).random() for seed in range(20)]
    columns = {
        "sample": Variance("value"),
        "all": Variance("value", population=True),
        "root": StdDev("value"),
    }
    driver, kind = of_values(FieldType("float", True), [*values, None, passing], **columns)
    [row] = driver.rows("out")
    if math.isfinite(passing):
        assert row["root"] == pytest.approx(statistics.stdev([*values, passing]), rel=1e-15)
    else:
        assert all(map(math.isnan, row.values()))
    driver.retract("values", kind(value=passing))
    sample = statistics.variance(values)
    assert driver.rows("out") == [
        {"sample": sample, "all": statistics.pvariance(values), "root": math.sqrt(sample)}
    ]


def test_one_value_has_no_variance_as_a_sample():
    columns = {"sample": StdDev("value"), "all": StdDev("value", population=True)}
    driver, kind = of_values(FieldType("decimal", False, 5, 1), [Decimal("0.5")], **columns)
    assert driver.rows("out") == [{"sample": None, "all": 0.0}]
    driver.append("values", kind(value=Decimal("1.5")))
    assert driver.rows("out") == [{"sample": math.sqrt(0.5), "all": 0.5}]


@pytest.mark.parametrize(
    ("type", "name", "value"),
    [
        (FieldType("float"), "DOUBLE", lambda n: n / 7),
        (FieldType("decimal", False, 9, 2), "DECIMAL(9, 2)", lambda n: Decimal(n) / 100),
        (FieldType("date"), "DATE", lambda n: date(2020, 1, 1) + timedelta(days=n)),
        (FieldType("time"), "TIME", lambda n: time(12, 0, 0, 500 + n)),
    ],
)
def test_quantiles_are_rounded_as_duckdb_rounds_them(type, name, value):
    values, shares = [value(n) for n in (-431, -90, -90, 7, 118, 333)], [0, 0.125, 0.5, 0.75, 1]
    columns = {f"q{at}": Quantile("value", q, continuous=True) for at, q in enumerate(shares)}
    [row] = of_values(type, values, **columns)[0].rows("out")
    query = f"SELECT quantile_cont(v, {shares}) FROM unnest($values::{name}[]) t(v)"
    [expected] = duckdb.execute(query, {"values": values}).fetchone()
    assert list(row.values()) == [e.replace(tzinfo=UTC) if isinstance(e, datetime) else e for e in expected]


@record("options.Reading", time="at")
class Reading:
    at: datetime
    value: int


def of_readings(window=None, **source):
    topology = Topology("readings", disable_rules="compact_state")  # so that each value is an entry
    columns = {"least": Min("value"), "most": Max("value"), "first": First("value"), "last": Last("value")}
    topology.source("readings", Reading, **source).aggregate("all", window=window, **columns).materialize(
        "out"
    )
    return topology


def values_stored(driver):
    return sum(len(task.store.scan_prefix(VALUES)) for task in driver._machine.tasks.values())


@pytest.mark.parametrize("window", [None, Hopping("1000s", "500s")])
def test_over_rows_that_are_only_added_extremes_store_no_values(window):
    drivers = [
        Driver(of_readings(window, merge=merge()), partitions=3, now=NOW) for merge in (Append, Changelog)
    ]
    for driver in drivers:
        for number in range(200):
            driver.append("readings", Reading(at=at(number * 37 % 200), value=number * 91 % 211))
            if number % 30 == 0:
                driver.flush()
    assert drivers[0].rows("out") == drivers[1].rows("out")
    assert values_stored(drivers[0]) == 0 < values_stored(drivers[1])


@pytest.mark.filterwarnings("ignore:Step .source.readings")
def test_values_that_were_stored_before_do_no_harm_and_forgotten_ones_are_missed_aloud():
    def send(*values):
        for value in values:
            row = f'{{"at": "{at(value).isoformat()}", "value": {value}}}'
            driver.raw("readings", row if plain else f'{{"op": "c", "before": null, "after": {row}}}')

    driver, plain = Driver(of_readings(merge=Changelog(), format=Debezium()), now=NOW), False
    send(5, 3, 4)
    driver.redeploy(of_readings(merge=Changelog(), format=Json()))
    plain, before = True, values_stored(driver)
    send(9, 4)
    assert driver.rows("out") == [{"least": 3, "most": 9, "first": 3, "last": 9}]
    assert values_stored(driver) == before == 6
    driver.redeploy(of_readings(merge=Changelog(), format=Debezium()))
    with pytest.raises(PartitionHalted, match="kept only its least and greatest values"):
        driver.flush()
