"""A run's test, and what `results.json` says of the run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from yacs.config import CfgNode

from atprompt.console import say
from atprompt.engine.data import Data
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.evaluation import Verdicts, evaluate
from atprompt.engine.initial import notes_on
from atprompt.engine.method import Method
from atprompt.engine.mixed import MixedScorer, mixed_scorer
from atprompt.errors import UserError
from atprompt.runs.checkpoint import Checkpoint


def score_split(model: Method, data: Data, split: str, evaluator: Any) -> tuple[dict[str, float], Verdicts]:
    """The scores of the host's `evaluator`, which also prints them, and what the model said of each image.

    On the split that TEST.SPLIT names, the same image passes give the mixed accuracy of a half of the classes, and the
    zero-shot predictions if the image tower is frozen.
    """
    feed, is_final = data.feeds[split], split == model.cfg.TEST.SPLIT
    evaluator.reset()
    verdicts = evaluate(
        model,
        feed,
        data.classes,
        zero_shot=is_final and not model.prompts_images,
        observe=lambda _, logits, labels: evaluator.process(logits, labels),
        mixed=_among_both_halves(model, data) if is_final else None,
    )
    scores = {name: float(value) for name, value in evaluator.evaluate().items()} | {"total": len(feed)}
    if verdicts.mixed is not None:
        scores["mixed_accuracy"] = 100 * float(np.mean(verdicts.labels == verdicts.mixed))
        say(f"Among base and novel classes together: {scores['mixed_accuracy']:.1f}%")
    return scores, verdicts


@torch.no_grad()
def _among_both_halves(model: Method, data: Data) -> MixedScorer | None:
    """None if the classes are not halved, or if the model cannot score the other half."""
    all_classes, count = getattr(data.dataset, "all_classes", []), len(data.classes)
    if len(all_classes) <= count:
        return None
    first = 0 if data.cfg.DATASET.SUBSAMPLE_CLASSES == "base" else len(all_classes) - count
    try:
        return mixed_scorer(model.eval(), all_classes, first, count)
    except UserError as error:
        say(f"No mixed accuracy, as the model cannot score the other half of the classes. {error}")
        return None


def count_by_class(verdicts: Verdicts, classes: Sequence[str]) -> dict[str, list[Any]]:
    """For each class: its `names`, its `total` of images, and how many the model and `zero_shot` got `correct`."""

    def count(labels: np.ndarray) -> list[int]:
        return np.bincount(labels, minlength=len(classes)).tolist()

    labels = verdicts.labels
    counts: dict[str, list[Any]] = {"names": list(classes), "total": count(labels)}
    counts["correct"] = count(labels[labels == verdicts.predictions])
    if verdicts.zero_shot is not None:
        counts["zero_shot"] = count(labels[labels == verdicts.zero_shot])
    return counts


def describe_run(cfg: CfgNode, model: Method, data: Data, split: str, initial: Checkpoint | None) -> dict[str, Any]:
    described = {
        "trainer": cfg.TRAINER.NAME,
        "dataset": cfg.DATASET.NAME,
        "dataset_title": getattr(data.dataset, "title", ""),
        "classes": cfg.DATASET.SUBSAMPLE_CLASSES,
        "split": split,
        "shots": cfg.DATASET.NUM_SHOTS,
        "seed": cfg.SEED,
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "prompt": model.describe_prompt(),
        "notes": getattr(data.dataset, "notes", {}) | notes_on(initial, data),
    }
    return described | ({"told_half": True} if model.told_half else {})


def describe_effort(
    cfg: CfgNode, device: torch.device, parameters: int, seconds: float, epochs: int, batch_size: int
) -> dict[str, Any]:
    """What a training took. `seconds` is NaN if it resumed from a checkpoint that recorded no time."""
    effort = {
        "trained_parameters": parameters,
        "seconds": None if np.isnan(seconds) else round(seconds, 2),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
    }
    if TRAINERS[cfg.TRAINER.NAME].has_optimizer():
        effort |= {"epochs": epochs, "batch_size": batch_size, "learning_rate": cfg.OPTIM.LR}
    return effort
