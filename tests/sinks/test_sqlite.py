import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from pipeline.sinks import Fenced, ForeignTable, SinkError, SinkUnavailable
from tests.sinks.samples import ALL_KINDS, EVERYTHING, ITEMS, Item, at, by_hand, counts, items, put, table_of

pytestmark = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture
def file(url):
    return Path(url.removeprefix("sqlite:///"))


def test_values_are_stored_as_a_person_would_query_them(sink, url):
    sink.open(ALL_KINDS)
    put(sink, ALL_KINDS, [EVERYTHING])
    assert by_hand(url, "SELECT * FROM everything") == [
        (
            1,
            9223372036854775807,
            0.1,
            "naïve 🚀",
            b"\x00\xff",
            "1234567890123456789012345678.90",
            "2024-05-01T12:30:00.000000Z",
            "2024-05-01",
            "01:02:03.000000",
            "00000000-0000-0000-0000-000000000001",
            "red",
            "s",
            '[{"price":"1.50","at":"2024-05-01T12:30:00.000000Z","weight":"Infinity"}]',
            '{"big":1e300,"none":null}',
            '{"data":"01","colour":"blue"}',
            None,
        )
    ]
    assert by_hand(url, "SELECT datetime(at) FROM everything") == [("2024-05-01 12:30:00",)]
    assert by_hand(url, "PRAGMA journal_mode") == [("wal",)]


def test_nan_infinity_and_nul_are_kept(sink, url):
    table = table_of(id=str, value=float)
    sink.open(table)
    put(sink, table, [table.type.cls(id="a\0b", value=math.nan), table.type.cls(id="a\0c", value=math.inf)])
    assert by_hand(url, "SELECT * FROM items") == [("a\0b", "NaN"), ("a\0c", math.inf)]


def test_reading_creates_no_file(sink, tmp_path):
    assert sink.positions(ITEMS) == {}
    with pytest.raises(SinkError, match="no table"):
        counts(sink)
    assert list(tmp_path.iterdir()) == []


def test_a_batch_takes_a_few_statements_and_finds_its_keys_by_the_index(sink):
    table = table_of(("a", "b"), a=int, b=str)
    sink.open(table)
    statements = []
    sink._db.set_trace_callback(statements.append)
    put(sink, table, [table.type.cls(a=n, b="x") for n in range(5_000)], [(n, "y") for n in range(5_000)])
    sink._db.set_trace_callback(None)
    assert len(statements) < 30
    [delete] = [statement for statement in statements if statement.startswith("DELETE")]
    plan = str(sink._db.execute(f"EXPLAIN QUERY PLAN {delete}").fetchall())
    assert "(a=? AND b=?)" in plan and "SCAN items" not in plan


def test_a_locked_file_can_be_read_and_is_written_once_it_is_free(connect, file):
    sink = connect(timeout=0.05)
    sink.open(ITEMS)
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(SinkUnavailable, match="locked"):
            put(sink, ITEMS, items(a=1))
        assert counts(sink) == {}
    put(sink, ITEMS, items(a=1))
    assert counts(sink) == {"a": 1}


def test_a_full_database_is_unavailable_and_unchanged(sink):
    sink.open(ITEMS)
    sink._db.execute("PRAGMA max_page_count = 20")
    with pytest.raises(SinkUnavailable, match="full"):
        put(sink, ITEMS, [Item(id=f"{n:0100}") for n in range(5_000)])
    assert (sink.open(ITEMS), counts(sink)) == ({}, {})


@pytest.mark.parametrize("pattern", ["sink.db", "sink.db*"])
def test_a_file_deleted_under_a_worker_fences_it(sink, connect, file, pattern):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    for each in file.parent.glob(pattern):
        each.unlink()
    with pytest.raises(Fenced):
        put(sink, ITEMS, items(b=2))
    assert sink.open(ITEMS) == {}
    put(sink, ITEMS, items(c=3))
    assert counts(connect()) == {"c": 3}


def test_a_whole_file_from_a_backup_resumes(sink, url, file, tmp_path):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    by_hand(url, f"VACUUM INTO '{tmp_path}/backup.db'")
    put(sink, ITEMS, items(a=2))
    sink.close()
    shutil.copy(tmp_path / "backup.db", file)
    assert (sink.open(ITEMS), counts(sink)) == ({0: at(1)}, {"a": 1})


def test_one_table_from_a_backup_is_rebuilt(sink, url, caplog):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    schema = [sql for (sql,) in by_hand(url, "SELECT sql FROM sqlite_master WHERE tbl_name = 'items'") if sql]
    put(sink, ITEMS, items(a=2))
    by_hand(url, "DROP TABLE items", *schema, "INSERT INTO items VALUES ('a', 1)")
    assert (sink.open(ITEMS), counts(sink)) == ({}, {})
    assert "lacks the latest changes" in caplog.text


def test_a_name_in_another_case_is_the_same_table(sink):
    sink.open(ITEMS)
    with pytest.raises(ForeignTable):
        sink.open(replace(ITEMS, name="ITEMS", owner="another"))
    with pytest.raises(SinkError, match="Rename one"):
        sink.open(table_of(id=str, COUNT=int | None))


def test_a_file_that_is_not_a_database_is_left_alone(sink, file):
    file.parent.mkdir()
    file.write_text("id,count\n" * 100)
    with pytest.raises(SinkError, match="not a database") as caught:
        sink.open(ITEMS)
    assert type(caught.value) is SinkError
    assert file.read_text() == "id,count\n" * 100


WORKER = """
import sys
from pipeline.sinks import open_sink
from tests.sinks.samples import ITEMS, Item, at, upserts

sink, partition = open_sink(sys.argv[1]), int(sys.argv[2])
print(flush=True)
sys.stdin.read()
sink.open(ITEMS)
for n in range(30):
    writes = upserts(ITEMS, [Item(id=f"{partition}/{n}")])
    sink.write(ITEMS, writes, {partition: at(n - 1) if n else None}, {partition: at(n)})
"""


def test_several_processes_create_and_share_one_file(sink, url, pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, url, str(n)], **pipes) for n in range(3)]
    for worker in workers:
        with worker.stdout:
            worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]
    assert (sink.open(ITEMS), len(counts(sink))) == (dict.fromkeys(range(3), at(29)), 90)
