"""Several versions of a topology's code, deployed on one real Kafka."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from msgspec.structs import replace

from pipeline import PlanChanged
from pipeline.plan.rules import RULES
from pipeline.runtime import deploy as deploying
from pipeline.runtime.deploy import deploy
from pipeline.runtime.generations import live_plan
from pipeline.runtime.stored_plan import PLAN, read_plan
from tests.promises.upgrade.half_way import Version
from tests.promises.upgrade.release import installed
from tests.servers.waiting import wait_for
from tests.testing.samples import Order

CODE = """
from pipeline import Count, Sum, Topology
from tests.testing.samples import Order

topology = Topology("shop"{options})
orders = topology.source("orders", Order, start="{start}").filter(lambda row: 100 // row.amount > {least})
pairs = orders.aggregate("pairs", by="group", {columns})
pairs.aggregate("again", by="group", total=Sum("sum")).materialize("again")
pairs.materialize("pairs")
"""


@pytest.fixture
def code(deployment, tmp_path):
    def write(least=0, options="", start="earliest", columns='n=Count(), sum=Sum("amount")'):
        path = tmp_path / f"shop_{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(CODE.format(least=least, options=options, start=start, columns=columns))
        return deployment(path)

    return write


def start(code):
    return deploy(code.plan, code.settings)


def stored(code):
    return read_plan(code.cluster, live_plan(code.cluster, code.plan)).revision


def test_an_old_worker_leaves_a_newer_plan_until_it_is_stored_on_purpose(code, caplog):
    old, new = code(), code(least=1)
    for each in old, new, old:
        start(each)
    assert (stored(old).number, stored(old).digest) == (2, new.plan.digest)
    assert "pipeline plan --store" in caplog.text

    old.command("plan", "--store")
    caplog.clear()
    start(old)
    assert (stored(old).number, stored(old).digest) == (3, old.plan.digest)
    assert [message[:22] for message in caplog.messages] == ["The results are stale."]


def test_an_old_worker_that_read_the_plan_before_it_was_replaced_does_not_put_its_own_back(code, monkeypatch):
    first, old, new, store = code(), code(least=1), code(least=2), deploying._store
    start(first)

    def overtaken(*arguments):
        monkeypatch.setattr(deploying, "_store", store)
        start(old)
        start(new)
        store(*arguments)

    monkeypatch.setattr(deploying, "_store", overtaken)
    start(old)
    assert (stored(old).number, stored(old).digest) == (3, new.plan.digest)


def test_workers_that_start_together_agree(code):
    shop, together = code(start="latest"), Barrier(4)
    plan = shop.plan

    def work(_):
        together.wait()
        return deploy(plan, shop.settings).stored

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [read_plan(shop.cluster, plan)] * 4
    assert sum(message.key() == PLAN.key for message in shop.cluster.read(plan.control)) == 1


def test_a_rule_that_is_switched_off_or_on_moves_nothing(code):
    on, off = code(), code(options=f", disable_rules={RULES}")
    assert set(on.plan.stages) < set(off.plan.stages)
    assert start(on).stored.topics == start(off).stored.topics
    off, on = code(options=f", version=2, disable_rules={RULES}"), code(options=", version=2")
    assert list(start(off).plan.stages) == list(start(on).plan.stages) == list(off.plan.stages)


def test_state_whose_plan_has_been_deleted_is_refused_until_a_reset(code):
    shop = code()
    with shop.publisher() as publisher:
        publisher.upsert("orders", Order(id=1))
    shop.catch_up()
    shop.cluster.delete_topics([shop.plan.control])
    wait_for(lambda: shop.plan.control not in shop.cluster.topics())
    with pytest.raises(PlanChanged, match="has lost the plan that says how to read it"):
        start(shop)
    shop.command("reset", "--yes")
    shop.catch_up()
    assert shop.rows("again") == [{"group": "a", "total": 1}]


def test_the_state_of_a_step_that_the_stored_plan_has_forgotten_is_not_opened(code):
    """The first release dropped a removed step from its plan, and left its topics."""
    shop = code()
    publish(shop, 1)
    shop.catch_up()

    def forget(found):
        topics = {name: topic for name, topic in found.topics.items() if not name.endswith(".state")}
        return replace(found, topics=topics, steps=replace(found.steps, steps={}))

    PLAN.update(shop.cluster, shop.plan.control, shop.plan.worker_prefix, forget)
    with pytest.raises(PlanChanged, match=r"holds the state of a removed step.*pipeline deploy"):
        start(shop)
    shop.command("deploy", "--yes")
    assert live_plan(shop.cluster, shop.plan).generation == 2
    assert shop.rows("again") == [{"group": "a", "total": 1}]


def test_a_worker_that_found_no_plan_follows_one_whose_state_has_been_written_since(code, monkeypatch):
    shop, create = code(), deploying._create

    def overtaken(*arguments):
        monkeypatch.setattr(deploying, "_create", create)
        with shop.publisher() as publisher:
            publisher.upsert("orders", Order(id=1))
        shop.catch_up()
        return create(*arguments)

    monkeypatch.setattr(deploying, "_create", overtaken)
    assert start(shop).stored == read_plan(shop.cluster, shop.plan)


def operators(code, *arguments):
    stages = json.loads(code.command("plan", "--format", "json", *arguments).stdout)["stages"]
    return {each["name"]: each for stage in stages for each in stage["operators"]}


def test_the_plan_shows_each_operator_and_what_it_stores(code):
    shop = code()
    found = operators(shop)
    assert list(found) == [node.name for stage in shop.plan.stages.values() for node in stage.nodes]
    assert found["source.orders/filter"]["state"] == []
    assert found["again"] == {
        "name": "again",
        "kind": "aggregate",
        "does": "by group",
        "warnings": [],
        "shuffle_removed": True,
        "state": [{"holds": "the totals of each group", "grows_with": "groups"}],
    }
    shown = "again (aggregate, with no shuffle) by group keeps the totals of each group: grows with groups"
    assert shown in " ".join(shop.command("plan").stdout.split())


def publish(code, *amounts):
    with code.publisher() as publisher:
        for amount in amounts:
            publisher.upsert("orders", Order(id=amount, amount=amount))


@pytest.mark.timeout(900)
def test_the_releases_generation_keeps_its_shuffles_through_every_tool(code):
    old = code()
    reordered, fixed = code(columns='sum=Sum("amount"), n=Count()'), code(least=-1)
    publish(old, 0, 1, 2, 200)
    Version(old, installed(), {}).command("run", "--until-caught-up")
    assert read_plan(old.cluster, old.plan).format == 1
    assert stored(old).code_id == old.plan.code_id, "the hash by which the record of generations knows code"
    topics = read_plan(old.cluster, old.plan).topics
    assert f"{old.plan.name}.again.shuffle" in topics
    assert not operators(old)["again"]["shuffle_removed"]
    assert operators(old, "--generation", "2")["again"]["shuffle_removed"]
    assert "again" in old.command("status", check=False).stdout
    assert "source.orders/filter" in old.command("dlq list").stdout

    publish(old, 3)
    assert "has changed" not in reordered.catch_up().log
    assert json.loads(reordered.command("query", "pairs", "--format", "json").stdout) == [
        {"group": "a", "n": 3, "sum": 6}
    ]
    assert "0 differ" in reordered.command("verify").stdout

    fixed.command("backfill", "--swap", "--yes")
    assert old.rows("again") == [{"group": "a", "total": 206}]
    assert "again" not in live_plan(old.cluster, fixed.plan).stages
    deploy(live_plan(old.cluster, old.plan), old.settings)
    assert stored(old).digest == fixed.plan.digest

    publish(old, 4)
    reordered.command("backfill", "--restore", "--yes")
    assert old.rows("again") == [{"group": "a", "total": 10}]
    assert read_plan(old.cluster, old.plan).topics == topics
    reordered.command("backfill", "--drop", "--yes")
    assert not [name for name in old.cluster.topics() if name.startswith(f"{old.plan.root}-g2")]
    assert old.cluster.describe(topics).keys() == topics.keys()
