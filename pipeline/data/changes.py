"""Changes on the wire. One Kafka record holds both halves, so nothing can come between them.

The native code takes only values that are plainly sound. Everything else comes to the Python here, which
alone decides what is an error and how it reads.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.data import native
from pipeline.data.batch import Batch
from pipeline.data.binary import Cursor, sized, varint
from pipeline.data.codec import row_codec
from pipeline.data.envelope import (
    EnvelopeWriter,
    Op,
    change_schema,
    new_id,
    new_ids,
    now,
    read_envelope,
    read_frame,
    single_object_frame,
    type_prefix,
)
from pipeline.data.keys import KeyCodec
from pipeline.data.messages import Message
from pipeline.data.rows import body_start
from pipeline.data.scalars import TIMESTAMP, DecodeError, text
from pipeline.data.schemas import SchemaStore
from pipeline.data.types import RecordType
from pipeline.data.versions import NewerVersion, Versions
from pipeline.errors import BrokerError, PipelineError, RowError

_PARTS = ("before", "after", "key")
_CARRIES: dict[int, tuple[str, ...]] = {
    Op.APPEND: ("after",),
    Op.RETRACT: ("before",),
    Op.CORRECT: ("before", "after"),
    Op.UPSERT: ("after",),
    Op.DELETE: ("key",),
}
CONTROL_TYPE = "pipeline.Control"
"""The type in a control's envelope when its publisher knows no row type. Every reader accepts it."""

UNFIT_TYPE = "pipeline.Unfit"
"""The type in the envelope of a captured row that does not fit its own. The tag `error` says why."""

Hashed = tuple[int, bytes | None, bytes]
"""A Kafka record: the hash whose remainder is its partition, its key and its value."""

_ABSENT, _PRESENT = b"\0", b"\2"


def _disagreement(op: int, *parts: Any) -> str | None:
    expected = _CARRIES.get(op, ())
    found = tuple(name for name, part in zip(_PARTS, parts, strict=True) if part is not None)
    if found == expected:
        return None
    return (
        f"the op {Op(op).name.lower()} carries {' and '.join(expected) or 'no row or key'}, "
        f"but this one has {' and '.join(found) or 'no row or key'}"
    )


class ChangeEncoder:
    """Writes the changes of one type. Thread-safe. `frame` replaces Avro's single-object header."""

    def __init__(self, record_type: RecordType, *, source: str = "", frame: bytes | None = None) -> None:
        self.record_type = record_type
        self.schema = change_schema(record_type.schema)
        self._codec = row_codec(record_type)
        frame = single_object_frame(self.schema) if frame is None else frame
        self._envelope = EnvelopeWriter(record_type, frame, source)
        self._fast = None
        if native.AVAILABLE:
            time_field = list(record_type.fields).index(record_type.time) if record_type.time else -1
            self._fast = native.compiled.ChangeWriter(
                self._codec, self._envelope.head, self._envelope.source + b"\0", time_field
            )

    def encode(
        self,
        op: int,
        before: Any = None,
        after: Any = None,
        *,
        key: bytes | None = None,
        id: str | None = None,
        event_time: int | None = None,
        system_time: int | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> bytes:
        """One value. Raises RowError, naming the field, if a row does not fit or the op lacks a part.

        Times are microseconds. `event_time` defaults to the time of the newest half, else to `system_time`.
        A watermark's time is its `event_time`, and a snapshot's two controls share their `id`.
        """
        if id is None:
            id = new_id()
        if system_time is None:
            system_time = now()
        if self._fast is not None and key is None:
            value = self._fast.encode(op, before, after, id, event_time, system_time)
            if tags and value is not None:
                value = self.tagged(value, tags)
            if value is not None:
                return value
        name = self.record_type.name
        if not isinstance(op, int) or not 0 <= op < len(Op):
            raise RowError(f"{op!r} is not an op of a change to {name}.")
        if problem := _disagreement(op, before, after, key):
            raise RowError(f"In a change to {name}, {problem}.")
        if key is not None and not isinstance(key, bytes):
            raise RowError(
                f"The key of a delete from {name} must be encoded as bytes, not {type(key).__name__}."
            )
        halves = [_ABSENT if row is None else self._codec.encode(row, _PRESENT) for row in (before, after)]
        envelope = self._envelope.write(
            before if after is None else after, id, event_time, system_time, tags or None
        )
        return b"".join((envelope, varint(op), *halves, _ABSENT if key is None else _PRESENT + sized(key)))

    def short_cut(self) -> Callable[[int, Any, Any, str, int], Hashed | None] | None:
        """A function of (op, before, after, id, system time), for a change with one half and no tags.

        It agrees with `encode` and `Placement`, and gives None wherever it is unsure. There is one only for
        a type that has no key, or a key of one plain field.
        """
        type = self.record_type
        fields, keys = type.fields, type.primary_key or type.partition_by
        if self._fast is None or len(keys) > 1:
            return None
        if keys and (fields[keys[0]].kind not in ("str", "int") or fields[keys[0]].nullable):
            return None
        return native.compiled.KeyedWriter(self._fast, list(fields).index(keys[0]) if keys else -1).encode

    def tagged(self, value: bytes, tags: Mapping[str, str]) -> bytes | None:
        """A value that has no tags, with these. None if that takes `encode`."""
        return None if self._fast is None else native.compiled.add_tags(self._fast, value, tags)

    def encode_many(
        self,
        ops: Sequence[int],
        befores: Sequence[Any],
        afters: Sequence[Any],
        ids: Sequence[str] | None,
        system_time: int,
    ) -> list[bytes]:
        """Many values, from parallel sequences. For a delete, which needs its key, use `encode`."""
        given = new_ids(len(ops)) if ids is None else ids
        if not len(ops) == len(befores) == len(afters) == len(given):
            raise ValueError("ops, befores, afters and ids must be equally long")

        def one(at: int) -> bytes:
            return self.encode(ops[at], befores[at], afters[at], id=given[at], system_time=system_time)

        if self._fast is not None:
            return self._fast.encode_many(ops, befores, afters, given, system_time, one)
        return [one(at) for at in range(len(ops))]

    def encode_packed(
        self,
        ops: Sequence[int],
        befores: Sequence[bytes | None],
        afters: Sequence[bytes | None],
        system_time: int,
        event_times: Sequence[int] | None = None,
    ) -> list[bytes]:
        """Many values, from rows that `RowCodec` packed. For a delete, which needs its key, use `encode`."""
        stem, envelope = f"{new_id()}.", self._envelope
        times = [system_time] * len(ops) if event_times is None else event_times
        start = body_start(befores[0] or afters[0] or b"") if ops else 0
        if self._fast is not None:
            tail = varint(system_time) + envelope.source + b"\0"
            return native.compiled.wrap_packed(envelope.head, stem, tail, ops, befores, afters, times, start)
        rows = ([row and self._codec.decode(row, start) for row in half] for half in (befores, afters))
        return [
            self.encode(op, before, after, id=f"{stem}{at}", event_time=time, system_time=system_time)
            for at, (op, time, before, after) in enumerate(zip(ops, times, *rows, strict=True))
        ]


@dataclass(slots=True)
class Changes:
    """A decoded batch. The lists run parallel to the values; the dicts are sparse, by index."""

    ops: list[int]
    """-1 where the value is in `failures`."""
    befores: list[Any]
    afters: list[Any]
    ids: list[str | None]
    """Empty unless asked for. None for a null value or a failure."""
    keys: dict[int, bytes] = field(default_factory=dict)
    """The wire key of each delete. A null value has none: its Kafka key says which row goes."""
    controls: dict[int, tuple[str, int]] = field(default_factory=dict)
    """The id and event time of each snapshot control and watermark."""
    failures: dict[int, Exception] = field(default_factory=dict)


class ChangeDecoder:
    """Reads the changes of one type, whichever version of it wrote them."""

    def __init__(self, record_type: RecordType, schemas: SchemaStore) -> None:
        self.record_type = record_type
        self._codec = row_codec(record_type)
        self._versions = Versions(record_type, schemas, change_schema)
        self._prefix = type_prefix(record_type)
        self._key = KeyCodec([record_type.fields[name] for name in record_type.primary_key])
        self._fast = native.AVAILABLE

    def decode(self, values: list[bytes | None], *, ids: bool = False) -> Changes:
        """Bad bytes never raise: they are reported in `failures`. The store's BrokerError comes through."""
        size = len(values)
        changes = Changes([-1] * size, [None] * size, [None] * size, [None] * size if ids else [])
        rest: Sequence[int] = range(size)
        if self._fast and size and self._versions.agrees():
            rest = native.compiled.read_changes(
                self._codec, self._versions.frame, self._prefix, values, changes, ids
            )
        self._versions.forget_missing()
        for index in rest:
            value = values[index]
            if value is None:
                changes.ops[index] = Op.DELETE.value
                continue
            try:
                self._read(value, index, changes, ids)
            except BrokerError:
                raise
            except Exception as error:
                changes.failures[index] = self._failure(error)
        if changes.keys and self.record_type.primary_key:
            self._check_keys(changes)
        return changes

    def scan(
        self,
        messages: Sequence[Message],
        *,
        retractions: bool = False,
        deletes: dict[int, bytes | None] | None = None,
    ) -> Batch | None:
        """The halves of changes that carry their rows, as columns. None if any value needs `decode`.

        If `deletes` is given, it gets the key of each delete by its index, or None for a null value.
        """
        type, count = self.record_type, len(messages)
        if not self._fast or type.sees_rows or not self._versions.agrees():
            return None
        asked = self._versions.frame, self._prefix, messages, retractions, deletes
        if not (found := native.compiled.scan_changes(self._codec, *asked)):
            return None
        try:
            for key in (deletes or {}).values():
                if key is not None:
                    self._key.decode(key)
        except DecodeError:
            return None
        vectors, weights, origins = found
        columns = dict(zip(type.fields, vectors, strict=True))
        if weights is None:
            return Batch.of(type, columns, [1] * count, range(count))
        return Batch.of(type, columns, weights, origins)

    def _read(self, value: bytes, index: int, changes: Changes, ids: bool) -> None:
        cursor = Cursor(value)
        frame = read_frame(cursor)
        name, version = cursor.string(), cursor.long()
        if name == UNFIT_TYPE:
            raise RowError(read_envelope(value).tags.get("error", "The row does not fit its type."))
        if name not in (self.record_type.name, CONTROL_TYPE):
            raise DecodeError(f"it is of another type, {name[:100]!r}")
        reader = None if name == CONTROL_TYPE else self._versions.reader(frame, version)
        raw_id, event_time = cursor.blob(), cursor.long()
        cursor.long()
        cursor.blob()
        for _ in cursor.items():
            cursor.blob()
            cursor.blob()
        op = cursor.choice(len(Op), "op")
        if reader is None and op in _CARRIES:
            raise DecodeError(f"only a control can be of the type {CONTROL_TYPE}")
        halves = [None, None]
        for half in (0, 1):
            if cursor.present() and reader is not None:
                halves[half], cursor.position = reader.read(value, cursor.position)
        key = cursor.blob() if cursor.present() else None
        cursor.finish()
        if problem := _disagreement(op, *halves, key):
            raise DecodeError(problem)
        if op not in _CARRIES:
            TIMESTAMP.lift(event_time)
            changes.controls[index] = text(raw_id), event_time
        if ids:
            changes.ids[index] = text(raw_id)
        if key is not None:
            changes.keys[index] = key
        changes.ops[index] = op
        changes.befores[index], changes.afters[index] = halves

    def _check_keys(self, changes: Changes) -> None:
        for index, key in list(changes.keys.items()):
            try:
                self._key.decode(key)
            except DecodeError:
                del changes.keys[index]
                changes.ops[index] = -1
                changes.failures[index] = self._failure(
                    DecodeError("the key of the delete is not its primary key")
                )
                if changes.ids:
                    changes.ids[index] = None

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, NewerVersion) or (
            isinstance(error, PipelineError) and not isinstance(error, DecodeError)
        ):
            return error.with_traceback(None)
        # Anything but a DecodeError is from the type's own __post_init__, or from a malformed stored schema.
        reason = error if isinstance(error, DecodeError) else f"{type(error).__name__}: {error}"
        own = self.record_type
        return DecodeError(
            f"The value cannot be read as a change to {own.name} version {own.version}: {reason}."
        )
