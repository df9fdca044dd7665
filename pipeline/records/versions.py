"""Reading a payload that another version of its type wrote, by Avro's rules of resolution."""

import os
import re
from collections.abc import Callable, Iterator
from io import BytesIO
from itertools import count
from typing import Any, Protocol

from pipeline.errors import RowError
from pipeline.records.avsc import Schema, avro_name
from pipeline.records.codec import row_codec, schema_codec
from pipeline.records.envelope import SINGLE_OBJECT, single_object_frame
from pipeline.records.fields import FieldType
from pipeline.records.plan import full_name, qualify
from pipeline.records.scalars import PRIMITIVES, DecodeError
from pipeline.records.schemas import SchemaConflict, SchemaStore, same_schema
from pipeline.records.types import RecordType, record_type

_USE_DEFAULT = f"default_{os.urandom(12).hex()}"
_CLASS = "__class__"
_DOT = "_dot_"
_RENAMED = re.compile(r"_use\d+\.")


class NewerVersion(DecodeError):
    """A value is sound, as far as we know, but needs newer code. Wait for that code; do not discard it."""

    def __init__(self, type: str, written: int, known: int, reason: str) -> None:
        super().__init__(type, written, known, reason)
        self.type = type
        self.written = written
        self.known = known
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"{self.type} was written as version {self.written}, and this code has version {self.known}, "
            f"which cannot read it: {self.reason}. Deploy the newer type."
        )


class Reader(Protocol):
    def read(self, data: bytes, start: int) -> tuple[Any, int]:
        """The row at `start`, in the reader's version, and where it ends."""


class Versions:
    """Finds the reader for each version of one type. `wrap` makes a value's schema from its payload's."""

    def __init__(
        self, record_type: RecordType, schemas: SchemaStore, wrap: Callable[[Schema], Schema]
    ) -> None:
        self._type = record_type
        self._schemas = schemas
        self._wrap = wrap
        self.frame = single_object_frame(wrap(record_type.schema))
        self._readers: dict[int, tuple[bytes, Reader]] = {}
        self._missing: set[int] = set()
        self._conflict: bool | None = None

    def agrees(self) -> bool:
        """Whether our own version means here what it means to writers. Asks the store once."""
        if self._conflict is None:
            stored = self._schemas.find(self._type.name, self._type.version)
            self._conflict = stored is not None and not same_schema(stored, self._type.schema)
        return not self._conflict

    def forget_missing(self) -> None:
        """Ask the store again about versions that it lacked. Until then each is asked for only once."""
        self._missing.clear()

    def reader(self, frame: bytes, version: int) -> Reader:
        if version not in self._readers:
            self._readers[version] = self._open(frame, version)
        expected, reader = self._readers[version]
        if frame != expected and frame.startswith(SINGLE_OBJECT):
            raise DecodeError(
                f"its fingerprint is not that of version {version}: the writer edited the type without a new "
                "version, or changes and commands share a topic"
            )
        return reader

    def _open(self, frame: bytes, version: int) -> tuple[bytes, Reader]:
        name, own = self._type.name, self._type.version
        if version == own:
            if not self.agrees():
                raise SchemaConflict.of(name, own)
            return self.frame, row_codec(self._type)
        written = None if version in self._missing else self._schemas.find(name, version)
        if written is None:
            self._missing.add(version)
            # Our own fingerprint with an unknown version is damage, which no deploy would mend.
            if version > own and frame != self.frame:
                raise NewerVersion(name, version, own, "its schema is not in the schema store")
            raise DecodeError(f"it has version {version}, whose schema is not in the schema store")
        return single_object_frame(self._wrap(written)), _Resolver(self._type, version, written)


class _Resolver:
    def __init__(self, reader: RecordType, version: int, written: Schema) -> None:
        import fastavro

        self._type = reader
        self._version = version
        self._check = schema_codec(written)
        self._codec = row_codec(reader)
        self._written = fastavro.parse_schema(_spelled_out(written, "", {}, count()))
        self._wanted = fastavro.parse_schema(_marked(_spelled_out(reader.schema, "", {}, count())))

    def read(self, data: bytes, start: int) -> tuple[Any, int]:
        import fastavro
        from fastavro.read import SchemaResolutionError

        _, end = self._check.read(data, start)
        try:
            datum = fastavro.schemaless_reader(BytesIO(data[start:end]), self._written, self._wanted)
            # The round trip refuses what resolution lets by, such as a long that is now a timestamp.
            return self._codec.decode(self._codec.encode(_row(self._type, datum))), end
        except (SchemaResolutionError, RowError, UnicodeDecodeError) as error:
            reason = _RENAMED.sub("", str(error)).replace(_DOT, ".").rstrip(".")[:300]
        if self._version > self._type.version:
            raise NewerVersion(self._type.name, self._version, self._type.version, reason)
        raise DecodeError(f"it has version {self._version}, which cannot be resolved: {reason}")


def _spelled_out(schema: Any, namespace: str, known: dict[str, Any], serial: Iterator[int]) -> Any:
    """A schema with each named type defined anew at each use, under a name that holds its namespace.

    fastavro fails to resolve a definition against a reference, and takes `a.Event` for `b.Event`.
    """
    if isinstance(schema, list):
        return [_spelled_out(branch, namespace, known, serial) for branch in schema]
    if isinstance(schema, str):
        found = schema if schema in PRIMITIVES else known.get(qualify(schema, namespace), schema)
        return found if isinstance(found, str) else _spelled_out(found, "", known, serial)
    spelled = {key: value for key, value in schema.items() if key not in ("namespace", "doc")}
    for key in schema.keys() & {"items", "values"}:
        spelled[key] = _spelled_out(schema[key], namespace, known, serial)
    if "name" in schema:
        name = full_name(schema, namespace)
        # While its fields are being spelled out, a record can only be referred to.
        known[name] = spelled["name"] = f"_use{next(serial)}.{name.replace('.', _DOT)}"
        if "fields" in schema:
            spelled["fields"] = [
                {**field, "type": _spelled_out(field["type"], name.rpartition(".")[0], known, serial)}
                for field in schema["fields"]
            ]
        known[name] = {**schema, "name": name}
    return spelled


def _marked(schema: Any) -> Any:
    """A reader's schema whose results say which record was read, and which fields the writer lacked.

    Defaults are left to the class: fastavro may hand them back as their JSON, a number for a datetime.
    """
    if isinstance(schema, list):
        return [_marked(branch) for branch in schema]
    if isinstance(schema, str):
        return schema
    if "fields" not in schema:
        return {**schema, **{key: _marked(schema[key]) for key in schema.keys() & {"items", "values"}}}
    use, _, name = schema["name"].partition(".")
    fields = [{"name": _CLASS, "type": "string", "default": name}]
    for field in schema["fields"]:
        marked = {**field, "type": _marked(field["type"])}
        if "default" in field:
            absent = {"type": "enum", "name": f"{use}.{field['name']}.Absent", "symbols": [_USE_DEFAULT]}
            branches = marked["type"] if isinstance(marked["type"], list) else [marked["type"]]
            marked |= {"type": [absent, *branches], "default": _USE_DEFAULT}
        fields.append(marked)
    return {**schema, "fields": fields}


def _row(type: RecordType, datum: Any) -> Any:
    given = {name: datum[name] for name in type.fields if datum[name] != _USE_DEFAULT}
    return type.cls(**{name: _value(type.fields[name], value) for name, value in given.items()})


def _value(type: FieldType, datum: Any) -> Any:
    if datum is None:
        return None
    if type.records:
        members = {
            avro_name(member.name).replace(".", _DOT): member for member in map(record_type, type.records)
        }
        return _row(members[datum[_CLASS]], datum)
    if type.item and type.kind == "list":
        return [_value(type.item, item) for item in datum]
    if type.item:
        return {key: _value(type.item, item) for key, item in datum.items()}
    return type.enum(datum) if type.enum else datum
