"""The algebra at the centre: a batch of rows, each with a signed weight.

An append is one half of weight +1, a retraction one of weight -1, and a correction both. Weights add, so
operators may see halves in any order and any grouping and still reach the same total.
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, cast

from pipeline.data.columns import column, longest
from pipeline.data.messages import MAX_ROW_BYTES
from pipeline.data.rows import RowCodec
from pipeline.data.scalars import BOXED
from pipeline.data.types import RecordType
from pipeline.data.vectors import Vector, take, true_places, values
from pipeline.errors import RowError

DERIVED = -1
"""The origin of a half that comes from state, not from a record that is being read."""
DIGEST_BYTES = 16


class Batch:
    """It holds its rows as objects, as columns or packed, and makes each form when that is first asked for.

    An origin is the index, among the records being read, of the one behind the half. Several operators may be
    given one batch, so none may change it.
    """

    __slots__ = ("_among", "_rows", "_type", "_vectors", "origins", "packed", "weights")

    def __init__(
        self, rows: list[Any], weights: list[int], origins: Sequence[int], packed: list[bytes] | None = None
    ) -> None:
        self._rows: list[Any] | None = rows
        self.weights, self.origins = weights, origins
        self.packed = packed  # once someone has needed them
        self._type: RecordType | None = None  # if it has a vector for every field
        self._vectors: dict[str, Vector] = {}
        self._among: dict[str, tuple[Vector, Sequence[int]]] = {}  # vectors yet to be taken from longer ones

    @classmethod
    def of(
        cls,
        type: RecordType,
        vectors: Mapping[str, Vector],
        weights: list[int],
        origins: Sequence[int] | None = None,
    ) -> "Batch":
        """From a vector for each of the type's fields. Their values are checked only when they are packed."""
        origins = [DERIVED] * len(weights) if origins is None else origins
        if type.sees_rows:
            return cls(type.build([vectors[name] for name in type.fields]), weights, origins)
        made = cls([], weights, origins)
        made._rows, made._type, made._vectors = None, type, {name: vectors[name] for name in type.fields}
        return made

    @classmethod
    def derived(cls, rows: list[Any], weights: list[int], packed: list[bytes] | None = None) -> "Batch":
        return cls(rows, weights, [DERIVED] * len(rows), packed)

    @classmethod
    def unpacked(
        cls, codec: RowCodec, stored: list[bytes], weights: list[int], origins: Sequence[int] | None = None
    ) -> "Batch":
        """Of rows from state or a shuffle, which may be of other versions."""
        origins = [DERIVED] * len(weights) if origins is None else origins
        if not all(stored) or (vectors := codec.scan(stored)) is None:
            rows, packed = codec.read(stored)
            return cls(rows, weights, origins, packed)
        made = cls.of(codec.record_type, vectors, weights, origins)
        made.packed = stored
        return made

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def rows(self) -> list[Any]:
        """The slowest form, since it has an object for every value."""
        if self._rows is None:
            assert self._type is not None
            self._rows = self._type.build(list(map(self.vector, self._type.fields)))
        return self._rows

    def vector(self, field: str) -> Vector:
        if (found := self._vectors.get(field)) is None:
            among = self._among.pop(field, None)
            found = self._vectors[field] = take(*among) if among else column(self.rows, field)
        return found

    def column(self, field: str) -> list[Any]:
        return values(self.vector(field))

    def pack(self, codec: RowCodec, *, any_size: bool = False) -> list[bytes]:
        """Raises RowError for a row that does not fit its type, or is too large to travel."""
        if self.packed is not None:
            return self.packed
        if self._type is not None and self._type.cls is codec.record_type.cls:
            packed = codec.pack_vectors({name: self.vector(name) for name in self._type.fields}, len(self))
        elif not any_size:
            packed, self._vectors = pack_checked(codec, self.rows), self._vectors if self._type else {}
        else:
            packed = codec.pack_many(self.rows)
        if not any_size:
            self.packed = _check_sizes(packed)
        return packed

    def take(self, indexes: Sequence[int], weights: list[int] | None = None) -> "Batch":
        """The halves at these places, with their own weights or with others."""
        places = tuple(indexes)

        def some(items: Sequence[Any]) -> list[Any]:
            return cast(list[Any], take(cast(list[Any], items), places))

        made = Batch([], some(self.weights) if weights is None else weights, some(self.origins))
        made._rows, made.packed = self._rows and some(self._rows), self.packed and some(self.packed)
        if self._type is not None:
            made._type = self._type
            made._among = {name: (self.vector(name), places) for name in self._type.fields}
        return made

    def where(self, keep: Vector) -> "Batch":
        places = true_places(keep)
        return self if len(places) == len(self) else self.take(places)

    def at(self, index: int) -> "Batch":
        made = self.take((index,))
        made.packed = None
        return made


def pack_checked(codec: RowCodec, rows: list[Any]) -> list[bytes]:
    """NumPy's numbers wrap around, so rows that may hold any are replaced in the list by plain ones."""
    packed = codec.pack_many(rows)
    if BOXED:
        rows[:] = codec.unpack_many(packed)
    return _check_sizes(packed)


def _check_sizes(packed: list[bytes]) -> list[bytes]:
    if (size := longest(packed)) > MAX_ROW_BYTES:
        raise RowError(f"The row takes {size:,} bytes, and the limit is {MAX_ROW_BYTES:,}.")
    return packed


def digest(data: bytes) -> bytes:
    """Sixteen bytes that stand for a packed row inside a key."""
    return blake2b(data, digest_size=DIGEST_BYTES).digest()
