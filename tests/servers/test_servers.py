import os

import psycopg
import pytest
import redis

from tests.servers.postgres import Postgres
from tests.servers.programs import find_program
from tests.servers.redis import Redis
from tests.servers.waiting import wait_for


def test_postgres_keeps_commits_and_loses_open_transactions_through_a_kill(tmp_path):
    with Postgres(tmp_path) as server, psycopg.connect(server.url) as before:
        before.execute("CREATE TABLE t AS SELECT 1 AS n")
        before.commit()
        before.execute("INSERT INTO t VALUES (2)")
        server.kill()
        with pytest.raises(psycopg.OperationalError):
            before.commit()
        with psycopg.connect(server.start().url) as after:
            assert after.execute("SELECT n FROM t").fetchall() == [(1,)]


def test_redis_keeps_writes_through_a_kill(tmp_path):
    with Redis(tmp_path) as server, redis.Redis.from_url(server.url) as client:
        client.set("k", "v")
        pid = server.pid
        server.kill()
        assert server.start().pid != pid
        assert client.get("k") == b"v"


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_gets_empty_databases(postgres_url, redis_url, turn):
    with psycopg.connect(postgres_url) as connection:
        assert connection.execute("SELECT to_regclass('t')").fetchone() == (None,)
        connection.execute("CREATE TABLE t (n int)")
    with redis.Redis.from_url(redis_url) as client:
        assert client.incr("n") == 1


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_server_fails_in_ci_and_skips_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(
        (pytest.fail.Exception, pytest.skip.Exception), match="apt-get install absent"
    ) as raised:
        find_program(["absent-server"], conda="absent", debian="absent")
    assert raised.type is outcome


def test_waiting_returns_the_first_true_value():
    assert wait_for(iter([None, 0, "found"]).__next__) == "found"


def test_waiting_in_vain_says_what_for():
    with pytest.raises(AssertionError, match="for rain"):
        wait_for(lambda: False, timeout=0, what="rain")
