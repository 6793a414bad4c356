"""A table's companion: what each of its rows was given to train with, and what that took."""

from collections.abc import Callable, Collection, Sequence
from statistics import fmean
from typing import Any

from atprompt.experiments.likeness import Line
from atprompt.formats import NONE, Sheet, duration

SCHEDULE_HEADER = ["Epochs", "Batch", "Rate"]
NOT_RECORDED = "not recorded"


def steps_per_shot(settings: dict[str, Any]) -> int:
    """The length of training of a method that counts steps in place of epochs; 0 for any other."""
    return next((value for key, value in settings.items() if key.endswith(".STEPS_PER_SHOT")), 0)


def schedule(settings: Sequence[dict[str, Any]], results: Sequence[dict[str, Any]] = ()) -> list[str]:
    """The epochs, batch size and rate of some runs: as their `results` record them, or else as they were set."""
    epochs, steps, batches, rates = set(), set(), set(), set()
    for given, recorded in zip(settings, results or [{}] * len(settings)):
        run_epochs = recorded.get("epochs", given.get("OPTIM.MAX_EPOCH", 0))
        if run_epochs:
            epochs.add(run_epochs)
        elif steps_per_shot(given):
            steps.add(steps_per_shot(given))
        else:
            continue
        batches.add(recorded.get("batch_size", given["DATALOADER.TRAIN_X.BATCH_SIZE"]))
        rates.add(recorded.get("learning_rate", given["OPTIM.LR"]))
    length = f"{_span(steps)} steps a shot" if steps and not epochs else _span(epochs)
    return [length, _span(batches), _span(rates, "{:g}".format)]


def effort_sheet(title: str, lines: Sequence[Line], name: Callable[[Line], str]) -> Sheet:
    """A row for each line that is run, called by `name`. One without a finished run shows its planned settings."""
    rows, devices = [], set()
    for line in lines:
        trainings = list({run.training.folder: run.training for run in line.runs}.values())
        results = [training.results for training in trainings]
        settings = [training.settings for training in trainings] or list(line.row.expected.values())
        if not settings:
            continue
        parameters = {each["trained_parameters"] for each in results if "trained_parameters" in each}
        timed = [each for each in results if each.get("seconds") is not None]
        devices |= {each["device"] for each in timed}
        unknown = NOT_RECORDED if trainings else NONE
        time = duration(fmean(each["seconds"] for each in timed)) if timed else unknown
        if 0 < len(timed) < len(results):
            time += f" ({len(timed)} of {len(results)} runs)"
        rows.append([name(line), *schedule(settings, results), _span(parameters) if parameters else unknown, time])
    notes = ["A range is over the datasets."] if any(" to " in cell for row in rows for cell in row[1:]) else []
    if devices:
        on = " and ".join(sorted(devices))
        notes.append(f"Time is the mean of a run's training on {on}. A run that finds its features stored takes less.")
    return Sheet(f"{title}: training", ["Method", *SCHEDULE_HEADER, "Trained parameters", "Time"], rows, notes)


def _span(values: Collection[Any], show: Callable[[Any], str] = "{:,}".format) -> str:
    if not values:
        return NONE
    return " to ".join(dict.fromkeys([show(min(values)), show(max(values))]))
