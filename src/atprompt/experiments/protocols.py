"""The papers' protocols: which runs make one cell of a table, and where each is kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from atprompt.config.recipes import transfer_source
from atprompt.config.tree import convert
from atprompt.data.dataset import DATASETS
from atprompt.engine import models
from atprompt.engine.configure import merge, relevant
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.identity import planned_identity
from atprompt.engine.resolve import resolve
from atprompt.engine.run import Outcome, run
from atprompt.errors import UserError, require
from atprompt.experiments import places
from atprompt.runs.folder import RunFolder

SHOTS = 16
STAGES = {  # the folders of a protocol's training run, and of its second test
    "base2new": ["base2new/train_base", "base2new/test_new"],
    "transfer": ["xd/train", "xd/test"],
    "fewshot": ["fewshot"],
    "search": ["search"],
}
CLASSES = {"base2new": ["base", "new"], "transfer": ["all", "all"], "fewshot": ["all"], "search": ["auto"]}  # by stage


def stage_settings(protocol: str, stage: int, trainer: str, dataset: str, shots: int) -> dict[str, Any]:
    """What a protocol sets for its training run (stage 0) or its second test (stage 1)."""
    return {
        "TRAINER.NAME": trainer,
        "TRAINER.PROTOCOL": "base2new" if protocol == "search" else protocol,
        "DATASET.NAME": DATASETS[dataset].__name__,
        "DATASET.NUM_SHOTS": shots,
        "DATASET.SUBSAMPLE_CLASSES": CLASSES[protocol][stage],
    }


def resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of a run that is given these, as its `run.json` would list them."""
    return relevant(resolve(merge([settings])))


@dataclass(frozen=True)
class Job:
    """One run. It holds only plain values, so that it can travel to another machine."""

    settings: dict[str, Any]
    model_dir: str = ""  # of the run whose model it tests
    from_source: tuple[str, ...] = ()  # the settings that name files of a transfer's source run

    @property
    def folder(self) -> Path:
        return Path(self.settings["OUTPUT_DIR"])

    def config(self) -> CfgNode:
        return merge([self.settings])

    def run(self, load_epoch: int | None = None, no_train: bool = False, remarks: Sequence[str] = ()) -> Outcome:
        return run(self.config(), bool(self.model_dir), self.model_dir, load_epoch, no_train, remarks)

    def has_data(self) -> bool:
        try:
            DATASETS[self.settings["DATASET.NAME"]].locate(self.settings["DATASET.ROOT"])
        except UserError:
            return False
        return True

    def is_finished(self) -> bool:
        """By its settings and code alone, without weights or data. A folder with a different run is refused."""
        folder = RunFolder(self.folder)
        if not folder.finished:
            return False
        cfg, checkpoint = self.config(), None
        if self.model_dir:
            if not RunFolder(Path(self.model_dir)).finished:
                return False
            checkpoint = models.open_checkpoint(Path(self.model_dir))
            cfg = models.adopt(cfg, checkpoint)
        return folder.check(planned_identity(resolve(cfg), checkpoint), cfg.TRAIN.IF_CHANGED)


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
    def of(cls, protocol: str, settings: Mapping[str, Any]) -> Cell:
        """The cell whose dataset, trainer, seed and shots are among `settings`."""
        rest = dict(settings)
        dataset, trainer = DATASETS[rest.pop("DATASET.NAME")].id, rest.pop("TRAINER.NAME")
        seed = convert("SEED", rest.pop("SEED"), 0)
        shots = convert("DATASET.NUM_SHOTS", rest.pop("DATASET.NUM_SHOTS", SHOTS), 0)
        return cls(protocol, dataset, trainer, seed, shots, rest)

    @property
    def trained_on(self) -> str:
        return DATASETS[self.source or transfer_source()].id if self.protocol == "transfer" else self.dataset

    def place(self, output: Path, root: str) -> str:
        """What the cell's dataset is called in the paths of its runs."""
        if not places.is_own(self.dataset):
            return self.dataset
        return places.own_place(output, self.dataset, self._root(root), self._title)

    def seed_parents(self, output: Path, place: str) -> list[str]:
        """For each of the cell's runs, the folder under `output` that holds a folder per seed."""
        if self.dataset == self.trained_on:
            stage_places = [place, place] if self.protocol == "base2new" else [place]
        else:
            source = self.trained_on
            if places.is_own(source):
                source = places.trained_place(output / STAGES["transfer"][0], source, self._title)
            stage_places = [source, f"{source}{places.TRANSFER}{place}"]
        name = TRAINERS[self.trainer].__name__ + (f"@{self.variant}" if self.variant else "")
        stages = zip(STAGES[self.protocol], stage_places)
        return [f"{stage}/{where}/shots_{self.shots}/{name}" for stage, where in stages]

    def has_unnamed_run(self, output: Path, root: str) -> bool:
        """Whether this run on own images lies under the bare dataset id, where version 0.1 kept all such runs."""
        if self._title or not places.is_own(self.dataset):
            return False
        parents = self.seed_parents(output, self.dataset)
        on_own_images = parents if self.dataset == self.trained_on else parents[1:]
        return any(places.ran_on(output / parent / f"seed{self.seed}", self._root(root)) for parent in on_own_images)

    def jobs(self, output: Path, root: str) -> list[Job]:
        """The run that trains and tests, then the run that tests its model elsewhere, if the protocol has one."""
        require(self.seed >= 0, "A protocol's seed must be 0 or more.")
        place = self.dataset if self.has_unnamed_run(output, root) else self.place(output, root)
        folders = [output.absolute() / parent / f"seed{self.seed}" for parent in self.seed_parents(output, place)]
        training = Job(self._settings(0, self.trained_on, folders[0], root))
        if len(folders) == 1:
            return [training]

        trainer = TRAINERS[self.trainer]
        settings = self._settings(1, self.dataset, folders[1], root)
        can_train_again = self.protocol == "transfer" and DATASETS[self.dataset].trainable
        from_source = trainer.transfer_settings(training.folder) if can_train_again else {}
        if from_source:
            return [training, Job(from_source | settings, from_source=tuple(from_source))]
        return [training, Job(settings, str(training.folder) if trainer.learns else "")]

    @property
    def _title(self) -> str:
        return str(self.settings.get(places.TITLE, ""))

    def _root(self, root: str) -> str:
        root = self.settings.get(places.ROOT, root)
        return root and str(Path(root).expanduser().absolute())

    def _settings(self, stage: int, dataset: str, folder: Path, root: str) -> dict[str, Any]:
        settings = stage_settings(self.protocol, stage, self.trainer, dataset, self.shots)
        settings |= {"SEED": self.seed, "OUTPUT_DIR": str(folder), **self.settings, places.ROOT: self._root(root)}
        if not places.is_own(dataset) and any(map(places.is_own, (self.dataset, self.trained_on))):
            settings.pop(places.TITLE, None)  # the title is that of the transfer's other side
        return settings
