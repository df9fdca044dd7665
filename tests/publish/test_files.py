import bz2
import gzip
import io
import json
import lzma
import sys
import tracemalloc
import zipfile
from collections import Counter
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal
from uuid import UUID

import fastavro
import pytest

from pipeline.data.types import Precision, record, record_type
from pipeline.publish.errors import PublishError
from pipeline.publish.files import FileError, ReadOptions, publish_file
from tests.publish.samples import NOON, Click, Item, Recorder


@record("test.Sale", primary_key="id", time="sold_at")
class Sale:
    id: str
    sold_at: datetime
    price: Annotated[Decimal, Precision(9, 3)]
    units: int | None


@record("test.Opened")
class Opened:
    id: int


@record("test.Closed")
class Closed:
    id: int


@record("test.Everything")
class Everything:
    flag: bool
    ratio: float
    blob: bytes
    day: date
    clock: time
    uuid: UUID
    size: Literal["S", "L"]
    numbers: list[int]
    prices: dict[str, Annotated[Decimal, Precision(5, 2)]]
    event: Opened | Closed


HEADER = "id,sold_at,price,units\n"
CLEAN = HEADER + "é1,2024-01-13T12:00:00Z,1234.5,1400\nNA,2024-01-13T12:00:00Z,2,\n"
SALES = [
    Sale(id="é1", sold_at=NOON, price=Decimal("1234.5"), units=1400),
    Sale(id="NA", sold_at=NOON, price=Decimal(2), units=None),
]
OBJECTS = [
    {"id": "é1", "sold_at": "2024-01-13T12:00:00Z", "price": 1234.5, "units": 1400},
    {"id": "NA", "sold_at": "2024-01-13T12:00:00Z", "price": "2"},
]
LINES = "".join(json.dumps(each) + "\n" for each in OBJECTS)


@pytest.fixture
def read(tmp_path):
    """Publishes the content as a file, and returns the changes. A refused file must have published none."""

    def read(content, cls=Sale, snapshot=False, **options):
        path, out = tmp_path / "data", Recorder()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            publish_file(
                out, "t", record_type(cls), str(path), snapshot=snapshot, options=ReadOptions(**options)
            )
        except FileError:
            assert out.sent == []
            raise
        assert out.settled == len(out.sent)
        return out.changes(cls)

    return read


def rows(changes):
    return [after for _, _, after in changes]


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def avro(cls, records):
    fastavro.writer(data := io.BytesIO(), record_type(cls).schema, records, codec="deflate")
    return data.getvalue()


SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "semicolons and commas": "sep=;\n" + CLEAN.replace(",", ";").replace("1234.5", "1.234,5"),
    "thousands": CLEAN.replace("1234.5,1400", '"1,234.5","1,400"'),
    "other header": CLEAN.replace(HEADER, "ID,Sold At,Price,UNITS\n"),
    "title and empty rows": "Sales by id,,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "padded": CLEAN.replace(",", " , "),
    "joined files": CLEAN.replace("1400\n", "1400\n\ufeff" + HEADER),
    "data frame": ",id,sold_at,price,units\n0,é1,2024-01-13 12:00:00+00:00,1234.5,1400.0\n"
    "1,NA,2024-01-13 12:00:00+00:00,2.0,NaN\n",
    "extra column": CLEAN.replace("\n", ",remark\n"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(LINES.encode()),
    "zip": zipped(sales=CLEAN),
    "JSON Lines": LINES,
    "JSON": json.dumps(OBJECTS, indent=2),
    "wrapped JSON": json.dumps({"count": 2, "data": OBJECTS}),
    "Avro": avro(Sale, map(record_type(Sale).as_dict, SALES)),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(read, way):
    assert read(SAVED[way]) == [("upsert", None, sale) for sale in SALES]


def test_parquet_and_zstd_are_read_through_pyarrow(read):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = arrow.Table.from_pylist([record_type(Sale).as_dict(sale) for sale in SALES])
    table = table.set_column(1, "sold_at", table["sold_at"].cast(arrow.timestamp("ns", "UTC")))
    parquet.write_table(table, data := io.BytesIO())
    assert rows(read(data.getvalue())) == SALES
    assert rows(read(arrow.compress(CLEAN.encode(), "zstd", asbytes=True))) == SALES
    with pytest.raises(FileError, match="as Parquet"):
        read(data.getvalue()[:-20])


def test_parquet_without_pyarrow_says_what_to_install(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(FileError, match=r"pip install .changelog-pipeline\[parquet\]"):
        read(b"PAR1\x15")


def test_standard_input_is_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED["gzip"])))
    publish_file(out := Recorder(), "t", Sale, "-")
    assert rows(out.changes(Sale)) == SALES


def test_every_kind_of_field_is_read_from_text_and_from_avro(read):
    row = Everything(
        flag=True,
        ratio=float("-inf"),
        blob=b"hi",
        day=date(2024, 1, 13),
        clock=time(14, 30),
        uuid=UUID(int=1),
        size="L",
        numbers=[1, 2],
        prices={"a": Decimal("0.1")},
        event=Closed(id=1),
    )
    text = (
        "flag\tratio\tblob\tday\tclock\tuuid\tsize\tnumbers\tprices\tevent\n"
        f"Yes\t-inf\taGk=\t13 Jan 2024\t2:30 PM\t{row.uuid}\tl\t[1, 2]\t"
        '{"a": 0.1}\t{"Closed": {"id": 1}}'
    )
    assert read(text, Everything) == [("append", None, row)]
    typed = record_type(Everything).as_dict(row) | {"event": ("test.Closed", {"id": 1})}
    assert rows(read(avro(Everything, [typed]), Everything)) == [row]
    with pytest.raises(FileError, match=r"column event: it fits several of test\.Opened, test\.Closed"):
        read(text.replace('{"Closed": {"id": 1}}', '{"id": 1}'), Everything)
    with pytest.raises(FileError, match=r"column uuid: .*a UUID"):
        read(text.replace("001\t", "0_1\t"), Everything)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("2024-01-13 07:00:00-05", {}),
        ("2024/01/13 12:00 UTC", {}),
        ("Sat, 13 Jan 2024 13:00:00 +0100", {}),
        ("January 13th, 2024 at 12:00 PM GMT", {}),
        ("13.01.2024 13:00", {"time_zone": "Europe/Berlin"}),
        ("1/13/2024 7:00:00 AM", {"time_zone": "-05:00"}),
        ("13/1/24 12h", {"time_zone": "UTC", "date_format": "%d/%m/%y %Hh"}),
        ("1705147200000", {"epoch_unit": "ms"}),
        ("45304.5", {"epoch_unit": "excel", "time_zone": "UTC"}),
    ],
)
def test_times_are_read_in_other_spellings(read, text, options):
    assert rows(read(f'{HEADER}a,"{text}",1,1', **options))[0].sold_at == NOON


@pytest.mark.parametrize(
    ("row", "flag", "options", "field", "value"),
    [
        (
            "a;01/02/2024 0:00Z;1;1",
            "--date-order",
            {"date_order": "dmy"},
            "sold_at",
            datetime(2024, 2, 1, tzinfo=UTC),
        ),
        ("a;2024-01-13 12:00;1;1", "--time-zone", {"time_zone": "UTC"}, "sold_at", NOON),
        ("a;1705147200;1;1", "--epoch-unit", {"epoch_unit": "s"}, "sold_at", NOON),
        ("a;2024-01-13T12:00Z;1.234;1", "--decimal-mark", {"decimal_mark": "comma"}, "price", 1234),
        ("a;2024-01-13T12:00Z;1;1,000", "--decimal-mark", {"decimal_mark": "point"}, "units", 1000),
    ],
)
def test_what_is_ambiguous_names_the_flag_that_settles_it(read, row, flag, options, field, value):
    text = HEADER.replace(",", ";") + row
    with pytest.raises(FileError, match=f"line 2, column {field}: .*{flag}"):
        read(text, skip_bad_rows=True)
    assert getattr(rows(read(text, **options))[0], field) == value


def test_a_later_value_settles_how_its_column_is_read(read):
    text = "id;sold_at;price;units\na;01/02/2024 0:00Z;1,234;\nb;13/02/2024 0:00Z;1,5;\n"
    first = rows(read(text))[0]
    assert (first.sold_at.month, first.price) == (2, Decimal("1.234"))
    with pytest.raises(FileError, match=r"line 4, column sold_at: .*dmy order"):
        read(text + "c;02/13/2024 0:00Z;1;")
    with pytest.raises(FileError, match=r"line 4, column price: .*is a comma"):
        read(text + "c;13/02/2024 0:00Z;1.5;")


@pytest.mark.parametrize("moment", ["2024-03-10 02:30", "2024-11-03 01:30"])
def test_a_local_time_that_came_twice_or_never_is_refused(read, moment):
    with pytest.raises(FileError, match="twice or never"):
        read(f"{HEADER}a,{moment},1,1", time_zone="America/New_York")


BAD = {
    "line 4, column units: '1.5' is not a whole number": CLEAN + "c,2024-01-13T12:00Z,1,1.5",
    "line 4, column units: .* spreadsheet has rounded": CLEAN + "c,2024-01-13T12:00Z,1,1.23457E+14",
    "line 4, column price: it is empty": CLEAN + "c,2024-01-13T12:00Z,,1",
    "line 4: test.Sale.price: .* decimal places": CLEAN + "c,2024-01-13T12:00Z,0.0001,1",
    "line 4, column id: .* primary key": CLEAN + ",2024-01-13T12:00Z,1,1",
    "line 4, column sold_at: .* not a date": CLEAN + "c,2024-01-13 12:00 EST,1,1",
    "line 4, column units: the row ends after 3": CLEAN + "c,2024-01-13T12:00Z,1",
    "line 4: the row has 5 columns": CLEAN + "c,2024-01-13T12:00Z,1,234,5",
    "line 4: the quotes do not pair up": CLEAN + '"c,2024-01-13T12:00Z,1,1\nd\n',
    "line 6, column sold_at": CLEAN + '"two\nlines",2024-01-13T12:00Z,1,1\nc,never,1,1',
    "line 4: .* too large": CLEAN + "c" * 2_000_000 + ",2024-01-13T12:00Z,1,1",
    "line 4: a row is longer than 16 MB": CLEAN + "c" * 2**24,
    "line 2: the text is not UTF-8.*--encoding": CLEAN.encode("cp1252"),
    "column unit: .* Did you mean 'units'": CLEAN.replace("units", "unit"),
    "column action: 'delete' looks like an op": HEADER[:-1] + ",action\nc,2024-01-13T12:00Z,1,1,delete",
    "line 1: the header has two columns named 'id'": "id,id,price\n",
    "line 1: no header names the columns": CLEAN.removeprefix(HEADER),
    "line 1: this looks like a row": CLEAN.removeprefix(HEADER) + CLEAN,
    "line 3: this is not valid JSON: Unterminated": LINES + '{"id": "c',
    "line 3: .* the key 'id' twice": LINES + '{"id": "c", "id": "d"}',
    "line 3: .* nested too deeply": LINES + '{"id":' + "[" * 100_000,
    "line 3: a row must be a JSON object": LINES + "7",
    "line 1: .* expected , or ]": json.dumps(OBJECTS)[:-1],
    "damaged or cut short": SAVED["gzip"][:-9],
    "as Avro at row": SAVED["Avro"][:-20],
    "is a spreadsheet": zipped(**{"xl/workbook.xml": ""}),
    "packed in an unusual way": SAVED["zip"].replace(b"PK\1\2\x14\3\x14", b"PK\1\2\x14\3\x75"),
    "holds 2 files": zipped(a=CLEAN, b=CLEAN),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_publishes_nothing_and_says_where_it_is_bad(read, message):
    with pytest.raises(FileError, match=message):
        read(BAD[message])


def test_a_missing_file_is_a_clear_error(tmp_path):
    with pytest.raises(FileError, match=r"absent\.csv: No such file"):
        publish_file(Recorder(), "t", Sale, str(tmp_path / "absent.csv"))


def test_an_encoding_and_words_for_null_can_be_named(read):
    assert rows(read(CLEAN.encode("cp1252"), encoding="cp1252")) == SALES
    assert [row.note for row in rows(read("id,note\na,NULL\nb,NA\nc,", Item, null=("NULL",)))] == [
        None,
        "NA",
        None,
    ]


@pytest.mark.parametrize(
    "ops", [("append", "retract", "correct-from", "Correct_To"), ("+A", "-R", "-C", "+C"), "0123"]
)
def test_the_op_column_takes_our_words_and_open_data_fabrics_codes(read, ops):
    a, b = Click(page="a"), Click(page="b")
    text = "offset,op,page\n" + "".join(f"0,{op},{page}\n" for op, page in zip(ops, "aaab", strict=True))
    assert read(text, Click) == [("append", None, a), ("retract", a, None), ("correct", a, b)]


@pytest.mark.parametrize("text", ["-C,a\n+A,b", "+C,a", "-C,a"])
def test_half_a_correction_is_refused(read, text):
    with pytest.raises(FileError, match="line 2: a correction is"):
        read(f"op,page\n{text}", Click)


def test_a_delete_needs_only_its_key(read):
    assert read("id\na", op="delete") == read(f"op,{HEADER}delete,a,,,") == [("delete", b"a", None)]


def test_bad_rows_can_be_skipped_and_a_correction_goes_whole(read, caplog):
    text = "op,id,count\n+A,a,x\n-C,b,1\n+C,b,x\n-C,c,x\n+C,c,1\n+A,d,1"
    assert read(text, Item, skip_bad_rows=True) == [("append", None, Item(id="d", count=1))]
    assert "line 2, column count" in caplog.text
    assert caplog.messages[-1].endswith(": 5")


def test_a_snapshot_is_whole_and_holds_only_rows(read):
    assert [op for op, _, _ in read(CLEAN, snapshot=True)] == [
        "snapshot_begin",
        "upsert",
        "upsert",
        "snapshot_end",
    ]
    assert [op for op, _, _ in read(HEADER, snapshot=True)] == ["snapshot_begin", "snapshot_end"]
    with pytest.raises(FileError, match="no use for delete"):
        read("op,id\ndelete,a", snapshot=True)
    with pytest.raises(FileError, match="a skipped row would be deleted"):
        read(CLEAN, snapshot=True, skip_bad_rows=True)


def test_a_snapshot_of_a_file_that_changes_never_ends(tmp_path):
    path, out = tmp_path / "sales.csv", Recorder()
    path.write_text(CLEAN)
    with pytest.raises(FileError, match="changed while it was being read"):
        publish_file(out, "t", Sale, str(path), snapshot=True, approve=lambda _: path.write_text(HEADER))
    assert "snapshot_end" not in [op for op, _, _ in out.changes(Sale)]


def test_a_failure_part_of_the_way_stops_the_file_and_says_so(tmp_path):
    class Failing(Recorder):
        def _settle(self, receipts):
            if receipts:
                raise PublishError("Kafka is down.", unknown=["1"], advice="Use the same id.")

    (path := tmp_path / "data").write_text("page\n" + "a\n" * 9000)
    with pytest.raises(PublishError, match=r"^Kafka is down\. Part of .* may have been published"):
        publish_file(out := Failing(), "t", Click, str(path))
    assert len(out.sent) < 9000


@pytest.mark.parametrize("format", ["csv", "json"])
def test_memory_does_not_grow_with_the_file(tmp_path, format):
    class Discarding(Recorder):
        def _deliver(self, topic, id, messages):
            return 0

    pages = [f"{n:05000}" for n in range(2000)]
    text = "\n".join(["page", *pages]) if format == "csv" else json.dumps([{"page": page} for page in pages])
    (path := tmp_path / "data").write_text(text)
    tracemalloc.start()
    try:
        assert publish_file(Discarding(), "t", Click, str(path)) == 2000
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()


def test_the_flights_feed_is_read_whole(shared):
    @record("flights.Flight", primary_key="flight", time="departs_at")
    class Flight:
        flight: str
        carrier: str
        origin: str
        dest: str
        departs_at: datetime
        delay_min: int | None
        distance: int

    out, heard = Recorder(), []
    path = str(shared / "data/flights/feed.csv")
    assert publish_file(out, "t", Flight, path, progress=lambda *both: heard.append(both)) == 12_208
    assert Counter(op for op, _, _ in out.changes(Flight)) == {"upsert": 11_279, "delete": 929}
    assert heard == sorted(heard)
    assert heard[-1] == (12_208, 12_208)
