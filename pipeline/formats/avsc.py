"""A record type from someone else's Avro schema."""

import os
from collections.abc import Sequence
from copy import deepcopy
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import msgspec

from pipeline.errors import DefinitionError, suggest
from pipeline.formats.choices import ConfluentAvro
from pipeline.formats.forms import Form, avro_form
from pipeline.formats.registry import parse_schema
from pipeline.formats.rows import converter
from pipeline.formats.scalars import Place
from pipeline.records.scalars import Misfit
from pipeline.records.types import Names, Precision, field_type, record

_LARGEST = 8 << 20
_MEANINGS = {
    "instant": datetime,
    "local": datetime,
    "connect": datetime,
    "date": date,
    "time": time,
    "uuid": UUID,
}
_KINDS = {
    "boolean": bool,
    "int": int,
    "long": int,
    "float": float,
    "double": float,
    "string": str,
    "bytes": bytes,
    "fixed": bytes,
}


def record_from_avsc(
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    version: int = 1,
    primary_key: Names = None,
    partition_by: Names = None,
    time: str | None = None,
    fields: Sequence[str] | None = None,
) -> type[Any]:
    """A record class like one marked `@record`, with the fields of the Avro record in a file.

    `fields` names those to take, if not all. `name` replaces the schema's own. Given the schema of Debezium's
    events, it takes the row inside.
    """
    try:
        form = _row_form(_read(Path(path)))
        wanted = list(form.fields) if fields is None else [fields] if isinstance(fields, str) else fields
        for field in wanted:
            if field not in form.fields:
                raise DefinitionError(
                    f"{form.name} has no field {field!r}. {suggest(str(field), form.fields)}"
                )
        plain = _Classes(form).plain(form, wanted)
        options: dict[str, Any] = {"primary_key": primary_key, "partition_by": partition_by, "time": time}
        return record(name or form.name, version=version, **options)(plain)
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from None


def _read(path: Path) -> Any:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST + 1)
    except (OSError, ValueError) as error:
        raise DefinitionError(f"It cannot be read: {getattr(error, 'strerror', error)}.") from None
    if len(text) > _LARGEST:
        raise DefinitionError(f"It is over {_LARGEST:,} characters, which is too long for a schema.")
    return parse_schema(text)


def _row_form(schema: Any) -> Form:
    form = avro_form([schema])
    if form.fields.keys() >= {"before", "after", "source", "op"}:
        form = form.fields["after"]
    if [each.kind for each in form.branches] != ["record"]:
        raise DefinitionError("The schema must be that of one record.")
    return form.branches[0]


class _Classes:
    """Each named record becomes one class, however often it is used."""

    def __init__(self, root: Form) -> None:
        self._made: dict[Form, type | None] = {root: None}

    def plain(self, form: Form, fields: Sequence[str]) -> type:
        annotations, defaults = {}, {}
        for name in fields:
            try:
                annotations[name] = self._annotation(form.fields[name])
                if name in form.defaults:
                    defaults[name] = _default(annotations[name], form.fields[name], form.defaults[name])
            except Misfit as misfit:
                raise DefinitionError(
                    f"{form.name}.{name} cannot be a field: {misfit.problem}. Leave it out with `fields=`, "
                    "or write the type by hand."
                ) from None
        return type(form.name.rpartition(".")[2], (), {"__annotations__": annotations, **defaults})

    def _annotation(self, form: Form) -> Any:
        if form.meaning == "decimal":
            if not form.precision:
                raise Misfit("it is a decimal of no fixed size")
            return Annotated[Decimal, Precision(form.precision, form.scale)]
        if simple := _MEANINGS.get(form.meaning) or _KINDS.get(form.kind):
            return simple
        match form.kind:
            case "enum":
                return Literal[form.symbols]
            case "array":
                return list[self._annotation(form.item)]  # type: ignore[misc]
            case "map":
                return dict[str, self._annotation(form.item)]  # type: ignore[misc]
            case "record":
                return self._record(form)
            case "union" if form.branches:
                members = list(dict.fromkeys(map(self._annotation, form.branches)))
                if len(members) > 1 and any(each.kind != "record" for each in form.branches):
                    raise Misfit("a union is one type and null, or several records")
                return reduce(or_, [*members, None] if len(form.parts) > len(form.branches) else members)
        raise Misfit("it is always null")

    def _record(self, form: Form) -> type:
        if form not in self._made:
            self._made[form] = None
            self._made[form] = record(form.name)(self.plain(form, list(form.fields)))
        if (made := self._made[form]) is None:
            raise Misfit(f"{form.name} contains itself")
        return made


def _default(annotation: Any, form: Form, given: Any) -> Any:
    if given is None:
        return None
    format = ConfluentAvro(time_zone="UTC")
    convert = converter(field_type(annotation), form.branches[0], format, Place("", ""))
    value = convert(_decoded(form, given))
    # msgspec refuses to share a list or a dict between rows, unless it is empty.
    shared = isinstance(value, list | dict) and value
    return msgspec.field(default_factory=partial(deepcopy, value)) if shared else value


def _decoded(form: Form, given: Any) -> Any:
    """A default as the codec would have read it. In a schema, bytes are text with a character for each."""
    form = next(iter(form.branches), form)
    if isinstance(given, str) and form.kind in ("bytes", "fixed"):
        return given.encode("latin-1", "replace")
    if isinstance(given, list):
        return [_decoded(form.item, item) for item in given]
    if isinstance(given, dict):
        return {key: _decoded(form.fields.get(key, form.item), item) for key, item in given.items()}
    return given
