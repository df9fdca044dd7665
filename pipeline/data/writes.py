"""The loops of a commit that run once a record or an entry. Each is also compiled, with the same results."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from pipeline.data.messages import Outgoing
from pipeline.data.native import or_compiled

KeysAndValues: TypeAlias = tuple[list[bytes | None], list[bytes | None]]
_RECORD_OVERHEAD = 16  # bytes, in one of Kafka's batches


@or_compiled
def in_batches(records: Iterable[Outgoing], most_bytes: int) -> dict[tuple[str, int], list[KeysAndValues]]:
    """Each partition's records, in their order. A record that is too large has a batch to itself."""
    found: dict[tuple[str, int], list[KeysAndValues]] = {}
    filled: dict[tuple[str, int], int] = {}
    for topic, partition, key, value in records:
        size, at = len(key or b"") + len(value or b"") + _RECORD_OVERHEAD, (topic, partition)
        if at not in found or filled[at] + size > most_bytes:
            found.setdefault(at, []).append(([], []))
            filled[at] = 0
        keys, values = found[at][-1]
        keys.append(key)
        values.append(value)
        filled[at] += size
    return found


@or_compiled
def write_in_order(
    changes: Mapping[bytes, bytes | None],
    prefix: bytes,
    put: Callable[[bytes, bytes], None],
    delete: Callable[[bytes], None],
) -> None:
    """Put each entry under the prefix, or delete it if its value is None, in the order of the keys."""
    for key in sorted(changes):
        if (value := changes[key]) is None:
            delete(prefix + key)
        else:
            put(prefix + key, value)


@or_compiled
def reuse_freed_memory() -> None:
    """Have Python and malloc each keep up to 48 MB that has been freed. Only compiled code can.

    Otherwise each commit gives its memory back to the system, and the next pays for a fault on every page.
    """
