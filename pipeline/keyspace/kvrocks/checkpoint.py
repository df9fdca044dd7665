"""A consistent copy of a Kvrocks' files, fetched as a replica would fetch it, and read here."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rocksdict import AccessType, Options, Rdict, ReadOptions

from pipeline.keyspace.connection import Address, Connection
from pipeline.keyspace.errors import KeyspaceError, Unreachable, shown
from pipeline.keyspace.ops import KeyType

_FILE_NAME = re.compile(rb"\w[\w.-]{0,99}")
_FAMILIES = ("default", "metadata", "stream")
_BLOCK = 1 << 20


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._failing_clearly():
            families = {name: Options(raw_mode=True) for name in Rdict.list_cf(str(folder))}
            self._db = Rdict(str(folder), Options(raw_mode=True), families, AccessType.read_only())
            self._families = {name: self._db.get_column_family(name) for name in _FAMILIES}
            self.sequence: int = self._db.latest_sequence_number()

    def keys(self) -> Iterator[tuple[bytes, bytes]]:
        return self._scan(self._families["metadata"], b"")

    def elements(self, type: KeyType, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self._scan(self._family(type), prefix)

    def has_key(self, raw: bytes) -> bool:
        with self._failing_clearly():
            return self._families["metadata"].get(raw) is not None

    def has_element(self, type: KeyType, raw: bytes) -> bool:
        with self._failing_clearly():
            return self._family(type).get(raw) is not None

    def close(self) -> None:
        # A read-only database cannot be flushed, as its own `close` would. It goes with its last user.
        self._families.clear()
        del self._db

    def _family(self, type: KeyType) -> Rdict:
        return self._families["stream" if type == "stream" else "default"]

    def _scan(self, family: Rdict, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        with self._failing_clearly():
            cursor = family.iter(ReadOptions())
            cursor.seek(prefix)
            while cursor.valid() and (key := cursor.key()).startswith(prefix):
                yield key[len(prefix) :], cursor.value()
                cursor.next()
            cursor.status()  # an iterator that meets a damaged block just stops

    @contextmanager
    def _failing_clearly(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # rocksdict raises nothing more exact
            raise KeyspaceError(
                f"The checkpoint fetched into {self._folder} cannot be read: {error}. If this Kvrocks is "
                "newer than the rocksdict package, upgrade that."
            ) from None


@contextmanager
def fetch(address: Address, timeout: float, folder: Path, tick: Callable[[], None]) -> Iterator[Checkpoint]:
    """The files are in `folder` until the block ends. `tick` is called as they arrive, and may raise."""
    with ExitStack() as stack:
        shutil.rmtree(folder, ignore_errors=True)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True, mode=0o700)
            _download(address, timeout, folder, tick)
        except OSError as error:
            raise KeyspaceError(
                f"Cannot keep the snapshot in {folder}: {error.strerror}. It needs as much room as the "
                "server's data. PIPELINE_STATE_DIR chooses the place."
            ) from None
        checkpoint = Checkpoint(folder)
        stack.callback(checkpoint.close)
        yield checkpoint


def _download(address: Address, timeout: float, folder: Path, tick: Callable[[], None]) -> None:
    with Connection(address, timeout) as connection:
        connection.send([[b"_fetch_meta"]])
        listing = connection.line()
    if listing.startswith(b"-"):
        # It keeps one checkpoint, and makes no other until that has lain unused for half a minute.
        kind = Unreachable if b"checkpoint" in listing else KeyspaceError
        raise kind(f"Kvrocks at {address} gives no checkpoint for now: {shown(listing[1:])}.")
    names = listing.split(b",")
    if odd := [name for name in names if not _FILE_NAME.fullmatch(name)]:
        raise KeyspaceError(f"Kvrocks at {address} lists {shown(odd[0])}, which is not a checkpoint's file.")
    with Connection(address, timeout) as connection:
        connection.send([[b"_fetch_file", listing]])
        for name in names:
            if not (size := connection.line()).isdigit():
                raise KeyspaceError(f"Kvrocks at {address} did not send {shown(name)}: {shown(size)}.")
            with (folder / name.decode()).open("wb") as file:
                for start in range(0, int(size), _BLOCK):
                    file.write(connection.read(min(_BLOCK, int(size) - start)))
                    tick()
