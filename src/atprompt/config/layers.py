"""Lay settings over a config in turn, and remember which layer set each."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from yacs.config import CfgNode

from atprompt.config.options import Option, Settings
from atprompt.config.shared import ATTRIBUTES, ATTRIBUTES_FROM
from atprompt.config.tree import flatten, get, is_auto, put
from atprompt.errors import unknown

# Where a value came from. A config file is named by its path.
TYPED, GIVEN = "the command line", "the caller"
RECIPE, MODEL = "the recipe", "the loaded model"  # these two are nobody's choice


class Layer(NamedTuple):
    origin: str
    settings: Settings


def origins(cfg: CfgNode) -> dict[str, str]:
    """The layer that last set each key. A key at its default has no entry. Clones of `cfg` have their own copy."""
    return vars(cfg).setdefault("origins", {})


def chosen(cfg: CfgNode) -> dict[str, Any]:
    """The settings that someone chose, and did not leave automatic."""
    values = flatten(cfg)
    keys = [key for key, origin in origins(cfg).items() if origin not in (RECIPE, MODEL)]
    return {key: values[key] for key in keys if not is_auto(values[key])}


def assign(cfg: CfgNode, key: str, value: Any, origin: str) -> None:
    put(cfg, key, value)
    origins(cfg)[key] = origin


def fill(cfg: CfgNode, settings: Settings) -> None:
    """Give the recipe's values to the keys that are still automatic, or that nobody has set."""
    for key, value in settings.items():
        if is_auto(get(cfg, key)) or key not in origins(cfg):
            assign(cfg, key, value, RECIPE)


def current(cfg: CfgNode, key: str) -> Any:
    """The value of `key`, which must be one of the config's."""
    try:
        value = get(cfg, key)
    except KeyError, TypeError:
        value = CfgNode()
    if isinstance(value, CfgNode):
        raise unknown("config key", key, flatten(cfg))
    return value


def apply(cfg: CfgNode, layers: Iterable[Layer | Settings]) -> None:
    """Later layers win."""
    for layer in layers:
        origin, settings = layer if isinstance(layer, Layer) else Layer(GIVEN, layer)
        for key, value in settings.items():
            current(cfg, key)
            assign(cfg, key, value, origin)
            if key == ATTRIBUTES:  # two ways to say one thing, so the later wins
                put(cfg, ATTRIBUTES_FROM, "")


def add_keys(cfg: CfgNode, options: Mapping[str, Option]) -> None:
    """Add the options that `cfg` lacks, at their defaults. Keys that it has keep their values."""
    for key, option in options.items():
        *path, leaf = key.split(".")
        node = cfg
        for name in path:
            if name not in node:
                node[name] = CfgNode()
            node = node[name]
        node.setdefault(leaf, list(option.default) if isinstance(option.default, list) else option.default)
