"""Sinks that are slow, dead, dropped or restored, and a disk that is full or cleared."""

import errno
import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress

import psycopg
import pytest

from pipeline.ops.dev.ports import free_port
from pipeline.sinks.contract import SinkError
from tests.faults.crew import Crew
from tests.faults.small import TALLY, counted, publish


@pytest.fixture
def running(deployment, postgres_url, monkeypatch):
    """Ten events are counted in PostgreSQL, and listed in SQLite."""
    monkeypatch.setenv("SMALL_SINK", postgres_url)
    crew = Crew(tally := deployment(TALLY))
    publish(tally, range(10))
    worker = crew.start(web_port=free_port())
    crew.wait_until_caught_up()
    return tally, worker


def test_a_slow_or_dead_sink_pauses_only_itself_and_resumes_alone(running, postgres, postgres_url):
    tally, worker = running
    with psycopg.connect(postgres_url) as connection:
        connection.execute("LOCK TABLE totals IN EXCLUSIVE MODE")
        for count in 20, 30:
            publish(tally, range(count))
            worker.wait_for(lambda count=count: len(tally.rows("events")) == count)
        assert counted(tally) == 10
    worker.wait_for(lambda: counted(tally) == 30)

    postgres.kill()
    publish(tally, range(40))
    worker.wait_for(lambda: len(tally.rows("events")) == 40)
    worker.wait_for(lambda: worker.get("/readyz")[1].startswith("sink.totals: PostgreSQL"))
    assert worker.metric("pipeline_halted") == 1
    postgres.start()
    worker.wait_for(lambda: counted(tally) == 40)
    worker.wait_until_ready()


def test_a_table_that_is_dropped_or_restored_is_rebuilt_with_no_new_input(running, postgres_url):
    tally, worker = running

    def whole():
        with suppress(SinkError):  # a table that is known to be short is not read
            return counted(tally) == 20

    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TABLE backup AS SELECT * FROM totals")
        publish(tally, range(20))
        worker.wait_for(lambda: counted(tally) == 20)
        connection.execute("TRUNCATE totals; INSERT INTO totals SELECT * FROM backup")
        worker.wait_for(whole)
        connection.execute("DROP TABLE totals")
        worker.wait_for_log("Rebuilding table .* it was dropped")
        worker.wait_for(whole)


@contextmanager
def filled(folder, _):
    with pytest.raises(OSError) as full:
        (folder / "ballast").write_bytes(bytes(65 << 20))
    assert full.value.errno == errno.ENOSPC
    yield
    (folder / "ballast").unlink()


@contextmanager
def limited(_, worker):
    before = resource.prlimit(worker.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (50_000, before[1]))
    yield
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=["a small file system", "a limit on file size"])
def disk(request, tmp_path):
    """A folder, and a context in which a worker finds it full."""
    (folder := tmp_path / "disk").mkdir()
    if request.param == "a limit on file size":
        if not hasattr(resource, "prlimit"):
            pytest.skip("Only Linux can limit another process.")
        yield folder, limited
        return
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("Mounting a tmpfs needs root on Linux.")
    yield folder, filled
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_stops_work_until_there_is_room_and_loses_nothing(disk, deployment):
    folder, full = disk
    crew = Crew(tally := deployment(TALLY, partitions=1, state_dir=folder))
    publish(tally, range(10))
    worker = crew.start(web_port=free_port())
    crew.wait_until_caught_up()
    with full(folder, worker):
        publish(tally, range(10_000))
        worker.wait_for_log("Nothing is lost, and source.events")
        worker.wait_for(lambda: "Local state in" in worker.get("/readyz")[1])
        publish(tally, range(10_000, 11_000))
    crew.wait_until_caught_up()
    assert counted(tally) == len(tally.rows("events")) == 11_000
    assert "Traceback" not in worker.log


def delete_slot(tally):
    slot = tally.settings.state_dir / tally.plan.name / "slot-0"
    shutil.rmtree(slot.rename(slot.with_name("deleted")))


def test_a_worker_whose_slot_is_deleted_under_it_keeps_others_out_of_it(deployment):
    crew = Crew(tally := deployment(TALLY))
    publish(tally, range(10))
    first = crew.start()
    crew.wait_until_caught_up()
    delete_slot(tally)
    first.wait_for_log("slot-0 was deleted while this worker ran. It has been made again")
    second = crew.start()
    assert second.wait_for_log(r"state in .*(slot-\d+)")[1] == "slot-1"
    second.wait_for(lambda: crew.settled_with(2), "both workers to be in the group")
    publish(tally, range(5_000))
    crew.wait_until_caught_up()
    assert counted(tally) == len(tally.rows("events")) == 5_000
    assert first.terminate() == 0, first.log


def test_a_worker_whose_deleted_slot_another_has_taken_says_so_and_exits(deployment):
    crew = Crew(tally := deployment(TALLY))
    publish(tally, range(10))
    first = crew.start()
    crew.wait_until_caught_up()
    first.pause()
    delete_slot(tally)
    second = crew.start()
    assert second.wait_for_log(r"state in .*(slot-\d+)")[1] == "slot-0"
    first.resume()
    assert first.wait() == 1
    assert "another worker now uses it" in first.log and "Traceback" not in first.log
    assert crew.start().wait_for_log(r"state in .*(slot-\d+)")[1] == "slot-1"
    publish(tally, range(5_000))
    crew.wait_until_caught_up()
    assert counted(tally) == len(tally.rows("events")) == 5_000
