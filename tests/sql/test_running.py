"""What DuckDB cannot judge: the clock, parameters, errors, Python beside SQL, and edits."""

from datetime import timedelta

import pytest

from pipeline import Count, PlanChanged, record
from pipeline.testing import Driver
from tests.sql.judging import START, Bag, Keyed, sources


def keyed(id, a=None, s=None, minute=0):
    return Keyed(id=id, a=a, b=None, s=s, ts=START + timedelta(minutes=minute))


def asking(query, **options):
    topology = sources()
    topology.sql("q", query, **options).materialize("out")
    return topology


def table(driver, name="out"):
    return sorted((tuple(row.values()) for row in driver.rows(name)), key=repr)


def test_a_total_has_its_row_before_any_input_and_after_the_last_has_gone():
    driver = Driver(asking("SELECT count(*) AS n, sum(a) AS total FROM keyed"), partitions=3)
    assert table(driver) == [(0, None)]
    driver.upsert("keyed", keyed(1, a=5))
    driver.crash()
    assert table(driver) == [(1, 5)]
    driver.delete("keyed", Keyed, 1)
    assert table(driver) == [(0, None)]


def test_a_window_of_windowed_rows_groups_by_both():
    hours = "SELECT window_start AS hour, ts FROM tumble(keyed, ts, INTERVAL 1 HOUR)"
    query = f"SELECT count(*) AS n FROM tumble(({hours}), ts, INTERVAL 1 MINUTE) GROUP BY hour, window_start"
    driver = Driver(asking(query))
    for id, minute in enumerate([0, 0, 1]):
        driver.upsert("keyed", keyed(id, minute=minute))
    assert table(driver) == [(1,), (2,)]


@pytest.mark.parametrize(
    "rows",
    [
        "SELECT DISTINCT ON (a) * FROM bag",
        "SELECT * FROM bag QUALIFY row_number() OVER (PARTITION BY a) = 1",
        "SELECT *, lag(a) OVER (PARTITION BY a) AS p FROM bag QUALIFY p IS NULL",
    ],
)
def test_a_subquery_sees_the_row_that_won_a_tie(rows):
    counted = f"SELECT a, c, s, (SELECT count(*) FROM keyed WHERE keyed.s < x.s) AS n FROM ({rows}) x"
    driver = Driver(asking(f"FROM ({counted}) WHERE a > 0"))
    driver.upsert("keyed", keyed(1, s="a"))
    driver.append("bag", Bag(a=1, c=1, s="z", d=None))
    driver.append("bag", Bag(a=1, c=2, s="y", d=None))
    assert table(driver) == [(1, 1, "z", 1)]


@pytest.mark.parametrize(
    ("condition", "minutes"),
    [
        ("ts > now() - INTERVAL 2 MINUTE", [0, 1, 2, 3]),
        ("ts >= now() - INTERVAL 2 MINUTE", [0, 1, 2, 3, 4]),
        ("now() - ts BETWEEN INTERVAL 0 MINUTE AND INTERVAL 1 MINUTE", [2, 3]),
        ("ts + INTERVAL 2 MINUTE < current_timestamp", [5, 6]),
        ("NOT ts > now()", [2, 3, 4, 5, 6]),
        ("ts = date_trunc('minute', now())", [2]),
        ("ts::DATE = current_date AND a IS NULL", [0, 1, 2, 3, 4, 5, 6]),
        ("ts::DATE < current_date", []),
        ("id IN (SELECT id FROM keyed WHERE ts > now())", [0, 1]),
        ("if(a IS NULL, DATE '9999-12-31', ts::DATE) >= current_date", [0, 1, 2, 3, 4, 5, 6]),
        ("now() - if(a IS NULL, DATE '9999-12-31', ts) < INTERVAL 7 DAY", [0, 1, 2, 3, 4, 5, 6]),
        ("if(a IS NULL, DATE '0001-01-01', ts) < now() + INTERVAL 7 DAY", [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_rows_enter_and_leave_as_the_clock_moves(condition, minutes):
    driver, seen = Driver(asking(f"SELECT count(*) AS n FROM keyed WHERE {condition}"), now=START), []
    driver.upsert("keyed", keyed(1, minute=2))
    for minute in range(7):
        seen += [minute] * table(driver)[0][0]
        driver.advance("1m")
    assert seen == minutes


def test_a_scalar_subquery_with_two_rows_is_a_dead_letter_until_one_goes():
    driver = Driver(asking("SELECT id, (SELECT c FROM bag WHERE bag.a = keyed.a) AS c FROM keyed"))
    rows = [Bag(a=1, c=c, s=None, d=None) for c in (7, 8)]
    driver.upsert("keyed", keyed(0, a=2))
    for id in range(1, 151):  # more than the run of failures that halts a partition
        driver.upsert("keyed", keyed(id, a=1))
    for row in rows:
        driver.append("bag", row)
    assert table(driver) == [(0, None)]
    assert ["more than one row" in letter.error for letter in driver.dead_letters()] == [True] * 150
    driver.retract("bag", rows[0])
    assert (set(table(driver)), driver.dead_letters()) == (
        {(0, None), *((id, 8) for id in range(1, 151))},
        [],
    )


def test_a_parameter_stays_a_value():
    text = "' OR 1 = 1 --"
    query = "SELECT id FROM keyed WHERE s = $s AND id IN $ids ORDER BY id LIMIT $most"
    driver = Driver(asking(query, params={"s": text, "ids": [1, 2, 3], "most": 1}))
    for id, s in enumerate([text, "", text, text]):
        driver.upsert("keyed", keyed(id, s=s))
    assert table(driver) == [(2,)]


@record("judged.Named", primary_key="id")
class Named:
    id: int
    name: str | None


def test_sql_and_python_steps_read_each_other():
    topology = sources()

    @topology.function
    def shout(text: str) -> str:
        return f"{text.upper()}!"

    named = topology.sql("named", "SELECT id, shout(s) AS name FROM keyed", into=Named)
    named.filter(lambda row: row.id > 0).aggregate("counts", by="name", n=Count())
    topology.sql("most", "SELECT id, n FROM named JOIN counts USING (name) WHERE n > 1").materialize("out")
    driver = Driver(topology)
    for id, s in enumerate(["b", "a", "A", "b", None]):
        driver.upsert("keyed", keyed(id, s=s))
    assert table(driver) == [(1, 2), (2, 2)]


def test_an_edit_is_refused_by_a_worker_and_made_by_a_deploy():
    query = "SELECT a, count(*) AS n FROM keyed WHERE id > {} GROUP BY a"
    driver = Driver(asking(query.format(0)))
    for id in range(4):
        driver.upsert("keyed", keyed(id, a=id % 2))
    assert driver.deploy(asking(f"-- Counts\n{query.format(0).lower().replace(' ', '  ')};")) == "free"
    with pytest.raises(PlanChanged):
        driver.redeploy(asking(query.format(2)))
    assert driver.deploy(asking(query.format(2))) == "rebuild"
    assert table(driver) == [(1, 1)]
