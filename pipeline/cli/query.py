"""`pipeline query`: reads a projection from its sink. It needs no Kafka."""

from contextlib import closing
from typing import Annotated

import typer

from pipeline.cli.loading import load_topology
from pipeline.cli.options import TopologyArgument, with_settings
from pipeline.cli.output import Format, print_rows
from pipeline.plan.planner import Plan
from pipeline.settings import Settings


@with_settings
def query(
    topology: TopologyArgument,
    projection: Annotated[str, typer.Argument(metavar="PROJECTION", help="A name given to `materialize`.")],
    settings: Settings,
    format: Annotated[Format, typer.Option(help="A table rounds floats; json and csv do not.")] = "table",
) -> None:
    """Print a projection's rows."""
    from pipeline.sinks.tables import sink_of, table_of

    found = Plan(load_topology(topology), settings.prefix).projection(projection)
    table = table_of(found)
    with closing(sink_of(found, settings)) as sink:
        print_rows(list(table.type.fields), sink.rows(table), format)
