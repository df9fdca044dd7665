"""A block of records is a sequence of messages like any other."""

from itertools import product
from random import Random

import pytest

from pipeline.data import native
from pipeline.data.messages import Record, log_times, value_sizes, values_of
from pipeline.data.scalars import DecodeError
from tests.data.samples import block_bytes, block_of

PARTS = [None, b"", b"a", bytes(700)]


def spelled(messages):
    return [(each.key(), each.value(), each.offset(), each.timestamp()) for each in messages]


def test_every_slice_of_a_block_reads_as_that_of_a_list(compiled):
    pairs = Random(1).sample(list(product(PARTS, PARTS)), 16)
    datas = [block_bytes(pairs[:5]), block_bytes([]), block_bytes(pairs[5:], 5)]
    block = native.compiled.MessageBlock.of(datas)
    records = [Record(*pair, at, 10 * at) for at, pair in enumerate(pairs)]
    ends = [None, -20, -3, 0, 4, 5, 16, 20]
    for part in (slice(*each) for each in product(ends, ends, [None, 2, -1])):
        assert spelled(block[part][1:]) == spelled(records[part][1:])
        for read in len, values_of, value_sizes, log_times:
            assert read(block[part]) == read(records[part])
    assert spelled([block[0], block[-1]]) == spelled([records[0], records[-1]])


def test_sizes_count_a_null_as_nothing(backend):
    assert value_sizes([Record(b"key", value, 0, 0) for value in PARTS]) == (701, 700)
    assert value_sizes([]) == (0, 0)


def test_a_message_outlives_its_block(compiled):
    message = block_of([(b"key", b"value" * 200)])[0:][0]
    assert len([block_of([(b"yek", b"eulav" * 200)]) for _ in range(50)]) == 50
    assert (message.key(), message.value()) == (b"key", b"value" * 200)


def test_what_lies_outside_a_block_is_refused(compiled):
    data = block_bytes([(b"key", b"value")])
    for damaged in (*(data[:end] for end in range(len(data))), data + b"\0", b"\xff" * 4 + data[4:]):
        with pytest.raises(DecodeError):
            native.compiled.MessageBlock.of([damaged])
    for place in 1, -2:
        with pytest.raises(IndexError):
            block_of([(None, None)])[place]


def test_a_message_that_no_block_has_made_is_empty(compiled):
    kind = type(block_of([(b"key", b"value")])[0])
    assert spelled([kind.__new__(kind)]) == [(b"", None, 0, (0, 0))]
