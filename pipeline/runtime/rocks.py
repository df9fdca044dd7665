"""Local state in RocksDB: one database for all of an engine's tasks, so that its files do not grow with them.

Each stage has a column family, in which a task's keys start with its partition. A task's checkpoint is
written in the same batch as its data. Writes are not synced: a crash can lose the newest batches, whole, and
the changelog's tail replaces them. For the same reason large writes skip RocksDB's own log.
"""

import gc
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import cast

import msgspec
from rocksdict import (
    BlockBasedOptions,
    DBCompressionType,
    Options,
    Rdict,
    ReadOptions,
    WriteBatch,
    WriteOptions,
)
from rocksdict import Cache as BlockCache

from pipeline.data.writes import write_in_order
from pipeline.dataflow.state.cache import Cache
from pipeline.dataflow.state.store import Checkpoint, StateError
from pipeline.runtime.gaps import Gaps

FORMAT = 2
"""Format 1 had a database for each task. One that is found is moved in."""
CAPTURE = "cells", 0
_CHECKPOINT = b"\x00checkpoint"  # no table of state starts with a zero byte
_FAMILY = "stage/"
_MB = 1 << 20
WRITE_BUFFER = 48 * _MB
_LARGE_WRITE, UNLOGGED_SECONDS = 256 << 10, 60.0
_MOST_SKIPPED = 24  # deletion markers, before a scan takes note of them
_log = logging.getLogger(__name__)


@cache
def _block_cache() -> BlockCache:
    return BlockCache(64 * _MB)


def _options(buffer_bytes: int = WRITE_BUFFER) -> Options:
    blocks = BlockBasedOptions()
    blocks.set_block_cache(_block_cache())
    blocks.set_bloom_filter(10, False)
    options = Options(raw_mode=True)
    options.create_if_missing(True)
    options.create_missing_column_families(True)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(DBCompressionType.lz4())
    options.set_write_buffer_size(buffer_bytes)
    options.set_max_write_buffer_number(2)
    # Without this, each new key is sought through the whole of the memtable's skip list.
    options.set_memtable_prefix_bloom_ratio(0.005)
    options.set_memtable_whole_key_filtering(True)
    # A memtable's filter and first block count against the limit for all stages, however little it holds.
    # Were they large, a wide topology would flush at every write.
    options.set_arena_block_size(64 << 10)
    options.set_max_open_files(256)
    options.set_db_write_buffer_size(128 * _MB)
    options.set_max_total_wal_size(128 * _MB)
    options.set_keep_log_file_num(2)
    return options


def _prefix(partition: int) -> bytes:
    return partition.to_bytes(3)


def _checkpoint_in(stored: bytes, format: int) -> Checkpoint:
    found, *fields = msgspec.msgpack.decode(stored)
    if found != format:
        raise ValueError(f"it has format {found}, and this release reads {FORMAT}")
    return Checkpoint(*fields)


class LocalState:
    """Use it from one thread. After any failure every task's backend is spent, and `open` begins afresh."""

    def __init__(self, folder: Path, buffer_bytes: int = WRITE_BUFFER, cache_bytes: int = 0) -> None:
        self.cache = Cache(cache_bytes)
        """For its tasks' stores to share."""
        self._folder, self.path, self._buffer_bytes = folder, folder / "state", buffer_bytes
        self._db: Rdict | None = None
        self._families: dict[str, Rdict] = {}
        self._backends: dict[tuple[str, int], RocksBackend] = {}
        self._unlogged: dict[str, float] = {}  # since when each stage's writes have skipped the log

    @contextmanager
    def failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except StateError:
            raise
        except Exception as error:  # rocksdict raises nothing more exact
            raise self.fail(error) from None

    def fail(self, error: Exception) -> StateError:
        """RocksDB takes no more writes after one has failed, until it is opened again."""
        passing = ("no space left", "quota", "too many open files", "file too large", "lock")
        text = str(error).lower().replace(str(self.path).lower(), "").replace("block", "")
        damaged = not isinstance(error, OSError) and not any(words in text for words in passing)
        failure = f"Local state in {self.path} failed: {error}", damaged
        for backend in self._backends.values():
            backend.failure = failure
        self.close()
        if damaged:
            shutil.rmtree(self.path, ignore_errors=True)
        return StateError(failure[0], damaged=damaged)

    def create(self, stages: Iterable[str]) -> None:
        """Make the database, if there is none, with all these stages at once. One by one costs far more."""
        if not self.path.exists():
            with suppress(StateError), self.failing_clearly():  # which the first `open` meets again
                self._database(stages)

    def _database(self, stages: Iterable[str] = ()) -> Rdict:
        if self._db is None:
            gc.collect(1)  # a scan that was cut short by a failure keeps the database open
            self.path.mkdir(parents=True, exist_ok=True)
            names = Rdict.list_cf(str(self.path)) if (self.path / "CURRENT").exists() else []
            names += (_FAMILY + stage for stage in stages)
            self._db = Rdict(
                str(self.path), _options(), {name: _options(self._buffer_bytes) for name in names}
            )
            self._families = {
                name: self._db.get_column_family(name) for name in names if name.startswith(_FAMILY)
            }
        return self._db

    def family(self, stage: str) -> Rdict:
        database = self._database()
        if (name := _FAMILY + stage) not in self._families:
            self._families[name] = database.create_column_family(name, _options(self._buffer_bytes))
        return self._families[name]

    def open(self, stage: str, partition: int) -> "RocksBackend":
        with self.failing_clearly():
            backend = self._backends[stage, partition] = RocksBackend(self, stage, partition)
            if backend.checkpoint() is None:
                self._clear(stage, partition)  # of a move that was cut short
            if (older := self._older(stage, partition)).exists():
                if backend.checkpoint() is None and not _move_in(older, backend):
                    self._clear(stage, partition)
                shutil.rmtree(older)
            return backend

    def write(self, stage: str, batch: WriteBatch) -> None:
        """Once a write has skipped the log, all must until a flush, or a crash would leave a gap."""
        if batch.size_in_bytes() >= _LARGE_WRITE:
            self._unlogged.setdefault(stage, time.monotonic())
        options = WriteOptions()
        options.disable_wal = stage in self._unlogged  # type: ignore[method-assign, assignment]
        with self.failing_clearly():
            self.family(stage).write(batch, options)
        self.secure(time.monotonic())

    def secure(self, now: float) -> None:
        """Flush what has long been only in memory, which bounds the restore after a crash.

        Each write does this too, so only a caller whose writes may cease needs it.
        """
        for stage in [stage for stage, since in self._unlogged.items() if now - since >= UNLOGGED_SECONDS]:
            with self.failing_clearly():
                self.family(stage).flush(wait=True)
            del self._unlogged[stage]

    def _older(self, stage: str, partition: int) -> Path:
        """A task's database in format 1. That of a keyspace capture, which has one task, has no number."""
        unnumbered = self._folder / stage
        captured = (stage, partition) == CAPTURE and unnumbered.exists()
        return unnumbered if captured else self._folder / f"{stage}.{partition}"

    def _clear(self, stage: str, partition: int) -> None:
        family, bounds = self.family(stage), (_prefix(partition), _prefix(partition + 1))
        if next(iter(family.keys(from_key=bounds[0])), bounds[1]) < bounds[1]:  # type: ignore[operator]
            family.delete_range(*bounds)

    def wipe(self, stage: str, partition: int) -> None:
        self.release(stage, partition)
        shutil.rmtree(self._older(stage, partition), ignore_errors=True)
        with self.failing_clearly():
            self._clear(stage, partition)

    def release(self, stage: str, partition: int) -> None:
        self._backends.pop((stage, partition), None)

    def sharing(self, stage: str) -> int:
        return sum(name == stage for name, _ in self._backends)

    def stored(self) -> Iterator[tuple[str, int]]:
        """The tasks that have state here."""
        for older in self._folder.glob("*.*/CURRENT"):
            stage, _, number = older.parent.name.rpartition(".")
            yield stage, int(number)
        with self.failing_clearly():
            self._database()
            for name, family in list(self._families.items()):
                partition = -1
                while key := next(iter(family.keys(from_key=_prefix(partition + 1))), None):
                    yield name.removeprefix(_FAMILY), (partition := int.from_bytes(cast(bytes, key)[:3]))

    def close(self) -> None:
        handles, self._db = [*self._families.values(), *([self._db] if self._db is not None else ())], None
        self._families, self._unlogged = {}, {}
        for backend in self._backends.values():
            backend.detach()
        self._backends.clear()
        for handle in handles:
            with suppress(Exception):  # closing flushes, which a full or damaged disk refuses
                handle.close()


def _move_in(folder: Path, backend: "RocksBackend") -> bool:
    """Returns False if it cannot be read, which costs only a restore."""
    older = None
    try:
        older = Rdict(str(folder), _options())
        checkpoint = _checkpoint_in(cast(bytes, older[_CHECKPOINT]), 1)
        entries = cast("Iterator[tuple[bytes, bytes]]", older.items(from_key=_CHECKPOINT + b"\0"))
        while some := dict(islice(entries, 20_000)):
            backend.write(some, None)
        backend.write({}, checkpoint)
    except StateError:
        raise
    except Exception as error:
        _log.warning("Local state in %s cannot be read (%s). Restoring it from nothing.", folder, error)
        return False
    finally:
        if older is not None:
            with suppress(Exception):
                older.close()
    return True


class _Markers(Exception):
    """A scan has met a run of deletion markers."""


class RocksBackend:
    def __init__(self, state: LocalState, stage: str, partition: int) -> None:
        self._state, self._stage, self._prefix, self._gaps = state, stage, _prefix(partition), Gaps()
        self._family: Rdict | None = state.family(stage)
        self.failure = f"Local state in {state.path} is closed", False

    def detach(self) -> None:
        self._family = None

    @property
    def _db(self) -> Rdict:
        if self._family is None:
            raise StateError(self.failure[0], damaged=self.failure[1])
        return self._family

    def checkpoint(self) -> Checkpoint | None:
        with self._state.failing_clearly():
            [stored] = self.get_many([_CHECKPOINT])
            return None if stored is None else _checkpoint_in(stored, FORMAT)

    def get_many(self, keys: list[bytes]) -> list[bytes | None]:
        database, prefix = self._db, self._prefix
        try:
            return cast("list[bytes | None]", database.get([prefix + key for key in keys]))
        except Exception as error:
            raise self._state.fail(error) from None

    def _entries(self, low: bytes, high: bytes, reverse: bool, skips: int) -> Iterator[tuple[bytes, bytes]]:
        """Raises _Markers if it would step over more than `skips` of them at once. 0 sets no limit."""
        database, options, low, high = self._db, ReadOptions(), self._prefix + low, self._prefix + high
        options.set_iterate_upper_bound(high)  # rocksdict ignores a lower bound
        options.set_max_skippable_internal_keys(skips)
        try:
            cursor = database.iter(options)
            if reverse:
                cursor.seek_to_last()
            else:
                cursor.seek(low)
            move = cursor.prev if reverse else cursor.next
            while cursor.valid() and (key := cursor.key()) >= low:
                yield key[3:], cursor.value()
                move()
            cursor.status()  # an iterator that meets a damaged block, or too many markers, just stops
        except Exception as error:
            if "Too many internal keys skipped" in str(error):
                raise _Markers from None
            raise self._state.fail(error) from None

    def read_through(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        """As `scan`, but it notes no gaps, which every write would then have to keep up."""
        return self._entries(start, stop, False, 0)

    def _learn(self, low: bytes, high: bytes, reverse: bool) -> tuple[bytes, bytes] | None:
        """A range's first entry, however many markers hide it. They are noted as a gap."""
        entry = next(self._entries(low, high, False, 0), None)
        self._gaps.add(low, entry[0] if entry else high)
        if entry and reverse:  # which now cannot run on below the range
            entry = next(self._entries(low, high, True, 0))
            self._gaps.add(entry[0] + b"\0", high)
        return entry

    def scan(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        hindered = False
        while True:
            low, high = self._gaps.first_stretch(start, stop, reverse)
            if low >= high:
                return
            entry = None
            if hindered:
                hindered = False
                if entry := self._learn(low, high, reverse):
                    yield entry
            else:
                try:
                    for entry in self._entries(low, high, reverse, _MOST_SKIPPED):
                        yield entry
                    entry = None
                except _Markers:
                    hindered = True
            if entry:
                start, stop = (start, entry[0]) if reverse else (entry[0] + b"\0", stop)
            elif not hindered:
                start, stop = (start, low) if reverse else (high, stop)

    def write(self, changes: Mapping[bytes, bytes | None], checkpoint: Checkpoint | None) -> None:
        database, batch, prefix = self._db, WriteBatch(raw_mode=True), self._prefix
        batch.set_default_column_family(database.get_column_family_handle(_FAMILY + self._stage))
        # In order, each key's place in the memtable is found from the last one's.
        write_in_order(changes, prefix, batch.put, batch.delete)
        if checkpoint is not None:
            batch.put(prefix + _CHECKPOINT, msgspec.msgpack.encode((FORMAT, *checkpoint)))
        self._gaps.note(changes)
        self._state.write(self._stage, batch)

    def size(self) -> int:
        """An even share of its stage's."""
        parts = "rocksdb.live-sst-files-size", "rocksdb.cur-size-all-mem-tables"
        sizes = (
            (self._family.property_int_value(part) or 0 for part in parts) if self._family is not None else ()
        )
        return sum(sizes) // max(self._state.sharing(self._stage), 1)
