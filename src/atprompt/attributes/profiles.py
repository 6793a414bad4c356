"""Profile finished runs: their tables and pictures (AAPL's Figures 3, 4, 6 and 7)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from atprompt import charts
from atprompt.console import say
from atprompt.data.dataset import DATASETS
from atprompt.engine import models
from atprompt.engine.configure import merge
from atprompt.engine.data import Data
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.resolve import resolve
from atprompt.errors import require
from atprompt.experiments.protocols import STAGES
from atprompt.experiments.scores import harmonic
from atprompt.files import read_json, write, write_json
from atprompt.formats import Sheet
from atprompt.images.augment import NAMES, kinds_of
from atprompt.runs.folder import RunFolder
from atprompt.trainers.aapl import PROFILED_IMAGES, Profile, profile
from atprompt.trainers.cocoop import ConditionalContext

# Colour and shape both differ between any two of 14 neighbours, so that neither has to carry the difference alone.
COLOURS = [
    "#e6194b",
    "#3cb44b",
    "#4363d8",
    "#808080",
    "#000000",
    "#42d4f4",
    "#f58231",
    "#911eb4",
    "#9a6324",
    "#f032e6",
    "#469990",
    "#c9b400",
    "#000075",
    "#800000",
]
MARKERS = ["o", "s", "^", "D", "v", "P", "X", "<", ">", "*", "p", "h", "d"]
DATA_KEYS = ["SEED", "DATASET.NAME", "DATASET.ROOT", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES"]


@dataclass
class Profiled:
    name: str
    profile: Profile
    classes: list[str]  # of each image


def profile_run(path: Path, root: str = "", dataset: str = "", augmentations: Sequence[str] = ("all",)) -> Profiled:
    """On the run's own first validation images; without any, on training images, and never on test images."""
    checkpoint, recorded = models.open_checkpoint(path), RunFolder(path).settings()
    kind = TRAINERS[checkpoint.trainer]
    require(
        issubclass(kind.method, ConditionalContext),
        f"{checkpoint.trainer} has no meta tokens. Profile a CoCoOp or AAPL run.",
    )
    require(recorded or dataset, f"{path} does not record its data. Name it with --dataset.")
    data = {"SEED": 1, "DATASET.NUM_SHOTS": 16, "DATASET.SUBSAMPLE_CLASSES": "base"} | {
        k: recorded[k] for k in DATA_KEYS if k in recorded
    }
    data |= {"DATASET.NAME": DATASETS[dataset].__name__} if dataset else {}
    data |= {"DATASET.ROOT": root} if root else {}
    cfg = resolve(models.adopt(merge([data, {"TRAINER.NAME": checkpoint.trainer}]), checkpoint))
    model = models.restore(checkpoint, cfg, models.backbone_of(cfg))
    assert isinstance(model, ConditionalContext)
    feeds = Data(cfg, model.clip).feeds
    feed, kinds = feeds.get("val") or feeds["train"], kinds_of(augmentations)
    require(len(kinds) >= 2, f"A silhouette needs two augmentations or more, from: {', '.join(NAMES)}.")
    views = feed.images.centred()[:PROFILED_IMAGES]
    return Profiled(
        checkpoint.trainer,
        profile(model, views, kinds, (0,)),
        [item.classname for item in feed.items[: len(views)]],
    )


def compare(runs: list[Profiled], folder: Path, colour_by: Sequence[str]) -> None:
    """Write the scores and t-SNE plots of one run, or of two side by side."""
    from sklearn.manifold import TSNE

    def embed(points: np.ndarray) -> np.ndarray:
        flat = points.reshape(-1, points.shape[-1])
        return TSNE(2, perplexity=min(10, len(flat) - 1), random_state=123).fit_transform(flat)

    if len({run.name for run in runs}) < len(runs):
        for place, run in enumerate(runs):
            run.name += f" ({place + 1})"
    names = runs[0].profile.names
    rows = [[name, *(f"{run.profile.silhouettes[name]:.3f}" for run in runs)] for name in names]
    rows.append(["overall", *(f"{run.profile.silhouette:.3f}" for run in runs)])
    sheet = Sheet(
        "Silhouette of delta meta tokens, by augmentation", ["Augmentation", *(run.name for run in runs)], rows
    )
    say(sheet.terminal())
    write(folder / "profile.md", sheet.markdown())
    scores = [
        {
            "run": r.name,
            "images": len(r.classes),
            "silhouette": r.profile.silhouette,
            "by_augmentation": r.profile.silhouettes,
        }
        for r in runs
    ]
    write_json(folder / "profile.json", {"runs": scores})

    panels = [
        (run, "meta tokens", [*names, "none"], embed(np.vstack([run.profile.tokens, run.profile.clean[None]])))
        for run in runs
    ]
    panels += [
        (run, f"delta meta tokens, silhouette {run.profile.silhouette:.2f}", names, embed(run.profile.deltas))
        for run in runs
    ]
    for colouring in colour_by:
        order = (
            [*names, "none"]
            if colouring == "augmentation"
            else list(dict.fromkeys(c for run in runs for c in run.classes))
        )
        with charts.figure(folder / f"tsne-{colouring}.png", 2, len(runs), (5.6 + 2 / len(runs), 5)) as grid:
            handles: dict[str, Any] = {}
            for axes, (run, what, kinds, points) in zip(grid, panels):
                groups = (
                    np.repeat(kinds, len(run.classes))
                    if colouring == "augmentation"
                    else np.tile(run.classes, len(kinds))
                )
                for group, colour, marker in zip(order, cycle(COLOURS), cycle(MARKERS)):
                    style = (
                        {"facecolors": "none", "edgecolors": "0.4", "marker": "o"}
                        if group == "none"
                        else {"c": colour, "marker": marker, "linewidths": 0}
                    )
                    handles[charts.plain(group, 25)] = axes.scatter(*points[groups == group].T, s=30, **style)
                axes.set(title=f"{run.name}: {what}", xticks=[], yticks=[])
            grid[0].figure.legend(
                handles.values(), handles, loc="outside right center", markerscale=1.5, ncols=1 + len(order) // 40
            )


def correlate(
    output: Path, folder: Path, root: str, augmentations: Sequence[str], method: str = "AAPL", baseline: str = "CoCoOp"
) -> None:
    """Figure 6: over a sweep's datasets, the method's silhouette against its gain in HM on the baseline."""
    trained, tested = (output / stage for stage in STAGES["base2new"])
    found: dict[tuple[str, str], list[tuple[float, list[float]]]] = {}
    for run in sorted(trained.glob(f"*/shots_*/{method}*/seed*")):
        dataset, shots, name, seed = run.parts[-4:]
        twins = [name.replace(method, baseline, 1), baseline]
        twin = next((other for other in twins if (trained / dataset / shots / other).is_dir()), baseline)
        results = [
            RunFolder(stage / dataset / shots / each / seed) for each in (name, twin) for stage in (trained, tested)
        ]
        if all(result.finished for result in results):
            accuracies = [read_json(result.results)["accuracy"] for result in results]
            found.setdefault((dataset, name), []).append(
                (profile_run(run, root, "", augmentations).profile.silhouette, accuracies)
            )
    require(
        found,
        f"{output} has no dataset and seed with both {method} and {baseline} finished. Run: atprompt reproduce aapl-2",
    )
    points: list[dict[str, Any]] = []
    for (dataset, name), seeds in found.items():
        means = np.mean([accuracies for _, accuracies in seeds], 0).tolist()
        gain = harmonic(*means[:2]) - harmonic(*means[2:])
        points.append(
            {
                "dataset": dataset,
                "run": name,
                "silhouette": fmean(s for s, _ in seeds),
                "hm_gain": gain,
                "seeds": len(seeds),
            }
        )
    rows = [[p["dataset"], p["run"], f"{p['silhouette']:.3f}", f"{p['hm_gain']:+.2f}", str(p["seeds"])] for p in points]
    say(
        Sheet(
            f"Silhouette and gain on {baseline}", ["Dataset", "Run", "Silhouette", "HM gain", "Seeds"], rows
        ).terminal()
    )
    write_json(folder / "silhouette-gain.json", points)
    with charts.figure(folder / "silhouette-gain.png") as (axes,):
        for name in dict.fromkeys(point["run"] for point in points):
            axes.scatter(
                *zip(*((p["silhouette"], p["hm_gain"]) for p in points if p["run"] == name)), label=charts.plain(name)
            )
        for point in points:
            axes.annotate(
                point["dataset"], (point["silhouette"], point["hm_gain"]), xytext=(4, 4), textcoords="offset points"
            )
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.set(xlabel="Silhouette of delta meta tokens", ylabel=f"HM gain on {baseline}")
        axes.legend()
