"""The fuzzer's targets. test_fuzz.py runs this file under atheris; the arguments are libFuzzer's.

An input's first byte chooses a target. Each holds the native codec to the fallback, and where both accept
the bytes, to fastavro. A disagreement, or any exception but a refusal, is a finding.
"""

import json
import runpy
import sys
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from itertools import count
from pathlib import Path
from unittest import mock

import fastavro

from pipeline.data import native
from pipeline.data.codec import row_codec, schema_codec
from pipeline.data.keys import OrderedCodec, murmur2_partitions
from pipeline.data.messages import Record, log_times, value_sizes, values_of
from pipeline.data.scalars import DecodeError
from pipeline.data.types import record_type
from pipeline.data.wire import ChangeDecoder, ChangeEncoder, MemorySchemas, Op
from pipeline.dataflow.aggregates import counts, loops
from pipeline.dataflow.aggregates.layout import Group, Summary
from pipeline.dataflow.joins import runs
from pipeline.errors import RowError
from tests.data.samples import EVERYTHING, NOON_MICROS, ORDER, Everything, Order, block_bytes

SCALARS = [
    *("null", "boolean", "int", "long", "float", "double", "bytes", "string"),
    {"type": "string", "logicalType": "uuid"},
    {"type": "int", "logicalType": "date"},
    {"type": "int", "logicalType": "time-millis"},
    *({"type": "long", "logicalType": n} for n in ("time-micros", "timestamp-millis", "timestamp-micros")),
    *(
        {"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale}
        for precision, scale in [(1, 0), (4, 4), (18, 2), (18, 18), (19, 0), (40, 20)]
    ),
    {"type": "fixed", "logicalType": "decimal", "size": 5, "precision": 10, "scale": 3},
    {"type": "fixed", "size": 3},
    {"type": "fixed", "size": 0},
    {"type": "enum", "symbols": ["a", "b", "c"]},
]
RECIPE_BYTES = 10


def both(build, *args):
    fast = build(*args)
    with mock.patch.object(native, "AVAILABLE", False):
        return fast, build(*args)


def outcome(call, *args):
    try:
        return repr(call(*args))
    except DecodeError:
        return None


@lru_cache(maxsize=256)
def from_recipe(recipe):
    """A schema in which each byte of the recipe picks one type. It may be recursive."""
    picks, serial = iter(recipe), count()

    def build():
        pick = next(picks, 8) % (len(SCALARS) + 8) - 8
        if pick >= 0:
            leaf = SCALARS[pick]
            is_named = isinstance(leaf, dict) and leaf["type"] in ("fixed", "enum")
            return {**leaf, "name": f"N{next(serial)}"} if is_named else leaf
        if pick < -5:
            return fields(f"N{next(serial)}", pick + 9)
        if pick == -1:
            return ["null", "Root"]
        inner = build()
        if pick == -2:
            return inner if isinstance(inner, list) or inner == "null" else [inner, "null"]
        return {"type": "map", "values": inner} if pick == -3 else {"type": "array", "items": inner}

    def fields(name, many):
        return {
            "type": "record",
            "name": name,
            "fields": [{"name": f"f{n}", "type": build()} for n in range(many)],
        }

    schema = fields("Root", 2)
    return fastavro.parse_schema(json.loads(json.dumps(schema))), *both(schema_codec, schema)


def any_schema(data):
    (parsed, fast, slow), body = from_recipe(data[:RECIPE_BYTES]), data[RECIPE_BYTES:]
    assert outcome(fast.skip, body, 0) == outcome(slow.skip, body, 0)
    found = outcome(fast.read, body, 0)
    assert found == outcome(slow.read, body, 0)
    if found is not None:
        value, end = fast.read(body, 0)
        assert repr(value) == repr(fastavro.schemaless_reader(BytesIO(body[:end]), parsed))
        written = fast.encode(value)
        assert written == slow.encode(value) == fast.encode(fast.decode(written))


ROWS = both(row_codec, record_type(Everything))


def rows(data):
    fast, slow = ROWS
    found = outcome(fast.decode_many, [data], b"", bytes)
    assert found == outcome(slow.decode_many, [data], b"", bytes)
    if found is not None:
        row = fast.decode(data)
        assert fast.encode_many([row, row]) == slow.encode_many([row, row])
    if data and (vectors := native.compiled.scan_rows(fast, [data], b"")) is not None:
        assert repr(record_type(Everything).build(vectors)) == found
        assert native.compiled.pack_vectors(fast, vectors, 1, b"") == [slow.encode(slow.decode(data))]


DECODERS = [both(ChangeDecoder, record_type(cls), MemorySchemas()) for cls in (Order, Everything)]


def changes(data):
    for fast, slow in DECODERS:
        assert repr(fast.decode([data], ids=True)) == repr(slow.decode([data], ids=True))
        if (
            halves := fast.scan([Record(None, data, 0, 0)], retractions=True, deletes=(deletes := {}))
        ) is not None:
            read = slow.decode([data])
            assert deletes == read.keys and (deletes or not read.failures)
            assert repr(halves.rows) == repr([row for row in read.befores + read.afters if row is not None])


KEY_FIELDS = [field for field in record_type(Everything).fields.values() if field.scalar]
KEYS = [both(OrderedCodec, KEY_FIELDS[at : at + 2]) for at in range(len(KEY_FIELDS))]


def keys(data):
    (fast, slow), body = KEYS[data[0] % len(KEYS) if data else 0], data[1:]
    found = outcome(fast.decode, body)
    assert found == outcome(slow.decode, body)
    if found is not None:
        with suppress(RowError):
            value = fast.decode(body)
            assert fast.encode(value) == slow.encode(value)
    placed, reference = both(murmur2_partitions, [body], 1021)
    assert placed == reference


with mock.patch.object(native, "or_compiled", lambda function: function):
    TWINS = runpy.run_path(runs.__file__) | runpy.run_path(counts.__file__)


def unless_refused(call, *args):
    with suppress(DecodeError, OverflowError, IndexError):
        return call(*args)
    return "refused"


def state(data):
    """The packs of joins, and the blocks of aggregates."""
    one, _, other = data.partition(b"|")
    for name, *args in ("read_run", one), ("merged", one), ("counts_in", one[1:]), ("halved", one[1:]):
        assert unless_refused(getattr(native.compiled, name), *args) == unless_refused(TWINS[name], *args)
    found = unless_refused(runs.merge_pack, one, other, 1_000, 50, 500)
    if isinstance(found, tuple):
        assert found == TWINS["merge_pack"](one or None, other, 1_000, 50, 500)
    for reach in None, (-5, 5):
        unless_refused(runs.pair_runs, one, other, reach, (0, 0), ([], [], []), 100, 1_000)
    summaries = Summary(), Summary()
    for change in counts.change_of({b"\0\1" + other: 1}), one[1:]:
        unless_refused(loops.merge_block, one, change, summaries, {}, [])
        unless_refused(loops.keep_winners, [Group(0, (), summaries, b"")], [change], frozenset({1}))
        unless_refused(loops.into_buckets, b"", change, {0: 0})
        unless_refused((held := counts.Counts()).add_changes, [1, 1], [change, change])
        assert held.changes(2)[0] == b""


def blocks(data):
    with suppress(DecodeError):
        block = native.compiled.MessageBlock.of([data, data])
        for some in block, block[1:], block[:-1]:
            sizes = [len(each.key() or b"") + len(each.value() or b"") + 32 for each in some]
            assert sum(sizes) <= 2 * len(data)
            for read in values_of, value_sizes, log_times:
                assert read(some) == read(list(some))
            DECODERS[0][0].scan(some, retractions=True, deletes={})


TARGETS = [any_schema, rows, changes, keys, state, blocks]


def try_one(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def seeds():
    """Sound inputs for each target, from which the fuzzer starts."""
    for pick in range(len(SCALARS) + 8):
        yield bytes([0, pick, *[11] * (RECIPE_BYTES - 1)]) + b"\2\2" + bytes(12)
    yield b"\1" + ROWS[0].encode(EVERYTHING)
    for row in ORDER, EVERYTHING:
        encode = ChangeEncoder(record_type(type(row))).encode
        stamps = {"id": "i", "system_time": NOON_MICROS}
        yield b"\2" + encode(Op.CORRECT, row, row, tags={"a": "b"}, **stamps)
        yield b"\2" + encode(Op.DELETE, key=b"a1", **stamps)
        yield b"\2" + encode(Op.WATERMARK, **stamps)
    names = [name for name, field in record_type(Everything).fields.items() if field.scalar]
    for at, (codec, _) in enumerate(KEYS):
        values = tuple(getattr(EVERYTHING, name) for name in names[at : at + 2])
        yield bytes([3, at]) + codec.encode(values if len(values) > 1 else values[0])
    run = runs.write_run(0, [b"\1" + bytes(7) + b"\1a", b"\1" + bytes(7) + b"\3b"], [1, -2])
    block, _ = loops.merge_block(
        loops.EMPTY_BLOCK, counts.change_of({b"\0\1a": 1, b"\1\1b": 2}), (Summary(), Summary()), {}, []
    )
    yield from (b"\4" + each + b"|" + run for each in (run, block))
    change = ChangeEncoder(record_type(Order)).encode(Op.APPEND, None, ORDER, **stamps)
    yield b"\5" + block_bytes([(None, change), (b"a1", None)])


if __name__ == "__main__":
    import atheris

    assert native.AVAILABLE, "the instrumented codec did not load"
    for number, seed in enumerate(seeds()):
        (Path(sys.argv[1]) / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, atheris.instrument_func(try_one))
    atheris.Fuzz()
