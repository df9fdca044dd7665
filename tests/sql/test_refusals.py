"""What cannot be done exactly is refused when the topology is built, with its place and a way round."""

import re

import pytest

from pipeline import DefinitionError, Topology
from tests.sql.judging import sources

# `^` stands before the place that the message must name.
REFUSED = {
    "SELECT id,\n  ^amount FROM keyed": "no column 'amount'",
    "SELECT ^k.idd FROM keyed k": "Did you mean 'id'",
    "SELECT id FROM ^keyd": "Did you mean 'keyed'",
    "SELECT ^a FROM keyed, bag": "Write keyed.a or bag.a",
    "SELECT id FROM keyed WHERE ^random() < 0.5": "use md5",
    "WITH RECURSIVE t AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM ^t) FROM t": "Join once for each level",
    "SELECT ^now() - ts > INTERVAL 1 DAY AS old FROM keyed": "Compare it in WHERE",
    "SELECT id FROM keyed WHERE ^ts > now() OR a = 1": "use UNION ALL",
    "SELECT id FROM keyed WHERE ^ts < current_date + TIME '10:00'": "moved by days or shorter units",
    "SELECT first(^a IGNORE NULLS ORDER BY id) OVER () AS f FROM keyed": "not supported",
    "SELECT id FROM keyed WHERE ^count(*) > 1": "Use HAVING",
    "SELECT sum(^max(a)) AS n FROM keyed": "compute it in a subquery",
    "SELECT id FROM keyed WHERE ^rank() OVER (ORDER BY a) = 1": "Use QUALIFY",
    "SELECT ^a, count(*) AS n FROM keyed GROUP BY b": "Put it in GROUP BY",
    "SELECT ^first(a) AS a FROM keyed": "ORDER BY",
    "SELECT ^a / '0.5' AS n FROM keyed": "Give a number",
    "SELECT ^d * '1.555' AS n FROM bag": "would be rounded",
    "SELECT count(DISTINCT ^*) AS n FROM bag": "not supported",
    "SELECT ^quantile_disc(a, 0.1 ORDER BY a DESC) AS n FROM keyed": "1 less the share",
    "SELECT ^lag(a, 2 IGNORE NULLS) OVER (ORDER BY id) AS n FROM keyed": "Filter the nulls out",
    "SELECT ^approx_count_distinct(a) AS n FROM keyed": "count(DISTINCT",
    "SELECT ^summ(a) AS n FROM keyed": "Did you mean 'sum'",
    "SELECT ^sum(s) AS n FROM keyed": "takes numbers",
    "SELECT ^sum(a) OVER (ORDER BY b GROUPS 1 PRECEDING) AS n FROM keyed": "dense_rank",
    "SELECT (SELECT ^a, c FROM bag) AS x FROM keyed": "must give one column",
    'SELECT ^id AS "an id" FROM keyed': "Use AS",
    "SELECT ^ts - ts AS span FROM keyed": "epoch",
    "SELECT id FROM keyed USING SAMPLE ^5": "Leave it out",
    "SELECT id FROM keyed ORDER BY id LIMIT ^a": "constant whole number",
    "SELECT id FROM ^read_csv('/etc/passwd')": "no table function",
    "SELECT id FROM ^tumble(keyed, ts, INTERVAL 1 MONTH)": "date_trunc",
    "SELECT id FROM keyed k ASOF JOIN log l ON ^k.b = l.b": "one inequality",
    "SELECT id FROM keyed k FULL JOIN bag g ON EXISTS (FROM ^log WHERE b = k.b AND c = g.c)": "UNION ALL",
    "SELECT id FROM keyed JOIN ^bag": "no ON or USING",
    "SELECT id FROM keyed LEFT JOIN ^bag WHERE id = c": "no ON or USING",
    "SELECT id FROM keyed ANTI JOIN ^bag": "no ON or USING",
    "SELECT 1 + ^~id & 6 AS x FROM keyed": "brackets",
    "SELECT 2 * ^~id + 1 << 2 AS x FROM keyed": "brackets",
    "SELECT MAP ^{'a': 1} AS x": "only from a field",
    "SELECT a AS x, a AS y FROM bag GROUP BY ROLLUP(x, ^y)": "two columns of a subquery",
    "SELECT a FROM bag GROUP BY GROUPING SETS ((a), (^bag.a, c))": "Write the two alike",
    "SELECT ^count(*) OVER (ORDER BY a::REAL RANGE 0.1 PRECEDING) AS n FROM bag": "Cast it to DOUBLE",
    "SELECT ^strptime(s, '%Y-%m-%m') AS t FROM bag": "the same part",
    "SELECT ts + INTERVAL '1 day' ^HOUR FROM keyed": "no unit after",
    "SELECT * EXCLUDE (^bag.a) FROM keyed JOIN bag USING (a)": "without its table",
    "SELECT id FROM keyed;\nSELECT ^a FROM bag": "Call `sql` for each",
    "DELETE FROM ^keyed": "not a query",
    "SELECT id FROM keyed WHERE s = $^name": "params=",
    "SELECT id FROM keyed WHERE s = ^'open": "not closed",
    "SELECT id FROM keyed WHERE (a = ^1": "syntax is wrong",
    "SELECT ^printf('%d of %d', a) AS s FROM keyed": "2 places",
}


@pytest.mark.parametrize("marked", REFUSED)
def test_a_refusal_has_the_line_the_column_and_advice(marked):
    before = marked.partition("^")[0].split("\n")
    with pytest.raises(DefinitionError, match=re.escape(REFUSED[marked])) as refusal:
        sources().sql("q", marked.replace("^", ""))
    assert str(refusal.value).startswith(f"Query 'q', line {len(before)}, column {len(before[-1]) + 1}: ")


def doubling(times, step):
    steps = (f"t{at + 1} AS ({step.format(f't{at}')})" for at in range(times))
    return f"WITH t0 AS (SELECT a FROM bag), {', '.join(steps)} FROM t{times}"


TOO_LARGE = {
    "characters": "SELECT 1" + " " * 200_000,
    "Brackets": "SELECT * FROM (" * 65 + "FROM bag" + ")" * 65,
    "operations deep": "SELECT a" + " + c" * 300 + " AS x FROM bag",
    "nested too deeply": "SELECT " + "NOT " * 20_000 + "a AS x FROM bag",
    "grouping sets": "SELECT count(*) FROM bag GROUP BY CUBE ("
    + ", ".join(f"a + {n}" for n in range(40))
    + ")",
    "name tables": " UNION ALL ".join(["FROM bag"] * 501),
    "branches": doubling(40, "FROM {0} UNION ALL FROM {0}"),
    "steps with state": doubling(201, "SELECT DISTINCT a + 1 AS a FROM {0}"),
    "terms": "SELECT a AS x0, " + ", ".join(f"x{n} + x{n} AS x{n + 1}" for n in range(40)) + " FROM bag",
}


@pytest.mark.parametrize("limit", TOO_LARGE)
def test_a_query_past_a_limit_is_refused(limit):
    with pytest.raises(DefinitionError, match=limit):
        sources().sql("q", TOO_LARGE[limit])


def test_a_refused_query_leaves_nothing_behind():
    topology = sources()
    with pytest.raises(DefinitionError):
        topology.sql("q", "SELECT a, ts - ts AS span FROM keyed GROUP BY ALL")
    topology.sql("q", "SELECT a FROM keyed GROUP BY a")
    with pytest.raises(DefinitionError, match="already has a step named 'q'"):
        topology.sql("q", "SELECT a FROM keyed")


def test_a_query_needs_a_source():
    with pytest.raises(DefinitionError, match="Add one before it"):
        Topology("empty").sql("q", "SELECT 1 AS one")
