import math
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from enum import Enum
from random import Random
from uuid import UUID

import pytest
from aiokafka.partitioner import murmur2
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.keys import KeyCodec, OrderedCodec, Placement, murmur2_partitions
from pipeline.data.rows import RowCodec
from pipeline.data.scalars import DecodeError
from pipeline.data.types import FieldType, field_type, record, record_type
from pipeline.errors import DefinitionError, RowError
from tests.data.samples import (
    NOON,
    ORDER,
    Colour,
    Everything,
    Opened,
    Order,
    mutate,
    on_fallback,
    seeded,
    values,
)

pytestmark = pytest.mark.usefixtures("backend")

INT, STR, FLOAT = FieldType("int"), FieldType("str"), FieldType("float")
SCALARS = [type for type in record_type(Everything).fields.values() if type.scalar]
SCALARS += [replace(type, nullable=True) for type in (INT, STR, FLOAT)]


@st.composite
def keys(draw):
    """Some field types, and several keys of them, as tuples."""
    types = draw(st.lists(st.sampled_from(SCALARS), min_size=1, max_size=3))
    return types, draw(st.lists(st.tuples(*map(values, types)), min_size=2, max_size=6))


def bare(key):
    return key[0] if len(key) == 1 else key


def rank(key):
    return [
        (0,)
        if part is None
        else (2,)
        if part != part
        else (1, part.value if isinstance(part, Enum) else part)
        for part in key
    ]


def decoded_ranks(types, keys):
    return [rank((key,) if len(types) == 1 else key) for key in keys]


@pytest.mark.parametrize(
    ("types", "value", "wire", "ordered"),
    [
        ([STR], "é\0", "c3a900", "01 c3a9 0001 0000"),
        ([STR], "", "", "01 0000"),
        ([INT], -2, "fffffffffffffffe", "01 7ffffffffffffffe"),
        ([FLOAT], -1.5, "bff8000000000000", "01 4007ffffffffffff"),
        ([FieldType("bool")], True, "01", "01 01"),
        ([FieldType("bytes")], b"\xff", "ff", "01 ff 0000"),
        ([FieldType("datetime")], NOON, "0006176339d93000", "01 8006176339d93000"),
        ([FieldType("date")], date(1970, 1, 2), "0000000000000001", "01 8000000000000001"),
        ([FieldType("time")], time(0, 0, 1), "00000000000f4240", "01 80000000000f4240"),
        ([FieldType("uuid")], UUID(int=1), str(UUID(int=1)).encode().hex(), "01" + "00" * 15 + "01"),
        ([FieldType("decimal", False, 6, 2)], Decimal("12.30"), "04ce", "01 02 8002 313233 00"),
        ([FieldType("decimal", False, 6, 2)], Decimal("-0.05"), "fb", "01 00 8000 ca ff"),
        ([field_type(Colour)], Colour.RED, "726564", "01 726564 0000"),
        ([FieldType("str", True)], None, "ffffffff", "00"),
        ([STR, INT], ("a", 1), "00000001 61 00000008 0000000000000001", "01 61 0000 01 8000000000000001"),
        ([], (), "", ""),
    ],
)
def test_keys_keep_their_golden_bytes(types, value, wire, ordered):
    for codec, golden in [
        (KeyCodec(types), bytes.fromhex(wire)),
        (OrderedCodec(types), bytes.fromhex(ordered)),
    ]:
        assert codec.encode(value).hex() == golden.hex()
        assert repr(codec.decode(golden)) == repr(value)


@seeded(100)
@given(keys())
def test_wire_keys_are_reversible(case):
    types, batch = case
    codec = KeyCodec(types)
    encoded = codec.encode_many(map(bare, batch))
    assert encoded == [codec.encode(bare(key)) for key in batch]
    decoded = [codec.decode(data) for data in encoded]
    assert decoded_ranks(types, decoded) == [rank(key) for key in batch]


@seeded(150)
@given(keys())
def test_ordered_keys_sort_as_their_values_and_none_starts_another(case):
    types, batch = case
    codec = OrderedCodec(types)
    encoded = codec.encode_many(map(bare, batch))
    assert encoded == on_fallback(OrderedCodec, types).encode_many(map(bare, batch))
    assert encoded == OrderedCodec([replace(type, nullable=True) for type in types]).encode_many(
        map(bare, batch)
    )
    assert decoded_ranks(types, codec.decode_many(encoded)) == [rank(key) for key in batch]
    for key, data in zip(batch, encoded, strict=True):
        for other, other_data in zip(batch, encoded, strict=True):
            assert (data < other_data) == (rank(key) < rank(other))
            assert data.startswith(other_data) == (rank(key) == rank(other))


@seeded(50)
@given(keys(), st.integers(0, 2**32))
def test_a_damaged_key_is_read_alike_by_both_codecs_or_refused(case, seed):
    def outcome(codec, data):
        try:
            return repr(codec.decode(data))
        except DecodeError:
            return "refused"

    (types, batch), random = case, Random(seed)
    for kind in (KeyCodec, OrderedCodec):
        ours, reference = kind(types), on_fallback(kind, types)
        for damaged in (mutate(ours.encode(bare(key)), random) for key in batch * 4):
            assert outcome(ours, damaged) == outcome(reference, damaged)


@pytest.mark.parametrize("kind", [KeyCodec, OrderedCodec])
def test_equal_numbers_are_one_key(kind):
    codec = kind([FLOAT])
    assert codec.encode(-0.0) == codec.encode(0.0) == codec.encode(0)
    assert codec.encode(-math.nan) == codec.encode(math.nan)


def test_an_ordered_decimal_does_not_depend_on_its_scale():
    narrow, wide = (OrderedCodec([FieldType("decimal", False, 20, scale)]) for scale in (1, 6))
    assert narrow.encode(Decimal("-2.5")) == wide.encode(Decimal("-2.5"))


@pytest.mark.parametrize("kind", [KeyCodec, OrderedCodec])
@pytest.mark.parametrize(
    ("types", "value"),
    [
        ([INT], "1"),
        ([INT], True),
        ([INT], 2**63),
        ([STR], None),
        ([STR], "\ud800"),
        ([STR], ("a",)),
        ([STR, STR], "ab"),
        ([STR, INT], ("a",)),
    ],
    ids=lambda each: "",
)
def test_a_key_that_does_not_fit_is_refused(kind, types, value):
    with pytest.raises(RowError):
        kind(types).encode(value)


@pytest.mark.parametrize(
    ("types", "data"),
    [
        ([INT], b"\0\0\0\1"),
        ([STR], b"\xff"),
        ([FieldType("bool")], b"\2"),
        ([STR, STR], b"\xff" * 8),
        ([], b"x"),
    ],
)
def test_a_wire_key_that_we_would_not_have_written_is_refused(types, data):
    with pytest.raises(DecodeError, match="not the encoding of"):
        KeyCodec(types).decode(data)


def test_murmur2_places_keys_as_aiokafka_does():
    random = Random(14)
    batch = [random.randbytes(size % 23) for size in range(1000)]
    for count in (1, 12, 2**31 - 1):
        assert murmur2_partitions(batch, count) == [(murmur2(key) & 0x7FFFFFFF) % count for key in batch]


def test_a_keyed_row_is_placed_by_its_key():
    placement = Placement(record_type(Order))
    assert placement.keys([ORDER]) == [placement.key("a1")] == [b"a1"]
    expected = murmur2_partitions([b"a1"], 997)
    assert placement.partitions([ORDER], [b"a1"], 997) == [placement.partition_of_key(b"a1", 997)] == expected
    with pytest.raises(RowError, match=r"shop\.Order\.id: expected str, got int"):
        placement.key(1)
    with pytest.raises(RowError, match="expected Order, got Opened"):
        placement.keys([Opened(id="a1")])


@pytest.mark.parametrize("primary_key", [("line", "order"), None])
def test_partition_by_keeps_related_rows_together(primary_key):
    @record("shop.Line", primary_key=primary_key, partition_by="order")
    class Line:
        order: str
        line: int

    placement, lines = Placement(record_type(Line)), [Line(order="a1", line=n) for n in range(5)]
    keys, expected = placement.keys(lines), murmur2_partitions([b"a1"] * 5, 997)
    assert len(set(keys)) == (5 if primary_key else 1)
    assert (
        placement.partitions(lines, keys, 997)
        == [placement.partition_of_key(k, 997) for k in keys]
        == expected
    )


def test_a_keyless_row_is_placed_by_its_body():
    placement, batch = Placement(record_type(Opened)), [Opened(id=n) for n in range(5)]
    bodies = [packed[1:] for packed in RowCodec(record_type(Opened)).pack_many(batch)]
    assert placement.keys(batch) == [None] * 5
    assert placement.partitions(batch, [None] * 5, 997) == murmur2_partitions(bodies, 997)
    with pytest.raises(DefinitionError, match="no primary key"):
        placement.key(1)


def test_the_ordered_bytes_of_minus_zero_are_read_as_zero(backend):
    codec = OrderedCodec([record_type(Everything).fields["ratio"]])
    assert repr(codec.decode(b"\1\x7f" + b"\xff" * 7)) == "0.0"
