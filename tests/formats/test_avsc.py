import json
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest

from pipeline import ConfluentAvro, Debezium, DefinitionError, record_from_avsc
from pipeline.records.types import record_type
from tests.formats.samples import avro, avro_record, drive, recorded, recorded_schema


@pytest.fixture
def file(tmp_path):
    def write(schema):
        (path := tmp_path / "theirs.avsc").write_text(
            schema if isinstance(schema, str) else json.dumps(schema)
        )
        return path

    return write


def test_a_schema_becomes_a_type_with_its_defaults_as_their_logical_types(file):
    schema = avro_record(
        "their.Sale",
        id="int",
        at={"type": "long", "logicalType": "timestamp-millis"},
        price={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
        tags={"type": "array", "items": {"type": "enum", "name": "Tag", "symbols": ["a", "b"]}},
        home=avro_record("Place", city="string"),
        work=["null", "Place"],
    )
    for field, default in zip(
        schema["fields"][1:], [1_000, "\u00ff", ["b"], {"city": "x"}, None], strict=True
    ):
        field["default"] = default
    Sale = record_from_avsc(file(schema), primary_key="id", time="at")
    assert record_type(Sale).name == "their.Sale"
    assert record_type(Sale).as_dict(Sale(id=1)) == {
        "id": 1,
        "at": datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC),
        "price": Decimal("-0.01"),
        "tags": ["b"],
        "home": {"city": "x"},
        "work": None,
    }


def test_debeziums_schema_gives_the_row_inside(file):
    path = file(recorded_schema("kinds"))
    with pytest.raises(DefinitionError, match=r"free cannot be a field.*fields="):
        record_from_avsc(path)
    driver = drive(record_from_avsc(path, primary_key="id", fields=["id", "price", "at_us"]), Debezium())
    driver.raw("in", *recorded("kinds", "avro", driver.register_schema)[0])
    [row] = driver.rows("rows")
    assert (row["id"].int, row["price"], row["at_us"].microsecond) == (1, Decimal("-1234.567"), 789_012)


def test_apache_avros_weather_is_read_as_fastavro_reads_it(shared, file):
    with next((shared / "data/avro").rglob("weather.avro")).open("rb") as container:
        reader = fastavro.reader(container)
        schema, rows = reader.writer_schema, list(reader)
    driver = drive(record_from_avsc(file(schema), primary_key=("station", "time")), ConfluentAvro())
    for row in rows:
        driver.raw("in", driver.register_schema(schema) + avro(schema, row))
    assert driver.rows("rows") == sorted(rows, key=lambda row: (row["station"], row["time"]))


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ("{", {}, "not JSON"),
        ("[" * 100_000, {}, "not JSON"),
        ('"int"', {}, "one record"),
        ({"type": "record", "name": "R"}, {}, "'fields' is missing"),
        (avro_record("R", x="Nope"), {}, "without defining"),
        (avro_record("R", x=["null", "R"]), {}, "contains itself"),
        (avro_record("R", x=["int", "string"]), {}, "R.x cannot be a field"),
        (avro_record("R", id="int"), {"fields": ["idd"]}, "Did you mean 'id'"),
        (avro_record("R", id="int"), {"primary_key": "idd"}, "Did you mean 'id'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_schema_that_cannot_be_a_type_names_the_file_and_the_reason(file, schema, options, message):
    with pytest.raises(DefinitionError, match=f"theirs.avsc: .*{message}"):
        record_from_avsc(file(schema), **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DefinitionError, match=r"gone\.avsc: It cannot be read"):
        record_from_avsc(tmp_path / "gone.avsc")
