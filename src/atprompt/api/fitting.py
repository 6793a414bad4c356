"""From labelled images to a classifier, through the same trainers and loop as `train.py`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash
from filelock import FileLock, Timeout

from atprompt import registry
from atprompt.api.classifier import Classifier, PathLike, resolve_device
from atprompt.api.evaluation import Evaluation
from atprompt.config.merge import merge
from atprompt.config.tree import convert
from atprompt.console import progress, silenced
from atprompt.data.folders import UNFINISHED
from atprompt.data.items import visible
from atprompt.data.labelled import read_labelled
from atprompt.engine import models
from atprompt.engine.feed import features, frozen
from atprompt.engine.folder import RunFolder
from atprompt.engine.method import unit
from atprompt.engine.trainer import Trainer
from atprompt.errors import UserError, require
from atprompt.experiments.planning import applicable
from atprompt.files import write_json
from atprompt.formats import printable
from atprompt.images.reading import UnreadableImage, read_photo
from atprompt.images.threads import spread
from atprompt.images.views import ImageSet
from atprompt.prompts.prompt import template_features

DEFAULT_TRAINER, SEARCH = "ATPBlend", "AttributeSearch"
OWN_KEYS = (
    "OUTPUT_DIR",
    "RESUME",
    "TRAINER.NAME",
    "DATASET.NAME",
    "DATASET.ROOT",
    "DATASET.SUBSAMPLE",
    "TEST.SPLIT",
    "TEST.NO_TEST",
    "TEST.PER_CLASS",
    "TEST.COMPUTE",
)


def fit(
    data: PathLike,
    *,
    trainer: str = DEFAULT_TRAINER,
    backbone: str | None = None,
    attributes: Sequence[str] | None = None,
    shots: int | None = None,
    epochs: int | None = None,
    template: str | None = None,
    hold_out: bool = True,
    seed: int = 1,
    precision: str = "fp16",
    device: str | torch.device | None = None,
    settings: Mapping[str, Any] | None = None,
    output: PathLike | None = None,
    verbose: bool = False,
) -> Classifier:
    """Train on `data`: a folder per class, with or without train/val/test folders, or a CSV of paths and labels.

    Without a test split, a fifth of each class is held out unless `hold_out` is False. The scores on those images
    are the result's `evaluation`, which is None if there are none. `attributes` are words, or "search". `settings`
    are any further config keys. With `output`, the model is saved there, and an interrupted call resumes.
    """
    kind, folder = registry.trainer(trainer), Path(output).expanduser() if output else None
    words = None if attributes is None else convert("attributes", attributes, [])
    require(
        isinstance(data, str | os.PathLike), f"The data is the path of a folder or CSV, not a {type(data).__name__}."
    )
    require(
        trainer != SEARCH, "The search finds attributes, not a classifier. Ask for the attributes 'search' instead."
    )
    require(kind.learns or not epochs, f"{trainer} learns nothing, so it takes no epochs.")
    for key in settings or {}:
        require(not key.startswith(OWN_KEYS), f"fit sets {key} itself. Remove it, or use `atprompt train`.")
    require(words is None or kind.anchored, f"{trainer} has no attributes. Use a trainer whose name starts with ATP.")
    require(shots is None or shots > 0, f"shots must be above 0, not {shots}.")
    require(epochs is None or epochs >= 0, f"epochs must not be negative, but is {epochs}.")
    if folder:
        _check_output(folder)
    splits = read_labelled(Path(data))
    require(
        len({item.label for item in splits.train}) >= 2,
        f"{data} needs training images of two classes or more, in a folder each.",
    )
    given = {
        "TRAINER.NAME": trainer,
        "DATASET.NAME": "ImageFolder",
        "DATASET.ROOT": os.path.abspath(os.path.expanduser(data)),
        "DATASET.NUM_SHOTS": shots,
        "DATASET.TEMPLATE": template,
        "DATASET.HOLD_OUT": hold_out,
        "TRAINER.PROTOCOL": "base2new",  # the settings that were made for unseen classes
        "MODEL.BACKBONE.NAME": backbone and os.fspath(backbone),
        "OPTIM.MAX_EPOCH": epochs,
        f"TRAINER.{kind.method.group()}.PREC": precision,
        "SEED": seed,
        "USE_CUDA": resolve_device(device).type == "cuda",
        "TEST.NO_TEST": True,
    }
    chosen = {key: value for key, value in given.items() if value is not None} | dict(settings or {})

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(silenced(bars=verbose))
        files = [
            (item, os.path.exists(item.impath) and os.stat(item.impath).st_mtime_ns)
            for split in splits
            for item in split
        ]
        identity = xxhash.xxh3_64_hexdigest(ascii([chosen, words, files]).encode())
        work = folder / UNFINISHED / identity if folder else Path(stack.enter_context(TemporaryDirectory()))
        searching = words is not None and list(words) == ["search"]
        for_search = {key: value for key, value in chosen.items() if searching and key.startswith("TRAINER.SEARCH.")}
        chosen = {key: value for key, value in chosen.items() if key not in for_search} | {
            "OUTPUT_DIR": str(work / "train")
        }
        if words is not None and not searching:
            chosen["TRAINER.ATPROMPT.ATTRIBUTES"] = list(words)
        learner = kind(merge([chosen]))
        _check_images(learner)
        learner.check_task(eval_only=False)
        if folder:
            try:
                stack.enter_context(FileLock(folder / UNFINISHED / "lock", timeout=0))
            except Timeout:
                raise UserError(f"Another process is fitting into {folder}. Wait, or choose another folder.") from None
            _check_output(folder)
        if searching:
            own = {
                "TRAINER.NAME": SEARCH,
                "TRAINER.SEARCH.PREC": precision,
                "OPTIM.MAX_EPOCH": -1,
                "OUTPUT_DIR": str(work / "search"),
            }
            registry.trainer(SEARCH)(merge([applicable(SEARCH, chosen), own, for_search])).train()
            learner = kind(merge([chosen, {"TRAINER.ATPROMPT.ATTRIBUTES_FROM": own["OUTPUT_DIR"]}]))
        learner.train()
        classifier = Classifier(learner.model.eval(), models.open_checkpoint(learner.folder.path))
        classifier.evaluation = _evaluate(learner)
        classifier.checkpoint.notes["images"] = len(learner.dataset.train_x)
        if folder:
            _save(classifier, folder)
    if folder:
        shutil.rmtree(folder / UNFINISHED)
    return classifier


def _check_output(folder: Path) -> None:
    require(
        not RunFolder(folder).model.exists(), f"{folder} already holds a model. Choose another folder, or remove it."
    )
    free = not folder.exists() or (folder.is_dir() and ((folder / UNFINISHED).is_dir() or not visible(folder)))
    require(free, f"{folder} exists and is not an empty folder. Choose another.")


def _save(classifier: Classifier, folder: Path) -> None:
    """The model goes last, since it is what marks the folder as finished."""
    scores = classifier.evaluation.to_json() if classifier.evaluation else {"accuracy": None}
    described = {"trainer": classifier.checkpoint.trainer, "attributes": classifier.attributes}
    write_json(RunFolder(folder).results, scores | described)
    if classifier.evaluation:
        classifier.evaluation.draw(folder / "confusion.png")
    classifier.checkpoint.save(RunFolder(folder).model)


def _check_images(trainer: Trainer) -> None:
    """Name every unreadable image at once, before any training."""
    sources = [item.impath for feed in trainer.feeds.values() for item in feed.items]
    failed: dict[int, UnreadableImage] = {}
    images = ImageSet(sources, trainer.device, read_photo, failed=failed)
    with progress("Reading", len(sources), unit="image") as bar:
        for _ in spread(lambda index: images.decode(index).shape, range(len(sources)), images.workers):
            bar.update()
    problems = [printable(str(failed[index])) for index in sorted(failed)]
    if problems:
        raise UnreadableImage(
            "\n".join([f"{len(problems):,} of the images cannot be read, so nothing was trained.", *problems])
        )


@torch.no_grad()
def _evaluate(trainer: Trainer) -> Evaluation | None:
    if not (feed := trainer.feeds.get("test")):
        return None
    model, names = trainer.model, trainer.dataset.classnames
    score, plain = model.scorer(names), unit(template_features(model.clip, trainer.cfg.DATASET.TEMPLATE, names))
    ours, zero_shot = [], []
    with progress("Testing", len(feed), unit="image") as bar:
        for views in feed.centred(model):
            images = features(model, views)
            ours += score(images).argmax(1).tolist()
            zero_shot += ((frozen(model, views) if model.prompts_images else images) @ plain.T).argmax(1).tolist()
            bar.update(len(views))
    labels = feed.labels.tolist()
    return Evaluation(names, labels, ours, Evaluation(names, labels, zero_shot))
