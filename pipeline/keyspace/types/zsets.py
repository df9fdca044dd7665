"""A sorted set has an element for each member, which is the subkey, with its exact score."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    for member, score in edit.puts:
        key.put(member, score=score)
        key.pause()
    for member in edit.removes:
        key.remove(member)
        key.pause()


def describe(op: KeyOp) -> dict[str, Any]:
    return {"member": op.subkey, "score": op.score}
