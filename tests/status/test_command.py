"""`pipeline status`, on a real broker and real workers."""

import json
import shutil
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer

from pipeline.metrics import Metrics
from pipeline.ops.status import following
from pipeline.ops.status.health import HealthReporter
from pipeline.ops.status.lag import EXACT_UP_TO
from pipeline.ops.status.survey import open_survey
from pipeline.runtime.deploy import deploy
from tests.faults.crew import Crew
from tests.faults.small import CLICKS, TALLY, Event, click, publish
from tests.servers.waiting import wait_for
from tests.status.samples import ROLLED, WIDE
from tests.workers import Deployment


def survey_of(deployment):
    return closing(open_survey(deployment.plan, deployment.settings))


def until(worker, survey, condition, **options):
    """The first report that meets the condition."""
    reports = []

    def met():
        reports[:] = [survey.look(**options)]
        return condition(reports[0])

    try:
        worker.wait_for(met)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{reports}") from None
    return reports[0]


def lags(report):
    return {part.name: part.lag for part in report.parts if part.lag}


def clicked(deployment, *by_partition):
    with deployment.publisher() as publisher:
        for partition, times in enumerate(by_partition):
            for seconds in times:
                publisher.append("clicks", click(seconds), partition=partition)


def test_it_answers_with_no_worker_up_and_exits_0_only_once_results_are_current(deployment):
    tally = deployment(TALLY)
    publish(tally, [*range(10), Event(id=10, amount=-1)])
    tally.catch_up()
    publish(tally, range(20, 27))

    done = tally.command("status", check=False)
    assert done.returncode == 3
    assert done.stdout.startswith("STOPPED: No worker is up. Waiting: 7 records, the oldest for ")
    assert "Open dead letters: 1. Late: 0." in done.stdout
    report = json.loads(tally.command("status", "--format", "json", check=False).stdout)
    assert (report["format"], report["verdict"], report["workers"]) == (1, "stopped", 0)
    assert [(p["name"], p["kind"], p["inputs"], p["lag"]) for p in report["parts"]] == [
        ("source.events", "source", [], 7),
        ("totals", "stage", ["source.events"], 0),
        ("sink.totals", "sink", ["totals"], 0),
        ("sink.events", "sink", ["source.events"], 0),
    ]
    assert report["parts"][0]["state_bytes"] > 0

    worker = tally.start()
    with survey_of(tally) as survey:
        until(
            worker,
            survey,
            lambda report: report.summary == "All input has been processed. Open dead letters: 1.",
        )
    lines = tally.command("status", "--each-partition").stdout.splitlines()
    assert lines[0].startswith("CURRENT: ")
    assert sum(line.startswith("  [") for line in lines) == 8


def test_markers_and_aborted_records_are_not_lag_and_an_open_transaction_is_named(deployment, kafka, prefix):
    tally = deployment(TALLY, partitions=1)
    tally.catch_up()
    producer, topic = Producer({"bootstrap.servers": kafka, "transactional.id": prefix}), f"{prefix}events"
    producer.list_topics(topic, 60)
    producer.init_transactions(60)

    def send(count, end=None):
        producer.begin_transaction()
        for _ in range(count):
            producer.produce(topic, b"not a change", partition=0)
        producer.flush(60)
        if end:
            end(60)

    with survey_of(tally) as survey:
        send(5, producer.abort_transaction)
        assert lags(survey.look()) == {}
        for _ in range(3):
            send(1, producer.commit_transaction)
        wait_for(lambda: tally.cluster.offsets([(topic, 0)], "stable") == {(topic, 0): 12})
        assert lags(survey.look()) == {"source.events": 3}

        send(1)
        worker = tally.start()
        report = until(worker, survey, lambda r: r.dead_letters.count == 3 and not lags(r), within=0)
        assert report.verdict == "behind"
        assert f"a transaction that has been open on {topic}[0]" in report.summary
        producer.abort_transaction(60)
        until(worker, survey, lambda report: report.verdict == "current", within=0)


def test_a_long_backlog_is_counted_by_offsets_and_a_worker_that_hangs_is_behind(deployment):
    tally = deployment(TALLY, partitions=1, kafka={"session.timeout.ms": "120000"})
    worker = tally.start().wait_until_ready()
    with survey_of(tally) as survey:
        until(worker, survey, lambda r: r.verdict == "current" and r.parts[1].partitions[0].committed_at)
        worker.pause()
        publish(tally, range(3 * EXACT_UP_TO))
        report = until(worker, survey, lambda report: report.verdict == "behind", within=0)
        assert report.summary.startswith("source.events is 3,000 records behind. The oldest, on ")
        assert [part.verdict for part in report.parts] == ["behind", "waiting", "waiting", "waiting"]
        assert survey.look(within=3_600).verdict == "current"


def test_what_is_rejected_during_a_look_is_counted_with_the_positions_that_passed_it(deployment, monkeypatch):
    tally = deployment(TALLY, partitions=1)
    tally.catch_up()
    publish(tally, [Event(id=1, amount=-1)])
    with survey_of(tally) as survey:
        measure = survey._measure
        monkeypatch.setattr(survey, "_measure", lambda *facts: (tally.catch_up(), measure(*facts))[1])
        report = survey.look()
    assert (lags(report), report.dead_letters.count) == ({}, 1)


def test_a_window_is_traced_through_two_stages_to_the_silent_partition(deployment, prefix):
    rolled = deployment(ROLLED)
    clicked(rolled, [10, 7_300], [10, 130, 5])
    worker = rolled.start().wait_until_ready()
    with survey_of(rolled) as survey:
        report = until(worker, survey, lambda r: len(r.findings) == 2 and r.verdict == "held", within=0)
        assert report.summary == f"Windows of minutes are held back by {prefix}clicks[1], which is silent."
        assert [(each.held_by.topic, each.held_by.partition) for each in report.windows] == [
            (f"{prefix}clicks", 1)
        ] * 2
        source = report.parts[0]
        assert source.watermark == source.horizon == report.windows[0].out_until == click(130).at
        assert report.late.count == 1

        said = rolled.command(
            "status", "--window", "2024-01-01T00:01:30", "--within", "0s", check=False
        ).stdout
        assert "ends at 2024-01-01T00:02:00Z, and the horizon has passed that." in said
        assert f"ends at 2024-01-01T01:00:00Z, and waits for {prefix}clicks[1], whose watermark is" in said
        assert f"Late: 1. (`pipeline dlq list {ROLLED} --late`)" in said
        assert "with idle_after=None it never counts as idle" in said
        assert rolled.rows("hours") == []

        clicked(rolled, [], [7_301])
        until(
            worker,
            survey,
            lambda r: r.verdict == "current" and r.windows[1].out_until > click(3_600).at,
            within=0,
        )
        worker.wait_for(lambda: rolled.rows("hours"))


def test_an_empty_partition_holds_windows_back_until_it_is_idle(deployment, prefix):
    clicks = deployment(CLICKS)
    clicked(clicks, [10, 130], [])
    clicks.catch_up()
    with survey_of(clicks) as survey:
        [windows] = survey.look().windows
        assert windows.text.startswith(
            f"No window has come out. They wait for {prefix}clicks[1], which has had no"
        )
    other = deployment(CLICKS, prefix=f"{prefix}idle.")
    clicked(other, [10, 130], [])
    worker = other.start(env={"SMALL_IDLE": "1s"}).wait_until_ready()
    with survey_of(other) as survey:
        report = until(
            worker, survey, lambda r: "the wall clock" in r.windows[0].text and r.windows[0].out_until
        )
        assert report.windows[0].held_by is None


def test_a_halt_is_the_verdict_after_its_worker_has_gone_and_so_is_a_deleted_topic(deployment, prefix):
    tally = deployment(TALLY, partitions=1, max_failures=2)
    publish(tally, [Event(id=id, amount=-1) for id in range(5)])
    tally.command("run", "--until-caught-up", check=False)
    first, second, *_ = tally.command("status", check=False).stdout.splitlines()
    assert first.startswith(f"HALTED: {prefix}events[0] at offset 0: ") and "a negative amount" in first
    assert second.startswith("  also stopped: No worker is up.")
    tally.cluster.delete_topics([f"{prefix}events"])
    assert tally.command("status", check=False).stdout.startswith(
        f"HALTED: Topic {prefix}events has been deleted"
    )


def test_a_restore_shows_while_it_lasts(deployment):
    crew = Crew(tally := deployment(TALLY, partitions=1))
    publish(tally, range(1_000))
    tally.catch_up()
    shutil.rmtree(tally.settings.state_dir)
    crew.tell(None, "slow", "0.01")
    with survey_of(tally) as survey:
        worker = crew.start()
        report = until(
            worker, survey, lambda report: report.summary.startswith("source.events[0] is restoring")
        )
        assert report.verdict == "restoring" and report.parts[0].partitions[0].restore_remaining > 0
        until(worker, survey, lambda report: report.verdict == "current")


def test_a_sink_that_is_down_is_named_with_its_reason(deployment, postgres, postgres_url):
    tally = deployment(TALLY, partitions=1)
    worker = tally.start(env={"SMALL_SINK": postgres_url}).wait_until_ready()
    postgres.kill()
    try:
        publish(tally, range(5))
        with survey_of(tally) as survey:
            report = until(worker, survey, lambda report: report.verdict == "paused" and lags(report))
            assert report.summary.startswith("sink.totals: PostgreSQL")
            assert [part.name for part in report.parts if part.verdict == "paused"] == ["sink.totals"]
            postgres.start()
            until(worker, survey, lambda report: report.verdict == "current" and not lags(report))
    finally:
        postgres.start()


def test_each_workers_trouble_is_shown_though_it_is_out_of_its_group(deployment):
    tally = deployment(TALLY, partitions=1)
    site = deploy(tally.plan, tally.settings)

    def troubled(worker, *reasons):
        engines = [SimpleNamespace(name="stream", not_ready=lambda: reasons)]
        return HealthReporter(site, worker, engines, Metrics())

    def paused():
        return [each.text for each in survey.look().findings if each.verdict == "paused"]

    with survey_of(tally) as survey:
        with troubled("a", "Step one hangs.", "The disk is full."), troubled("b", "Step \udcff is slow."):
            wait_for(lambda: len(paused()) == 2)
            outside = f"No worker is in group {tally.plan.group}."
            assert sorted(paused()) == [
                f"Step \\udcff is slow. {outside}",
                f"Step one hangs. The disk is full. {outside}",
            ]
            verdicts = [part.verdict for part in survey.look().parts]
            assert verdicts == ["paused", "paused", "stopped", "stopped"]
        wait_for(lambda: not paused())


def test_executors_and_archives_have_lag_too(deployment):
    wide = deployment(WIDE, partitions=1)
    publish(wide, range(3))
    wide.catch_up()
    with survey_of(wide) as survey:
        report = survey.look()
        assert [(part.kind, part.inputs, part.lag) for part in report.parts[-2:]] == [
            ("executor", [report.parts[-3].name], 0),
            ("archive", ["source.events"], 0),
        ]
        executor, archive = (part.name for part in report.parts[-2:])
        worker = wide.start()
        publish(wide, [13])
        until(worker, survey, lambda report: lags(report) == {executor: 1, archive: 1})
        assert worker.terminate() == 0
        assert lags(survey.look()) == {executor: 1}


def test_after_a_swap_it_reports_on_the_new_generation(deployment):
    tally = deployment(TALLY, partitions=1)
    publish(tally, range(5))
    tally.catch_up()
    tally.command("backfill")
    assert "Generation 2 is a backfill" in tally.command("status", check=False).stdout
    tally.command("backfill", "--swap", "--yes")
    publish(tally, [5])
    with survey_of(tally) as survey:
        report = survey.look()
    assert (report.generation, lags(report)) == (2, {"source.events": 1})


def test_counts_past_their_limit_say_that_they_are_not_exact(deployment, monkeypatch):
    tally = deployment(TALLY, partitions=1)
    publish(tally, [Event(id=id, amount=-1) for id in range(20)])
    tally.catch_up()
    monkeypatch.setattr(following, "MOST_LETTERS", 6)
    with survey_of(tally) as survey:
        letters = survey.look().dead_letters
    assert 0 < letters.count <= 6 and not letters.exact


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((), "has never run on"),
        (("--window", "soon"), "is not a time"),
        (("--within", "x"), "not a duration"),
    ],
)
def test_a_mistake_is_one_line(deployment, arguments, error):
    done = deployment(TALLY).command("status", *arguments, check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and error in line


def test_a_dead_broker_is_one_line(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        brokers = f"127.0.0.1:{silent.getsockname()[1]}"
        done = Deployment(TALLY, tmp_path, brokers=brokers, connect_timeout=1).command("status", check=False)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"error: Cannot reach Kafka at {brokers}")


def test_a_count_of_state_is_published_and_does_not_end_a_partitions_silence(deployment):
    tally = deployment(TALLY, partitions=1)
    publish(tally, range(10))
    worker = tally.start().wait_until_ready()

    def counted(entries):
        return lambda report: report.operators[0].state_entries == entries

    with survey_of(tally) as survey:
        until(worker, survey, counted(10))
        publish(tally, range(10, 15))
        read = until(worker, survey, lambda report: report.parts[0].lag == 0)
        later = until(worker, survey, counted(15))
    assert later.parts[0].partitions[0].committed_at == read.parts[0].partitions[0].committed_at
