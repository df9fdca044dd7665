"""Random commands over all eight types.

Kvrocks 2.14 has faults that are kept clear of here, since they would make the source itself wrong:

- LINSERT in a MULTI, on a list that the same MULTI wrote, hangs it. So a MULTI holds only plain writes.
- RENAME and COPY keep a key's version, so elements come back if it returns to a name that it has had. So each
  goes to a name with a higher number, and that name is given a version only once.
- SORT ... STORE keeps old elements, so its destination is deleted first.
"""

import json
import random
from collections import Counter

import redis

TYPES = ["string", "hash", "set", "zset", "list", "stream", "bitmap", "json"]
WORDS = [b"a", b"b", b"c", b"x y", b"", b"\x00\xff", b"\r\n", "é".encode(), b"7", b"-3"]
SCORES = [0, 1, -2.5, 1e-9, 0.1, 1 / 3, 1e300, 123456789.123456789, "inf", "-inf"]
_PLAIN = {"SET", "INCRBY", "APPEND", "HSET", "HINCRBY", "SADD", "ZADD", "ZINCRBY", "RPUSH", "LPUSH",
          "LPOP", "RPOP", "SETBIT", "DEL", "PEXPIRE", "PERSIST", "JSON.SET"}  # fmt: skip


class Workload:
    def __init__(self, client, seed, *, keys=6, flush_every=2_500):
        self._client, self._random = client, random.Random(seed)
        self._flush_every = flush_every
        self._names = {type: [self._name(type, n) for n in range(keys)] for type in TYPES}
        self._serial = keys
        self.sent = 0
        self.succeeded = Counter()

    @staticmethod
    def _name(type, number):
        return f"{type}:{number}".encode() + [b"", b" \x00\xfe", b"\r\n\xff"][number % 3]

    def run(self, count):
        goal = self.sent + count
        while self.sent < goal:
            roll = self._random.random()
            if roll < 1 / self._flush_every:
                self.send(self._random.choice(["FLUSHDB", "FLUSHDB", "FLUSHALL"]))
            elif roll < 0.05:
                self._multi()
            elif roll < 0.07:
                self._move()
            elif roll < 0.075:
                self.send("DEL", target := self._key("list"))
                self.send("SORT", self._key("set"), "ALPHA", "STORE", target)
            else:
                self.send(*self._command())

    def send(self, *command):
        self.sent += 1
        try:
            self._client.execute_command(*command)
        except redis.ResponseError:
            return False
        self.succeeded[command[0]] += 1
        return True

    def _multi(self):
        commands = [c for c in (self._command() for _ in range(8)) if c[0] in _PLAIN]
        pipe = self._client.pipeline(transaction=True)
        for command in commands:
            pipe.execute_command(*command)
        pipe.execute(raise_on_error=False)
        self.sent += len(commands)
        self.succeeded["MULTI"] += 1

    def _move(self):
        names = self._names[type := self._random.choice(TYPES)]
        old, new = self._random.choice(names), self._name(type, self._serial)
        self._serial += 1
        if self._random.random() < 0.5:
            self.send(*self._random.choice([("SET", new, "x", "EX", 9_000), ("HSET", new, "old", "x")]))
        if self._random.random() < 0.6:
            self.send("RENAME", old, new)
            names[names.index(old)] = new
        else:
            self.send("COPY", old, new, "REPLACE")
            names[self._random.randrange(len(names))] = new

    def _key(self, type):
        # Now and then a key of another type, so that keys change type.
        return self._random.choice(self._names[type if self._random.random() < 0.98 else self._type()])

    def _type(self):
        return self._random.choice(TYPES)

    def _command(self):
        kind = self._random.choice([*TYPES, "list", "zset", "any"])
        key = self._key(self._type() if kind == "any" else kind)
        return self._random.choice(getattr(self, f"_{kind}")(key, self._random))

    def _words(self, most=4):
        return self._random.choices(WORDS, k=self._random.randint(1, most))

    def _any(self, key, r):
        return [
            ("DEL", key),
            ("PERSIST", key),
            ("PEXPIRE", key, r.randint(1, 300)),
            ("PEXPIRE", key, r.randint(10**7, 10**8)),
            ("EXPIRE", key, r.randint(10**4, 10**5)),
        ]

    def _string(self, key, r):
        word = r.choice(WORDS)
        return [
            ("SET", key, word),
            ("SET", key, word, "PX", r.choice([20, 10**8])),
            ("SET", key, word, "KEEPTTL"),
            ("MSET", key, word, self._key("string"), 1),
            ("INCRBY", key, r.randint(-9, 9)),
            ("INCRBYFLOAT", key, 2.5),
            ("APPEND", key, word),
            ("SETRANGE", key, r.randint(0, 9), word),
            ("GETDEL", key),
        ]

    def _hash(self, key, r):
        return [
            ("HSET", key, *(word for field in self._words() for word in (field, r.choice(WORDS)))),
            ("HSETNX", key, r.choice(WORDS), r.choice(WORDS)),
            ("HINCRBY", key, r.choice(WORDS), r.randint(-9, 9)),
            ("HINCRBYFLOAT", key, "f", 0.25),
            ("HDEL", key, *self._words()),
        ]

    def _set(self, key, r):
        store = r.choice(["SINTERSTORE", "SUNIONSTORE", "SDIFFSTORE"])
        return [
            ("SADD", key, *self._words(6)),
            ("SADD", key, *self._words(6)),
            ("SREM", key, *self._words()),
            ("SPOP", key, r.randint(1, 2)),
            ("SMOVE", key, self._key("set"), r.choice(WORDS)),
            (store, key, self._key("set"), self._key("set")),
        ]

    def _zset(self, key, r):
        others = self._key("zset"), self._key("zset")
        add = ("ZADD", key, *(part for word in self._words(6) for part in (r.choice(SCORES), word)))
        return [
            *[add] * 4,
            ("ZINCRBY", key, r.uniform(-1, 1), r.choice(WORDS)),
            ("ZREM", key, *self._words()),
            ("ZPOPMIN", key),
            ("ZMPOP", 2, *others, r.choice(["MIN", "MAX"]), "COUNT", 2),
            ("ZREMRANGEBYSCORE", key, 0, r.random()),
            ("ZREMRANGEBYRANK", key, 0, 0),
            (r.choice(["ZINTERSTORE", "ZUNIONSTORE"]), key, 2, *others, "AGGREGATE", "MAX"),
            ("ZRANGESTORE", key, others[0], 0, 3),
        ]

    def _list(self, key, r):
        word, ends = r.choice(WORDS), ["LEFT", "RIGHT"]
        return [
            *[(r.choice(["LPUSH", "RPUSH"]), key, *self._words(5))] * 3,
            (r.choice(["LPOP", "RPOP"]), key, r.randint(1, 3)),
            ("LSET", key, r.randint(-3, 3), word),
            ("LINSERT", key, r.choice(["BEFORE", "AFTER"]), r.choice(WORDS), word),
            ("LREM", key, r.randint(-2, 2), word),
            ("LTRIM", key, r.randint(0, 2), r.randint(-3, -1)),
            ("LMOVE", key, r.choice([key, self._key("list")]), r.choice(ends), r.choice(ends)),
        ]

    def _stream(self, key, r):
        fields = [word for field in self._words(2) for word in (field, r.choice(WORDS))]
        id = f"{self.sent}-{r.randint(0, 1)}"
        return [
            *[("XADD", key, id, *fields)] * 3,
            ("XADD", key, "MAXLEN", r.randint(1, 6), id, *fields),
            ("XADD", key, id if r.random() < 0.9 else "*", *fields),
            ("XTRIM", key, "MAXLEN", r.randint(0, 5)),
            ("XTRIM", key, "MINID", max(self.sent - 300, 0)),
            ("XDEL", key, *(f"{max(self.sent - back, 1)}-0" for back in range(1, 60))),
            ("XSETID", key, f"{max(self.sent + r.randint(-200, 20), 1)}-0"),
            ("XGROUP", "CREATE", key, "g", "0", "MKSTREAM"),
            ("XREADGROUP", "GROUP", "g", "c", "COUNT", 2, "STREAMS", key, ">"),
        ]

    def _bitmap(self, key, r):
        bit = r.choice([r.randrange(64), r.randrange(8_100, 8_300), r.randrange(40_000)])
        return [
            *[("SETBIT", key, bit, int(r.random() < 0.8))] * 3,
            ("BITFIELD", key, "INCRBY", "u16", bit, r.randrange(999)),
            ("BITOP", r.choice(["AND", "OR", "XOR"]), key, self._key("bitmap"), self._key("bitmap")),
            ("BITOP", "NOT", key, self._key("bitmap")),
        ]

    def _json(self, key, r):
        return [
            ("JSON.SET", key, "$", json.dumps({"n": r.randint(0, 9), "a": [1, "é"], "s": "x y"})),
            ("JSON.SET", key, "$.s", json.dumps(r.random())),
            ("JSON.ARRAPPEND", key, "$.a", r.randint(0, 9)),
            ("JSON.NUMINCRBY", key, "$.n", 2),
            ("JSON.DEL", key, r.choice(["$.a[0]", "$"])),
        ]
