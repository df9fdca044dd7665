import asyncio
import sys
from datetime import timedelta
from itertools import pairwise

import pytest

from pipeline import (
    Append,
    CommandOutcome,
    CommandRejected,
    Count,
    DefinitionError,
    PartitionHalted,
    Topology,
    record,
)
from pipeline.commands import dispatch, memory
from pipeline.plan.planner import Plan
from pipeline.testing import Driver
from tests.commands.samples import NOW, Mail, Ping, endings, handling


def fail(command):
    raise ConnectionError("no route")


def test_a_handler_gets_the_command_and_its_context():
    seen = []
    driver = handling(lambda mail, context: seen.append((mail, context)))
    driver.send("jobs", Mail(to="a"), id="1", tags={"trace": "x"}, ttl="1h")
    assert endings(driver) == [("1", "succeeded", 1)]
    [(mail, context)] = seen
    assert (mail, context.id, context.attempt, context.tags) == (Mail(to="a"), "1", 1, {"trace": "x"})
    assert context.expires_at == NOW + timedelta(hours=1)
    assert driver.outcomes("jobs")[0].tags == {"trace": "x"}


def test_types_share_a_topic_and_may_share_an_id():
    topology, seen = Topology("post"), []
    topology.command("jobs", Mail)(seen.append)

    @topology.command("jobs", Ping)
    async def ping(command, *, context):
        await asyncio.sleep(0)
        seen.append(context.id)

    driver = Driver(topology)
    driver.send("jobs", Mail(to="a"), id="1")
    driver.send("jobs", Ping(), id="1")
    driver.flush()
    assert seen == [Mail(to="a"), "1"]
    assert driver.commands("jobs") == [Mail(to="a"), Ping()]


def test_retries_back_off_across_crashes_and_end_in_a_dead_letter_that_can_be_redriven():
    times, broken = [], [True]

    def handle(mail, context):
        times.append((context.attempt, (driver.now - NOW).total_seconds()))
        if broken:
            fail(mail)

    driver = handling(handle, retries=4, backoff="10s", max_backoff="40s")
    driver.send("jobs", Mail(to="a"), id="1")
    for _ in range(30):
        driver.advance("4s")
        driver.crash()
    assert [attempt for attempt, _ in times] == [1, 2, 3, 4, 5]
    pauses = [later - earlier for (_, earlier), (_, later) in pairwise(times)]
    assert all(full / 2 <= pause < full for pause, full in zip(pauses, (10, 20, 40, 40), strict=True))
    assert endings(driver) == [("1", "failed", 5)]
    [letter] = driver.dead_letters()
    assert (letter.error, letter.row) == ("ConnectionError: no route", '{"to":"a","text":""}')
    broken.clear()
    driver.redrive()
    assert endings(driver)[1:] == [("1", "succeeded", 1)]
    assert driver.dead_letters() == []


def test_a_retrying_command_holds_up_its_own_key_and_no_other():
    seen = []

    def handle(mail, context):
        if mail.text == "first" and context.attempt == 1:
            fail(mail)
        seen.append(mail.text)

    driver = handling(handle, concurrency=1)
    for to, text in ("a", "first"), ("a", "second"), ("b", "other"):
        driver.send("jobs", Mail(to=to, text=text))
    driver.flush()
    assert seen == ["other"]
    driver.crash()
    driver.advance("1s")
    assert seen == ["other", "first", "second"]


@pytest.mark.parametrize("delivery", ["at_least_once", "at_most_once"])
def test_an_id_that_has_run_is_a_duplicate_even_under_a_new_version(delivery):
    seen = []
    driver = handling(seen.append, Ping, partitions=4)
    for number in range(6):
        driver.send("jobs", Ping(number=number), id="1", delivery=delivery)
    newer = Topology("post", version=2)
    newer.command("jobs", Ping)(seen.append)
    driver.redeploy(newer)
    driver.send("jobs", Ping(number=9), id="1", delivery=delivery)
    assert [status for _, status, _ in endings(driver)] == ["succeeded"] + ["duplicate"] * 6
    assert seen == [Ping(number=0)]


def test_a_repeat_runs_if_its_original_failed():
    def handle(mail):
        if mail.to == "a":
            raise CommandRejected("no such mailbox")

    driver = handling(handle)
    driver.send("jobs", Mail(to="a"), id="1")
    driver.send("jobs", Mail(to="b"), id="1")
    assert endings(driver) == [("1", "failed", 1), ("1", "succeeded", 1)]


def test_the_ttl_is_checked_before_every_attempt():
    times = []
    driver = handling(lambda mail: times.append(driver.now) or fail(mail), retries=99, backoff="4s")
    driver.send("jobs", Mail(to="a"), id="retried", ttl="13s")
    driver.send("jobs", Mail(to="a"), id="behind", ttl="5s", delivery="at_most_once")
    driver.advance("14s")
    assert endings(driver) == [("retried", "expired", len(times)), ("behind", "expired", 0)]
    assert len(times) > 1 and max(times) <= NOW + timedelta(seconds=13)
    assert driver.dead_letters() == []


def test_an_at_most_once_command_is_neither_retried_nor_redriven():
    calls = []
    driver = handling(lambda mail: calls.append(mail) or sys.exit(1))
    driver.send("jobs", Mail(to="a"), id="1", delivery="at_most_once")
    driver.advance("1h")
    driver.redrive()
    driver.send("jobs", Mail(to="a"), id="1", delivery="at_most_once")
    assert endings(driver) == [("1", "failed", 1), ("1", "duplicate", 0)]
    assert len(calls) == 1
    assert "new id" in driver.dead_letters()[0].note


@pytest.mark.parametrize("ran", [False, True])
def test_a_crash_after_the_claim_is_unknown_and_never_a_second_run(ran):
    calls = []
    driver = handling(calls.append)
    driver.send("jobs", Mail(to="a"), id="1", delivery="at_most_once")
    machine = driver._machine
    [task] = machine.tasks.values()
    machine.feed(task)
    machine.executors.work(task)
    assert calls == []
    machine.commit(task)
    if ran:
        machine.executors.work(task)
    machine.restart()
    assert endings(driver) == [("1", "unknown", 1)]
    assert len(calls) == ran


def test_a_crash_before_the_claim_commits_loses_nothing():
    calls = []
    driver = handling(calls.append)
    driver.send("jobs", Mail(to="a"), id="1", delivery="at_most_once")
    machine = driver._machine
    [task] = machine.tasks.values()
    machine.feed(task)
    machine.executors.work(task)
    machine.restart()
    assert (endings(driver), len(calls)) == ([("1", "succeeded", 1)], 1)


@pytest.mark.parametrize(("delivery", "status"), [("at_least_once", "failed"), ("at_most_once", "unknown")])
def test_a_handler_past_its_timeout_is_given_up(delivery, status):
    async def hang(mail):
        await asyncio.Event().wait()

    driver = handling(hang, timeout="20ms", retries=0)
    driver.send("jobs", Mail(to="a"), id="1", delivery=delivery)
    [outcome] = driver.outcomes("jobs")
    assert (outcome.status, outcome.error) == (
        status,
        "The handler did not finish within its timeout of 20ms.",
    )


def test_a_type_with_no_handler_is_reported_and_runs_once_it_has_one():
    seen = []
    driver = handling(seen.append)
    driver.send("jobs", Ping(), id="1", delivery="at_most_once")
    [outcome] = driver.outcomes("jobs")
    assert (outcome.id, outcome.type, outcome.status) == ("1", "test.Ping", "failed")
    assert "'test.Ping' is not among those known: test.Mail" in outcome.error
    mended = Topology("post")
    mended.command("jobs", Ping)(seen.append)
    driver.redeploy(mended)
    driver.redrive()
    assert seen == [Ping()]


@pytest.mark.parametrize(
    "value", [None, b"", b"\xc3\x01junk", b"{}", b"{" * 100_000, b"x" * (4 << 20)], ids=range(6)
)
def test_a_record_that_is_no_command_has_an_outcome_and_stops_nothing(value):
    driver = handling(lambda mail: None)
    driver.raw("jobs", value)
    driver.send("jobs", Mail(to="a"), id="1")
    assert endings(driver) == [("", "failed", 0), ("1", "succeeded", 1)]
    assert [letter.offset for letter in driver.dead_letters()] == [0]


def test_a_version_that_cannot_be_read_halts_after_the_commands_before_it():
    @record("test.Mail", version=2, partition_by="address")
    class Newer:
        address: str

    seen = []
    driver = handling(seen.append)
    driver.send("jobs", Mail(to="a"))
    driver.send("jobs", Newer(address="b"))
    with pytest.raises(PartitionHalted, match="Deploy the newer type"):
        driver.flush()
    assert seen == [Mail(to="a")]


def test_ids_are_forgotten_by_age_and_by_number(monkeypatch):
    monkeypatch.setattr(memory, "MOST", 3)
    driver = handling(lambda ping: None, Ping)

    def status(id):
        driver.send("jobs", Ping(), id=id)
        return endings(driver)[-1][1]

    assert {status(id) for id in "abcd"} == {"succeeded"}
    driver.crash()
    assert (status("b"), status("a")) == ("duplicate", "succeeded")
    driver.advance("7d")
    assert status("d") == "duplicate"
    driver.advance("1s")
    [task] = driver._machine.tasks.values()
    assert len(task.store.backend.entries) == 3  # its position, its topic and the memory's bounds
    assert status("d") == "succeeded"


def test_a_full_queue_stops_the_reading_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_QUEUED", 5)
    seen = []
    driver = handling(lambda mail: fail(mail) if driver.now == NOW else seen.append(int(mail.text)))
    for number in range(20):
        driver.send("jobs", Mail(to="a", text=str(number)))
        driver.flush()
    [task] = driver._machine.tasks.values()
    assert task.dispatch.queued == 5
    driver.advance("1s")
    assert seen == list(range(20))


def test_a_topology_reads_its_own_outcomes():
    topology = Topology("post")
    topology.command("jobs", Ping, retries=0)(lambda ping: 1 / ping.number)
    outcomes = topology.source("jobs.outcomes", CommandOutcome, merge=Append())
    outcomes.aggregate("tally", by="status", count=Count()).materialize("endings")
    driver = Driver(topology, partitions=3)
    for number in range(4):
        driver.send("jobs", Ping(number=number))
    assert {row["status"]: row["count"] for row in driver.rows("endings")} == {"failed": 1, "succeeded": 3}


def test_the_stored_queue_is_of_a_fixed_format():
    driver = handling(fail, backoff="1s")
    driver.send("jobs", Mail(to="a"), id="1")
    driver.send("jobs", Mail(to="b"), id="2", delivery="at_most_once")
    driver.flush()
    [task] = driver._machine.tasks.values()
    stored = {key.hex(): value.hex() for key, value in task.store.backend.entries.items() if key >= b"\x60"}
    assert stored == {
        "610000000000000001": "9800c40161c434c30131a586cadf6ff3ac12746573742e4d61696c02023180c0c99de7d88b0680"
        "c0c99de7d88b060c64726976657200000002610001cf0006176339e33dfcc2c2b9436f6e6e656374696f6e4572726f723a"
        "206e6f20726f757465",
        "6275fb7cc156af1e3854aae32c673dbf1d": "01",
        "630000000000000000": "8006176339d9300075fb7cc156af1e3854aae32c673dbf1d",
        "64": "920001",
        "65636f6d6d616e64732e6a6f62733a303a31": "01",
        "66": "2d",
    }


def generator(mail):
    yield


@pytest.mark.parametrize(
    ("function", "rules", "message"),
    [
        (lambda: None, {}, r"it takes \(\)"),
        (lambda a, b, c: None, {}, "command, context"),
        (generator, {}, "plain or async function"),
        (fail, {"retries": -1}, "`retries`"),
        (fail, {"concurrency": 0}, "`concurrency`"),
        (fail, {"timeout": 5}, "not a duration"),
        (fail, {"iglu": "slack/send"}, "`iglu`"),
    ],
)
def test_a_wrong_handler_is_refused_when_it_is_declared(function, rules, message):
    with pytest.raises(DefinitionError, match=message):
        Topology("post").command("jobs", Mail, **rules)(function)


def test_a_type_has_one_handler_and_a_topic_one_kind_of_record():
    topology = Topology("post")
    topology.command("jobs", Mail)(fail)
    with pytest.raises(DefinitionError, match="already has a handler"):
        topology.command("jobs", Mail)(fail)
    topology.source("jobs", Mail).materialize("mail")
    with pytest.raises(DefinitionError, match="both commands and rows"):
        Plan(topology)


def test_an_error_that_cannot_be_printed_is_a_failure_like_any_other():
    class Unprintable(Exception):
        def __str__(self):
            return self.reason

    def handler(command):
        raise Unprintable

    driver = handling(handler, retries=0)
    driver.send("jobs", Mail(to="a"))
    [outcome] = driver.outcomes("jobs")
    assert outcome.status == "failed" and outcome.error.startswith("Unprintable")


def test_an_optional_parameter_gets_the_context_only_if_it_is_named_for_it():
    seen = []
    for handler in (
        lambda command, context=None: seen.append(context.id),
        lambda command, ctx=None: seen.append(ctx.id),
        lambda command, *, ctx: seen.append(ctx.id),
        lambda command, other="kept": seen.append(other),
    ):
        driver = handling(handler)
        driver.send("jobs", Mail(to="a"), id="1")
        driver.flush()
    assert seen == ["1", "1", "1", "kept"]
