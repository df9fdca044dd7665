"""One contract, for the store over each backend."""

from contextlib import closing
from random import Random

import pytest

from pipeline.data.native import AVAILABLE
from pipeline.dataflow.state.cache import Cache, PlainCache
from pipeline.dataflow.state.memory import MemoryBackend
from pipeline.dataflow.state.store import Checkpoint, Store, prefix_end
from pipeline.runtime.rocks import LocalState

CHECKPOINT = Checkpoint("topic", 7, 123)


@pytest.fixture(params=["memory", "rocksdb"])
def backend(request, tmp_path):
    with closing(LocalState(tmp_path)) as state:
        yield MemoryBackend() if request.param == "memory" else state.open("stage", 0)


@pytest.fixture(params=dict.fromkeys([PlainCache, Cache]))
def new_cache(request):
    return request.param


@pytest.mark.parametrize("cache_bytes", [0, 130, 1_500, 1 << 20])
def test_a_store_reads_as_a_sorted_dict_does_through_commits_and_aborts(backend, new_cache, cache_bytes):
    cache = new_cache(cache_bytes)
    random, store, model, committed = Random(1), Store(backend, cache), {}, {}

    def key():
        return b"\x10" + bytes(random.choices([0, 1, 255], k=random.randrange(4)))

    for _ in range(1_500):
        chance = random.random()
        if chance < 0.5:
            model[at := key()] = random.choice([None, b"", random.randbytes(3), random.randbytes(3)])
            store.put(at, model[at])
        elif chance < 0.6:
            store.settle(CHECKPOINT)
            committed = dict(model)
        elif chance < 0.61:
            store, model = Store(backend, cache), dict(committed)
        keys, start, stop, reverse = [key(), key(), key()], key(), key(), random.random() < 0.5
        assert store.get_many(keys) == {each: model.get(each) for each in keys}
        held = sorted(entry for entry in model.items() if entry[1] is not None)
        within = sorted((entry for entry in held if start <= entry[0] < stop), reverse=reverse)
        assert list(store.scan(start, stop, reverse=reverse)) == within
        assert store.scan_prefix(start) == [entry for entry in held if entry[0].startswith(start)]


def test_writes_reach_the_backend_only_with_their_checkpoint(backend):
    store = Store(backend, 0)
    store.put(b"\x10", b"value")
    assert (backend.get_many([b"\x10"]), backend.checkpoint()) == ([None], None)
    store.settle(CHECKPOINT)
    assert (backend.get_many([b"\x10"]), backend.checkpoint()) == ([b"value"], CHECKPOINT)


@pytest.mark.parametrize("cache_bytes", [600, 4_000, 60_000])
def test_stores_that_share_a_cache_each_read_their_own_values_of_any_size(new_cache, cache_bytes):
    random, cache = Random(cache_bytes), new_cache(cache_bytes)
    stores, models = [Store(MemoryBackend(), cache) for _ in range(3)], [{}, {}, {}]
    keys = [b"", b"\xff", b"\xff\xff", *(random.randbytes(random.randrange(1, 9)) for _ in range(400))]
    for _ in range(1_000):
        store, model = stores[at := random.randrange(3)], models[at]
        some = keys[: random.choice([8, len(keys)])]
        for key in random.choices(some, k=random.randrange(6)):
            size = random.choice([0, 3, 8, 9, 40, 41, 50] * 9 + [400, 1_500, 40_000])
            model[key] = store.staged[key] = None if random.random() < 0.2 else random.randbytes(size)
        store.settle(CHECKPOINT)
        if random.random() < 0.01:
            stores[at] = store = Store(store.backend, cache)
        asked = random.choices(some, k=12)
        assert store.read(asked) == list(map(model.get, asked))


@pytest.mark.parametrize("growth", [0, 50])
def test_the_cache_is_bounded_by_what_its_values_have_grown_to(new_cache, growth):
    store = Store(MemoryBackend(), new_cache(100_000))
    for number in range(2_000):
        store.put(key := b"\x10" + (number % 200).to_bytes(4), bytes(500 + number // 200 * 10 * growth))
        store.settle(CHECKPOINT)
        store.get(key)
    found, _ = store.cache.find(store._owner, list(store.backend.entries), {}, b"")
    assert 25_000 < sum(map(len, filter(None, found))) <= store.cache.size <= 100_000


@pytest.mark.skipif(not AVAILABLE, reason="only the compiled cache has a filter")
@pytest.mark.parametrize("before", [0, 500])
def test_new_keys_come_to_be_known_as_absent_without_asking_the_backend(backend, before, monkeypatch):
    backend.write(old := {b"\x10" + (2 * n + 1).to_bytes(4): b"old" for n in range(before)}, CHECKPOINT)
    store, asked, get_many = Store(backend, 1 << 20), [], backend.get_many
    monkeypatch.setattr(backend, "get_many", lambda keys: asked.extend(keys) or get_many(keys))
    for start in range(0, 5_000, 100):
        keys = [b"\x10" + (2 * n).to_bytes(4) for n in range(start, start + 100)]
        assert store.read(keys) == [None] * 100
        store.staged.update(dict.fromkeys(keys, b"new"))
        store.settle(CHECKPOINT)
    assert len(asked) < 2_000
    assert store.get_many(old) == old


@pytest.mark.skipif(not AVAILABLE, reason="it is about the compiled cache")
@pytest.mark.parametrize("entries", [{"key": b""}, {b"key": "value"}, {None: b""}, {b"key": bytearray(9)}])
def test_the_compiled_cache_takes_only_bytes(entries):
    with pytest.raises(TypeError):
        Cache(1_000).keep(0, entries)
    with pytest.raises(TypeError):
        Cache(1_000).find(0, [*entries, *entries.values()], {}, b"")


def test_a_prefix_ends_past_all_its_keys():
    assert (prefix_end(b"\x10a"), prefix_end(b"\x10\xff\xff")) == (b"\x10b", b"\x11")
