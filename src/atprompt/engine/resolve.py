"""Replace automatic values with the authors' settings for the trainer, dataset and protocol, and check the result."""

import secrets
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from atprompt.backbones import sources
from atprompt.backbones.tokenizers import tokenizer_of
from atprompt.config import layers, recipes
from atprompt.config.checks import check_effects, check_values
from atprompt.config.shared import ATTRIBUTES, ATTRIBUTES_FROM, BACKBONE, PROTOCOLS
from atprompt.config.tree import get, is_auto, put
from atprompt.engine.configure import default_values, editable, hosts_defaults, options_of, relevant
from atprompt.engine.declaration import TRAINERS, Declaration
from atprompt.engine.initial import take_initial_settings
from atprompt.engine.method import Method
from atprompt.engine.recipe import check_length, recipe
from atprompt.errors import one_of, require
from atprompt.images.threads import usual_workers
from atprompt.runs.folder import RunFolder


def resolve(given: CfgNode, seed: int = -1) -> CfgNode:
    """A frozen copy of `given`, which may be a fork's config, with nothing left automatic.

    `seed` serves if the config has none.
    """
    cfg = editable(given)
    trainer = TRAINERS[cfg.TRAINER.NAME]
    take_initial_settings(cfg)
    _take_trainers_settings(cfg, trainer)
    read_searched(cfg)
    usual = _take_recipe(cfg, trainer)
    layers.fill(cfg, {"DATALOADER.NUM_WORKERS": usual_workers(), "SEED": seed})
    recorded = RunFolder(Path(cfg.RESUME or cfg.OUTPUT_DIR)).settings()
    if cfg.SEED < 0:  # unseeded, but a rerun must resume the same draws
        cfg.SEED = recorded.get("SEED", secrets.randbelow(2**31))

    size = tuple(usual["INPUT.SIZE"])
    require(tuple(cfg.INPUT.SIZE) == size, f"INPUT.SIZE is {cfg.INPUT.SIZE}, and this backbone takes {size}.")
    settings, options = relevant(cfg), options_of(cfg.TRAINER.NAME, cfg.DATASET.NAME)
    check_values(settings, options)
    check_effects(settings, options, layers.origins(cfg), [usual, default_values(), hosts_defaults()], recorded)
    if not trainer.has_optimizer():  # a config file may list Dassl's default
        cfg.OPTIM.MAX_EPOCH = 0
    cfg.freeze()
    return cfg


def idle_keys(cfg: CfgNode) -> list[str]:
    """The keys of a resolved config that have no effect on its run."""
    settings = relevant(cfg)
    return [
        key for key, option in options_of(cfg.TRAINER.NAME, cfg.DATASET.NAME).items() if not option.has_effect(settings)
    ]


def read_searched(cfg: CfgNode) -> None:
    """Replace ATTRIBUTES_FROM with the words that it stands for, so that a saved config needs no other folder."""
    search = relevant(cfg).get(ATTRIBUTES_FROM)
    if search:
        words = RunFolder(Path(search).expanduser()).searched_attributes()
        layers.assign(cfg, ATTRIBUTES, words, f"the search {search}")
        put(cfg, ATTRIBUTES_FROM, "")


def _take_trainers_settings(cfg: CfgNode, trainer: type[Declaration]) -> None:
    """Its own defaults, as another trainer may declare the same keys, and then its choices. The recipe leaves both."""
    origins = layers.origins(cfg)
    for key, option in trainer.own_options().items():
        if key not in origins:
            layers.assign(cfg, key, option.default, layers.RECIPE)
    before = relevant(cfg)
    trainer.choose_settings(cfg)
    for key, value in relevant(cfg).items():
        if value != before[key]:
            origins.setdefault(key, layers.RECIPE)


def _take_recipe(cfg: CfgNode, trainer: type[Declaration]) -> dict[str, Any]:
    """Fill in what nobody chose from the recipe and the backbone, and return all that those two give."""
    keys, prompt_keys = relevant(cfg), trainer.method.prompt_keys()
    usual = {key: value for key, value in _recipe_for(cfg, trainer).items() if key in keys}
    if is_auto(cfg.OPTIM.MAX_EPOCH):
        check_length(trainer, usual)
    layers.fill(cfg, {BACKBONE: usual[BACKBONE]})
    cfg.MODEL.BACKBONE.NAME = sources.absolute(cfg.MODEL.BACKBONE.NAME)
    usual |= _backbones_settings(cfg.MODEL.BACKBONE.NAME)
    if prompt_keys["length"] in keys and prompt_keys["init"] in keys:
        usual |= _agree_on_phrase(cfg, trainer.method, trainer.anchored, usual)
    layers.fill(cfg, usual)
    if trainer.anchored:
        require(
            prompt_keys["length"] in keys,
            f"{trainer.__name__} cannot be anchored: its method has no soft tokens to put attributes among.",
        )
        layers.fill(cfg, {"TRAINER.ATPROMPT.N_ATT": get(cfg, prompt_keys["length"])})
    return usual


def _recipe_for(cfg: CfgNode, trainer: type[Declaration]) -> dict[str, Any]:
    """It first settles the classes and the protocol, on which the recipe depends."""
    data = cfg.DATASET
    layers.fill(cfg, {"DATASET.SUBSAMPLE_CLASSES": recipe(trainer, data.NAME)["DATASET.SUBSAMPLE_CLASSES"]})
    if data.SUBSAMPLE_CLASSES != "all":
        protocol = "base2new"
    else:
        protocol = "transfer" if recipes.transfer_source() == data.NAME and data.NUM_SHOTS == 16 else "fewshot"
    layers.fill(cfg, {"TRAINER.PROTOCOL": protocol})
    return recipe(trainer, data.NAME, one_of("protocol", cfg.TRAINER.PROTOCOL, PROTOCOLS), data.NUM_SHOTS)


def _backbones_settings(name: str) -> dict[str, Any]:
    how = sources.locate(name).preprocess
    return {
        BACKBONE: name,
        "INPUT.SIZE": [how.size] * 2,
        "INPUT.INTERPOLATION": how.interpolation,
        "INPUT.PIXEL_MEAN": list(how.mean),
        "INPUT.PIXEL_STD": list(how.std),
    }


def _agree_on_phrase(cfg: CfgNode, method: type[Method], anchored: bool, usual: dict[str, Any]) -> dict[str, Any]:
    """Changes to the recipe: a chosen phrase sets an automatic length, and a length rules out an unfit phrase."""
    length_key, init_key = method.key(method.length_name), method.key(method.init_name)
    put(cfg, init_key, get(cfg, init_key).replace("_", " "))
    length, phrase = get(cfg, length_key), get(cfg, init_key)
    tokens = len(tokenizer_of(cfg.MODEL.BACKBONE.NAME)(usual[init_key] if is_auto(phrase) else phrase, opens=True))
    if is_auto(phrase):
        length = usual[length_key] if is_auto(length) else length
        fits = length == tokens or (length < tokens and method.freezes_rest)
        return {} if fits else {init_key: ""}
    if not phrase:
        return {}
    keeps_words = method.freezes_rest and not anchored
    if is_auto(length):
        return {} if keeps_words else {length_key: tokens}
    require(
        length == tokens or (length < tokens and keeps_words),
        f"{length_key} is {length}, but {phrase!r} has {tokens} tokens. Set only one of it and {init_key}.",
    )
    return {}
