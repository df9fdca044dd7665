"""A set has an element for each member, which is the subkey. There is no value."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    for member, _ in edit.puts:
        key.put(member)
        key.pause()
    for member in edit.removes:
        key.remove(member)
        key.pause()


def describe(op: KeyOp) -> dict[str, Any]:
    return {"member": op.subkey}
