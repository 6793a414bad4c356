"""Read a table's finished runs, each with all that decides whether it is like another."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from atprompt.errors import UserError
from atprompt.experiments import places
from atprompt.experiments.protocols import CLASSES, resolved, stage_settings
from atprompt.experiments.tables import Row, Table
from atprompt.files import read_json
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder
from atprompt.runs.identity import INCIDENTAL, differences

WEIGHTS, SOURCE_CODE = "backbone weights", "source code"  # among the inputs in run.json
SPLIT = "TEST.SPLIT"
NOT_COMPARED = {*INCIDENTAL, "SEED", "DATASET.NAME", places.TITLE}


class Training(NamedTuple):
    """The run that made a measurement's model, which may be the measured run itself."""

    folder: Path
    settings: dict[str, Any]
    results: dict[str, Any]


@dataclass
class Measurement:
    """One finished run, as a table shows it."""

    folder: Path
    place: str  # the table's key for its dataset
    dataset: str  # the name that the report gives that dataset
    metric: str
    seed: int
    root: str
    title: str  # of own images, if the run recorded one
    results: dict[str, Any]
    inputs: dict[str, str]
    settings: dict[str, Any]  # that its model was trained with, and that it was tested with
    chosen: set[str]  # the keys whose values are not the defaults for its trainer and dataset
    training: Training

    @cached_property
    def kind(self) -> str:
        """All that likeness depends on. The seeds of a cell usually have the same."""
        inputs = [self.inputs.get(WEIGHTS), self.inputs.get(SOURCE_CODE), self.test_images, self.test_contents]
        return repr([self.place, self.root, self.metric, self.settings, sorted(self.chosen), inputs])

    @property
    def test_contents(self) -> str:
        """Like `test_images`, by their bytes. Empty where they are drawn by seed, or were not recorded."""
        return self.results.get("test_images", "") if self.test_images == self.results.get("test_data") else ""

    @property
    def test_images(self) -> str:
        """What the test images of like runs share. Few-shot validation images are drawn by seed: only their number."""
        if self.results.get("split") == "val" and self.results.get("shots", 0) > 0:
            return str(self.results.get("total", ""))
        return self.results.get("test_data", "")


def read_row(output: Path, table: Table, row: Row) -> Iterator[Measurement]:
    """The row's finished runs. One that was not run as the table planned it is left out."""
    for place, parents in row.folders.items():
        expected = row.expected.get(place, {})
        metrics = {0: "base", 1: "novel"} if table.protocol == "base2new" else {len(parents) - 1: "accuracy"}
        for seed in table.seeds:
            folders = [RunFolder(output / parent / f"seed{seed}") for parent in parents]
            training = folders[0]
            if differences(training.settings(), expected):
                continue
            for stage, metric in metrics.items():
                folder = folders[stage]
                if not is_current(folder, training):
                    continue
                settings, chosen = _settings(table.protocol, stage, folder, training)
                if differences({key: settings[key] for key in chosen}, expected):
                    continue
                record = read_json(folder.record)
                results = read_json(folder.results)
                trained = Training(folder.path, record["settings"], results)
                if folder.tested_model():
                    trained = _training(training)
                yield Measurement(
                    folder=folder.path,
                    place=place,
                    dataset=place,
                    metric=metric,
                    seed=seed,
                    root=record["settings"][places.ROOT],
                    title=results.get("dataset_title") or record["settings"].get(places.TITLE, ""),
                    results=results,
                    inputs=record["inputs"] | _training_inputs(folder, training),
                    settings=settings,
                    chosen=chosen,
                    training=trained,
                )


def _training(run: RunFolder) -> Training:
    return Training(run.path, run.settings(), read_json(run.results) if run.results.is_file() else {})


def is_current(run: RunFolder, training: RunFolder) -> bool:
    """Whether `run` is finished, and tested no other model than the one that `training` holds now."""
    if not (run.finished and run.settings()):
        return False
    tested = run.tested_model()
    if not tested:
        return True
    return training.record.is_file() and training.model.is_file() and tested == Checkpoint.stored_digest(training.model)


def _training_inputs(run: RunFolder, training: RunFolder) -> dict[str, str]:
    """A test of a trained model counts as made by the code that trained it."""
    inputs = read_json(training.record)["inputs"] if run.tested_model() else {}
    return {SOURCE_CODE: inputs[SOURCE_CODE]} if SOURCE_CODE in inputs else {}


def _settings(protocol: str, stage: int, run: RunFolder, training: RunFolder) -> tuple[dict[str, Any], set[str]]:
    """The settings behind a run's score, and the keys among them that someone chose."""
    settings, chosen = _recorded_settings(protocol, stage, run)
    if run.tested_model():
        chosen_for_test = {key: settings[key] for key in chosen if _affects_a_test(key)}
        trained_with, chosen_for_training = _recorded_settings(protocol, 0, training)
        behind_score = trained_with | chosen_for_test | {SPLIT: settings[SPLIT]}
        return behind_score, (chosen_for_training - {SPLIT}) | chosen_for_test.keys()
    # A run that trains again on a transfer's target names a file of its own seed's source run.
    source_run = str(Path(*training.path.parts[-4:]))
    from_source = {key for key in chosen if source_run in str(settings[key])}
    return {key: value for key, value in settings.items() if key not in from_source}, chosen - from_source


def _affects_a_test(key: str) -> bool:
    return key == SPLIT or key.startswith("DATASET.") or key.endswith(".PREC")


def _recorded_settings(protocol: str, stage: int, run: RunFolder) -> tuple[dict[str, Any], set[str]]:
    recorded = run.settings()
    defaults = _defaults(protocol, stage, *(recorded[k] for k in ("TRAINER.NAME", "DATASET.NAME", "DATASET.NUM_SHOTS")))
    settings = {key: value for key, value in (defaults | recorded).items() if key not in NOT_COMPARED}
    return settings, {key for key, value in settings.items() if key not in defaults or value != defaults[key]}


@cache
def _defaults(protocol: str, stage: int, trainer: str, dataset: str, shots: int) -> dict[str, Any]:
    try:
        return resolved(stage_settings(protocol, stage, trainer, dataset, shots) | {"SEED": 0})
    except UserError:  # the trainer or dataset is no longer installed, so its other settings all count as chosen
        return {"DATASET.SUBSAMPLE_CLASSES": CLASSES[protocol][stage]}
