"""The native codec, held to fastavro itself and to the fallback, on any schema."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from io import BytesIO
from itertools import count
from random import Random

import fastavro
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.binary import varint
from pipeline.data.codec import row_codec, schema_codec
from pipeline.data.envelope import single_object_frame
from pipeline.data.plan import MAX_DEPTH, MAX_EMPTY_ITEMS
from pipeline.data.scalars import DecodeError
from pipeline.data.types import record_type
from pipeline.errors import RowError
from tests.data.samples import ROOT, Everything, decimals, mutate, on_fallback, rows, seeded

AVRO_FILES = ROOT.parent / "shared" / "data" / "avro"
needs_files = pytest.mark.skipif(
    not AVRO_FILES.is_dir(), reason="Apache Avro's test files are not beside the checkout"
)

CHAIN = {"type": "record", "name": "Link", "fields": [{"name": "next", "type": ["null", "Link"]}]}


def logical(base, name, **more):
    return {"type": base, "logicalType": name, **more}


def millis(value):
    return value.replace(microsecond=value.microsecond // 1000 * 1000)


# fastavro converts local timestamps through the machine's zone, which is exact only in this range.
LOCAL = st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1))
AWARE = st.datetimes(timezones=st.just(UTC))
LEAVES = [
    ("null", st.none()),
    ("boolean", st.booleans()),
    ("int", st.integers(-(2**31), 2**31 - 1)),
    ("long", st.integers(-(2**63), 2**63 - 1)),
    ("float", st.floats(width=32, allow_nan=False)),
    ("double", st.floats(allow_nan=False)),
    ("bytes", st.binary()),
    ("string", st.text()),
    (logical("string", "uuid"), st.uuids()),
    (logical("string", "unheard-of"), st.text()),
    (logical("int", "date"), st.dates()),
    (logical("int", "time-millis"), st.times().map(millis)),
    (logical("long", "time-micros"), st.times()),
    (logical("long", "timestamp-millis"), AWARE.map(millis)),
    (logical("long", "timestamp-micros"), AWARE),
    (logical("long", "local-timestamp-millis"), LOCAL.map(millis)),
    (logical("long", "local-timestamp-micros"), LOCAL),
    *(
        (logical("bytes", "decimal", precision=precision, scale=scale), decimals(precision, scale))
        for precision, scale in [(1, 0), (4, 4), (18, 2), (18, 18), (19, 0), (40, 20)]
    ),
    (logical("fixed", "decimal", size=5, precision=10, scale=3), decimals(10, 3)),
    ({"type": "fixed", "size": 3}, st.binary(min_size=3, max_size=3)),
    ({"type": "enum", "symbols": ["a", "b", "c"]}, st.sampled_from("abc")),
]


@st.composite
def cases(draw):
    """A schema, and a value of it."""
    serial = count()

    def named(schema):
        is_named = isinstance(schema, dict) and schema["type"] in ("fixed", "enum", "record")
        return {**schema, "name": f"N{next(serial)}"} if is_named else schema

    def build(depth):
        shape = draw(st.sampled_from(["leaf", "array", "map", "record", "union"])) if depth else "leaf"
        if shape == "leaf":
            schema, strategy = draw(st.sampled_from(LEAVES))
            return named(schema), strategy
        if shape == "record":
            parts = {f"f{n}": build(depth - 1) for n in range(draw(st.integers(0, 6)))}
            fields = [{"name": name, "type": schema} for name, (schema, _) in parts.items()]
            strategy = st.fixed_dictionaries({name: strategy for name, (_, strategy) in parts.items()})
            return named({"type": "record", "fields": fields}), strategy
        schema, strategy = build(depth - 1)
        if shape == "array":
            return {"type": "array", "items": schema}, st.lists(strategy, max_size=3)
        if shape == "map":
            return {"type": "map", "values": schema}, st.dictionaries(
                st.text(max_size=3), strategy, max_size=3
            )
        if isinstance(schema, list) or schema == "null":
            return schema, strategy
        return list(draw(st.permutations(["null", schema]))), st.none() | strategy

    schema, strategy = build(3)
    return schema, draw(strategy)


def fastavro_write(schema, value):
    out = BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def fastavro_read(schema, data):
    return fastavro.schemaless_reader(BytesIO(data), schema)


def outcome(call, *args):
    try:
        return repr(call(*args))
    except DecodeError:
        return "refused"
    except RowError as error:
        return str(error)


@seeded(150)
@given(cases())
def test_we_read_what_fastavro_writes_and_it_reads_what_we_write(backend, case):
    schema, value = case
    codec = schema_codec(schema)
    assert fastavro_read(schema, codec.encode(value)) == value
    assert codec.decode(fastavro_write(schema, value)) == value


@pytest.mark.parametrize(("schema", "strategy"), LEAVES, ids=lambda each: "")
def test_both_codecs_treat_each_scalar_type_as_fastavro_does(compiled, schema, strategy):
    schema = (
        schema
        if isinstance(schema, str) or schema["type"] not in ("fixed", "enum")
        else {**schema, "name": "N"}
    )
    fast, slow = schema_codec(schema), on_fallback(schema_codec, schema)

    @seeded(30)
    @given(strategy, st.one_of([strategy for _, strategy in LEAVES]))
    def check(value, stranger):
        data = fast.encode(value)
        assert fastavro_read(schema, data) == fast.decode(fastavro_write(schema, value)) == value
        assert repr(fast.decode(data)) == repr(slow.decode(data))
        assert data == slow.encode(value)
        assert outcome(fast.encode, stranger) == outcome(slow.encode, stranger)

    check()


@seeded(150)
@given(cases(), st.integers(0, 2**32))
def test_both_codecs_make_the_same_of_damaged_bytes(compiled, case, seed):
    schema, value = case
    fast, slow, random = schema_codec(schema), on_fallback(schema_codec, schema), Random(seed)
    data = fast.encode(value)
    assert data == slow.encode(value)
    for damaged in (mutate(data, random) for _ in range(25)):
        assert outcome(fast.skip, damaged, 0) == outcome(slow.skip, damaged, 0)
        ours = outcome(fast.decode, damaged)
        assert ours == outcome(slow.decode, damaged)
        if ours != "refused":
            assert ours == repr(fastavro_read(schema, damaged))


@seeded(40)
@given(rows(Everything), st.integers(0, 2**32))
def test_both_codecs_agree_on_rows_whole_and_damaged(compiled, row, seed):
    type, random = record_type(Everything), Random(seed)
    fast, slow = row_codec(type), on_fallback(row_codec, type)
    assert fast.__class__ is not slow.__class__
    data = fast.encode(row)
    assert data == slow.encode(row)
    for each in [data, *(mutate(data, random) for _ in range(25))]:
        assert outcome(fast.decode, each) == outcome(slow.decode, each)


@seeded(200)
@given(
    st.integers(1, 22),
    st.integers(0, 22),
    st.integers(-(10**19), 10**19) | st.integers(-999, 999),
    st.integers(-20, 3),
)
def test_both_codecs_accept_and_refuse_the_same_decimals(compiled, precision, scale, digits, exponent):
    schema = logical("bytes", "decimal", precision=precision, scale=min(scale, precision))
    value = Decimal(f"{digits}E{exponent}")
    assert outcome(schema_codec(schema).encode, value) == outcome(
        on_fallback(schema_codec, schema).encode, value
    )


def test_a_general_union_gives_each_value_back_as_it_was(backend):
    point = {"type": "record", "name": "Point", "fields": [{"name": "x", "type": "int"}]}
    schema = [
        "float",
        "double",
        "int",
        "long",
        "boolean",
        "string",
        point,
        {"type": "array", "items": "Point"},
    ]
    codec = schema_codec(schema)
    values = [0.1, 1, 2**40, True, "x", {"x": 1}, [{"x": 2}]]
    encoded = codec.encode_many(values)
    assert [data[0] // 2 for data in encoded] == [1, 2, 3, 4, 5, 6, 7]
    assert (
        [fastavro_read(schema, data) for data in encoded]
        == [codec.decode(data) for data in encoded]
        == values
    )
    with pytest.raises(RowError, match="got None"):
        codec.encode(None)


def test_blocks_that_give_their_size_are_read(backend):
    data = varint(-2) + varint(2) + b"\2\4" + varint(1) + b"\6" + b"\0"
    assert schema_codec({"type": "array", "items": "long"}).decode(data) == [1, 2, 3]


def test_nesting_is_limited_in_both_directions(backend):
    codec, deepest = schema_codec(CHAIN), b"\2" * (MAX_DEPTH - 1) + b"\0"
    chain = codec.decode(deepest)
    assert codec.encode(chain) == deepest
    with pytest.raises(RowError, match="nested more than"):
        codec.encode({"next": chain})
    for walk in (codec.read, codec.skip):
        for data in (b"\2" + deepest, b"\2" * 1_000_000):
            with pytest.raises(DecodeError, match="nested more than"):
                walk(data, 0)


def test_items_that_take_no_bytes_are_limited_in_both_directions(backend):
    codec = schema_codec({"type": "array", "items": {"type": "array", "items": "null"}})
    most = [[None] * MAX_EMPTY_ITEMS]
    assert codec.decode_many(codec.encode_many([most, most]), b"", bytes) == [most, most]
    with pytest.raises(RowError, match="take no bytes"):
        codec.encode([*most, [None]])
    for walk in (codec.read, codec.skip):
        with pytest.raises(DecodeError, match="take no bytes"):
            walk(b"\2" + varint(2**62), 0)


@pytest.mark.parametrize(
    ("schema", "data", "message"),
    [
        ("string", varint(2**62), "ends too soon"),
        ("bytes", varint(-1), "length is negative"),
        ("string", b"\2\xff", "not UTF-8"),
        (logical("string", "uuid"), varint(32) + b"1" * 15 + b"_" + b"1" * 16, "not a UUID"),
        ("long", b"\xff" * 9 + b"\2", "longer than 64 bits"),
        ("long", b"\0\0", "trailing bytes"),
        ("int", varint(2**31), "out of range"),
        ("boolean", b"\2", "neither 0 nor 1"),
        (["null", "long"], varint(-1) + b"\0", "no union branch number -1"),
        ({"type": "enum", "name": "E", "symbols": ["a"]}, varint(-1), "no enum symbol number -1"),
        ({"type": "array", "items": "long"}, varint(2**62) + b"\0", "ends too soon"),
        ({"type": "map", "values": "null"}, varint(-(2**63)) + b"\0", "ends too soon"),
        (logical("long", "timestamp-micros"), varint(2**63 - 1), "outside the years"),
        (logical("int", "date"), varint(2**31 - 1), "outside the years"),
        (logical("bytes", "decimal", precision=2, scale=0), b"\2\x64", "more than 2 digits"),
    ],
)
def test_malformed_bytes_are_refused_with_the_reason(backend, schema, data, message):
    with pytest.raises(DecodeError, match=message):
        schema_codec(schema).decode(data)


def test_a_value_larger_than_the_first_buffer_survives(backend):
    codec, values = (
        schema_codec({"type": "array", "items": "string"}),
        [["x" * size] * 3 for size in (170, 99_999, 1)],
    )
    assert [codec.decode(data) for data in codec.encode_many(values)] == values


@needs_files
@pytest.mark.parametrize(
    "name",
    ["weather.avro", "weather-deflate.avro", "schemas/simple/data.avro", "schemas/withUnion/data.avro"],
)
def test_apache_avros_container_files_are_read_and_rewritten(backend, name):
    with (AVRO_FILES / name).open("rb") as file:
        blocks = fastavro.block_reader(file)
        codec, seen = schema_codec(json.loads(blocks.metadata["avro.schema"])), 0
        for block in blocks:
            data, start = block.bytes_.getvalue(), 0
            for expected in block:
                value, end = codec.read(data, start)
                assert (value, codec.encode(value)) == (expected, data[start:end])
                start, seen = end, seen + 1
    assert seen >= 3


@needs_files
def test_apache_avros_single_object_message_is_read(backend):
    schema = json.loads((AVRO_FILES / "messageV1" / "test_schema.avsc").read_text())
    message = (AVRO_FILES / "messageV1" / "test_message.bin").read_bytes()
    codec, value = schema_codec(schema), {"id": 42, "name": "Bill", "tags": ["dog_lover", "cat_hater"]}
    assert codec.decode(message, 10) == value
    assert codec.encode(value, single_object_frame(schema)) == message


@needs_files
def test_apache_avros_interop_schema_works_in_both_directions(backend):
    schema = json.loads((AVRO_FILES / "interop.avsc").read_text())
    value = {"intField": 1, "longField": 2**40, "stringField": "s", "boolField": True, "floatField": 0.5}
    value |= {"doubleField": 0.1, "bytesField": b"b", "nullField": None, "arrayField": [1.0]}
    value |= {
        "mapField": {"k": {"label": "l"}},
        "unionField": [b"u"],
        "enumField": "C",
        "fixedField": bytes(16),
    }
    value |= {"recordField": {"label": "a", "children": [{"label": "b", "children": []}]}}
    codec = schema_codec(schema)
    assert codec.encode(value) == fastavro_write(schema, value)
    assert codec.decode(fastavro_write(schema, value)) == value
