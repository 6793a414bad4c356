"""A report's charts."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

from atprompt import charts
from atprompt.experiments.scores import Scores, metrics
from atprompt.experiments.tables import Table


class Gain(NamedTuple):
    method: str
    dataset: str
    mean: float
    margin: float | None  # half of the 95% interval
    seeds: int


def gains(path: Path, found: list[Gain], title: str) -> None:
    datasets, methods = (list(dict.fromkeys(getattr(gain, key) for gain in found)) for key in ("dataset", "method"))
    width = 0.8 / len(methods)
    with charts.figure(path, size=(max(6, 0.9 * len(datasets)), 4.2)) as (axes,):
        for index, method in enumerate(methods):
            own = [gain for gain in found if gain.method == method]
            places = [datasets.index(gain.dataset) - 0.4 + (index + 0.5) * width for gain in own]
            axes.bar(
                places, [g.mean for g in own], width, yerr=[g.margin or 0 for g in own], label=charts.plain(method)
            )
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set_xticks(range(len(datasets)), datasets, rotation=30, ha="right")
        axes.set(title=title, ylabel="Points, with 95% interval")
        axes.legend()


def curves(path: Path, table: Table, datasets: list[str], scores: dict[str, Scores]) -> None:
    """A panel per dataset: each series' scores along the table's axis, such as shots or soft length."""
    panels = [name for name in datasets if any(row.get(name) for row in scores.values())]
    if not panels:
        return
    columns, rows = min(4, len(panels)), [row for row in table.rows if row.x is not None]
    series = dict.fromkeys(row.series for row in rows)
    with charts.figure(path, -(-len(panels) // columns), columns, (5, 3.6)) as grid:
        for axes, name in zip(grid, panels):
            for line, metric in product(series, metrics(table) if len(series) == 1 else metrics(table)[-1:]):
                cells = [(row.x, scores[row.label].get(name, {}).get(metric)) for row in rows if row.series == line]
                whole = [(x, s) for x, s in cells if s and len(s.datasets) in (0, len(table.averaged))]
                if points := sorted((x, score.mean, score.deviation or 0) for x, score in whole):
                    axes.errorbar(*zip(*points), marker="o", capsize=2, label=charts.plain(f"{line} {metric}".strip()))
            axes.set(
                title=name, xlabel=charts.plain(table.axis), ylabel="%", xticks=sorted({row.x or 0 for row in rows})
            )
        grid[0].legend()
        for axes in grid[len(panels) :]:
            axes.set_visible(False)
