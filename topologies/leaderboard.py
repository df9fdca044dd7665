"""The sorted sets of a Kvrocks, summed into a table that follows them.

    pipeline capture kvrocks://127.0.0.1:6666 kvrocks
    pipeline run topologies/leaderboard.py
    pipeline query topologies/leaderboard.py leaderboard

Each `scores:*` key is one game, whose members are players. A player's total falls when a game is deleted,
flushed or expires.
"""

from pipeline import Changelog, Count, Max, Sum, Topology, record
from pipeline.keyspace import Cell


@record("leaderboard.Score")
class Score:
    player: str
    points: float


def scores(cell: Cell) -> list[Score]:
    if cell.score is None or not cell.key.startswith(b"scores:"):
        return []
    return [Score(player=cell.subkey.decode(errors="backslashreplace"), points=cell.score)]


topology = Topology("leaderboard")
# Each change carries the old cell, so the source need not keep any.
cells = topology.source("kvrocks.cells", Cell, merge=Changelog())
totals = cells.flat_map(scores, into=Score).aggregate(
    "totals", by="player", games=Count(), total=Sum("points"), best=Max("points")
)
totals.materialize("leaderboard")
