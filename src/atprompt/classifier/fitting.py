"""From labelled images to a classifier, through the same trainers and loop as `train.py`."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash
from filelock import FileLock, Timeout

from atprompt.classifier.classifier import Classifier, PathLike, resolve_device
from atprompt.classifier.evaluation import Evaluation
from atprompt.config.tree import convert
from atprompt.console import progress, silenced
from atprompt.data.dividing import for_training
from atprompt.data.folders import UNFINISHED
from atprompt.data.items import visible
from atprompt.data.labelled import LabelledImages, read_labelled
from atprompt.data.rows import ClassNames
from atprompt.datasets.image_folder import already_read, read_options
from atprompt.engine import leaks, models
from atprompt.engine.configure import applicable, merge
from atprompt.engine.evaluation import evaluate
from atprompt.engine.trainer import Trainer, trainer_class
from atprompt.errors import UserError, require
from atprompt.files import write_json
from atprompt.images.reading import refuse_unreadable
from atprompt.runs.folder import RunFolder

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
    label_column: str = "",
    path_column: str = "",
    image_root: PathLike = "",
    class_names: ClassNames = "",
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
    """Train on `data`: a folder of labelled images, or a table of paths and labels.

    `label_column` and `path_column` choose a table's columns, and `image_root` says where its images lie.
    `class_names` names labels that are numbers: a list, {label: name}, or a file. What was understood of the data
    is the result's `summary`, which `verbose` prints before training.

    Without a test split, a fifth of each class is held out unless `hold_out` is False. The scores on those images
    are the result's `evaluation`, which is None if there are none. `attributes` are words, or "search". `settings`
    are any further config keys. With `output`, the model is saved there, and an interrupted call resumes.
    """
    kind, folder = trainer_class(trainer), Path(output).expanduser() if output else None
    words = None if attributes is None else convert("attributes", attributes, [])
    require(
        isinstance(data, str | os.PathLike), f"The data is the path of a folder or table, not a {type(data).__name__}."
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
    given = {
        "TRAINER.NAME": trainer,
        "DATASET.NAME": "ImageFolder",
        "DATASET.ROOT": os.path.abspath(os.path.expanduser(data)),
        "DATASET.LABEL_COLUMN": label_column,
        "DATASET.PATH_COLUMN": path_column,
        "DATASET.IMAGE_ROOT": os.fspath(image_root),
        "DATASET.CLASS_NAMES": os.fspath(class_names) if isinstance(class_names, str | os.PathLike) else None,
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
    labelled = _read(chosen, class_names)
    if verbose:
        print(*labelled.summary(), sep="\n", flush=True)

    with ExitStack() as stack:
        stack.enter_context(already_read(labelled))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(silenced(bars=verbose))
        files = [
            (item, os.path.exists(item.impath) and os.stat(item.impath).st_mtime_ns)
            for split in labelled.splits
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
        seen: list[Any] = []
        if searching:
            own = {
                "TRAINER.NAME": SEARCH,
                "TRAINER.SEARCH.PREC": precision,
                "OPTIM.MAX_EPOCH": -1,
                "OUTPUT_DIR": str(work / "search"),
            }
            search = trainer_class(SEARCH)(merge([applicable(SEARCH, chosen), own, for_search]))
            search.train()
            seen = search.learnt_from()
            del search  # with the images that it keeps
            learner = kind(merge([chosen, {"TRAINER.ATPROMPT.ATTRIBUTES_FROM": own["OUTPUT_DIR"]}]))
        learner.train()
        classifier = Classifier(learner.model.eval(), models.open_checkpoint(learner.folder.path))
        classifier.evaluation = _evaluate(learner)
        classifier.summary = labelled.summary()
        classifier.training_images = len(learner.dataset.train_x)
        classifier.checkpoint.image_digests = leaks.digests_of(item.impath for item in seen + learner.learnt_from())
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
    described["data"] = classifier.summary
    write_json(RunFolder(folder).results, scores | described)
    if classifier.evaluation:
        classifier.evaluation.draw(folder / "confusion.png")
    classifier.checkpoint.save(RunFolder(folder).model)


def _read(chosen: dict[str, Any], class_names: ClassNames) -> LabelledImages:
    """The data as the dataset image_folder would read it under the `chosen` settings."""
    cfg = merge([{key: value for key, value in chosen.items() if key.startswith(("DATASET.", "TRAINER.NAME"))}])
    options = read_options(cfg)
    if not isinstance(class_names, str | os.PathLike):  # a config key can only name a file
        options = replace(options, class_names=class_names)
    labelled = read_labelled(Path(cfg.DATASET.ROOT), options)
    require(
        len({item.label for item in labelled.splits.train}) >= 2,
        f"{labelled.path} needs training images of two classes or more, in a folder each or labelled in a table.",
    )
    return for_training(labelled, cfg.DATASET.HOLD_OUT, cfg.DATASET.NUM_SHOTS)


def _check_images(trainer: Trainer) -> None:
    """Name every unreadable image at once, before any training. What is decoded here is kept for the training."""
    failed = []
    with progress("Reading", sum(map(len, trainer.feeds.values())), unit="image") as bar:
        for feed in trainer.feeds.values():
            for error in feed.images.preload():
                failed += [error] if error else []
                bar.update()
    refuse_unreadable(failed, "nothing was trained")


def _evaluate(trainer: Trainer) -> Evaluation | None:
    if "test" not in trainer.feeds:
        return None
    names = trainer.data.classes
    verdicts = evaluate(trainer.model, trainer.feeds["test"], names, zero_shot=True)
    labels = verdicts.labels.tolist()
    zero_shot = None if verdicts.zero_shot is None else Evaluation(names, labels, verdicts.zero_shot.tolist())
    return Evaluation(names, labels, verdicts.predictions.tolist(), zero_shot)
