"""Columns give what rows give: the same values, bytes and keys."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from enum import Enum
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import record
from pipeline.data import vectors
from pipeline.data.batch import Batch
from pipeline.data.keys import KeyCodec, OrderedCodec, Placement
from pipeline.data.messages import Record
from pipeline.data.rows import RowCodec, UnreadableRow
from pipeline.data.types import derive, record_type
from pipeline.data.wire import ChangeDecoder, ChangeEncoder, MemorySchemas, Op
from pipeline.errors import RowError
from tests.data.samples import NOON, NOON_MICROS, ORDER, Everything, Order, block_of, rows, seeded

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


@seeded(30)
@given(st.lists(rows(Everything), min_size=1, max_size=3))
def test_a_column_gives_the_kafka_keys_of_its_values(backend, some):
    codec, batch = scanned(Everything, some)
    for name, field in codec.record_type.fields.items():
        if field.scalar:
            keys = KeyCodec([field])
            found = keys.encode_vectors([batch.vector(name)], len(some))
            assert found == [keys.encode(getattr(row, name)) for row in some]


def test_a_null_is_refused_as_a_kafka_key(backend):
    columns = RowCodec(record_type(Order)).columns([ORDERS.pack(ORDER), b""])
    with pytest.raises(RowError):
        KeyCodec([ORDERS.record_type.fields["id"]]).encode_vectors([columns["id"]], 2)


def rank(value):
    value = value.value if isinstance(value, Enum) else value
    return (True, 0) if value != value else (False, value)


@seeded(60)
@given(st.lists(rows(Everything), min_size=2, max_size=3), st.randoms(use_true_random=True))
def test_turned_keys_have_the_stored_bytes_and_sort_as_asked(backend, some, random):
    codec, batch = scanned(Everything, some)
    fields = {name: replace(f, nullable=True) for name, f in codec.record_type.fields.items() if f.scalar}
    for _ in range(10):
        names = random.sample(list(fields), random.randrange(4))
        turns, order = bytes(random.randrange(4) for _ in names), list(range(12))
        columns = [vectors.take(batch.vector(n), random.choices(range(-1, len(some)), k=12)) for n in names]
        expected = [b""] * 12
        for name, column, turn in reversed(
            list(zip(names, map(vectors.values, columns), turns, strict=True))
        ):
            for at, key in enumerate(OrderedCodec([fields[name]]).encode_many(column)):
                turned = bytes(255 - byte for byte in key) if turn & (2 if column[at] is None else 1) else key
                expected[at] = turned + expected[at]
            nulls = [at for at in order if column[at] is None]
            order = [at for at in order if column[at] is not None]
            order.sort(key=lambda at, column=column: rank(column[at]), reverse=bool(turn & 1))
            order = order + nulls if turn & 2 else nulls + order
        keys = OrderedCodec([fields[name] for name in names]).encode_turned(columns, 12, turns)
        assert keys == expected
        assert sorted(range(12), key=keys.__getitem__) == order


def test_the_latest_time_is_of_the_rows_that_are_added(backend):
    for random in map(Random, range(100)):
        steps = random.choices([-(10**16), -1, 0, 1, 10**17], k=random.randrange(5))
        times = [NOON + timedelta(microseconds=step) for step in steps]
        weights = random.choices([-1, 0, 1, 2], k=len(steps))
        added = [NOON_MICROS + step for step, weight in zip(steps, weights, strict=True) if weight > 0]
        for vector in times, vectors.numbers_as_times(vectors.micros(times)):
            assert vectors.latest(vector, weights) == max(added, default=None)
    with pytest.raises(RowError):
        vectors.latest(RowCodec(record_type(Order)).columns([b""])["at"], [1])


def test_rows_taken_from_taken_rows_are_the_same_in_every_form(backend):
    some = [Order(id=str(n), at=NOON, quantity=n or None) for n in range(4)]
    for first in None, "quantity":
        codec, places = RowCodec(record_type(Order)), [3, 0, 2]
        taken = Batch.of(codec.record_type, codec.columns(codec.pack_many(some)), [1] * 4).take(places)
        places.clear()
        assert first is None or taken.column(first) == [3, None, 2]
        assert taken.take([1, 0]).pack(codec) == codec.pack_many([some[0], some[3]])
        assert taken.take([2]).rows == [some[2]]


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
