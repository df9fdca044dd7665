"""Lists, maps and records. A list's first item is number 1, and its last is -1."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from hashlib import blake2b
from typing import Any

from pipeline.data.fields import FieldType
from pipeline.data.rows import RowCodec
from pipeline.data.types import derive, record_type
from pipeline.errors import DefinitionError, suggest
from pipeline.expr import logic
from pipeline.expr.arithmetic import checked
from pipeline.expr.casts import EXACT, cast, fitting, unify
from pipeline.expr.functions.conditions import in_order
from pipeline.expr.functions.registry import fixed, function, generic, sized
from pipeline.expr.python import call
from pipeline.expr.tree import Constant, Expr, Function, always, never
from pipeline.expr.types import (
    BOOL,
    BYTES,
    DIGITS,
    FLOAT,
    INT,
    NULL,
    NUMBERS,
    TEXT,
    Mistake,
    common,
    decimal,
    list_of,
    nullable,
    sql_name,
    stored,
)

_STRUCT_FIELDS: dict[type, Mapping[str, FieldType]] = {}
"""As they were computed. A class stores a TIMESTAMP as a TIMESTAMPTZ, and a REAL as a DOUBLE."""


def item_type(items: Expr) -> FieldType:
    return items.type.item or NULL


def _ordered_item(items: Expr) -> Expr:
    if (type := item_type(items)).item or type.records or type.kind == "interval":
        raise Mistake(f"The items of a {sql_name(items.type)} cannot be ordered.")
    return cast(items, list_of(nullable(TEXT, type.nullable))) if type.kind == "enum" else items


@generic("list_value list_pack", "any")
def list_value(*items: Expr) -> Expr:
    unified = unify(items) if items else []
    function = Function("list_value", lambda *values: list(values), strict=False, nulls=never)
    return call(function, unified, list_of(common([each.type for each in unified] or [NULL])))


@generic("length len array_length", "list")
@generic("cardinality", "map")
def _length(items: Expr) -> Expr:
    return call(Function("length", len), [items], INT)


@generic("list_extract list_element array_extract", "list", INT)
def _item(items: Expr, place: Expr) -> Expr:
    def run(values: list[Any], at: int) -> Any:
        return values[at - (at > 0)] if 0 < abs(at) <= len(values) else None

    return call(Function("list_extract", run, nulls=always), [items, place], item_type(items))


@function("array_extract")
def _character(text: str, at: int) -> str:
    return text[at - (at > 0)] if 0 < abs(at) <= len(text) else ""


@generic("map_extract_value array_extract", "map", TEXT)
def _entry(entries: Expr, key: Expr) -> Expr:
    return call(Function("map_extract_value", dict.get, nulls=always), [entries, key], item_type(entries))


@generic("struct_extract array_extract", "record union", TEXT)
def _field(row: Expr, name: Expr) -> Expr:
    """A field of a union is null in the members that lack it."""
    members = [_STRUCT_FIELDS.get(cls) or record_type(cls).fields for cls in row.type.records]
    wanted = fixed(name, "A field's name")
    known = [field for fields in members for field in fields]
    if (
        field := next((f for f in (wanted, *known) if f in known and f.lower() == wanted.lower()), None)
    ) is None:
        raise Mistake(f"{row.type} has no field {wanted!r}. {suggest(wanted, known)}")
    found = [fields.get(field, NULL) for fields in members]
    if len({nullable(each) for each in found if each is not NULL}) > 1:
        raise Mistake(f"The field {field!r} has different types in {row.type}. Use a Python function.")
    type = common(found)
    function = Function(
        "struct_extract", template="getattr({0}, {1}, None)", nulls=always if type.nullable else any
    )
    return call(function, [row, Constant(field, TEXT)], type)


@cache
def _struct_class(fields: tuple[tuple[str, FieldType], ...]) -> type:
    name = blake2b(repr([(field, str(type)) for field, type in fields]).encode(), digest_size=6).hexdigest()
    cls: type = derive(f"struct.s{name}", {field: stored(each) for field, each in fields}).cls
    _STRUCT_FIELDS[cls] = dict(fields)
    return cls


def _as_field(type: FieldType) -> FieldType:
    if type.item:
        return replace(type, item=_as_field(type.item))
    return type if type.kind in ("timestamp", "real") else stored(type)


def struct(fields: Mapping[str, Expr]) -> Expr:
    try:
        cls = _struct_class(tuple((name, nullable(_as_field(each.type))) for name, each in fields.items()))
    except DefinitionError as error:
        raise Mistake(str(error)) from None
    names = list(fields)
    function = Function(
        f"STRUCT<{', '.join(names)}>",
        lambda *values: cls(**dict(zip(names, values, strict=True))),
        strict=False,
        nulls=never,
    )
    return call(function, list(map(logic.canonical, fields.values())), FieldType("record", records=(cls,)))


def packed(value: Expr) -> Expr:
    """Bytes that are equal just when the values are, for a list or a struct to be counted by."""
    type = derive("_rows.packed", {"value": nullable(stored(value.type), False)})
    codec = RowCodec(type)
    return call(Function("PACKED", lambda given: codec.pack(type.build([[given]])[0])), [value], BYTES)


@generic("list_slice array_slice", "list", INT, INT)
@generic("array_slice", TEXT, INT, INT)
def _slice(items: Expr, first: Expr, last: Expr) -> Expr:
    def run(values: Sequence[Any], low: int, high: int) -> Sequence[Any]:
        return values[low - (low > 0) : high if high >= 0 else (high + 1 or None)]

    return call(Function("array_slice", run), [items, first, last], items.type)


def _with_item(items: Expr, item: Expr) -> list[Expr]:
    """A list and a value, as one type."""
    [sample, item] = unify([Expr(item_type(items), ""), item])
    return [cast(items, list_of(common([sample.type, item.type]))), item]


def _place(values: list[Any], value: Any) -> int | None:
    found = (at for at, each in enumerate(values, 1) if each == value or (each != each and value != value))
    return next(found, None)


def _has(name: str, test: Callable[[Any, Any], bool], whole: Expr, part: Expr) -> Expr:
    def run(values: Any, value: Any) -> bool | None:
        return None if values is None or (values and value is None) else test(values, value)

    return call(Function(name, run, strict=False), [whole, part], BOOL)


@generic("list_contains list_has array_contains contains", "list", "any")
def _contains(items: Expr, item: Expr) -> Expr:
    items, item = _with_item(items, item)
    if isinstance(items, Constant) and (values := [each for each in items.value or () if each is not None]):
        return logic.is_in(item, [Constant(each, item.type, items.parameter) for each in values])
    return _has("list_contains", lambda *args: _place(*args) is not None, items, item)


@generic("list_position list_indexof array_position", "list", "any")
def _position(items: Expr, item: Expr) -> Expr:
    function = Function("list_position", lambda a, b: _place(a or [], b), strict=False, nulls=always)
    return call(function, _with_item(items, item), INT)


@generic("list_concat list_cat array_concat", "list", "list")
def _concat(one: Expr, other: Expr) -> Expr:
    lists = unify([one, other])
    function = Function("list_concat", lambda a, b: (a or []) + (b or []), strict=False, nulls=never)
    return call(function, lists, lists[0].type)


@generic("list_append array_append", "list", "any")
def _append(items: Expr, item: Expr) -> Expr:
    return _concat(items, list_value(item))


@generic("||", "any", "any")
def _join(one: Expr, other: Expr) -> Expr:
    kinds = {one.type.kind, other.type.kind} - {"null"}
    args = unify([one, other]) if kinds in ({"list"}, {BYTES.kind}) else [cast(one, TEXT), cast(other, TEXT)]
    return call(Function("||", template="{0} + {1}", infix=True), args, args[0].type)


def _present(values: list[Any]) -> list[Any]:
    return [each for each in values if each is not None]


@generic("list_sort array_sort", "list")
def _sort(items: Expr) -> Expr:
    items = _ordered_item(items)
    function = Function(
        "list_sort", lambda all: sorted(_present(all), key=in_order) + [None] * all.count(None)
    )
    return call(function, [items], items.type)


@generic("list_reverse array_reverse", "list")
def _reverse(items: Expr) -> Expr:
    return call(Function("list_reverse", lambda values: values[::-1]), [items], items.type)


@generic("list_distinct array_distinct", "list")
def _distinct(items: Expr) -> Expr:
    items = logic.canonical(_ordered_item(items))
    return call(
        Function("list_distinct", lambda all: list(dict.fromkeys(_present(all)))), [items], items.type
    )


def _folded(name: str, fold: Callable[[list[Any]], Any], items: Expr, type: FieldType) -> Expr:
    function = Function(name, lambda all: fold(some) if (some := _present(all)) else None, nulls=always)
    return call(function, [items], type)


def _extreme(name: str, choose: Callable[..., Any], items: Expr) -> Expr:
    items = _ordered_item(items)
    return _folded(name, partial(choose, key=in_order), items, item_type(items))


generic("list_min", "list")(partial(_extreme, "list_min", min))
generic("list_max", "list")(partial(_extreme, "list_max", max))


@generic("list_sum", "list")
def _sum(items: Expr) -> Expr:
    if (type := item_type(items)).kind not in NUMBERS:
        raise Mistake(f"The items of a {sql_name(items.type)} cannot be added.")
    if type.kind == "int":
        return _folded("list_sum", lambda values: checked(sum(values)), items, INT)
    if type.kind != "decimal":
        return _folded("list_sum", partial(reduce, lambda a, b: a + b), items, FLOAT)
    fit = fitting(type := decimal(max(type.precision, DIGITS), type.scale))
    return _folded("list_sum", lambda values: fit(reduce(EXACT.add, values)), items, type)


@generic("array_to_string", "list", TEXT)
def to_string(items: Expr, separator: Expr) -> Expr:
    texts = cast(items, list_of(nullable(TEXT)))

    def run(values: list[Any], between: str) -> str | None:
        sized(len(values) * len(between))
        return between.join(some) if (some := _present(values)) or not values else None

    return call(Function("array_to_string", run, nulls=always), [texts, separator], TEXT)


@function("range")
def _range(first: int, end: int | None = None, step: int = 1) -> list[int]:
    first, end = (0, first) if end is None else (first, end)
    sized(math.ceil((end - first) / step) if step else 0)
    return list(range(first, end, step)) if step else []


@function("generate_series")
def _series(first: int, last: int | None = None, step: int = 1) -> list[int]:
    first, last = (0, first) if last is None else (first, last)
    return _range(first, last + (1 if step > 0 else -1), step)


@generic("map_keys", "map")
def _keys(entries: Expr) -> Expr:
    return call(Function("map_keys", sorted), [entries], list_of(TEXT))


@generic("map_values", "map")
def _values(entries: Expr) -> Expr:
    function = Function("map_values", lambda found: [found[key] for key in sorted(found)])
    return call(function, [entries], list_of(item_type(entries)))


@generic("map_contains contains", "map", TEXT)
def _has_key(entries: Expr, key: Expr) -> Expr:
    return _has("map_contains", dict.__contains__, entries, key)
