"""Only like runs share a row: split the rows that hold unlike runs, and say in their labels what differs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from atprompt.config.shared import BACKBONE
from atprompt.data.dataset import DATASETS
from atprompt.experiments import places
from atprompt.experiments.measurements import SOURCE_CODE, SPLIT, WEIGHTS, Measurement
from atprompt.experiments.scores import AVERAGE
from atprompt.experiments.tables import Row, short_key

FOLLOW_BACKBONE = {"INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"}
DIGEST_SHOWN = 6  # characters


@dataclass
class Line:
    """Like runs of one row of a table."""

    row: Row
    label: str
    runs: list[Measurement]

    @cached_property
    def examples(self) -> list[Measurement]:
        """One run of each `kind`, once the line is complete."""
        return list({run.kind: run for run in self.runs}.values())


def alike(first: Measurement, second: Measurement) -> bool:
    """Whether two runs may share a row. Each dataset's own defaults count as the same setting."""
    keys = (first.chosen | second.chosen) & first.settings.keys() & second.settings.keys()
    same_settings = all(first.settings[key] == second.settings[key] for key in keys)
    same_settings &= first.chosen <= second.settings.keys() and second.chosen <= first.settings.keys()  # a dropped key
    return same_settings and _same_input(first, second, SOURCE_CODE) and _same_ground(first, second)


def comparable(first: Line, second: Line) -> bool:
    """Whether the difference of two lines' scores is one between their methods alone."""
    pairs = [(a, b) for a, b in product(first.examples, second.examples) if a.dataset == b.dataset]
    same_code = first.row.trainer != second.row.trainer or all(_same_input(a, b, SOURCE_CODE) for a, b in pairs)
    return same_code and all(_same_ground(a, b) for a, b in pairs)


def _same_input(first: Measurement, second: Measurement, name: str) -> bool:
    """An input that a run did not record is not held against it."""
    return len({run.inputs[name] for run in (first, second) if name in run.inputs}) <= 1


def _same_ground(first: Measurement, second: Measurement) -> bool:
    """The same backbone and split and, within a cell, the same test images."""
    same_cell = (first.dataset, first.metric) == (second.dataset, second.metric)
    contents = {first.test_contents, second.test_contents} - {""}
    if same_cell and (first.test_images != second.test_images or len(contents) > 1):
        return False
    return first.settings[SPLIT] == second.settings[SPLIT] and _same_input(first, second, WEIGHTS)


def split_row(row: Row, runs: Iterable[Measurement]) -> list[Line]:
    """A line for each kind of run in the row; one empty line if it has none."""
    lines = [Line(row, row.label, [])]
    examples: list[dict[str, Measurement]] = [{}]  # for each line, one run of every `kind` in it
    for run in runs:
        fitting = (index for index, kinds in enumerate(examples) if all(alike(run, other) for other in kinds.values()))
        index = next(fitting, len(lines))
        if index == len(lines):
            lines.append(Line(row, row.label, []))
            examples.append({})
        lines[index].runs.append(run)
        examples[index].setdefault(run.kind, run)
    return lines


def label_apart(lines: Sequence[Line]) -> None:
    """Add to each line's label the chosen settings that not all share, then whatever else tells namesakes apart."""
    shared = shared_settings(lines)
    for line in lines:
        own = {key: value for key, value in _chosen(line.runs).items() if key not in shared}
        _extend(line, [f"{short_key(key)} {value}" for key, value in own.items()])
    for namesakes in _namesakes(lines):
        for line, digests in zip(namesakes, _differing_digests(namesakes)):
            _extend(line, digests)
    for namesakes in _namesakes(lines):
        for number, line in enumerate(namesakes, 1):
            _extend(line, [f"kind {number}"])


def shared_settings(lines: Sequence[Line]) -> dict[str, Any]:
    """The chosen settings on which all the lines' runs agree."""
    runs = [run for line in lines for run in line.runs]
    return {
        key: value for key, value in _chosen(runs).items() if all(r.settings.get(key, value) == value for r in runs)
    }


def mismatches(lines: Sequence[Line]) -> list[str]:
    """Notes on what differs between the lines although their settings agree."""
    runs = [run for line in lines for run in line.runs]
    tests = _ambiguous(runs, lambda run: (run.dataset, run.metric, run.settings[SPLIT]), lambda run: run.test_images)
    backbones = _ambiguous(runs, lambda run: run.settings[BACKBONE], lambda run: run.inputs[WEIGHTS])
    notes = [f"The rows were not all tested on the same images of {dataset}." for dataset, _, _ in tests]
    notes += [f"The weights of {backbone} were not the same in all rows." for backbone in backbones]
    return list(dict.fromkeys(notes))


def name_own_datasets(runs: Sequence[Measurement]) -> None:
    """Call own images by their title. Where that alone could mean other data, their path follows it."""
    own = [run for run in runs if places.is_own(run.place)]
    named_places = {run.root: run.place for run in own if "@" in run.place}
    by_data: dict[str, list[Measurement]] = {}
    for run in own:
        data = run.place if "@" in run.place else named_places.get(run.root, run.root)
        by_data.setdefault(data, []).append(run)

    titles = {data: _title(found) for data, found in by_data.items()}
    uses = Counter([*titles.values(), AVERAGE, *(dataset.id for dataset in DATASETS)])
    for data, found in by_data.items():
        for run in found:
            run.dataset = titles[data] if uses[titles[data]] == 1 else f"{titles[data]} ({found[0].root})"


def _title(runs: Sequence[Measurement]) -> str:
    recorded = [run.title for run in runs if run.title]
    return recorded[0] if recorded else places.name_of_root(runs[0].root)


def _chosen(runs: Sequence[Measurement]) -> dict[str, Any]:
    chosen = {key: run.settings[key] for run in runs for key in sorted(run.chosen)}
    implied = FOLLOW_BACKBONE if BACKBONE in chosen else set()
    return {key: value for key, value in chosen.items() if key not in implied}


def _extend(line: Line, facts: Sequence[str]) -> None:
    line.label = ", ".join([line.label, *facts])


def _namesakes(lines: Sequence[Line]) -> list[list[Line]]:
    by_label: dict[str, list[Line]] = {}
    for line in lines:
        by_label.setdefault(line.label, []).append(line)
    return [namesakes for namesakes in by_label.values() if len(namesakes) > 1]


def _differing_digests(lines: Sequence[Line]) -> list[list[str]]:
    """For each line, the start of each digest that is not the same in all."""
    digests = []
    for line in lines:
        own = {name: run.inputs[name] for run in line.runs for name in (WEIGHTS, SOURCE_CODE) if name in run.inputs}
        for run in line.runs:
            half = "" if run.metric == "accuracy" else f" {run.metric}"
            own[f"{run.dataset}{half} test images"] = run.test_images
            own[f"{run.dataset}{half} test images' content"] = run.test_contents
        digests.append(own)
    differing = _ambiguous([pair for own in digests for pair in own.items()], lambda p: p[0], lambda p: p[1])
    return [[f"{name} {own[name][:DIGEST_SHOWN]}" for name in differing if name in own] for own in digests]


def _ambiguous(items: Iterable[Any], key: Callable[[Any], Any], value: Callable[[Any], Any]) -> list[Any]:
    """The keys that come with more than one value."""
    values: dict[Any, set[Any]] = {}
    for item in items:
        values.setdefault(key(item), set()).add(value(item))
    return [name for name, found in values.items() if len(found) > 1]
