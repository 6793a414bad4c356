"""What an output folder holds for one table: lines of like runs, their scores, and what a reader should know."""

from collections.abc import Collection
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from atprompt.experiments import likeness, places
from atprompt.experiments.likeness import Line
from atprompt.experiments.measurements import Measurement, read_row
from atprompt.experiments.scores import AVERAGE, MIXED, Accuracies, Score, metrics, paired_gain, summarise
from atprompt.experiments.tables import Table, saved_tables
from atprompt.experiments.unlisted import unlisted_tables


class Gain(NamedTuple):
    method: str
    dataset: str
    mean: float
    margin: float | None  # half of the 95% interval
    seeds: int


class Findings:
    """The finished runs of `table` in `output`, without those whose folders are in `skip`."""

    def __init__(self, output: Path, table: Table, skip: Collection[Path] = ()) -> None:
        by_row = [[run for run in read_row(output, table, row) if run.folder not in skip] for row in table.rows]
        self.runs = [run for runs in by_row for run in runs]
        likeness.name_own_datasets(self.runs)
        self.table = replace(table, datasets=self._names(table.datasets), averaged=self._names(table.averaged))
        self.metrics = metrics(table)
        self.average = [AVERAGE] if len(self.table.averaged) > 1 else []

        split_rows = [likeness.split_row(row, runs) for row, runs in zip(table.rows, by_row)]
        self.lines = [line for lines in split_rows for line in lines]
        if any(row.expected for row in table.rows):  # planned, so its labels and overrides say how its rows differ
            for lines in split_rows:
                likeness.label_apart(lines)
            self.settings: dict[str, Any] = {k: v for k, v in table.overrides.items() if k != places.TITLE}
        else:
            self.lines = [line for line in self.lines if line.runs]
            likeness.label_apart(self.lines)
            self.settings = likeness.shared_settings(self.lines)
        self.scores = {line.label: summarise(self.table, accuracies_of(line.runs)) for line in self.lines}
        self.has_mixed = any(MIXED in cell for scores in self.scores.values() for cell in scores.values())

    def _names(self, table_places: list[str]) -> list[str]:
        """The datasets at these places. A place without a name may hold runs on several folders of own images."""
        has_unnamed_runs = any(places.is_own(run.place) and "@" not in run.place for run in self.runs)
        names = []
        for place in table_places:
            found = [run.dataset for run in self.runs if run.place == place]
            if found or ("@" in place and has_unnamed_runs):
                names += found
            else:
                names.append(place.partition("@")[2] or place)
        return list(dict.fromkeys(names))

    def score(self, line: Line, dataset: str, metric: str) -> Score | None:
        return self.scores[line.label].get(dataset, {}).get(metric)

    def is_partial(self, score: Score) -> bool:
        """Whether the score is an average that lacks some of the table's datasets."""
        return 0 < len(score.datasets) < len(self.table.averaged)

    def caveats(self) -> list[str]:
        """The settings that all runs were given, what differs between the lines unasked, and notes on the data."""
        changed = ", ".join(f"{key} {value}" for key, value in self.settings.items())
        notes = [f"Run with {changed}."] if changed else []
        on_data = {note for run in self.runs for note in run.results.get("notes", {}).values()}
        return notes + likeness.mismatches(self.lines) + [f"Data: {note}." for note in sorted(on_data)]

    def gains(self, over_hosts: bool = False) -> list[Gain]:
        """Over each row's matched control; or, as the papers compare, ATPCoOp over CoOp and so on."""
        found = []
        for baseline, line in product(self.lines, repeat=2):
            compared = f"ATP{baseline.row.label}" if over_hosts else baseline.row.control_of
            if line.row.label != compared or not likeness.comparable(line, baseline):
                continue
            for dataset in self.table.datasets + self.average:
                ours = self.score(line, dataset, self.metrics[-1])
                theirs = self.score(baseline, dataset, self.metrics[-1])
                if ours and theirs and (gain := paired_gain(ours, theirs)):
                    name = f"{dataset} (partial)" if self.is_partial(ours) else dataset
                    found.append(Gain(line.label, name, *gain))
        return found


def all_findings(output: Path) -> list[Findings]:
    """For each table that was swept into `output`, and then for the runs that none of them shows."""
    planned = [Findings(output, table) for table in saved_tables(output)]
    shown = {run.folder for findings in planned for run in findings.runs}
    others = [Findings(output, table, skip=shown) for table in unlisted_tables(output, shown)]
    return planned + [findings for findings in others if findings.runs]


def accuracies_of(runs: list[Measurement]) -> Accuracies:
    accuracies: Accuracies = {}
    for run in runs:
        if "accuracy" in run.results:
            accuracies.setdefault(run.dataset, {}).setdefault(run.metric, {})[run.seed] = run.results["accuracy"]
    halves: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for run in runs:
        if "mixed_accuracy" in run.results:
            halves.setdefault((run.dataset, run.seed), []).append(run.results)
    for (dataset, seed), both in halves.items():
        if len(both) == 2:  # every test image counts once, so the larger half weighs more
            mixed = fmean([half["mixed_accuracy"] for half in both], [half["total"] for half in both])
            accuracies[dataset].setdefault(MIXED, {})[seed] = mixed
    return accuracies
