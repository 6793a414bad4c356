"""Open a saved model, or a bare backbone, as a classifier."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import torch

from atprompt.backbones import library, sources, torchscript
from atprompt.classifier import downloads
from atprompt.classifier.classifier import Classifier, PathLike, resolve_device, restored
from atprompt.config.shared import BACKBONE
from atprompt.data.class_names import check_names
from atprompt.engine import leaks, models
from atprompt.engine.configure import merge
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.resolve import resolve
from atprompt.errors import UserError, require
from atprompt.releases.models import known_classes, omitted_settings
from atprompt.runs.folder import RunFolder


def load(
    path: PathLike,
    precision: str = "fp16",
    *,
    device: str | torch.device | None = None,
    epoch: int | None = None,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    class_position: str | None = None,
    head_weight: float | None = None,
    teacher: PathLike | None = None,
) -> Classifier:
    """Open a model.

    Args:
        path: A saved model, a run's folder, or a checkpoint of the authors' code. Where no such path exists, a
            backbone's name gives a zero-shot classifier, for `classes` or for any that are given later.
        precision: "fp32" turns off all reduced precision, and "int8" is faster on a CPU.
        device: "cpu" or "cuda". By default, a GPU if there is one.
        epoch: Which epoch's model to open, if the run kept several. By default, the last.
        backbone: Where local weights are now, if they have moved.
        classes, class_position, head_weight, teacher: The authors' files omit the backbone, AAPL's classes, the class
            position, DePT's λ and PromptKD's teacher. What is not given here is read from the run's log.txt, or else
            assumed to be the paper's, with a warning.

    Example:
        >>> load("ViT-B/32").predict("photos/", classes=["cat", "dog"])
    """
    require(not isinstance(classes, str), f"`classes` takes a list of names, such as [{classes!r}].")
    classes = None if classes is None else list(classes)
    chosen = omitted_settings(class_position, head_weight, teacher)
    chosen |= {BACKBONE: os.fspath(backbone)} if backbone else {}
    if _is_backbone(os.fspath(path)):
        require(not chosen and epoch is None, f"{path} is a backbone. It takes no options of a trained model.")
        return _zero_shot(os.fspath(path), classes or [], precision, resolve_device(device))
    checkpoint = models.open_checkpoint(Path(path).expanduser(), epoch, chosen | known_classes(classes))
    if classes and classes != checkpoint.classes:
        raise UserError(f"{path} records its own classes. Pass other names to `predict` or `logits` instead.")
    for key, value in chosen.items():
        applies = key == BACKBONE or key in TRAINERS[checkpoint.trainer].own_options()
        agrees = key == BACKBONE or checkpoint.settings.setdefault(key, value) == value
        require(
            applies and agrees, f"{path} was trained by {checkpoint.trainer} without {key} {value!r}. Leave it out."
        )
    return Classifier(restored(checkpoint, resolve_device(device), precision, chosen), checkpoint)


def _is_backbone(name: str) -> bool:
    """Whether `name` is meant as one. A near miss of a backbone's name is refused."""
    path = Path(name).expanduser()
    if path.is_dir():
        return (path / sources.OPEN_CLIP_CONFIG).is_file() and not RunFolder(path).model.exists()
    if path.exists():
        return path.name.startswith("open_clip") or torchscript.is_archive(path)
    known = [*sources.OPENAI, *sources.SHORT_NAMES]
    if name in known or sources.split_name(name)[0] or name in library.architectures():
        return True
    by_lower = {each.lower(): each for each in known}
    for nearest in get_close_matches(name.lower(), by_lower, n=1):
        raise UserError(f"There is no model at {name}, and no backbone of that name. Did you mean {by_lower[nearest]}?")
    return False


def _zero_shot(backbone: str, classes: Sequence[str], precision: str, device: torch.device) -> Classifier:
    check_names(classes)
    settings = {"TRAINER.NAME": "ZeroshotCLIP", "DATASET.NAME": "ImageFolder", "TRAINER.COOP.PREC": precision}
    cfg = resolve(merge([settings, {BACKBONE: backbone, "SEED": 0}]))
    downloads.announce([cfg.MODEL.BACKBONE.NAME])
    model = models.new_model(cfg, models.backbone_of(cfg, device), classes).eval()
    checkpoint = models.checkpoint_of(model, epoch=0)
    checkpoint.image_digests = leaks.digests_of([])
    return Classifier(model, checkpoint)
