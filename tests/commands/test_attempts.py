import asyncio
import threading

import pytest

from pipeline.commands import attempts
from pipeline.commands.attempts import Attempt, Runner
from pipeline.plan.handlers import Rules
from tests.servers.waiting import wait_for


@pytest.fixture
def clock():
    return [0]


@pytest.fixture
def runner(clock):
    runner = Runner("test", lambda: clock[0])
    yield runner
    runner.close()


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def rules(concurrency, timeout="1m"):
    return Rules.checked(0, concurrency, timeout, "1s", "1s")


def submit(runner, rules, call, *, is_async=False, expires_at=None, needs_claim=False):
    runner.submit(attempt := Attempt(rules, call, is_async, expires_at, needs_claim, lambda _: None))
    return attempt


def states(attempts):
    return [attempt.state for attempt in attempts]


@pytest.mark.parametrize("is_async", [False, True])
def test_handlers_run_together_up_to_their_limit(runner, gate, is_async):
    async def wait():
        while not gate.is_set():
            await asyncio.sleep(0.001)

    three = rules(3)
    some = [submit(runner, three, wait if is_async else gate.wait, is_async=is_async) for _ in range(5)]
    other = submit(runner, rules(1), lambda: None)
    wait_for(lambda: states([*some, other]) == ["running"] * 3 + ["waiting"] * 2 + ["succeeded"])
    gate.set()
    wait_for(lambda: set(states(some)) == {"succeeded"})
    assert not runner.active


def test_a_command_that_expires_while_it_waits_for_a_place_or_a_claim_never_runs(runner, gate, clock):
    one, calls = rules(1), []
    first = submit(runner, one, gate.wait)
    queued = submit(runner, one, lambda: calls.append(1), expires_at=5)
    claimed = submit(runner, rules(1), lambda: calls.append(2), expires_at=5, needs_claim=True)
    clock[0] = 6
    gate.set()
    runner.proceed(claimed)
    wait_for(lambda: states([first, queued, claimed]) == ["succeeded", "expired", "expired"])
    assert calls == []


def test_a_cancelled_attempt_gives_up_its_place(runner):
    one, calls = rules(1), []
    some = [submit(runner, one, lambda: calls.append(0), needs_claim=True) for _ in range(2)]
    last = submit(runner, one, lambda: calls.append(1))
    assert states([*some, last]) == ["placed", "waiting", "waiting"]
    runner.cancel(some)
    wait_for(lambda: last.state == "succeeded")
    assert calls == [1]


def test_hung_threads_are_abandoned_up_to_a_bound(runner, gate, monkeypatch):
    monkeypatch.setattr(attempts, "MOST_ABANDONED", 2)
    quick = rules(1, "5ms")
    some = [submit(runner, quick, gate.wait) for _ in range(4)]
    wait_for(lambda: runner.enforce_timeouts() or states(some) == ["timed out"] * 3 + ["waiting"])
    assert runner.running == 0
    gate.set()
    wait_for(lambda: some[3].state == "succeeded" and not runner.active)
