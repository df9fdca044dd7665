"""What every value on a topic starts with: a frame, then the envelope.

Old readers cannot take a new op or a new envelope field, so neither may ever be added. Use tags.
"""

import os
import time
from base64 import urlsafe_b64encode
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import Any, Literal

import msgspec

from pipeline.data.avsc import Schema
from pipeline.data.binary import Cursor, sized, varint
from pipeline.data.plan import avro_record, full_name
from pipeline.data.scalars import (
    LONG,
    MAX_MICROS,
    MIN_MICROS,
    TIMESTAMP,
    DecodeError,
    Misfit,
    map_entries,
    utf8,
)
from pipeline.data.types import RecordType
from pipeline.errors import DefinitionError

Delivery = Literal["at_least_once", "at_most_once"]
DELIVERIES: tuple[Delivery, ...] = ("at_least_once", "at_most_once")

SINGLE_OBJECT = b"\xc3\x01"
_CONFLUENT = b"\x00"
EPOCH_MARK = "pipeline.epoch/"
"""Starts the id of a watermark control that only opens or closes an epoch."""


class Op(IntEnum):
    """What a change does. The last three are controls, which go to every partition."""

    APPEND = 0
    RETRACT = 1
    CORRECT = 2
    UPSERT = 3
    DELETE = 4
    SNAPSHOT_BEGIN = 5
    SNAPSHOT_END = 6
    WATERMARK = 7


class Envelope(msgspec.Struct, frozen=True):
    """What is said about every payload. Times are microseconds since 1970."""

    type: str
    version: int
    id: str
    event_time: int
    system_time: int
    source: str
    tags: dict[str, str]


def envelope_schema() -> Schema:
    return avro_record(
        "pipeline.Envelope",
        type="string",
        version="int",
        id="string",
        event_time={"type": "long", "logicalType": "timestamp-micros"},
        system_time={"type": "long", "logicalType": "timestamp-micros"},
        source="string",
        tags={"type": "map", "values": "string"},
    )


def change_schema(row: Schema) -> Schema:
    """The schema of a whole change, from that of its row."""
    name = full_name(row, "")
    return avro_record(
        f"{name}__Change",
        envelope=envelope_schema(),
        op={"type": "enum", "name": "pipeline.Op", "symbols": [op.name.lower() for op in Op]},
        before=["null", row],
        after=["null", name],
        key=["null", "bytes"],
    )


def command_schema(command: Schema) -> Schema:
    """The schema of a whole command, from that of its payload."""
    return avro_record(
        f"{full_name(command, '')}__Command",
        envelope=envelope_schema(),
        delivery={"type": "enum", "name": "pipeline.Delivery", "symbols": list(DELIVERIES)},
        ttl=["null", "long"],
        command=command,
    )


def single_object_frame(schema: Schema) -> bytes:
    """Avro's own header: two marker bytes, and the schema's fingerprint."""
    from fastavro.schema import SchemaParseException, to_parsing_canonical_form

    try:
        canonical = to_parsing_canonical_form(schema)
    except SchemaParseException as error:
        raise DefinitionError(f"{schema['name']} is not a valid Avro schema: {error}.") from None
    return SINGLE_OBJECT + _fingerprint(canonical)


@lru_cache(maxsize=256)
def _fingerprint(canonical: str) -> bytes:
    """It takes a millisecond, and each task asks for the same ones."""
    from fastavro.schema import fingerprint

    return bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))


def read_frame(cursor: Cursor) -> bytes:
    if cursor.data.startswith(SINGLE_OBJECT):
        return cursor.take(10)
    if cursor.data.startswith(_CONFLUENT):
        return cursor.take(5)
    raise DecodeError(
        "it starts with neither Avro's single-object frame nor Confluent's, so it has no envelope"
    )


def read_time(cursor: Cursor) -> int:
    micros = cursor.long()
    TIMESTAMP.lift(micros)
    return micros


def read_fields(cursor: Cursor) -> Envelope:
    return Envelope(
        cursor.string(),
        cursor.long(),
        cursor.string(),
        read_time(cursor),
        read_time(cursor),
        cursor.string(),
        {cursor.string(): cursor.string() for _ in cursor.items()},
    )


def read_envelope(value: bytes) -> Envelope:
    """The envelope of a change or a command, whatever its payload. Raises DecodeError."""
    cursor = Cursor(value)
    try:
        read_frame(cursor)
        return read_fields(cursor)
    except DecodeError as error:
        raise DecodeError(f"The value's envelope cannot be read: {error}.") from None


def type_prefix(record_type: RecordType) -> bytes:
    """The first two fields of the envelope, which are the same for every value of one version."""
    return sized(record_type.name.encode()) + varint(record_type.version)


def now() -> int:
    return time.time_ns() // 1000


class EnvelopeWriter:
    """Writes the frame and the envelope for one type."""

    def __init__(self, record_type: RecordType, frame: bytes, source: str) -> None:
        self._time = record_type.time
        self.head = frame + type_prefix(record_type)
        self.source = _checked("source", _string, source)

    def write(
        self, row: Any, id: str | None, event_time: int | None, system_time: int | None, tags: Any
    ) -> bytes:
        """`row`, which is None or has been checked, supplies the event time if none is given."""
        if system_time is None:
            system_time = now()
        if event_time is None:
            timed = self._time and row is not None
            event_time = TIMESTAMP.lower(getattr(row, self._time or "")) if timed else system_time
        stamp = _checked("system_time", _time, system_time)
        return b"".join(
            (
                self.head,
                _checked("id", _string, new_id() if id is None else id),
                _checked("event_time", _time, event_time),
                stamp,
                self.source,
                b"\0" if tags is None else _checked("tags", _tags, tags),
            )
        )


def _checked(name: str, write: Any, value: Any) -> bytes:
    try:
        data: bytes = write(value)
    except Misfit as misfit:
        raise misfit.error(f"The envelope's {name}") from None
    return data


def _string(value: Any) -> bytes:
    return sized(utf8(value))


def _time(micros: Any) -> bytes:
    if not MIN_MICROS <= LONG.lower(micros) <= MAX_MICROS:
        raise Misfit("as microseconds since 1970, it is outside the years 1 to 9999")
    return varint(micros)


def _tags(tags: Any) -> bytes:
    entries = map_entries(dict(tags) if isinstance(tags, Mapping) else tags)
    if not entries:
        return b"\0"
    return varint(len(entries)) + b"".join([sized(key) + _string(value) for key, value in entries]) + b"\0"


_id_prefix = ""
_id_counter = count()


_SUFFIXES = [f".{number}" for number in range(512)]  # to spell a number costs more than the rest of an id


def new_id() -> str:
    """An id that no other call returns, in any process: 96 random bits for the process, and a counter."""
    return f"{_id_prefix}{next(_id_counter)}"


def new_ids(number: int) -> list[str]:
    ids: list[str] = []
    for start in range(0, number, len(_SUFFIXES)):
        stem = new_id()
        ids += [stem + suffix for suffix in _SUFFIXES[: number - start]]
    return ids


def _renew_ids() -> None:
    global _id_prefix
    _id_prefix = urlsafe_b64encode(os.urandom(12)).decode() + "."


_renew_ids()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_ids)
