from datetime import UTC, datetime

import pyarrow
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import NoSuchTableError

from pipeline import KafkaSubscriber, Notifier
from pipeline.notify.catalog import Content, ContentRemoved
from pipeline.testing import Driver
from tests.workers import ROOT
from topologies.catalog import TOPICS, announcing, topology


def test_a_dropped_table_leaves_the_projection_and_its_files_are_deleted(deployment, tmp_path, monkeypatch):
    lake, warehouse = deployment(ROOT / "topologies" / "catalog.py"), tmp_path / "warehouse"
    monkeypatch.setenv("CATALOG_WAREHOUSE", warehouse.as_uri())
    rows = pyarrow.table({"id": [1, 2]})
    plain = SqlCatalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=warehouse.as_uri())
    with Notifier([KafkaSubscriber(TOPICS, settings=lake.settings)], source="lake") as notifier:
        catalog = announcing(plain, notifier)
        catalog.create_namespace("shop")
        for name in "shop.orders", "shop.clients":
            catalog.create_table(name, rows.schema).append(rows)
        assert notifier.flush("2m")
        lake.catch_up()
        assert [row["name"] for row in lake.rows("live_tables")] == ["shop.clients", "shop.orders"]
        dropped = {path for path in (warehouse / "shop" / "orders").rglob("*") if path.is_file()}
        assert {path.suffix for path in dropped} == {".json", ".avro", ".parquet"}

        catalog.drop_table("shop.orders")
        with pytest.raises(NoSuchTableError):
            catalog.drop_table("shop.orders")
        catalog.rename_table("shop.clients", "shop.customers")
        catalog.create_table("shop.orders", rows.schema).append(rows)
        assert notifier.flush("2m")
    lake.catch_up()
    live = {name: plain.load_table(name) for name in ("shop.customers", "shop.orders")}
    assert {row["name"]: row["metadata"] for row in lake.rows("live_tables")} == {
        name: table.metadata_location for name, table in live.items()
    }
    assert not any(path.exists() for path in dropped)
    assert [table.scan().to_arrow().num_rows for table in live.values()] == [2, 2]
    assert lake.rows("cleanups") == [{"status": "succeeded", "commands": 1}]


def test_nothing_outside_the_warehouse_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("CATALOG_WAREHOUSE", f"{tmp_path}/warehouse")
    (precious := tmp_path / "precious.json").touch()
    driver = Driver(topology)
    for location in str(precious), f"{tmp_path}/warehouse/../precious.json":
        gone = Content(id=location, kind="table", location=location)
        event = ContentRemoved(repository="r", reference="main", at=datetime.now(UTC), key="t", content=gone)
        driver.append(TOPICS[ContentRemoved], event)
    assert ["not under CATALOG_WAREHOUSE" in letter.error for letter in driver.dead_letters()] == [True] * 2
    assert precious.exists()
