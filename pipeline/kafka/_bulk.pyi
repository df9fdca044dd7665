from collections.abc import Callable
from typing import Any, TypeAlias

_Run: TypeAlias = tuple[str, int, int, int, bytes | tuple[int, str]]
"""A topic, a partition, the first and last offsets, and a block's bytes or else an error's code and text."""

def bind(path: bytes) -> bool: ...

class Handle:
    """Of the client that `make` makes, if that has this module as a plugin. Otherwise it is false."""

    client: Any
    lanes: int
    def __init__(self, make: Callable[[], object]) -> None: ...
    def __bool__(self) -> bool: ...
    def release(self) -> None:
        """Call it before the client is closed."""

    def divert(self, topic: str, partition: int, lane: int) -> None:
        """Have a partition's records, its end and its errors come to `take`, and not to the client's."""

    def take(self, lane: int, most: int, millis: int) -> tuple[int, list[_Run]]:
        """Waits that long for `most` records, of 1 to 1,024. Returns how many came, and their runs."""

    def produce(
        self, topic: str, partition: int, keys: list[bytes | None], values: list[bytes | None]
    ) -> tuple[int, int]:
        """How many were queued. If those are not the first ones, also the error of one passed over."""
