"""From a config to a model, and between a model and its checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from atprompt import registry
from atprompt.clip.backbone import Backbone, load_backbone
from atprompt.config.keys import defaults, extend_cfg, own_keys, relevant
from atprompt.config.resolve import read_searched, resolve
from atprompt.config.tree import flatten, is_auto, put
from atprompt.engine.checkpoint import Checkpoint
from atprompt.engine.folder import RunFolder
from atprompt.engine.method import Method
from atprompt.engine.releases import find_release, read_release
from atprompt.errors import UserError, require
from atprompt.prompts.layout import Layout, from_json, to_json

BACKBONE = "MODEL.BACKBONE.NAME"
INPUT_KEYS = ["INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"]
PATH_KEYS = ("BACKBONE.NAME", "_BACKBONE")  # files may move, so weights are compared instead
CONTEXT_KEYS = ["DATASET.NAME", "DATASET.TEMPLATE", "INPUT.TRANSFORMS"]  # saved, but a test elsewhere has its own


def backbone_of(cfg: CfgNode, device: torch.device) -> Backbone:
    group = registry.trainer(cfg.TRAINER.NAME).method.group()
    return load_backbone(cfg.MODEL.BACKBONE.NAME, device, cfg.TRAINER[group].PREC)


def new_model(cfg: CfgNode, clip: Backbone, classes: Sequence[str], layout: Layout | None = None) -> Method:
    """A model whose random start depends on the seed alone, on every host and device."""
    trainer = registry.trainer(cfg.TRAINER.NAME)
    if layout is None:
        layout = trainer.method.make_layout(cfg, trainer.anchored)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.SEED)
        return trainer.method(clip, cfg, classes, layout, trainer.anchored).to(clip.device)


def checkpoint_of(model: Method, epoch: int) -> Checkpoint:
    name, settings = model.cfg.TRAINER.NAME, relevant(model.cfg)
    keys = [BACKBONE, *INPUT_KEYS, *CONTEXT_KEYS, *own_keys(registry.trainer(name))]
    kept = {key: settings[key] for key in keys if not key.endswith(".PREC")}
    described = (name, model.clip.fingerprint, model.classes, to_json(model.layout), kept, epoch)
    return Checkpoint(*described, notes=model.notes, tensors=model.state_dict(), extras=model.extras)


def open_checkpoint(path: Path, epoch: int | None = None, known: dict[str, Any] | None = None) -> Checkpoint:
    """The final model, or that of `epoch`, from a file or folder of ours or of a release.

    `known` supplies settings that a release's file omits.
    """
    require(path.exists(), f"There is no model at {path}. Train one there first, or correct the path.")
    folder = RunFolder(path)
    if path.is_dir() and (folder.record.is_file() or folder.model.is_file()):
        path = folder.epoch(epoch) if epoch is not None and folder.epoch(epoch).is_file() else folder.model
        require(path.is_file(), f"{folder.path} holds no trained model. Rerun its training command to finish it.")
    if path.suffix != ".safetensors":
        return read_release(find_release(path, epoch), known or {})
    checkpoint = Checkpoint.read(path)
    require(
        epoch in (None, checkpoint.epoch),
        f"{path} is from epoch {checkpoint.epoch}, and epoch {epoch} was not kept. "
        "Leave out --load-epoch, or train with TRAIN.CHECKPOINT_FREQ.",
    )
    return checkpoint


def chosen_settings(cfg: CfgNode) -> dict[str, Any]:
    """The settings of an unresolved config that someone chose."""
    initial = flatten(defaults())
    return {key: value for key, value in relevant(cfg).items() if not is_auto(value) and value != initial.get(key)}


def adopt(given: CfgNode, checkpoint: Checkpoint) -> CfgNode:
    """`given`, with the checkpoint's settings for the model. A setting chosen otherwise is refused."""
    cfg = given.clone()
    cfg.defrost()
    extend_cfg(cfg)
    name = cfg.TRAINER.NAME
    require(
        checkpoint.trainer == name,
        f"{checkpoint.source} was trained by {checkpoint.trainer}, not {name}. Use --trainer {checkpoint.trainer}.",
    )
    read_searched(cfg)
    chosen, keys = chosen_settings(cfg), relevant(cfg)
    for key, value in checkpoint.settings.items():
        if key not in keys or (key in chosen and (key in CONTEXT_KEYS or key.endswith(PATH_KEYS))):
            continue
        if key in CONTEXT_KEYS and checkpoint.settings.get("DATASET.NAME") != cfg.DATASET.NAME:
            continue
        if key in chosen and _spaced(chosen[key]) != _spaced(value):
            raise UserError(f"{checkpoint.source} has {key} {value!r}, not {chosen[key]!r}. Leave that setting out.")
        put(cfg, key, value)
    cfg.freeze()
    return cfg


def _spaced(value: Any) -> Any:
    return value.replace("_", " ") if isinstance(value, str) else value


def restore(checkpoint: Checkpoint, cfg: CfgNode, clip: Backbone) -> Method:
    require(
        checkpoint.fingerprint == clip.fingerprint,
        f"{checkpoint.source} was trained on the backbone {checkpoint.settings[BACKBONE]}, "
        f"and the weights of {clip.name} are different. Give the backbone that it was trained on.",
    )
    model = new_model(cfg, clip, checkpoint.classes, from_json(checkpoint.layout))
    model.load_tensors(checkpoint.tensors, checkpoint.source)
    model.notes = checkpoint.notes
    model.extras = {name: tensor.to(clip.device) for name, tensor in checkpoint.extras.items()}
    return model.eval()


def restore_alone(checkpoint: Checkpoint, device: torch.device, precision: str, chosen: dict[str, Any]) -> Method:
    """The checkpoint's model outside any run. `chosen` settings must agree with it."""
    cfg = defaults()
    group = registry.trainer(checkpoint.trainer).method.group()
    own = {"TRAINER.NAME": checkpoint.trainer, "SEED": 0, f"TRAINER.{group}.PREC": precision}
    for key, value in (own | {"DATASET.NAME": checkpoint.settings.get("DATASET.NAME", "")} | chosen).items():
        put(cfg, key, value)
    cfg = resolve(adopt(cfg, checkpoint))
    return restore(checkpoint, cfg, backbone_of(cfg, device))
