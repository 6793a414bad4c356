"""Profile finished runs: how their meta tokens cluster by augmentation, and what a method gains with that."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from atprompt.data.dataset import DATASETS
from atprompt.engine import models
from atprompt.engine.configure import default_values, merge
from atprompt.engine.data import Data
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.resolve import resolve
from atprompt.errors import require
from atprompt.experiments.measurements import is_current
from atprompt.experiments.places import ROOT, is_own
from atprompt.experiments.protocols import SHOTS, STAGES
from atprompt.experiments.scores import harmonic
from atprompt.files import read_json
from atprompt.images.augment import NAMES, kinds_of
from atprompt.runs.folder import RunFolder
from atprompt.trainers.aapl import PROFILED_IMAGES, Profile, profile
from atprompt.trainers.cocoop import ConditionalContext

METHOD, BASELINE = "AAPL", "CoCoOp"
USUAL_DRAW = {"SEED": 1, "DATASET.NUM_SHOTS": SHOTS, "DATASET.SUBSAMPLE_CLASSES": "base"}


@dataclass
class Profiled:
    name: str
    profile: Profile
    classes: list[str]  # of each image


class Gain(NamedTuple):
    """A point of AAPL's Figure 6, as means over the seeds."""

    dataset: str
    run: str
    silhouette: float
    hm_gain: float  # on the baseline
    seeds: int


def profile_run(path: Path, root: str = "", dataset: str = "", augmentations: Sequence[str] = ("all",)) -> Profiled:
    """On the run's own first validation images; without any, on training images, and never on test images."""
    checkpoint, recorded = models.open_checkpoint(path), RunFolder(path).settings()
    require(
        issubclass(TRAINERS[checkpoint.trainer].method, ConditionalContext),
        f"{checkpoint.trainer} has no meta tokens. Profile a CoCoOp or AAPL run.",
    )
    require(recorded or dataset, f"{path} does not record its data. Name it with --dataset.")
    kinds = kinds_of(augmentations)
    require(len(kinds) >= 2, f"A silhouette needs two augmentations or more, from: {', '.join(NAMES)}.")

    given = merge([_data_settings(recorded, root, dataset), {"TRAINER.NAME": checkpoint.trainer}])
    cfg = resolve(models.adopt(given, checkpoint))
    model = models.restore(checkpoint, cfg, models.backbone_of(cfg))
    assert isinstance(model, ConditionalContext)
    feeds = Data(cfg, model.clip).feeds
    feed = feeds.get("val") or feeds["train"]
    views = feed.images.centred()[:PROFILED_IMAGES]
    classes = [item.classname for item in feed.items[: len(views)]]
    return Profiled(checkpoint.trainer, profile(model, views, kinds, (0,)), classes)


def _data_settings(recorded: dict[str, Any], root: str, dataset: str) -> dict[str, Any]:
    """The run's own images, or its draw from another `dataset`. $DATA holds benchmarks, never a user's own images."""
    name = DATASETS[dataset].__name__ if dataset else recorded["DATASET.NAME"]
    settings = {key: recorded.get(key, usual) for key, usual in USUAL_DRAW.items()}
    is_runs_dataset = name == recorded.get("DATASET.NAME")
    if is_runs_dataset:
        known = default_values()  # the run's host may have had more keys
        settings |= {key: value for key, value in recorded.items() if key.startswith("DATASET.") and key in known}
    from_environment = "" if is_own(name) and is_runs_dataset else os.environ.get("DATA")
    return settings | {"DATASET.NAME": name, ROOT: root or from_environment or recorded.get(ROOT, "")}


def gains(output: Path, root: str, augmentations: Sequence[str]) -> list[Gain]:
    """Over a sweep's datasets, the method's silhouette and its gain in HM on the baseline."""
    cells = sorted((output / STAGES["base2new"][0]).glob(f"*/shots_*/{METHOD}*"))
    several_shots = len({cell.parent.name for cell in cells}) > 1
    found = []
    for cell in cells:
        twin = cell.with_name(cell.name.replace(METHOD, BASELINE, 1))  # with the same settings, if there is one
        twin = twin if twin.is_dir() else cell.with_name(BASELINE)
        silhouettes, accuracies = [], []
        for run in sorted(cell.glob("seed*")):
            both = _base_and_novel(output, run) + _base_and_novel(output, twin / run.name)
            if len(both) == 4:
                accuracies.append(both)
                silhouettes.append(profile_run(run, root, "", augmentations).profile.silhouette)
        if silhouettes:
            means = np.mean(accuracies, 0).tolist()
            name = f"{cell.name}, {cell.parent.name}" if several_shots else cell.name
            gain = harmonic(*means[:2]) - harmonic(*means[2:])
            found.append(Gain(cell.parts[-3], name, fmean(silhouettes), gain, len(silhouettes)))
    require(
        found,
        f"{output} has no dataset and seed with both {METHOD} and {BASELINE} finished. Run: atprompt reproduce aapl-2",
    )
    return found


def _base_and_novel(output: Path, run: Path) -> list[float]:
    """Those of a training run's two accuracies that are there, and are of the model that it holds now."""
    halves = [RunFolder(output.joinpath(stage, *run.parts[-4:])) for stage in STAGES["base2new"]]
    results = [read_json(half.results) for half in halves if is_current(half, halves[0])]
    return [each["accuracy"] for each in results if "accuracy" in each]
