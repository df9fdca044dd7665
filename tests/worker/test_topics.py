"""What a worker does when topics and groups are changed under it."""

import shutil
from datetime import UTC, datetime

import pytest
from confluent_kafka.admin import NewPartitions

from pipeline.kafka.cluster import TopicSpec
from tests.faults.small import TALLY, Event, counted, publish
from tests.servers.waiting import wait_for


@pytest.fixture
def tally(deployment):
    """It has counted ten events, and stopped."""
    tally = deployment(TALLY, partitions=1)
    publish(tally, range(10))
    tally.catch_up()
    return tally


def done(answers):
    for answer in answers.values():
        answer.result()


def refusal(tally):
    result = tally.command("run", "--until-caught-up", check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert counted(tally) == 10
    return result.stderr.splitlines()[-1]


def test_more_partitions_stop_a_running_worker_and_the_next(tally):
    worker = tally.start().wait_until_ready()
    done(tally.cluster._admin.create_partitions([NewPartitions(f"{tally.settings.prefix}events", 2)]))
    worker.wait_for_log("waits for a deploy")
    for said in worker.log, refusal(tally):
        assert "had 1 partitions and now has 2" in said and "pipeline deploy" in said


def test_a_topic_that_was_created_again_is_refused(tally):
    topic = f"{tally.settings.prefix}events"
    done(tally.cluster._admin.delete_topics([topic]))
    wait_for(lambda: not tally.cluster.describe([topic]))
    tally.cluster.ensure([TopicSpec(topic, 1)])
    assert "has been deleted and created again" in refusal(tally)


def test_input_that_was_deleted_unread_halts_its_partition(tally):
    publish(tally, range(10, 20))
    tally.cluster.purge({(f"{tally.settings.prefix}events", 0): 15})
    assert "events[0] at offset 10: the topic no longer holds that offset" in refusal(tally)


def test_a_changelog_that_has_lost_its_last_commit_is_refused(tally):
    changelog = tally.plan.stages["source.events"].changelog
    earlier = list(tally.cluster.read(changelog))
    publish(tally, range(10))
    tally.catch_up()
    for message in earlier:
        tally.cluster.append(changelog, message.key(), message.value(), 0)
    publish(tally, [10])
    assert "has lost records: its state is for offset 10" in refusal(tally)


def test_so_is_one_whose_task_was_handed_all_its_input(tally):
    stage = tally.plan.stages["totals"]
    earlier = list(tally.cluster.read(stage.changelog))
    publish(tally, [Event(id=0, amount=2)])
    tally.catch_up()
    assert tally.cluster.offsets([(stage.topic, 0)], "end") == {(stage.topic, 0): 0}
    for message in earlier:
        tally.cluster.append(stage.changelog, message.key(), message.value(), 0)
    publish(tally, [10])
    assert "has lost records: its state is older than its last commit" in refusal(tally)


@pytest.fixture
def through_kafka(monkeypatch):
    monkeypatch.setenv("SMALL_DISABLED", "local_shuffle")


def test_shuffles_are_purged_and_neither_they_nor_the_groups_offsets_are_needed_again(through_kafka, tally):
    shuffle, cluster = (tally.plan.stages["totals"].topic, 0), tally.cluster
    assert cluster.offsets([shuffle], "start") == cluster.offsets([shuffle], "end") != {shuffle: 0}
    groups = [tally.plan.group, *(projection.group for projection in tally.plan.projections.values())]
    cluster.delete_groups(groups)
    assert tally.committed() == {}
    shutil.rmtree(tally.settings.state_dir / tally.plan.name)
    publish(tally, [10])
    tally.catch_up()
    assert counted(tally) == 11


@pytest.mark.parametrize("at_a_time", [False, True])
def test_start_places_the_first_run_and_no_other(deployment, at_a_time):
    tally = deployment(TALLY)
    publish(tally, range(10))
    last = max(message.timestamp()[1] for message in tally.cluster.read(f"{tally.settings.prefix}events"))
    moment = datetime.fromtimestamp((last + 1.5) / 1_000, UTC)
    wait_for(lambda: datetime.now(UTC) > moment)
    publish(tally, [10])
    env = {"SMALL_START": moment.isoformat() if at_a_time else "latest"}
    tally.catch_up(env=env)
    publish(tally, [11])
    tally.catch_up(env=env)
    assert [row["id"] for row in tally.rows("events")] == [10] * at_a_time + [11]


def test_a_service_called_web_does_not_stop_a_worker(deployment):
    tally = deployment(TALLY, partitions=1)
    publish(tally, [1])
    tally.catch_up(env={"WEB_PORT": "tcp://127.0.0.1:80"})
    assert counted(tally) == 1
