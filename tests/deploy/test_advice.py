"""Each refusal about a change of code, and then what it advises."""

import json
import re
from collections import Counter
from pathlib import Path

import psycopg
import pytest

from pipeline.data.types import record_type
from pipeline.data.wire import CommandDecoder
from pipeline.kafka.schemas import TopicSchemas
from tests.deploy import store
from tests.deploy.conftest import die_after, generations
from tests.deploy.test_kills import REBUILT
from tests.replay.conftest import NOON, Shop
from tests.replay.ledger import Order

soak = pytest.mark.soak


def refusal(code, name, *arguments):
    done = code.command(name, *arguments, check=False)
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr[done.stderr.lower().rindex("error: ") :]


def follow(code, said, *more, choice=0):
    """Runs one of the commands that a message names."""
    name, *arguments = re.findall(r"`pipeline ([^`]+)`", said)[choice].split()
    return code.command(name, *arguments, *more).stdout


def edited(code, old, new):
    text = Path(code.topology).read_text()
    assert old in text
    Path(code.topology).write_text(text.replace(old, new))
    return code


def begun(shop, count=50):
    shop.publish(code := shop.code(), count)
    code.catch_up()
    return code


def test_a_worker_and_a_backfill_both_send_a_topology_with_redis_to_deploy(deployment, tmp_path, redis_url):
    shop = Shop(deployment, tmp_path, {"sink": redis_url})
    begun(shop)
    new = edited(shop.code(), 'total=Sum("amount")', 'total=Sum("2 * amount")')
    said = [refusal(new, "run", "--until-caught-up"), refusal(new, "backfill", "--swap", "--yes")]
    assert all("`pipeline deploy`" in each for each in said)
    follow(new, said[1], "--yes")
    assert new.rows("totals") == [row | {"total": 2 * row["total"]} for row in shop.oracle()]


@soak
@pytest.mark.parametrize("choice", [0, 1], ids=["drop", "swap"])
def test_a_backfill_is_in_the_way(ledger, choice):
    begun(ledger)
    (new := ledger.code(FEE=1)).command("backfill")
    follow(new, refusal(new, "deploy", "--yes"), "--yes", choice=choice)
    new.command("deploy", "--yes")
    assert new.rows("totals") == ledger.oracle(fee=1)


@soak
@pytest.mark.parametrize("fee", [1, 0], ids=["finished", "called off"])
def test_a_deploy_is_in_the_way_of_a_backfill(ledger, fee):
    codes = [begun(ledger), ledger.code(FEE=1)]
    die_after(codes[1], REBUILT)
    follow(codes[fee], refusal(codes[1], "backfill", "--swap", "--yes"), "--yes")
    assert (generations(codes[0]).candidate, codes[0].rows("totals")) == (None, ledger.oracle(fee=fee))


@soak
@pytest.mark.parametrize("choice", [0, 1], ids=["restore", "deploy"])
def test_code_that_a_swap_replaced_comes_back(ledger, choice):
    def code(fee):
        """The two differ only in a class that the function uses."""
        made = edited(ledger.code(), "+ FEE", "+ Fees.EACH")
        return edited(made, "def charge", f"class Fees:\n    EACH = {fee}\n\n\ndef charge")

    ledger.publish(old := code(0), 50)
    old.catch_up()
    code(1).command("backfill", "--swap", "--yes")
    follow(old, refusal(old, "run", "--until-caught-up"), "--yes", choice=choice)
    ledger.publish(old, 20)
    old.catch_up()
    assert old.rows("totals") == ledger.oracle()


@soak
def test_one_refusal_names_all_that_partial_would_accept(ledger):
    old = begun(ledger)
    topic = old.settings.prefix + "totals"
    old.cluster.purge(old.cluster.offsets([(topic, 0), (topic, 1)], "end"))
    old.cluster.delete_topics([old.settings.prefix + "orders"])
    ledger.orders.clear()
    ledger.publish(new := ledger.code(FEE=1), 50)
    said = refusal(new, "deploy", "--yes")
    assert all(words in said for words in (f"{topic} has lost", "orders has been deleted", "--partial"))
    assert f"{topic} has lost" in new.command("deploy", "--yes", "--partial").stderr
    assert new.rows("totals") == ledger.oracle(fee=1)


@soak
def test_a_view_needs_a_removed_column_and_a_constraint_refuses_every_row(deployment, tmp_path, postgres_url):
    shop = Shop(deployment, tmp_path, {"sink": postgres_url, "max_failures": 3})
    old, new = begun(shop), edited(shop.code(FEE=-1_000), "orders=Count(), ", "")
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("CREATE VIEW busy AS SELECT orders FROM totals")
        database.execute("ALTER TABLE totals ADD CONSTRAINT positive CHECK (total >= 0)")
        assert "busy" in refusal(new, "deploy", "--yes")
        database.execute("DROP VIEW busy")
        assert "Mend it" in refusal(new, "deploy", "--yes")
        shop.publish(old, 20)
        old.catch_up()
        assert old.rows("totals") == shop.oracle()
        database.execute("ALTER TABLE totals DROP CONSTRAINT positive")
    new.command("deploy", "--yes")
    assert [row["total"] for row in new.rows("totals")] == [row["total"] for row in shop.oracle(fee=-1_000)]


@soak
def test_code_that_halts_is_mended_and_deployed(ledger):
    old = begun(ledger, 600)
    assert "unsupported operand" in refusal(ledger.code(FEE="one"), "deploy", "--yes")
    assert old.rows("totals") == ledger.oracle()
    ledger.code(FEE=1).command("deploy", "--yes")
    assert old.rows("totals") == ledger.oracle(fee=1)


@soak
def test_a_source_has_lost_records_that_were_never_read(ledger):
    code = begun(ledger)
    before, topic = dict(ledger.orders), code.settings.prefix + "orders"
    ledger.publish(code, 50)
    code.cluster.purge(code.cluster.offsets([(topic, 0), (topic, 1)], "end"))
    said = refusal(code, "run", "--until-caught-up")
    assert "`pipeline deploy" in said
    assert "--partial" in refusal(code, "deploy", "--yes")
    code.command("deploy", "--yes", "--partial")
    code.catch_up()
    assert sum(row["orders"] for row in code.rows("totals")) in (0, len(before))


MAILS = """
import os
from pipeline import Append, Topology
from tests.deploy.store import Mail, Order

# So that the source commits before the step that dies has its rows.
topology = Topology("mails", disable_rules="local_shuffle")
orders = topology.source("orders", Order, merge=Append())
large = orders.distinct("each").filter(lambda order: order.amount >= {least})
large.materialize("large")
large.to_commands(
    "mail", lambda order: os._exit(9) if os.getenv("DIE") else Mail(order=order.id)
)
"""


def mailed(code):
    decode = CommandDecoder([record_type(store.Mail)], TopicSchemas(code.cluster, code.settings)).decode
    messages = code.cluster.read(code.settings.prefix + "mail")
    return Counter(decode(each.value()).command.order for each in messages)


@soak
def test_a_killed_worker_has_left_commands_unsent(deployment, tmp_path):
    codes = []
    for least in 0, 2:
        (file := tmp_path / f"mails{least}.py").write_text(MAILS.format(least=least))
        codes.append(deployment(file))
    old, new = codes
    with old.publisher() as publisher:
        for id in range(5):
            publisher.append("orders", store.Order(id=id, customer="c", amount=id, at=NOON))
    assert old.start(env={"DIE": "1"}).wait() == 9
    assert "has not finished with all the input" in new.command("deploy", check=False).stdout
    follow(old, refusal(new, "deploy", "--yes"))
    assert "has not finished with all the input" not in new.command("deploy", "--yes").stdout
    assert mailed(new) == Counter(range(5))


def open_letters(code):
    return json.loads(code.command("status", "--format", "json", check=False).stdout)["dead_letters"]["count"]


def test_each_open_dead_letter_is_accounted_for(deployment, tmp_path, postgres_url):
    shop = Shop(deployment, tmp_path, {"sink": postgres_url})
    old = edited(shop.code(), "+ FEE", "+ 0 // (order.id % 7)")
    old.catch_up()
    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute("ALTER TABLE totals ADD CONSTRAINT known CHECK (customer <> 'c3')")
        with old.publisher() as publisher:
            for id in range(1, 15):
                shop.orders[id] = Order(id=id, customer=f"c{id % 4}", amount=id, at=NOON)
                publisher.upsert("orders", shop.orders[id])
        old.catch_up()
        assert open_letters(old) == 3
        database.execute("ALTER TABLE totals DROP CONSTRAINT known")
    new = edited(shop.code(), "+ FEE", "+ 0 // (order.id % 14)")
    said = new.command("deploy", "--yes").stdout
    assert "now: 3. Carried over: 0. Offered to their tables again: 1. Tried again by the rebuild: 2." in said
    assert "The rebuild has made 1 dead letter." in said
    del shop.orders[14]
    assert (new.rows("totals"), open_letters(new)) == (shop.oracle(), 1)
