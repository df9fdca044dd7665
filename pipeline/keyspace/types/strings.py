"""A string is one element, with an empty subkey."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    for _, value in edit.puts:
        key.put(b"", value)


def describe(op: KeyOp) -> dict[str, Any]:
    return {"value": op.value}
