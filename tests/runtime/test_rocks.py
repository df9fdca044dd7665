"""Local state in RocksDB: its scans, its stored form, and how a database of format 1 is moved in."""

import shutil
import time
from contextlib import closing
from itertools import islice
from random import Random

import pytest
from rocksdict import Options, Rdict

from pipeline.dataflow.state.store import Checkpoint, StateError
from pipeline.runtime import gaps, rocks
from pipeline.runtime.restore import open_local
from pipeline.runtime.rocks import CAPTURE, LocalState, RocksBackend

CHECKPOINT = Checkpoint("topic", 7, 123)
ENTRIES = {b"\x10" + bytes([number]): bytes([number]) for number in range(50)}


@pytest.fixture
def state(tmp_path):
    with closing(LocalState(tmp_path)) as state:
        yield state


def held(backend):
    return dict(backend.scan(b"\x01", b"\xff", False))


@pytest.mark.parametrize("seed", range(6))
def test_each_task_scans_as_a_sorted_dict_does_among_runs_of_deletions(state, seed, monkeypatch):
    monkeypatch.setattr(gaps, "_MOST_BOUNDS", 12 if seed % 3 == 0 else 40_000)
    monkeypatch.setattr(rocks, "_MOST_SKIPPED", 2 if seed % 2 else 24)
    random, learned = Random(seed), set()
    models = {task: {} for task in [("a", 0), ("a", 1), ("a", 255), ("a", 256), ("b", 1)]}
    backends = {task: state.open(*task) for task in models}
    keys = [b"\x10" + bytes([n]) + end for n in (*range(40), 255) for end in (b"", b"\0", b"\0\0", b"\xff")]
    for _ in range(400):
        task, chance = random.choice(list(models)), random.random()
        run = keys[(first := random.randrange(len(keys))) : first + random.choice([1, 1, 3, 60, 160])]
        changes = dict.fromkeys(run, random.choice([None, None, b"", random.randbytes(2)]))
        backends[task].write(changes, CHECKPOINT)
        models[task] |= changes
        if chance < 0.01:
            state.wipe(*task)
            backends[task], models[task] = state.open(*task), {}
        elif chance < 0.02:
            state.close()
            backends = {task: state.open(*task) for task in models}
        for task in random.choices(list(models), k=4):
            start, stop = sorted(random.choices([*keys, *[b"\x01", b"\xff"] * 20], k=2))
            reverse, most = random.random() < 0.5, random.choice([1, 2, None])
            live = [(k, v) for k, v in models[task].items() if v is not None and start <= k < stop]
            found = list(islice(backends[task].scan(start, stop, reverse), most))
            assert found == sorted(live, reverse=reverse)[:most]
            learned.update(backends[task]._gaps._bounds)
    assert len(learned) > 20


def test_rocksdb_keeps_its_entries_and_checkpoint_in_their_stored_form(state, tmp_path):
    state.open("visits", 258).write({b"\x10": b"value"}, CHECKPOINT)
    state.close()
    raw = Options(raw_mode=True)
    with (
        closing(Rdict(str(tmp_path / "state"), raw, {"stage/visits": raw})) as database,
        closing(database.get_column_family("stage/visits")) as family,
    ):
        assert dict(family.items()) == {
            b"\0\x01\x02\0checkpoint": b"\x94\x02\xa5topic\x07\x7b",
            b"\0\x01\x02\x10": b"value",
        }
    assert list(state.stored()) == [("visits", 258)]
    backend = state.open("visits", 258)
    assert (held(backend), backend.checkpoint()) == ({b"\x10": b"value"}, CHECKPOINT)


def first_format(folder):
    with closing(Rdict(str(folder), Options(raw_mode=True))) as database:
        for key, value in (ENTRIES | {b"\0checkpoint": b"\x94\x01\xa5topic\x07\x7b"}).items():
            database[key] = value
    return folder


@pytest.mark.parametrize(("task", "folder"), [(("source.orders", 3), "source.orders.3"), (CAPTURE, "cells")])
def test_a_database_of_format_1_is_moved_in(state, tmp_path, task, folder):
    older = first_format(tmp_path / folder)
    for _ in range(2):
        backend = open_local(state, task, "topic", 7, 0)
        assert (held(backend), backend.checkpoint(), older.exists()) == (ENTRIES, CHECKPOINT, False)
        state.close()


@pytest.mark.parametrize("survives", [True, False])
def test_a_move_that_was_cut_short_leaves_nothing_half_done(state, tmp_path, monkeypatch, survives):
    older, write = first_format(tmp_path / "visits.0"), RocksBackend.write

    def dying(self, changes, checkpoint):
        if checkpoint:
            raise KeyboardInterrupt
        write(self, changes, None)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RocksBackend, "write", dying)
        state.open("visits", 0)
    state.close()
    if not survives:
        (older / "CURRENT").write_bytes(b"nonsense")
    backend = state.open("visits", 0)
    assert (held(backend), backend.checkpoint()) == ((ENTRIES, CHECKPOINT) if survives else ({}, None))
    assert not older.exists()


def test_what_an_older_worker_left_after_a_rollback_is_not_mixed_in(state, tmp_path):
    state.open("visits", 0).write({b"\x11": b"ours"}, ours := CHECKPOINT._replace(offset=3))
    state.close()
    first_format(tmp_path / "visits.0")
    backend = state.open("visits", 0)
    assert (held(backend), backend.checkpoint()) == ({b"\x11": b"ours"}, ours)


def test_a_database_in_use_is_not_taken_for_damaged(state, tmp_path):
    state.open("visits", 0).write(ENTRIES, CHECKPOINT)
    with pytest.raises(StateError) as raised:
        LocalState(tmp_path).open("visits", 0)
    assert not raised.value.damaged
    state.close()
    assert held(state.open("visits", 0)) == ENTRIES


def test_a_damaged_database_says_so_and_begins_afresh(state, tmp_path):
    state.open("visits", 0).write(ENTRIES, CHECKPOINT)
    state.close()
    (tmp_path / "state/CURRENT").write_bytes(b"nonsense")
    with pytest.raises(StateError) as raised:
        state.open("visits", 0)
    assert raised.value.damaged
    assert state.open("visits", 0).checkpoint() is None


def test_a_database_of_another_format_is_refused(state, monkeypatch):
    (backend := state.open("visits", 0)).write({}, CHECKPOINT)
    monkeypatch.setattr(rocks, "FORMAT", 3)
    with pytest.raises(StateError, match="it has format 2"):
        backend.checkpoint()


def test_a_little_state_in_each_of_many_stages_is_not_flushed_at_every_write(state):
    backends = [state.open(f"stage{number}", 0) for number in range(80)]
    for backend in backends * 2:
        backend.write(ENTRIES, CHECKPOINT)
    in_memory = "rocksdb.num-entries-active-mem-table"
    assert {state.family(f"stage{number}").property_int_value(in_memory) for number in range(80)} == {102}


def test_a_new_database_has_all_its_stages_and_an_old_one_is_left_for_its_tasks_to_open(state, tmp_path):
    state.create(["a", "b"])
    assert list(state.stored()) == []
    state.open("a", 0).write(ENTRIES, CHECKPOINT)
    state.close()
    state.create(["c"])
    assert sorted(Rdict.list_cf(str(tmp_path / "state"))) == ["default", "stage/a", "stage/b"]
    assert held(state.open("a", 0)) == ENTRIES


def after_a_crash(state, folder):
    """What a process would find, had this one been killed just now."""
    shutil.copytree(state.path, folder / "state")
    with closing(LocalState(folder)) as copy:
        backend = copy.open("a", 0)
        return backend.checkpoint().offset, sorted(held(backend))


def test_a_crash_loses_the_newest_writes_and_never_one_before_them(state, tmp_path):
    def write(offset, size):
        backend.write({bytes([offset]): bytes(size)}, CHECKPOINT._replace(offset=offset))
        return after_a_crash(state, tmp_path / str(offset))

    backend = state.open("a", 0)
    assert write(1, 10) == write(2, 1 << 20) == (1, [b"\1"])
    state.secure(time.monotonic())
    assert write(3, 10) == (1, [b"\1"])
    state.secure(time.monotonic() + rocks.UNLOGGED_SECONDS)
    assert write(4, 10) == (4, [b"\1", b"\2", b"\3", b"\4"])


def test_closing_keeps_writes_that_skipped_the_log(state):
    state.open("a", 0).write(large := {b"\x10": bytes(1 << 20)}, CHECKPOINT)
    state.close()
    assert held(state.open("a", 0)) == large


def test_a_writer_with_no_housekeeping_goes_back_to_the_log_too(state, tmp_path, monkeypatch):
    (backend := state.open("a", 0)).write({b"\1": bytes(1 << 20)}, CHECKPOINT)
    monkeypatch.setattr(rocks, "UNLOGGED_SECONDS", 0)
    backend.write({b"\2": b""}, CHECKPOINT._replace(offset=8))
    assert after_a_crash(state, tmp_path / "copy") == (8, [b"\1", b"\2"])
