"""A hash has an element for each field, which is the subkey."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    for field, value in edit.puts:
        key.put(field, value)
        key.pause()
    for field in edit.removes:
        key.remove(field)
        key.pause()


def describe(op: KeyOp) -> dict[str, Any]:
    return {"field": op.subkey, "value": op.value}
