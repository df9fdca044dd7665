"""Slices follow the time and the room that rows take, by a clock that the test moves."""

from random import Random
from types import SimpleNamespace

import msgspec
import pytest

from pipeline import Max, Session, Sum
from pipeline.dataflow import activity, budget
from pipeline.dataflow.activity import Activity
from pipeline.dataflow.aggregates.counts import change_of
from pipeline.dataflow.aggregates.partials import EncodedPartials, Partials, Sums
from pipeline.dataflow.budget import SLICE, Budget
from pipeline.dataflow.state import backlog
from tests.testing.samples import column, drive, event


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in budget, activity:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=float))
    return clock


def slices(spending, clock, seconds_a_row=0.0, extra_a_row=0):
    taken = []
    while count := spending.take():
        taken.append(count)
        clock.now += count * seconds_a_row
        spending.spend(count * extra_a_row)
    return taken


def test_cheap_rows_soon_go_in_whole_slices_and_end_at_the_limit(clock):
    (spending := Budget()).renew(2_000, deadline=1.0)
    taken = slices(spending, clock, 1e-6)
    assert taken[:5] == [1, 8, 64, SLICE, SLICE]
    assert sum(taken) == 2_000


def test_slow_rows_end_near_the_deadline(clock):
    (spending := Budget()).renew(80_000, deadline=1.0)
    assert max(slices(spending, clock, 0.05)) <= 2
    assert 1.0 <= clock.now <= 1.1


def test_a_function_that_turns_slow_costs_one_long_slice(clock):
    (spending := Budget()).renew(5_000, deadline=1.0)
    slices(spending, clock, 1e-6)
    rounds = []
    for _ in range(2):
        spending.renew(5_000, clock.now + 1)
        rounds.append(slices(spending, clock, 0.05))
    assert rounds[0] == [SLICE]
    assert max(rounds[1]) <= 2


def test_a_row_slower_than_the_deadline_is_still_done(clock):
    (spending := Budget()).renew(100, deadline=-1.0)
    assert slices(spending, clock, 60) == [1]


def test_rows_that_fan_out_do_not_overshoot_the_limit(clock):
    (spending := Budget()).renew(50_000, deadline=1.0)
    slices(spending, clock, extra_a_row=999)
    assert spending.spent == 50_000


def test_time_is_charged_to_the_step_that_took_it(clock):
    watch = Activity()

    def slow():
        clock.now += 0.5

    for _ in range(12):
        watch.run("source", "source[0]", 10, watch.run, "source/map", "source[0]", 10, slow)
    watch.review()
    assert watch.slow.startswith("Step 'source/map' is slow: it takes 50 ms a row, and 100% of")
    clock.now += 10
    watch.review()
    assert watch.slow == ""


def test_a_call_that_does_not_return_is_named_while_it_lasts(clock):
    watch, seen = Activity(), []

    def hang():
        seen.append(watch.hung)
        clock.now += 20
        seen.append(watch.hung)

    watch.run("totals/map", "totals[3]", 1, hang)
    assert seen[0] == watch.hung == ""
    assert seen[1].startswith("Step 'totals/map' of task totals[3] has been in one call for 20 s")


def test_pieces_keep_every_item_in_order_and_only_a_single_one_is_too_large(monkeypatch):
    monkeypatch.setattr(backlog, "PIECE_BYTES", 200)
    for random in map(Random, range(100)):
        items = list(map(random.randbytes, random.choices([0, 9, 150, 900], [50, 50, 2, 1], k=60)))
        del items[random.randint(1, 60) :]
        runs = {piece: msgspec.msgpack.decode(piece) for piece in backlog.in_pieces(items)}
        assert [item for piece in backlog.in_pieces(items) for item in runs[piece]] == items
        assert all(run and (len(piece) <= 200 or len(run) == 1) for piece, run in runs.items())


def test_pieces_of_partials_add_up_to_them():
    for random in map(Random, range(100)):
        keys = [bytes([n]) * random.choice([1, 1, 1, 300]) for n in range(random.choice([1, 2, 30]))]
        changes = [change_of({bytes([0, 1, n]): 1 for n in range(random.choice([0, 1, 90]))}) for _ in keys]
        whole, sums = (
            Partials(keys, [0] * len(keys), [[3] * len(keys)], random.choice([[], changes])),
            Sums(1),
        )
        for piece in whole.pieces(200, as_maps=random.random() < 0.5):
            sums.add(part := msgspec.msgpack.decode(piece, type=EncodedPartials).opened())
            assert len(piece) <= 200 or part.halves() is None
        assert sums.total() == whole


def test_merges_and_splits_of_many_sessions_are_spread_over_commits():
    driver = drive(lambda rows: rows.aggregate("s", by="group", window=Session("30s"), top=Max("amount")))
    machine, groups, sizes = driver._machine, list(map(str, range(40))), []
    for group in groups:
        for second in *range(20), *range(60, 80):
            driver.append("in", event(second, group=group, amount=second))
    driver.flush()
    machine.limit, write = 200, machine.write
    machine.write = lambda commit: (sizes.append(len(commit.state)), write(commit))
    for publish, tops in (driver.append, [79]), (driver.retract, [19, 79]):
        for group in groups:
            publish("in", event(40, group=group))
        assert column(driver, "top") == tops * 40
    assert max(sizes) <= 2 * machine.limit  # all at once, they would be over 1,600


@pytest.mark.parametrize("seed", range(4))
def test_sessions_do_not_depend_on_where_the_budget_runs_out(seed):
    def steps(rows):
        return rows.aggregate("s", by="group", window=Session("3s"), top=Max("amount"), sum=Sum("amount"))

    random, held, whole, cut = Random(seed), [], drive(steps), drive(steps)
    cut._machine.limit = 8 + 4 * seed
    for _ in range(15):
        gone = [held.pop(random.randrange(len(held))) for _ in range(len(held) // 2)]
        new = [
            event(random.randrange(40), group=random.choice("ab"), amount=random.randrange(9))
            for _ in range(30)
        ]
        held += new
        for driver in whole, cut:
            for publish, rows in (driver.retract, gone), (driver.append, new):
                for row in rows:
                    publish("in", row)
        assert cut.rows("out") == whole.rows("out")
