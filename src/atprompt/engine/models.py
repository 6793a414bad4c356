"""From a config to a model, and between a model and its checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from yacs.config import CfgNode

from atprompt.backbones.backbone import Backbone, load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.config import layers
from atprompt.config.shared import BACKBONE, INIT_WEIGHTS
from atprompt.engine.configure import chosen, defaults, editable, relevant
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.method import Method
from atprompt.engine.opening import open_checkpoint as open_checkpoint
from atprompt.engine.resolve import read_searched, resolve
from atprompt.errors import UserError, require
from atprompt.prompts.layout import Layout, from_json, to_json
from atprompt.runs.checkpoint import Checkpoint

INPUT_KEYS = ["INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"]
# A checkpoint has these too, but a test on another dataset takes that dataset's.
DATASET_KEYS = ["DATASET.NAME", "DATASET.TEMPLATE", "INPUT.TRANSFORMS", "INPUT.RRCROP_SCALE"]


def backbone_of(cfg: CfgNode, device: torch.device | None = None) -> Backbone:
    """On `device`, or by default on the one that the config asks for."""
    group = TRAINERS[cfg.TRAINER.NAME].method.group()
    return load_backbone(cfg.MODEL.BACKBONE.NAME, device or pick_device(cfg.USE_CUDA), cfg.TRAINER[group].PREC)


def new_model(cfg: CfgNode, clip: Backbone, classes: Sequence[str], layout: Layout | None = None) -> Method:
    """A model whose random start depends on the seed alone, on every host and device."""
    trainer = TRAINERS[cfg.TRAINER.NAME]
    if layout is None:
        layout = trainer.method.make_layout(cfg, trainer.anchored)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.SEED)
        return trainer.method(clip, cfg, classes, layout, trainer.anchored).to(clip.device)


def checkpoint_of(model: Method, epoch: int) -> Checkpoint:
    name, settings = model.cfg.TRAINER.NAME, relevant(model.cfg)
    tensors = model.state_dict()
    require(
        all(tensor.isfinite().all() for tensor in tensors.values()),
        f"The weights are not finite after epoch {epoch}. The last good checkpoint is kept. Lower OPTIM.LR.",
    )
    keys = [BACKBONE, *INPUT_KEYS, *DATASET_KEYS, *TRAINERS[name].own_options()]
    kept = {key: settings[key] for key in keys if not key.endswith(".PREC")}
    checkpoint = Checkpoint(name, model.clip.fingerprint, model.classes, to_json(model.layout), kept, epoch, tensors)
    if model.state is not None:
        checkpoint.state_values, checkpoint.state_tensors = model.state.split()
    return checkpoint


def load_into(model: Method, checkpoint: Checkpoint) -> None:
    """Give `model` the checkpoint's trained tensors, and its state if it has one."""
    model.load_tensors(checkpoint.tensors, checkpoint.source)
    if model.state_type and checkpoint.state_tensors:
        model.state = model.state_type.joined(checkpoint.state_values, checkpoint.state_tensors, model.clip.device)


def adopt(given: CfgNode, checkpoint: Checkpoint) -> CfgNode:
    """`given`, with the checkpoint's settings for the model. A setting chosen otherwise is refused."""
    cfg = editable(given)
    name = cfg.TRAINER.NAME
    require(
        checkpoint.trainer == name,
        f"{checkpoint.source} was trained by {checkpoint.trainer}, not {name}. Use --trainer {checkpoint.trainer}.",
    )
    read_searched(cfg)
    layers.assign(cfg, INIT_WEIGHTS, "", layers.MODEL)  # where its training started is nothing to a test
    choices, keys = chosen(cfg), relevant(cfg)
    own_options = TRAINERS[name].own_options()
    same_dataset = checkpoint.settings.get("DATASET.NAME") == cfg.DATASET.NAME
    for key, value in (TRAINERS[name].former_settings() | checkpoint.settings).items():
        if key not in keys or (key in DATASET_KEYS and (key in choices or not same_dataset)):
            continue
        may_have_moved = key == BACKBONE or (key in own_options and own_options[key].names_weights)
        if key in choices and may_have_moved:  # the weights are compared instead
            continue
        if key in choices and _spaced(choices[key]) != _spaced(value):
            raise UserError(f"{checkpoint.source} has {key} {value!r}, not {choices[key]!r}. Leave that setting out.")
        layers.assign(cfg, key, value, layers.MODEL)
    cfg.freeze()
    return cfg


def _spaced(value: Any) -> Any:
    return value.replace("_", " ") if isinstance(value, str) else value


def restore(checkpoint: Checkpoint, cfg: CfgNode, clip: Backbone) -> Method:
    """The checkpoint's model, under a config that has adopted it."""
    require(
        checkpoint.fingerprint == clip.fingerprint,
        f"{checkpoint.source} was trained on the backbone {checkpoint.settings[BACKBONE]}, "
        f"and the weights of {clip.name} are different. Give the backbone that it was trained on.",
    )
    model = new_model(cfg, clip, checkpoint.classes, from_json(checkpoint.layout))
    load_into(model, checkpoint)
    return model.eval()


def restore_alone(checkpoint: Checkpoint, device: torch.device, precision: str, choices: dict[str, Any]) -> Method:
    """The checkpoint's model outside any run. `choices` are settings, which must agree with it."""
    cfg = defaults()
    own = {
        "TRAINER.NAME": checkpoint.trainer,
        "DATASET.NAME": checkpoint.settings.get("DATASET.NAME", ""),
        "SEED": 0,
        TRAINERS[checkpoint.trainer].method.key("PREC"): precision,
    }
    layers.apply(cfg, [own, choices])
    cfg = resolve(adopt(cfg, checkpoint))
    return restore(checkpoint, cfg, backbone_of(cfg, device))
