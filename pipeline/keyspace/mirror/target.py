"""The server that a mirror writes to.

Every write is a MULTI that also stores the mirror's position, under a WATCH of that position. So it happens
once, and only for the mirror that claimed the target last.
"""

import logging
from collections.abc import Iterable, Iterator

import msgspec

from pipeline.keyspace.connection import Connection, Refusal
from pipeline.keyspace.errors import KeyspaceError, Unreachable
from pipeline.keyspace.render.resp import Command

FORMAT = 1
POSITION_KEY = b"_pipeline:mirror"
_MOST_COMMANDS, _MOST_BYTES = 20_000, 32 << 20
_log = logging.getLogger(__name__)


class _Header(msgspec.Struct, frozen=True):
    format: int


class Position(_Header, frozen=True):
    """The ops before `offset` have been sent. Those from `unchecked` on may not all have taken effect."""

    topic: str
    topic_id: str
    namespace: str
    offset: int
    unchecked: int
    epoch: int  # counts the mirrors that have claimed the target
    owner: str
    wiping: bool = False


class Target:
    def __init__(self, connection: Connection) -> None:
        self._server, self.address = connection, connection.address
        info = connection.info("server")
        self.is_kvrocks = "kvrocks_version" in info
        if "cluster" in (info.get("redis_mode"), info.get("server_mode")):
            raise KeyspaceError(f"The server at {self.address} is in a cluster, which cannot be a target.")
        if self.is_kvrocks and self.address.database:
            raise KeyspaceError(
                "Kvrocks has no databases. Drop the URL's path, and give a namespace's token as the password."
            )
        memory = connection.info("memory")
        if memory.get("maxmemory", "0") != "0" and memory.get("maxmemory_policy") != "noeviction":
            _log.warning("The server at %s evicts keys, which the mirror will not notice.", self.address)
        self.has_json = connection.ask("COMMAND", "INFO", "json.set") != [None]
        self._stored = self._read_position()

    def position(self) -> Position | None:
        """None if the target has never been mirrored into."""
        if self._stored is None:
            return None
        try:
            if (found := msgspec.json.decode(self._stored, type=_Header).format) != FORMAT:
                raise KeyspaceError(f"{self.address} has a position of format {found}, from a newer release.")
            return msgspec.json.decode(self._stored, type=Position)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise KeyspaceError(
                f"The key {POSITION_KEY.decode()} at {self.address} is not a mirror's position. Delete it."
            ) from None

    def now(self) -> int:
        return self._server.now()

    def is_empty(self) -> bool:
        return not any(self._pages())

    def check(self) -> None:
        """Raises Unreachable if the position is no longer ours, so that the mirror looks again."""
        if self._read_position() != self._stored:
            raise self._moved()

    def write(self, position: Position, commands: Iterable[Command] = ()) -> dict[bytes, Refusal]:
        """In one transaction, unless there are very many. Returns the keys for which a command failed."""
        failed: dict[bytes, Refusal] = {}
        part: list[Command] = []
        size = 0
        for command in commands:
            if len(part) >= _MOST_COMMANDS or size >= _MOST_BYTES:
                failed |= self._transact(position, part)
                part, size = [], 0
            part.append(command)
            size += sum(map(len, command))
        return failed | self._transact(position, part)

    def clearing(self) -> Iterator[Command]:
        """Commands for `write` that delete every key but the position."""
        if not self.is_kvrocks:
            yield b"FLUSHDB", b"ASYNC"
            return
        # Kvrocks refuses FLUSHDB in a transaction, and outside one nothing would fence it.
        for page in self._pages():
            yield from ((b"UNLINK", key) for key in page if key != POSITION_KEY)

    def _pages(self) -> Iterator[list[bytes]]:
        cursor = b""
        while cursor != b"0":
            cursor, page = self._server.call("SCAN", cursor or b"0", "COUNT", 1_000)
            yield page

    def _read_position(self) -> bytes | None:
        stored: bytes | None = self._server.call("GET", POSITION_KEY)
        return stored

    def _moved(self) -> Unreachable:
        return Unreachable(f"Something else has changed the mirror's position at {self.address}.")

    def _transact(self, position: Position, commands: list[Command]) -> dict[bytes, Refusal]:
        server, stored = self._server, msgspec.json.encode(position)
        server.call("WATCH", POSITION_KEY)
        self.check()
        sent = [(b"MULTI",), *commands, (b"SET", POSITION_KEY, stored), (b"EXEC",)]
        server.send(sent)
        replies = server.receive_many(len(sent))
        for command, reply in zip(sent, replies, strict=True):
            if isinstance(reply, Refusal):
                raise server.error(command[0].decode(), reply)
        if (results := replies[-1]) is None:
            raise self._moved()
        # A command that fails does not undo the others.
        failed = {}
        for command, result in zip(sent[1:-1], results, strict=True):
            if isinstance(result, Refusal):
                if command[0] == b"FLUSHDB" or command[1] == POSITION_KEY or result.is_passing:
                    raise server.error(command[0].decode(), result)
                failed[command[2 if command[0] == b"XGROUP" else 1]] = result
        self._stored = stored
        return failed
