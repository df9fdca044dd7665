"""What a task says of itself beside each committed position, where it can be read while no worker is up."""

import msgspec

from pipeline.dataflow.letters import safe_text
from pipeline.dataflow.profiling.profile import Profile
from pipeline.dataflow.state.tables import BEGINNING

MOST_CLOCKS = 32
_HALT_BYTES = 3_000  # as JSON: a broker takes 4,096 for all that is beside an offset


class TaskStatus(msgspec.Struct, omit_defaults=True):
    """Committed as JSON."""

    format: int
    watermark: int = BEGINNING
    horizon: int = BEGINNING
    busy: bool = False
    halted: str = ""
    halted_at: int = 0  # when a worker last said so
    changelog: str = ""  # the id of the topic that holds the state for this position
    idle: bool = False
    at: int = 0  # when it was last committed, other than for its profile
    state_bytes: int = 0
    suspended_at: int = 0  # since when input that it has read has waited for its results
    filled: int = 0  # the last fill of new steps that it has completed
    due_at: int = 0  # its earliest wall-clock timer, or the moment that it waits for a source to vouch for
    clocks: tuple[int, ...] = ()  # the time that each of its steps with a clock has applied
    epoch: int = 0  # in a consistent topology, the last that it has closed
    needs: int = 0  # the one that covers all that a shuffle's task has read and done
    unapplied: bool = False  # whether it has read records whose epoch it has not closed
    shown: int = 0  # the last that such a task found fit to show
    unshown: int = 0  # the first that a source's task knows not to have been shown
    holding: str = ""  # why its partition keeps epochs from being shown
    handed: int = 0  # how often it has taken shuffle batches that were not in its partition
    profile: Profile | None = None  # left out beside a halt, which needs the room

    @classmethod
    def of(cls, metadata: str) -> "TaskStatus | None":
        """None if the offset was put there by some other tool."""
        try:
            return msgspec.json.decode(metadata, type=cls)
        except msgspec.DecodeError:
            return None


def abridged(halt: str) -> str:
    """The middle is what goes: the start says where, and the end says what to do."""
    text, half = safe_text(halt[:10_000] + halt[10_000:][-10_000:]), 500
    short = text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}"
    while len(msgspec.json.encode(short)) > _HALT_BYTES:
        half -= 50
        short = f"{text[:half]} … {text[-half:]}"
    return short
