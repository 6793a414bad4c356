"""Build a run's config in CoOp's order: defaults, dataset file, method file, flags, pairs."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from atprompt import host
from atprompt.config import layers
from atprompt.config.layers import Layer
from atprompt.config.options import Option, Settings, never
from atprompt.config.reading import read_yaml
from atprompt.config.shared import SHARED, hosts_option
from atprompt.config.tree import convert, flatten, is_auto, put
from atprompt.data.dataset import DATASETS
from atprompt.engine.declaration import TRAINERS
from atprompt.errors import UserError, require, unknown


@cache
def hosts_defaults() -> dict[str, Any]:
    """Dassl's, without the groups of its own trainers."""
    return {key: value for key, value in flatten(host.get_cfg_default()).items() if not _in_a_group(key)}


def _in_a_group(key: str) -> bool:
    return key.startswith("TRAINER.") and key.count(".") > 1


def extend_cfg(cfg: CfgNode) -> None:
    """Add every key of ours that `cfg` lacks. Keys that it has keep their values."""
    layers.add_keys(cfg, SHARED | _trainers_options(*TRAINERS))


@cache
def _trainers_options(*trainers: Any) -> dict[str, Option]:
    """The keys that any of these trainers reads, each as the first declares it. `resolve` gives a run its own."""
    options: dict[str, Option] = {}
    for trainer in trainers:
        options |= {key: option for key, option in trainer.own_options().items() if key not in options}
    return options


def defaults() -> CfgNode:
    cfg = host.get_cfg_default()
    extend_cfg(cfg)
    for key, option in SHARED.items():
        put(cfg, key, option.default)
    return cfg


def default_values() -> Settings:
    """`defaults`, by dotted key."""
    return _default_values(*TRAINERS)


@cache
def _default_values(*trainers: Any) -> Settings:
    """The arguments only key the cache: each new trainer may bring keys."""
    return flatten(defaults())


def editable(given: CfgNode) -> CfgNode:
    """An unfrozen copy with all our keys. A value that was set through yacs, as a fork's are, counts as chosen."""
    cfg = given.clone()
    cfg.defrost()
    extend_cfg(cfg)
    origins, initial = layers.origins(cfg), default_values()
    for key, value in flatten(cfg).items():
        if value != initial.get(key):
            origins.setdefault(key, "the config")
    return cfg


def relevant(cfg: CfgNode) -> dict[str, Any]:
    """The settings of a run, without other trainers' keys."""
    own = TRAINERS[cfg.TRAINER.NAME].own_options()
    return {key: value for key, value in flatten(cfg).items() if key in own or not _in_a_group(key)}


def chosen(cfg: CfgNode) -> dict[str, Any]:
    """The settings of a run that someone chose."""
    cfg = editable(cfg)
    keys = relevant(cfg)
    return {key: value for key, value in layers.chosen(cfg).items() if key in keys}


def options_of(trainer_name: str, dataset_name: str = "") -> dict[str, Option]:
    """Every option of a run of this trainer, each with the condition under which it has an effect there."""
    trainer = TRAINERS[trainer_name]
    hosts_dataset = bool(dataset_name) and dataset_name not in DATASETS
    options = {key: hosts_option(key, value, hosts_dataset) for key, value in hosts_defaults().items()} | SHARED
    for key in options:
        if key.startswith(trainer.unread_keys()):
            options[key] = replace(options[key], needs=never(f"on {trainer_name}"))
    return options | trainer.own_options()


def applicable(trainer_name: str, settings: Settings) -> dict[str, Any]:
    """Without the keys that only other trainers read."""
    trainer = TRAINERS[trainer_name]
    others = _trainers_options(*TRAINERS).keys() - trainer.own_options().keys()
    return {
        key: value for key, value in settings.items() if key not in others and not key.startswith(trainer.unread_keys())
    }


def read_flat(name: str | Path) -> dict[str, Any]:
    """The settings of a config file, as they are written."""
    tree = read_yaml(name) or {}
    require(isinstance(tree, dict), f"{name} must hold keys and values, such as 'OPTIM: {{LR: 0.002}}'.")
    return flatten(tree)


def read_config(name: str | Path) -> dict[str, Any]:
    """The settings of a config file, in their keys' types. Its automatic values leave what an earlier file chose."""
    cfg, settings = defaults(), {}
    for key, written in read_flat(name).items():
        default = layers.current(cfg, key)
        value = convert(key, written, default)
        if not (is_auto(value) and is_auto(default)):
            settings[key] = value
    return settings


def merge(given: Iterable[Layer | Settings]) -> CfgNode:
    """Our defaults, overridden by each layer in turn, frozen. Automatic values are left for `resolve`."""
    cfg, initial = defaults(), default_values()
    cfg.DATASET.ROOT = os.environ.get("DATA", "")
    layers.apply(cfg, given)
    for key in ("OUTPUT_DIR", "RESUME"):  # no shell expands ~ in a config file
        cfg[key] = os.path.expanduser(cfg[key])
    require(cfg.TRAINER.NAME, f"Name a trainer with --trainer: {', '.join(sorted(TRAINERS.names()))}.")
    require(
        cfg.DATASET.NAME,
        "Name a dataset, as in --dataset eurosat or --dataset-config-file configs/datasets/eurosat.yaml.",
    )
    if cfg.DATASET.NAME not in DATASETS and cfg.DATASET.NAME not in host.DATASET_REGISTRY.registered_names():
        raise unknown("dataset", cfg.DATASET.NAME, sorted(DATASETS.names()))
    used, origins = relevant(cfg), layers.origins(cfg)
    others = [
        key
        for key, value in flatten(cfg).items()
        if key not in used and (value != initial[key] or origins.get(key) == layers.TYPED)
    ]
    if others:
        keys = ", ".join(TRAINERS[cfg.TRAINER.NAME].own_options())
        verb = "has" if len(others) == 1 else "have"
        raise UserError(f"{', '.join(others)} {verb} no effect on {cfg.TRAINER.NAME}, which reads only: {keys}.")
    cfg.freeze()
    return cfg
