"""A JSON document is one element, with an empty subkey. Its value is the whole text."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    for _, text in edit.puts:
        key.put(b"", text)


def describe(op: KeyOp) -> dict[str, Any]:
    return {"document": op.value}
