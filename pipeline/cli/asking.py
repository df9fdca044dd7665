"""Questions before anything that cannot be undone, and times as a person types them."""

import sys
from datetime import UTC, datetime, timedelta

from pipeline.durations import duration_micros
from pipeline.errors import PipelineError, SettingsError


def confirm(question: str, yes: bool) -> None:
    """Returns only if the answer is yes."""
    if yes:
        return
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)
        raise PipelineError("There is nobody to ask, so that was not done. To go ahead, add --yes.")
    if answer.strip().lower() not in ("y", "yes"):
        raise PipelineError("That was not done.")


def moment(text: str | None, flag: str) -> datetime | None:
    """ISO 8601, in UTC unless it says otherwise; or a duration, meaning that long ago."""
    if text is None:
        return None
    try:
        found = datetime.fromisoformat(text)
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        pass
    try:
        micros = duration_micros(text.removesuffix("ago").strip(), flag, zero=True)
    except PipelineError:
        raise SettingsError(
            f"{flag} is {text[:100]!r}, which is not a time. Give one such as 2025-03-01T09:30:00Z, or how "
            "long ago, such as 2h."
        ) from None
    return datetime.now(UTC) - timedelta(microseconds=micros)
