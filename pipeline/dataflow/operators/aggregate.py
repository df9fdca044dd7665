"""aggregate: adds partials to stored groups, and emits each group's net change.

A group's slot is a timer for its window's end. Two cursors move through the slots: groups before one are
visible, and groups before the other are gone.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from operator import and_, attrgetter
from typing import Any, ClassVar

import msgspec

from pipeline.data.batch import DERIVED, Batch
from pipeline.data.rows import RowCodec
from pipeline.data.scalars import DecodeError
from pipeline.data.vectors import Vector, numbers_as_times
from pipeline.dataflow.aggregates.combiner import Adder, PartialExchange
from pipeline.dataflow.aggregates.functions import Aggregate, First, Last
from pipeline.dataflow.aggregates.grouping import Emit, Grouping, plan_grouping
from pipeline.dataflow.aggregates.groups import Groups, load_group, load_groups
from pipeline.dataflow.aggregates.layout import Group
from pipeline.dataflow.aggregates.leaders import Leaders
from pipeline.dataflow.aggregates.panes import Panes, keeps_panes
from pipeline.dataflow.aggregates.partials import Partials, Sums, backlog_of_partials
from pipeline.dataflow.aggregates.sessions import Sessions
from pipeline.dataflow.aggregates.windows import Session, Window
from pipeline.dataflow.budget import LONGEST_SLICE, Budget
from pipeline.dataflow.context import Context, Origin, PartitionHalted, Progress, least
from pipeline.dataflow.deployment import Names
from pipeline.dataflow.letters import DeadLetter, describe
from pipeline.dataflow.node import Catalog, Node, Pin, Requirement, StateTable
from pipeline.dataflow.operator import Operator
from pipeline.dataflow.properties import typed
from pipeline.dataflow.state.store import StateError
from pipeline.dataflow.state.tables import BEGINNING, EDGES, END, GROUPS, INSTANTS, OPERATORS, RUNNING, VALUES
from pipeline.dataflow.state.timers import KEY_AT, Timers, time_of
from pipeline.durations import from_micros
from pipeline.metrics import CounterMetric

_ONLY_WINNERS = OPERATORS + b"/winners"  # a mark: losing values have been forgotten
_START = attrgetter("start")


@dataclass(frozen=True, eq=False)
class AggregateNode(Node):
    grouping: Grouping
    aggregates: Mapping[str, Aggregate]

    kind = "aggregate"
    unordered: ClassVar = {"aggregates": "columns"}

    @classmethod
    def of(
        cls,
        name: str,
        type_name: str,
        input: Node,
        by: str | Sequence[str],
        window: Window | None,
        emit: Emit,
        into: type | None,
        aggregates: Mapping[str, Aggregate],
        leaders: Leaders | None = None,
    ) -> "AggregateNode":
        made, grouping = plan_grouping(
            name, type_name, input.properties, by, window, emit, into, aggregates, leaders
        )
        return cls(name, (input,), made, grouping, aggregates)

    def with_compact_state(self) -> Node:
        grouping, multisets = self.grouping, self.grouping.layout.multisets
        if not multisets or isinstance(grouping.window, Session) or any(each.terms for each in multisets):
            return self
        return replace(self, compact=True, grouping=replace(grouping, compact=True))

    def requirements(self) -> Sequence[Requirement]:
        grouping = self.grouping
        waits = grouping.emit != "updates" or grouping.frees
        return [
            Requirement(
                exchange=PartialExchange(grouping),
                clustered_by=grouping.by.fields,
                watermark="waits" if waits else "passes",
            )
        ]

    def tables(self) -> Sequence[StateTable]:
        grouping = self.grouping
        each = "each group" if grouping.window is None else "each group in each window"

        def unless_freed(grows: str) -> str | None:
            return None if grouping.frees else grows

        grows = "windows" if grouping.window else "groups" if grouping.by.fields else ""
        shown = StateTable(
            GROUPS,
            f"the totals of {each}",
            unless_freed(grows) or None,
            self.type,
            lambda v: load_group(v).shown,
        )
        values = StateTable(VALUES, f"the distinct values of {each}", unless_freed("values"))
        instants = StateTable(INSTANTS, "the totals of each instant in a session", unless_freed("rows"))
        panes = [
            StateTable(EDGES, "the changes to windows that are yet to be shown", None),
            StateTable(RUNNING, "the running totals of each group", None),
        ]
        return [
            shown,
            *panes * keeps_panes(grouping),
            *[values] * (len(grouping.layout.multisets) > len(grouping.only_winners)),
            *[instants] * isinstance(grouping.window, Session),
        ]

    def signature(self, names: Names) -> Mapping[str, Any]:
        grouping = self.grouping
        facts: dict[str, Any] = {
            "by": typed(grouping.input, grouping.by.fields),
            "window": grouping.window,
            "emit": grouping.leaders or grouping.emit,
            "columns": self.aggregates,
            "rows": self.type.name,
            "reads": typed(grouping.input, grouping.layout.read_fields),
        }
        if grouping.layout.schemas:
            facts["nested values"] = grouping.layout.schemas
        timed = {"time": grouping.time and grouping.time.field, "lateness limit": grouping.frees}
        return facts if grouping.window is None else facts | timed

    def pins(self) -> Iterable[Pin]:
        grouping, use = self.grouping, f"aggregated in {self.name!r}"
        yield Pin(grouping.input, [*grouping.by.fields, *grouping.layout.read_fields], use)
        ordered = any(isinstance(each, First | Last) for each in self.aggregates.values())
        if grouping.time and (grouping.window or ordered):
            yield Pin(grouping.input, [grouping.time.field], use)
        yield Pin(self.type, self.type.fields, f"computed by {self.name!r}")

    def reads(self, wanted: frozenset[str]) -> Sequence[frozenset[str] | None]:
        grouping = self.grouping
        fields = frozenset([*grouping.by.fields, *grouping.layout.read_fields])
        return [None if grouping.layout.reads_rows else fields]

    def code(self) -> Mapping[str, Sequence[object]]:
        return {f"/{column}": code for column, each in self.aggregates.items() if (code := each._code())}

    @property
    def lists_from(self) -> Sequence[bytes]:
        return () if self.grouping.frees else [GROUPS]

    def register(self, catalog: Catalog) -> None:
        if self.grouping.window is not None:
            catalog.windows.append(self)

    def build(self, context: Context) -> Operator:
        return Aggregation(context, self.grouping)


class _State(msgspec.Struct, array_like=True):
    horizon: int = BEGINNING
    shown_to: bytes = GROUPS
    freed_to: bytes = GROUPS


class Aggregation(Operator):
    """Heeds a horizon only if its grouping `frees`.

    Marks can carry one that does not bind these rows: that of another time field, or of the limited side of
    a union while the other side is idle.
    """

    def __init__(self, context: Context, grouping: Grouping) -> None:
        super().__init__(context)
        self._grouping, self._adder, self._output = grouping, Adder(grouping), context.codec(grouping.output)
        window, store = grouping.window, context.store
        self._groups = (
            Sessions(grouping, store, window._gap) if isinstance(window, Session) else Groups(grouping, store)
        )
        self._state = state = context.load(_State)
        self._showing = Timers(store, GROUPS, state.shown_to)
        self._freeing = Timers(store, GROUPS, state.freed_to)
        if grouping.emit == "updates":
            self._showing.cursor = self._showing.after(END)
        self._pending = Sums(grouping.layout.width, grouping.values_a_row)
        self._by_pane = backlog_of_partials(store, context.name, as_maps=not grouping.compact)
        self._by_slot = backlog_of_partials(store, f"{context.name}/slots", as_maps=not grouping.compact)
        self._panes = None
        if keeps_panes(grouping):
            self._panes, self.format = Panes(context.part("panes"), grouping, state.shown_to), 2
        self._revisit: list[bytes] = []
        self._unfinished = False
        self._forgot = store.get(_ONLY_WINNERS) is not None

    @property
    def held(self) -> int:
        return len(self._pending) + len(self._adder)

    @property
    def more(self) -> bool:
        return self._unfinished or self._behind

    @property
    def _behind(self) -> bool:
        """Whether there are changes that have yet to reach their groups."""
        return bool(self._by_pane or self._by_slot or (self._panes and self._panes.more))

    def process(self, port: int, batch: Batch | Partials) -> None:
        if isinstance(batch, Partials):
            self._add(batch, 0)
            return
        # Whole rows come from the same task, or from a writer that could not be sure of their windows.
        horizon, source = self._state.horizon, self.context.input.source
        for measured, taken in self.attempt(self._adder.measure, batch):
            weights = taken.weights
            if self._grouping.frees and min(measured.panes) < horizon:
                late = [self._groups.is_behind(pane, horizon) for pane in measured.panes]
                for row, weight, origin in compress(
                    zip(taken.rows, weights, taken.origins, strict=True), late
                ):
                    self._send_late(source(origin), row, weight)
                weights = [0 if out else weight for weight, out in zip(weights, late, strict=True)]
            self._adder.add(measured, weights)

    def _add(self, partials: Partials, origin: int) -> None:
        horizon = self._state.horizon
        if min(partials.panes, default=horizon) < horizon:
            timely = []
            for at, (key, pane) in enumerate(zip(partials.keys, partials.panes, strict=True)):
                if self._groups.is_behind(pane, horizon):
                    group = {"group": repr(self._grouping.by.codec.decode(key)), "from": from_micros(pane)}
                    text = msgspec.json.encode(group).decode()
                    self._send_late(self.context.input.origin(origin), text, partials.totals[0][at])
                else:
                    timely.append(at)
            partials = partials.pick(timely)
        self._pending.add(partials)

    def _send_late(self, origin: Origin, row: Any, weight: int) -> None:
        reason = "its window had been freed: its partition was idle, or a function moved the row back in time"
        self.context.send_late(origin, row, weight, reason)

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        if letter.weight:
            super().redrive(letter, codec)
        elif self.context.letters.close(letter):
            self._revisit.append(letter.value or b"")

    def listing(self, cursor: bytes, count: int) -> tuple[Batch, bytes | None]:
        entries, following = self.context.store.page(GROUPS, cursor, count)
        shown = [row for _, group in entries if (row := load_group(group).shown) is not None]
        return Batch.unpacked(self._output, shown, [1] * len(shown)), following

    def migrate(self, key: bytes, value: bytes) -> None:
        group = load_group(value)
        group.shown = group.shown and self._output.current(group.shown)
        self._groups.save({key: group})

    def flush(self, inputs: Sequence[Progress], budget: Budget) -> Progress:
        progress, state = least(inputs), self._state
        if self._forgot != self._grouping.forgets:
            self._note_forgetting()
        self._apply(budget)
        if revisited := self.context.store.get_many(self._revisit):
            self._show({slot: load_group(found) for slot, found in revisited.items() if found}, budget)
            self._revisit = []
        # Time moves only once every change that came before its mark has been applied.
        if not self._behind:
            if self._grouping.frees:
                state.horizon = END if progress.watermark == END else max(state.horizon, progress.horizon)
            reached = (
                state.horizon if self._grouping.emit == "final" else max(progress.watermark, state.horizon)
            )
            self._unfinished = self._pass_time(reached, budget)
            progress = Progress(reached, min(state.horizon, reached), progress.idle)
        self.context.count(CounterMetric.UNMATCHED_RETRACTIONS, self._groups.unmatched)
        self._groups.unmatched = 0
        state.shown_to, state.freed_to = self._showing.cursor, self._freeing.cursor
        self.context.save(state)
        self._by_pane.save()
        self._by_slot.save()
        if self._panes:
            self._panes.save()
        return progress

    def _note_forgetting(self) -> None:
        """The stored plan cannot guard this: the first release's has no such fact, and must stay the same."""
        if self._forgot:
            raise PartitionHalted(
                self.context.input.origin(DERIVED),
                f"step {self.context.name!r} has kept only its least and greatest values or times, since its "
                "rows could not be retracted, and now they can. Go back to the old code, or rebuild with "
                "`pipeline deploy --rebuild`.",
            )
        self.context.store.put(_ONLY_WINNERS, b"")
        self._forgot = True

    def _apply(self, budget: Budget) -> None:
        if self._adder:
            self._add(self._adder.take(), DERIVED)
        if self._pending:
            (self._panes.waiting if self._panes else self._by_pane).append(self._pending.total())
            self._pending = Sums(self._grouping.layout.width, self._grouping.values_a_row)
        while budget.left and self._behind:
            if self._panes:
                self._groups.opened_to = self._panes.opened_to
                if not (self._by_slot or self._by_pane):
                    self._panes.work(self._by_pane, self._by_slot, budget)
            if self._by_pane and not self._by_slot:
                self._by_slot.append(self._groups.spread(self._by_pane, budget))
            for taken in self._by_slot.slices(budget):
                partials = self._fitted(taken, max(budget.limit, LONGEST_SLICE))
                changed = partials.entries - len(partials)
                budget.spend(changed // self._grouping.values_a_row + len(partials) - len(taken))
                self._show(self._groups.apply(partials, self._by_slot, budget), budget)

    def _fitted(self, partials: Partials, most: int) -> Partials:
        """Put back what would write over `most` entries. Values count for less than that as they are read."""
        while partials.entries * self._groups.values.entries_a_value > most and (halves := partials.halves()):
            partials, rest = halves
            self._by_slot.put_back(rest)
        return partials

    def _show_until(self, time: int, budget: Budget) -> bool:
        """Returns whether it got there."""
        for entries in self._showing.due(self._showing.after(time), budget):
            slots, stored = zip(*entries, strict=True)
            self._show(dict(zip(slots, load_groups(stored), strict=True)), budget)
        return not self._showing.more

    def _pass_time(self, reached: int, budget: Budget) -> bool:
        """Open, show and free the windows that are due. Returns whether any are left."""
        showing, freeing, horizon, panes = self._showing, self._freeing, self._state.horizon, self._panes
        while panes and self._show_until(min(panes.opened_to, reached), budget):
            if not panes.open_next(reached, self._by_slot, budget):
                break
            self._apply(budget)
            if self._behind:
                return True
        if panes and showing.more:
            return True
        self._show_until(reached, budget)
        if horizon == BEGINNING:
            return showing.more
        for entries in freeing.due(min(freeing.after(horizon), showing.cursor), budget):
            slots, stored = zip(*entries, strict=True)
            for slot, group in zip(slots, load_groups(stored), strict=True):
                if not self._groups.free(slot, group, budget):
                    freeing.cursor = slot
                    return True
        return self._groups.free_unmatched(horizon, budget) or showing.more or freeing.more

    def _show(self, groups: dict[bytes, Group], budget: Budget) -> None:
        """Emit the difference between the rows that the groups showed and show now, and save the groups."""
        shown_to, slots, held = self._showing.cursor, list(groups), list(groups.values())
        visible = [group.totals[0] > 0 and slot < shown_to for slot, group in groups.items()]
        if leaders := self._grouping.leaders:
            counts = self._grouping.columns[leaders.column].results(held, self._groups.values.read)
            visible = list(map(and_, visible, leaders.among(self._grouping.by, slots, counts)))
        rows: Sequence[bytes | None]
        if all(visible):
            rows = self._render_those_that_can(slots, held)
        else:
            some = iter(
                self._render_those_that_can(list(compress(slots, visible)), list(compress(held, visible)))
            )
            rows = [next(some) if each else None for each in visible]
        gone, self._groups.withdrawn = self._groups.withdrawn, []
        new, current = [], self._output.prefix
        for group, row in zip(held, rows, strict=True):
            if row != (shown := group.shown):
                group.shown = row
                if shown is not None:
                    if not shown.startswith(current) and row == self._output.current(shown):
                        continue
                    gone.append(shown)
                if row is not None:
                    new.append(row)
        budget.spend(size=sum(map(len, new)))
        self.emit(Batch.unpacked(self._output, gone + new, [-1] * len(gone) + [1] * len(new)))
        self._groups.save(groups)

    def _render_those_that_can(self, slots: list[bytes], groups: list[Group]) -> Sequence[bytes | None]:
        """Each group's row, packed, or None for one that became a dead letter."""
        if not slots:
            return []
        try:
            rows = self._render(slots, groups)
        except (StateError, DecodeError):
            raise
        except Exception as error:
            if len(slots) == 1:
                group = f"the result of group {self._grouping.by.codec.decode(slots[0][KEY_AT:])!r}"[:1_000]
                self.context.failed(DERIVED, f"{describe(error)} (in {group})", kind="half", value=slots[0])
                return [None]
        else:
            self.context.succeeded()
            return rows
        return [
            self._render_those_that_can([slot], [one])[0] for slot, one in zip(slots, groups, strict=True)
        ]

    def _render(self, slots: list[bytes], groups: list[Group]) -> list[bytes]:
        grouping = self._grouping
        keys = grouping.by.columns([slot[KEY_AT:] for slot in slots])
        columns: dict[str, Vector] = dict(zip(grouping.by.fields, map(list, keys), strict=True))
        if grouping.window is not None:
            heads = [slot[:KEY_AT] for slot in slots]
            ends = {head: time_of(head) for head in set(heads)}
            columns["window_start"] = numbers_as_times(map(_START, groups))
            columns["window_end"] = numbers_as_times(map(ends.__getitem__, heads))
        for name, column in grouping.columns.items():
            columns[name] = column.results(groups, self._groups.values.read)
        return Batch.of(grouping.output, columns, [1] * len(slots)).pack(self._output)
