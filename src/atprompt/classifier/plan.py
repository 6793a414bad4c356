"""From the arguments of `fit` to a trainer and its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from yacs.config import CfgNode

from atprompt.config.shared import ATTRIBUTES, BACKBONE
from atprompt.config.tree import convert
from atprompt.engine.configure import applicable, merge
from atprompt.engine.trainer import Trainer, trainer_class
from atprompt.errors import require
from atprompt.trainers.blend import Blend

DEFAULT_TOWERS = ("SigLIP2-B/16", "DINOv2-S")  # of Blend and ATPBlend: the backbone, then the further towers
TOWERS, SEARCH = "TRAINER.BLEND.TOWERS", "AttributeSearch"
OWN_KEYS = (
    *("OUTPUT_DIR", "RESUME", "TRAINER.NAME", "DATASET.NAME", "DATASET.ROOT", "DATASET.SUBSAMPLE"),
    *("TEST.SPLIT", "TEST.NO_TEST", "TEST.PER_CLASS", "TEST.COMPUTE"),
)


@dataclass(frozen=True)
class Plan:
    """What to train.

    Attributes:
        trainer: Its class.
        settings: All but its folders.
        search: The settings of the attribute search that comes first, or None if there is none.
    """

    trainer: type[Trainer]
    settings: dict[str, Any]
    search: dict[str, Any] | None

    @classmethod
    def of(
        cls,
        name: str | None,
        attributes: Sequence[str] | None,
        precision: str,
        flags: Mapping[str, Any],
        settings: Mapping[str, Any],
    ) -> Self:
        """`flags` are the other arguments of `fit`, by their keys and None if not given. `settings` override them."""
        words = None if attributes is None else list(convert("attributes", attributes, []))
        given = {key: value for key, value in flags.items() if value is not None}
        name = name or _default_trainer(words, given | dict(settings))
        trainer = trainer_class(name)
        _check(name, words, precision, given, settings)

        own = {
            "TRAINER.NAME": name,
            "DATASET.NAME": "ImageFolder",
            "TRAINER.PROTOCOL": "base2new",  # the settings that were made for unseen classes
            "TEST.NO_TEST": True,
            "TRAIN.IF_CHANGED": "retrain",  # what an interrupted call left is of no use with other code or weights
            trainer.method.key("PREC"): precision,
        }
        chosen = own | given
        if issubclass(trainer, Blend):
            chosen["DATASET.HOLD_OUT"] = False  # cross-validation measures it instead
            if BACKBONE not in given and BACKBONE not in settings:
                chosen |= {BACKBONE: DEFAULT_TOWERS[0], TOWERS: list(DEFAULT_TOWERS[1:])}
        if words not in (None, ["search"]):
            chosen[ATTRIBUTES] = words
        chosen |= settings
        if words != ["search"]:
            return cls(trainer, chosen, None)
        for_search = {key: chosen.pop(key) for key in list(chosen) if key.startswith("TRAINER.SEARCH.")}
        searchs_own = {"TRAINER.NAME": SEARCH, "TRAINER.SEARCH.PREC": precision, "OPTIM.MAX_EPOCH": -1}
        return cls(trainer, chosen, applicable(SEARCH, chosen) | searchs_own | for_search)

    @property
    def config(self) -> CfgNode:
        """With automatic values still open."""
        return merge([self.settings])


def _default_trainer(words: list[str] | None, settings: Mapping[str, Any]) -> str:
    """Blend, unless something is asked for that only a trained prompt has."""
    only_prompted = applicable("ATPBlend", settings).keys() - applicable("Blend", settings).keys()
    return "ATPBlend" if words is not None or only_prompted else "Blend"


def _check(
    name: str, words: list[str] | None, precision: str, given: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    trainer, epochs, shots = trainer_class(name), given.get("OPTIM.MAX_EPOCH", 0), given.get("DATASET.NUM_SHOTS", 1)
    require(name != SEARCH, "The search finds attributes, not a classifier. Ask for the attributes 'search' instead.")
    require(precision != "int8", "int8 is for using a model, not for fitting one. Use fp16 or fp32.")
    require(trainer.learns or not epochs, f"{name} learns nothing, so it takes no epochs.")
    require(trainer.takes_steps or not epochs, f"{name} trains no prompt, so it takes no epochs. Use ATPBlend.")
    require(words is None or trainer.anchored, f"{name} has no attributes. Use a trainer whose name starts with ATP.")
    require(shots > 0, f"shots must be above 0, not {shots}.")
    require(epochs >= 0, f"epochs must not be negative, but is {epochs}.")
    for key in settings:
        require(not key.startswith(OWN_KEYS), f"fit sets {key} itself. Remove it, or use `atprompt train`.")
