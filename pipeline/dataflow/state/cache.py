"""What is known of committed state without asking a backend. The stores of one engine share a cache."""

from typing import TYPE_CHECKING

from pipeline.data.native import AVAILABLE, compiled

_ENTRY_OVERHEAD = 220  # two bytes objects, a tuple and a slot in a dict


class PlainCache:
    """It holds at most `limit` bytes. Each store is an `owner`, and sees only its own entries.

    There are two generations of entries, and the older is dropped whole when the newer fills. The compiled
    cache also has a Bloom filter of the keys that have a value, and so knows that most new keys are absent.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lapses = 0
        """How often the filter has filled up, and has forgotten all its keys."""
        self._newer: dict[tuple[int, bytes], bytes | None] = {}
        self._older: dict[tuple[int, bytes], bytes | None] = {}
        self._newer_bytes = self._older_bytes = 0

    @property
    def size(self) -> int:
        return self._newer_bytes + self._older_bytes

    def keep(self, owner: int, entries: dict[bytes, bytes | None], written: bool = False) -> None:
        """Call it for all that is committed. None says that a key is absent.

        Most large values that are `written` are never read, so the compiled cache waits until they are.
        """
        for key, value in entries.items() if self.limit else ():
            size = len(key) + len(value or b"") + _ENTRY_OVERHEAD
            if (owner, key) in self._newer:
                self._newer_bytes -= len(key) + len(self._newer.pop((owner, key)) or b"") + _ENTRY_OVERHEAD
            if self._newer_bytes + size > self.limit // 2:
                self._older, self._older_bytes = self._newer, self._newer_bytes
                self._newer, self._newer_bytes = {}, 0
            if size <= self.limit // 2:
                self._newer[owner, key] = value
                self._newer_bytes += size
            else:
                self._older, self._older_bytes = {}, 0

    def note(self, owner: int, keys: list[bytes]) -> None:
        """Tell the filter of keys that have a value, as `keep` does."""

    def find(
        self, owner: int, keys: list[bytes], staged: dict[bytes, bytes | None], noted_below: bytes
    ) -> tuple[list[bytes | None], list[int]]:
        """Each key's value, staged or else cached, and the indexes of those that are unknown.

        The filter must have been told, since its last lapse, of every key below `noted_below` with a value.
        """
        found: list[bytes | None] = []
        unknown = []
        for at, key in enumerate(keys):
            if key in staged:
                found.append(staged[key])
                continue
            held = self._newer if (owner, key) in self._newer else self._older
            found.append(held.get((owner, key)))
            if (owner, key) not in held:
                unknown.append(at)
        return found, unknown


if TYPE_CHECKING:
    Cache = PlainCache
else:
    Cache = compiled.Cache if AVAILABLE else PlainCache
