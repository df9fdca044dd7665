"""Errors that a user can act on. The command line prints these as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class PipelineError(Exception):
    """The base of every error that this package raises on purpose."""


class DefinitionError(PipelineError, ValueError):
    """A record type or a topology cannot work as written."""


class RowError(PipelineError, ValueError):
    """A row or a key does not fit its type. The message names the field."""


class SettingsError(PipelineError, ValueError):
    """A setting is malformed, or would void a guarantee."""


class BrokerError(PipelineError):
    """Kafka could not be reached, or refused a request."""


class StopTimedOut(PipelineError):
    """Threads are still stuck in calls to a server, so the process must exit without waiting for them."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = list(known)
    if nearest := get_close_matches(wrong, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."
