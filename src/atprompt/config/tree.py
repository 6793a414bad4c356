"""Read and write a yacs tree by dotted keys."""

from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import PurePath
from typing import Any

from yacs.config import CfgNode

from atprompt.errors import UserError

AUTO = "auto"


def is_auto(value: Any) -> bool:
    """Whether `value` is its type's "automatic": -1, "auto", or a sequence of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_auto, value))
    return value in (-1, AUTO)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys and their values, with tuples as lists, the way JSON and YAML give them back."""
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, leaf = key.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), path, tree)[leaf] = value
    return tree


def get(cfg: CfgNode, key: str) -> Any:
    return reduce(lambda node, name: node[name], key.split("."), cfg)


def put(cfg: CfgNode, key: str, value: Any) -> None:
    """Set an existing key, converting `value` to the key's type."""
    parent, _, leaf = key.rpartition(".")
    node = get(cfg, parent) if parent else cfg
    node[leaf] = convert(key, value, node[leaf])


def convert(key: str, value: Any, like: Any) -> Any:
    """`value`, as typed on a command line or read from YAML, in the type of `like`."""
    if isinstance(like, list | tuple):
        if isinstance(value, str):  # [color, shape], ("color", "shape"), color,shape and color
            value = [part.strip().strip("'\"") for part in value.strip().strip("[]()").split(",") if part.strip()]
        if isinstance(value, list | tuple):
            return type(like)(convert(key, item, like[0] if like else "") for item in value)
    elif isinstance(like, str):
        if isinstance(value, str | int | float | PurePath) and not isinstance(value, bool):
            return str(value)
    else:
        if isinstance(value, str):
            with suppress(ValueError, SyntaxError):
                value = literal_eval(value.strip().capitalize())
        if type(value) is type(like) or (type(like), type(value)) == (float, int):
            return type(like)(value)
    kind = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}.get(type(like), "a list")
    raise UserError(f"{key} takes {kind}, not {value!r}.")
