"""One module a data type. In each, `apply` turns an edit into ops, and `describe` names a cell's contents.

Ops come in an order in which they can be applied one at a time, and a key that lives on is never empty
between two of them: a server would delete it, and forget its deadline.
"""

from typing import Any, Protocol

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp, KeyType
from pipeline.keyspace.types import bitmaps, documents, hashes, lists, others, sets, streams, strings, zsets


class DataType(Protocol):
    def apply(self, key: Key, edit: Edit) -> None: ...

    def describe(self, op: KeyOp) -> dict[str, Any]: ...


TYPES: dict[KeyType, DataType] = {
    "string": strings,
    "json": documents,
    "hash": hashes,
    "set": sets,
    "zset": zsets,
    "list": lists,
    "stream": streams,
    "bitmap": bitmaps,
    "other": others,
}
