"""Where a user's program starts."""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Concatenate, Literal, TypeVar, overload

from pipeline.data.captured import PostgresOutbox, PostgresTable
from pipeline.data.cells import cell_run
from pipeline.data.formats.choices import ConfluentAvro, Debezium, Format, Json
from pipeline.data.types import FieldType, RecordType, record_type
from pipeline.dataflow.node import Node
from pipeline.dataflow.operators.external_source import ExternalSourceNode
from pipeline.dataflow.operators.merge import MergeNode
from pipeline.dataflow.operators.source import SourceNode
from pipeline.dataflow.properties import EventTime, Order, Properties
from pipeline.dataflow.sources.clock import Timing
from pipeline.dataflow.sources.strategies import Append, Changelog, Ledger, Merge, Snapshot, Upsert
from pipeline.durations import Duration, duration_micros
from pipeline.errors import DefinitionError, suggest
from pipeline.expr.text import Params
from pipeline.plan.drawing import graph_svg
from pipeline.plan.graph import Graph, check_name
from pipeline.plan.handlers import Handlers, Rules
from pipeline.plan.rules import REUSE_SOURCE_KEY, enabled
from pipeline.plan.steps.base import TAKEN
from pipeline.plan.stream import Stream

if TYPE_CHECKING:
    from pipeline.data.events import Subscriber

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])


class Topology:
    """Sources, steps and outputs that are deployed together.

    `name` and `version` are in the name of every internal topic. A new version starts from nothing and
    reads its sources again. `disable_rules` keeps shuffles or columns that the planner would remove: any of
    "reuse_shuffle", "reuse_source_key" and "prune_columns". With "compact_state" among them, each row or
    value of a join or an aggregate has its own entry of state. A deployment keeps these until it is rebuilt.
    With "local_shuffle" among them, a shuffle goes through Kafka even between one worker's tasks.

    With `consistent`, every read of a SQL sink equals the batch query over one prefix of the input, and
    output topics and commands carry only the changes from one such state to the next.
    """

    def __init__(
        self,
        name: str,
        *,
        version: int = 1,
        disable_rules: str | Iterable[str] = (),
        consistent: bool = False,
    ) -> None:
        if type(consistent) is not bool:
            raise DefinitionError(f"`consistent` is True or False, not {consistent!r}.")
        if type(version) is not int or version < 1:
            raise DefinitionError(f"A topology's version is a whole number from 1, not {version!r}.")
        self.name, self.version = check_name(name, "a topology"), version
        self._graph, self._handlers = Graph(name), Handlers()
        self.consistent = consistent
        # A source's task does not go through every epoch, so it runs no step that could depend on that.
        self._rules = enabled(disable_rules) - ({REUSE_SOURCE_KEY} if consistent else set())

    def __repr__(self) -> str:
        return f"<topology {self.name} v{self.version}>"

    def _repr_svg_(self) -> str:
        return graph_svg(self._graph.nodes.values())

    def source(
        self,
        topic: str,
        type: type[T],
        *,
        merge: Merge | None = None,
        format: Json | ConfluentAvro | Debezium | None = None,
        time: str | None = None,
        start: Literal["earliest", "latest"] | datetime = "earliest",
        watermark_delay: Duration = "0s",
        idle_after: Duration | None = "1m",
        max_ahead: Duration = "1m",
        dedupe: Duration | None = None,
        external: bool = False,
        capture: PostgresTable | PostgresOutbox | None = None,
    ) -> Stream[T]:
        """The rows of a topic.

        merge: by default Upsert() if the type has a primary key, else Changelog().
        format: how the topic's values are written, if not in our envelope.
        time: the event-time field, if not the type's own.
        start: where the first run begins to read. A datetime is compared with Kafka's timestamps.
        watermark_delay: how far the watermark trails the highest event time seen.
        idle_after: how long a caught-up partition may be silent before it stops holding the watermark back.
        max_ahead: an event further than this ahead of its Kafka timestamp does not move the clock.
        dedupe: drop repeats of an envelope id within this span.
        external: the topic is someone else's, and is never prefixed, created or written to.
        capture: the workers fill the topic from PostgreSQL. The database's clock is then the source's.
        """
        check_name(topic, "a topic", dots=True)
        rows = record_type(type)
        merge = _check_merge(rows, merge)
        if format is not None:
            _check_format(format, rows, merge, dedupe)
        if capture is not None:
            _check_capture(
                capture, rows, merge, plain=format is None and not external and start == "earliest"
            )
        time = time or rows.time
        if time is not None and rows.field(time, "time") != FieldType("datetime"):
            raise DefinitionError(
                f"The time of {topic!r} must be a datetime that is never None: {time} is not."
            )
        if start not in ("earliest", "latest") and not (isinstance(start, datetime) and start.tzinfo):
            raise DefinitionError(
                f'`start` is "earliest", "latest" or a datetime with a time zone, not {start!r}.'
            )
        if not external and any(output.topic == topic for output in self._graph.catalog.topics):
            raise DefinitionError(f"{topic!r} is an output of this topology. Use the stream that feeds it.")
        timing = Timing(
            time,
            duration_micros(watermark_delay, "`watermark_delay`", zero=True),
            None if idle_after is None else duration_micros(idle_after, "`idle_after`"),
            duration_micros(max_ahead, "`max_ahead`", zero=True),
        )
        span = None if dedupe is None else duration_micros(dedupe, "`dedupe`")
        repeats = isinstance(merge, Append) or (isinstance(merge, Ledger) and merge.within is not None)
        key = None if repeats else rows.primary_key or None
        plain = format is not None and not isinstance(format, Debezium)
        made = Properties(
            type=rows,
            time=EventTime(time) if time else None,
            key=key,
            order=Order.SCATTERED if key is None or isinstance(merge, Changelog) else Order.ORDERED,
            append_only=isinstance(merge, Append | Ledger) or (plain and isinstance(merge, Changelog)),
            clocked=time is not None,
            limited=False,
            preserved=frozenset(),
        )
        given = f"source.{topic}", (), made, topic, merge, timing, start, span, external, format, capture
        taken = f"a source {topic!r}. One stream can feed many steps."
        if format is None:
            last: Node = self._graph.add(SourceNode(*given), taken)
        else:
            node = self._graph.add(ExternalSourceNode(*given), taken)
            last = self._graph.add(MergeNode(f"merge.{topic}", (node,), made, node)) if node.keyed else node
        self._graph.tables[topic] = last
        return Stream(self._graph, last)

    @overload
    def sql(self, name: str, query: str, params: Params = None, *, into: type[T]) -> Stream[T]: ...
    @overload
    def sql(self, name: str, query: str, params: Params = None, *, into: None = None) -> Stream[Any]: ...
    def sql(self, name: str, query: str, params: Params = None, *, into: type | None = None) -> Stream[Any]:
        """The rows of a query in DuckDB's dialect, kept right as its tables change.

        Its tables are the sources, by topic, and the named steps and queries before it.
        params: values for each `$name`.
        into: a record class with the same fields as the query has columns.
        """
        from pipeline.plan.sql.query import nodes_of

        if self._graph.defined.is_taken(check_name(name, "a query")):
            raise DefinitionError(f"Topology {self.name!r} already has {TAKEN.format(name)}")
        for node in nodes_of(self._graph, name, query, params, into):
            last = self._graph.add(node)
        self._graph.tables[name] = last
        return Stream(self._graph, last)

    def function(self, fn: F) -> F:
        """Decorates a function, so that expressions and queries can call it by its name.

        Its annotations give its types. It must be deterministic. It is not called with a null for a parameter
        that does not take None: the result is then null.
        """
        from pipeline.expr.user import overload_of

        name = getattr(fn, "__name__", "").lower()
        if not name.isidentifier() or not self._graph.defined.claim(("function", name)):
            raise DefinitionError(
                f"`function` takes a function with a name of its own, and {name or fn!r} has none."
            )
        self._graph.functions[name] = overload_of(name, fn)
        return fn

    def command(
        self,
        topic: str,
        type: type[T],
        *,
        retries: int = 5,
        concurrency: int = 10,
        timeout: Duration = "1m",
        backoff: Duration = "1s",
        max_backoff: Duration = "5m",
        iglu: str | None = None,
        external: bool = False,
    ) -> Callable[[Callable[Concatenate[T, ...], R]], Callable[..., R]]:
        """Decorates the handler of one type of command: a plain or async function of (command[, context]).

        retries: the attempts after the first, unless the command was sent at most once.
        concurrency: how many calls may be under way in one worker. Those of one key go one at a time.
        timeout: after which an attempt has failed.
        backoff: the first pause between attempts. It doubles up to `max_backoff`, with jitter.
        iglu: the URI of this type in Sauna's JSON, if it does not follow from the type's name.
        external: the topic is someone else's, and is never prefixed or created.
        """
        rules = Rules.checked(retries, concurrency, timeout, backoff, max_backoff)
        topic, kind = check_name(topic, "a topic", dots=True), record_type(type)

        def register(function: Callable[..., R]) -> Callable[..., R]:
            self._handlers.add_handler(topic, external, kind, function, rules, iglu)
            self._graph.edits += cell_run() is not None
            return function

        return register

    def subscribe(
        self,
        topic: str,
        subscriber: "Subscriber",
        *,
        name: str | None = None,
        retries: int = 5,
        concurrency: int = 1,
        timeout: Duration = "1m",
        backoff: Duration = "1s",
        max_backoff: Duration = "5m",
        external: bool = False,
    ) -> None:
        """Run a subscriber on a topic's events of its `types`, at least once and in order per key.

        `name`, by default the subscriber's own, is the identity of its position: under a new name it starts
        from the topic's oldest event. The other options are those of `command`.
        """
        rules = Rules.checked(retries, concurrency, timeout, backoff, max_backoff)
        self._handlers.add_subscriber(
            check_name(topic, "a topic", dots=True), external, subscriber, name, rules
        )
        self._graph.edits += cell_run() is not None

    def announce_to(self, subscriber: "Subscriber") -> None:
        """Tell a subscriber, at best effort, of each worker's own events, such as dead letters and halts."""
        self._handlers.add_listener(subscriber)

    def _source(self, topic: str) -> SourceNode:
        sources = {source.topic: source for source in self._graph.catalog.sources}
        if topic not in sources:
            raise DefinitionError(
                f"Topology {self.name!r} has no source {topic!r}. {suggest(topic, sources)}"
            )
        return sources[topic]


def _check_format(format: object, rows: RecordType, merge: Merge, dedupe: Duration | None) -> None:
    if not isinstance(format, Format):
        raise DefinitionError(f"`format` is Json(), ConfluentAvro() or Debezium(), not {format!r}.")
    format._check(rows)
    if dedupe is not None:
        raise DefinitionError(
            f"`dedupe` goes by envelope id, and {format._name} has none. To drop repeats of a primary key, "
            "use merge=Ledger(within=...)."
        )
    if isinstance(merge, Snapshot):
        raise DefinitionError(f"{format._name} cannot say where a snapshot ends. Use merge=Upsert().")
    if isinstance(format, Debezium) and format.commit_time and isinstance(merge, Changelog):
        raise DefinitionError(
            "An event does not say when its old row was made, so `commit_time` cannot go with Changelog(). "
            "Use Upsert(), with a primary key."
        )


def _check_capture(capture: object, rows: RecordType, merge: Merge, *, plain: bool) -> None:
    if not isinstance(capture, PostgresTable | PostgresOutbox):
        raise DefinitionError('`capture` is PostgresTable("schema.table") or PostgresOutbox().')
    if not plain:
        raise DefinitionError(
            "A captured source is our own topic, in our envelope, and is read from its beginning. Leave out "
            "`format`, `external` and `start`."
        )
    if isinstance(capture, PostgresTable):
        if isinstance(merge, Snapshot):
            raise DefinitionError("A capture publishes its own deletes after a snapshot. Leave out `merge`.")
        for field in capture.columns:
            rows.field(field, "PostgresTable's `columns`")


def _check_merge(rows: RecordType, merge: Merge | None) -> Merge:
    if merge is None:
        return Upsert() if rows.primary_key else Changelog()
    if not isinstance(merge, Merge):
        raise DefinitionError(
            f"`merge` is Upsert(), Changelog(), Append(), Ledger() or Snapshot(), not {merge!r}."
        )
    if isinstance(merge, Upsert | Ledger | Snapshot) and not rows.primary_key:
        raise DefinitionError(
            f"{type(merge).__name__}() goes by primary key, and {rows.name} has none. "
            "Add `primary_key=` to its @record, or use Changelog() or Append()."
        )
    for field in merge._compared() if isinstance(merge, Snapshot) else ():
        rows.field(field, "Snapshot's `compare`")
    return merge
