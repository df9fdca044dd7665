"""Follows one projection's topic into its table, in a consumer group of its own.

The database is the only record of the position. After any trouble the feed stops reading, which bounds its
memory, stays a member of its group, and starts again from whatever position the database then holds.
"""

import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pipeline.backoff import Backoff
from pipeline.data.messages import Message, RecordBatch
from pipeline.data.types import record_type
from pipeline.dataflow.epochs.marks import CUT_KEY
from pipeline.dataflow.letters import DeadLetter, row_json, safe_text
from pipeline.dataflow.reports import Reports
from pipeline.durations import SECOND
from pipeline.errors import BrokerError, PipelineError
from pipeline.kafka.failures import Denied
from pipeline.kafka.membership import Membership
from pipeline.kafka.reader import Reader
from pipeline.metrics import CounterMetric, GaugeMetric, Metrics
from pipeline.notify.announcing import letter_written
from pipeline.plan.planner import Projection
from pipeline.runtime.deploy import RuntimeContext
from pipeline.runtime.engine import wall_clock
from pipeline.runtime.generations import read_generations
from pipeline.runtime.slots import Slot
from pipeline.runtime.stored_plan import StoredPlan
from pipeline.sinks.contract import (
    Fenced,
    ForeignTable,
    Position,
    RowsRefused,
    Sink,
    SinkError,
    SinkUnavailable,
    Table,
)
from pipeline.sinks.layout import Outgrown
from pipeline.sinks.tables import Translation, is_private, latest, sink_of, table_of

BATCH_RECORDS = 20_000
CHECK_EVERY = 5.0
_REFRESH_AFTER = 3_600 * SECOND
_LONGEST_PAUSE = 5.0
_USUAL_FENCINGS = 8  # a rebalance can cause a few in a row

_log = logging.getLogger(__name__)


def deployed_table(runtime: RuntimeContext, projection: Projection) -> Table:
    return stored_table(runtime.stored, projection)


def stored_table(stored: StoredPlan, projection: Projection) -> Table:
    return table_of(projection, owner_of(stored, projection.topic))


def owner_of(stored: StoredPlan, topic: str) -> str:
    return f"{topic}@{stored.cluster}/{stored.every_topic[topic].id}"


def sink_letter(
    projection: Projection, partition: int, offset: int, key: bytes, row: object, reason: str
) -> DeadLetter:
    """Its id comes from its record's offset, so a repeat replaces it."""
    return DeadLetter(
        id=f"sink.{projection.name}:{partition}:{offset}",
        kind="sink",
        status="open",
        stage=f"sink.{projection.name}",
        step=projection.node.name,
        topic=projection.topic,
        partition=partition,
        offset=offset,
        error=safe_text(reason)[:4_000],
        key=key[:1_024],
        row=row_json(row)[:100_000],
        weight=1,
    )


class TableWriter:
    """Puts one projection's records into its table."""

    def __init__(self, runtime: RuntimeContext, metrics: Metrics, projection: Projection, sink: Sink) -> None:
        self._runtime, self._metrics, self.projection, self._sink = runtime, metrics, projection, sink
        self.name, self.table = f"sink.{projection.name}", deployed_table(runtime, projection)
        self._translation = Translation(self.table, runtime.deployment.history)
        self._reports, self._refused_run = Reports(runtime.deployment), 0
        self._example: DeadLetter | None = None

    def rebuild(self, why: str) -> dict[int, Position]:
        _log.warning("Table %s %s. Rebuilding it from %s.", self.table.name, why, self.projection.topic)
        self._sink.clear(self.table)
        return self._sink.open(self.table)

    def open(self) -> dict[int, Position]:
        try:
            stored = self._sink.open(self.table)
        except Outgrown:
            return self.rebuild(f"has the columns of a version before {self.table.type.version}")
        except ForeignTable:
            if not is_private(self.projection, self._runtime.settings):
                raise
            plan = self._runtime.plan
            generations = read_generations(self._runtime.cluster, plan)
            if not (plan.backfilling or generations.admits(plan)):
                raise  # the table is now its successor's
            return self.rebuild("in the state folder was filled by another run")
        oldest = wall_clock() - self._runtime.safe_for[self.projection.topic]
        if any(position.fresh_at < oldest for position in stored.values()):
            return self.rebuild("is so far behind that it may have missed deletes")
        return stored

    def write(
        self,
        batches: list[RecordBatch],
        expected: Mapping[int, Position | None],
        positions: Mapping[int, Position],
    ) -> None:
        """A row that the table refuses becomes a dead letter."""
        values = {each.key() or b"": each.value() for batch in batches for each in batch.messages}
        values.pop(CUT_KEY, None)
        refused_run = self._refused_run
        while True:
            writes = self._translation.writes(values)
            try:
                self._sink.write(self.table, writes, expected, positions)
                break
            except RowsRefused as refusal:
                keys = [key for key, value in values.items() if value is not None]
                messages = latest(message for batch in batches for message in batch.messages)
                refused_run = refused_run + len(keys) if len(refusal.reasons) == len(keys) else 0
                for index, reason in refusal.reasons.items():
                    letter = self._letter(batches, messages[keys[index]], writes.rows[index], reason)
                    if refused_run > self._runtime.settings.max_failures:
                        raise self._too_many(refused_run, letter) from None
                    self._dead_letter(letter)
                    values[keys[index]] = None  # the row that it replaces has been retracted all the same
        self._refused_run = 0 if writes.rows else refused_run
        self._metrics.add(CounterMetric.PROJECTED_ROWS, self.name, len(values))

    def _too_many(self, run: int, first: DeadLetter) -> SinkError:
        """The database's words may quote a row, so they go into a closed letter, and not into the log."""
        note = "It only shows why the sink paused. The row goes in by itself once the table takes it."
        fields = record_type(DeadLetter).as_dict(first)
        fields.update(id=f"{self.name}:paused", status="refused", note=note)
        example = DeadLetter(**fields)
        if example != self._example:
            self._append(example)
            self._example = example
        return SinkError(
            f"The table has refused {run} rows running. `pipeline dlq show TOPOLOGY {example.id}` gives its "
            "reason. Mend it, or raise --max-failures."
        )

    def _letter(self, batches: list[RecordBatch], message: Message, row: object, reason: str) -> DeadLetter:
        key = message.key() or b""
        place = key, message.offset()
        *_, number = (
            b.partition for b in batches if place in ((m.key() or b"", m.offset()) for m in b.messages)
        )
        return sink_letter(self.projection, number, message.offset(), key, row, reason)

    def _append(self, letter: DeadLetter) -> None:
        topic, partition, id, value = self._reports.letter(letter, wall_clock())
        self._runtime.cluster.append(topic, id, value, partition)

    def _dead_letter(self, letter: DeadLetter) -> None:
        """Written before the position moves."""
        self._append(letter)
        self._metrics.add(CounterMetric.DEAD_LETTERS, self.name)
        self._runtime.announce(letter_written(self._runtime.plan, letter))
        _log.warning("Table %s refused a row, which is now dead letter %s", self.table.name, letter.id)


class Follower(ABC):
    """How a feed waits out a trouble, and tells of it. It goes by the name of `projection`."""

    def __init__(self, metrics: Metrics, projection: Projection) -> None:
        self._metrics, self._projection = metrics, projection
        self.name, self.agents = f"sink.{projection.name}", ["write"]
        self._backoff, self._fenced_run = Backoff(0.1, _LONGEST_PAUSE), 0
        self._trouble = ""
        self._named: set[str] = set()
        self.needs_a_person: PipelineError | None = None

    def _pause_for(self, error: Exception) -> None:
        self._trouble = str(error) or type(error).__name__
        self._backoff.failed(self._trouble)
        # Two troubles may take turns, and a count or a duration in one may differ each time.
        if (kind := re.sub(r"\d+", "", self._trouble)) not in self._named:
            self._named.add(kind)
            level = logging.ERROR if self.needs_a_person else logging.WARNING
            trace = not isinstance(error, PipelineError)
            _log.log(level, "Projection %s is paused: %s", self._projection.name, error, exc_info=trace)
        self._metrics.set(GaugeMetric.HALTED, self.name, 0, 1)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a user's own sink may raise anything
            self._recover_from(error)

    def _recover_from(self, error: Exception) -> None:
        if not isinstance(error, Fenced):
            if isinstance(error, SinkError | Denied) and not isinstance(error, SinkUnavailable):
                self.needs_a_person = error
            self._pause_for(error)
        elif self._fenced_run < _USUAL_FENCINGS:
            self._fenced_run += 1
            self._backoff.failed("")
        else:
            advice = "This keeps happening. Stop whatever else writes to the table or its positions."
            self._pause_for(SinkUnavailable(f"{error} {advice}".strip()))
        self._metrics.add(CounterMetric.RECOVERIES, self.name)
        self._stop()

    @abstractmethod
    def _stop(self) -> None:
        """Read no more, and forget all that the database does not hold."""

    def _resumed(self) -> None:
        if self._trouble:
            _log.info("Projection %s has resumed", self._projection.name)
        self._trouble, self._fenced_run, self.needs_a_person = "", 0, None
        self._backoff.succeeded()
        self._named.clear()
        self._metrics.set(GaugeMetric.HALTED, self.name, 0, 0)


class Feed(Follower):
    def __init__(self, runtime: RuntimeContext, slot: Slot, metrics: Metrics, projection: Projection) -> None:
        super().__init__(metrics, projection)
        self._runtime, self._sink = runtime, sink_of(projection, runtime.settings)
        self._writer = TableWriter(runtime, metrics, projection, self._sink)
        # Of our partitions, while the table is open.
        self._positions: dict[int, Position | None] | None = None
        self._opened_at = 0
        self._active_at = self._checked_at = 0.0
        self._untried: set[int] = set()  # our partitions that have had no write since the table was opened
        try:
            self._writer.open()
        except SinkUnavailable as error:
            self._pause_for(error)
        self._membership = Membership(runtime.settings, projection.group, projection.topic, slot.id)
        self._reader = Reader(runtime.settings, projection.group)

    def not_ready(self) -> list[str]:
        return [f"{self.name}: {each}" for each in (self._trouble, self._membership.trouble) if each]

    def _stop(self) -> None:
        self._positions = None
        self._reader.stop()

    def poll(self) -> dict[str, list[RecordBatch]]:
        lost, owned = self._membership.poll(), {number for _, number in self._membership.owned}
        if self._positions is not None and (lost or owned != self._positions.keys()):
            self._stop()
        if self._positions is None and self._backoff.due:
            with self._contained():
                self._start(owned)
        try:
            batches = self._read()
        except Denied:
            raise
        except BrokerError as error:
            self._recover_from(error)
            return {}
        return {"write": batches} if batches and self._positions is not None else {}

    def _read(self) -> list[RecordBatch]:
        if self._positions:
            self._reader.doze(self._active_at)
        if batches := self._reader.read(BATCH_RECORDS, 0.05):
            self._active_at = time.monotonic()
        if self._reader.out_of_range:
            self._reader.out_of_range.clear()
            self._runtime.check_topics()
            with self._contained():
                self._writer.rebuild("has a position that its topic lacks")
                raise Fenced
        return batches

    def _start(self, owned: set[int]) -> None:
        stored = self._writer.open() if owned else {}
        self._positions, self._opened_at = {number: stored.get(number) for number in owned}, wall_clock()
        for number, position in self._positions.items():
            self._reader.start((self._projection.topic, number), (position and position.offset) or None)
        self._untried = set(owned)
        if not owned:
            self._resumed()

    def handle(self, batches: list[RecordBatch]) -> None:
        with self._contained():
            self._write(batches)

    def _write(self, batches: list[RecordBatch]) -> None:
        known, now = self._positions or {}, wall_clock()
        expected = {batch.partition: known[batch.partition] for batch in batches}
        positions = {}
        for batch in batches:
            before = known[batch.partition]
            fresh_at = now if batch.at_end else before.fresh_at if before else self._opened_at
            positions[batch.partition] = Position(batch.position, fresh_at)
        self._writer.write(batches, expected, positions)
        known |= positions
        # An idle partition's write succeeds whatever is wrong with the rows of another.
        self._untried -= positions.keys()
        if not self._untried:
            self._resumed()
        self._membership.announce({(self._projection.topic, n): at.offset for n, at in positions.items()})

    def settle(self) -> None:
        """While no records come, notice a table that was dropped, and show that ours is still current."""
        if not self._positions or time.monotonic() - self._checked_at < CHECK_EVERY:
            return
        self._checked_at = time.monotonic()
        with self._contained():
            stored, now = self._sink.positions(self._writer.table), wall_clock()
            if any(stored.get(number) != position for number, position in self._positions.items()):
                raise Fenced
            for position in self._positions.values():
                if position and now - max(position.fresh_at, self._opened_at) > _REFRESH_AFTER:
                    raise Fenced  # reopening reads to the end again, and stamps each partition

    def close(self, drain: bool) -> None:
        self._membership.close()
        self._reader.close()
        self._sink.close()
