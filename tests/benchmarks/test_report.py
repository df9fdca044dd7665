"""The tables and the chart say what the file of results says."""

from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from benchmarks.__main__ import main
from benchmarks.chart import svg
from benchmarks.results import Results, Series
from benchmarks.tables import BEGIN, END, markdown, spliced


def series(*cpu, records=1_000_000, peak_mb=100, **more):
    rounds = [{"cpu": each, "wall": 2 * each, "peak_mb": peak_mb, **more} for each in cpu]
    return Series(records, "in a test", {"library": "1.0"}, rounds)


def earlier(measured):
    return replace(measured, setting="earlier")


def results():
    broken = Series(1_000_000, "in a test", failures=["a | b <c>"])
    window = {
        "pipeline": series(1, 2, 4),
        "bytewax": series(5),
        "quix": series(10, records=250_000),
        "bare": earlier(series(1)),
        "faust": broken,
    }
    state = {
        f"{size} {phase}": series(cpu, records=keys if phase != "update" else 1_000_000, peak_mb=peak)
        for size, keys, cpu, peak in [("small", 500_000, 4, 300), ("large", 5_000_000, 10, 550)]
        for phase in ("load", "update", "restore")
    }
    latency = {
        "pipeline": series(1, p50_ms=60, p99_ms=150),
        "kafka-streams": series(1, p50_ms=70, p99_ms=120),
    }
    nexmark = {
        "q0": {
            "pipeline": series(1, broker_cpu=0.5, written_mb=30),
            "flink": series(2, broker_cpu=0.2, written_mb=20),
        },
        "q4": {"pipeline": series(1), "flink": series(8), "pathway": series(3)},
        "q5": {"pipeline": series(1), "flink": broken},
        "q4-tenfold": {"pipeline": series(10.5, records=10_000_000)},
        "q9": {"pipeline": series(1), "flink": earlier(series(4))},
        "q9-tenfold": {"pipeline": earlier(series(20, records=10_000_000))},
    }
    shared = {
        "workers": {"2": series(4, busiest_cpu=2.4)},
        "hot-top": {"pipeline": series(4, busiest_cpu=1.2)},
    }
    return Results(workloads={"window": window, "latency": latency, "state": state, **nexmark, **shared})


@pytest.mark.parametrize(
    "row",
    [
        "| pipeline | 1,000,000, in each of 3 rounds | 500,000 (250,000 to 1,000,000) | 250,000 (125,000 to",
        "| Bytewax | 1,000,000 | 200,000 | 100,000 | 100 |  |  | 2.50 |",
        "| Quix Streams | 250,000 | 25,000 | 12,500 | 100 |  |  | 20.00 |",
        "<sup>1</sup> Measured earlier.",
        "| `window` | faust | a \\| b &lt;c> |",
        "| 70 | 120 | 1,000,000 | 100 |  |  | 0.86, 1.25 |",
        "| q0 | 1,000,000 | 1,000,000 | 500,000 | 2.00 | 0.5 / 0.2 | 30.0 / 20.0 |",
        "| q5 | 1,000,000 | 1,000,000 | failed |  |",
        "| Geometric mean of 2 |  |  |  | **4.00** |",
        "| q4 | 1,000,000 | 1,000,000 | 333,000 | 3.00 |",
        "| q4 | 10,000,000 | 952,000 | 100 |  |  | 10.50 |",
        "| 5,000,000 | 500,000 | 100,000 | 50,000 | 550 | 20.0 |",
        "| 2 | 1,000,000 | 60% | 250,000 |",
        "| The top three | 1,000,000 | 30% |",
        "| Quix Streams | at least once | library 1.0 |",
    ],
)
def test_the_tables_give_medians_ranges_and_ratios(row):
    assert row in markdown(results())


@pytest.mark.parametrize(
    "row",
    [
        "| Bare loop <sup>1</sup> | 1,000,000 | 1,000,000 | 500,000 | 100 |  |  |  |",
        "| q9 <sup>1</sup> | 1,000,000 | 1,000,000 | 250,000 |  |  |  |",
        "| q9 <sup>1</sup> | 10,000,000 | 500,000 | 100 |  |  |  |",
    ],
)
def test_figures_of_different_runs_have_no_ratio(row):
    assert row in markdown(results()).splitlines()


def test_the_bars_are_as_long_as_the_medians():
    widths = [float(bar.get("width")) for bar in ElementTree.fromstring(svg(results())).findall("{*}rect")]
    assert widths[1] / widths[0] == pytest.approx(1 / 4)
    assert [width / widths[2] for width in widths[2:]] == pytest.approx([1, 0.4, 0.05])


def test_the_tables_replace_only_what_is_between_the_marks():
    page = spliced(f"Before.\n{BEGIN}\nstale\n{END}\nAfter.\n", results())
    assert page == f"Before.\n{BEGIN}\n\n{markdown(results())}\n{END}\nAfter.\n"
    assert spliced(once := spliced("No marks.\n", results()), results()) == once
    assert once.startswith(f"No marks.\n\n{BEGIN}")


def test_a_report_is_made_from_the_file_alone(tmp_path, capsys):
    results().save(path := tmp_path / "results.json")
    assert main(["--report", "--results", str(path)]) == 0
    assert capsys.readouterr().out == markdown(results()) + "\n"
    assert path.with_suffix(".svg").read_text() == svg(results())


@pytest.mark.parametrize("content", ["{", '{"format": 2}'])
def test_a_file_that_cannot_be_read_is_refused_and_kept(content, tmp_path, capsys):
    (path := tmp_path / "results.json").write_text(content)
    assert main(["--results", str(path)]) == 1
    assert "another with --results" in capsys.readouterr().err
    assert path.read_text() == content
