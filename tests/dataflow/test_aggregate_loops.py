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
from pipeline.dataflow.aggregates import loops
from pipeline.dataflow.aggregates.layout import NULL, Group, Summary

with mock.patch.object(native, "or_compiled", lambda function: function):
    TWINS = runpy.run_path(loops.__file__)


@record("test.Term")
class Term:
    value: int | None


def alike(name, *arguments):
    """Returns the result, and the arguments as they were left."""
    outcomes = []
    for function in TWINS[name], getattr(loops, name):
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
    return {entry: random.choice([-2, -1, 1, 1, 2, 300]) for entry in entries}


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
        grown, (changes, *_) = alike("count_at", [{} for _ in known], slots, 200, values, weights, where)
        assert grown == sum(map(len, changes))
        alike("keep_best", [None] * len(known), slots, values, weights, where, random.random() < 0.5)
        alike("merge_at", [], slots, [a_change(random) for _ in rows])
        groups = [
            Group(0, (random.randint(-1, 2), 2**70), (Summary(), Summary(), Summary()), b"") for _ in rows
        ]
        alike("add_totals", groups, [[random.randint(-1, 1) for _ in rows] for _ in range(2)])
        alike("keep_winners", groups, [a_change(random) for _ in rows], frozenset({0, 2}))


def test_values_that_repeat_and_collide_are_counted_alike():
    for random in map(Random, range(20)):
        known = [b"\1" + random.randbytes(2) for _ in range(random.choice([1, 20, 600]))]
        values, slots = random.choices(known, k=1_500), random.choices([0, 1, 256], k=1_500)
        weights = random.choice([None, random.choices([-1, 0, 1, 2**40], k=1_500)])
        changes = [{b"\0" + known[0]: -1} for _ in range(257)]
        grown, (changes, *_) = alike("count_at", changes, slots, 0, values, weights, None)
        assert grown == sum(map(len, changes)) - 257


def test_every_process_has_a_changes_entries_in_one_order():
    """A large change is divided by that order, so a seeded run could not be repeated otherwise."""
    code = (
        "from pipeline.dataflow.aggregates.loops import count_at; changes = [{}];"
        "count_at(changes, [0] * 20, 0, [bytes([1, n]) for n in range(20)], None, None); print(changes)"
    )
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert (
        len({subprocess.check_output([sys.executable, "-c", code], env=each) for each in environments}) == 1
    )


def test_blocks_hold_the_net_counts_and_are_summarized_alike():
    for random in map(Random, range(100)):
        block, summaries, counts = loops.EMPTY_BLOCK, (Summary(), Summary(), Summary()), {}
        for _ in range(6):
            change, outcomes = a_change(random), []
            for function in TWINS["summarize"], loops.summarize:
                olds, after, gone = iter([counts.get(entry, 0) for entry in change]), deepcopy(summaries), []
                outcomes.append((function(after, change, olds, gone), after, gone))
            assert outcomes[0] == outcomes[1]
            (block, _), (_, _, summaries, *_) = alike("merge_block", block, change, summaries, {1: 1}, [])
            counts = {e: n for e in counts | change if (n := counts.get(e, 0) + change.get(e, 0))}
            assert alike("counts_in", block)[0] == counts
            assert sum(each.distinct for each in summaries) == sum(n > 0 for n in counts.values())
            alike("into_buckets", b"group", change, {0: 0, 2: 0})


def test_a_damaged_block_is_refused_or_read_alike():
    for random in map(Random, range(500)):
        summaries = Summary(), Summary(), Summary()
        block = bytearray(loops.merge_block(loops.EMPTY_BLOCK, a_change(random), summaries, {}, [])[0])
        block[random.randrange(len(block))] = random.randrange(256)
        damaged = bytes(block[: random.choice([None, random.randrange(len(block))])])
        if alike("counts_in", damaged)[0] is DecodeError:
            with pytest.raises(DecodeError):
                loops.merge_block(damaged, {b"\xff" * 300: 1}, summaries, {}, [])


def test_a_group_that_is_not_there_is_an_error():
    with pytest.raises(IndexError):
        loops.add_at([0], [1], None, None, None)
    with pytest.raises(IndexError):
        loops.count_at([{}], [1], 0, [b"\1a"], None, None)
    with pytest.raises(IndexError):
        loops.merge_block(loops.EMPTY_BLOCK, {b"\5\1a": 1}, (), {}, [])
