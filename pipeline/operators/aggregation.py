"""The second half of an aggregate: adds partials to stored groups, and emits each group's net change.

Two cursors move through the slots. Groups before `shown_to` are visible, and groups before `freed_to` are
gone. Each moves a bounded way in one commit, so a window of a million groups cannot outlast a transaction.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain, compress, islice
from operator import itemgetter
from typing import Any

import msgspec

from pipeline.changelog.halves import DERIVED, Halves
from pipeline.changelog.tables import BEGINNING, END, GROUPS, key_time, time_key
from pipeline.durations import from_micros
from pipeline.metrics import Tally
from pipeline.operators.context import Context, Origin, Progress
from pipeline.operators.exact import is_wide, widen
from pipeline.operators.groups import KEY_AT, Delta, Groups, load_group
from pipeline.operators.layout import Group
from pipeline.operators.letters import DeadLetter, describe
from pipeline.operators.partials import Folder, Grouping
from pipeline.operators.sessions import Sessions
from pipeline.operators.shuffle import Parcel, Receiver
from pipeline.operators.step import pack_checked
from pipeline.operators.windows import Session
from pipeline.records.columns import moments
from pipeline.records.rows import RowCodec
from pipeline.records.scalars import DecodeError
from pipeline.state.store import StateError, prefix_end

MOST_A_COMMIT = 50_000


class _Note(msgspec.Struct, array_like=True):
    horizon: int = BEGINNING
    shown_to: bytes = GROUPS
    freed_to: bytes = GROUPS


def _slots_through(time: int) -> bytes:
    """The first slot whose window ends after `time`."""
    return prefix_end(GROUPS) if time >= END else GROUPS + time_key(time + 1)


def _end(slot: bytes) -> int:
    return key_time(slot[len(GROUPS) : KEY_AT])


class Aggregation(Receiver):
    """Heeds a horizon only if the plan says that it `frees`.

    Marks can carry one that does not bind these rows: that of another time field, or of the limited side of
    a union while the other side is idle.
    """

    def __init__(self, name: str, context: Context, grouping: Grouping, frees: bool) -> None:
        super().__init__(name, context)
        self._frees = frees
        self._grouping, self._folder = grouping, Folder(grouping)
        self._input, self._output = context.codec(grouping.input), context.codec(grouping.output)
        window, store = grouping.window, context.store
        self._groups = (
            Sessions(grouping, store, window._gap) if isinstance(window, Session) else Groups(grouping, store)
        )
        self._note = self.load_note(_Note)
        self._pending: dict[tuple[bytes, int], Delta] = {}
        self._revisit: list[bytes] = []

    def receive(self, parcel: Parcel, origin: int) -> None:
        self._add(parcel.partials, origin)
        if parcel.rows:
            halves = Halves(self._input.unpack_many(parcel.rows), parcel.weights, [origin] * len(parcel.rows))
            self._fold(halves, [Origin(parcel.topic, parcel.partition, offset) for offset in parcel.offsets])

    def push(self, halves: Halves) -> None:
        self._fold(halves, [self.context.origin(origin) for origin in halves.origins])

    def _fold(self, halves: Halves, origins: Sequence[Origin]) -> None:
        """Take whole rows, whose sender could not be sure that their windows were still held."""
        origin_of = dict(zip(map(id, halves.rows), origins, strict=True))
        for measured, taken in self.attempt(self._folder.measure, halves):
            late = [self._groups.is_behind(pane, self._note.horizon) for pane in measured.panes]
            for row, weight in compress(zip(taken.rows, taken.weights, strict=True), late):
                self._send_late(origin_of[id(row)], row, weight)
            self._folder.add(measured, [0 if out else w for w, out in zip(taken.weights, late, strict=True)])

    def _add(self, partials: list[Any], origin: int) -> None:
        pending, horizon = self._pending, self._note.horizon
        if is_wide(chain.from_iterable(map(itemgetter(2), partials))):
            partials = [(key, pane, widen(totals), values) for key, pane, totals, values in partials]
        for key, pane, totals, values in partials:
            if pane < horizon and self._groups.is_behind(pane, horizon):
                group = {"group": repr(self._grouping.by.codec.decode(key)), "from": from_micros(pane)}
                self._send_late(self.context.origin(origin), msgspec.json.encode(group).decode(), totals[0])
            elif (held := pending.setdefault((key, pane), delta := Delta(totals, values))) is not delta:
                held.add(delta)

    def _send_late(self, origin: Origin, row: Any, weight: int) -> None:
        reason = "its window had been freed: its partition was idle, or a function moved the row back in time"
        self.context.send_late(self.name, origin, row, weight, reason)

    def redrive(self, letter: DeadLetter, codec: RowCodec) -> None:
        if letter.weight:
            super().redrive(letter, codec)
        elif self.context.mailbox.close(letter):
            self._revisit.append(letter.value or b"")

    def renew(self, key: bytes, value: bytes) -> None:
        group = load_group(value)
        group.shown = group.shown and self._output.current(group.shown)
        self._groups.save({key: group})

    def flush(self, progress: Progress) -> Progress:
        note, emit, store = self._note, self._grouping.emit, self.context.store
        self._add(self._folder.take(), DERIVED)
        groups = self._groups.apply(self._pending) if self._pending else {}
        self._pending = {}
        due = [(slot, found) for slot, found in store.get_many(self._revisit).items() if found]
        self._revisit = []

        if self._frees:
            note.horizon = END if progress.watermark == END else max(note.horizon, progress.horizon)
        reached = note.horizon if emit == "final" else max(progress.watermark, note.horizon)
        if emit == "updates":
            note.shown_to = _slots_through(END)
        else:
            note.shown_to, entries = self._advance(note.shown_to, _slots_through(reached))
            due += entries
            if note.shown_to < _slots_through(reached):
                reached = _end(note.shown_to) - 1
        groups |= {slot: load_group(stored) for slot, stored in due if slot not in groups}
        self._show(groups)
        self._groups.save(groups)

        if note.horizon > BEGINNING:
            note.freed_to, entries = self._advance(
                note.freed_to, min(_slots_through(note.horizon), note.shown_to)
            )
            for slot, stored in entries:
                self._groups.free(slot, load_group(stored))
            if isinstance(self._groups, Sessions) and self._groups.free_strays(note.horizon, MOST_A_COMMIT):
                self.context.busy = True
        self.context.count(Tally.UNMATCHED_RETRACTIONS, self.name, self._groups.unmatched)
        self._groups.unmatched = 0
        self.save_note(note)
        return Progress(reached, min(note.horizon, reached), progress.idle)

    def _advance(self, cursor: bytes, target: bytes) -> tuple[bytes, list[tuple[bytes, bytes]]]:
        entries = list(islice(self.context.store.scan(cursor, target), MOST_A_COMMIT + 1))
        if len(entries) > MOST_A_COMMIT:
            self.context.busy = True
            return entries.pop()[0], entries
        return max(cursor, target), entries

    def _show(self, groups: dict[bytes, Group]) -> None:
        """Emit the difference between the rows that the groups showed and those that they show now."""
        shown_to = self._note.shown_to
        visible = {slot: group for slot, group in groups.items() if group.totals[0] > 0 and slot < shown_to}
        rendered = self._render_those_that_can(visible) if visible else {}
        gone, self._groups.withdrawn = self._groups.withdrawn, []
        new, current = [], self._output.prefix
        for slot, group in groups.items():
            row, packed = rendered.get(slot, (None, None))
            if packed != group.shown:
                if group.shown is not None:
                    if not group.shown.startswith(current) and packed == self._output.current(group.shown):
                        group.shown = packed
                        continue
                    gone.append(group.shown)
                if packed is not None:
                    new.append(row)
                group.shown = packed
        self.emit(Halves.derived(self._output.unpack_many(gone) + new, [-1] * len(gone) + [1] * len(new)))

    def _render_those_that_can(self, groups: dict[bytes, Group]) -> dict[bytes, tuple[Any, bytes]]:
        try:
            rendered = self._render(groups)
        except (StateError, DecodeError):
            raise
        except Exception as error:
            if len(groups) == 1:
                [slot] = groups
                group = f"the result of group {self._grouping.by.codec.decode(slot[KEY_AT:])!r}"[:1_000]
                self.context.failed(
                    self.name, DERIVED, f"{describe(error)} (in {group})", kind="half", value=slot
                )
                return {}
        else:
            self.context.succeeded(self.name)
            return rendered
        alone = (self._render_those_that_can({slot: group}) for slot, group in groups.items())
        return {slot: shown for one in alone for slot, shown in one.items()}

    def _render(self, groups: dict[bytes, Group]) -> dict[bytes, tuple[Any, bytes]]:
        grouping, store = self._grouping, self.context.store
        columns = dict(
            zip(grouping.by.fields, grouping.by.columns([s[KEY_AT:] for s in groups]), strict=True)
        )
        if grouping.window is not None:
            columns["window_start"] = moments([group.start for group in groups.values()])
            columns["window_end"] = moments(
                map(cache(key_time), [slot[len(GROUPS) : KEY_AT] for slot in groups])
            )
        for name, column in grouping.columns.items():
            result = column.result
            columns[name] = [result(group, store) for group in groups.values()]
        rows = grouping.output.build([columns[field] for field in grouping.output.fields])
        return dict(zip(groups, zip(rows, pack_checked(self._output, rows), strict=True), strict=True))
