"""The papers' protocols: which runs make one cell of a table, and where each is kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from atprompt import registry
from atprompt.config.keys import relevant
from atprompt.config.merge import merge
from atprompt.config.resolve import resolve, transfer_source
from atprompt.engine import models
from atprompt.engine.folder import RunFolder
from atprompt.engine.run import run
from atprompt.errors import UserError, require

SHOTS = 16
STAGES = {  # the folders of a protocol's training run, and of its second test
    "base2new": ["base2new/train_base", "base2new/test_new"],
    "transfer": ["xd/train", "xd/test"],
    "fewshot": ["fewshot"],
    "search": ["search"],
}


@dataclass(frozen=True)
class Job:
    """One run. It holds only plain values, so that it can travel to another machine."""

    settings: dict[str, Any]
    model_dir: str = ""  # of the run whose model it tests

    @property
    def folder(self) -> Path:
        return Path(self.settings["OUTPUT_DIR"])

    def config(self) -> CfgNode:
        return merge([self.settings])

    def run(self, load_epoch: int | None = None, no_train: bool = False) -> dict[str, Any]:
        return run(self.config(), bool(self.model_dir), self.model_dir, load_epoch, no_train)

    def has_data(self) -> bool:
        try:
            registry.dataset(self.settings["DATASET.NAME"]).locate(self.settings["DATASET.ROOT"])
        except UserError:
            return False
        return True

    def is_finished(self) -> bool:
        """By its settings alone, without loading CLIP or any data. A folder that holds a different run is refused."""
        folder = RunFolder(self.folder)
        if not folder.finished or (self.model_dir and not RunFolder(Path(self.model_dir)).finished):
            return False
        cfg, inputs = self.config(), {}
        if self.model_dir:
            checkpoint = models.open_checkpoint(Path(self.model_dir))
            cfg, inputs = models.adopt(cfg, checkpoint), {"model": checkpoint.digest()}
        folder.check(relevant(resolve(cfg)), inputs)
        return True


@dataclass(frozen=True)
class Cell:
    """One trainer, dataset and seed under a protocol. `variant` names its `settings` in the folder's name."""

    protocol: str
    dataset: str
    trainer: str
    seed: int
    shots: int = SHOTS
    settings: Mapping[str, Any] = field(default_factory=dict)
    variant: str = ""
    source: str = ""  # for transfer: the dataset to train on

    @classmethod
    def of_step(
        cls, step: str, dataset: str, trainer: str, seed: int, shots: int, settings: dict[str, Any], source: str | None
    ) -> "Cell":
        protocol = {"base2new": "base2new", "xd": "transfer", "fewshot": "fewshot"}[step.partition("_")[0]]
        dataset, shots = registry.dataset(dataset).id, int(settings.get("DATASET.NUM_SHOTS", shots))
        source = dataset if step == "xd_train" else source or ""
        return cls(protocol, dataset, trainer, seed, shots, settings, source=source)

    @property
    def trained_on(self) -> str:
        return registry.dataset(self.source or transfer_source()).id if self.protocol == "transfer" else self.dataset

    def jobs(self, output: Path, root: str) -> list[Job]:
        """The run that trains and tests, then the run that tests its model elsewhere, if the protocol has one."""
        require(self.seed >= 0, "A protocol's seed must be 0 or more.")
        name = registry.trainer(self.trainer).__name__ + (f"@{self.variant}" if self.variant else "")
        first, *others = STAGES[self.protocol]

        def job(stage: str, dataset: str, classes: str) -> Job:
            place = dataset if dataset == self.trained_on else f"{self.trained_on}-to-{dataset}"
            folder = output.absolute() / stage / place / f"shots_{self.shots}" / name / f"seed{self.seed}"
            settings = {
                "TRAINER.NAME": self.trainer,
                "TRAINER.PROTOCOL": "base2new" if self.protocol == "search" else self.protocol,
                "DATASET.NAME": registry.dataset(dataset).__name__,
                "DATASET.ROOT": root and str(Path(root).expanduser().absolute()),
                "DATASET.NUM_SHOTS": self.shots,
                "DATASET.SUBSAMPLE_CLASSES": classes,
                "SEED": self.seed,
                "OUTPUT_DIR": str(folder),
            }
            return Job(settings | dict(self.settings))

        training = job(first, self.trained_on, {"base2new": "base", "search": "auto"}.get(self.protocol, "all"))
        if not others or (self.protocol == "transfer" and self.dataset == self.trained_on):
            return [training]
        trainer, second = (
            registry.trainer(self.trainer),
            job(others[0], self.dataset, "new" if self.protocol == "base2new" else "all"),
        )
        if (
            self.protocol == "transfer"
            and registry.dataset(self.dataset).trainable
            and (own := trainer.transfer_settings(training.folder))
        ):
            return [training, Job(own | second.settings)]
        return [training, Job(second.settings, str(training.folder) if trainer.learns else "")]
