"""How a feed waits out a refusal. Its Kafka clients are stand-ins, and its sink is a real SQLite file."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from pipeline import Topology, backoff
from pipeline.data.messages import RecordBatch
from pipeline.errors import BrokerError
from pipeline.kafka.failures import Denied
from pipeline.plan.planner import Plan
from pipeline.settings import Settings
from pipeline.sinks import Fenced
from pipeline.sinks import feed as module
from pipeline.sinks.tables import latest
from pipeline.testing import Driver
from tests.sinks.samples import ITEMS, Item, by_hand, counts

topology = Topology("fed")
topology.source("items", Item).materialize("items")


class Rig:
    """Partition 0 has a row that the table refuses. Partition 1 is idle."""

    def __init__(self, monkeypatch, url):
        driver = Driver(topology, partitions=1)
        driver.upsert("items", Item(id="bad", count=-1))
        driver.flush()
        projection = Plan(topology, "").projection("items")
        messages = list(latest(driver._machine.log.records(projection.topic)).values())
        self.now, self.unread = 0.0, []
        batches = {
            0: RecordBatch(projection.topic, 0, messages, 1, False),
            1: RecordBatch(projection.topic, 1, [], 0, True),
        }
        self.reader = MagicMock(out_of_range=[])
        self.reader.start = lambda partition, _: self.unread.append(batches[partition[1]])
        self.reader.stop = self.unread.clear
        self.reader.read = lambda *_: [self.unread.pop()] if self.unread else []
        member = MagicMock(owned={(projection.topic, 0), (projection.topic, 1)}, trouble="", poll=set)
        reports = MagicMock(letter=lambda *_: ("letters", 0, b"", b""))
        monkeypatch.setattr(backoff, "time", SimpleNamespace(monotonic=lambda: self.now))
        for name, made in ("Reader", self.reader), ("Membership", member), ("Reports", reports):
            monkeypatch.setattr(module, name, lambda *_, made=made: made)
        self.site = MagicMock(
            settings=Settings(sink=url, max_failures=2), safe_for={projection.topic: 10**15}
        )
        self.site.deployment.history = None
        self.feed = module.Feed(self.site, MagicMock(), MagicMock(), projection)
        by_hand(url, "CREATE TRIGGER no BEFORE INSERT ON items BEGIN SELECT RAISE(ABORT, 'negative'); END")

    def run(self, seconds):
        for _ in range(seconds * 10):
            self.now += 0.1
            for batches in self.feed.poll().values():
                self.feed.handle(batches)


@pytest.fixture
def rig(monkeypatch, sqlite_url):
    rig = Rig(monkeypatch, sqlite_url)
    yield rig
    rig.feed.close(False)


def pauses(caplog):
    return [message for message in caplog.messages if "paused" in message]


def test_a_refused_dead_letter_is_named_once_and_retried_ever_more_slowly(rig, caplog):
    append = rig.site.cluster.append
    append.side_effect = (
        BrokerError(f"Too few replicas, after {n} ms. Bring them back.") for n in range(999)
    )
    rig.run(60)
    assert 12 <= append.call_count <= 30
    assert len(pauses(caplog)) == 1 and "Bring them back" in rig.feed.not_ready()[0]
    append.side_effect = None
    rig.run(6)
    assert rig.feed.not_ready() == [] and counts(rig.feed._sink, ITEMS) == {}


def test_a_missing_acl_needs_a_person(rig):
    rig.site.cluster.append.side_effect = denied = Denied("No Write on topic letters.")
    rig.run(1)
    assert rig.feed.needs_a_person is denied


def test_a_topic_that_cannot_be_read_pauses_the_feed(rig, caplog):
    read = rig.reader.read

    def refuse(*_):
        if rig.unread:
            raise BrokerError("Could not read it.")
        return []

    rig.reader.read = refuse
    rig.run(20)
    assert pauses(caplog) == ["Projection items is paused: Could not read it."]
    rig.reader.read = read
    rig.run(6)
    assert rig.feed.not_ready() == []


def test_a_table_that_fences_every_write_is_reported(rig, caplog):
    rig.feed._sink.write = MagicMock(side_effect=Fenced("It moved."))
    rig.run(1)
    assert pauses(caplog) == []
    rig.run(60)
    assert len(pauses(caplog)) == 1 and "It moved. This keeps happening" in rig.feed.not_ready()[0]


def test_a_run_of_refusals_keeps_the_databases_words_out_of_the_log(rig, caplog):
    rig.site.settings = Settings(max_failures=0)
    rig.feed._writer._reports.letter = MagicMock(return_value=("letters", 0, b"", b""))
    rig.run(20)
    [((letter, _), _)] = rig.feed._writer._reports.letter.call_args_list
    assert (letter.error, letter.status, rig.site.cluster.append.call_count) == ("negative", "refused", 1)
    [pause], [trouble] = pauses(caplog), rig.feed.not_ready()
    assert f"dlq show TOPOLOGY {letter.id}" in pause and "negative" not in caplog.text + trouble
