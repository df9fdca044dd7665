"""RocksDB's write batch, folded to its net effect on the column families that hold keys.

Kvrocks writes a key's metadata before its subkeys in some commands and after them in others, so no record
can be read alone.
"""

import struct
from dataclasses import dataclass

from pipeline.keyspace.errors import KeyspaceError

SUBKEYS, METADATA, STREAMS = 0, 1, 5
_FAMILIES = 8  # the rest hold the score index, messages, scripts and search indexes

_HEAD = struct.Struct("<QI")
_NOTE = 3
_PUT, _DELETE, _DELETE_RANGE = range(3)
# By tag: what the record does, and whether it names its family.
_TAGS = {
    1: (_PUT, False),
    5: (_PUT, True),
    0: (_DELETE, False),
    4: (_DELETE, True),
    15: (_DELETE_RANGE, False),
    14: (_DELETE_RANGE, True),
}


Versions = dict[int, dict[bytes, bytes | None]]
"""What was written to a key's elements: by its version, then by subkey."""


@dataclass(slots=True)
class WriteBatch:
    """None stands for a delete. The `ranges` of metadata are deleted first."""

    first_sequence: int
    last_sequence: int
    metadata: dict[bytes, bytes | None]
    elements: dict[bytes, Versions]  # by the key of their metadata
    ranges: list[tuple[bytes, bytes]]


def span(data: bytes) -> range:
    """The sequences of a batch's records."""
    first, count = _HEAD.unpack_from(data)
    return range(first, first + count)


def read_string(data: bytes, at: int) -> tuple[bytes, int]:
    """The bytes after the varint length at `at`, and where they end. Raises IndexError if they are cut."""
    size = data[at]
    at += 1
    if size > 127:
        size, shift = size & 127, 7
        while shift < 35:
            byte = data[at]
            size |= (byte & 127) << shift
            at, shift = at + 1, shift + 7
            if byte < 128:
                break
    if (end := at + size) > len(data):
        raise IndexError(end)
    return data[at:end], end


def fold(data: bytes) -> WriteBatch:
    """Raises KeyspaceError for anything that it does not know, since passing over it could lose a write."""
    try:
        first, count = _HEAD.unpack_from(data)
    except struct.error:
        raise _refusal(0, "is too short") from None
    batch = WriteBatch(first, first + count - 1, {}, {}, [])
    at, end = _HEAD.size, len(data)
    try:
        while at < end:
            tag = data[at]
            # Most lengths take one byte, and a call would cost more than reading them.
            if tag == _NOTE:
                at = at + 2 + size if (size := data[at + 1]) < 128 else read_string(data, at + 1)[1]
                continue
            if tag not in _TAGS:
                raise _refusal(first, f"has a record with the unknown tag {tag}")
            action, named = _TAGS[tag]
            family = data[at + 1] if named else SUBKEYS
            if family >= _FAMILIES:
                raise _refusal(first, f"writes to the unknown column family {family}")
            at += 2 + named
            if (size := data[at - 1]) < 128:
                key = data[at : (at := at + size)]
            else:
                key, at = read_string(data, at - 1)
            if action == _DELETE:
                value = None
            elif (size := data[at]) < 128:
                value = data[at + 1 : (at := at + 1 + size)]
            else:
                value, at = read_string(data, at)
            count -= 1
            if action == _DELETE_RANGE:
                _delete_range(batch, first, family, key, value or b"")
            elif family == METADATA:
                batch.metadata[key] = value
            elif family in (SUBKEYS, STREAMS):
                owner, version, subkey = _split(key)
                batch.elements.setdefault(owner, {}).setdefault(version, {})[subkey] = value
    except IndexError:
        at = end + 1
    if at > end:
        raise _refusal(first, "has a record that is cut short")
    if count:
        raise _refusal(first, "does not have the number of records that it claims")
    return batch


def _split(raw: bytes) -> tuple[bytes, int, bytes]:
    """The key of the metadata record, the version and the subkey in the key of an element."""
    space = raw[0] + 1
    end = space + 4 + int.from_bytes(raw[space : space + 4])
    if end + 8 > len(raw):
        raise IndexError(end)
    return raw[:space] + raw[space + 4 : end], int.from_bytes(raw[end : end + 8]), raw[end + 8 :]


def _delete_range(batch: WriteBatch, sequence: int, family: int, start: bytes, stop: bytes) -> None:
    if family in (SUBKEYS, STREAMS):
        raise _refusal(sequence, "deletes a range of subkeys")
    if family == METADATA:
        batch.ranges.append((start, stop))
        batch.metadata = {key: value for key, value in batch.metadata.items() if not start <= key < stop}


def _refusal(sequence: int, what: str) -> KeyspaceError:
    return KeyspaceError(
        f"The write batch at sequence {sequence} {what}, so this Kvrocks stores data in a way that this "
        "release cannot read. Nothing was skipped. Upgrade pipeline, or get past the batch with --resnapshot."
    )
