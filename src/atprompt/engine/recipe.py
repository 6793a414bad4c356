"""A trainer's automatic settings, from the rules of `configs/settings.yaml` and from any `recipe` that it names."""

from typing import Any

from atprompt.config import recipes
from atprompt.config.tree import is_auto
from atprompt.engine.declaration import TRAINERS, Declaration
from atprompt.errors import require

EPOCHS, STEPS = "OPTIM.MAX_EPOCH", "STEPS_PER_SHOT"  # the second is an option of the methods that count steps


def recipe(trainer: type[Declaration], dataset: str, protocol: str = "base2new", shots: int = 16) -> dict[str, Any]:
    """The value of every automatic key, for a dataset given by its class's name."""
    facts = {"dataset": [dataset], "protocol": [protocol], "shots": [shots]}
    keys = trainer.method.prompt_keys() | {"steps": trainer.method.key(STEPS)}
    options = trainer.own_options()
    defaults = {key: options[key].default for key in keys.values() if key in options}
    declared = {key: default for key, default in defaults.items() if not is_auto(default)}
    settings = _by_rules(trainer, facts, keys) | declared
    return settings if trainer.has_optimizer() else settings | {EPOCHS: 0}


def check_length(trainer: type[Declaration], settings: dict[str, Any]) -> None:
    """Refuse a recipe that counts steps for a trainer that counts epochs. `settings` has only the trainer's keys."""
    require(
        settings[EPOCHS] or trainer.method.key(STEPS) in settings or not trainer.has_optimizer(),
        f"The recipe of {trainer.__name__} counts steps, and its method has no {STEPS}. Set {EPOCHS}.",
    )


def _by_rules(trainer: type[Declaration], facts: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """The rules of its bases, then the recipe that it names, then the rules that name the trainer itself."""
    lineage = [base.__name__ for base in trainer.__mro__]
    facts = facts | {"trainer": lineage, "anchored": [trainer.anchored]}
    settings = recipes.recipe(facts, keys)
    if not trainer.recipe:
        return settings
    declarer = next(base for base in trainer.__mro__ if "recipe" in vars(base))
    gained_attributes = trainer.anchored and not getattr(declarer, "anchored", False)
    has_twin = gained_attributes and f"ATP{trainer.recipe}" in TRAINERS
    named = _by_rules(TRAINERS[f"ATP{trainer.recipe}" if has_twin else trainer.recipe], facts, keys)
    if gained_attributes:
        named.pop(keys["init"])  # with attributes, soft tokens start at random
    own_names = lineage[: lineage.index(declarer.__name__) + 1]
    return settings | named | recipes.recipe(facts | {"trainer": own_names}, keys, about="trainer")
