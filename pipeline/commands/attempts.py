"""One attempt at a command, and the two ways to carry it out: on threads in a worker, in line in the driver.

A runner knows nothing of keys, retries or Kafka. It gives out places up to each handler's concurrency, first
come first served, and looks at the ttl at the last moment. An attempt that needs a claim is told when it has
a place, and holds it until `proceed`.
"""

import asyncio
import inspect
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from queue import SimpleQueue
from typing import Any, Literal

from pipeline.durations import SECOND
from pipeline.plan.handlers import Rules

State = Literal["waiting", "placed", "running", "cancelled", "succeeded", "raised", "timed out", "expired"]
MOST_ABANDONED = 100
"""Threads of one handler that may go on past their timeout before they begin to use up its places."""


@dataclass(eq=False)
class Attempt:
    rules: Rules
    call: Callable[[], Any]
    is_async: bool
    expires_at: int | None
    needs_claim: bool
    tell: Callable[["Attempt"], None]  # from any thread: it awaits its claim, or has ended
    state: State = "waiting"
    error: BaseException | None = None
    deadline: float = 0.0
    future: "Future[Any] | None" = None


class Runner:
    """Safe from several threads. A thread is started only when none is idle."""

    def __init__(self, name: str, clock: Callable[[], int]) -> None:
        self._name, self._clock = name, clock
        self._lock = threading.RLock()
        self._waiting: dict[Rules, deque[Attempt]] = defaultdict(deque)
        self._places: Counter[Rules] = Counter()
        self._running: set[Attempt] = set()
        self._abandoned: dict[Rules, set[Attempt]] = defaultdict(set)
        self._stuck: set[Attempt] = set()  # abandoned, and still holding a place
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = self._idle = 0
        self.news = threading.Event()
        """Set whenever an attempt has something to tell."""

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def active(self) -> bool:
        return any(self._places.values())

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def serve() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.get_loop().run_forever()

        threading.Thread(target=serve, name=f"{self._name}-loop", daemon=True).start()
        return loop

    def submit(self, attempt: Attempt) -> None:
        with self._lock:
            self._waiting[attempt.rules].append(attempt)
            self._fill(attempt.rules)

    def proceed(self, attempt: Attempt) -> None:
        """Its claim is committed."""
        with self._lock:
            self._launch(attempt)

    def cancel(self, attempts: list[Attempt]) -> None:
        """Those whose handlers have not been called yet never will be. The others are left to end."""
        with self._lock:
            for attempt in attempts:
                if attempt.state == "placed":
                    self._places[attempt.rules] -= 1
                if attempt.state in ("waiting", "placed"):
                    attempt.state = "cancelled"
            for rules, waiting in self._waiting.items():
                self._waiting[rules] = deque(each for each in waiting if each.state == "waiting")
                self._fill(rules)

    def enforce_timeouts(self) -> None:
        with self._lock:
            now = time.monotonic()
            for attempt in [each for each in self._running if each.deadline <= now]:
                if attempt.future is None:
                    abandoned = self._abandoned[attempt.rules]
                    abandoned.add(attempt)
                    if len(abandoned) > MOST_ABANDONED:
                        self._stuck.add(attempt)
                        self._places[attempt.rules] += 1
                self._end(attempt, "timed out")
                if attempt.future is not None:
                    attempt.future.cancel()

    def call(self, function: Callable[[], Any], timeout: int) -> None:
        """Runs a plain or async function where the handlers run. Raises what it raises, or TimeoutError."""
        done: Future[Any] = Future()

        def run() -> None:
            try:
                done.set_result(function())
            except BaseException as error:
                done.set_exception(error)

        self._on_thread(run)
        if inspect.isawaitable(result := done.result(timeout / SECOND)):
            self._on_loop(result).result(timeout / SECOND)

    def close(self) -> None:
        with self._lock:
            for _ in range(self._threads):
                self._work.put(None)
            self._threads = self._idle = 0
            if loop := vars(self).pop("_loop", None):
                loop.call_soon_threadsafe(loop.stop)

    def _fill(self, rules: Rules) -> None:
        waiting = self._waiting[rules]
        while waiting and self._places[rules] < rules.concurrency:
            attempt = waiting.popleft()
            if self._expired(attempt):
                self._tell(attempt, "expired")
                continue
            self._places[rules] += 1
            if attempt.needs_claim:
                self._tell(attempt, "placed")
            else:
                attempt.state = "placed"
                self._launch(attempt)

    def _expired(self, attempt: Attempt) -> bool:
        return attempt.expires_at is not None and self._clock() > attempt.expires_at

    def _tell(self, attempt: Attempt, state: State) -> None:
        attempt.state = state
        attempt.tell(attempt)
        self.news.set()

    def _launch(self, attempt: Attempt) -> None:
        if attempt.is_async:
            attempt.future = self._on_loop(self._run_async(attempt))
        else:
            self._on_thread(lambda: self._run_plain(attempt))

    def _begin(self, attempt: Attempt) -> bool:
        with self._lock:
            if attempt.state != "placed":
                return False
            attempt.state, attempt.deadline = "running", time.monotonic() + attempt.rules.timeout / SECOND
            self._running.add(attempt)
        if self._expired(attempt):
            self._end(attempt, "expired")
            return False
        return True

    def _end(self, attempt: Attempt, state: State, error: BaseException | None = None) -> None:
        with self._lock:
            if attempt.state == "running":
                self._running.remove(attempt)
                self._places[attempt.rules] -= 1
                attempt.error = error
                self._tell(attempt, state)
            else:  # it has returned at last, after its timeout
                self._abandoned[attempt.rules].discard(attempt)
                self._places[attempt.rules] -= attempt in self._stuck
                self._stuck.discard(attempt)
            self._fill(attempt.rules)

    def _run_plain(self, attempt: Attempt) -> None:
        if not self._begin(attempt):
            return
        try:
            result = attempt.call()
        except BaseException as error:  # a handler's sys.exit() is a failure like any other
            self._end(attempt, "raised", error)
            return
        with self._lock:
            if inspect.isawaitable(result) and attempt.state == "running":
                attempt.future = self._on_loop(self._finish(attempt, lambda: result))
            else:
                self._end(attempt, "succeeded")

    async def _run_async(self, attempt: Attempt) -> None:
        if self._begin(attempt):
            await self._finish(attempt, attempt.call)

    async def _finish(self, attempt: Attempt, call: Callable[[], Any]) -> None:
        try:
            if (result := call()) is not None:
                await result
        except BaseException as error:
            self._end(attempt, "raised", error)
        else:
            self._end(attempt, "succeeded")

    def _on_loop(self, work: Awaitable[Any]) -> "Future[Any]":
        with self._lock:
            return asyncio.run_coroutine_threadsafe(_awaiting(work), self._loop)

    def _on_thread(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                # The standard pool's threads are joined at exit, so one hung handler would hang the stop.
                threading.Thread(target=self._serve, name=f"{self._name}-handler", daemon=True).start()
                self._threads += 1
        self._work.put(work)

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            work()
            with self._lock:
                self._idle += 1


async def _awaiting(work: Awaitable[Any]) -> Any:
    return await work


class InlineRunner(Runner):
    """Runs nothing until `run`, and then one attempt at a time, plain ones on the caller's thread."""

    def __init__(self, name: str, clock: Callable[[], int]) -> None:
        super().__init__(name, clock)
        self._launched: deque[Attempt] = deque()

    def _launch(self, attempt: Attempt) -> None:
        self._launched.append(attempt)

    def call(self, function: Callable[[], Any], timeout: int) -> None:
        if inspect.isawaitable(result := function()):
            self._on_loop(result).result(timeout / SECOND)

    def run(self) -> bool:
        """Returns whether there was anything to run."""
        found = bool(self._launched)
        while self._launched:
            attempt = self._launched.popleft()
            self._run_plain(attempt)
            if isinstance(attempt.error, KeyboardInterrupt):
                raise attempt.error
            while attempt.state == "running":
                self.news.wait(0.01)
                self.news.clear()
                self.enforce_timeouts()
        return found
