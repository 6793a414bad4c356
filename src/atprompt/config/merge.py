"""Build a config in CoOp's order: defaults, dataset file, method file, flags, pairs."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from atprompt import registry
from atprompt.config.keys import defaults, own_keys, relevant
from atprompt.config.tree import convert, flatten, get, is_auto, put
from atprompt.errors import UserError, require, unknown
from atprompt.files import read_text

PACKAGED = Path(str(files("atprompt.configs")))
WORDS, SEARCHED = "TRAINER.ATPROMPT.ATTRIBUTES", "TRAINER.ATPROMPT.ATTRIBUTES_FROM"
RENAMED = {
    r"TRAINER\.ATPROMPT\.(ATT\d_TEXT|ATT_NUM)": f"{WORDS}, a list such as [color, shape]",
    r"TRAINER\.ATPROMPT\.N_ATT\d": "TRAINER.ATPROMPT.N_ATT",
    r"TRAINER\.ATPROMPT\.USE_ATPROMPT": "a trainer whose name starts with ATP",
    r"TRAINER\.COOP\.ATT\d_TEXT": "TRAINER.SEARCH.BASES",
    r"TRAINER\.COOP\.N_ATT\d": "TRAINER.SEARCH.N_ATT",
}

Settings = Mapping[str, Any]


def read_yaml(name: str | Path) -> Any:
    """A YAML file. `configs/...` means the packaged file wherever no such file is at hand."""
    path = Path(name).expanduser()
    if not path.exists() and path.parts[:1] == ("configs",):
        path = PACKAGED.joinpath(*path.parts[1:])
    if not path.is_file():
        shipped = sorted(f"configs/{file.relative_to(PACKAGED)}" for file in PACKAGED.rglob("*.yaml"))
        raise unknown("config file", str(name), shipped)
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error


def read_config(name: str | Path) -> dict[str, Any]:
    """The settings of a config file. Its automatic values leave what an earlier file chose."""
    tree = read_yaml(name) or {}
    require(isinstance(tree, dict), f"{name} must hold keys and values, such as 'OPTIM: {{LR: 0.002}}'.")
    cfg = defaults()
    settings = {key: convert(key, value, _current(cfg, key)) for key, value in flatten(tree).items()}
    return {key: value for key, value in settings.items() if not (is_auto(value) and is_auto(get(cfg, key)))}


def read_pairs(words: Sequence[str]) -> dict[str, str]:
    require(len(words) % 2 == 0, f"Settings come in KEY VALUE pairs, and one is short in: {' '.join(words)}")
    settings: dict[str, str] = {}
    for key, value in zip(words[::2], words[1::2]):
        settings.pop(key, None)  # keep them in the order in which they were last set
        settings[key] = value
    return settings


def _current(cfg: CfgNode, key: str) -> Any:
    try:
        if not isinstance(value := get(cfg, key), CfgNode):
            return value
    except (KeyError, TypeError):
        pass
    for pattern, ours in RENAMED.items():
        require(not re.fullmatch(pattern, key), f"{key} is a key of ATPrompt's release. Use {ours}.")
    raise unknown("config key", key, flatten(cfg))


def merge(layers: Iterable[Settings]) -> CfgNode:
    """Our defaults, overridden by each layer in turn. Automatic values are left for the trainer to resolve."""
    cfg = defaults()
    initial = flatten(cfg)
    cfg.DATASET.ROOT = os.environ.get("DATA", "")
    for layer in layers:
        for key, value in layer.items():
            _current(cfg, key)
            put(cfg, key, value)
            if key == WORDS:  # two ways to say one thing, so the later wins
                put(cfg, SEARCHED, "")
    require(cfg.TRAINER.NAME, f"Name a trainer with --trainer: {', '.join(sorted(registry.trainers()))}.")
    require(
        cfg.DATASET.NAME,
        "Name a dataset, as in --dataset eurosat or --dataset-config-file configs/datasets/eurosat.yaml.",
    )
    registry.check_dataset_name(cfg.DATASET.NAME)
    used = relevant(cfg)
    for key, value in flatten(cfg).items():
        if key not in used and value != initial[key]:
            keys = ", ".join(own_keys(registry.trainer(cfg.TRAINER.NAME)))
            raise UserError(f"{key} has no effect on {cfg.TRAINER.NAME}. Remove it. That trainer reads: {keys}.")
    cfg.freeze()
    return cfg
