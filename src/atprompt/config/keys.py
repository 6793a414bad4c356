"""The keys that we add to the host's, and our defaults. Each method declares its own beside its code."""

from typing import TYPE_CHECKING, Any

from yacs.config import CfgNode

from atprompt import host, registry
from atprompt.config.tree import AUTO, flatten, put

if TYPE_CHECKING:
    from atprompt.engine.trainer import Trainer

SHARED_KEYS = {
    "DATASET.SUBSAMPLE_CLASSES": AUTO,  # all, base or new
    "DATASET.TEMPLATE": AUTO,  # the zero-shot sentence, with {} for the class name
    "DATASET.HOLD_OUT": True,  # whether your own images, if they have no test split, give up a fifth to make one
    "DATASET.TITLE": "",  # what reports call your own images; by default, the name of their folder or table
    "DATASET.LABEL_COLUMN": "",  # of a table of your own images, like the next two
    "DATASET.PATH_COLUMN": "",
    "DATASET.IMAGE_ROOT": "",
    "DATASET.CLASS_NAMES": "",  # a file that names numbered classes
    "TRAINER.PROTOCOL": AUTO,  # whose settings apply: base2new, transfer or fewshot
}
ATTRIBUTE_KEYS = {
    "TRAINER.ATPROMPT.ATTRIBUTES": [AUTO],
    "TRAINER.ATPROMPT.ATTRIBUTES_FROM": "",  # a search's output folder
    "TRAINER.ATPROMPT.N_ATT": -1,  # soft tokens before each attribute; automatic: as many as before the class
    "TRAINER.ATPROMPT.PLACEMENT": AUTO,
    "TRAINER.ATPROMPT.DROP": AUTO,
    "TRAINER.ATPROMPT.WORDS": True,  # False gives the matched control
}
# Dassl's defaults for these keys are wrong for CLIP. Our method files repeat them for the sake of forks.
CLIP_DEFAULTS = {
    "DATALOADER.NUM_WORKERS": -1,
    "DATALOADER.TRAIN_X.BATCH_SIZE": -1,
    "DATALOADER.TEST.BATCH_SIZE": 100,
    "INPUT.SIZE": (-1, -1),
    "INPUT.INTERPOLATION": AUTO,
    "INPUT.TRANSFORMS": (AUTO,),
    "INPUT.RRCROP_SCALE": (-1.0, -1.0),
    "INPUT.PIXEL_MEAN": [-1.0] * 3,
    "INPUT.PIXEL_STD": [-1.0] * 3,
    "MODEL.BACKBONE.NAME": AUTO,
    "OPTIM.NAME": "sgd",
    "OPTIM.LR": -1.0,
    "OPTIM.MAX_EPOCH": -1,
    "OPTIM.LR_SCHEDULER": "cosine",
    "OPTIM.WARMUP_EPOCH": 1,
    "OPTIM.WARMUP_TYPE": "constant",
    "TRAIN.PRINT_FREQ": 100,
}


def own_keys(trainer: type["Trainer"]) -> dict[str, Any]:
    """The keys under TRAINER that `trainer` reads, with their defaults."""
    return flatten(trainer.method.keys, "TRAINER.") | (ATTRIBUTE_KEYS if trainer.anchored else {})


def extend_cfg(cfg: CfgNode) -> None:
    """Add every key of ours that `cfg` lacks. Keys that it has keep their values."""
    added: dict[str, Any] = dict(SHARED_KEYS)
    for trainer in registry.trainers().values():
        added |= own_keys(trainer)
    for key, value in added.items():
        *path, leaf = key.split(".")
        node = cfg
        for name in path:
            node = node.setdefault(name, CfgNode())
        node.setdefault(leaf, list(value) if isinstance(value, list) else value)


def defaults() -> CfgNode:
    cfg = host.get_cfg_default()
    extend_cfg(cfg)
    for key, value in CLIP_DEFAULTS.items():
        put(cfg, key, value)
    return cfg


def relevant(cfg: CfgNode) -> dict[str, Any]:
    """The settings of a run, without other trainers' keys."""
    own = own_keys(registry.trainer(cfg.TRAINER.NAME))
    return {
        key: value
        for key, value in flatten(cfg).items()
        if key in own or not key.startswith("TRAINER.") or key.count(".") == 1
    }
