"""Record types and hypothesis strategies that the tests of this package share."""

import struct
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from unittest import mock
from uuid import UUID

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from pipeline.data import native
from pipeline.data.types import Precision, record, record_type

ROOT = Path(__file__).parents[2]
NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)
NOON_MICROS = 1_714_564_800_000_000


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def on_fallback(build, *args):
    with mock.patch.object(native, "AVAILABLE", False):
        return build(*args)


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@record("shop.Order", primary_key="id", time="at")
class Order:
    id: str
    at: datetime
    quantity: int | None


@record("shop.Opened")
class Opened:
    id: int


@record("shop.Closed")
class Closed:
    id: int


@record("test.Everything", version=3)
class Everything:
    flag: bool
    count: int
    ratio: float
    text: str
    blob: bytes
    moment: datetime
    day: date
    clock: time
    uuid: UUID
    price: Annotated[Decimal, Precision(6, 2)]
    wide: Annotated[Decimal, Precision(38, 9)] | None
    colour: Colour
    size: Literal["small", "large"] | None
    numbers: list[int | None]
    labels: dict[str, list[str]]
    nested: Opened
    event: Opened | Closed | None
    events: list[Opened | Closed]


ORDER = Order(id="a1", at=NOON, quantity=3)
EVERYTHING = Everything(
    flag=True,
    count=-2,
    ratio=1.5,
    text="é",
    blob=b"\0\xff",
    moment=NOON,
    day=date(1969, 12, 31),
    clock=time(0, 0, 1),
    uuid=UUID(int=1),
    price=Decimal("-1.28"),
    wide=None,
    colour=Colour.BLUE,
    size="large",
    numbers=[1, None],
    labels={"b": [], "a": ["x"]},
    nested=Opened(id=1),
    event=Closed(id=2),
    events=[Closed(id=3), Opened(id=3)],
)

_ZONES = st.sampled_from([UTC, timezone(timedelta(hours=5, minutes=30)), timezone(-timedelta(seconds=1))])
_PLAIN = {
    "bool": st.booleans(),
    "int": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(),
    "str": st.text(max_size=6) | st.text("\0\1a", max_size=3),
    "bytes": st.binary(max_size=6) | st.text("\0\1a", max_size=3).map(str.encode),
    "datetime": st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30), timezones=_ZONES),
    "date": st.dates(),
    "time": st.times(),
    "uuid": st.uuids(),
}


def decimals(precision, scale):
    limit = 10**precision - 1
    return st.integers(-limit, limit).map(lambda digits: Decimal(f"{digits}E-{scale}"))


def values(type):
    """Values that fit a field."""
    if type.kind == "decimal":
        found = decimals(type.precision, type.scale)
    elif type.kind == "enum":
        found = st.sampled_from(type.enum or type.symbols)
    elif type.kind == "list":
        found = st.lists(values(type.item), max_size=3)
    elif type.kind == "map":
        found = st.dictionaries(_PLAIN["str"], values(type.item), max_size=3)
    elif type.records:
        found = st.one_of([rows(cls) for cls in type.records])
    else:
        found = _PLAIN[type.kind]
    return st.none() | found if type.nullable else found


def rows(cls):
    return st.builds(cls, **{name: values(type) for name, type in record_type(cls).fields.items()})


def mutate(data, random):
    """Damage some bytes in one to three places."""
    damaged = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(damaged))
        piece = random.choice([b"", b"\0", b"\1", b"\2", b"\x80", b"\xff" * 9, random.randbytes(1)])
        damaged[at : at + random.choice([0, 1, 1, 1, 1, 2, 1000])] = piece
    return bytes(damaged)


def block_bytes(pairs, first=0):
    """Of records with these keys and values. Each one's timestamp is ten times its offset."""
    headers = (
        struct.pack("=qqiiii", at, 10 * at, 2, *(-1 if part is None else len(part) for part in pair), 0)
        for at, pair in enumerate(pairs, first)
    )
    return b"".join([len(pairs).to_bytes(4, "little"), *headers, *(p or b"" for pair in pairs for p in pair)])


def block_of(pairs):
    return native.compiled.MessageBlock.of([block_bytes(pairs)])
