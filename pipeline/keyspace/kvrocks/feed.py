"""Follows a Kvrocks: a snapshot when there is no position to go on from, then its write-ahead log."""

import logging
import re
import zlib
from binascii import a2b_hex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pipeline.keyspace.connection import Address, Connection, Refusal
from pipeline.keyspace.errors import Gap, KeyspaceError, Unreachable
from pipeline.keyspace.keyspace import Keyspace
from pipeline.keyspace.kvrocks import batches, checkpoint
from pipeline.keyspace.kvrocks.layout import DEFAULT_NAMESPACE
from pipeline.keyspace.kvrocks.lowering import Lowering

GRACE_MS = 1_000
"""A command may find a key alive, and reach the log only after the key's deadline."""

_OLDEST_CHECKPOINT_MS = 65 * 60_000  # Kvrocks hands out the same one for up to an hour
_CHECKPOINT_LIFE = 45.0  # and makes another only when no one has asked for this long
_MOST_BATCHES, _POLL_BYTES = 1_000, 16 << 20
_LOST = re.compile(r"sequence|iterator|NotFound", re.IGNORECASE)
_log = logging.getLogger(__name__)


class _Position(msgspec.Struct):
    address: str
    namespaces: list[str]
    sequence: int | None = None  # None until a snapshot is complete
    checksum: int | None = None  # of the batch that ends there, to tell this history from another
    floor: int = 0  # a snapshot must reach this far to be of use


class _Moment(NamedTuple):
    """Every write before `time` on the server's clock is at or before `sequence`."""

    time: int
    sequence: int


class KvrocksFeed:
    """Call `start`, then `step` again and again. After any error, call `start` with a fresh keyspace."""

    def __init__(
        self,
        address: Address,
        *,
        namespaces: Iterable[str] = (),
        resnapshot: bool = False,
        timeout: float = 10,
    ) -> None:
        self._address = address
        if self._address.database:
            raise KeyspaceError(
                "Kvrocks has namespaces, not databases. Drop the URL's path; use --namespace."
            )
        self.name = f"kvrocks://{self._address}"
        self._namespaces = sorted({"" if name == DEFAULT_NAMESPACE else name for name in namespaces})
        self._resnapshot, self._timeout = resnapshot, timeout
        self._connection: Connection | None = None
        self._goal: _Moment | None = None
        self._position = _Position(str(self._address), self._namespaces)
        self._latest = 0

    def check(self) -> None:
        """Raises KeyspaceError unless the server is a Kvrocks that can be followed."""
        with Connection(self._address, self._timeout) as server:
            info = server.info("server")
            if "kvrocks_version" not in info:
                raise KeyspaceError(
                    f"The server at {self._address} is not Kvrocks. No other can be captured."
                )
            if info.get("redis_mode") == "cluster":
                raise KeyspaceError(
                    f"Kvrocks at {self._address} is in cluster mode, which cannot be captured."
                )
            if isinstance(wal := server.ask("CONFIG", "GET", "rocksdb.write_options.disable_wal"), Refusal):
                raise KeyspaceError(
                    f"Kvrocks at {self._address} shows its log only to its administrator ({wal}). Give the "
                    "password in `requirepass`, not a namespace's token, and choose with --namespace."
                )
            if b"yes" in wal:
                raise KeyspaceError(
                    f"Kvrocks at {self._address} keeps no log. Set rocksdb.write_options.disable_wal to no."
                )
            if server.call("COMMAND", "INFO", "pollupdates") == [None]:
                version = info["kvrocks_version"]
                raise KeyspaceError(f"Kvrocks {version} at {self._address} has no POLLUPDATES. Upgrade it.")
            for name in filter(None, self._namespaces):
                if server.ask("NAMESPACE", "GET", name) is None:
                    _log.warning("Kvrocks at %s has no namespace %r, so far.", self._address, name)

    def start(self, keyspace: Keyspace, folder: Path, tick: Callable[[], None]) -> None:
        """A snapshot is kept in `folder`, and `tick` is called while it arrives."""
        self._keyspace, self._folder, self._tick = keyspace, folder, tick
        self._lowering = Lowering(keyspace, self._namespaces)
        stored = keyspace.cells.saved.position
        address = str(self._address)
        self._position = position = (
            msgspec.msgpack.decode(stored, type=_Position) if stored else _Position(address, self._namespaces)
        )
        self._asked = False
        self._moment: _Moment | None = None
        self._most = 16
        self._connect()
        now = self._now()
        self._goal = self._goal or now
        same = position.sequence is not None and self._has_history(position.sequence, position.checksum)
        if position.address != address and not (same or self._resnapshot):
            raise KeyspaceError(
                f"This topic was captured from {position.address}, and nothing shows that {address} has the "
                "same data. Check the URL. To bring the topic in line with this server, give --resnapshot."
            )
        if self._resnapshot:
            self._need_snapshot("--resnapshot was given", now.sequence)
            self._resnapshot = False
        elif position.sequence is not None and same is False:
            self._need_snapshot(f"its history up to sequence {position.sequence} is not the one captured", 0)
        elif position.namespaces != self._namespaces:
            self._need_snapshot("other namespaces were captured before", position.sequence or 0)
        if self._goal.sequence > now.sequence:
            self._goal = now
        position.address, position.namespaces = address, self._namespaces
        keyspace.resume()

    def position(self) -> bytes:
        """To be committed with the keyspace. A batch counts once the whole of it has been applied."""
        return msgspec.msgpack.encode(self._position)

    @property
    def sequence(self) -> int | None:
        """The last that has been applied. None until a snapshot is complete."""
        return self._position.sequence

    @property
    def behind(self) -> int:
        """In sequences."""
        return max(self._latest - (self._position.sequence or 0), 0)

    @property
    def caught_up(self) -> bool:
        """Whether all that had happened at the first `start`, expiry included, is in the keyspace."""
        sequence, goal = self._position.sequence, self._goal
        if sequence is None or goal is None or sequence < goal.sequence:
            return False
        return not self._keyspace.has_due(goal.time)

    def step(self) -> bool:
        """Does a share of the work. Returns whether more is waiting."""
        if self._position.sequence is None:
            self._snapshot()
            return True
        try:
            self._apply(self._poll(self._position.sequence))
        except Gap as gap:
            self._need_snapshot(str(gap), self._position.sequence + 1)
            return True
        if self._moment and self._position.sequence >= self._moment.sequence:
            self._lowering.expire(self._moment.time - GRACE_MS)
            self._moment = None
        return self.behind > 0

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> None:
        self.close()
        self._server = self._connection = Connection(self._address, self._timeout)

    def _now(self) -> _Moment:
        time = self._server.now()
        self._latest = int(self._server.info("keyspace")["sequence"])
        return _Moment(time, self._latest)

    def _batch_at(self, sequence: int) -> bytes | None:
        """None if the log no longer reaches back to it."""
        reply = self._server.ask("POLLUPDATES", sequence - 1, "MAX", 1, "FORMAT", "RAW") if sequence else []
        updates = [] if isinstance(reply, Refusal) else _fields(reply).get(b"updates", [])
        return next((data for data in map(a2b_hex, updates) if sequence in batches.span(data)), None)

    def _has_history(self, sequence: int, checksum: int | None) -> bool | None:
        """None if there is no telling."""
        if sequence > self._latest:
            return False
        data = self._batch_at(sequence)
        return None if data is None or checksum is None else zlib.crc32(data) == checksum

    def _need_snapshot(self, why: str, floor: int) -> None:
        _log.warning(
            "Taking a FRESH SNAPSHOT of %s, because %s. The topics will get the net difference; the steps "
            "in between are lost.",
            *(self.name, why),
        )
        self._position.sequence, self._position.checksum, self._position.floor = None, None, floor
        if self._asked:
            self._server.receive_many(2)
        self._asked, self._moment = False, None

    def _snapshot(self) -> None:
        began = self._now()
        _log.info("Fetching a snapshot of %s", self.name)
        with checkpoint.fetch(self._address, self._timeout, self._folder, self._tick) as copy:
            if copy.sequence < self._position.floor <= began.sequence:
                error = Unreachable(f"Kvrocks at {self._address} still hands out an earlier checkpoint.")
                error.pause = _CHECKPOINT_LIFE
                raise error
            self._connect()  # a server may close a connection that has lain idle this long
            data = self._batch_at(copy.sequence)
            # In an older checkpoint, a key that looks long dead may be renewed further on in the log.
            age = GRACE_MS if copy.sequence >= began.sequence else _OLDEST_CHECKPOINT_MS
            self._lowering.restate(copy, began.time - age)
            self._position.sequence, self._position.floor = copy.sequence, 0
            self._position.checksum = None if data is None else zlib.crc32(data)
        self._connect()
        _log.info("The snapshot of %s is read, up to sequence %d", self.name, self._position.sequence)

    def _ask(self, sequence: int) -> None:
        poll = [b"POLLUPDATES", b"%d" % sequence, b"MAX", b"%d" % self._most, b"STRICT", b"FORMAT", b"RAW"]
        self._server.send([[b"TIME"], poll])
        self._asked = True

    def _poll(self, sequence: int) -> list[bytes]:
        if not self._asked:
            self._ask(sequence)
        clock, reply = self._server.receive_many(2)
        self._asked = False
        if isinstance(reply, Refusal) and not reply.is_passing and _LOST.search(reply):
            raise Gap(f"its log no longer goes on from sequence {sequence} ({reply})")
        if refusal := next((each for each in (reply, clock) if isinstance(each, Refusal)), None):
            raise Unreachable(str(self._server.error("a poll", refusal)))
        fields = _fields(reply)
        updates: list[bytes] = fields[b"updates"]
        self._latest = fields[b"latest_sequence"]
        self._moment = self._moment or _Moment(int(clock[0]) * 1000 + int(clock[1]) // 1000, self._latest)
        if updates:
            fitting = _POLL_BYTES * len(updates) // sum(map(len, updates))
            self._most = max(1, min(fitting, 4 * self._most, _MOST_BATCHES))
        # Each poll makes the server read its newest log file from the start. It does that while we work.
        if len(updates) > 1 and self._latest - fields[b"next_sequence"] >= len(updates):
            self._ask(fields[b"next_sequence"])
        return updates

    def _apply(self, updates: list[bytes]) -> None:
        position = self._position
        raw = list(map(a2b_hex, updates))
        folded = list(map(batches.fold, raw))
        self._lowering.prepare(folded)
        for data, batch in zip(raw, folded, strict=True):
            if batch.first_sequence != (position.sequence or 0) + 1:
                raise Gap(f"its log jumps after sequence {position.sequence}")
            self._lowering.apply(batch)
            position.sequence, position.checksum = batch.last_sequence, zlib.crc32(data)
            self._keyspace.end_transaction()


def _fields(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))
