"""Works out the rows that an aggregate emits, and refuses one that cannot work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from pipeline.data.types import FieldType, RecordType, derive, record_type
from pipeline.dataflow.aggregates.functions import Aggregate, Count, CountDistinct
from pipeline.dataflow.aggregates.layout import Column, Layout
from pipeline.dataflow.aggregates.leaders import Leaders
from pipeline.dataflow.aggregates.windows import Session, Window
from pipeline.dataflow.over.functions import Neighbour
from pipeline.dataflow.properties import EventTime, Key, Order, Properties, key_fields
from pipeline.errors import DefinitionError, suggest

Emit: TypeAlias = Literal["updates", "after_watermark", "final"]

_BOUNDS = {"window_start": FieldType("datetime"), "window_end": FieldType("datetime")}


@dataclass(frozen=True)
class Grouping:
    """Everything that an aggregate and its combiner need to know."""

    input: RecordType
    time: EventTime | None
    by: Key
    window: Window | None
    emit: Emit
    frees: bool  # its windows fall behind a horizon
    layout: Layout
    columns: dict[str, Column]
    output: RecordType
    only_winners: frozenset[int]
    """The multisets that keep just their least and greatest values, since nothing can be taken from them."""
    only_ends: bool
    """Whether its sessions leave out instants that lie between others, since none can be taken away."""
    leaders: Leaders | None
    """If it may hide the groups that a top would not take."""
    compact: bool = False
    """Whether its multisets are stored in blocks, which the first release could not read."""

    @property
    def values_a_row(self) -> int:
        """How many changed values count as one row of a budget. In a block they cost little."""
        return 10 if self.compact else 1

    @property
    def forgets(self) -> bool:
        return bool(self.only_winners) or self.only_ends


def _check_emit(what: str, input: Properties, window: Window | None, emit: Emit) -> None:
    if emit not in get_args(Emit):
        raise DefinitionError(f"{what} has emit={emit!r}. {suggest(str(emit), get_args(Emit))}")
    if window is not None and not isinstance(window, Window):
        raise DefinitionError(f'{what} has window={window!r}. Give a window, such as Tumbling("1h").')
    if window is not None:
        input.require_time(f"The window of {what[0].lower()}{what[1:]}", clocked=emit != "updates")
    elif emit != "updates":
        raise DefinitionError(f"{what} has emit={emit!r} and no window to wait for. Add `window=`.")
    if emit == "final" and not input.limited:
        raise DefinitionError(
            f'{what} has emit="final", but its input has no lateness limit, so no result is ever final. Put '
            "`limit_lateness(...)` after the source. A join, unless it has `within`, removes the limit. So "
            "do `top`, `last`, `per_key`, `process`, a change of time field, and a union with an unlimited "
            "stream."
        )


def check_aggregate(what: str, column: str, aggregate: object, options: Sequence[str]) -> None:
    """`options` are the step's own keywords, one of which the column's name may be a slip for."""
    if isinstance(aggregate, Neighbour):
        raise DefinitionError(f"{what} has {column}={aggregate!r}, which needs rows in an order. Use `over`.")
    if not isinstance(aggregate, Aggregate):
        advice = suggest(column, options)
        raise DefinitionError(
            f"{what} has {column}={aggregate!r}, which is not an aggregate such as Count() or "
            f'Sum("amount").{" " + advice if advice.startswith("Did") else ""}'
        )


def _fit(what: str, into: RecordType, made: dict[str, FieldType]) -> None:
    for name in made:
        if name not in _BOUNDS:
            into.field(name, f"{what} makes it")
    for name, wanted in into.fields.items():
        if name not in made:
            raise DefinitionError(f"{what} does not make {into.name}.{name}. {suggest(name, made)}")
        if wanted.kind != made[name].kind or wanted.scale < made[name].scale:
            raise DefinitionError(f"{what} makes {name} as {made[name]}, but {into.name} has it as {wanted}.")


def plan_grouping(
    name: str,
    type_name: str,
    input: Properties,
    by: str | Sequence[str],
    window: Window | None,
    emit: Emit,
    into: type | None,
    aggregates: Mapping[str, Aggregate],
    leaders: Leaders | None,
) -> tuple[Properties, Grouping]:
    what = f"Aggregate {name!r}"
    fields = key_fields(input.type, by, f"`by` of aggregate {name!r}")
    _check_emit(what, input, window, emit)
    if not (fields or window or aggregates):
        raise DefinitionError(f"{what} has no columns. Add one, such as `rows=Count()`.")
    made = {field: input.type.fields[field] for field in fields}
    if window is not None:
        if clash := made.keys() & _BOUNDS.keys():
            raise DefinitionError(
                f"{what} groups by {min(clash)}, which its own window sets. Rename it with `map`."
            )
        made |= _BOUNDS
    layout, columns = Layout(input.type, input.time and input.time.field), {}
    for column, aggregate in aggregates.items():
        check_aggregate(what, column, aggregate, ("by", "window", "emit", "into", "params"))
        if column in made:
            raise DefinitionError(f"{what} has two columns named {column!r}. Rename one.")
        columns[column] = aggregate._bind_as(layout, f"{type_name}_{column}")
        made[column] = columns[column].type

    group_key = (*fields, "window_start") if window else fields
    # The input's version, since the types of the `by` fields are the input's.
    derived = (
        derive(type_name, made, version=input.type.version, primary_key=group_key) if into is None else None
    )
    output = derived or record_type(into)
    _fit(what, output, made)
    key = output.primary_key or (group_key if set(group_key) <= output.fields.keys() else None)
    order = Order.ORDERED if key is not None and set(group_key) <= set(key) else Order.SCATTERED
    by_window = window is not None and "window_end" in output.fields and output.time in (None, "window_end")
    time = EventTime("window_end", 1) if by_window else EventTime(output.time) if output.time else None
    properties = Properties(
        type=output,
        time=time,
        key=key,
        order=order,
        append_only=emit == "final",
        clocked=input.clocked,
        limited=input.limited and by_window,
        preserved=frozenset(fields).intersection(output.fields),
    )
    frees = window is not None and input.limited
    sessions = isinstance(window, Session)
    forgets = input.append_only and not sessions  # a merge takes values from a session
    winners = frozenset(each.index for each in layout.multisets if forgets and "all" not in each.uses)
    only_ends = sessions and input.append_only and not frees  # under a limit, each instant may be late
    grows = forgets and all(isinstance(each, Count | CountDistinct) for each in aggregates.values())
    by_key = Key(input.type, fields)
    return properties, Grouping(
        input.type,
        input.time,
        by_key,
        window,
        emit,
        frees,
        layout,
        columns,
        output,
        winners,
        only_ends,
        leaders if grows else None,
    )
