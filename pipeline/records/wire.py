"""Everything needed to write and read the values on a topic. docs/wire-format.md specifies them."""

from pipeline.records.changes import ChangeDecoder, ChangeEncoder, Changes
from pipeline.records.commands import Command, CommandDecoder, CommandEncoder, UnknownCommand
from pipeline.records.envelope import Delivery, Envelope, Op, new_id, read_envelope
from pipeline.records.scalars import DecodeError
from pipeline.records.schemas import MemorySchemas, SchemaConflict, SchemaStore, same_schema
from pipeline.records.versions import NewerVersion

__all__ = [
    "ChangeDecoder",
    "ChangeEncoder",
    "Changes",
    "Command",
    "CommandDecoder",
    "CommandEncoder",
    "DecodeError",
    "Delivery",
    "Envelope",
    "MemorySchemas",
    "NewerVersion",
    "Op",
    "SchemaConflict",
    "SchemaStore",
    "UnknownCommand",
    "new_id",
    "read_envelope",
    "same_schema",
]
