"""What a server holds, read through its ordinary commands, and what the topics say that it holds."""

import json
from collections import Counter

import redis

from pipeline.keyspace.mirror.target import POSITION_KEY


def connect(url):
    """A client whose replies come as the server sent them."""
    client = redis.Redis.from_url(url.replace("kvrocks://", "redis://"), protocol=2, socket_timeout=60)
    client.response_callbacks.clear()
    return client


def contents(client):
    """Each key's value and deadline. A bitmap or a JSON document reads as the string that it would be."""
    call, found, cursor = client.execute_command, {}, None
    while cursor != b"0":
        cursor, keys = call("SCAN", cursor or 0, "COUNT", 1000)
        for key in set(keys) - {POSITION_KEY}:
            if (type := call("TYPE", key).decode()) != "none":
                found[key] = (*_read(call, key, type), call("PEXPIRETIME", key))
    return found


def _pairs(flat):
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _read(call, key, type):
    match type:
        case "string" | "bitmap":
            return "string", _document(call("GET", key))
        case "ReJSON-RL":
            return "string", _document(call("JSON.GET", key))
        case "hash":
            return type, _pairs(call("HGETALL", key))
        case "set":
            return type, set(call("SMEMBERS", key))
        case "zset":
            scores = _pairs(call("ZRANGE", key, 0, -1, "WITHSCORES"))
            return type, {member: float(score) for member, score in scores.items()}
        case "list":
            return type, call("LRANGE", key, 0, -1)
        case "stream":
            info = _pairs(call("XINFO", "STREAM", key))
            return type, (call("XRANGE", key, "-", "+"), info[b"last-generated-id"], info[b"entries-added"])
    return type, None


def _document(text):
    """JSON is compared by meaning, since a server may print it otherwise than it stores it."""
    try:
        return json.loads(text) if text and text.startswith(b'{"') else text
    except ValueError:
        return text


def differences(source, target):
    ours, theirs = contents(source), contents(target)
    return {
        key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)
    }


def address(cell):
    return cell.namespace, cell.key, cell.part, cell.subkey, cell.piece


def content(cell):
    return cell.type, cell.value, cell.score, cell.number, cell.pieces


def fold_ops(ops):
    """The cells that the ops leave. An op that does nothing would be a repeat, and fails."""
    keys = {}
    for op in ops:
        if op.action == "flush":
            keys = {name: cells for name, cells in keys.items() if name[0] != op.namespace}
            continue
        if op.action == "drop":
            del keys[op.namespace, op.key]
            continue
        cells = keys.setdefault((op.namespace, op.key), {})
        old = cells.get(address(op))
        assert op.pieces > 1 or old != (content(op) if op.action == "put" else None), f"{op} is a repeat"
        for piece in range(old[-1] if old and op.piece == 0 else 0):
            del cells[(*address(op)[:-1], piece)]
        if op.action == "put":
            cells[address(op)] = content(op)
    return {place: cell for cells in keys.values() for place, cell in cells.items()}


def fold_changes(pairs):
    """The cells that (before, after) pairs leave. Each before must be the very row that was there."""
    rows = Counter()
    for before, after in pairs:
        if before is not None:
            assert rows.pop(before, 0) == 1, f"{before} was not there to retract"
        if after is not None:
            rows[after] += 1
    cells = {address(row): content(row) for row in rows}
    assert len(cells) == rows.total()
    return cells
