"""A text with a slip in it is read as DuckDB reads it, and never as some other value."""

from random import Random

import pytest

from pipeline import Topology, record
from pipeline.testing import Driver
from tests.sql.judging import database

FORMATS = {
    "%Y-%m-%d": ["2025-01-31", "2024-2-29"],
    "%Y%m%d": ["20250131"],
    "%-d/%m/%y %T": ["31/01/69 23:59:59", "1/12/68 01:02:03"],
    "%x %X.%f%z": ["2025-01-31 01:02:03.123456+01:00", "2025-01-31 01:02:03.1-0130", "2025-1-1 1:2:3.4+05"],
    "%b %d %Y %I:%M %p": ["Jan 5 2025 12:30 AM", "mar 15 2025 1:30 pm"],
    "%H\u202f%p %%": ["12\u202fAM %", "0\u202fPM %"],
    "%Y %j": ["2025 366", "2024 366", "2024 060"],
    "%a, %d %B %Y": ["Mon, 06 January 2025", "Tue, 06 May 2025"],
}
READINGS = {
    **{f"try_strptime(t, '{format}')": texts for format, texts in FORMATS.items()},
    "TRY_CAST(t AS UUID)": ["123e4567-e89b-12d3-a456-426614174000"],
    "TRY_CAST(t AS BIGINT)": ["123", "-1.5", "1_000"],
}


@record("damaged.Text", primary_key="t")
class Text:
    t: str


def damaged(text, random):
    at = random.randrange(len(text) + 1)
    return text[:at] + random.choice(["", "", "", *"01369 -+:._\u0663"]) + text[at + random.randrange(2) :]


@pytest.mark.parametrize("reading", READINGS)
def test_it_is_read_as_duckdb_reads_it(reading):
    random, whole = Random(1), READINGS[reading]
    texts = sorted({*whole, *(damaged(random.choice(whole), random) for _ in range(300))})
    query = f"SELECT t, ({reading})::TEXT AS x FROM "
    topology = Topology("damaged")
    topology.source("texts", Text)
    topology.sql("q", query + "texts").materialize("out")
    driver = Driver(topology)
    for text in texts:
        driver.upsert("texts", Text(t=text))
    expected = dict(database().execute(query + "unnest(?) u(t)", [texts]).fetchall())
    assert {row["t"]: row["x"] for row in driver.rows("out")} == expected
    assert {value is None for value in expected.values()} == {True, False}
