"""Rows as they are stored: the type's version as an Avro int, then the Avro body.

Equal rows pack to equal bytes, so the engine can use those bytes as a row's identity.
"""

from collections.abc import Iterable
from typing import Any

from pipeline.records.binary import Cursor, varint
from pipeline.records.codec import row_codec
from pipeline.records.scalars import DecodeError
from pipeline.records.types import RecordType


class RowCodec:
    """Packs and unpacks the rows of one type. Packing checks every field, and raises RowError."""

    def __init__(self, record_type: RecordType) -> None:
        self.record_type = record_type
        self._codec = row_codec(record_type)
        self._prefix = varint(record_type.version)

    def pack(self, row: Any) -> bytes:
        return self._codec.encode(row, self._prefix)

    def pack_many(self, rows: Iterable[Any]) -> list[bytes]:
        return self._codec.encode_many(rows, self._prefix)

    def unpack(self, data: bytes) -> Any:
        return self.unpack_many((data,))[0]

    def unpack_many(self, datas: Iterable[bytes]) -> list[Any]:
        try:
            return self._codec.decode_many(datas, self._prefix, self._other_version)
        except DecodeError as error:
            raise DecodeError(
                f"A stored row cannot be read as {self.record_type.name} version {self.record_type.version}: "
                f"{error}. Go back to the code that wrote it, or rebuild the state."
            ) from None

    def _other_version(self, data: bytes) -> Any:
        raise DecodeError(f"it was stored as version {Cursor(data).long()}")
