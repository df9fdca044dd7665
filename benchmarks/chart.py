"""The results as an SVG: a panel of bars for each suite and workload, each on a scale of its own.

The background is clear, and the colours can be read on both white and near-black.
"""

from collections.abc import Iterator
from html import escape
from statistics import geometric_mean, median

from benchmarks.contenders import CONTENDERS
from benchmarks.nexmark.trials import SUITES
from benchmarks.results import Results
from benchmarks.tables import SUITE_TITLES, speedups
from benchmarks.workloads import OURS, WORKLOADS

_COLUMN, _LABEL, _BAR, _ROW = 460, 196, 200, 22
_STYLE = """<style>
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #6e7781 }
.title, text.ours { font-weight: 600 }
rect { fill: #8c959f } rect.ours { fill: #2f81f7 } rect.bare { fill-opacity: 0.35 }
line { stroke: #6e7781; stroke-width: 1.5 }
@media (prefers-color-scheme: dark) { text { fill: #8b949e } line { stroke: #adb5bd } }
</style>"""


def _short(rate: float) -> str:
    return f"{rate / 1e6:.2f}M" if rate >= 999_500 else f"{rate / 1e3:.3g}k"


def _panel(title: str, bars: dict[str, list[float]], x: int, y: int) -> Iterator[str]:
    yield f'<text class="title" x="{x}" y="{y}">{escape(title)}</text>'
    scale, left = _BAR / max(map(max, bars.values())), x + _LABEL
    for row, name in enumerate(sorted(bars, key=lambda name: -median(bars[name])), 1):
        rate, rates, at = median(bars[name]), bars[name], y + row * _ROW
        kind, low, high = (
            "ours" if name in (OURS, "functions") else name,
            left + min(rates) * scale,
            left + max(rates) * scale,
        )
        label = escape(CONTENDERS[name].title)
        yield f'<text class="{kind}" x="{left - 8}" y="{at}" text-anchor="end">{label}</text>'
        width = max(rate * scale, 1)
        yield f'<rect class="{kind}" x="{left}" y="{at - 12}" width="{width:.1f}" height="15"/>'
        yield f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{at - 4.5}" y2="{at - 4.5}"/>'
        yield f'<text class="{kind}" x="{high + 6:.1f}" y="{at}">{_short(rate)}</text>'


def _panels(results: Results) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """Each title, with the rates of each contender's rounds. A suite has one rate: its geometric mean."""
    for suite, title in SUITE_TITLES.items():
        if shared := speedups(results, suite, "flink"):
            queries = [results.workloads[trial.name] for trial in SUITES[suite] if trial.query in shared]
            means = {
                name: [geometric_mean(each[name].median("per_cpu") for each in queries)]
                for name in (OURS, "flink")
            }
            yield f"{title}: {len(queries)} queries", means
    for workload in WORKLOADS.values():
        ours = results.measured(workload.name, OURS)
        found = {name: results.beside(ours, workload.name, name) for name in workload.contenders}
        bars = {name: series.values("per_cpu") for name, series in found.items() if series}
        if bars and workload.peers and not workload.paced:
            yield workload.title, bars


def svg(results: Results) -> str:
    panels = list(_panels(results))
    title = "Records a CPU-second. Longer is better."
    parts, y = [f'<text x="8" y="18">{title} Each panel has its own scale.</text>'], 50
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (name, bars) in enumerate(pair):
            parts += _panel(name, bars, 8 + column * _COLUMN, y)
        y += max(len(bars) for _, bars in pair) * _ROW + 36
    size = f'width="{2 * _COLUMN}" height="{y - 24}" viewBox="0 0 {2 * _COLUMN} {y - 24}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    return "\n".join([opening, f"<title>{title}</title>", _STYLE, *parts, "</svg>", ""])
