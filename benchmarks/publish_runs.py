"""Write the trainers' tables in docs/results.md from the runs in benchmarks/results/runs/."""

import json
from typing import NamedTuple

from keep_runs import KEPT
from pages import markdown, rewrite

from atprompt.experiments.findings import accuracies_of
from atprompt.experiments.scores import HEADINGS, paired_gain, summarise
from atprompt.experiments.tables import Table

METRICS = {"base": "base", "new": "novel", "all": "accuracy"}  # by the classes tested
CONTROL = "without words"


class Run(NamedTuple):
    dataset: str
    commit: str
    hardware: str
    chosen: dict  # the settings that are not the defaults
    results: dict

    @property
    def metric(self):
        return METRICS[self.results["classes"]]

    @property
    def seed(self):
        return self.results["seed"]

    @property
    def label(self):
        """The trainer, and every chosen setting but the backbone's, so that unlike runs never share a row."""
        own = {key: value for key, value in self.chosen.items() if not key.startswith(("MODEL.BACKBONE.", "INPUT."))}
        settings = [CONTROL if key.endswith(".WORDS") else f"`{key} {value}`" for key, value in own.items()]
        return " ".join([self.results["trainer"], *settings])


def runs_by_label(protocol, dataset, shots, backbone, *trainers):
    files = sorted(KEPT.glob(f"{protocol}/**/{dataset}/shots_{shots}/*/seed*.json"))
    runs = [Run(dataset, **json.loads(file.read_text(encoding="utf-8"))) for file in files]
    runs = [run for run in runs if run.results["backbone"] == backbone and run.results["trainer"] in trainers]
    found = {}
    for run in sorted(runs, key=lambda run: (trainers.index(run.results["trainer"]), run.label)):
        found.setdefault(run.label, []).append(run)
    return found


def scores_of(protocol, runs):
    return summarise(Table("", "", [], [], protocol), accuracies_of(runs))[runs[0].dataset]


def cell(score):
    return f"{score.mean:.2f}" + ("" if score.deviation is None else f" ± {score.deviation:.2f}")


def listed(values):
    return ", ".join(map(str, sorted(set(values))))


def origin(runs):
    commits = {}
    for run in runs:
        commits.setdefault(run.hardware, []).append(run.commit)
    return "Measured " + "; ".join(f"at {listed(commits[hardware])}, on {hardware}" for hardware in commits) + "."


def score_table(protocol, *selection):
    by_label = runs_by_label(protocol, *selection)
    scores = {label: scores_of(protocol, runs) for label, runs in by_label.items()}
    metrics = [metric for metric in HEADINGS if all(metric in row for row in scores.values())]
    body = [
        [label, listed(run.seed for run in runs), *(cell(scores[label][metric]) for metric in metrics)]
        for label, runs in by_label.items()
    ]
    runs = [run for row in by_label.values() for run in row]
    return f"{markdown(['Trainer', 'Seeds', *(HEADINGS[metric] for metric in metrics)], body)}\n\n{origin(runs)}"


def gain_table(protocol, *selection):
    """Each ATP trainer's paired gain over its control, and over the trainer without ATPrompt."""
    scores = {label: scores_of(protocol, runs) for label, runs in runs_by_label(protocol, *selection).items()}
    metrics, body = ["base", "novel", "hm"], []
    for label in (label for label in scores if label.startswith("ATP") and CONTROL not in label):
        for other in filter(scores.__contains__, [f"{label} {CONTROL}", label.removeprefix("ATP")]):
            gains = [paired_gain(scores[label][metric], scores[other][metric]) for metric in metrics]
            cells = [f"{mean:+.2f}" + ("" if margin is None else f" ± {margin:.2f}") for mean, margin, _ in gains]
            body.append([label, other, str(gains[0][2]), *cells])
    return markdown(["Gain of", "Over", "Seeds", *(HEADINGS[metric] for metric in metrics)], body)


TABLES = {"runs": score_table, "gains": gain_table}  # of PROTOCOL DATASET SHOTS BACKBONE TRAINER ...

if __name__ == "__main__":
    rewrite(TABLES)
