"""The numbers of a table: read from finished runs, and combined as the papers combine them."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev, stdev
from typing import Any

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


def finished_runs(output: Path, table: Table, row: Row, dataset: str) -> dict[int, list[dict[str, Any] | None]]:
    """By seed, the results in each of the cell's folders. A run with other settings counts as missing."""
    runs: dict[int, list[dict[str, Any] | None]] = {}
    for seed in table.seeds:
        folders = [RunFolder(output / parent / f"seed{seed}") for parent in row.folders.get(dataset, [])]
        if folders and not differences(folders[0].settings(), row.expected.get(dataset, {})):
            runs[seed] = [read_json(folder.results) if folder.finished else None for folder in folders]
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
    count = len(gains)
    return fmean(gains), float(t.ppf(0.975, count - 1) * stdev(gains) / count**0.5) if count > 1 else None, count


def loose_tables(output: Path, known: list[Table]) -> list[Table]:
    """Tables for the runs that the scripts made, which no sweep lists."""
    listed = {parent for table in known for row in table.rows for parents in row.folders.values() for parent in parents}
    tables = []
    for protocol, stages in STAGES.items():
        table = Table(f"other-{protocol}", f"Other runs: {protocol}", [], [], protocol, [])
        rows: dict[str, Row] = {}
        found = [
            path.parent for stage in stages for path in sorted(output.glob(f"{stage}/*/shots_*/*/seed*/results.json"))
        ]
        for run in (run for run in found if str(run.parent.relative_to(output)) not in listed):
            place, shots, name, seed = run.parts[-4:]
            source, _, dataset = place.rpartition("-to-")
            label = f"{name}, {shots.removeprefix('shots_')} shots" + (
                f", from {source or dataset}" * (protocol == "transfer")
            )
            row = rows.setdefault(label, Row(name.partition("@")[0], label))
            places = [source, place] if source else [place] * (2 if protocol == "base2new" else 1)
            row.folders[dataset] = [f"{stage}/{where}/{shots}/{name}" for stage, where in zip(stages, places)]
            table.datasets += [dataset] * (dataset not in table.datasets)
            table.averaged += [dataset] * (dataset not in table.averaged and (protocol != "transfer" or bool(source)))
            table.seeds = sorted({*table.seeds, int(seed.removeprefix("seed"))})
        table.rows = list(rows.values())
        tables += [table] * bool(rows)
    return tables
