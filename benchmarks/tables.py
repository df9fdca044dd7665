"""The results as Markdown."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from benchmarks.contenders import CONTENDERS
from benchmarks.nexmark.trials import SUITES, TRIALS
from benchmarks.results import Results, Series
from benchmarks.workloads import OURS, WORKLOADS, Workload

BEGIN, END = "<!-- make bench: begin -->", "<!-- make bench: end -->"
SUITE_TITLES = {"nexmark": "Nexmark", "nexmark-corrected": "Nexmark, with a tenth of the events corrected"}
_BROKER = ["Broker's CPU, s", "Written to Kafka, MB"]


def _table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]], note: str = "") -> Iterator[str]:
    if body := list(rows):
        padded = ([*row, *[""] * (len(head) - len(row))] for row in (head, ["---"] * len(head), *body))
        lines = "\n".join(f"| {' | '.join(row)} |" for row in padded)
        yield "\n\n".join(filter(None, [title and f"### {title}", note, lines]))


def _spread(series: Series | None, figure: str, places: int = 0) -> str:
    """The median and the range. Rates keep three digits, which is more than the rounds agree on."""
    if series is None or not (values := series.values(figure)):
        return "failed" if series and not series.rounds else ""
    middle, low, high = (
        f"{float(f'{value:.3g}') if figure.startswith('per_') else value:,.{places}f}"
        for value in (series.median(figure), min(values), max(values))
    )
    return middle if low == high else f"{middle} ({low} to {high})"


def _broker(series: Series | None) -> list[str]:
    return [_spread(series, "broker_cpu", 1), _spread(series, "written_mb", 1)]


def _size(series: Series) -> str:
    rounds = f", in each of {len(series.rounds)} rounds" if len(series.rounds) > 1 else ""
    return f"{series.records:,}{rounds}"


def _everything(results: Results) -> list[tuple[str, str, Series]]:
    return [(workload, *each) for workload, all in results.workloads.items() for each in all.items()]


def _settings(results: Results) -> dict[str, str]:
    """The mark of each run. The one that most figures are from has none."""
    counts = Counter(series.setting for *_, series in _everything(results))
    return {setting: f" <sup>{n}</sup>" if n else "" for n, (setting, _) in enumerate(counts.most_common())}


def _marks(results: Results, *series: Series | None) -> str:
    return "".join(dict.fromkeys(_settings(results)[each.setting] for each in series if each))


def speedups(results: Results, suite: str, peer: str) -> dict[str, float]:
    """Our events a CPU-second over the peer's, for each query that both have run."""
    return {
        each.query: ours.median("per_cpu") / theirs.median("per_cpu")
        for each in SUITES[suite]
        if (ours := results.measured(each.name, OURS)) and (theirs := results.beside(ours, each.name, peer))
    }


def _suite(results: Results, suite: str, peer: str, title: str) -> Iterator[str]:
    rows, ratios = [], speedups(results, suite, peer)
    for trial in SUITES[suite]:
        both = [results.workloads.get(trial.name, {}).get(name) for name in (OURS, peer)]
        if peer in trial.contenders and any(both):
            sizes = " / ".join(dict.fromkeys(_size(series) for series in both if series))
            row = [
                trial.query + _marks(results, *both),
                sizes,
                *(_spread(series, "per_cpu") for series in both),
            ]
            row.append(f"{ratios[trial.query]:.2f}" if trial.query in ratios else "")
            costs = zip(*map(_broker, both), strict=True)
            rows.append([*row, *(" / ".join(pair) if all(pair) else "" for pair in costs)])
    if ratios:
        rows.append(
            [f"Geometric mean of {len(ratios)}", "", "", "", f"**{geometric_mean(ratios.values()):.2f}**"]
        )
    them = CONTENDERS[peer].title
    note = f"Rates are events a CPU-second. The last two columns give our figure, and then that of {them}."
    yield from _table(title, ["Query", "Events", "pipeline", them, "Ours ÷ theirs", *_BROKER], rows, note)


def _contest(workload: Workload, results: Results) -> Iterator[str]:
    columns = {"Records a CPU-second": "per_cpu", "Records a second": "per_wall"}
    ratio, compared = "Ours ÷ theirs, by CPU", ["per_cpu"]
    if workload.paced:
        columns = {"Median, ms": "p50_ms", "99th percentile, ms": "p99_ms", "Records a CPU-second": "per_cpu"}
        ratio, compared = "Ours ÷ theirs, median and 99th", ["p50_ms", "p99_ms"]
    columns["Peak MB"] = "peak_mb"
    rows, ours = [], results.measured(workload.name, OURS)
    for name in workload.contenders:
        if series := results.measured(workload.name, name):
            row = [CONTENDERS[name].title + _marks(results, series), _size(series)]
            row += [*(_spread(series, figure) for figure in columns.values()), *_broker(series)]
            if ours and name != OURS and results.beside(ours, workload.name, name):
                row.append(", ".join(f"{ours.median(each) / series.median(each):.2f}" for each in compared))
            rows.append(row)
    yield from _table(workload.title, ["", "Records", *columns, *_BROKER, ratio], rows)


def _growth(results: Results, label: str, name: str, base: str) -> Iterator[list[str]]:
    """One of our measurements beside a smaller one."""
    if series := results.measured(name, OURS):
        smaller = results.beside(series, base, OURS)
        times = f"{series.median('cpu') / smaller.median('cpu'):.2f}" if smaller else ""
        costs = [_spread(series, "per_cpu"), _spread(series, "peak_mb"), *_broker(series)]
        yield [label + _marks(results, series), _size(series), *costs, times]


def _state(results: Results) -> Iterator[list[str]]:
    for size in "small", "large":
        load, update, restore = (
            results.measured("state", f"{size} {p}") for p in ("load", "update", "restore")
        )
        if load and update and restore:
            peak = max(max(series.values("peak_mb")) for series in (load, update, restore))
            row = [
                f"{load.records:,}{_marks(results, load)}",
                _spread(load, "per_cpu"),
                _spread(update, "per_cpu"),
            ]
            yield [*row, _spread(update, "per_wall"), f"{peak:,.0f}", _spread(restore, "wall", 1)]


def _shared(results: Results, label: str, series: Series | None) -> Iterator[list[str]]:
    if series:
        share = f"{series.median('busiest_cpu') / series.median('cpu'):.0%}"
        figures = (_spread(series, figure) for figure in ("per_cpu", "per_wall", "peak_mb"))
        yield [label + _marks(results, series), _size(series), share, *figures]


def _alone(results: Results) -> Iterator[str]:
    """What we measure with no peer."""
    head = ["Records", "Records a CPU-second", "Peak MB", *_BROKER]
    rows = [row for t in SUITES["nexmark-tenfold"] for row in _growth(results, t.query, t.name, t.query)]
    yield from _table("Nexmark, with ten times the events", ["Query", *head, "Times the CPU"], rows)
    names = [name for name in WORKLOADS if name.startswith("hopping")]
    rows = [row for name in names for row in _growth(results, WORKLOADS[name].title, name, names[0])]
    yield from _table(
        "Hopping windows that wait for the watermark", ["A row is in", *head, "Times the CPU"], rows
    )
    head = ["Keys", "Loaded a CPU-second", "Updates a CPU-second", "Updates a second", "Peak MB"]
    yield from _table("Keys in state", [*head, "Restore from nothing, s"], _state(results))
    head = [
        "Records",
        "Busiest one's share of CPU",
        "Records a CPU-second",
        "Records a second",
        "Largest peak, MB",
    ]
    counts = results.workloads.get("workers", {})
    rows = [row for count in counts for row in _shared(results, count, results.measured("workers", count))]
    yield from _table("Sharing the work", ["Workers", *head], rows)
    hot = [each for each in WORKLOADS.values() if each.workers > 1]
    rows = [row for each in hot for row in _shared(results, each.title, results.measured(each.name, OURS))]
    yield from _table("One key with half of the records, on four workers", ["", *head], rows)


def _contenders(results: Results) -> Iterator[list[str]]:
    for name, contender in CONTENDERS.items():
        found = filter(None, (results.measured(workload, name) for workload in (*TRIALS, *WORKLOADS)))
        if versions := dict.fromkeys(" ".join(pin) for series in found for pin in series.versions.items()):
            yield [contender.title, contender.guarantee, ", ".join(versions)]


def markdown(results: Results) -> str:
    parts = [f"{mark} Measured {setting}.".strip() for setting, mark in _settings(results).items()]
    for suite, title in SUITE_TITLES.items():
        parts += _suite(results, suite, "flink", title)
    if any(results.measured(name, "pathway") for name in TRIALS):
        parts += _suite(results, "nexmark", "pathway", "Nexmark, beside Pathway")
    for workload in WORKLOADS.values():
        parts += _contest(workload, results) if workload.peers else ()
    parts += _alone(results)
    failures = [
        [f"`{workload}`", name, failure.replace("|", "\\|").replace("<", "&lt;")]
        for workload, name, series in _everything(results)
        for failure in series.failures
    ]
    parts += _table("Rounds that failed", ["Workload", "Of", "Cause"], failures)
    parts += _table("Guarantees and versions", ["", "Guarantee", "Versions"], _contenders(results))
    return "\n\n".join(parts) + "\n"


def spliced(page: str, results: Results) -> str:
    """The page, with new tables between its two marks. A page with none gets them at its end."""
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        before, after = f"{page}\n", "\n"
    return f"{before}{BEGIN}\n\n{markdown(results)}\n{END}{after}"
