"""How a backfill's shadow table differs from the live one, worked out by the database that holds both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.sinks.layout import HIDDEN_KEY, Layout
from pipeline.sinks.sql import quote

Ask = Callable[[str], list[Any]]
Row = dict[str, Any]


@dataclass(frozen=True)
class Difference:
    """`samples` are (live row, shadow row), with values as the database has them."""

    added: int
    changed: int
    removed: int
    same: int
    samples: list[tuple[Row | None, Row | None]]
    new_columns: list[str]
    lost_columns: list[str]


def same_key(old: Layout, new: Layout) -> bool:
    return old.key_columns == new.key_columns


def compare(
    ask: Ask, live: tuple[str, Layout] | None, shadow: tuple[str, Layout], unequal: str, samples: int
) -> Difference:
    """Each table is its path and layout. `unequal` is the comparison that treats null as a value."""
    new_path, new = shadow
    old_path, old = live or (f"(SELECT * FROM {new_path} WHERE 1 = 0)", new)
    olds, news = ([c.name for c in layout.columns if c.name != HIDDEN_KEY] for layout in (old, new))
    paired = same_key(old, new)
    match = " AND ".join(f"o.{quote(name)} = n.{quote(name)}" for name in new.key) if paired else "1 = 0"
    tests = []
    for name in filter(olds.__contains__, news):
        form = "{}" if old.by_name[name].type == new.by_name[name].type else "CAST({} AS TEXT)"
        tests.append(f"{form.format('o.' + quote(name))} {unequal} {form.format('n.' + quote(name))}")
    differs = f"1 IN (0{''.join(f', CAST(({test}) AS INTEGER)' for test in tests)})"

    def count(rows: str) -> int:
        return int(ask(f"SELECT count(*) FROM {rows}")[0][0])

    def some(rows: str, before: list[str], after: list[str]) -> list[tuple[Row | None, Row | None]]:
        cells = [f"o.{quote(name)}" for name in before] + [f"n.{quote(name)}" for name in after]
        order = [f"n.{quote(name)}" for name in new.key] if after else [f"o.{quote(n)}" for n in old.key]
        found = ask(f"SELECT {', '.join(cells)} FROM {rows} ORDER BY {', '.join(order)} LIMIT {samples:d}")
        return [
            (
                dict(zip(before, row[: len(before)], strict=True)) or None,
                dict(zip(after, row[len(before) :], strict=True)) or None,
            )
            for row in found
        ]

    changed = f"{new_path} AS n JOIN {old_path} AS o ON {match} WHERE {differs}"
    added = f"{new_path} AS n WHERE NOT EXISTS (SELECT 1 FROM {old_path} AS o WHERE {match})"
    removed = f"{old_path} AS o WHERE NOT EXISTS (SELECT 1 FROM {new_path} AS n WHERE {match})"
    counts = count(added), count(changed), count(removed)
    return Difference(
        *counts,
        count(new_path) - counts[0] - counts[1],
        some(added, [], news) + some(changed, olds, news) + some(removed, olds, []),
        [name for name in news if name not in olds],
        [name for name in olds if name not in news],
    )
