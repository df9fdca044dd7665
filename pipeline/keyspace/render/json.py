"""An op as JSON, with the names that its data type uses. Nothing is lost: what is not text is base64."""

import math
from base64 import b64encode
from typing import Any

from pipeline.keyspace.ops import KeyOp
from pipeline.keyspace.types import TYPES


def to_json(op: KeyOp) -> dict[str, Any]:
    """An object that `json.dumps` writes as strict JSON."""
    fields: dict[str, Any] = {"op": op.action, "namespace": op.namespace}
    if op.type is not None:
        fields |= {"key": op.key, "type": op.type, "part": op.part}
        if op.part == "expiry":
            fields["deadline_ms"] = op.number
        elif op.part == "omitted":
            fields |= {"subkey": op.subkey or None, "reason": op.value}
        elif op.part is not None:
            fields |= TYPES[op.type].describe(op)
    if op.pieces > 1:
        fields |= {"piece": op.piece, "pieces": op.pieces}
    fields |= {"sequence": op.sequence, "last": op.last}
    return {name: _plain(value) for name, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": b64encode(value).decode()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
