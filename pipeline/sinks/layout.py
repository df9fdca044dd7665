"""A table's columns as a sink remembers them, and what follows when the row type no longer matches."""

from typing import Self

import msgspec

from pipeline.records.types import FieldType
from pipeline.sinks.contract import SinkError, Table

FORMAT = 1
HIDDEN_KEY = "_key"
RESERVED = "_pipeline"
MOST_COLUMNS = 1_000


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """`kind` is a scalar field's kind, or "json" for any nested one."""

    name: str
    kind: str
    nullable: bool = False
    precision: int = 0
    scale: int = 0

    @classmethod
    def of(cls, name: str, field: FieldType) -> Self:
        return cls(name, field.kind if field.scalar else "json", field.nullable, field.precision, field.scale)

    @property
    def type(self) -> str:
        return f"{self.kind}({self.precision}, {self.scale})" if self.precision else self.kind


class Layout(msgspec.Struct, frozen=True):
    """Every stored column, the hidden key included."""

    columns: tuple[Column, ...]
    key: tuple[str, ...]

    @classmethod
    def of(cls, table: Table) -> Self:
        fields = table.type.fields
        if not table.name or not table.name.isprintable():
            raise SinkError(f"The table name {table.name!r} is empty or not printable. Choose another.")
        if table.name.lower().startswith(RESERVED) or HIDDEN_KEY in fields:
            raise SinkError(
                f"Table {table.name!r} uses a name that sinks keep for themselves. A table's name cannot "
                f"start with {RESERVED}, and a column cannot be called {HIDDEN_KEY}."
            )
        if len(fields) > MOST_COLUMNS:
            raise SinkError(f"Table {table.name!r} has over {MOST_COLUMNS} columns. Nest some, or split it.")
        columns = [Column.of(name, field) for name, field in fields.items()]
        if not table.key:
            columns.append(Column(HIDDEN_KEY, "bytes"))
        return cls(tuple(columns), table.key or (HIDDEN_KEY,))

    @property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @property
    def key_columns(self) -> list[Column]:
        by_name = self.by_name
        return [by_name[name] for name in self.key]

    @property
    def order(self) -> list[Column]:
        """What rows are listed by. A hidden key means nothing to a reader, so it only breaks ties."""
        if self.key == (HIDDEN_KEY,):
            return [column for column in self.columns if column.kind != "json"]
        return self.key_columns

    def widened(self, table: Table, where: str) -> Self:
        """This layout, grown to take the table's rows. Nullable columns that the type lacks stay."""
        wanted = self.of(table)
        theirs, mine = wanted.by_name, self.by_name
        conflicts = self._type_conflicts(wanted)
        if wanted.key != self.key:
            conflicts.insert(0, f"its key is ({', '.join(self.key)}), not ({', '.join(wanted.key)})")
        conflicts += [
            f"it has a column {column.name!r} that the rows lack"
            for column in self.columns
            if column.name not in theirs and not column.nullable and column.name != HIDDEN_KEY
        ]
        _refuse(table, where, conflicts)
        kept = [theirs[c.name] if c.name in theirs and not c.nullable else c for c in self.columns]
        return type(self)((*kept, *(c for c in wanted.columns if c.name not in mine)), self.key)

    def needs_replay(self, table: Table) -> str | None:
        """Why rows stored under this layout would be wrong with null in the table's new columns."""
        mine = self.by_name
        for field in msgspec.structs.fields(table.type.cls):
            has_value = field.default not in (None, msgspec.NODEFAULT)
            has_value |= field.default_factory is not msgspec.NODEFAULT
            if field.name not in mine and (has_value or not table.type.fields[field.name].nullable):
                return f"its new column {field.name!r} needs a value in every row"
        return None

    def check_readable(self, table: Table, where: str) -> None:
        """A reader may have a newer or older type than the writer, so long as no value would be wrong."""
        conflicts = self._type_conflicts(self.of(table))
        if reason := self.needs_replay(table):
            conflicts.append(reason)
        _refuse(table, where, conflicts)

    def _type_conflicts(self, wanted: "Layout") -> list[str]:
        mine = self.by_name
        return [
            f"column {column.name!r} holds {mine[column.name].type}, not {column.type}"
            for column in wanted.columns
            if column.name in mine and mine[column.name].type != column.type
        ]


def _refuse(table: Table, where: str, conflicts: list[str]) -> None:
    if conflicts:
        raise SinkError(
            f"Table {table.name!r} in {where} does not fit the projection: {'; '.join(conflicts)}. "
            "Undo the change, choose another name with materialize(..., table=...), or drop the table so "
            "that a worker rebuilds it."
        )
