"""Queries that once differed from DuckDB, each cut down to its cause."""

from decimal import Decimal
from typing import Literal

import pytest

from pipeline import Sum, Topology, record
from pipeline.testing import Driver
from tests.sql.judging import Bag, compare, sources

DESCENDING = "(FROM keyed ORDER BY id DESC)"
DAYS = "unnest(['2024-02-29', '2025-02-28', '2025-03-31 12:00', '2025-04-30', '2025-04-30 13:00'])"
ENDS = f"{DAYS} a(p), {DAYS} b(q)"
FOUND = [
    "SELECT a IN () AS yes, a NOT IN () AS no FROM bag UNION ALL SELECT NULL IN (), NULL NOT IN ()",
    "SELECT (SELECT max(k.a) FROM keyed k WHERE k.id = bag.a) AS m, count(*) AS n FROM bag GROUP BY m",
    " UNION ALL ".join(f"SELECT {k} AS k, (SELECT count(*) FROM bag WHERE c >= k) AS n" for k in (0, 77)),
    "SELECT DISTINCT try_strptime(t, '%Y-%m-%d') AS x, try_strptime(t, '%Y-%d-%m') AS y"
    " FROM (SELECT '2025-01-0' || (id + 1) AS t FROM keyed)",
    "SELECT ~id + 1 AS x, 2 * ~id * 3 AS y, ~id & 6 AS z FROM keyed",
    "SELECT 1 + (~id) & 6 AS x, 1 + (~id & 6) AS y, 7 & ~id | 8 AS z, 1 + ~id < -2 AS w FROM keyed",
    "SELECT * REPLACE (7 AS a, 8 AS s) FROM keyed, bag",
    "SELECT 1 AS one FROM bag GROUP BY ALL",
    "SELECT TIMESTAMP '2025-01-02 03:00'::DATE AS x, DATE '2025-01-02'::TEXT AS y, DOUBLE '1.5'::INT AS z",
    "SELECT id IN [1, NULL] AS x, id NOT IN [1, NULL] AS y, a IN [] AS z FROM keyed",
    "SELECT TRY_CAST([s, '1'] AS INT[]) AS x, id BETWEEN '1.4' AND 2.5 AS y, id / '2.0' AS z FROM keyed",
    "SELECT {'t': ts::TIMESTAMP}.t AT TIME ZONE 'Asia/Tokyo' AS x, {'r': 0.1::REAL}.r::TEXT AS y FROM keyed",
    """SELECT "array"[1] AS x, t.array[2] AS y, {ts: ARRAY[3][1]} AS z FROM (SELECT [7, 8] AS "array") t""",
    "SELECT list(id ORDER BY id)[1] AS x, (ARRAY(SELECT c FROM bag ORDER BY c DESC))[1] AS y FROM keyed",
    "SELECT max(if(id > 0, 0.5e0, NULL)::INT) AS x, max(if(id > 0, 0.5, NULL)::INT) AS y FROM keyed",
    "SELECT max([TIMESTAMP '2025-01-01'][id]::TEXT), max([TIMESTAMPTZ '2025-01-01'][id]::TEXT) FROM keyed",
    "SELECT median(TIMESTAMP '1960-01-01' + id * INTERVAL 1 MICROSECOND) AS x FROM (VALUES (1), (2)) t(id)",
    *(
        f"SELECT {type} '2024-02-29 01:00' - INTERVAL '1 year 2 days 03:00' AS x"
        for type in ("TIMESTAMP", "TIMESTAMPTZ")
    ),
    *(
        f"SELECT x::DATE, y::DATE, date_sub('month', x, y) AS m, date_sub('year', x, y) AS n FROM {ENDS}"
        f", LATERAL (SELECT p::{type} AS x, q::{type} AS y)"
        for type in ("DATE", "TIMESTAMP", "TIMESTAMPTZ")
    ),
    "SELECT ts + INTERVAL '1.5 hours' x, ts + INTERVAL '12:00:00' y, ts - INTERVAL '-1day' z FROM keyed",
    "SELECT string_split(s, '') AS x FROM keyed UNION ALL SELECT string_split('', '')",
    # Text that was read as no time, or as another.
    "SELECT TRY_CAST(t AS TIMESTAMPTZ), TRY_CAST(t AS TIMESTAMP), TRY_CAST(t AS DATE), TRY_CAST(t AS TIME)"
    " FROM (SELECT '2025-10-26 02:30:00' || unnest([' utc', ' Europe/Paris', ' GMT+05:00', '-02:00:30']) t)",
    "SELECT TRY_CAST(t AS TIME) AS x FROM unnest(['12:00:00Z', '12:00:00.5-0230', '12:00:00 PM']) u(t)",
    "SELECT epoch(TRY_CAST(t AS INTERVAL)) AS x, day(TRY_CAST(t AS INTERVAL)) AS y"
    " FROM unnest(['1.5 hours', '0.25 seconds', '-1.5 days', '1.5 weeks 36.5 hours']) u(t)",
    "SELECT try_strptime(t, '%H:%M %p') AS x, try_strptime(t[:5], '%I:%M') AS y"
    " FROM unnest(['01:30 PM', '12:30 AM', '12:30 PM']) u(t)",
    *(
        f"SELECT quantile_cont(x::DECIMAL({digits}, 2), 0.3) AS q, median(-x::DECIMAL({digits}, 2)) AS m"
        " FROM (VALUES (1), (1), (2.25), (2.25), (2.25)) t(x)"
        " UNION ALL SELECT NULL, median(x) FROM (VALUES (-0.01), (-0.02)) t(x)"
        for digits in (9, 38)
    ),
    # A grouping set makes null what was not.
    "SELECT id IN (SELECT c FROM bag) AS x, id > ALL (SELECT c FROM bag) AS y FROM keyed GROUP BY ROLLUP(id)",
    "SELECT id FROM keyed GROUP BY CUBE(id) HAVING id NOT IN (SELECT c FROM bag)",
    "SELECT (SELECT count(*) FROM bag WHERE c NOT IN (SELECT id)) AS n FROM keyed GROUP BY ROLLUP(id)",
    "SELECT [coalesce(a, 0)] AS x, unnest([id, 1]) AS y FROM keyed GROUP BY ROLLUP(coalesce(a, 0), id)",
    "SELECT 5 AS k, k + 1 AS x, grouping(k) AS g, count(k) AS n FROM bag GROUP BY ROLLUP(k) HAVING k IS NULL",
    "SELECT x, y FROM (SELECT a AS x, a AS y FROM bag) GROUP BY ROLLUP(x, y)",
    "WITH t AS (SELECT sum(a) AS x, sum(a) AS y FROM bag) SELECT x, y FROM t GROUP BY CUBE(x, y)",
    'SELECT a, count(*) AS n FROM bag GROUP BY GROUPING SETS ((A), ("a", c), ((a)))',
    "SELECT 0 AS tax, 0 AS fee, s, count(*) AS n FROM bag GROUP BY 1, 2, ROLLUP(3)",
    "SELECT keyed.a, count(*) AS n FROM keyed JOIN bag USING (a) GROUP BY ROLLUP(a)",
    # An alias that has the name of a column.
    "SELECT -id AS id FROM keyed GROUP BY -id ORDER BY -id LIMIT 1",
    "SELECT -id AS id FROM keyed GROUP BY -id QUALIFY rank() OVER (ORDER BY -id) = 1",
    "SELECT id % 2 AS id, id // 2 AS half FROM keyed GROUP BY 1, 2 HAVING half > 0",
    "SELECT -id AS id FROM keyed ORDER BY (id) LIMIT 1",
    "SELECT id FROM keyed GROUP BY (1) ORDER BY (1) DESC LIMIT 1",
    # An order that was ignored.
    "SELECT arg_max(id, id // 9 ORDER BY id) AS x, arg_min(a, id // 9 ORDER BY id DESC) AS y FROM keyed",
    "SELECT id, any_value(a) OVER (ORDER BY id DESC) AS x FROM keyed",
    "(SELECT id FROM keyed ORDER BY id DESC) LIMIT 2",
    "SELECT id FROM (SELECT id FROM (SELECT * FROM keyed ORDER BY -id) WHERE id <> 3) OFFSET 1",
    "WITH t AS (SELECT id FROM keyed ORDER BY a DESC, -id) (FROM t LIMIT 1) UNION ALL (FROM t OFFSET 2)",
    "FROM (SELECT DISTINCT c FROM bag ORDER BY c DESC) LIMIT 1",
    "SELECT list(1) AS x FROM (SELECT a FROM keyed ORDER BY id)",
    f"SELECT DISTINCT ON (id // 9) id FROM {DESCENDING}",
    f"SELECT list(id) AS x, string_agg(s) AS y, first(a) AS z, count(*) OVER w AS n FROM {DESCENDING}"
    " WINDOW w AS (ROWS 1 PRECEDING)",
    "SELECT id, row_number() OVER () AS n, rank() OVER () AS r, lag(id) OVER () AS x, list(id) OVER () AS y,"
    f" sum(id) OVER (ROWS 1 PRECEDING) AS near, sum(id) OVER () AS total FROM {DESCENDING}",
    "SELECT id, ARRAY(SELECT c FROM bag WHERE c <> id ORDER BY c DESC) AS x FROM keyed",
]


@pytest.mark.parametrize("query", FOUND)
def test_it_now_equals_duckdb(query):
    for _, ours, theirs in compare([query], seed=1):
        assert ours == theirs


@pytest.mark.parametrize("text", ["\u1100\u1161\u11a8", "\U0001f1e9\U0001f1ea"])
def test_text_whose_characters_would_fall_apart_is_not_reversed(text):
    topology = sources()
    topology.sql("q", "SELECT reverse(x) AS y FROM (VALUES ($text)) t(x)", {"text": text}).materialize("out")
    driver = Driver(topology)
    assert driver.rows("out") == []
    assert "cannot be reversed" in driver.dead_letters()[0].error


def test_an_enum_orders_its_own_distinct_values():
    @record("found.Ticket")
    class Ticket:
        level: Literal["low", "high"]

    topology = sources()
    topology.source("tickets", Ticket)
    topology.sql("q", "SELECT string_agg(DISTINCT level ORDER BY level) AS x FROM tickets").materialize("out")
    driver = Driver(topology)
    for level in "low", "high", "low":
        driver.append("tickets", Ticket(level=level))
    assert driver.rows("out") == [{"x": "high,low"}]


def test_a_steps_expressions_that_differ_only_in_type_stay_apart():
    topology = Topology("found")
    topology.source("bag", Bag).aggregate("sums", x=Sum("0.1"), y=Sum("0.1e0")).materialize("out")
    driver = Driver(topology)
    driver.append("bag", Bag(a=1, c=1, s=None, d=None))
    assert driver.rows("out") == [{"x": Decimal("0.1"), "y": 0.1}]
