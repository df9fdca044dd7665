"""`pipeline tail`: a topic's records, decoded. It needs no topology, joins no group and commits nothing."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pipeline.cli.options import with_settings
from pipeline.data.json_values import plain
from pipeline.data.scalars import MAX_MICROS
from pipeline.durations import from_micros
from pipeline.errors import PipelineError, SettingsError
from pipeline.kafka.cluster import Cluster
from pipeline.kafka.tailing import before, find_topic, latest
from pipeline.logs import say
from pipeline.settings import Settings
from pipeline.terminal import printable_json

if TYPE_CHECKING:
    from pipeline.data.messages import Message, RecordBatch
    from pipeline.keyspace.ops import KeyOp


@with_settings
def tail(
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="With the prefix or without.")],
    settings: Settings,
    last: Annotated[
        int, typer.Option("--last", "-n", min=0, help="How many records of each partition.")
    ] = 10,
    all: Annotated[bool, typer.Option("--all", help="Every record.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing what arrives.")] = False,
    partition: Annotated[int | None, typer.Option(min=0, help="Only this partition.")] = None,
    format: Annotated[
        Literal["json", "resp"], typer.Option(help="A JSON object a line, or a keyspace's ops as commands.")
    ] = "json",
    namespace: Annotated[str | None, typer.Option(help="Only a keyspace's ops in this namespace.")] = None,
) -> None:
    """Print a topic's last records, decoded: changes, commands, dead letters, Avro, JSON or Debezium."""
    if topic.endswith(".py") and os.path.exists(topic):
        raise SettingsError(
            f"`tail` takes a topic, not a topology. `pipeline plan {topic}` lists its topics."
        )
    cluster = Cluster(settings)
    found = find_topic(cluster, topic)
    if partition is not None and partition >= found.partitions:
        raise SettingsError(f"Topic {found.name} has the partitions 0 to {found.partitions - 1}.")
    numbers = range(found.partitions) if partition is None else [partition]
    ends = cluster.offsets([(found.name, number) for number in numbers], "end")
    printer = _Printer(cluster, found.name, format, namespace)
    try:
        first = before(ends, cluster.read(found.name, numbers)) if all else latest(cluster, ends, last)
        printer.print((message.partition(), message) for message in first)
        for batch in _arrivals(settings, ends) if follow else ():
            printer.print((batch.partition, message) for message in batch.messages)
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # as from `| head`. Python would otherwise complain as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _arrivals(settings: Settings, ends: dict[tuple[str, int], int]) -> Iterator["RecordBatch"]:
    from pipeline.kafka.reader import Reader

    with closing(Reader(settings, f"{settings.prefix}pipeline.reader")) as reader:
        for at, end in ends.items():
            reader.start(at, end)
        while True:
            yield from reader.read(1_000, 0.1)
            while reader.out_of_range:
                topic, number = at = reader.out_of_range.pop()
                say(f"Records of {topic}[{number}] were deleted before they were read.")
                reader.start(at, None)


class _Printer:
    def __init__(self, cluster: Cluster, topic: str, format: str, namespace: str | None) -> None:
        from pipeline.data.formats.showing import Decoder
        from pipeline.kafka.registry import open_registry
        from pipeline.kafka.schemas import TopicSchemas
        from pipeline.keyspace.ops import Joiner

        settings = cluster.settings
        schemas, registry = TopicSchemas(cluster, settings), open_registry(settings)
        self._decoder = Decoder(schemas, registry and registry.for_subject(f"{topic}-value"))
        self._keys = Decoder(schemas, registry and registry.for_subject(f"{topic}-key"))
        self._resp, self._wanted, self._seen = format == "resp", namespace, namespace
        self._topic, self._joiner, self._begun = topic, Joiner(), False

    def print(self, messages: Iterable[tuple[int, "Message"]]) -> None:
        """Each comes with its partition."""
        self._decoder.forget_missing()
        self._keys.forget_missing()
        for number, message in messages:
            decoded = self._decoder.value(message.value())
            op = _key_op(decoded)
            if op is None or self._wanted in (None, op.namespace):
                for line in (
                    self._commands(number, message, op)
                    if self._resp
                    else [self._json(number, message, decoded, op)]
                ):
                    print(line)
        sys.stdout.flush()

    def _json(self, number: int, message: "Message", decoded: dict[str, Any], op: "KeyOp | None") -> str:
        from pipeline.keyspace.render import to_json

        micros = message.timestamp()[1] * 1_000
        line = {
            "partition": number,
            "offset": message.offset(),
            "timestamp": from_micros(micros) if 0 <= micros <= MAX_MICROS else None,
            "key": self._keys.key(message.key()),
            **(decoded if op is None else {"format": "keyspace", "value": to_json(op)}),
        }
        return printable_json(json.dumps(plain(line), ensure_ascii=False))

    def _commands(self, number: int, message: "Message", op: "KeyOp | None") -> list[str]:
        from pipeline.keyspace.render import quote, to_resp

        if op is None:
            raise PipelineError(
                f"{self._topic}[{number}] at offset {message.offset()} is not an op of a "
                "keyspace. --format resp is for the topic that `pipeline capture` writes."
            )
        if self._seen not in (None, op.namespace):
            raise PipelineError(
                f"The topic has the namespaces {self._seen!r} and {op.namespace!r}, and a command cannot say "
                "which it is for. Choose one with --namespace."
            )
        # The last records may begin in the middle of a long value.
        self._seen, self._begun = op.namespace, self._begun or op.piece == 0
        whole = self._joiner.add(op) if self._begun else None
        return [] if whole is None else [quote(command) for command in to_resp(whole)]


def _key_op(decoded: dict[str, Any]) -> "KeyOp | None":
    from pipeline.data.types import record_type
    from pipeline.keyspace.ops import KeyOp

    if decoded["format"] == "change" and decoded["value"]["envelope"]["type"] == record_type(KeyOp).name:
        with suppress(KeyError, TypeError):  # a control, or a version with other fields
            return KeyOp(**decoded["value"]["after"])
    return None
