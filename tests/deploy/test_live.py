"""Deploys beside running workers, while input flows."""

import json
import re
import threading
from contextlib import closing, contextmanager
from unittest.mock import MagicMock

import psycopg

from pipeline.kafka.members import Members
from pipeline.ops.deploy import job
from pipeline.ops.deploy.outlook import Options
from tests.deploy import head_office
from tests.deploy.conftest import generations
from tests.faults import small
from tests.servers.waiting import wait_for


@contextmanager
def watching(url, orders):
    """Collects the fees that a reader finds in the orders that never change."""
    seen, done = set(), threading.Event()

    def watch():
        with psycopg.connect(url, autocommit=True) as connection:
            while not done.wait(0.01):
                rows = connection.execute("SELECT id, amount FROM charged WHERE id < 0").fetchall()
                seen.add((len(rows), *{amount - orders[id].amount for id, amount in rows}))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def test_edits_go_live_under_their_old_names_and_a_topology_downstream_follows(
    wide_shop, deployment, postgres_url
):
    shop, office = wide_shop, deployment(head_office.__file__)
    code = shop.code()
    shop.trade(code, 300)
    with code.publisher() as publisher:
        for id in range(-12_001, 0, 2):  # more than one slice of the difference
            shop.orders[id] = head_office.Order(
                id=id, customer="old", amount=1, at=next(iter(shop.orders.values())).at
            )
            shop.ever.add(id)
            publisher.upsert("orders", shop.orders[id])
    said = code.command("deploy").stdout
    assert "has never run" in said
    assert "No worker of this code is running" in said
    assert shop.faults(code) == []
    worker, downstream = code.start(), office.start()
    worker.wait_until_ready()

    with shop.trading(code):
        code = shop.code(FEE=5, LARGEST=True)
        said = code.command("deploy", "--dry-run").stdout
        assert "Route: rebuild" in said
        assert "'by_customer' had columns" in said
        assert int(re.search(r"at most ([\d,]+) records", said)[1].replace(",", "")) >= 6_300
        assert generations(code).latest == 1
        with watching(postgres_url, shop.orders) as seen:
            said = code.command("deploy", "--yes").stdout
        assert seen == {(6_001, 0), (6_001, 5)}
        assert re.search(r"table charged: 0 added, 6,\d+ changed, 0 removed, \d+ the same", said), said
        assert re.findall(r"(\d+) added, .* (\d+) removed", said) == [("0", "0")] * 7, said
        assert not re.search(r"(?m)^  ~ .*(customer: \S+|orders: \d+) ->", said), said
        assert "new columns: largest" in said
        assert "store.by_customer version 1 to store.by_customer version 2" in said
        assert "No worker" not in said
        assert "without a command" not in said

        code = shop.code(FEE=5, LARGEST=True, BY_AMOUNT=True)
        assert "Route: fill" in code.command("deploy").stdout
        assert generations(code).live == 2

    worker.wait_for(lambda: shop.faults(code) == [])
    wait_for(lambda: sum(row["orders"] for row in code.rows("by_amount")) == len(shop.orders))
    total = [{"total": sum(shop.charged(code).values())}]
    downstream.wait_for(lambda: office.rows("all") == office.rows("sum") == total)
    assert json.loads(office.command("status", "--format", "json").stdout)["dead_letters"]["count"] == 0
    assert not [
        topic for topic in code.cluster.topics() if topic.startswith(code.settings.prefix + "totals-")
    ]


def test_a_worker_that_came_while_the_deploy_did_the_work_is_seen_through_the_rebalance(
    deployment, monkeypatch
):
    code = deployment(small.PADDED)
    topics = [stage.topic for stage in code.plan.stages.values()]

    def run_worker(*_):
        code.start().wait_until_ready()
        with closing(Members(code.settings, code.plan.group, topics, "deploy")) as members:
            wait_for(lambda: not members.poll() and members.owned)

    monkeypatch.setattr(job, "run_worker", run_worker)
    (deploy := job.Deploy(code.plan, code.settings, Options())).run(MagicMock())
    assert deploy.manned
