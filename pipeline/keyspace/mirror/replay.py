"""Applies a run of ops to a target, without trusting the target with a key that is about to expire.

Most ops become their own commands. A key whose deadline is near or past may be gone from the target, so it
is written whole from the replica, with its newest deadline, once the run has been applied there.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain

from pipeline.keyspace.errors import KeyspaceError, shown
from pipeline.keyspace.log import Entry
from pipeline.keyspace.mirror.replica import Replica
from pipeline.keyspace.mirror.target import Position, Target
from pipeline.keyspace.ops import KeyOp
from pipeline.keyspace.render.resp import Command, to_resp
from pipeline.keyspace.types.streams import id_text

_NEAR_MS = 2_000
_log = logging.getLogger(__name__)


class Replay:
    def __init__(self, target: Target, replica: Replica, json_as_string: bool) -> None:
        self._target, self._replica, self._json_as_string = target, replica, json_as_string

    def apply(self, entries: Sequence[Entry], position: Position) -> None:
        """The replica is left uncommitted. Once this returns, the target is known to agree with it."""
        target, replica = self._target, self._replica
        flushes = [index for index, (op, _) in enumerate(entries) if op.action == "flush"]
        if flushes:
            replica.apply([entries[flushes[-1]]])
            entries = entries[flushes[-1] + 1 :]
        now = target.now()
        deadlines = {key: replica.deadline(key) for key in {op.key for op, _ in entries}}
        commands: list[Command] = []
        whole: set[bytes] = set()
        counted_on: dict[bytes, int] = {}  # the earliest deadline that each key's commands must beat
        for entry in entries:
            replica.apply([entry])
            op = entry.op
            key, deadline = op.key, deadlines[op.key]
            if op.action == "drop":
                whole.discard(key)
                counted_on.pop(key, None)
            elif 0 < deadline <= now + _NEAR_MS:
                whole.add(key)
            elif deadline:
                counted_on[key] = min(deadline, counted_on.get(key, deadline))
            rendered = self._render(op)
            if target.is_kvrocks and rendered and rendered[0][0] == b"XDEL":
                rendered = self._delete_entry(op)
                if not rendered:
                    whole.add(key)
            if key not in whole:
                commands += rendered
            if op.action == "drop" or op.part == "expiry":
                deadlines[key] = op.number or 0
            elif op.part == "omitted" and op.value:
                _log.warning("Key %s is not mirrored in full: %s.", shown(key), op.value.decode())
        clearing = target.clearing() if flushes else ()
        failed = target.write(position, chain(clearing, commands, self._rewriting(whole, now)))

        now = target.now() if counted_on else now
        overtaken = {key for key, deadline in counted_on.items() if deadline <= now}
        for key in failed.keys() - overtaken:
            _log.warning("Key %s was not as expected (%s). Writing it again.", shown(key), failed[key])
        if failed or overtaken:
            self.rewrite(failed.keys() | overtaken, position)

    def rewrite(self, keys: Collection[bytes], position: Position, *, clear: bool = False) -> None:
        """Makes these keys what the replica says, whatever the target holds."""
        target = self._target
        commands = chain(target.clearing() if clear else (), self._rewriting(keys, target.now()))
        for key, refusal in target.write(position, commands).items():
            raise KeyspaceError(
                f"The server at {target.address} cannot take key {shown(key)}: {refusal.rstrip('.')}. The "
                "mirror will try that key again when it is next started."
            )

    def _delete_entry(self, op: KeyOp) -> list[Command]:
        """In a MULTI, Kvrocks' XDEL of a first or last entry damages the stream. Empty: rewrite the key."""
        below, above = self._replica.neighbours(op)
        if below is not None:
            return [] if above is None else to_resp(op)
        rule = (b"MAXLEN", b"0") if above is None else (b"MINID", id_text(above).encode())
        return [(b"XTRIM", op.key, *rule)]

    def _rewriting(self, keys: Iterable[bytes], now: int) -> Iterator[Command]:
        for key in keys:
            yield b"UNLINK", key
            if not 0 < self._replica.deadline(key) < now:
                for op in self._replica.ops(key):
                    yield from self._render(op)

    def _render(self, op: KeyOp) -> list[Command]:
        if op.type == "json" and op.value is not None and not (self._target.has_json or self._json_as_string):
            raise KeyspaceError(
                f"Key {shown(op.key)} is JSON, and the server at {self._target.address} has no JSON.SET. "
                "Load a JSON module there, or give --json-as-string to keep documents as plain strings."
            )
        return to_resp(op, json_as_string=self._json_as_string)
