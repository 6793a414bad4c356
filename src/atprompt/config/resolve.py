"""Replace automatic values with the authors' settings for the trainer, dataset and protocol."""

import secrets
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yacs.config import CfgNode

from atprompt import registry
from atprompt.clip import weights
from atprompt.clip.backbone import tokenize
from atprompt.config.checks import check
from atprompt.config.keys import extend_cfg, relevant
from atprompt.config.merge import PACKAGED, SEARCHED, WORDS, read_yaml
from atprompt.config.tree import get, is_auto, put
from atprompt.engine.folder import RunFolder
from atprompt.errors import one_of, require
from atprompt.images.threads import usual_workers

if TYPE_CHECKING:
    from atprompt.engine.trainer import Trainer

PROTOCOLS = ["base2new", "transfer", "fewshot"]


@cache
def _table() -> dict[str, Any]:
    return read_yaml(PACKAGED / "settings.yaml")


def transfer_source() -> str:
    return _table()["transfer_source"]


def recipe(trainer: type["Trainer"], dataset: str, protocol: str = "base2new", shots: int = 16) -> dict[str, Any]:
    """The value of every automatic key: the rules of `configs/settings.yaml` that apply, later ones winning."""
    facts: dict[str, list[Any]] = {
        "trainer": [cls.__name__ for cls in trainer.__mro__],
        "anchored": [trainer.anchored],
        "dataset": [dataset],
        "protocol": [protocol],
        "shots": [shots],
    }
    names = _table()["names"] | {"length": trainer.method.length_key(), "init": trainer.method.init_key()}
    names["position"] = f"TRAINER.{trainer.method.group()}.CLASS_TOKEN_POSITION"
    settings: dict[str, Any] = {}
    for rule in _table()["rules"]:
        conditions = {
            fact: value if isinstance(value, list) else [value] for fact, value in rule.get("when", {}).items()
        }
        if all(set(facts[fact]) & set(values) for fact, values in conditions.items()):
            settings |= {names.get(key, key): value for key, value in rule.items() if key != "when"}
    return settings


def resolve(given: CfgNode, seed: int = -1) -> CfgNode:
    """A frozen copy of `given` with nothing left automatic. `given` may be a fork's frozen config."""
    cfg = given.clone()
    cfg.defrost()
    extend_cfg(cfg)
    trainer, data = registry.trainer(cfg.TRAINER.NAME), cfg.DATASET
    keys = relevant(cfg)
    trainer.choose_settings(cfg)

    if is_auto(data.SUBSAMPLE_CLASSES):
        data.SUBSAMPLE_CLASSES = recipe(trainer, data.NAME)["DATASET.SUBSAMPLE_CLASSES"]
    if is_auto(cfg.TRAINER.PROTOCOL):
        transfer = transfer_source() == data.NAME and data.NUM_SHOTS == 16
        cfg.TRAINER.PROTOCOL = "base2new" if data.SUBSAMPLE_CLASSES != "all" else "transfer" if transfer else "fewshot"
    settings = recipe(trainer, data.NAME, one_of("protocol", cfg.TRAINER.PROTOCOL, PROTOCOLS), data.NUM_SHOTS)
    if trainer.method.length_key() in keys and trainer.method.init_key() in keys:
        _agree_on_phrase(cfg, trainer, settings)
    read_searched(cfg)
    _fill(cfg, {key: value for key, value in settings.items() if key in keys})

    cfg.MODEL.BACKBONE.NAME = weights.absolute(cfg.MODEL.BACKBONE.NAME)
    source = weights.locate(cfg.MODEL.BACKBONE.NAME)
    size = (source.image_size,) * 2
    _fill(cfg, {"INPUT.SIZE": size, "INPUT.PIXEL_MEAN": source.mean, "INPUT.PIXEL_STD": source.std})
    require(tuple(cfg.INPUT.SIZE) == size, f"INPUT.SIZE is {cfg.INPUT.SIZE}, and this backbone takes {size}.")
    _fill(cfg, {"DATALOADER.NUM_WORKERS": usual_workers()})
    if trainer.anchored:
        _fill(cfg, {"TRAINER.ATPROMPT.N_ATT": get(cfg, trainer.method.length_key())})
    _fill(cfg, {"SEED": seed})
    if cfg.SEED < 0:  # unseeded, but a rerun must resume the same draws
        cfg.SEED = RunFolder(Path(cfg.RESUME or cfg.OUTPUT_DIR)).settings().get("SEED", secrets.randbelow(2**31))
    check(cfg)
    cfg.freeze()
    return cfg


def read_searched(cfg: CfgNode) -> None:
    """Replace ATTRIBUTES_FROM with the words that it stands for, so that a saved config needs no other folder."""
    if searched := relevant(cfg).get(SEARCHED):
        put(cfg, WORDS, RunFolder(Path(searched).expanduser()).searched_attributes())
        put(cfg, SEARCHED, "")


def _fill(cfg: CfgNode, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if is_auto(get(cfg, key)):
            put(cfg, key, value)


def _agree_on_phrase(cfg: CfgNode, trainer: type["Trainer"], settings: dict[str, Any]) -> None:
    """A phrase that the user gives decides an automatic length; a length that they give rules out an unfit phrase."""
    length_key, init_key = trainer.method.length_key(), trainer.method.init_key()
    put(cfg, init_key, get(cfg, init_key).replace("_", " "))
    length, phrase = get(cfg, length_key), get(cfg, init_key)
    if is_auto(phrase):
        tokens = len(tokenize(settings[init_key]))
        if not is_auto(length) and (length > tokens or (length < tokens and not trainer.method.freezes_rest)):
            settings[init_key] = ""
    elif phrase and is_auto(length):
        if trainer.anchored or not trainer.method.freezes_rest:
            settings[length_key] = len(tokenize(phrase))
    elif phrase:
        tokens = len(tokenize(phrase))
        require(
            length == tokens or (length < tokens and trainer.method.freezes_rest and not trainer.anchored),
            f"{length_key} is {length}, but {phrase!r} has {tokens} tokens. Set only one of it and {init_key}.",
        )
