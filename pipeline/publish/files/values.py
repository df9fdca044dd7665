"""From a file's values, which may be text or already typed, to the fields of a row."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import time
from decimal import Decimal
from typing import Any
from uuid import UUID

from pipeline.data.formats.choices import Debezium
from pipeline.data.scalars import parse_uuid
from pipeline.data.types import FieldType, RecordType, record_type
from pipeline.errors import suggest
from pipeline.publish.files.columns import DELETED, Columns, plain_name
from pipeline.publish.files.json_rows import JSON
from pipeline.publish.files.opening import MARK_UNDECODABLE, UNDECODABLE
from pipeline.publish.files.options import BadValue, ReadOptions, shown
from pipeline.publish.files.readers import Reader
from pipeline.publish.files.spellings import Binary, Column, Numbers, Times
from pipeline.publish.files.typed import Typed, TypedReader

Convert = Callable[[Any], Any]

NULLS = frozenset({"", "null", "none", "nil", "na", "n/a", "#n/a", "<na>", "nan", "nat", "\\n", "-"})
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1", "\1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0", "\0"), False)
_PLACEHOLDERS = (Debezium().placeholder, Debezium().placeholder.encode())
_UNJUDGED = (Typed, bytes, BadValue)
_log = logging.getLogger("pipeline.publish")
_NOT_FINITE = frozenset({"nan", "inf", "infinity"})


class RowMaker:
    """Makes the rows of one record type. Its methods raise BadValue."""

    def __init__(self, type: RecordType, reader: Reader, options: ReadOptions, within: str = "") -> None:
        """`within` is the outermost field, if the type is nested."""
        self._type = type
        self._reader = reader
        self._options = options
        self._nested = bool(within)
        self._from_table = reader.is_table and not within
        columns = Columns(type)
        self._defaulted, self._optional = columns.defaulted, columns.optional
        self._ignored: set[str] = set()
        self._converters = {
            name: self._converter(field, name, within or name) for name, field in type.fields.items()
        }
        self._by_plain_name = {"op": "op"} | columns.names
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    def columns(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The file's name for each field that it has, and for "op"."""
        names = tuple(values)
        if (layout := self._layouts.get(names)) is None:
            if len(self._layouts) > 1000:
                self._layouts.clear()
            layout = self._layouts[names] = self._match(names)
        return layout

    def row(self, values: Mapping[str, Any]) -> Any:
        return self._type.cls(**self.fields(values, self._type.fields))

    def fields(self, values: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        columns = self.columns(values)
        made: dict[str, Any] = {}
        for name in names:
            column = columns.get(name)
            if column is None:
                if name in self._defaulted:
                    continue
                # JSON writers leave nulls out. A table without the column is more likely a mistake.
                if self._from_table or not self._type.fields[name].nullable:
                    raise BadValue("it is missing, and the field has no default", name)
                made[name] = None
                continue
            try:
                value = self._converters[name](values[column])
            except BadValue as error:
                error.column = f"{column}.{error.column}" if error.column else column
                raise
            if value is None and not self._type.fields[name].nullable:
                if name in self._defaulted:
                    continue
                found = "it is empty" if values[column] in ("", None) else f"it is {shown(values[column])}"
                raise BadValue(f"{found}, but the field needs a value", column)
            if self._from_table and value == "" and name in self._type.primary_key:
                raise BadValue("it is empty, but it is part of the primary key", column)
            made[name] = value
        return made

    def _match(self, names: tuple[str, ...]) -> dict[str, str]:
        layout: dict[str, str] = {}
        extra = []
        for name in names:
            field = name if name in self._type.fields else self._by_plain_name.get(plain_name(str(name)))
            # Beside a column with a field's very name, one that only resembles it is another column.
            outdone = field != name and field in names
            if field is None or outdone or (self._nested and field not in self._type.fields):
                extra.append(name)
            elif layout.setdefault(field, name) != name:
                raise BadValue(f"it and column {layout[field]} both name the field {field}", name)
        # A data frame's index has no name, and an Open Data Fabric export has columns of its own.
        harmless = {"", "Unnamed: 0", "__index_level_0__", DELETED}
        harmless |= {"offset", "system_time", "event_time"} if "op" in layout else set()
        # Beside a field that may be left out and is, an unknown column is likely its misspelling.
        suspect = self._nested or not self._optional <= layout.keys()
        for name in extra:
            if name in harmless or self._options.ignore_extra_columns:
                continue
            if suspect:
                raise BadValue(
                    f"{self._type.name} has no such field. {suggest(str(name), self._type.fields)} "
                    "To leave the column out, give --ignore-extra-columns",
                    str(name)[:60],
                )
            if name not in self._ignored and len(self._ignored) < 20:
                self._ignored.add(name)
                _log.warning("Leaving out column %s: %s has no such field.", shown(name), self._type.name)
        return layout

    def _converter(self, field: FieldType, name: str, outer: str) -> Convert:
        """`name` is empty for the items of a list or a map, which are not a column."""
        convert, words = self._for_kind(field, name, outer), self._options.null
        is_text, plain = field.kind in ("str", "bytes"), self._plain(field)
        # In a text field NA is Namibia, and only the user can say otherwise.
        empty_is_null = self._from_table and name and field.nullable and self._options.quoting != "backslash"
        nulls = {*words, ""} if empty_is_null else set(words)
        kept = {symbol.lower() for symbol in field.symbols} | ({"nan"} if field.kind == "float" else set())
        blanks = (NULLS - kept) | {word.lower() for word in words}

        def read(value: Any) -> Any:
            if type(value) is not str and isinstance(value, _UNJUDGED):
                value = plain(value)
            if type(value) is not str:
                # Data frames spell a missing value as NaN.
                missing = (
                    type(value) is float and value != value and field.kind not in ("float", "str", "bytes")
                )
                return None if value is None or missing else convert(value)
            if field.scalar and UNDECODABLE in value:
                raise self._reader.undecodable()
            if is_text:
                return None if value in nulls else convert(value)
            value = value.strip()
            return None if value.lower() in blanks else convert(value)

        return read

    def _plain(self, field: FieldType) -> Convert:
        """Turns what a reader has left unjudged into what a text file might have held."""
        typed = TypedReader(field, self._options.time_zone is not None)

        def plain(value: Any) -> Any:
            if isinstance(value, BadValue):
                raise value
            if type(value) is Typed:
                return typed.read(value)
            if field.kind == "bytes" or (field.kind == "uuid" and len(value) == 16):
                return value
            # Impala and older Hive and Spark do not mark text as such.
            return value.decode(errors=MARK_UNDECODABLE)

        return plain

    def _key(self, key: Any) -> Any:
        if type(key) is str and UNDECODABLE in key:
            raise self._reader.undecodable()
        return key

    def _for_kind(self, field: FieldType, name: str, outer: str) -> Convert:
        column, key = self._column(name), self._key
        match field.kind:
            case "int" | "float" | "decimal":
                whole = field.kind == "int"
                numbers = Numbers(self._options, column, lambda: self._reader.delimiter == ";", whole)
                number = {"int": _int, "float": _float, "decimal": _decimal}[field.kind]
                return lambda value: number(value, numbers)
            case "datetime":
                return Times(self._options, column, outer).moment
            case "date":
                return Times(self._options, column, outer).day
            case "time":
                times = Times(self._options, column, outer)
                return lambda value: value if isinstance(value, time) else times.time_of_day(str(value))
            case "enum":
                return lambda value: _symbol(value, field)
            case "list" | "map":
                assert field.item is not None
                item = self._converter(field.item, "", outer)
                if field.kind == "list":
                    return lambda value: [item(each) for each in _structure(value, list)]
                return lambda value: {key(at): item(each) for at, each in _structure(value, dict).items()}
            case "record" | "union":
                types = map(record_type, field.records)
                makers = [RowMaker(each, self._reader, self._options, outer) for each in types]
                return lambda value: _record(value, makers)
            case "bytes":
                spelled = Binary(self._options, column)
                return lambda value: _bytes(value, spelled)
        return {"str": _text, "bool": boolean, "uuid": _uuid}[field.kind]

    def _column(self, name: str) -> Column:
        def texts() -> Iterator[str]:
            for _, values in self._reader if name and not self._nested else ():
                with suppress(BadValue):
                    if isinstance(values, dict) and (column := self.columns(values).get(name)):
                        if type(value := values[column]) is bytes:
                            value = value.decode(errors=MARK_UNDECODABLE)
                        yield str(value).strip() if type(value) in (str, int) else ""

        return texts


def _wrong(value: object, expected: str) -> BadValue:
    return BadValue(f"{shown(value)} is not {expected}")


def _decimal(value: Any, numbers: Numbers) -> Decimal:
    if isinstance(value, str):
        return numbers.read(value)
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return Decimal(str(value))
    raise _wrong(value, "a number")


def _int(value: Any, numbers: Numbers) -> int:
    if type(value) is int or (type(value) is str and len(value) < 19 and value.isascii() and value.isdigit()):
        return int(value)
    number = _decimal(value, numbers)
    if not number.is_finite() or number.adjusted() > 19 or number != number.to_integral_value():
        raise _wrong(value, "a whole number of at most 19 digits")
    exponent = number.as_tuple().exponent
    if isinstance(value, str) and number.adjusted() >= 11 and isinstance(exponent, int) and exponent > 0:
        raise BadValue(f"{shown(value)} looks like a long number that a spreadsheet has rounded")
    return int(number)


def _float(value: Any, numbers: Numbers) -> float:
    if type(value) is float or (type(value) is str and value.lower()[value[0] in "+-" :] in _NOT_FINITE):
        return float(value)
    number = float(_decimal(value, numbers))
    if number in (float("inf"), float("-inf")):
        raise _wrong(value, "within the range of a float")
    return number


def _sent(value: Any) -> Any:
    if value == _PLACEHOLDERS[type(value) is bytes]:
        raise BadValue("Debezium left the value out. Export the rows from a table that has them whole")
    return value


def _text(value: Any) -> str:
    if isinstance(value, str | int | UUID) and not isinstance(value, bool):
        return str(_sent(value))
    raise _wrong(value, "text")


def _bytes(value: Any, spelled: Binary) -> bytes:
    if not isinstance(value, bytes | str):
        raise _wrong(value, "base64")
    return bytes(_sent(value if isinstance(value, bytes) else spelled.read(value)))


def boolean(value: Any) -> bool:
    if (found := _BOOLEANS.get(str(value).lower())) is None:
        raise _wrong(value, "true or false")
    return found


def _uuid(value: Any) -> UUID:
    with suppress(ValueError):
        return UUID(bytes=value) if isinstance(value, bytes) else parse_uuid(str(value))
    raise _wrong(value, "a UUID")


def _symbol(value: Any, field: FieldType) -> Any:
    found = (
        [value] if value in field.symbols else [s for s in field.symbols if s.lower() == str(value).lower()]
    )
    if len(found) != 1:
        raise _wrong(value, f"one of {', '.join(field.symbols)}")
    return field.enum(found[0]) if field.enum else found[0]


def _structure(value: Any, kind: type) -> Any:
    found = value
    with suppress(ValueError, TypeError, ArithmeticError, RecursionError):
        if isinstance(value, str):
            found = JSON.decode(value)
    if not isinstance(found, kind):
        raise _wrong(value, "a JSON array" if kind is list else "a JSON object")
    return found


def _record(value: Any, makers: list[RowMaker]) -> Any:
    """The branch of a union is named, as in {"Opened": {...}}, or is the only one that fits."""
    values = dict([value]) if isinstance(value, tuple) and len(value) == 2 else _structure(value, dict)
    if len(values) == 1:
        [(name, inner)] = values.items()
        for maker in makers:
            type = maker._type
            if name in (type.name, type.name.rpartition(".")[2]) and name not in type.fields:
                return maker.row(_structure(inner, dict))
    if len(makers) == 1:
        return makers[0].row(values)
    rows = []
    for maker in makers:
        with suppress(BadValue):
            rows.append(maker.row(values))
    if len(rows) != 1:
        names = [maker._type.name for maker in makers]
        raise BadValue(
            f"it fits {'several' if rows else 'none'} of {', '.join(names)}. "
            f'Name its type, as in {{"{names[0]}": {{...}}}}'
        )
    return rows[0]
