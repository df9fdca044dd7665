from datetime import UTC, datetime
from types import FunctionType

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import record
from pipeline.data import columns, keys, native
from pipeline.data.rows import RowCodec
from pipeline.data.types import record_type
from pipeline.durations import to_micros
from tests.data.fallback import use_fallback


@record("test.Stamped")
class Stamped:
    text: str
    at: datetime


ROWS = st.lists(st.builds(Stamped, text=st.text(max_size=40), at=st.datetimes(timezones=st.just(UTC))))


@pytest.fixture(params=["as installed", "in Python"], autouse=True, scope="module")
def both_ways(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "in Python":
            use_fallback(patch)
        yield request.param


def test_every_loop_is_the_compiled_one_or_else_none_is(both_ways):
    loops = columns.column, columns.longest, columns.consolidate, keys._wire_keys, keys._murmur2_partitions
    in_python = both_ways == "in Python" or native.compiled is None
    assert [type(loop) is FunctionType for loop in loops] == [in_python] * len(loops)


@given(ROWS, st.integers(0, 1), st.sampled_from([1, 7, 60_000_000, 10**16]))
def test_times_are_rounded_down_to_their_pane_also_before_1970(rows, less, pane):
    exact = [to_micros(row.at) for row in rows]
    assert columns.times(rows, "at", less, pane) == [(time - less) // pane * pane for time in exact]
    assert columns.column(rows, "text") == [row.text for row in rows]
    assert columns.project(rows, ("at", "text")) == [(row.at, row.text) for row in rows]
    assert columns.longest([None, *(row.text for row in rows)]) == max([0, *(len(row.text) for row in rows)])


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xyz"), st.integers(-2, 2))))
def test_weights_add_up_and_what_cancels_goes(entries):
    keys, items, weights = ([entry[at] for entry in entries] for at in range(3))
    flat, nested = {}, {}
    columns.consolidate(flat, list(zip(keys, items, strict=True)), weights)
    columns.consolidate_by(nested, keys, items, weights)
    sums = {(key, item): sum(w for k, i, w in entries if (k, i) == (key, item)) for key, item, _ in entries}
    assert flat == {pair: total for pair, total in sums.items() if total}
    assert flat == {(key, item): total for key in nested for item, total in nested[key].items()}


def test_entries_are_measured_with_their_keys_and_a_delete_has_no_value():
    assert columns.sizes({b"a": b"12345", b"long key": None, b"": b""}) == (14, 8)
    assert columns.sizes({}) == (0, 0)


def test_short_texts_that_are_reused_never_stand_in_for_each_other():
    codec, now = RowCodec(record_type(Stamped)), datetime.now(UTC)
    rows = [Stamped(text=f"{'é' * (n % 3 == 0)}k{n % 40_000}", at=now) for n in range(100_000)]
    assert codec.unpack_many(codec.pack_many(rows)) == rows
