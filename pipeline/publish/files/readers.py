"""Each file format as a stream of (place, values by column). The place is a line, or else a row's number."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

import fastavro

from pipeline.publish.files.opening import UNDECODABLE, Input, import_pyarrow
from pipeline.publish.files.options import LONGEST_ROW, BadValue, FileError, ReadOptions, shown

# A row of the wrong shape comes as a BadValue, so that the reader can go on to the next.
Records = Iterator[tuple[int, dict[str, Any] | BadValue]]

_HEADER_WITHIN = 100
_TOO_LONG = f"a row is longer than {LONGEST_ROW // 2**20} MB"


def plain_name(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


class Reader:
    """Can be iterated any number of times, also while another pass is under way."""

    def __init__(self, source: Input, fields: Collection[str], options: ReadOptions) -> None:
        self._source = source
        self._fields = fields
        self._known = {plain_name(name) for name in (*fields, "op")}
        self._options = options
        self.unit = "row" if source.format in ("avro", "parquet") else "line"
        self.is_table = source.format in ("csv", "tsv")
        self.delimiter = ""

    def __iter__(self) -> Records:
        if self.is_table:
            return self._table()
        return self._json() if self.unit == "line" else self._binary()

    def _error(self, line: int, problem: str) -> FileError:
        return FileError(f"{self._source.name}, line {line}: {problem}")

    def _lines(self, text: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_ROW), ""), 1):
            if len(line) == LONGEST_ROW:
                raise self._error(number, f"{_TOO_LONG}.")
            if not line.isascii():
                if UNDECODABLE in line:
                    raise self._source.undecodable(number)
                line = line.removeprefix("\ufeff")
            yield line

    def _table(self) -> Records:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        with self._source.text() as text:
            lines = self._lines(text)
            top = list(islice(lines, _HEADER_WITHIN))
            if not any(line.strip() for line in top) and not any(line.strip() for line in lines):
                return
            above, header, padded = self._find_header(top)
            names = [name.strip() for name in header]
            if twice := next((name for name in names if name and names.count(name) > 1), None):
                raise self._error(above + 1, f"the header has two columns named {shown(twice)}.")
            rows = csv.reader(
                chain(top[above + 1 :], lines), delimiter=self.delimiter, skipinitialspace=padded, strict=True
            )
            width = len(names)
            while not names[width - 1]:
                width -= 1
            number = above + 2
            try:
                for cells in rows:
                    joined = "".join(cells).strip()
                    if padded:
                        cells = [cell.strip() for cell in cells]
                    # Files joined end to end repeat their header, and DOS ends a file with Ctrl-Z.
                    if joined not in ("", "\x1a") and cells != header and cells != names:
                        yield number, self._record(names, width, cells)
                    number = above + 2 + rows.line_num
            except csv.Error as error:
                raise self._error(
                    number, f'the quotes do not pair up ({error}). Inside quotes, write " as "".'
                ) from None

    def _record(self, names: list[str], width: int, cells: list[str]) -> dict[str, Any] | BadValue:
        if len(cells) < width:
            return BadValue(f"the row ends after {len(cells)} of {width} columns", names[len(cells)])
        if len(cells) > width and "".join(cells[width:]).strip():
            return BadValue(
                f"the row has {len(cells)} columns, but the header has {width}. "
                f"Put quotes around values that hold {self.delimiter!r}"
            )
        return dict(zip(names, cells, strict=False))

    def _find_header(self, top: list[str]) -> tuple[int, list[str], bool]:
        """The first of the lines that name the most fields: its index, its cells, and if they are padded."""
        given = self._options.delimiter or ("\t" if self._options.format == "tsv" else None)
        given = "\t" if given in ("tab", "\\t") else given
        if given and (len(given) > 1 or given in '"\r\n'):
            raise FileError(f"--delimiter is {given!r}, but must be one character, or the word tab.")

        def split(line: str, delimiter: str, padded: bool = True) -> list[str]:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), [])

        def score(choice: tuple[int, str]) -> tuple[int, int]:
            cells = split(top[choice[0]][:100_000], choice[1])
            return len(self._known & set(map(plain_name, cells))), -choice[0]

        best = max(((index, mark) for index in range(len(top)) for mark in given or ",;\t|"), key=score)
        index, self.delimiter = best
        if not score(best)[0]:
            raise self._error(
                1,
                f"no header names the columns. It should have: {', '.join(self._fields)}. "
                "If it does, give --delimiter or --format.",
            )
        header = split(top[index], self.delimiter)
        for number, line in enumerate(top[:index], 1):
            if sum(bool(cell.strip()) for cell in split(line, self.delimiter)) >= max(3, len(header)):
                raise self._error(number, f"this looks like a row, but the header is on line {index + 1}.")
        # One stray space in a header is a slip. Spaces all along it are layout, and so are those in the rows.
        raw = split(top[index], self.delimiter, padded=False)
        spaced = sum(cell != cell.strip() for cell in raw)
        padded = spaced > 0 and 2 * spaced >= len(raw)
        return index, header if padded else raw, padded

    def _json(self) -> Records:
        with self._source.text() as text:
            for number, value in _JsonValues(text, self._source):
                rows = [value]
                if isinstance(value, dict) and not self._known & set(map(plain_name, islice(value, 3))):
                    rows = self._unwrapped(value)
                for row in rows:
                    yield number, row if isinstance(row, dict) else BadValue("a row must be a JSON object")

    def _unwrapped(self, value: dict[str, Any]) -> list[Any]:
        """The rows of an object such as {"data": [...]}, or else the object itself."""
        lists = [item for item in value.values() if isinstance(item, list)]
        return lists[0] if len(lists) == 1 and not self._known & set(map(plain_name, value)) else [value]

    def _binary(self) -> Records:
        number = 0
        with self._source.binary() as stream:
            try:
                rows = self._parquet(stream) if self._source.format == "parquet" else _avro(stream)
                for number, row in enumerate(rows, 1):
                    yield number, row if isinstance(row, dict) else BadValue("a row must be a record")
            except FileError:
                raise
            # Neither library keeps to any set of errors when its input is damaged.
            except Exception as error:
                raise FileError(
                    f"Cannot read {self._source.name} as {self._source.format.title()} at row {number + 1}: "
                    f"{' '.join(str(error).split())[:300] or 'it is damaged or cut short'}."
                ) from None

    def _parquet(self, stream: IO[bytes]) -> Iterator[Any]:
        arrow = import_pyarrow(self._source.name)
        file = arrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        for batch in file.iter_batches(batch_size=2048, use_threads=False):
            columns = {}
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if arrow.types.is_timestamp(column.type) and column.type.unit == "ns":
                    column = column.cast(arrow.timestamp("us", column.type.tz), safe=False)
                columns[name] = column
            yield from arrow.table(columns).to_pylist()


def _avro(stream: IO[bytes]) -> Iterator[Any]:
    return fastavro.reader(stream, return_record_name=True, return_record_name_override=True)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        seen: set[str] = set()
        for name, _ in pairs:
            if name in seen:
                raise ValueError(f"an object has the key {shown(name)} twice")
            seen.add(name)
    return values


JSON = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)


class _JsonValues:
    """The values of a JSON array, or of JSON Lines, read a piece at a time."""

    _SPACE = re.compile(r"[\s\ufeff\x1a]*")

    def __init__(self, text: IO[str], source: Input) -> None:
        self._text = text
        self._source = source
        self._buffer = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while mark := self._peek():
            if mark != "[":
                yield self._line, self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._line, self._value()
                if self._peek() == ",":
                    self._at += 1
                elif self._peek() != "]":
                    raise self._error(self._line, "expected , or ] after a row")
            self._at += 1

    def _error(self, line: int, problem: str) -> FileError:
        return FileError(f"{self._source.name}, line {line}: this is not valid JSON: {problem}.")

    def _line_at(self, position: int) -> int:
        return self._line + self._buffer.count("\n", self._at, position)

    def _advance(self, position: int) -> None:
        self._line, self._at = self._line_at(position), position

    def _fill(self) -> bool:
        more = self._text.read(max(2**16, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        if UNDECODABLE in more:
            raise self._source.undecodable(self._line_at(self._buffer.index(UNDECODABLE)))
        return bool(more)

    def _peek(self) -> str:
        while True:
            if space := self._SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if self._at < len(self._buffer) or not self._fill():
                return self._buffer[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                line = self._line_at(error.pos)
                # No token spans lines, so an error before the last line is not for want of more text.
                if self._buffer.find("\n", error.pos) < 0:
                    if len(self._buffer) - self._at > LONGEST_ROW:
                        raise FileError(f"{self._source.name}, line {self._line}: {_TOO_LONG}.") from None
                    if self._fill():
                        continue
                raise self._error(line, error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except RecursionError:
                raise self._error(self._line, "it is nested too deeply") from None
            except (ValueError, ArithmeticError) as error:
                raise self._error(self._line, str(error)[:100]) from None
            self._advance(end)
            return value
