"""Has the partitions of a backlog read side by side.

A fetch is filled from the first partitions in the client's list that have records, and that list starts
afresh whenever the client's queue has been full. Left alone, it reads a backlog one partition after another.
Watermarks then stand still until the last, and each group is written once for each partition.

So a few partitions with long backlogs get a *lane*, a queue of their own, and reads keep the lanes in step.
The others share lane 0. If some of those are starved, the ones that have had a *turn* rest.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pipeline.kafka.cluster import Partition

LANES = 8
"""Each may hold as much as the client's own queue. Lane 0 also has all the partitions with no lane."""
LONG_BACKLOG = 5_000
LANE_SECONDS, TURN_SECONDS = 0.1, 0.5
_PATIENCE = 0.1


class Progress(NamedTuple):
    """Through a partition's backlog, in offsets."""

    done: int
    size: int


class Fairness:
    def __init__(self, backlogs: Callable[[], Mapping[Partition, int]], now: float) -> None:
        """`backlogs` gives how many offsets are left to read, for each partition that has any."""
        self._backlogs = backlogs
        self.lanes: dict[Partition, int] = {}
        self.resting: set[Partition] = set()
        self._served: set[Partition] = set()  # in this turn
        self._waiting: set[Partition] = set()  # those in lane 0 that had a backlog when it began
        self._lanes_at = self._fed_at = now
        self._turn_at, self._was_full = now + TURN_SECONDS, False

    def note(self, served: set[Partition], full: bool, now: float) -> None:
        """Call it after each read, with the partitions that gave records. Only a backlog makes one `full`."""
        self._served |= served
        self._was_full |= full
        if now >= self._lanes_at and (self._was_full or self.lanes):
            self.lanes = self._shared_out(self._backlogs()) if self._was_full else {}
            self._lanes_at, self._was_full = now + LANE_SECONDS, False
        if not self.resting or self._in_lane_0(served):
            self._fed_at = now
        # A partition may only seem to have records, as behind an open transaction. Then none come.
        if self.resting and (
            now - self._fed_at > _PATIENCE or self._in_lane_0(self._backlogs()) <= self.resting
        ):
            self.resting, self._waiting = set(), set()
        if now >= self._turn_at:
            self._take_turns(set(self._backlogs() if full or self.resting else ()))
            self._served, self._turn_at = set(), now + TURN_SECONDS

    def _in_lane_0(self, partitions: Iterable[Partition]) -> set[Partition]:
        return {at for at in partitions if not self.lanes.get(at)}

    def _take_turns(self, behind: set[Partition]) -> None:
        """A partition that rests loses what was fetched for it, so another must have waited a whole turn."""
        behind, had_turn = self._in_lane_0(behind), self._served | self.resting
        self.resting = behind & had_turn if (behind & self._waiting) - had_turn else set()
        self._waiting = behind

    def _shared_out(self, backlogs: Mapping[Partition, int]) -> dict[Partition, int]:
        """A partition that changes lanes loses what was fetched for it, so as few as possible do.

        Lane 0 is always taken. Or else, while the rest were full, a fetch would wait on idle partitions.
        """
        lanes = {at: lane for at, lane in self.lanes.items() if at in backlogs}
        waiting = [at for at, left in backlogs.items() if left >= LONG_BACKLOG and at not in lanes]
        waiting.sort(key=lambda at: (at not in self._served, -backlogs[at]))
        lanes |= zip(waiting, sorted(set(range(LANES)) - set(lanes.values())), strict=False)
        if lanes and 0 not in lanes.values():
            lanes[max(lanes, key=backlogs.__getitem__)] = 0
        return lanes
