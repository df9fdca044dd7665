"""Works out a record type from rows that have no schema, such as those of a CSV file."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain, islice
from typing import Annotated, Any
from uuid import UUID

import msgspec

from pipeline.data.class_text import class_name, identifier
from pipeline.data.types import FieldType, Precision, RecordType, derive, record, record_type
from pipeline.publish.files.columns import plain_name
from pipeline.publish.files.opening import UNDECODABLE, Input, import_pyarrow
from pipeline.publish.files.options import BadValue, FileError, ReadOptions, shown
from pipeline.publish.files.quoting import allow_long_cells
from pipeline.publish.files.readers import Reader, damage_explained
from pipeline.publish.files.values import NULLS

_CLOCK = r"\d\d:\d\d(:\d\d(\.\d+)?)?"
_QUOTED = {
    date: r"\d{4}-\d\d-\d\d",
    datetime: rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK} ?(?P<zone>Z|UTC|[-+]\d\d(:?\d\d)?)?",
    time: _CLOCK,
    UUID: r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}
# A leading zero makes it a code, such as a postcode.
_BARE = {
    bool: "true|false",
    int: r"-?(0|[1-9]\d{0,17})",
    float: r"-?(0|[1-9]\d*)(\.\d+(e[-+]?\d{1,4})?|e[-+]\d{1,4})",
}
# These may as well be codes, so they stay text, with a remark.
_SPELLED = {
    "numbers": re.compile(r"-?\d{1,3}([ .,'\xa0\u202f]\d{3})+([.,]\d+)?|-?\d+,\d+", re.ASCII),
    "dates or times": re.compile(
        r"((\d\d?[./-]){2}\d{4}|\d{4}([./]\d\d?){2}|(\d\d?[ -]\w{3,9}|\w{3,9} \d\d?,?)[ -]\d{4})( \d\d?:.*)?",
        re.ASCII,
    ),
}
_MOST_COLUMNS, _DEEPEST, _MONEY = 1_000, 32, 2


class _Seen:
    """What has been found in one column. With `bare`, numbers and nulls are spelled as text."""

    def __init__(self, bare: bool, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise FileError(f"The rows are nested more than {_DEEPEST} deep.")
        self._bare, self._depth = bare, depth
        self.kinds = Counter[type]()
        self.null = self.naive = self.infinite = False
        self.null_words = 0
        self.texts = Counter[str]()  # by what they look like
        self.first_text = ""
        self.scales, self.digits = set[int](), 0
        self.whole_digits, self.wide = 0, False  # of the integers, and whether one is over 64 bits
        self.parts: dict[str, _Seen] = {}

    def part(self, name: str) -> "_Seen":
        if name not in self.parts:
            if len(self.parts) == _MOST_COLUMNS:
                raise FileError(f"The rows have more than {_MOST_COLUMNS:,} different columns.")
            self.parts[name] = _Seen(self._bare, self._depth + 1)
        return self.parts[name]

    def add(self, value: Any) -> None:
        if value is None or (self._bare and value == ""):
            self.null = True
        elif isinstance(value, str):
            self._add_text(value.strip())
        else:
            self.kinds[next(k for k in type(value).__mro__ if not k.__module__.startswith("pandas"))] += 1
            self.naive |= isinstance(value, datetime) and not value.tzinfo
            if isinstance(value, Decimal) and value.is_finite():
                self._add_digits(value)
            elif isinstance(value, Decimal | float):
                self.infinite |= not math.isfinite(value)
            elif isinstance(value, int):
                self._add_integer(value)
            for name, each in value.items() if isinstance(value, dict) else ():
                self.part(name).add(each)
            for each in value if isinstance(value, list) else ():
                self.part("").add(dict([each]) if isinstance(each, tuple) else each)

    def _add_integer(self, number: int) -> None:
        self.whole_digits = max(self.whole_digits, Decimal(number).adjusted() + 1)
        self.wide |= not -(2**63) <= number < 2**63

    def _add_digits(self, number: Decimal) -> None:
        self.scales.add(max(-int(number.as_tuple().exponent), 0))
        self.digits = max(self.digits, number.adjusted() + 1)

    def _add_text(self, text: str) -> None:
        if text.lower() in NULLS:
            self.null_words += 1
            return
        for kind, pattern in (_QUOTED | _BARE if self._bare else _QUOTED).items():
            if found := re.fullmatch(pattern, text, re.IGNORECASE | re.ASCII):
                self.kinds[kind] += 1
                self.naive |= kind is datetime and not found["zone"]
                if kind is float:
                    self._add_digits(Decimal(text))
                elif kind is int:
                    self._add_integer(int(text))
                return
        self.kinds[str] += 1
        self.first_text = self.first_text or text
        self.texts[next((k for k, form in _SPELLED.items() if form.fullmatch(text[:100])), "")] += 1

    def doubt_of_text(self) -> str | None:
        """Why a column that is taken for text may be meant as something else."""
        typed = self.kinds.total() - self.kinds[str]
        if len(self.texts) == 1 and "" not in self.texts:
            return f"if these are {next(iter(self.texts))}, such a field reads them too"
        if typed > self.kinds[str] > 0:
            return f"most values are of another type, but one is {shown(self.first_text)}"
        return None

    def annotation(self, name: str, exact: bool) -> Any:
        """`exact`: its decimals were stored as such, and not just written with a point."""
        kinds: set[Any] = set(self.kinds) or {str}
        found: Any
        if kinds <= {int, float, Decimal} and (kinds != {int} or self.wide):
            money = self.scales == {_MONEY} and self.digits < 16
            decimal = money or (exact and self.scales) or (self.wide and float not in kinds)
            digits, scale = max(self.digits, self.whole_digits), max(self.scales, default=0)
            size = Precision(max(18, digits + scale), scale) if decimal and not self.infinite else None
            found = Annotated[Decimal, size] if size else float
        elif kinds == {dict} and self.parts:
            found = self.record(name, exact)
        elif kinds == {list}:
            found = list[self.part("").annotation(name, exact)]  # type: ignore[misc]
        else:
            found = dict[str, str] if kinds == {dict} else kinds.pop() if len(kinds) == 1 else str
        return found | None if self.null or (self.null_words and found is not str) else found

    def record(self, name: str, exact: bool) -> type:
        taken, annotations, renamed = set(self.parts), {}, {}
        for column, seen in self.parts.items():
            seen.null |= seen.kinds.total() + seen.null_words < self.kinds[dict]
            field = identifier(column.lower() if self._bare and " " in column else column, taken)
            annotations[field] = seen.annotation(f"{name}{class_name(field)}", exact)
            if field != column and not (self._bare and plain_name(field) == plain_name(column)):
                renamed[field] = msgspec.field(name=column)
        return record(name)(type(name.rpartition(".")[2], (), {"__annotations__": annotations, **renamed}))


def inferred(
    name: str, rows: Iterable[Mapping[str, Any]], *, bare: bool = False, exact: bool = False
) -> tuple[RecordType, dict[str, str]]:
    """The type, and a remark for each field that the rows leave in doubt."""
    seen = _Seen(bare)
    for row in rows:
        seen.add({column: value for column, value in row.items() if column not in _NO_FIELDS})
    if not seen.parts:
        raise FileError("There are no rows to tell the columns' types from.")
    made, notes = record_type(seen.record(name, exact)), {}
    for (field, type), column in zip(made.fields.items(), seen.parts.values(), strict=True):
        if not column.kinds and not column.null_words:
            notes[field] = "it never has a value"
        elif column.naive and type.kind == "datetime":
            notes[field] = "its times have no zone, so name one when you read them"
        elif not bare and type.kind == "str" and column.kinds.keys() - {str, *_QUOTED}:
            notes[field] = "it holds values of several types"
        elif type.kind == "str" and (doubt := column.doubt_of_text()):
            notes[field] = doubt
    return made, notes


_NO_FIELDS = ("", "op", "__index_level_0__", "Unnamed: 0")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header(source: Input, options: ReadOptions) -> list[str]:
    """The first line with as many cells as most lines have. A spreadsheet pads its titles to that width,
    so lines that are mostly empty are passed over.
    """
    allow_long_cells()
    with source.text() as text:
        top = [line for line in islice(iter(lambda: text.readline(1 << 20), ""), 100) if line.strip()]
    given = {"tab": "\t", "\\t": "\t"}.get(options.delimiter or "", options.delimiter)
    best: list[str] = []
    for mark in given[:1] if given else ",;\t|":
        lines = [next(csv.reader([line.rstrip("\r\n")], delimiter=mark)) for line in top]
        for width, _ in Counter(map(len, lines)).most_common(1):
            wide = [line for line in lines if len(line) == width]
            most = max(map(_filled, wide))
            filled = (line for line in wide if 2 * _filled(line) > most)
            best = max(best, next(filled, wide[0]), key=len)
    if UNDECODABLE in "".join(best):
        raise FileError(f"{source.name}: {source.undecodable}.")
    return [name.strip() for name in best]


def rows_of(source: Input, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """Of a file that is not Avro, which has a schema."""
    if source.format == "parquet":
        with source.binary() as stream, damage_explained(source):
            for batch in import_pyarrow(source.name).parquet.ParquetFile(stream).iter_batches(2048):
                yield from batch.to_pylist(maps_as_pydicts="lossy")
        return
    is_table = source.format in ("csv", "tsv")
    names = {plain_name(name) for name in _header(source, options)} if is_table else set()
    texts = dict.fromkeys(sorted(names.difference(_NO_FIELDS)))
    type = inferred("file.Row", [texts])[0] if texts else derive("file", {"_": FieldType("str")})
    options = replace(options, rows_at=options.rows_at or ".")
    records = iter(Reader(source, type, options))
    first = list(islice(records, 2))
    if not is_table and len(first) == 1 and options.rows_at == "." and isinstance(only := first[0][1], dict):
        lists = [each for each in only.values() if isinstance(each, list)]
        if len(lists) == 1 and lists[0] and all(isinstance(each, dict) for each in lists[0]):
            first = list(enumerate(lists[0]))
    for place, row in chain(first, records):
        if isinstance(row, BadValue):
            raise FileError(f"{source.name}, line {place}: {row.problem}.")
        yield {column: None if value in options.null else value for column, value in row.items()}
