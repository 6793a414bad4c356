"""From labelled images to a classifier, through the same trainers and loop as `train.py`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xxhash

from atprompt.classifier import downloads, measuring
from atprompt.classifier.classifier import Classifier, Images, PathLike, resolve_device
from atprompt.classifier.output import Output
from atprompt.classifier.plan import SEARCH, Plan
from atprompt.config.shared import ATTRIBUTES_FROM, BACKBONE
from atprompt.console import progress, silenced
from atprompt.data.copies import survey
from atprompt.data.dividing import for_training
from atprompt.data.given import Staging, read_given, with_pile
from atprompt.data.labelled import LabelledImages
from atprompt.data.rows import ClassNames
from atprompt.datasets.image_folder import already_read, read_options, self_trains
from atprompt.engine import leaks, models
from atprompt.engine.configure import merge
from atprompt.engine.resolve import resolve
from atprompt.engine.trainer import Trainer, trainer_class
from atprompt.errors import require
from atprompt.images.in_memory import is_path
from atprompt.images.reading import refuse_unreadable


def fit(
    data: Any,
    labels: Iterable[Any] | None = None,
    *,
    unlabelled: Images | None = None,
    label_column: str = "",
    path_column: str = "",
    image_root: PathLike = "",
    class_names: ClassNames = "",
    trainer: str | None = None,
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
    overwrite: bool = False,
    verbose: bool = False,
) -> Classifier:
    """Train a classifier on labelled images.

    Args:
        data: A folder, a table's file, a list of folders and tables, a DataFrame, {class: images}, a dataset of
            (image, label), or images.
        labels: For the last of those, a label for each image.
        unlabelled: A folder or images without labels, on which Blend and ATPBlend self-train.
        label_column, path_column, image_root: A table's columns, and the folder of its images.
        class_names: Names for labels that are numbers: a list, {label: name}, or a file.
        trainer: By default Blend; with `attributes` or `epochs`, ATPBlend.
        backbone: By default SigLIP2-B/16 with DINOv2-S for those two, and ViT-B/16 for other trainers.
        attributes: Words, or "search".
        shots: Training images a class. By default, all.
        epochs, template, seed, precision, device: As the flags of `atprompt fit`.
        hold_out: Whether, without a test split, a trainer that cannot cross-validate is tested on a fifth of the data.
        settings: Any further config keys.
        output: A folder for the model and its report. An interrupted call then resumes.
        overwrite: Replace the model that `output` holds.
        verbose: Print what was understood of the data, and show progress.

    Returns:
        The classifier. Its `evaluation` is None if no image could be scored, and its `summary` describes the data.

    Example:
        >>> classifier = fit({"cat": "cats/", "dog": ["rex.jpg", "fido.jpg"]}, unlabelled="camera/")
        >>> classifier.evaluation.interval
    """
    flags = {
        "DATASET.LABEL_COLUMN": label_column,
        "DATASET.PATH_COLUMN": path_column,
        "DATASET.IMAGE_ROOT": os.fspath(image_root),
        "DATASET.CLASS_NAMES": os.fspath(class_names) if isinstance(class_names, str | os.PathLike) else None,
        "DATASET.NUM_SHOTS": shots,
        "DATASET.TEMPLATE": template,
        "DATASET.HOLD_OUT": hold_out,
        BACKBONE: os.fspath(backbone) if backbone else None,
        "OPTIM.MAX_EPOCH": epochs,
        "SEED": seed,
        "USE_CUDA": resolve_device(device).type == "cuda",
    }
    require(output or not overwrite, "`overwrite` is about the folder `output`. Give that too.")
    folder = Output(Path(output).expanduser(), overwrite) if output else None
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        flags["DATASET.ROOT"] = os.path.abspath(os.path.expanduser(data) if is_path(data) else scratch)
        plan = Plan.of(trainer, attributes, precision, flags, settings or {})
        if folder:
            folder.check()
        staging = Staging(scratch)
        labelled = _read(plan, data, labels, unlabelled, class_names, staging)
        if verbose:
            print(*labelled.summary(), sep="\n", flush=True)
        work = stack.enter_context(folder.working(_job_name(plan, labelled))) if folder else scratch
        with already_read(labelled), torch.inference_mode(False), torch.enable_grad(), silenced(bars=verbose):
            learner, classifier = _train(plan, work)
            remarks = _describe(classifier, learner, labelled, staging)
        if verbose and remarks:
            print(*remarks, sep="\n", flush=True)
        if folder:
            folder.save(classifier, work)
    return classifier


def _read(
    plan: Plan, data: Any, labels: Iterable[Any] | None, pile: Images | None, class_names: ClassNames, staging: Staging
) -> LabelledImages:
    """The data as the dataset image_folder would read it under the plan's settings, with the `pile` added."""
    cfg = plan.config
    require(
        pile is None or self_trains(cfg),
        "Only Blend and ATPBlend learn from unlabelled images, and only with TRAINER.BLEND.SELF_TRAIN. "
        "Use one of them, or leave out --unlabelled.",
    )
    options = read_options(cfg)
    if not is_path(class_names):  # a config key can only name a file
        options = replace(options, class_names=class_names)
    labelled = read_given(data, labels, options, staging)
    require(
        len({item.label for item in labelled.splits.train}) >= 2,
        f"{labelled.path} needs training images of two classes or more, in a folder each or labelled in a table.",
    )
    if pile is not None:
        labelled = with_pile(labelled, pile, staging)
    labelled = replace(labelled, uses_unlabelled=self_trains(cfg))
    return for_training(labelled, cfg.DATASET.HOLD_OUT, cfg.DATASET.NUM_SHOTS)


def _job_name(plan: Plan, labelled: LabelledImages) -> str:
    """The same for the same settings and labelled images, so that only such a call resumes.

    Paths do not count, since images in memory get new ones in every call.
    """
    found = survey(item.impath for split in labelled.splits for item in split)
    images = [[(found[item.impath], item.classname) for item in split] for split in labelled.splits]
    settings = [{**each, "DATASET.ROOT": ""} for each in (plan.settings, plan.search or {})]
    return xxhash.xxh3_64_hexdigest(ascii([settings, images]).encode())


def _train(plan: Plan, work: Path) -> tuple[Trainer, Classifier]:
    """Run the plan in the folder `work`: the attribute search if there is one, then the trainer."""
    settings = plan.settings | {"OUTPUT_DIR": str(work / "train")}
    cfg = resolve(merge([settings]))
    downloads.announce([cfg.MODEL.BACKBONE.NAME, *cfg.TRAINER.BLEND.TOWERS])
    learner = plan.trainer(merge([settings]))
    require(
        learner.clip.has_text or "DATASET.TEMPLATE" not in settings,
        f"{learner.clip.name} has no text tower to read a template. Leave out --template.",
    )
    _check_images(learner)
    learner.check_task(eval_only=False)
    searched_on = []
    if plan.search:
        searched_on = _search(plan.search, work / "search")
        learner = plan.trainer(merge([settings, {ATTRIBUTES_FROM: str(work / "search")}]))
    learner.train()
    checkpoint = models.open_checkpoint(learner.folder.path)
    if searched_on:
        searched = leaks.digests_of(item.impath for item in searched_on)
        checkpoint.image_digests = leaks.joined(checkpoint.image_digests, searched)
    return learner, Classifier(learner.model.eval(), checkpoint)


def _search(settings: dict[str, Any], folder: Path) -> list[Any]:
    """Search for attributes, and return the items that shaped the choice."""
    search = trainer_class(SEARCH)(merge([settings, {"OUTPUT_DIR": str(folder)}]))
    search.train()
    return search.learnt_from()


def _check_images(trainer: Trainer) -> None:
    """Name every unreadable image at once, before any training. What is decoded here is kept for the training.

    A trainer that takes no steps decodes only images that are new to the feature store, and names those that fail.
    It needs this only if a file is already known to be bad.
    """
    feeds = trainer.feeds.values()
    if not trainer.takes_steps and all(survey(item.impath for feed in feeds for item in feed.items).values()):
        return
    failed = []
    with progress("Reading", sum(map(len, feeds)), unit="image") as bar:
        for feed in feeds:
            for error in feed.images.preload():
                failed += [error] if error else []
                bar.update()
    refuse_unreadable(failed, "nothing was trained")


def _describe(classifier: Classifier, learner: Trainer, labelled: LabelledImages, staging: Staging) -> list[str]:
    """Give the classifier its evaluation and its summary. Returns the lines that the training added to that."""
    evaluation = measuring.measure(learner)
    remarks = measuring.remarks(learner, evaluation)
    classifier.summary = labelled.summary() + remarks
    classifier.training_images = len(learner.dataset.train_x)
    if evaluation:
        evaluation = replace(evaluation, summary=classifier.summary, pixel_range=labelled.pixel_range)
        classifier.evaluation = evaluation.renamed(staging.names)
    return remarks
