"""Reading a payload that another version of its type wrote, by Avro's rules of resolution."""

from collections.abc import Callable
from io import BytesIO
from typing import Any, Protocol

from pipeline.errors import PipelineError, RowError
from pipeline.records.avsc import Schema, avro_name
from pipeline.records.codec import row_codec, schema_codec
from pipeline.records.envelope import SINGLE_OBJECT, single_object_frame
from pipeline.records.fields import FieldType
from pipeline.records.scalars import DecodeError
from pipeline.records.schemas import SchemaConflict, SchemaStore, same_schema
from pipeline.records.types import RecordType, record_type

_USE_DEFAULT = ("the class's own default",)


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
    """Finds the reader for each version of one type. `wrap` derives a whole value's schema from a payload's."""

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
        self._written = fastavro.parse_schema(written)
        named: dict[str, Any] = {}
        self._wanted = fastavro.parse_schema(reader.schema, named)
        # fastavro would hand back a default as its JSON: a number for a datetime, text for a Decimal.
        for schema in (self._wanted, *named.values()):
            for field in schema.get("fields", ()):
                if "default" in field:
                    field["default"] = _USE_DEFAULT

    def read(self, data: bytes, start: int) -> tuple[Any, int]:
        import fastavro
        from fastavro.read import SchemaResolutionError

        _, end = self._check.read(data, start)
        try:
            datum = fastavro.schemaless_reader(
                BytesIO(data[start:end]), self._written, self._wanted, return_record_name=True
            )
            # The round trip refuses what resolution lets by, such as a long that is now a timestamp.
            return self._codec.decode(self._codec.encode(_row(self._type, datum))), end
        except (SchemaResolutionError, RowError, UnicodeDecodeError) as error:
            raise self._unresolved(str(error).rstrip(".")[:300]) from None

    def _unresolved(self, reason: str) -> PipelineError:
        if self._version > self._type.version:
            return NewerVersion(self._type.name, self._version, self._type.version, reason)
        return DecodeError(f"it has version {self._version}, which cannot be resolved: {reason}")


def _row(type: RecordType, datum: dict[str, Any]) -> Any:
    given = {name: value for name, value in datum.items() if value is not _USE_DEFAULT}
    return type.cls(**{name: _value(type.fields[name], value) for name, value in given.items()})


def _value(type: FieldType, datum: Any) -> Any:
    name, datum = datum if isinstance(datum, tuple) else (None, datum)
    if datum is None:
        return None
    if type.records:
        return _row(_branch(type, name), datum)
    if type.item and type.kind == "list":
        return [_value(type.item, item) for item in datum]
    if type.item:
        return {key: _value(type.item, item) for key, item in datum.items()}
    return type.enum(datum) if type.enum else datum


def _branch(type: FieldType, name: str | None) -> RecordType:
    members = [record_type(cls) for cls in type.records]
    if len(members) > 1:
        members = [member for member in members if avro_name(member.name) == name]
    if not members:
        raise RowError(f"a record's class cannot be told among {type}")
    return members[0]
