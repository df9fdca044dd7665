"""Each way in which connectors and Avro's specification spell one value."""

import json
import struct
from base64 import b64encode
from datetime import UTC, date, datetime, time
from decimal import Decimal
from math import inf, isnan
from typing import Annotated
from uuid import UUID

import pytest

from pipeline import ConfluentAvro, Debezium, DefinitionError, Json, Precision, record
from tests.formats.samples import UNSENT, Order, amounts, avro, avro_record, drive, event, one_field, wrapped

CENTS = Annotated[Decimal, Precision(10, 2)]
FIRST, LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}
ID = UUID("123e4567-e89b-12d3-a456-426614174000")
CLOCK = {"hour": 1, "minute": 2, "second": 3, "nanos": 500_000_000, "precision": 6}
DAY = {"year": 2024, "month": 5, "day": 1, "specialValue": None}


def read(annotation, value, column=None, format=Debezium, **options):
    """With a `column`, the JSON has schemas."""
    chosen = format(flattened=True, **options) if format is Debezium else format(**options)
    text = wrapped({"x": value}, x=column) if column else json.dumps({"x": value})
    return one_field(annotation, text, chosen)


def named(kind, name):
    return {"type": kind, "name": f"io.debezium.time.{name}"}


@pytest.mark.parametrize(
    ("true", "false", "column"),
    [
        (1, 0, "int16"),
        (1, 0, None),
        ("true", "FALSE", None),
        ("Y", "N", "string"),
        ("t", "f", None),
        ("1", "0", None),
        ("AQ==", "AA==", "bytes"),
        ("ZA==", "AA==", DECIMAL),
        ({"scale": 0, "value": "AQ=="}, {"scale": 0, "value": "AA=="}, None),
    ],
)
def test_a_boolean_is_read_in_each_spelling(true, false, column):
    assert read(bool, true, column) is True and read(bool, false, column) is False


@pytest.mark.parametrize("value", [2, -1, 0.5, "", "maybe", [1], {}])
def test_what_is_neither_true_nor_false_is_refused(value):
    assert "t.One.x: expected" in read(bool, value)


@pytest.mark.parametrize("text", [ID.hex.upper(), ID.urn, f"{{{ID}}}"])
def test_a_uuid_is_read_in_each_spelling(text):
    assert read(UUID, text) == ID


@pytest.mark.parametrize("value", [f" {ID.hex[1:]}", f"0x{ID.hex[2:]}", str(ID).replace("9", "_"), 7, [7]])
def test_a_damaged_uuid_is_not_read_as_another(value):
    assert "not a UUID" in read(UUID, value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (datetime, "2024-05-01+02:00", datetime(2024, 4, 30, 22, tzinfo=UTC)),
        (datetime, "2024-05-01-05", datetime(2024, 5, 1, 5, tzinfo=UTC)),
        (datetime, "20240501+0200", datetime(2024, 4, 30, 22, tzinfo=UTC)),
        (datetime, "2024-05-01-10:00:00", datetime(2024, 5, 1, 15, tzinfo=UTC)),
        (datetime, "2024-05-01:10:00:00Z", datetime(2024, 5, 1, 10, tzinfo=UTC)),
        (datetime, "2024-05-01-10:00", datetime(2024, 5, 1, 10, tzinfo=UTC)),
        (datetime, "2024-05-01Z", datetime(2024, 5, 1, tzinfo=UTC)),
        (datetime, "2024-05-01T10:00+02:00[Europe/Paris]", datetime(2024, 5, 1, 8, tzinfo=UTC)),
        (datetime, "2024-05-01 10:00:00 UTC", datetime(2024, 5, 1, 10, tzinfo=UTC)),
        (datetime, "2024-05-01t10:00:00z", datetime(2024, 5, 1, 10, tzinfo=UTC)),
        (datetime, "2024-05-01 10:00:00.5 +0200", datetime(2024, 5, 1, 8, 0, 0, 500_000, UTC)),
        (datetime, DAY | CLOCK | {"offsetSeconds": 3600}, datetime(2024, 5, 1, 0, 2, 3, 500_000, UTC)),
        (datetime, DAY | CLOCK, datetime(2024, 5, 1, 6, 2, 3, 500_000, UTC)),
        (date, "2024-05-01+02:00", date(2024, 5, 1)),
        (date, "2024-05-01T00:00:00Z", date(2024, 5, 1)),
        (date, DAY, date(2024, 5, 1)),
        (time, "01:00+02:00", time(23)),
        (time, CLOCK, time(1, 2, 3, 500_000)),
        (datetime, "9999-12-31 23:59:59", LAST),
        (datetime, "9999-12-31T23:59:59.9999999-06:00", LAST),
        (datetime, 253_402_300_799_000, LAST),
        (datetime, "9999-12-31 00:00:00", datetime(9999, 12, 31, 6, tzinfo=UTC)),
        (datetime, "0001-01-01T00:00:00+01:00", FIRST),
    ],
)
def test_a_time_is_read_in_each_spelling(annotation, value, expected):
    assert read(annotation, value, time_zone="America/Chicago", epoch_unit="ms") == expected


@pytest.mark.parametrize(
    ("annotation", "value", "column", "reason"),
    [
        (datetime, "2024-05-01-10.30.00", None, "ISO 8601"),
        (datetime, "2024-05-01-10:30:00x", None, "ISO 8601"),
        (datetime, "+12000-01-01T00:00:00Z", None, "years 1 to 9999"),
        (datetime, 316516204800000, named("int64", "Timestamp"), "years 1 to 9999"),
        (datetime, 3_600_000, named("int32", "Time"), "time of day"),
        (date, "2024-05-01T10:00:00Z", None, "time of day"),
        (date, 1714521600000, None, "years 1 to 9999"),
        (time, 5, named("int64", "Timestamp"), "not a time of day"),
    ],
)
def test_a_time_that_does_not_fit_is_never_bent(annotation, value, column, reason):
    assert reason in read(annotation, value, column, infinity="clamp")


@pytest.mark.parametrize(
    ("annotation", "ends", "column"),
    [
        (datetime, (-(2**63), 2**63 - 1), named("int64", "NanoTimestamp")),
        (datetime, (-9223372036832400000, 9223372036825200000), None),
        (datetime, ("-infinity", "infinity"), named("string", "ZonedTimestamp")),
        (datetime, ("-292275055-05-16T23:00:00Z", "+292278994-08-16T23:00:00Z"), None),
        (datetime, ({"specialValue": "NEGATIVE_INFINITY"}, {"specialValue": "POSITIVE_INFINITY"}), None),
        (date, (-2147472691, 2146033979), named("int32", "Date")),
        (date, ("-5877611-06-22Z", "+5877611-06-21Z"), None),
    ],
)
def test_infinity_is_what_the_option_says(annotation, ends, column):
    for value, limit in zip(ends, (FIRST, LAST), strict=True):
        assert 'infinity="clamp"' in read(annotation, value, column)
        assert read(annotation, value, column, infinity="clamp") == (
            limit.date() if annotation is date else limit
        )
        assert read(annotation | None, value, column, infinity="null") is None


def test_numbers_that_are_not_finite_are_read_bare_or_quoted():
    assert isnan(read(float, float("nan"))) and isnan(read(float, "NAN"))
    assert [read(float, value) for value in (inf, -inf, "POSITIVE_INFINITY")] == [inf, -inf, inf]
    assert one_field(CENTS, '{"x": 0.10, "other": NaN}') == Decimal("0.1")
    assert read(float, inf, "double") == inf
    for annotation in int, CENTS, datetime, bool:
        assert "t.One.x" in read(annotation, float("nan"), epoch_unit="s")


@pytest.mark.parametrize(
    ("text", "column", "binary"),
    [
        ("+/8=", None, None),
        ("-_8=", "string", None),
        ("-_8=", "string", "base64-url-safe"),
        ("fbff", "string", "hex"),
        ("fbff", None, "hex"),
        ("+/8=", "bytes", "hex"),
    ],
)
def test_bytes_are_read_in_each_binary_mode(text, column, binary):
    assert read(bytes, text, column, binary=binary) == b"\xfb\xff"


def test_text_that_is_both_hex_and_base64_needs_the_mode():
    assert 'binary="hex"' in read(bytes, "fbff") and 'binary="hex"' in read(bytes, "fbff", "string", Json)
    assert read(bytes, "fbff", binary="bytes") == read(bytes, "fbff", "bytes") == b"}\xb7\xdf"
    assert 'binary="hex"' in one_field(bytes, "fbff", Debezium(flattened=True), "string")


@record("t.Span")
class Span:
    months: int
    days: int
    milliseconds: int


def logical(kind, name, **more):
    return {"type": kind, "name": "F", "logicalType": name, **more}


@pytest.mark.parametrize(
    ("annotation", "schema", "body", "expected"),
    [
        (bytes, "string", b"\x08test", b"test"),
        (str, "bytes", b"\x04\xc3\xa9", "é"),
        (list[bytes], {"type": "array", "items": "string"}, b"\2\x08test\0", [b"test"]),
        (float, "long", b"\x06", 3.0),
        (CENTS, logical("string", "decimal", precision=9, scale=2), b"\x081250", 1250),
        (CENTS, logical("long", "decimal", precision=9, scale=2), b"\x06", 3),
        (CENTS, logical("bytes", "big-decimal"), b"\x0a\x06\0\xc3\x68\x04", Decimal("500.24")),
        (str, logical("fixed", "uuid", size=16), UUID(int=7).bytes, str(UUID(int=7))),
        (
            Span,
            logical("fixed", "duration", size=12),
            struct.pack("<3I", 1, 2, 3),
            {"months": 1, "days": 2, "milliseconds": 3},
        ),
        (int, logical("int", "unheard-of"), b"\x06", 3),
        (str, "bytes", b"\x02\xff", "not UTF-8"),
        (str, logical("bytes", "decimal", precision=9), b"\x02A", "expected str"),
        (int, logical("fixed", "duration", size=12), bytes(12), "duration"),
        (CENTS, logical("bytes", "decimal", precision=1, scale=2), b"\x02\1", "no valid decimal"),
        (CENTS, logical("fixed", "decimal", size=1, precision=3), b"\1", "no valid decimal"),
        (datetime, logical("int", "timestamp-millis"), b"\x06", "epoch_unit"),
        (time, logical("long", "time-millis"), b"\x06", "epoch_unit"),
        (date, logical("long", "date"), b"\x06", "expected a date"),
    ],
)
def test_avro_is_promoted_and_its_logical_types_read_as_specified(annotation, schema, body, expected):
    driver = drive(record("t.One")(type("One", (), {"__annotations__": {"x": annotation}})), ConfluentAvro())
    driver.raw("in", driver.register_schema(avro_record("One", x=schema)) + body)
    if letters := driver.dead_letters():
        assert expected in letters[0].error
    else:
        assert driver.rows("rows") == [{"x": expected}]


BYTES = list(UNSENT.encode())


@pytest.mark.parametrize(
    ("annotation", "kept", "placeholder", "spelled"),
    [
        (bytes, "+/8=", UNSENT, UNSENT),
        (bytes, "+/8=", "hex:fffe41", "//5B"),
        (str, "long", "hex:fffe41", "\ufffd\ufffdA"),
        (str, "long", "hex:4142", "AB"),
        (dict[str, str], {"a": "b"}, "né", '{"né":"né"}'),
        (dict[str, str], {"a": "b"}, UNSENT, {UNSENT: UNSENT}),
        (CENTS, "1.50", UNSENT, UNSENT),
        (list[int], [1], "né", [110, -61, -87]),
        (list[float], [1.5], UNSENT, list(map(float, BYTES))),
        (list[date], [1], UNSENT, BYTES),
        (list[UUID], [str(UUID(int=1))], "né", ["4b412f21-7a89-313f-be32-1f48d3273a0a"]),
        (list[bytes], ["+/8="], UNSENT, [UNSENT]),
        (list[CENTS], ["1.50"], UNSENT, [f"{byte}.00" for byte in BYTES]),
        (list[CENTS], ["1.50"], UNSENT, [b64encode((100 * byte).to_bytes(2)).decode() for byte in BYTES]),
        (
            list[CENTS],
            ["1.50"],
            UNSENT,
            [{"scale": 0, "value": b64encode(bytes([b])).decode()} for b in BYTES],
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_placeholder_keeps_the_stored_value_in_each_spelling(annotation, kept, placeholder, spelled):
    fields = {"__annotations__": {"id": int, "n": int, "x": annotation}}
    driver = drive(
        record("t.Big", primary_key="id")(type("Big", (), fields)), Debezium(placeholder=placeholder, scale=2)
    )
    driver.raw("in", event("c", after={"id": 1, "n": 1, "x": kept}))
    [row] = driver.rows("rows")
    driver.raw("in", event("u", after={"id": 1, "n": 2, "x": spelled}))
    assert driver.rows("rows") == [row | {"n": 2}]


def test_a_short_placeholders_encodings_are_ordinary_text():
    assert [read(str, text, placeholder="hex:00") for text in ("00", "AA==")] == ["00", "AA=="]


def test_json_text_of_null_is_none():
    assert read(dict[str, int] | None, "null") is None and read(Span | None, "null") is None


def test_a_default_that_may_stand_for_null_is_a_warning(caplog):
    assert read(str | None, "new", {"type": "string", "optional": True, "default": "new"}) == "new"
    assert "replace.null.with.default=false" in caplog.text


@pytest.mark.parametrize("key", ["1", '{"id": 1}', "Struct{id=1}"])
@pytest.mark.parametrize("null", ["null", '{"schema":null,"payload":null}', wrapped(None, id="int32")])
def test_a_tombstone_deletes_in_each_spelling(key, null):
    driver = drive(Order, Json())
    driver.raw("in", '{"id": 1, "amount": 5}', key)
    driver.raw("in", null, key)
    assert (amounts(driver), driver.dead_letters()) == ({}, [])


def test_avros_null_is_a_tombstone():
    driver, schema = drive(Order, ConfluentAvro()), ["null", avro_record("Row", id="int", amount="int")]
    for datum in {"id": 1, "amount": 5}, None:
        driver.raw("in", driver.register_schema(schema) + avro(schema, datum), "1")
    assert (amounts(driver), driver.dead_letters()) == ({}, [])


@pytest.mark.parametrize(
    ("format", "value", "name"),
    [
        (Json(), b"\0\0\0\0\7\0\x08\1", "Protobuf"),
        (Json(), b"\x08\1", "Protobuf"),
        (ConfluentAvro(), b"\x08\1", "Protobuf"),
        (Json(), b"", "empty"),
        (Json(), event("c", after={"id": 1, "amount": 5}, source={}), "Use Debezium()"),
        (Debezium(), event("c", after='{"_id": 1}'), "MongoDB"),
        (Debezium(), event("d", source={"connector": "mongodb"}), "MongoDB"),
    ],
)
def test_what_is_not_read_is_refused_by_name(format, value, name):
    driver = drive(Order, format)
    driver.raw("in", value, '{"id": 1}')
    assert name in driver.dead_letters()[0].error


@pytest.mark.parametrize(
    "option", [{"binary": "b64"}, {"infinity": True}, {"flattened": "yes"}, {"truncated_at": {"ts_ms": 1}}]
)
def test_an_option_with_no_such_value_is_refused(option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        Debezium(**option)


def test_a_count_of_days_in_a_union_is_never_read_in_the_unit_of_another_branch():
    days, millis = {"type": "int", "logicalType": "date"}, {"type": "long", "logicalType": "timestamp-millis"}
    schema = avro_record("Value", at=[days, millis])

    def read(annotation):
        driver = drive(
            record("test.At")(type("At", (), {"__annotations__": {"at": annotation}})),
            ConfluentAvro(epoch_unit="ms"),
        )
        driver.raw("in", driver.register_schema(schema) + avro(schema, {"at": date(1970, 1, 3)}))
        return driver.rows("rows"), [letter.error for letter in driver.dead_letters()]

    rows, [error] = read(datetime)
    assert not rows and "make the field an `int`" in error
    assert read(int) == ([{"at": 2}], [])
