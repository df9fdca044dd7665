"""Columns give what rows give: the same values, bytes and keys."""

from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import record
from pipeline.data import vectors
from pipeline.data.batch import Batch
from pipeline.data.keys import OrderedCodec, Placement
from pipeline.data.messages import Record
from pipeline.data.rows import RowCodec, UnreadableRow
from pipeline.data.types import derive, record_type
from pipeline.data.wire import ChangeDecoder, ChangeEncoder, MemorySchemas, Op
from pipeline.errors import RowError
from tests.data.samples import NOON, ORDER, Everything, Order, block_of, rows, seeded

ORDERS = RowCodec(record_type(Order))


def scanned(cls, some):
    codec = RowCodec(record_type(cls))
    return codec, Batch.unpacked(codec, codec.pack_many(some), list(range(len(some))))


@seeded(40)
@given(st.lists(rows(Everything), min_size=1, max_size=4), st.data())
def test_any_choice_of_rows_has_the_values_bytes_and_keys_of_those_rows(backend, some, data):
    codec, batch = scanned(Everything, some)
    type, places = (
        codec.record_type,
        data.draw(st.lists(st.integers(0, len(some) - 1), min_size=1, max_size=5)),
    )
    taken = batch.take(places)
    fresh = Batch.of(type, {name: taken.vector(name) for name in type.fields}, taken.weights)
    expected = codec.unpack_many(codec.pack_many([some[at] for at in places]))
    assert (fresh.pack(codec), fresh.weights) == (codec.pack_many(expected), places)
    assert repr(fresh.rows) == repr(expected)
    scalars = [name for name, field in type.fields.items() if field.scalar]
    names = data.draw(st.lists(st.sampled_from(scalars), max_size=3))
    keys = OrderedCodec([type.fields[name] for name in names])
    assert keys.encode_vectors(list(map(fresh.vector, names)), len(fresh)) == [
        keys.encode(getattr(row, names[0]) if len(names) == 1 else tuple(getattr(row, n) for n in names))
        for row in expected
    ]
    placement = Placement(type)
    assert placement.place(fresh, fresh.packed, 7)[1] == placement.partitions(expected, [], 7)


def test_a_column_is_written_as_the_field_that_it_goes_to_needs(backend):
    type = record_type(Order)
    optional = derive("test.Optional", {n: replace(f, nullable=True) for n, f in type.fields.items()})
    codec, columns = RowCodec(optional), RowCodec(type).columns([ORDERS.pack(ORDER), b""])
    assert codec.unpack_many(Batch.of(optional, columns, [1, 1]).pack(codec)) == [
        optional.cls(id="a1", at=NOON, quantity=3),
        optional.cls(id=None, at=None, quantity=None),
    ]
    with pytest.raises(RowError, match=r"shop\.Order\.id"):
        Batch.of(type, columns, [1, 1]).pack(RowCodec(type))


def test_a_decimal_too_large_for_its_new_field_is_refused(backend):
    field = record_type(Everything).fields["price"]
    wide, narrow = (derive("test.Price", {"price": replace(field, precision=digits)}) for digits in (6, 3))
    columns = RowCodec(wide).columns([RowCodec(wide).pack(wide.cls(price=Decimal("10.00")))])
    with pytest.raises(RowError, match="price"):
        Batch.of(narrow, columns, [1]).pack(RowCodec(narrow))


@pytest.mark.parametrize("stored", [b"", b"\2\2\xff\0\0", b"\2\2a" + b"\xfe" * 8 + b"\x7f\0"])
def test_a_stored_row_that_is_damaged_is_refused_though_no_column_of_it_is_read(backend, stored):
    with pytest.raises(UnreadableRow):
        Batch.unpacked(RowCodec(record_type(Order)), [stored], [1])


def test_a_class_that_checks_its_rows_sees_each_at_once(backend):
    @record("test.Positive")
    class Positive:
        n: int

        def __post_init__(self):
            if self.n < 0:
                raise ValueError("negative")

    with pytest.raises(ValueError, match="negative"):
        Batch.of(record_type(Positive), {"n": [1, -1]}, [1, 1])


def test_a_place_outside_a_vector_is_refused(compiled):
    for vector in ORDERS.columns([ORDERS.pack(ORDER)])["id"], ["a1"]:
        for place in (1, -2):
            with pytest.raises(IndexError):
                vectors.take(vector, [place])


def test_changes_are_scanned_into_their_halves_unless_one_needs_a_look(compiled):
    type, other = record_type(Order), Order(id="é", at=NOON, quantity=None)
    encode, decoder = ChangeEncoder(type).encode, ChangeDecoder(type, MemorySchemas())
    values = [encode(Op.APPEND, None, ORDER), encode(Op.CORRECT, ORDER, other), encode(Op.RETRACT, other)]

    def scan(values, **asked):
        found = decoder.scan([Record(None, value, 0, 0) for value in values], **asked)
        in_place = decoder.scan(block_of([(None, value) for value in values]), **asked)
        assert (found and found.rows) == (in_place and in_place.rows)
        return found

    halves = scan(values, retractions=True)
    assert (halves.rows, halves.weights) == ([ORDER, ORDER, other, other], [1, -1, 1, -1])
    assert list(halves.origins) == [0, 1, 1, 2]
    assert scan(values, retractions=False) is None
    for odd in (None, encode(Op.WATERMARK), encode(Op.DELETE, key=b"a1"), values[0] + b"\0"):
        assert scan([*values, odd], retractions=True) is None
    rows = scan([None, values[0], encode(Op.DELETE, key=b"a1")], deletes=(deletes := {}))
    assert (rows.rows, rows.weights, rows.origins, deletes) == ([ORDER], [1], [1], {0: None, 2: b"a1"})
    assert scan([encode(Op.DELETE, key=b"\xff")], deletes={}) is None
