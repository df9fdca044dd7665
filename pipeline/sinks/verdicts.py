"""What every built-in sink says about a table, so that the words are the same whichever database it is."""

import logging
from collections.abc import Mapping

from pipeline.sinks.contract import Fenced, ForeignTable, Position, SinkError, Table
from pipeline.sinks.layout import FORMAT

log = logging.getLogger("pipeline.sinks")

_ANOTHER_NAME = "choose another name with materialize(..., table=...)"


def not_ours(name: str, where: str) -> ForeignTable:
    return ForeignTable(
        f"{name!r} already exists in {where}, and nothing shows that pipeline made it, so it was left "
        f"alone. Rename or remove it, or {_ANOTHER_NAME}."
    )


def other_owner(table: Table, where: str, owner: str | None) -> ForeignTable:
    return ForeignTable(
        f"Table {table.name!r} in {where} is filled from {repr(owner) if owner else 'another stream'}, not "
        f"from {table.owner!r}, so it was left alone. If that stream is gone for good, drop the table and it "
        f"will be rebuilt. Otherwise {_ANOTHER_NAME}."
    )


def not_yet(table: Table, where: str) -> SinkError:
    return SinkError(
        f"There is no table {table.name!r} in {where} yet. Start a worker with `pipeline run`, or check that "
        "PIPELINE_SINK and PIPELINE_STATE_DIR are the same as the worker's."
    )


def untrusted(table: Table, where: str, reason: str | None) -> SinkError:
    return SinkError(
        f"Table {table.name!r} in {where} cannot be trusted: {reason}. Start a worker with `pipeline run` to "
        "rebuild it."
    )


def fenced(table: Table, where: str, reason: str) -> Fenced:
    return Fenced(f"Nothing was written to table {table.name!r} in {where}: {reason}.")


def warn_of_rebuild(table: Table, where: str, reason: str) -> None:
    log.warning("Rebuilding table %r in %s from the start of its stream: %s.", table.name, where, reason)


def check_format(table: Table, where: str, found: object) -> None:
    if str(found) != str(FORMAT):
        raise SinkError(
            f"Table {table.name!r} in {where} is kept in format {found}, and this version of pipeline knows "
            f"only format {FORMAT}. Upgrade pipeline."
        )


def moved(expected: Mapping[int, Position | None], stored: Mapping[int, Position]) -> str | None:
    """Why a writer that expects these positions may not write."""
    for partition, position in expected.items():
        if (found := stored.get(partition)) != position:
            return f"partition {partition} is at {found}, not {position}, so another worker has written it"
    return None
