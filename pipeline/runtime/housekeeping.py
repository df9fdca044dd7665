"""What a worker does now and then, between commits."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from pipeline.dataflow.state.store import StateError
from pipeline.errors import BrokerError
from pipeline.runtime.assigned import AssignedTask
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.rocks import LocalState

EVERY = 15.0
_KEEP_UNOWNED = 600.0  # in case the task comes back, as it does in a rolling restart
_REFRESH_EVERY = 3_600.0

_log = logging.getLogger(__name__)


class Housekeeping:
    def __init__(self, runtime: RuntimeContext, state: LocalState) -> None:
        self._runtime, self._state = runtime, state
        self._ran_at = self._refreshed_at = time.monotonic()
        self._purged: dict[tuple[str, int], int] = {}
        self._unowned_since: dict[tuple[str, int], float] = {}

    def run(self, assignment: Sequence[AssignedTask]) -> None:
        now = time.monotonic()
        if now - self._ran_at < EVERY:
            return
        self.check_topics()
        self.purge(assignment)
        with suppress(StateError):  # which each task's next use of it meets again
            self._state.secure(now)
        self._sweep({assigned.id for assigned in assignment}, now)
        if refresh := now - self._refreshed_at >= _REFRESH_EVERY:
            self._refreshed_at = now
        # An empty commit shows that a quiet task's local state is still current, or that a halt still stands.
        for assigned in assignment:
            if assigned.task and (refresh or assigned.halt):
                assigned.task.touch()
        self._ran_at = time.monotonic()

    def check_topics(self) -> None:
        """Raises PlanChanged if a topic has been deleted or given more partitions."""
        with suppress(BrokerError):
            self._runtime.check_topics()

    def purge(self, assignment: Sequence[AssignedTask]) -> None:
        """Shuffle topics never expire, so what has been read and committed is deleted here."""
        read = {h.input: h.committed for h in assignment if h.committed and not h.stage.is_source}
        try:
            self._runtime.cluster.purge(
                {at: offset for at, offset in read.items() if self._purged.get(at) != offset}
            )
            self._purged = read
        except BrokerError as error:
            _log.warning("%s Shuffle topics will grow until they can be purged.", error)

    def _sweep(self, owned: set[tuple[str, int]], now: float) -> None:
        with suppress(StateError):
            unowned = (task for task in self._state.stored() if task not in owned)
            self._unowned_since = {task: self._unowned_since.get(task, now) for task in unowned}
            for task, since in self._unowned_since.items():
                if now - since >= _KEEP_UNOWNED:
                    self._state.wipe(*task)
