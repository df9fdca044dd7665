"""The built-in functions. Each gives what DuckDB's function of that name gives."""

from pipeline.expr.functions import (
    calendar,
    conditions,
    formatting,
    nested,
    numbers,
    patterns,
    templates,
    text,
    time_reading,
)
from pipeline.expr.functions.registry import FUNCTIONS

__all__ = [
    "FUNCTIONS",
    "calendar",
    "conditions",
    "formatting",
    "nested",
    "numbers",
    "patterns",
    "templates",
    "text",
    "time_reading",
]
