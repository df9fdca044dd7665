"""One fault at a time, at a chosen step of the commit."""

import re
import signal
from contextlib import closing

import psycopg
import pytest

from pipeline.ops.dev.ports import free_port
from tests.faults.crew import COMMIT_STEPS, MARKET, SINK_STEPS, Crew
from tests.faults.small import CLICKS, TALLY, click, counted, publish
from tests.faults.trade import Trade


@pytest.fixture
def crew(deployment):
    return Crew(deployment(MARKET, kafka={"session.timeout.ms": "4000", "transaction.timeout.ms": "6000"}))


@pytest.fixture
def trade(crew):
    with closing(Trade(crew.deployment)) as trade:
        yield trade


def test_an_abort_takes_back_position_state_and_clock_even_before_any_commit(deployment):
    crew = Crew(clicks := deployment(CLICKS, partitions=1))
    for first in 0, 10:
        with clicks.publisher() as publisher:
            for minute in range(first, first + 10):
                publisher.append("clicks", click(60 * minute))
        worker = crew.start("--until-caught-up")
        crew.strike(worker, "flushed", "refuse")
        assert worker.wait() == 0
        # Had the clock stayed where the aborted batch left it, the batch would be late the second time.
        assert list(clicks.cluster.read(clicks.plan.late)) == []
        assert [row["clicks"] for row in clicks.rows("minutes")] == [1] * (first + 9)


@pytest.mark.parametrize("straggle", ["0", "0.4"])
def test_a_rebalance_between_the_read_and_the_commit_aborts_it_quietly(crew, trade, straggle):
    with trade.flowing():
        first = crew.start()
        first.wait_for(lambda: crew.settled_with(1), "all of its members to join")
        crew.wait_for_work(first)
        crew.strike(first, "staged", "hold")
        held_at = len(first.log)
        crew.tell(None, "straggle", straggle)
        # A held worker lets one generation form. Members that miss it cannot join until that worker goes on.
        second = crew.start()
        second.wait_for(crew.file(second, "joined").exists, "the next generation")
        crew.let_go(first)
        first.wait_for(
            lambda: "INFO The group is sharing out its tasks again" in first.log[held_at:], "the abort"
        )
        second.wait_for(lambda: crew.settled_with(2), "both workers to be in the group")
    crew.wait_until_caught_up()
    assert trade.differences() == {}


def test_one_worker_recovers_from_commits_in_doubt_a_failed_abort_and_an_expired_transaction(crew, trade):
    cluster, changelogs = crew.deployment.cluster, [s.changelog for s in crew.deployment.plan.stages.values()]
    partitions = [(topic, number) for topic in changelogs for number in (0, 1)]
    with trade.flowing():
        worker = crew.start(web_port=free_port())
        crew.strike(worker, "positioned", "timeout")  # the commit has not landed
        crew.strike(worker, "committed", "timeout")  # it has
        crew.strike(worker, "flushed", "refuse-and-fail-to-abort")
        crew.strike(worker, "flushed", "hold")
        ends = cluster.offsets(partitions, "end")
        worker.wait_for(
            lambda: all(at >= ends[each] for each, at in cluster.offsets(partitions, "stable").items()),
            "the broker to abort the transaction",
        )
        crew.let_go(worker)
    crew.wait_until_caught_up()
    assert trade.differences() == {}
    assert worker.metric("pipeline_recoveries_total") >= 4
    # The second timeout is the same trouble as the first, which is said once while it lasts.
    assert worker.log.count("Going back to the last commit") >= 3


def test_kill_9_at_each_step_loses_nothing_and_a_restart_reads_only_the_tail(crew, trade):
    trade.publish(10_000)
    worker = crew.start()
    crew.wait_until_caught_up()
    with trade.flowing(20):
        for step in (*COMMIT_STEPS, *SINK_STEPS):
            crew.strike(worker, step, "kill")
            assert worker.wait() == -signal.SIGKILL
            worker = crew.wait_for_work(crew.start(log_level="debug"))  # which tells of an empty tail too
            worker.wait_for_log(r"Restored source.orders\[0\]")
    crew.wait_until_caught_up()
    assert trade.differences() == {}
    for worker in crew.deployment.workers[1:]:
        records, offset = map(
            int, re.search(r"orders\[0\]: (\d+) records, from offset (\d+)", worker.log).groups()
        )
        assert records < offset / 4


@pytest.mark.parametrize("fencing", [True, False])
def test_a_zombie_changes_nothing_unless_fencing_is_switched_off(crew, trade, fencing):
    zombie = crew.start()
    crew.wait_until_caught_up()
    if not fencing:
        crew.tell(zombie, "unfenced")
    crew.order(zombie, "staged", "pause")
    trade.publish(2_000)
    zombie.wait_for(lambda: crew.obeyed(zombie))
    crew.start()
    crew.wait_until_caught_up()
    assert trade.differences() == {}

    woken_at = len(zombie.log)
    zombie.resume()
    zombie.wait_for(lambda: "given up" in zombie.log[woken_at:], "it to learn that it has lost its tasks")
    if fencing:
        crew.wait_until_caught_up()
        assert trade.differences() == {}
    else:  # It has also wound the group's positions back, so the workers may never seem to catch up.
        zombie.wait_for(trade.differences, "rows that were right to go wrong")


def test_a_zombie_that_wakes_with_old_rows_in_hand_writes_none_to_postgresql(deployment, postgres_url):
    # Its other table is there too. Frozen in the midst of a write, it would hold SQLite's lock for ever.
    tally = deployment(TALLY, partitions=1, sink=postgres_url, kafka={"session.timeout.ms": "4000"})
    crew = Crew(tally)
    publish(tally, range(10))
    zombie = crew.start()
    crew.wait_until_caught_up()
    crew.tell(zombie, "sink", "totals")
    crew.order(zombie, "sink-read", "pause")
    publish(tally, [10])
    zombie.wait_for(lambda: crew.obeyed(zombie))
    publish(tally, range(11, 30))
    crew.start()
    crew.wait_until_caught_up()
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        versions = connection.execute("SELECT xmin::text, events FROM totals").fetchall()
        zombie.resume()
        assert zombie.terminate() == 0  # which waits for the write
        assert connection.execute("SELECT xmin::text, events FROM totals").fetchall() == versions
    assert counted(tally) == 30
