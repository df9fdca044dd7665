"""Readers of real databases and a topology downstream, while a consistent topology is deployed."""

import re
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.epochs import auditor, snapshots
from tests.epochs.auditing import LEDGER, Audit

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def edition(deployment, tmp_path, postgres_url, monkeypatch):
    """Writes the ledger's code with other constants."""
    monkeypatch.setenv("LEDGER_POSTGRES", postgres_url)

    def write(**constants):
        text = LEDGER.read_text()
        for name, value in constants.items():
            text = re.sub(rf"(?m)^{name} = .*", f"{name} = {value!r}", text)
        (path := tmp_path / "ledger.py").write_text(text)
        return deployment(path)

    return write


def test_a_deploy_turns_it_on_and_off(deployment, tmp_path, postgres_url):
    def code(consistent):
        text = Path(snapshots.__file__).read_text().replace("consistent=True", f"consistent={consistent}")
        (path := tmp_path / "small.py").write_text(text)
        return deployment(path, sink=postgres_url, partitions=1)

    def prefix():
        with psycopg.connect(postgres_url) as connection:
            return connection.execute('SELECT topology, "offset" FROM _pipeline_prefix').fetchall()

    with (job := code(False)).publisher() as publisher:
        snapshots.publish(publisher, 10, cents=1)
    job.catch_up()
    said = (job := code(True)).command("deploy", "--yes").stdout
    assert "Route: rebuild" in said and "consistent=True has been added" in said
    assert prefix() == [(job.plan.root, 12)]  # the rows, between the snapshot's begin and end
    worker = job.start().wait_until_ready()
    code(False).command("deploy", "--yes")
    assert (prefix(), len(job.rows("all"))) == ([], 10)
    assert "did not stop" not in worker.log


@pytest.mark.soak
def test_and_does_so_under_traffic(edition, postgres_url):
    ledger = edition(CONSISTENT=False)
    with closing(Audit(ledger, postgres_url)) as audit:
        ledger.start().wait_until_ready()
        with audit.under_way(0.2):
            said = edition().command("deploy", "--yes").stdout
            assert "Route: rebuild" in said and "consistent=True has been added" in said
            audit.await_states()
            edition(CONSISTENT=False).command("deploy", "--yes")
        assert audit.torn() == []
        assert [audit.read(database)[0] for database in audit.seen] == [(), ()]


@pytest.mark.soak
def test_no_edit_tears_a_read_here_or_downstream(edition, deployment, postgres_url):
    ledger, office = edition(), deployment(auditor.__file__)
    with closing(Audit(ledger, postgres_url)) as audit:
        ledger.start().wait_until_ready()
        downstream = office.start().wait_until_ready()
        with audit.under_way(0.2):
            audit.await_states()
            assert "Route: fill" in edition(DEBTORS=True).command("deploy").stdout
            assert all("debtors" in dict(audit.read(database)[1]) for database in audit.seen)
            ledger = edition(DEBTORS=True, SCALE=2)
            assert "Route: rebuild" in ledger.command("deploy", "--yes").stdout
            audit.await_states()
            office.command("deploy", "--rebuild", "--yes")
            audit.await_states()
        ledger.catch_up()
        volume = sum(abs(row["cents"]) for row in ledger.rows("balances"))
        downstream.wait_for(lambda: office.rows("totals")[0]["volume"] == volume, "the last total")
        totals = office.rows("totals.history")
        assert {row["cents"] for row in totals} == {0} and len(totals) > 20
        assert audit.torn(scales=(1, 2)) == [] != audit.torn(scales=(2,))


@pytest.mark.soak
def test_a_swap_brings_its_prefix_along(edition, postgres_url):
    ledger = edition()
    with closing(Audit(ledger, postgres_url)) as audit:
        ledger.catch_up()
        for _ in range(50):
            audit.trade()
        audit.publisher.flush()
        edition(SCALE=2).command("backfill", "--swap", "--yes")
        for database, seen in audit.seen.items():
            seen.add(state := audit.read(database))
            assert len(state[0]) == 4 and sum(offset for *_, offset in state[0]) > 70
        assert audit.torn(scales=(2,)) == []


@pytest.mark.parametrize(
    "switch", ["deploy --rebuild", pytest.param("backfill --swap", marks=pytest.mark.soak)]
)
def test_no_switch_shows_half_a_snapshot(deployment, switch):
    job = deployment(snapshots.__file__, partitions=1)
    with job.publisher() as publisher:
        snapshots.publish(publisher, 10, cents=1)
        job.catch_up()
        worker = job.start()
        snapshots.cut_short(publisher)
        worker.wait_for(lambda: "end of a snapshot" in str(job.committed()), "the snapshot to be begun")
        assert worker.terminate() == 0
        refused = job.command(*switch.split(), "--yes", check=False)
        assert "inside a snapshot" in refused.stderr
        snapshots.publish(publisher, 5, cents=3)
    job.catch_up()
    job.command(*switch.split(), "--yes")
    assert [row["cents"] for row in job.rows("all")] == [3] * 5


def test_a_reset_forgets_the_prefix_of_a_backfill_too(deployment, postgres_url):
    def named():
        with psycopg.connect(postgres_url) as connection:
            return {name for (name,) in connection.execute("SELECT topology FROM _pipeline_prefix")}

    job = deployment(snapshots.__file__, sink=postgres_url, partitions=1)
    with job.publisher() as publisher:
        snapshots.publish(publisher, 3, cents=1)
    job.catch_up()
    job.command("backfill")
    assert named() == {job.plan.root, f"{job.plan.root}__g2"}
    job.command("reset", "--yes")
    assert named() == set()
