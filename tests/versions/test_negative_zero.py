"""State from the first release, which packed -0.0 with its sign."""

from collections import Counter
from contextlib import contextmanager
from random import Random

import pytest

from pipeline import Changelog, SumsAggregate, Topology, Upsert, record
from pipeline.data import native, reference, scalars
from pipeline.data.types import record_type
from pipeline.testing import Driver


@record("zero.Move")
class Move:
    account: int
    amounts: list[float]


@record("zero.Balance", primary_key="account")
class Balance:
    account: int
    amount: float


@record("zero.Text")
class Text:
    text: str


@pytest.fixture(autouse=True)
def fallback(monkeypatch):
    """Only the codec in Python can be made to pack as that release did."""
    monkeypatch.setattr(native, "AVAILABLE", False)


@contextmanager
def first_release(topology, partitions=3):
    with pytest.MonkeyPatch.context() as patch:
        for module in scalars, reference:
            patch.setattr(module, "canonical_float", lambda number: number)
        for type in {
            record_type(Move),
            record_type(Balance),
            *(n.type for n in topology._graph.nodes.values()),
        }:
            patch.setattr(type, "has_floats", False)
        patch.setattr(topology, "_rules", topology._rules - {"compact_state"})
        driver = Driver(topology, partitions=partitions)
        yield driver
    driver._machine.restart()


def tables():
    topology = Topology("zero")
    moves, balances = topology.source("moves", Move), topology.source("balances", Balance, merge=Changelog())
    moves.materialize("moves")
    balances.map(lambda row: row).materialize("latest")
    moves.join("pairs", balances, on="account", how="left").materialize("pairs")
    return topology


@pytest.mark.parametrize("seed", range(6))
def test_tables_come_out_right_whichever_release_took_each_half(seed):
    random, zeros = Random(seed), (0.0, -0.0)

    def half(driver, weight, account, is_move):
        amounts = [random.choice(zeros) for _ in range(2)]
        row = (
            Move(account=account, amounts=amounts) if is_move else Balance(account=account, amount=amounts[0])
        )
        (driver.append if weight > 0 else driver.retract)("moves" if is_move else "balances", row)

    rows = [(account, is_move) for account in range(8) for is_move in (True, True, False)]
    gone = random.sample(rows, 14)
    halves = [(1, *row) for row in rows] + [(-1, *row) for row in gone]
    random.shuffle(halves)
    with first_release(tables()) as driver:
        for each in halves[:20]:
            half(driver, *each)
        driver.flush()
        # These are left on the shuffle topics, placed by their old bytes.
        for each in halves[20:28]:
            half(driver, *each)
        for task in driver._machine.tasks.values():
            if task.stage.is_source:
                driver._machine.feed(task)
                driver._machine.commit(task)
    driver._machine.limit = 16  # two entries are migrated in each commit
    for each in halves[28:]:
        half(driver, *each)

    left = Counter(rows) - Counter(gone)
    moves = sorted(account for account, is_move in left.elements() if is_move)
    balances = sorted(account for account, is_move in left if not is_move)
    assert sorted(row["account"] for row in driver.rows("moves")) == moves
    assert [row["account"] for row in driver.rows("latest")] == balances
    pairs = sorted((row["account"], row["amount"]) for row in driver.rows("pairs"))
    assert pairs == [(account, 0.0 if account in balances else None) for account in moves]


def test_tables_that_the_first_release_left_wrong_are_put_right_with_no_new_input():
    with first_release(tables()) as driver:
        for row, twin in (
            (Move(account=1, amounts=[-0.0]), Move(account=1, amounts=[0.0])),
            (Balance(account=2, amount=-0.0), Balance(account=2, amount=0.0)),
        ):
            topic = "moves" if type(row) is Move else "balances"
            driver.append(topic, row)
            driver.retract(topic, twin)
        assert [len(driver.rows(name)) for name in ("moves", "latest", "pairs")] == [1, 1, 1]
    assert [driver.rows(name) for name in ("moves", "latest", "pairs")] == [[], [], []]


def test_the_search_is_recorded_as_done_and_stays_so():
    driver = Driver(tables())
    driver.flush()
    driver.crash()
    notes = [task.store.get(b"\x02/renewal") for task in driver._machine.tasks.values()]
    assert bytes.fromhex("9181c4020042930000c0") in notes


def test_what_a_function_made_of_a_stored_sign_is_still_retracted():
    topology = Topology("zero")
    balances = topology.source("balances", Balance, merge=Upsert())
    pairs = topology.source("moves", Move).join("pairs", balances, on="account")
    for name, stream in ("alone", balances), ("joined", pairs):
        stream.map(lambda row: Text(text=str(row.amount)), into=Text).materialize(name)
    with first_release(topology) as driver:
        driver.upsert("balances", Balance(account=1, amount=-0.0))
        driver.append("moves", Move(account=1, amounts=[]))
        assert driver.rows("alone") == driver.rows("joined") == [{"text": "-0.0"}]
    driver.flush()
    driver.upsert("balances", Balance(account=1, amount=1.0))
    assert driver.rows("alone") == driver.rows("joined") == [{"text": "1.0"}]
    assert driver.metric("unmatched_retractions") == 0


class Rounded(SumsAggregate):
    def terms(self, row) -> tuple[float]:
        return (row.amount,)

    def result(self, total) -> float:
        return round(total, 2) if abs(total) < 1 else round(total)


@pytest.mark.parametrize("amount", [-0.001, 2.2])
def test_an_aggregates_result_is_given_to_a_function_as_it_will_be_retracted(amount):
    topology = Topology("zero")
    totals = topology.source("balances", Balance).aggregate("totals", total=Rounded())
    totals.map(lambda row: Text(text=str(row.total)), into=Text).materialize("shown")
    driver = Driver(topology)
    driver.upsert("balances", Balance(account=1, amount=amount))
    assert driver.rows("shown") == [{"text": "0.0" if amount < 0 else "2.0"}]
    driver.delete("balances", Balance, 1)
    assert driver.rows("shown") == []
