"""Ops into real targets, with no Kafka between."""

from contextlib import closing

import pytest

from pipeline.keyspace import KeyspaceError
from pipeline.keyspace.errors import Unreachable
from tests.keyspace.contents import connect, contents, differences
from tests.keyspace.local import LocalCapture, LocalMirror
from tests.servers.waiting import wait_for

WRITES = ["SET s v", "HSET h a 1", "SADD t a", "ZADD z 1 a", "RPUSH l a b", "XADD x 50-0 f v", "SETBIT b 9 1"]
KEYS = [write.split()[1] for write in WRITES]


@pytest.fixture
def capture(kvrocks, tmp_path):
    return LocalCapture(kvrocks, tmp_path)


@pytest.fixture
def mirror(target_url, tmp_path):
    with closing(LocalMirror(target_url, tmp_path)) as mirror:
        yield mirror


def test_a_key_that_the_target_expired_comes_back_whole_with_its_renewal(
    capture, mirror, kvrocks, source, target_url
):
    target = connect(target_url)
    for write in WRITES:
        source(*write.split())
    mirror.apply(capture.catch_up())
    for key in KEYS:
        source("PEXPIRE", key, 1_500)
    source("HSET", "h", "b", 2)
    source("LSET", "l", 1, "c")
    for key in KEYS:
        assert source("PEXPIRE", key, 10**8) if key < "t" else source("PERSIST", key)
    ops = capture.catch_up()
    mirror.apply(ops[: len(KEYS)])
    wait_for(lambda: not contents(target))
    for op in ops[len(KEYS) :]:
        mirror.apply([op])
    assert differences(kvrocks.client(), target) == {} and len(contents(target)) == len(KEYS)


def test_a_deadline_that_passes_while_the_commands_are_on_their_way_loses_nothing(
    capture, mirror, kvrocks, source, target_url, monkeypatch
):
    target = connect(target_url)
    source("HSET", "h", "a", 1)
    mirror.apply(capture.catch_up())
    source("PEXPIRE", "h", 1_000)
    source("PERSIST", "h")
    expiry, renewal = capture.catch_up()
    mirror.apply([expiry])
    wait_for(lambda: not contents(target))
    earlier, now = [expiry.number - 60_000], mirror.target.now
    monkeypatch.setattr(mirror.target, "now", lambda: earlier.pop() if earlier else now())
    mirror.apply([renewal])
    assert contents(target) == contents(kvrocks.client()) != {}


def test_entries_can_leave_a_stream_from_anywhere(capture, mirror, kvrocks, source, target_url, caplog):
    for id in range(100, 107):
        source("XADD", "x", id, "f", "v")
    for ids in [100, 101], [103], [106], [102, 104, 105]:
        mirror.apply(capture.catch_up())
        for id in ids:
            source("XDEL", "x", id)
        mirror.apply(capture.catch_up())
        assert differences(kvrocks.client(), connect(target_url)) == {}
    assert "not as expected" not in caplog.text


def test_a_key_that_someone_spoiled_is_written_again_and_reported(
    capture, mirror, kvrocks, source, target_url, caplog
):
    source("HSET", "h", "a", 1)
    mirror.apply(capture.catch_up())
    connect(target_url).set("h", "spoiled")
    source("HSET", "h", "b", 2)
    mirror.apply(capture.catch_up())
    assert differences(kvrocks.client(), connect(target_url)) == {}
    assert "'h' was not as expected" in caplog.text


def test_a_mirror_that_is_replaced_just_before_its_exec_writes_nothing(
    capture, mirror, source, target_url, monkeypatch
):
    source("RPUSH", "l", "a")
    check = mirror.target.check

    def lose_the_race():
        check()
        connect(target_url).set("_pipeline:mirror", "another's")

    monkeypatch.setattr(mirror.target, "check", lose_the_race)
    with pytest.raises(Unreachable, match="changed the mirror's position"):
        mirror.apply(capture.catch_up())
    assert contents(connect(target_url)) == {}


def test_json_stays_json_on_a_target_that_has_it(capture, source, start_kvrocks, tmp_path):
    target = start_kvrocks()
    source("JSON.SET", "j", "$", '{"a":1}')
    with closing(LocalMirror(target.url, tmp_path)) as mirror:
        mirror.apply(capture.catch_up())
    assert target.client().execute_command("JSON.GET", "j", "$.a") == b"[1]"


def test_a_target_that_is_full_is_waited_for(capture, source, redis_url, tmp_path):
    source("SET", "k", 1)
    target = connect(redis_url)
    with closing(LocalMirror(redis_url, tmp_path)) as mirror:
        target.config_set("maxmemory", 1)
        try:
            with pytest.raises(KeyspaceError, match="OOM") as caught:
                mirror.apply(capture.catch_up())
        finally:
            target.config_set("maxmemory", 0)
    assert caught.type is Unreachable and target.dbsize() == 0
