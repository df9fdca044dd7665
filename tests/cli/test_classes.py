"""The class that `pipeline schema from-...` prints reads what it was made from. A sample changes nothing."""

import csv
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import fastavro
import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from pipeline import Debezium, Json, PipelineError, Precision, Publisher, Topology, record
from pipeline.cli.main import app
from pipeline.data.schemas import same_schema
from pipeline.data.types import record_type
from pipeline.kafka.cluster import Cluster, TopicSpec
from pipeline.settings import Settings
from pipeline.testing import Driver
from tests.workers import ROOT

NOON = datetime(2025, 1, 1, 12, tzinfo=UTC)


def printed(*arguments):
    """The last class of what the command prints, and the text."""
    text, made = CliRunner().invoke(app, ["schema", *map(str, arguments)], catch_exceptions=False).stdout, {}
    exec(text, made)
    return [each for each in made.values() if hasattr(each, "__record__")][-1], text


def types(cls):
    return {name: str(type) for name, type in record_type(cls).fields.items()}


def explore(cls, **options):
    topology = Topology("classes")
    topology.source("rows", cls, **options)
    return Driver(topology)


def loaded(cls, path, **options):
    (driver := explore(cls)).load("rows", path, **options)
    return driver.show("rows").rows


CSV = """Orders of January
Order ID;zip;price;ratio;from;paid;day;at;Größe;note;x") or exit() #
1;01234;1.50;0.5;NA;TRUE;2025-01-01;2025-01-01 12:00;3;;a
2;99999;20.00;2;DE;false;;2025-01-01 12:00:00;n/a;;b
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_csv_file_gets_a_class_that_reads_it(tmp_path, encoding):
    (path := tmp_path / "january-orders.csv").write_text(CSV, encoding, newline="\r\n")
    cls, text = printed("from-file", path, "--key", "order_id", "--time", "at")
    assert types(cls) == {
        "order_id": "int",
        "zip": "str",
        "price": "Annotated[Decimal, Precision(18, 2)]",
        "ratio": "float",
        "from_": "str",
        "paid": "bool",
        "day": "date | None",
        "at": "datetime",
        "Gr_e": "int | None",
        "note": "str | None",
        "x_or_exit_": "str",
    }
    assert "class JanuaryOrders:" in text and "no zone" in text
    first, second = loaded(cls, path, time_zone="UTC")
    assert (first["zip"], first["from_"], first["Gr_e"], second["price"]) == ("01234", "NA", 3, Decimal(20))


@pytest.mark.parametrize(
    ("content", "type", "remark"),
    [
        ("Report,,\n,,\nid,n,m\n1,2,3\n", "int", ""),
        (",id,n\n0,1,2\n", "int", ""),
        ("id,n\n1,1e+9999999999999999999999\n", "str", ""),
        ("id;n\n1;1,5\n2;1.234,50\n3;7\n", "str", "if these are numbers"),
        ("id,n\n1,31/01/2024\n2,5 March 2024\n", "str", "if these are dates"),
        ("id,n\n1,2\n2,3\n3,#REF!\n", "str", "but one is '#REF!'"),
        ('{"id": 1, "n": 1.25}\n{"id": 2, "n": NaN}\n{"id": 3, "n": Infinity}', "float", ""),
        ('{"id": 1, "n": 1.5}\n{"id": 2, "n": "N/A"}', "float | None", ""),
        (f'{{"id": 1, "n": {2**63 - 1}}}\n{{"id": 2, "n": {-(2**63)}}}', "int", ""),
        (f'{{"id": 1, "n": 7}}\n{{"id": 2, "n": {2**63}}}', "Annotated[Decimal, Precision(19, 0)]", ""),
        (f'{{"id": 1, "n": 0.5}}\n{{"id": 2, "n": -{"9" * 25}}}', "Annotated[Decimal, Precision(26, 1)]", ""),
        (f"id,n\n1,{'9' * 25}\n", "str", ""),
        (f"id,n\n1,1.25\n2,{10**17}\n", "Annotated[Decimal, Precision(20, 2)]", ""),
        ('{"id": 1, "n": "DE"}\n{"id": 2, "n": "NA"}\n{"id": 3}', "str | None", ""),
    ],
)
def test_an_untidy_file_gets_a_class_that_reads_it_and_says_what_is_in_doubt(tmp_path, content, type, remark):
    (path := tmp_path / "rows").write_text(content)
    cls, text = printed("from-file", path)
    assert (types(cls)["n"], "#" in text) == (type, bool(remark)) and remark in text
    assert 1 in [row["id"] for row in loaded(cls, path)]


def test_a_long_line_gets_a_class(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"id,note\n1,{'x' * 200_000}\n")
    csv.field_size_limit(131_072)  # the default, which any earlier read has raised
    assert types(printed("from-file", path)[0]) == {"id": "int", "note": "str"}


def test_a_header_with_no_latin_letter_gets_a_class_that_reads_it(tmp_path):
    (path := tmp_path / "rows.csv").write_text("名前;Цена\nx;2\n", "utf-8")
    assert [list(row.values()) for row in loaded(printed("from-file", path)[0], path)] == [["x", 2]]


ROWS = [
    {
        "id": 1,
        "at": NOON,
        "tags": ["a"],
        "to": {"city": "Bonn", "since": date(2020, 1, 1)},
        "cost": Decimal("1.125"),
    },
    {"id": 2, "at": NOON, "tags": [], "to": None, "cost": Decimal("3.000")},
]


@pytest.mark.parametrize("kind", ["lines", "array", "wrapped", "parquet"])
def test_nested_rows_get_nested_classes(tmp_path, kind):
    plain = json.loads(json.dumps([row | {"cost": float(row["cost"])} for row in ROWS], default=str))
    texts = {"lines": "\n".join(map(json.dumps, plain)), "array": json.dumps(plain)}
    (path := tmp_path / "rows").write_text(texts.get(kind) or json.dumps({"data": plain, "next": None}))
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    cls, _ = printed("from-file", path, "--key", "id", "--name", "shop.Order")
    assert loaded(cls, path) == ROWS
    assert types(cls)["to"] == "OrderTo | None"


def test_an_avro_file_gives_its_own_schema(tmp_path):
    fields = [{"name": "class", "type": "int"}, {"name": "note", "type": ["null", "string"], "default": None}]
    fastavro.writer(data := io.BytesIO(), {"type": "record", "name": "a.B", "fields": fields}, [{"class": 1}])
    (path := tmp_path / "b.avro").write_bytes(data.getvalue())
    assert loaded(printed("from-file", path)[0], path) == [{"class_": 1, "note": None}]


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ("id,n\n", [], "no rows"),
        ("id,n\n1,\n2,3\n", ["--key", "n"], "sometimes missing"),
        ("id,n\n1,2\n", ["--key", "idd"], "Did you mean 'id'"),
        ("id,n\n1,2\n", ["--time", "n"], "must be a datetime"),
        ('{"a":' * 40 + "1" + "}" * 40, [], "nested more than"),
        ("PAR1\x15 cut short", [], "Cannot read"),
        ("Obj\1 cut short", [], "Cannot read"),
    ],
)
def test_what_cannot_be_told_is_refused(tmp_path, content, flags, words):
    (path := tmp_path / "rows").write_text(content)
    with pytest.raises(PipelineError, match=words):
        printed("from-file", path, *flags)


def test_a_steps_class_can_be_its_into():
    cls, _ = printed("from-step", ROOT / "topologies/flights.py", "hourly")
    assert (record_type(cls).primary_key, types(cls)["avg_delay"]) == (
        ("origin", "window_start"),
        "float | None",
    )


@record("classes.Line")
class Line:
    price: Annotated[Decimal, Precision(9, 2)] = Decimal("1.50")


@record("classes.Order", version=3, primary_key="id")
class Order:
    id: int
    lines: list[Line]
    state: Literal["new", "paid"] = "new"
    note: str | None = None
    at: datetime = NOON


def test_a_topic_of_ours_gives_its_type_and_is_sampled_with_no_effect(kafka, prefix):
    settings = Settings.load(brokers=kafka, prefix=prefix, partitions=4)
    cluster, flags = Cluster(settings), ["--brokers", kafka, "--prefix", prefix]
    with Publisher(settings=settings) as publisher:
        for id in range(40):
            publisher.upsert("rows", Order(id=id, lines=[Line()]))
        publisher.delete("rows", Order, 39)
        publisher.watermark("rows", NOON)
    assert "give --key" in printed("from-topic", "rows", *flags)[1]
    cls, _ = printed("from-topic", "rows", "--key", "id", *flags)
    assert record_type(cls).version == 3 and same_schema(record_type(cls).schema, record_type(Order).schema)

    def traces():
        topics = [name for name in cluster._admin.list_topics(timeout=30).topics if name.startswith(prefix)]
        groups = [each.group_id for each in cluster._admin.list_consumer_groups().result().valid]
        ends = cluster.offsets(
            [(t.name, n) for t in cluster.describe(topics).values() for n in range(t.partitions)], "end"
        )
        return ends, [group for group in groups if group.startswith(prefix)]

    before, whole, few = traces(), explore(cls), explore(cls)
    assert (whole.sample("rows", settings=settings), few.sample("rows", 3, settings=settings)) == (41, 8)
    assert [row["id"] for row in whole.show("rows").rows] == list(range(39))
    assert traces() == before


@pytest.mark.parametrize("format", [Json(), Debezium()])
def test_a_topic_of_json_gives_a_class_for_its_rows(kafka, prefix, format):
    settings = Settings.load(brokers=kafka, prefix=prefix)
    cluster, rows = Cluster(settings), [{"id": 1, "n": 1.5}, {"id": 2}]
    cluster.ensure([TopicSpec(f"{prefix}rows", 1)])
    for row in rows:
        value = row if format == Json() else {"op": "c", "before": None, "after": row, "source": {}}
        cluster.append(f"{prefix}rows", json.dumps({"id": row["id"]}).encode(), json.dumps(value).encode())
    cls, text = printed("from-topic", "rows", "--key", "id", "--brokers", kafka, "--prefix", prefix)
    assert f"format={type(format).__name__}()" in text
    (driver := explore(cls, format=format)).sample("rows", settings=settings)
    assert driver.show("rows").rows == [{"id": 1, "n": 1.5}, {"id": 2, "n": None}]
