"""`pipeline publish`: a file into a source's topic."""

from typing import Annotated, Any

import typer

from pipeline.changelog.merge import Append, Changelog, Ledger, Snapshot
from pipeline.cli.loading import load_topology
from pipeline.cli.options import with_settings
from pipeline.errors import DefinitionError
from pipeline.publish.files import FileError, ReadOptions, publish_file
from pipeline.publish.files.options import DateOrder, DecimalMark, DefaultOp, EpochUnit, Format
from pipeline.publish.publisher import Publisher
from pipeline.publish.snapshots import last_snapshot_size
from pipeline.settings import Settings
from pipeline.transport.cluster import Cluster


def _reading(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Reading the file", show_default=False)


@with_settings
def publish(
    topology: Annotated[str, typer.Argument(help="A module or a file.")],
    source: Annotated[str, typer.Argument(help="One of the topology's sources.")],
    file: Annotated[
        str, typer.Argument(help="CSV, TSV, JSON, JSON Lines, Avro or Parquet; - for standard input.")
    ],
    settings: Settings,
    op: Annotated[DefaultOp | None, typer.Option(help="The op of rows that have none.")] = None,
    allow_shrink: Annotated[
        bool, typer.Option("--allow-shrink", help="Publish a snapshot that is empty, or under half the last.")
    ] = False,
    format: Annotated[Format | None, _reading("--format", "By default, found from the content.")] = None,
    encoding: Annotated[str | None, _reading("--encoding", "For text that is not Unicode: cp1252.")] = None,
    delimiter: Annotated[str | None, _reading("--delimiter", "By default, found from the header.")] = None,
    time_zone: Annotated[str | None, _reading("--time-zone", "For times with none: Europe/Paris.")] = None,
    date_order: Annotated[DateOrder | None, _reading("--date-order", "How to read 01/02/2024.")] = None,
    date_format: Annotated[str | None, _reading("--date-format", "A strptime pattern.")] = None,
    epoch_unit: Annotated[EpochUnit | None, _reading("--epoch-unit", "For times that are numbers.")] = None,
    decimal_mark: Annotated[DecimalMark | None, _reading("--decimal-mark", "How to read 1,234.")] = None,
    null: Annotated[list[str] | None, _reading("--null", "A word for no value. Can be repeated.")] = None,
    ignore_extra_columns: Annotated[
        bool, _reading("--ignore-extra-columns", "Leave out columns that the type lacks.")
    ] = False,
    skip_bad_rows: Annotated[bool, _reading("--skip-bad-rows", "Publish the other rows.")] = False,
) -> None:
    """Publish a file to a source's topic. Nothing is published unless every row is good."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    target = load_topology(topology)._source(source)
    if target.external:
        raise DefinitionError(
            f"The source {source} is external: its topic belongs to someone else, so it is never written to."
        )
    if target.format is not None:
        raise DefinitionError(
            f"The source {source} is in {target.format.name}, and this command writes our envelope, which "
            "the topic's other readers could not read. Use the producer that feeds the topic."
        )
    is_snapshot = isinstance(target.merge, Snapshot)
    options = ReadOptions(
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        op=op or ("append" if isinstance(target.merge, Append | Changelog | Ledger) else None),
        time_zone=time_zone,
        date_order=date_order,
        date_format=date_format,
        epoch_unit=epoch_unit,
        decimal_mark=decimal_mark,
        null=tuple(null or ()),
        ignore_extra_columns=ignore_extra_columns,
        skip_bad_rows=skip_bad_rows,
    )
    topic = settings.prefix + target.topic
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Publisher(settings=settings, source="pipeline publish") as publisher,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task, checked = bar.add_task("Checking", total=None), False

        def approve(rows: int) -> None:
            nonlocal checked
            if is_snapshot and not allow_shrink:
                _refuse_shrink(settings, topic, rows)
            checked = True
            bar.reset(task, description="Publishing", total=rows)

        count = publish_file(
            publisher,
            target.topic,
            target.type,
            file,
            snapshot=is_snapshot,
            options=options,
            progress=lambda done, total: bar.update(task, completed=done if checked else total),
            approve=approve,
        )
    what = "a snapshot of {:,} row{}" if is_snapshot else "{:,} change{}"
    typer.echo(f"Published {what.format(count, '' if count == 1 else 's')} to {topic}.")


def _refuse_shrink(settings: Settings, topic: str, rows: int) -> None:
    """An export that failed half way looks just like a table that has lost its rows."""
    advice = "Nothing was published. If that is what you mean, give --allow-shrink."
    if rows == 0:
        raise FileError(f"This snapshot is empty, so it would delete every row of {topic}. {advice}")
    previous = last_snapshot_size(Cluster(settings), topic) or 0
    if 2 * rows < previous:
        raise FileError(
            f"This snapshot has {rows:,} of the {previous:,} rows that the last one had, so it would delete "
            f"most of {topic}. {advice}"
        )
