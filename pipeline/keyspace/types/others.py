"""A key that cannot be carried has one cell, which says why. The reason is the edit's extent."""

from typing import Any

from pipeline.keyspace.key import Edit, Key
from pipeline.keyspace.ops import KeyOp


def apply(key: Key, edit: Edit) -> None:
    if edit.extent is not None:
        key.omit(b"", edit.extent)


def describe(op: KeyOp) -> dict[str, Any]:
    return {"reason": op.value}
