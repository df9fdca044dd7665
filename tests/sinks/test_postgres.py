import random
import signal
import subprocess
import sys
import traceback
from dataclasses import replace

import msgspec
import psycopg
import pytest

from pipeline.sinks import Fenced, RowsRefused, SinkError, SinkUnavailable
from tests.servers.waiting import wait_for
from tests.sinks.samples import (
    ALL_KINDS,
    EVERYTHING,
    ITEMS,
    Item,
    at,
    by_hand,
    counts,
    items,
    put,
    table_of,
    upserts,
)

pytestmark = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def tool(url, name, *arguments, input=None):
    [(folder,)] = by_hand(url, "SELECT setting FROM pg_config WHERE name = 'BINDIR'")
    command = [f"{folder}/{name}", "--dbname", url, *arguments]
    return subprocess.run(command, input=input, stdout=subprocess.PIPE, check=True).stdout


def test_columns_have_their_natural_types(sink, url):
    sink.open(ALL_KINDS)
    put(sink, ALL_KINDS, [EVERYTHING])
    [(types,)] = by_hand(
        url,
        "SELECT string_agg(format_type(atttypid, atttypmod), '; ' ORDER BY attnum) FROM pg_attribute "
        "WHERE attrelid = 'everything'::regclass AND attnum > 0",
    )
    assert types == (
        "boolean; bigint; double precision; text; bytea; numeric(30,2); timestamp with time zone; date; "
        "time without time zone; uuid; text; text; jsonb; jsonb; jsonb; text"
    )
    assert by_hand(url, "SELECT parts -> 0 ->> 'price' FROM everything") == [("1.50",)]


def test_the_servers_own_settings_change_no_value(sink, url):
    settings = [
        "timezone = 'Asia/Tokyo'",
        "datestyle = 'SQL, DMY'",
        "extra_float_digits = -10",
        "standard_conforming_strings = off",
        "default_transaction_isolation = serializable",
    ]
    by_hand(url, *(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}" for setting in settings))
    row = ALL_KINDS.type.cls(**msgspec.structs.asdict(EVERYTHING) | {"ratio": 1 / 3, "text": "\\'); --"})
    sink.open(ALL_KINDS)
    put(sink, ALL_KINDS, [row])
    assert list(sink.rows(ALL_KINDS)) == [ALL_KINDS.type.as_dict(row)]


def test_a_schema_is_created_and_holds_its_own_positions(sink, url):
    table = replace(ITEMS, name="My Schema.items")
    for each, count in [(table, 1), (ITEMS, 2)]:
        sink.open(each)
        put(sink, each, items(a=count))
    assert by_hand(url, 'SELECT * FROM "My Schema".items') == [("a", 1)]
    assert by_hand(url, 'SELECT name FROM "My Schema"._pipeline_positions') == [("items",)]
    assert counts(sink, replace(ITEMS, name="public.items")) == {"a": 2}


def test_nul_and_keys_too_long_to_index_are_refused_and_harmless_to_delete(sink):
    table = table_of(id=str, tags=list[str])
    given = [("a\0", []), ("b", ["\0"]), ("c", []), (random.Random(1).randbytes(4_000).hex(), [])]
    rows = [table.type.cls(id=id, tags=tags) for id, tags in given]
    sink.open(table)
    with pytest.raises(RowsRefused, match="NUL") as refused:
        put(sink, table, rows)
    assert list(refused.value.reasons) == [0, 1, 3]
    put(sink, table, [rows[2]], [(rows[index].id,) for index in refused.value.reasons])
    assert list(sink.rows(table)) == [{"id": "c", "tags": []}]


def test_a_deferred_foreign_key_refuses_its_row_and_a_blocked_delete_is_an_error(sink, url):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=None))
    by_hand(
        url,
        "CREATE TABLE known AS SELECT 1::bigint AS count, 'a' AS item",
        "ALTER TABLE known ADD PRIMARY KEY (count), ADD FOREIGN KEY (item) REFERENCES items",
        "ALTER TABLE items ADD FOREIGN KEY (count) REFERENCES known DEFERRABLE INITIALLY DEFERRED",
    )
    with pytest.raises(RowsRefused) as refused:
        put(sink, ITEMS, items(b=1, c=2))
    assert list(refused.value.reasons) == [1]
    with pytest.raises(SinkError, match="foreign key") as caught:
        put(sink, ITEMS, items(b=1), [("a",)])
    assert type(caught.value) is SinkError


def test_a_small_write_does_not_scan_a_large_table(sink, url):
    sink.open(ITEMS)
    put(sink, ITEMS, [Item(id=str(n)) for n in range(20_000)])
    by_hand(url, "ANALYZE items")

    def rows_scanned():
        sink.close()  # A backend reports its statistics as it ends.
        others = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pipeline'"
        wait_for(lambda: not by_hand(url, others))
        return by_hand(url, "SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'items'")[0][0]

    before = rows_scanned()
    put(sink, ITEMS, items(a=1), [("1",), ("2",)])
    assert rows_scanned() - before < 100


@pytest.mark.parametrize("restore", ["whole", "table", "data", "positions"])
def test_only_a_whole_backup_resumes(sink, url, restore):
    options = {
        "whole": ["--clean"],
        "table": ["--clean", "--table=items"],
        "data": ["--data-only", "--table=items"],
        "positions": ["--clean", "--table=_pipeline_positions"],
    }
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    dump = tool(url, "pg_dump", *options[restore])
    put(sink, ITEMS, items(a=2))
    by_hand(url, "TRUNCATE items")
    tool(url, "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", input=dump)
    with pytest.raises(Fenced):
        sink.write(ITEMS, upserts(ITEMS, items(a=3)), {0: at(2)}, {0: at(3)})
    assert (sink.open(ITEMS), counts(sink)) == (({0: at(1)}, {"a": 1}) if restore == "whole" else ({}, {}))


def test_a_lock_that_is_held_too_long_makes_the_sink_unavailable(connect, url):
    sink = connect(timeout=1)
    sink.open(ITEMS)
    with psycopg.connect(url) as other:
        other.execute("LOCK items IN SHARE MODE")
        with pytest.raises(SinkUnavailable, match="timeout"):
            put(sink, ITEMS, items(a=1))
    assert sink.open(ITEMS) == {}


WORKER = """
import sys
from pipeline.sinks import SinkUnavailable, open_sink
from tests.sinks.samples import ITEMS, items, put

sink = open_sink(sys.argv[1], timeout=4)
sink.open(ITEMS)
try:
    put(sink, ITEMS, items(zombie=1))
except SinkUnavailable:
    sys.exit(7)
"""


def test_a_worker_frozen_in_a_transaction_is_cut_off_and_changes_nothing(sink, url, pytestconfig):
    sink.open(ITEMS)
    with psycopg.connect(url) as other:
        other.execute("LOCK items IN SHARE MODE")
        worker = subprocess.Popen([sys.executable, "-c", WORKER, url], cwd=pytestconfig.rootpath)
        wait_for(lambda: by_hand(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        worker.send_signal(signal.SIGSTOP)
    try:
        put(sink, ITEMS, items(a=1))
    finally:
        worker.send_signal(signal.SIGCONT)
    assert worker.wait(60) == 7
    assert counts(sink) == {"a": 1}


@pytest.mark.parametrize("wrong", ["user", "database"])
def test_a_wrong_user_or_database_needs_a_person_and_shows_no_password(connect, url, wrong):
    url = url.replace("postgres@", "nobody:hunter2@" if wrong == "user" else "postgres:hunter2@")
    with pytest.raises(SinkError, match="does not exist") as caught:
        connect(url + ("x" if wrong == "database" else "")).open(ITEMS)
    assert type(caught.value) is SinkError
    assert "hunter2" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_what_a_trigger_says_of_a_row_is_only_in_the_rows_own_refusal(sink, url):
    sink.open(ITEMS)
    put(sink, ITEMS, [Item(id="secret", count=1)])
    by_hand(
        url,
        "CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'not %', OLD.id; END$$",
        "CREATE TRIGGER no BEFORE UPDATE OR DELETE ON items FOR EACH ROW EXECUTE FUNCTION no()",
    )
    with pytest.raises(RowsRefused, match="not secret"):
        put(sink, ITEMS, [Item(id="secret", count=2)])
    with pytest.raises(SinkError, match=r"function no\(\).*P0001") as raised:
        put(sink, ITEMS, [], deletes=[("secret",)])
    assert "secret" not in str(raised.value)
