import pytest
import typer
from typer.testing import CliRunner

from pipeline.cli.publish import publish
from pipeline.errors import PipelineError
from pipeline.settings import Settings
from tests.publish.samples import Item, decode, messages

TOPOLOGY = """
from pipeline import Ledger, Snapshot, Topology
from tests.publish.samples import Item

topology = Topology("stock")
topology.source("items", Item).materialize("a")
topology.source("ledger", Item, merge=Ledger()).materialize("b")
topology.source("counts", Item, merge=Snapshot()).materialize("c")
topology.source("theirs", Item, external=True).materialize("d")
"""


@pytest.fixture
def settings(kafka, prefix):
    return Settings(brokers=kafka, prefix=prefix)


@pytest.fixture
def run(settings, tmp_path):
    (path := tmp_path / "stock.py").write_text(TOPOLOGY)
    app = typer.Typer()
    app.command()(publish)

    def run(source, text, *flags):
        where = ["--brokers", settings.brokers, "--prefix", settings.prefix, "--partitions", "1"]
        result = CliRunner().invoke(
            app, [str(path), source, "-", *where, *flags], text, catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def published(settings, topic):
    return decode(Item, [message.value() for message in messages(settings, topic)])


@pytest.mark.parametrize(("source", "op"), [("items", "upsert"), ("ledger", "append")])
def test_a_file_is_published_with_the_op_that_its_source_expects(run, settings, source, op):
    output = run(source, "id;count\na;1.000\n", "--decimal-mark", "comma")
    assert output == f"Published 1 change to {settings.prefix}{source}.\n"
    assert published(settings, source) == [(op, None, Item(id="a", count=1000))]


def test_an_external_topic_is_never_written_to(run):
    with pytest.raises(PipelineError, match="external"):
        run("theirs", "id\na\n")


def test_an_empty_or_much_smaller_snapshot_needs_a_flag(run, settings):
    run("counts", "id\na\nb\nc\nd\n")
    before = published(settings, "counts")
    with pytest.raises(PipelineError, match=r"1 of the 4 rows.*--allow-shrink"):
        run("counts", "id\na\n")
    with pytest.raises(PipelineError, match=r"empty.*--allow-shrink"):
        run("counts", "id\n")
    assert published(settings, "counts") == before
    assert "a snapshot of 2 rows" in run("counts", "id\na\nb\n")
    assert "a snapshot of 0 rows" in run("counts", "", "--allow-shrink")
