"""What a trainer declares about itself. It is all that configuring, planning and loading need to know of one."""

from pathlib import Path
from typing import Any, ClassVar

from yacs.config import CfgNode

from atprompt import host
from atprompt.config.options import Option
from atprompt.config.shared import ANCHORING, INIT_WEIGHTS
from atprompt.engine.method import Method
from atprompt.host.catalogue import Catalogue


class Declaration:
    """The class attributes and class methods of a `Trainer`.

    Attributes:
        method: The module that it trains.
        anchored: True switches the method to ATPrompt's layout.
        learns: Whether it makes a model from training images.
        takes_steps: Whether it does so with an optimiser. If not, it does it all in `finish_model`.
        recipe: The name of a trainer whose automatic settings it takes, in place of the general ones. An ATP subclass
            that inherits it takes those of that trainer's ATP form.
        further_views: How many more views it encodes for each one that it trains on. A dry run's time counts them.
        replayable: True promises that every step runs the same operations with the same Python values, so that a GPU
            may record one and replay it. Subclasses do not inherit the promise, as they may add code that breaks it.
    """

    method: ClassVar[type[Method]] = Method
    anchored: ClassVar[bool] = False
    learns: ClassVar[bool] = True
    takes_steps: ClassVar[bool] = True
    recipe: ClassVar[str] = ""
    further_views: ClassVar[int] = 0
    replayable: ClassVar[bool] = False

    @classmethod
    def own_options(cls) -> dict[str, Option]:
        """The keys under TRAINER that it reads."""
        declared = {
            f"TRAINER.{group}.{name}": Option.of(option)
            for group, options in cls.method.keys.items()
            for name, option in options.items()
        }
        return declared | (ANCHORING if cls.anchored else {})

    @classmethod
    def former_settings(cls) -> dict[str, Any]:
        """What a run or model had for the options that were added after it was saved."""
        return {key: option.formerly for key, option in cls.own_options().items() if option.formerly is not None}

    @classmethod
    def has_optimizer(cls) -> bool:
        return cls.learns and cls.takes_steps

    @classmethod
    def unread_keys(cls) -> tuple[str, ...]:
        """The beginnings of the shared keys that have no effect on it."""
        steps = ("OPTIM.", "DATALOADER.TRAIN_X.BATCH_SIZE", "TEST.FINAL_MODEL", "TRAIN.CHECKPOINT_FREQ", INIT_WEIGHTS)
        return () if cls.has_optimizer() else steps

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        """Set automatic keys that depend on what else the user set, before the recipe fills the others."""

    @classmethod
    def transfer_settings(cls, source: Path) -> dict[str, Any]:
        """For a method that trains again on each target of a transfer: what it takes from the source's run."""
        return {}


TRAINERS: Catalogue[Declaration] = Catalogue("trainer", "atprompt.trainers", host.TRAINER_REGISTRY)
