"""The loops of a commit. These run on whichever of the two versions is in use."""

from random import Random

import pytest

from pipeline.data.writes import in_batches, write_in_order


def test_each_partition_keeps_its_records_in_their_order():
    random = Random(1)
    records = [
        ("topic" + random.choice("ab"), random.choice([-1, 0, 700]), random.choice([None, b"k"]), b"%d" % n)
        for n in range(300)
    ]
    batches = in_batches(iter(records), 100)
    found = [
        (*at, key, value)
        for at, some in sorted(batches.items())
        for columns in some
        for key, value in zip(*columns, strict=True)
    ]
    assert found == sorted(records, key=lambda record: record[:2])
    assert {len(keys) for some in batches.values() for keys, _ in some[:-1]} == {5}


def test_a_large_record_has_a_batch_to_itself():
    values = [bytes(500), None, b"", bytes(500), b""]
    [batches] = in_batches([("topic", 0, None, value) for value in values], 100).values()
    assert [some for _, some in batches] == [values[:1], values[1:3], values[3:4], values[4:]]


def test_entries_are_written_in_the_order_of_their_keys():
    random, calls = Random(1), []
    keys = [bytes(random.choices([0, 1, 200], k=random.randrange(5))) for _ in range(200)]
    changes = {key: random.choice([None, b"", b"value"]) for key in keys}
    write_in_order(changes, b"p", lambda *entry: calls.append(entry), lambda key: calls.append((key, None)))
    assert calls == [(b"p" + key, changes[key]) for key in sorted(changes)]


def test_what_is_not_a_record_or_a_key_is_refused():
    with pytest.raises(ValueError, match="unpack"):
        in_batches([("topic", 0, None)], 100)
    with pytest.raises(TypeError):
        write_in_order({b"key": b"", 7: b""}, b"", print, print)
