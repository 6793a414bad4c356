"""The tables and pictures of profiles: AAPL's Figures 3, 4, 6 and 7."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from atprompt import charts
from atprompt.attributes.profiles import BASELINE, Gain, Profiled
from atprompt.console import say
from atprompt.files import write, write_json
from atprompt.formats import Sheet

# Colour and shape both differ between any two of 14 neighbours, so that neither has to carry the difference alone.
COLOURS = ["#e6194b", "#3cb44b", "#4363d8", "#808080", "#000000", "#42d4f4", "#f58231"]
COLOURS += ["#911eb4", "#9a6324", "#f032e6", "#469990", "#c9b400", "#000075", "#800000"]
MARKERS = "os^DvPX<>*phd"
CLEAN = "none"  # as the augmentation of an image that had none


class Panel(NamedTuple):
    """A t-SNE plot. Each point has a group under each colouring: "augmentation" and "class"."""

    title: str
    points: np.ndarray
    groups: dict[str, np.ndarray]


def compare(runs: list[Profiled], folder: Path, colour_by: Sequence[str]) -> None:
    """Write the scores and t-SNE plots of one run, or of two side by side."""
    if len({run.name for run in runs}) < len(runs):
        for place, run in enumerate(runs):
            run.name += f" ({place + 1})"
    _write_scores(runs, folder)

    meta, deltas = [], []
    for run in runs:
        profile = run.profile
        with_clean = np.vstack([profile.tokens, profile.clean[None]])
        meta.append(_panel(run, "meta tokens", with_clean, [*profile.names, CLEAN]))
        title = f"delta meta tokens, silhouette {profile.silhouette:.2f}"
        deltas.append(_panel(run, title, profile.deltas, profile.names))
    for colouring in colour_by:
        _draw(folder / f"tsne-{colouring}.png", meta + deltas, len(runs), colouring)


def _write_scores(runs: list[Profiled], folder: Path) -> None:
    rows = [[name, *(f"{run.profile.silhouettes[name]:.3f}" for run in runs)] for name in runs[0].profile.names]
    rows.append(["overall", *(f"{run.profile.silhouette:.3f}" for run in runs)])
    header = ["Augmentation", *(run.name for run in runs)]
    sheet = Sheet("Silhouette of delta meta tokens, by augmentation", header, rows)
    say(sheet.terminal())
    write(folder / "profile.md", sheet.markdown())
    scores = [
        {
            "run": run.name,
            "images": len(run.classes),
            "silhouette": run.profile.silhouette,
            "by_augmentation": run.profile.silhouettes,
        }
        for run in runs
    ]
    write_json(folder / "profile.json", {"runs": scores})


def _panel(run: Profiled, title: str, tokens: np.ndarray, augmentations: list[str]) -> Panel:
    """For `tokens` of shape (augmentations, images, width)."""
    from sklearn.manifold import TSNE

    flat = tokens.reshape(-1, tokens.shape[-1])
    if (flat == flat[0]).all():  # the meta-net's ReLUs are all off. On such input, t-SNE crashes the process.
        points, title = np.zeros((len(flat), 2)), f"{title} (all equal)"
    else:
        points = TSNE(2, perplexity=min(10, len(flat) - 1), random_state=123).fit_transform(flat)
    groups = {
        "augmentation": np.repeat(augmentations, len(run.classes)),
        "class": np.tile(run.classes, len(augmentations)),
    }
    return Panel(f"{run.name}: {title}", points, groups)


def _draw(path: Path, panels: list[Panel], columns: int, colouring: str) -> None:
    order = list(dict.fromkeys(group for panel in panels for group in panel.groups[colouring].tolist()))
    handles = {}
    with charts.figure(path, 2, columns, (5.6 + 2 / columns, 5)) as grid:
        for axes, panel in zip(grid, panels):
            for group, colour, marker in zip(order, cycle(COLOURS), cycle(MARKERS)):
                style: dict[str, Any] = {"c": colour, "marker": marker, "linewidths": 0}
                if group == CLEAN:
                    style = {"facecolors": "none", "edgecolors": "0.4", "marker": "o"}
                points = panel.points[panel.groups[colouring] == group]
                handles[charts.plain(group, 25)] = axes.scatter(*points.T, s=30, **style)
            axes.set(title=panel.title, xticks=[], yticks=[])
        look = {"loc": "outside right center", "markerscale": 1.5, "ncols": 1 + len(order) // 40}
        grid[0].figure.legend(handles.values(), handles, **look)


def correlate(gains: list[Gain], folder: Path) -> None:
    """Print and plot each silhouette against its gain."""
    rows = [[g.dataset, g.run, f"{g.silhouette:.3f}", f"{g.hm_gain:+.2f}", str(g.seeds)] for g in gains]
    header = ["Dataset", "Run", "Silhouette", "HM gain", "Seeds"]
    say(Sheet(f"Silhouette and gain on {BASELINE}", header, rows).terminal())
    write_json(folder / "silhouette-gain.json", [gain._asdict() for gain in gains])
    with charts.figure(folder / "silhouette-gain.png") as (axes,):
        for name in dict.fromkeys(gain.run for gain in gains):
            own = [gain for gain in gains if gain.run == name]
            axes.scatter([gain.silhouette for gain in own], [gain.hm_gain for gain in own], label=charts.plain(name))
        for gain in gains:
            place = (gain.silhouette, gain.hm_gain)
            axes.annotate(charts.plain(gain.dataset), place, xytext=(4, 4), textcoords="offset points")
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.set(xlabel="Silhouette of delta meta tokens", ylabel=f"HM gain on {BASELINE}")
        axes.legend()
