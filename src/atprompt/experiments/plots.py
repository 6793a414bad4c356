"""A report's charts."""

import math
from itertools import product
from pathlib import Path

from atprompt import charts
from atprompt.experiments.display import Names
from atprompt.experiments.findings import Findings, Gain
from atprompt.experiments.likeness import Line
from atprompt.experiments.scores import HEADINGS

PANELS_ACROSS = 4
MARKERS = "os^D"


def gains(path: Path, found: list[Gain], title: str) -> None:
    """A group of bars for each dataset, with a bar for each method."""
    datasets = list(dict.fromkeys(gain.dataset for gain in found))
    methods = list(dict.fromkeys(gain.method for gain in found))
    width = 0.8 / len(methods)
    with charts.figure(path, size=(max(6, 0.9 * len(datasets)), 4.2)) as (axes,):
        for index, method in enumerate(methods):
            own = [gain for gain in found if gain.method == method]
            centres = [datasets.index(gain.dataset) - 0.4 + (index + 0.5) * width for gain in own]
            margins = [gain.margin or 0 for gain in own]
            axes.bar(centres, [gain.mean for gain in own], width, yerr=margins, label=charts.plain(method))
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(range(len(datasets)), map(charts.plain, datasets), rotation=30, ha="right")
        axes.set(title=title, ylabel="Points, with 95% interval")
        axes.legend()


def curves(path: Path, findings: Findings) -> None:
    """A panel per dataset: each series' scores along the table's axis, such as shots or soft length."""
    datasets = findings.table.datasets + findings.average
    panels = [name for name in datasets if any(name in scores for scores in findings.scores.values())]
    if not panels:
        return
    series = _series(findings.lines)
    metrics = findings.metrics if len(series) == 1 else findings.metrics[-1:]
    ticks = sorted({line.row.x or 0 for lines in series.values() for line in lines})
    columns = min(PANELS_ACROSS, len(panels))
    names, legend = Names(findings), {}
    with charts.figure(path, math.ceil(len(panels) / columns), columns, (5, 3.6)) as grid:
        for axes, dataset in zip(grid, panels):
            for index, ((name, lines), metric) in enumerate(product(series.items(), metrics)):
                points = _points(findings, lines, dataset, metric)
                if points:  # a curve keeps its look in every panel, whichever others are missing there
                    look = {"color": f"C{index % 10}", "marker": MARKERS[index // 10 % len(MARKERS)], "capsize": 2}
                    label = f"{names.method(name)} {HEADINGS[metric] if len(metrics) > 1 else ''}".strip()
                    legend[charts.plain(label or HEADINGS[metric])] = axes.errorbar(*zip(*points), **look)
            axes.set(title=charts.plain(names.dataset(dataset)), xlabel=charts.plain(findings.table.axis), xticks=ticks)
            axes.set_ylabel(f"{HEADINGS[metrics[0]]}, %" if len(metrics) == 1 else "%")
        if legend:
            grid[0].figure.legend(legend.values(), legend, loc="outside lower center", ncols=min(2 * columns, 5))
        for axes in grid[len(panels) :]:
            axes.set_visible(False)


def _series(lines: list[Line]) -> dict[str, list[Line]]:
    """The lines on each curve. What tells a split row's lines apart also tells their curves apart."""
    series: dict[str, list[Line]] = {}
    for line in lines:
        if line.row.x is not None:
            name = line.row.series + line.label.removeprefix(line.row.label)
            series.setdefault(name.removeprefix(", "), []).append(line)
    return series


def _points(findings: Findings, lines: list[Line], dataset: str, metric: str) -> list[tuple[float, float, float]]:
    """The position, mean and deviation of each whole score."""
    points = []
    for line in lines:
        score = findings.score(line, dataset, metric)
        if score and not findings.is_partial(score):
            points.append((line.row.x or 0, score.mean, score.deviation or 0))
    return sorted(points)
