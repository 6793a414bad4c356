"""Our checkpoint from one of CoOp's, MaPLe's, PromptSRC's, PromptKD's, DePT's, ATPrompt's or AAPL's."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from atprompt.errors import UserError, require
from atprompt.prompts.layout import CONTEXT, to_json
from atprompt.releases.checkpoints import CLASSES, Release, find_release
from atprompt.runs.checkpoint import Checkpoint

Tensors = dict[str, Tensor]
DEEP_CONTEXT = f"prompt.deep.{CONTEXT}"


def coop(release: Release) -> Tensors:
    release.settings["TRAINER.COOP.CSC"] = release["ctx"].ndim == 3
    return release.prompt("COOP", movable=True)


def cocoop(release: Release) -> Tensors:
    return release.prompt("COCOOP") | _meta_net(release)


def aapl(release: Release) -> Tensors:
    return release.prompt("AAPL", "learnable_attr", length="N_ATTR", init="ATTR_INIT") | _meta_net(release)


def _meta_net(release: Release) -> Tensors:
    names = [f"meta_net.linear{layer}.{kind}" for layer in (1, 2) for kind in ("weight", "bias")]
    return {name: release[name] for name in names}


def dept(release: Release) -> Tensors:
    release.recall("TRAINER.LINEAR_PROBE.WEIGHT", 0.7)
    tensors = release.prompt("COOP", movable=True)
    for kind in ("scale", "bias"):
        tensors[f"image_map.{kind}"] = release[f"film_lp_img.{kind}"]
        tensors[f"text_map.{kind}"] = release[f"film_lp_text.{kind}"]
    return tensors | {f"head.{kind}": release[f"linear_probe_proj.{kind}"] for kind in ("weight", "bias")}


def maple(release: Release) -> Tensors:
    tensors, deep = release.prompt("MAPLE"), release.stack("compound_prompts_text.{}")
    release.settings["TRAINER.MAPLE.PROMPT_DEPTH"] = 1 + len(deep)
    if deep:
        tensors[DEEP_CONTEXT] = release.join(deep)
    for kind in ("weight", "bias"):
        later = release.stack(f"compound_prompt_projections.{{}}.{kind}")
        tensors[f"coupling_{kind}"] = release.join([release[f"proj.{kind}"], *later])
    return tensors


def promptsrc(release: Release) -> Tensors:
    deep = release.stack("text_encoder.transformer.resblocks.{}.VPT_shallow", first=1)
    release.settings["TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT"] = 1 + len(deep)
    tensors = _visual_prompts(release, "PROMPTSRC") | release.prompt("PROMPTSRC", length="N_CTX_TEXT")
    return tensors | ({DEEP_CONTEXT: release.join(deep)} if deep else {})


def promptkd(release: Release) -> Tensors:
    tensors = _visual_prompts(release, "PROMPTKD")
    for layer, kinds in {0: [], 1: ["running_mean", "running_var", "num_batches_tracked"], 3: []}.items():
        for kind in ["weight", "bias", *kinds]:
            tensors[f"projector.{layer}.{kind}"] = release[f"VPT_image_trans.conv1.{layer}.{kind}"].squeeze()
    return tensors


def _visual_prompts(release: Release, group: str) -> Tensors:
    deep = release.stack("image_encoder.transformer.resblocks.{}.VPT_shallow", first=1)
    visual = release.join([release["image_encoder.VPT"], *deep])
    release.settings[f"TRAINER.{group}.PROMPT_DEPTH_VISION"] = len(visual)
    release.settings[f"TRAINER.{group}.N_CTX_VISION"] = visual.shape[1]
    return {"visual": visual}


# Our trainer, a key that marks its release's files, and the translation. The first that matches is taken.
FORMATS: list[tuple[str, str, Callable[[Release], Tensors]]] = [
    ("PromptKD", r"VPT_image_trans\.", promptkd),
    ("AAPL", "learnable_attr$", aapl),
    ("CoCoOp", r"meta_net\.", cocoop),
    ("DePT", "film_lp_|linear_probe_proj", dept),
    ("MaPLe", r"compound_prompt|proj\.", maple),
    ("PromptSRC", r"image_encoder\.VPT$|.*\.VPT_shallow$", promptsrc),
    ("CoOp", "ctx$", coop),
]


def read_release(path: Path, epoch: int | None, known: dict[str, Any]) -> Checkpoint:
    """From a release's file, or its run's folder. `known` supplies settings that the file omits."""
    path = find_release(path, epoch)
    release = Release(path, known)
    require(
        epoch in (None, release.epoch) or path.name.endswith(f"-{epoch}"),
        f"{path} is from epoch {release.epoch}, not {epoch}. Leave out the epoch, or give the run's folder.",
    )
    matching = (entry for entry in FORMATS if any(re.match(entry[1], key) for key in release.state))
    try:
        trainer, _, translate = next(matching)
    except StopIteration:
        raise UserError(f"{path} holds no prompt of a release that we read.") from None
    tensors = translate(release)
    if release.assumed:
        warnings.warn(f"{path} does not record all settings. Assuming {', '.join(release.assumed)}.", stacklevel=2)
    return Checkpoint(
        f"ATP{trainer}" if release.attributes else trainer,
        release.clip.fingerprint,
        release.classes or release.logged_classes(),
        to_json(release.layout),
        release.settings,
        release.epoch,
        tensors,
        source=str(path),
    )


def omitted_settings(
    class_position: str | None, head_weight: float | None, teacher: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """What the releases' files omit, from the arguments of `atprompt.load` to config keys."""
    given = {
        "TRAINER.COOP.CLASS_TOKEN_POSITION": class_position,
        "TRAINER.LINEAR_PROBE.WEIGHT": head_weight,
        "TRAINER.PROMPTKD.TEACHER": teacher and os.fspath(teacher),
    }
    return {key: value for key, value in given.items() if value is not None}


def known_classes(classes: Sequence[str] | None) -> dict[str, Any]:
    """As an entry of `known`, for files that do not record their classes."""
    return {CLASSES: classes} if classes else {}
