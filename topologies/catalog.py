"""A catalog that tells Kafka what it does, a table of its live tables, and a cleanup after each drop.

In the catalog's service, with PyIceberg left as it is:

    catalog = announcing(load_catalog("lake"), Notifier([KafkaSubscriber(TOPICS)], source="lake"))

Notifications are best effort: if the service dies just after a drop, that table's files stay.
The worker deletes files only under the location in CATALOG_WAREHOUSE.
"""

import logging
import os
from datetime import UTC, datetime
from typing import Any

from pyiceberg.catalog import Catalog
from pyiceberg.io import load_file_io
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import CommitTableResponse, Table

from pipeline import (
    Append,
    CommandOutcome,
    CommandRejected,
    Count,
    Last,
    Notifier,
    Topology,
    notifying,
    record,
)
from pipeline.notify.catalog import Content, ContentRemoved, ContentStored

TOPICS: dict[type, str] = {ContentStored: "catalog.stored", ContentRemoved: "catalog.removed"}
log = logging.getLogger("catalog")


def announcing(catalog: Catalog, notifier: Notifier) -> Catalog:
    def about(identifier: Any) -> dict[str, Any]:
        key = ".".join(Catalog.identifier_to_tuple(identifier))
        return {"repository": catalog.name, "reference": "main", "at": datetime.now(UTC), "key": key}

    def content(table: Table | CommitTableResponse) -> Content:
        return Content(id=str(table.metadata.table_uuid), kind="table", location=table.metadata_location)

    def loaded(table: Table, *_: Any, **__: Any) -> None:
        table.catalog = wrapped  # so that its own commits come through the wrapper too

    def created(table: Table, *_: Any, **__: Any) -> ContentStored:
        loaded(table)
        return ContentStored(**about(table.name()), content=content(table))

    def committed(response: CommitTableResponse, table: Table, *_: Any, **__: Any) -> ContentStored:
        return ContentStored(**about(table.name()), content=content(response))

    def renamed(table: Table, from_identifier: Any, to_identifier: Any) -> list[Any]:
        return [ContentRemoved(**about(from_identifier)), created(table)]

    def dropping(identifier: Any) -> ContentRemoved:
        return ContentRemoved(**about(identifier), content=content(catalog.load_table(identifier)))

    wrapped = notifying(
        catalog,
        notifier,
        before={"drop_table": dropping},
        after={
            "load_table": loaded,
            "create_table": created,
            "create_table_if_not_exists": created,
            "register_table": created,
            "commit_table": committed,
            "rename_table": renamed,
            "purge_table": lambda _, identifier: ContentRemoved(**about(identifier)),
        },
    )
    return wrapped


@record("catalog.TableState", time="at")
class TableState:
    repository: str
    name: str
    at: datetime
    metadata: str  # empty once the table is gone


@record("catalog.DeleteFiles", partition_by="table_id")
class DeleteFiles:
    table_id: str
    metadata: str


def state(event: ContentStored | ContentRemoved) -> TableState:
    location = event.content.location if isinstance(event, ContentStored) else None
    return TableState(repository=event.repository, name=event.key, at=event.at, metadata=location or "")


def cleanup(event: ContentRemoved) -> DeleteFiles | None:
    gone = event.content
    return DeleteFiles(table_id=gone.id, metadata=gone.location) if gone and gone.location else None


topology = Topology("catalog")
stored = topology.source(TOPICS[ContentStored], ContentStored, merge=Append())
removed = topology.source(TOPICS[ContentRemoved], ContentRemoved, merge=Append())

# The latest event by its own time decides, so it does not matter which of the two topics is read first.
states = stored.map(state, into=TableState).union(removed.map(state, into=TableState))
latest = states.aggregate("latest", by=("repository", "name"), metadata=Last("metadata"))
latest.filter(lambda table: table.metadata).materialize("live_tables")

removed.to_commands("catalog.cleanup", cleanup, max_age="7d")
outcomes = topology.source("catalog.cleanup.outcomes", CommandOutcome, merge=Append())
outcomes.aggregate("endings", by="status", commands=Count()).materialize("cleanups")


@topology.command("catalog.cleanup", DeleteFiles)
def delete_files(command: DeleteFiles) -> None:
    """Deletes what the table's metadata names, leaves first, so that a second attempt can find the rest."""
    warehouse = os.environ.get("CATALOG_WAREHOUSE", "").rstrip("/")

    def ours(location: str) -> bool:
        return bool(warehouse) and location.startswith(f"{warehouse}/") and ".." not in location.split("/")

    if not ours(command.metadata):
        raise CommandRejected(f"{command.metadata} is not under CATALOG_WAREHOUSE. Set that, and redrive.")
    io = load_file_io(location=command.metadata)

    def exists(location: str) -> bool:
        return ours(location) and io.new_input(location).exists()

    if not exists(command.metadata):
        return
    metadata = FromInputFile.table_metadata(io.new_input(command.metadata))
    snapshots = [snapshot for snapshot in metadata.snapshots if exists(snapshot.manifest_list)]
    manifests = {
        each for snapshot in snapshots for each in snapshot.manifests(io) if exists(each.manifest_path)
    }
    entries = (entry for each in manifests for entry in each.fetch_manifest_entry(io, discard_deleted=False))
    for location in (
        *(entry.data_file.file_path for entry in entries),
        *(manifest.manifest_path for manifest in manifests),
        *(snapshot.manifest_list for snapshot in snapshots),
        *(earlier.metadata_file for earlier in metadata.metadata_log),
        command.metadata,
    ):
        if exists(location):
            io.delete(location)
    log.info("Deleted the files of table %s", command.table_id)
