"""The authors' settings for a trainer, dataset and protocol, from the rules of `configs/settings.yaml`."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from atprompt.config.reading import PACKAGED, read_yaml


@cache
def _table() -> dict[str, Any]:
    return read_yaml(PACKAGED / "settings.yaml")


def transfer_source() -> str:
    """The dataset that the papers' transfer protocols train on."""
    return _table()["transfer_source"]


def recipe(facts: Mapping[str, Collection[Any]], short_names: Mapping[str, str], about: str = "") -> dict[str, Any]:
    """The settings of the rules that apply, later ones winning.

    Args:
        facts: What is true of the run, such as `{"dataset": ["EuroSAT"]}`. A rule's condition needs one of them.
        short_names: The keys that the table's `length`, `init`, `position` and `steps` stand for.
        about: Take only the rules that have a condition on this fact.
    """
    names = _table()["names"] | dict(short_names)
    settings: dict[str, Any] = {}
    for rule in _table()["rules"]:
        conditions = rule.get("when", {})
        if about and about not in conditions:
            continue
        if all(_meets(facts[fact], wanted) for fact, wanted in conditions.items()):
            settings |= {names.get(key, key): value for key, value in rule.items() if key != "when"}
    return settings


def _meets(true: Collection[Any], wanted: Any) -> bool:
    return bool(set(true) & set(wanted if isinstance(wanted, list) else [wanted]))
