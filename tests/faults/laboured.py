"""Topologies whose work is slow, large or refused. LABOUR_GATE names a file that a hung call waits for."""

import os
import time
from pathlib import Path

from pipeline import ConfluentAvro, Count, Hopping, Json, Topology, record
from tests.faults.small import Click

SLOW, HUNG, TEXTS, PLAIN, FRAMED, HOPS, PAIRS = (
    f"{Path(__file__).resolve()}:{name}"
    for name in ("slow", "hung", "texts", "plain", "framed", "hops", "pairs")
)


@record("laboured.Row", primary_key="id")
class Row:
    id: int
    text: str = ""


@record("laboured.Label", primary_key="text")
class Label:
    text: str
    label: str


def slowly(row):
    time.sleep(0.02)
    return True


def when_let_go(row):
    while not Path(os.environ["LABOUR_GATE"]).exists():
        time.sleep(0.05)
    return True


def checked(row):
    if row.text.startswith("\0"):
        raise ValueError(f"bad text: {row.text}")
    return True


slow = Topology("slow")
slow.source("rows", Row).filter(slowly).aggregate("count", n=Count()).materialize("count")

hung = Topology("hung")
hung.source("rows", Row).filter(when_let_go).materialize("rows")

texts = Topology("texts")
texts.source("rows", Row).filter(checked).to_topic("out")

plain = Topology("plain")
plain.source("rows", Row, format=Json()).materialize("rows")

framed = Topology("framed")
framed.source("rows", Row, format=ConfluentAvro()).materialize("rows")

hops = Topology("hops")
hops.source("clicks", Click).aggregate("hops", window=Hopping("2h", "1s"), n=Count()).materialize("out")

pairs = Topology("pairs", disable_rules="local_shuffle")  # so that a record of its shuffle is half read
labels = pairs.source("labels", Label)
pairs.source("rows", Row).join("pairs", labels, on="text").materialize("out")
