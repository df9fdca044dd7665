import pytest
import redis

from pipeline.sinks import Fenced, RowsRefused, SinkError, SinkUnavailable
from tests.sinks.samples import ALL_KINDS, EVERYTHING, ITEMS, Item, at, by_hand, counts, items, put

pytestmark = pytest.mark.parametrize("url", ["redis"], indirect=True)

GOLDEN = {
    "format": "1",
    "owner": "topic/1",
    "layout": '{"columns":[{"name":"id","kind":"str"},{"name":"count","kind":"int","nullable":true}],'
    '"key":["id"]}',
    "epoch": "0123456789abcdef",
    "rows": "1",
    "partitions": "1",
}


@pytest.fixture
def client(url):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        yield client
        client.config_set("maxmemory", 0)
        client.config_set("maxmemory-policy", "noeviction")
        client.acl_deluser("limited")


def test_format_1_is_written(sink, client):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    assert client.hgetall("_pipeline:items:table") | {"epoch": GOLDEN["epoch"]} == GOLDEN
    assert client.hgetall("_pipeline:items:positions") == {"0": "1 1700000000000001"}
    assert client.smembers("_pipeline:items:rows") == {"a"}
    assert client.hgetall("items:a") == {"id": "a", "count": "1"}
    assert client.dbsize() == 4


def test_format_1_is_read(sink, client):
    client.hset("_pipeline:items:table", mapping=GOLDEN)
    client.hset("_pipeline:items:positions", "0", "1 1700000000000001")
    client.sadd("_pipeline:items:rows", "a")
    client.hset("items:a", mapping={"id": "a", "count": "1"})
    assert (sink.open(ITEMS), counts(sink)) == ({0: at(1)}, {"a": 1})


def test_a_row_is_a_readable_hash_under_a_readable_key(sink, client):
    sink.open(ALL_KINDS)
    put(sink, ALL_KINDS, [EVERYTHING])
    assert client.hgetall("everything:s:2024-05-01T12:30:00.000000Z") == {
        "flag": "true",
        "number": "9223372036854775807",
        "ratio": "0.1",
        "text": "naïve 🚀",
        "data": "00ff",
        "price": "1234567890123456789012345678.90",
        "at": "2024-05-01T12:30:00.000000Z",
        "day": "2024-05-01",
        "clock": "01:02:03.000000",
        "id": "00000000-0000-0000-0000-000000000001",
        "colour": "red",
        "size": "s",
        "parts": '[{"price":"1.50","at":"2024-05-01T12:30:00.000000Z","weight":"Infinity"}]',
        "labels": '{"big":1e300,"none":null}',
        "either": '{"data":"01","colour":"blue"}',
    }


def test_someone_elses_key_is_neither_overwritten_nor_deleted(sink, client):
    sink.open(ITEMS)
    client.set("items:b", "theirs")
    with pytest.raises(RowsRefused) as refused:
        put(sink, ITEMS, items(a=2**63, b=1, c=1))
    assert list(refused.value.reasons) == [0, 1]
    put(sink, ITEMS, items(c=1), [("a",), ("b",)])
    sink.clear(ITEMS)
    assert client.get("items:b") == "theirs"


def test_one_lost_row_among_thousands_is_noticed_at_open(sink, url):
    sink.open(ITEMS)
    put(sink, ITEMS, [Item(id=str(n)) for n in range(5_000)])
    by_hand(url, "DEL items:1234")
    assert sink.open(ITEMS) == {}
    assert by_hand(url, "KEYS items:*") == []


def test_a_flushed_database_fences_the_writer(sink, url):
    sink.open(ITEMS)
    by_hand(url, "FLUSHDB")
    with pytest.raises(Fenced):
        put(sink, ITEMS, items(a=1))
    assert by_hand(url, "DBSIZE") == 0


def test_a_script_that_fails_halfway_leads_to_a_rebuild(connect, url, client, caplog):
    by_hand(url, "ACL SETUSER limited on >hunter2 +@all ~_pipeline:* ~items:*")
    limited, sink = connect(url.replace("//", "//limited:hunter2@")), connect()
    limited.open(ITEMS)
    put(limited, ITEMS, items(a=1))
    by_hand(url, "ACL SETUSER limited -sadd")
    with pytest.raises(SinkError, match="permissions"):
        put(limited, ITEMS, items(a=2, b=2))
    assert (sink.open(ITEMS), counts(sink)) == ({}, {})
    assert "failed halfway" in caplog.text


def test_a_full_server_is_unavailable_and_unchanged(sink, client):
    sink.open(ITEMS)
    put(sink, ITEMS, items(a=1))
    client.config_set("maxmemory", 1)
    with pytest.raises(SinkUnavailable, match="memory"):
        put(sink, ITEMS, items(b=2), [("a",)])
    client.config_set("maxmemory", 0)
    assert (sink.open(ITEMS), counts(sink)) == ({0: at(1)}, {"a": 1})


def test_a_server_that_would_evict_rows_is_refused(sink, client):
    client.config_set("maxmemory", "1gb")
    client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(SinkError, match="noeviction"):
        sink.open(ITEMS)


def test_a_wrong_password_needs_a_person_and_is_not_shown(connect, url):
    with pytest.raises(SinkError, match="password") as caught:
        connect(url.replace("redis://", "valkey://nobody:hunter2@")).open(ITEMS)
    assert type(caught.value) is SinkError
    assert "hunter2" not in str(caught.value)
