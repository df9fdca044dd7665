"""The compiled loops of aggregates do what their Python twins do, also with damaged input."""

import os
import runpy
import subprocess
import sys
from copy import deepcopy
from random import Random
from unittest import mock

import pytest

from pipeline import record
from pipeline.data import native
from pipeline.data.rows import RowCodec
from pipeline.data.scalars import DecodeError
from pipeline.data.types import record_type
from pipeline.dataflow.aggregates import counts, loops
from pipeline.dataflow.aggregates.counts import Counts, PlainCounts, change_of, counts_in
from pipeline.dataflow.aggregates.layout import NULL, Group, Summary

with mock.patch.object(native, "or_compiled", lambda function: function):
    TWINS = runpy.run_path(loops.__file__) | runpy.run_path(counts.__file__)


@record("test.Term")
class Term:
    value: int | None


def alike(name, *arguments):
    """Returns the result, and the arguments as they were left."""
    outcomes = []
    for function in TWINS[name], getattr(counts if hasattr(counts, name) else loops, name):
        given = [deepcopy(each) if type(each) in (list, dict, tuple) else each for each in arguments]
        try:
            outcomes.append((function(*given), given))
        except DecodeError:
            outcomes.append((DecodeError, None))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def a_value(random):
    return b"\1" + bytes(random.choices([0, 1, 15, 16, 128, 255], k=random.randint(1, 2)))


def a_change(random):
    entries = (bytes([random.randrange(3)]) + a_value(random) for _ in range(random.randrange(12)))
    return change_of({entry: random.choice([-2, -1, 1, 1, 2, 300]) for entry in entries})


def test_rows_are_added_up_alike():
    codec = RowCodec(record_type(Term))
    for random in map(Random, range(200)):
        rows = range(random.randrange(1, 20))
        keys, panes = [random.choice([b"a", b"b"]) for _ in rows], [random.randrange(2) << 40 for _ in rows]
        slots, (_, known, *_) = alike("number_groups", {}, [], [], keys, panes)
        assert len(known) == len(set(zip(keys, panes, strict=True)))
        weights = random.choice([None, [random.randint(-2, 2) for _ in rows]])
        where = random.choice([None, [random.choice([None, False, True]) for _ in rows]])
        terms = [random.choice([None, 0, -7, 2**63 - 1, -(2**63)]) for _ in rows]
        cells = codec.columns(codec.pack_many(Term(value=term) for term in terms))["value"]
        for vector in None, terms, cells:
            alike("add_at", [0] * len(known), slots, vector, weights, where)
        values = [random.choice([NULL, a_value(random)]) for _ in rows]
        alike("keep_best", [None] * len(known), slots, values, weights, where, random.random() < 0.5)
        groups = [
            Group(0, (random.randint(-1, 2), 2**70), (Summary(), Summary(), Summary()), b"") for _ in rows
        ]
        alike("add_totals", groups, [[random.randint(-1, 1) for _ in rows] for _ in range(2)])
        alike("keep_winners", groups, [a_change(random) for _ in rows], frozenset({0, 2}))


def test_values_and_changes_are_counted_alike():
    for random in map(Random, range(60)):
        known = [
            b"\1" + random.randbytes(random.choice([1, 2, 7, 200]))
            for _ in range(random.choice([1, 20, 600]))
        ]
        both, size = (Counts(), PlainCounts()), random.choice([0, 3, 700])
        for _ in range(3):
            values, slots = random.choices([*known, NULL, None], k=size), random.choices([0, 1, 256], k=size)
            weights = random.choice([None, random.choices([-1, 0, 1, 2**40], k=size)])
            where = random.choice([None, random.choices([None, False, True], k=size)])
            index, others = random.choice([0, 254]), [a_change(random) for _ in slots[:20]]
            for each in both:
                each.add_values(slots, index, values, weights, where)
                each.add_changes(slots[:20], others)
        assert len(both[0]) == len(both[1])
        assert both[0].changes(258) == both[1].changes(258)


def test_counts_keep_groups_and_multisets_apart_and_drop_what_cancels():
    held = Counts()
    held.add_values([0, 0, 2, 2, 2], 7, [b"\1a", b"\1a", b"\1a", b"\1b", NULL], [1, 2, 5, -1, 1], None)
    held.add_changes([2, 0], [change_of({b"\7\1b": 1}), change_of({b"\6\1a": -4})])
    assert list(map(counts_in, held.changes(3))) == [{b"\7\1a": 3, b"\6\1a": -4}, {}, {b"\7\1a": 5}]


def test_changes_are_written_read_and_halved_alike():
    for random in map(Random, range(100)):
        weights = alike("counts_in", change := a_change(random))[0]
        assert alike("change_of", weights | {b"\0cancelled": 0})[0] == change
        assert alike("entries_in", [change, b"", change])[0] == 2 * len(weights)
        first, second = alike("halved", change)[0]
        assert (first + second, len(counts_in(first))) == (change, len(weights) // 2)


def test_every_process_has_a_changes_entries_in_one_order():
    """A large change is divided by that order, so a seeded run could not be repeated otherwise."""
    code = (
        "from pipeline.dataflow.aggregates.counts import Counts; held = Counts();"
        "held.add_values([0] * 20, 0, [bytes([1, n]) for n in range(20)], None, None); print(held.changes(1))"
    )
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert (
        len({subprocess.check_output([sys.executable, "-c", code], env=each) for each in environments}) == 1
    )


def test_blocks_hold_the_net_counts_and_are_summarized_alike():
    for random in map(Random, range(100)):
        block, summaries, net = loops.EMPTY_BLOCK, (Summary(), Summary(), Summary()), {}
        for _ in range(6):
            weights, outcomes = counts_in(change := a_change(random)), []
            for function in TWINS["summarize"], loops.summarize:
                olds, after, gone = iter([net.get(entry, 0) for entry in weights]), deepcopy(summaries), []
                outcomes.append((function(after, weights, olds, gone), after, gone))
            assert outcomes[0] == outcomes[1]
            (block, _), (_, _, summaries, *_) = alike("merge_block", block, change, summaries, {1: 1}, [])
            net = {e: n for e in net | weights if (n := net.get(e, 0) + weights.get(e, 0))}
            assert list(counts_in(loops.held_in(block)).items()) == sorted(net.items())
            assert sum(each.distinct for each in summaries) == sum(n > 0 for n in net.values())
            alike("into_buckets", b"group", change, {0: 0, 2: 0})


def test_a_damaged_block_is_refused_or_read_alike():
    for random in map(Random, range(500)):
        summaries = Summary(), Summary(), Summary()
        block = bytearray(loops.merge_block(loops.EMPTY_BLOCK, a_change(random), summaries, {}, [])[0])
        block[random.randrange(len(block))] = random.randrange(256)
        damaged = bytes(block[: random.choice([None, random.randrange(len(block))])])
        if alike("counts_in", damaged[1:])[0] is DecodeError or not damaged.startswith(loops.EMPTY_BLOCK):
            with pytest.raises(DecodeError):
                loops.merge_block(damaged, change_of({b"\xff" * 300: 1}), summaries, {}, [])


def test_a_group_that_is_not_there_is_an_error():
    with pytest.raises(IndexError):
        loops.add_at([0], [1], None, None, None)
    (held := Counts()).add_values([1], 0, [b"\1a"], None, None)
    with pytest.raises(IndexError):
        held.changes(1)
    with pytest.raises(IndexError):
        loops.merge_block(loops.EMPTY_BLOCK, change_of({b"\5\1a": 1}), (), {}, [])
