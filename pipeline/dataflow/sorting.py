"""The order of rows, as bytes that sort."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pipeline.data.batch import Batch, digest
from pipeline.data.columns import column, longest
from pipeline.data.types import RecordType
from pipeline.dataflow.properties import Key, key_fields
from pipeline.errors import RowError

LONGEST_KEPT = 65_536
"""Characters or bytes in a value that is grouped by, sorted by or kept in a multiset: all become keys."""
_TIE_BREAK_BYTES = 256


class Term(NamedTuple):
    field: str
    descending: bool = False
    nulls_first: bool = False

    def __repr__(self) -> str:
        direction, nulls = "DESC" if self.descending else "ASC", "FIRST" if self.nulls_first else "LAST"
        return repr(f"{self.field} {direction} NULLS {nulls}")


Terms = Iterable[tuple[str, bool, bool]]


def checked_terms(type: RecordType, given: Terms, what: str) -> tuple[Term, ...]:
    """A field that is named again can change no order, and is left out."""
    terms: dict[str, Term] = {}
    for term in given:
        terms.setdefault(term[0], Term(*term))
    key_fields(type, list(terms), what)
    return tuple(terms.values())


class SortKey:
    """No key is the start of another. A null is 00 or FF, and a value starts with 01, or descending, FE."""

    def __init__(self, type: RecordType, terms: Iterable[Term]) -> None:
        listed = list(terms)
        self._key = Key(type, [term.field for term in listed])
        self._turns = bytes(term.descending + 2 * (not term.nulls_first) for term in listed)

    def encode(self, rows: list[Any]) -> list[bytes]:
        return self.of(Batch.derived(rows, [1] * len(rows)))

    def of(self, batch: Batch) -> list[bytes]:
        return self._key.codec.encode_turned(
            list(map(batch.vector, self._key.fields)), len(batch), self._turns
        )


class RowOrder:
    """Rows in groups, each of which is in order. The fields of `tie_break`, and then a hash, settle ties."""

    def __init__(
        self, type: RecordType, by: Sequence[str], terms: Sequence[Term], tie_break: Sequence[str]
    ) -> None:
        self._by, self._terms = Key(type, by), SortKey(type, terms)
        self._rest = SortKey(type, map(Term, tie_break))
        self._texts = texts_among(type, [*by, *(term.field for term in terms)])

    def keys(self, batch: Batch) -> tuple[list[bytes], list[bytes]]:
        """Each row's group and sort key. Raises RowError for a value that is too long."""
        groups, orders = self._by.of(batch), self._terms.of(batch)
        if self._texts and max(longest(groups), longest(orders)) > LONGEST_KEPT:
            check_lengths(batch.rows, self._texts)
        return groups, orders

    def tie_keys(self, batch: Batch, packed: list[bytes]) -> list[bytes]:
        rests = self._rest.of(batch)
        return [rest[:_TIE_BREAK_BYTES] + digest(row) for rest, row in zip(rests, packed, strict=True)]


def texts_among(type: RecordType, fields: Iterable[str]) -> list[str]:
    return [field for field in fields if type.fields[field].kind in ("str", "bytes")]


def check_lengths(rows: list[Any], texts: Sequence[str]) -> None:
    for field in texts:
        if longest(column(rows, field)) > LONGEST_KEPT:
            raise RowError(f"{field} is too long to group by or compare: the limit is {LONGEST_KEPT:,}.")
