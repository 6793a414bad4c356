"""The arithmetic of a table, as the papers do it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, pstdev, stdev

from atprompt.experiments.tables import Table

AVERAGE, MIXED = "average", "mixed"
HEADINGS = {"base": "Base", "novel": "Novel", "hm": "HM", "accuracy": "Accuracy", MIXED: "Mixed"}


@dataclass(frozen=True)
class Score:
    mean: float
    by_seed: dict[int, float] = field(default_factory=dict)  # for the seeds that have all it takes
    datasets: tuple[str, ...] = ()  # that an average covers

    @property
    def deviation(self) -> float | None:
        """Of the population, as in CoOp's `parse_test_res.py`."""
        return pstdev(self.by_seed.values()) if len(self.by_seed) > 1 else None


Accuracies = dict[str, dict[str, dict[int, float]]]  # by dataset, metric, then seed
Scores = dict[str, dict[str, Score]]  # by dataset, then metric


def harmonic(base: float, novel: float) -> float:
    return 2 * base * novel / (base + novel) if base + novel else 0.0


def metrics(table: Table) -> list[str]:
    """The table's metrics. The last is the one that sums a method up."""
    if table.protocol != "base2new":
        return ["accuracy"]
    return ["hm"] if table.hm_only else ["base", "novel", "hm"]


def summarise(table: Table, accuracies: Accuracies) -> Scores:
    """Seed means, HMs of those means, and averages over whichever of the table's datasets are there."""
    scores: Scores = {}
    for dataset, by_metric in accuracies.items():
        scores[dataset] = {metric: Score(fmean(seeds.values()), seeds) for metric, seeds in by_metric.items()}
        _add_hm(scores[dataset])

    covered = tuple(name for name in table.averaged if metrics(table)[-1] in scores.get(name, {}))
    if covered:
        scores[AVERAGE] = {}
        for metric in metrics(table):
            scores[AVERAGE][metric] = _combined([scores[name][metric] for name in covered], fmean, covered)
        _add_hm(scores[AVERAGE])
        if all(MIXED in scores[name] for name in covered):
            scores[AVERAGE][MIXED] = _combined([scores[name][MIXED] for name in covered], fmean, covered)
    return scores


def paired_gain(ours: Score, control: Score) -> tuple[float, float | None, int] | None:
    """The mean difference over common seeds, the half-width of its 95% t interval, and the number of seeds."""
    from scipy.special import stdtrit

    gains = [value - control.by_seed[seed] for seed, value in ours.by_seed.items() if seed in control.by_seed]
    if not gains or ours.datasets != control.datasets:
        return None
    seeds = len(gains)
    margin = float(stdtrit(seeds - 1, 0.975) * stdev(gains) / seeds**0.5) if seeds > 1 else None
    return fmean(gains), margin, seeds


def _add_hm(cell: dict[str, Score]) -> None:
    if "base" in cell and "novel" in cell:
        cell["hm"] = _combined([cell["base"], cell["novel"]], lambda pair: harmonic(*pair), cell["base"].datasets)


def _combined(parts: list[Score], combine: Callable[[list[float]], float], datasets: tuple[str, ...]) -> Score:
    seeds = set.intersection(*(set(part.by_seed) for part in parts))
    by_seed = {seed: combine([part.by_seed[seed] for part in parts]) for seed in sorted(seeds)}
    return Score(combine([part.mean for part in parts]), by_seed, datasets)
