"""The numbers of a table: read from finished runs, and combined as the papers combine them."""

import re
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import fmean, pstdev, stdev
from typing import Any

from atprompt.engine.checkpoint import Checkpoint
from atprompt.engine.folder import RunFolder, differences
from atprompt.experiments.protocols import STAGES
from atprompt.experiments.tables import Row, Table
from atprompt.files import read_json

AVERAGE = "average"


def harmonic(base: float, novel: float) -> float:
    return 2 * base * novel / (base + novel) if base + novel else 0.0


@dataclass(frozen=True)
class Score:
    mean: float
    by_seed: dict[int, float] = field(default_factory=dict)  # for the seeds that have all it takes
    datasets: tuple[str, ...] = ()  # that an average covers

    @property
    def deviation(self) -> float | None:
        """Of the population, as in CoOp's `parse_test_res.py`."""
        return pstdev(self.by_seed.values()) if len(self.by_seed) > 1 else None


Scores = dict[str, dict[str, Score]]  # by dataset, then metric


def metrics(table: Table) -> list[str]:
    return ["accuracy"] if table.protocol != "base2new" else ["hm"] if table.hm_only else ["base", "novel", "hm"]


def _combined(parts: list[Score], combine: Any, datasets: tuple[str, ...] = ()) -> Score:
    seeds = set.intersection(*(set(part.by_seed) for part in parts))
    by_seed = {seed: combine([part.by_seed[seed] for part in parts]) for seed in sorted(seeds)}
    return Score(combine([part.mean for part in parts]), by_seed, datasets)


def summarise(table: Table, measured: dict[str, dict[str, dict[int, float]]]) -> Scores:
    """Seed means, HMs of those means, and averages over whichever of the table's datasets are there."""

    def add_hm(cell: dict[str, Score]) -> None:
        if "base" in cell and "novel" in cell:
            cell["hm"] = _combined([cell["base"], cell["novel"]], lambda pair: harmonic(*pair), cell["base"].datasets)

    scores: Scores = {}
    for dataset, values in measured.items():
        scores[dataset] = {metric: Score(fmean(seeds.values()), seeds) for metric, seeds in values.items() if seeds}
        add_hm(scores[dataset])
    whole = tuple(name for name in table.averaged if metrics(table)[-1] in scores.get(name, {}))
    if whole:
        scores[AVERAGE] = {m: _combined([scores[name][m] for name in whole], fmean, whole) for m in metrics(table)}
        add_hm(scores[AVERAGE])
    return scores


def _belongs(run: RunFolder, training: RunFolder) -> bool:
    """Whether `run` is finished, and tested no other model than the one that `training` holds now."""
    if not run.finished or not run.record.is_file():
        return False
    tested = run.tested_model()
    return not tested or (training.model.is_file() and tested == Checkpoint.read(training.model).digest())


def finished_runs(output: Path, table: Table, row: Row, dataset: str) -> dict[int, list[dict[str, Any] | None]]:
    """By seed, the results in each of the cell's folders. A run with other settings counts as missing."""
    runs: dict[int, list[dict[str, Any] | None]] = {}
    for seed in table.seeds:
        folders = [RunFolder(output / parent / f"seed{seed}") for parent in row.folders.get(dataset, [])]
        if folders and not differences(folders[0].settings(), row.expected.get(dataset, {})):
            runs[seed] = [read_json(folder.results) if _belongs(folder, folders[0]) else None for folder in folders]
    return runs


def read_scores(output: Path, table: Table, row: Row) -> tuple[Scores, set[str]]:
    """The row's scores, and its runs' notes on their data."""
    places = {"base": 0, "novel": 1} if table.protocol == "base2new" else {"accuracy": -1}
    measured, notes = {}, set()
    for dataset in table.datasets:
        runs = finished_runs(output, table, row, dataset)
        measured[dataset] = {
            metric: {
                seed: run["accuracy"] for seed, results in runs.items() if (run := results[place]) and "accuracy" in run
            }
            for metric, place in places.items()
        }
        notes |= {note for results in runs.values() for run in results if run for note in run.get("notes", {}).values()}
    return summarise(table, measured), notes


def paired_gain(ours: Score, control: Score) -> tuple[float, float | None, int] | None:
    """The mean difference over common seeds, the half-width of its 95% t interval, and the number of seeds."""
    from scipy.stats import t

    gains = [value - control.by_seed[seed] for seed, value in ours.by_seed.items() if seed in control.by_seed]
    if not gains or ours.datasets != control.datasets:
        return None
    n = len(gains)
    return fmean(gains), float(t.ppf(0.975, n - 1) * stdev(gains) / n**0.5) if n > 1 else None, n


def loose_tables(output: Path, known: list[Table]) -> list[Table]:
    """Tables for the runs that the scripts made, which no sweep lists."""
    listed = {parent for table in known for row in table.rows for parents in row.folders.values() for parent in parents}
    tables = [Table(f"other-{protocol}", f"Other runs: {protocol}", [], [], protocol, []) for protocol in STAGES]
    for table in tables:
        for stage in STAGES[table.protocol]:
            for run in (path.parent for path in sorted(output.glob(f"{stage}/*/shots_*/*/seed*/results.json"))):
                if re.fullmatch(r"seed\d+", run.name) and str(run.parent.relative_to(output)) not in listed:
                    _add_run(table, output, run)
    return [table for table in tables if table.rows]


def _add_run(table: Table, output: Path, run: Path) -> None:
    """To the row of its trainer and shots. Seeds that were run with different settings get different rows."""
    place, shots, name, seed = run.parts[-4:]
    source, _, dataset = place.rpartition("-to-")
    places = [source, place] if source else [place] * (2 if table.protocol == "base2new" else 1)
    folders = [f"{stage}/{where}/{shots}/{name}" for stage, where in zip(STAGES[table.protocol], places)]
    settings = {key: value for key, value in RunFolder(output / folders[0] / seed).settings().items() if key != "SEED"}
    title = f"{name}, {shots.removeprefix('shots_')} shots"
    if table.protocol == "transfer":
        title += f", from {source or dataset}"
    for number in count(1):
        label = title if number == 1 else f"{title}, other settings ({number})"
        if not (row := next((row for row in table.rows if row.label == label), None)):
            table.rows.append(row := Row(name.partition("@")[0], label))
        if not differences(row.expected.setdefault(dataset, settings), settings):
            row.folders[dataset] = folders
            break
    if dataset not in table.datasets:
        table.datasets.append(dataset)
    if dataset not in table.averaged and (source or table.protocol != "transfer"):
        table.averaged.append(dataset)
    table.seeds = sorted({*table.seeds, int(seed.removeprefix("seed"))})
