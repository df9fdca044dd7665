"""Sinks keep a projection in a database. These are the names needed to open one or to write your own."""

from pipeline.sinks.contract import (
    Fenced,
    ForeignTable,
    Key,
    Position,
    RowsRefused,
    Sink,
    SinkError,
    SinkUnavailable,
    Table,
    Writes,
)
from pipeline.sinks.urls import open_sink

__all__ = [
    "Fenced",
    "ForeignTable",
    "Key",
    "Position",
    "RowsRefused",
    "Sink",
    "SinkError",
    "SinkUnavailable",
    "Table",
    "Writes",
    "open_sink",
]
