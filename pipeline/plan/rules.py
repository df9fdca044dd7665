"""The rules by which the planner saves work. Each can be switched off, and none changes a result."""

from collections.abc import Iterable

from pipeline.dataflow.node import Requirement
from pipeline.dataflow.stage import Stage
from pipeline.errors import DefinitionError, suggest

REUSE_SHUFFLE = "reuse_shuffle"
"""A step whose key contains that of the last shuffle runs in the same stage."""
REUSE_SOURCE_KEY = "reuse_source_key"
"""So does one whose key contains the fields by which a keyed source is partitioned."""
PRUNE_COLUMNS = "prune_columns"
"""A step stores only the columns that something after it reads."""
LOCAL_SHUFFLE = "local_shuffle"
"""Rows for a task on the same worker may go straight to it, and not through Kafka."""
COMPACT_STATE = "compact_state"
"""A step may keep many rows or values of one key in a single entry of state."""
RULES = (REUSE_SHUFFLE, REUSE_SOURCE_KEY, PRUNE_COLUMNS, LOCAL_SHUFFLE, COMPACT_STATE)


def enabled(disabled: str | Iterable[str]) -> frozenset[str]:
    names = [disabled] if isinstance(disabled, str) or not isinstance(disabled, Iterable) else list(disabled)
    for name in names:
        if name not in RULES:
            raise DefinitionError(f"There is no rule {name!r}. {suggest(str(name), RULES)}")
    return frozenset(RULES).difference(names)


def rule_for(need: Requirement, home: Stage, partitioning: tuple[str, ...] | None, timed: bool) -> str | None:
    """The rule that lets a node run in the stage that makes its input, if any does."""
    if need.clustered_by is None or partitioning is None or not set(partitioning) <= set(need.clustered_by):
        return None
    if not home.is_source:
        return REUSE_SHUFFLE
    # A source's task knows only its own partition's watermark, which stops when that is idle.
    return None if timed else REUSE_SOURCE_KEY
