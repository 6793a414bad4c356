"""Lay out a table's scores beside the paper's, and write them in every format."""

from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from atprompt import registry
from atprompt.attributes.ranking import label
from atprompt.config.resolve import recipe
from atprompt.experiments import plots
from atprompt.experiments.scores import AVERAGE, Score, finished_runs, metrics, paired_gain, read_scores
from atprompt.experiments.tables import Row, Table, paper_table, printed
from atprompt.files import write
from atprompt.formats import Sheet

HEADINGS = {"base": "Base", "novel": "Novel", "hm": "HM", "accuracy": "Accuracy"}


class Report:
    def __init__(self, output: Path, table: Table) -> None:
        self.output, self.table, self.metrics = output, table, metrics(table)
        read = {row.label: read_scores(output, table, row) for row in table.rows}
        self.scores = {name: scores for name, (scores, _) in read.items()}
        self.data_notes = sorted({note for _, notes in read.values() for note in notes})
        self.average = [AVERAGE] if len(table.averaged) > 1 else []

    def score(self, row: Row, dataset: str, metric: str) -> Score | None:
        return self.scores[row.label].get(dataset, {}).get(metric)

    def is_partial(self, score: Score) -> bool:
        return 0 < len(score.datasets) < len(self.table.averaged)

    def flag(self, row: Row, dataset: str, metric: str) -> str:
        return self.table.flags.get(f"{row.quoted} {dataset} {metric}", "")

    def difference(self, row: Row, dataset: str, metric: str) -> float | None:
        """A partial average is not compared with the paper's whole one."""
        score, paper = self.score(row, dataset, metric), printed(self.table, row, dataset, metric)
        return score.mean - paper if score and paper is not None and not self.is_partial(score) else None

    def cell(self, row: Row, dataset: str, metric: str) -> list[str]:
        """Ours, the paper's, and the difference."""
        score, paper = self.score(row, dataset, metric), printed(self.table, row, dataset, metric)
        ours, difference = "missing" if row.trainer else "quoted only", self.difference(row, dataset, metric)
        if score:
            ours = (
                f"{score.mean:.2f}"
                + ("" if score.deviation is None else f" ± {score.deviation:.2f}")
                + f" ({len(score.by_seed)})"
            )
            if self.is_partial(score):
                ours += f" partial: {len(score.datasets)} of {len(self.table.averaged)} datasets"
        quoted = "" if paper is None else f"{paper:.2f}{'†' if self.flag(row, dataset, metric) else ''}"
        return [ours, quoted, "" if difference is None else f"{difference:+.2f}"]

    def main(self, brief: bool = False) -> Sheet:
        """With `brief`, without the datasets and rows that have no result at all."""
        table, shown = self.table, 3 if any(row.quoted for row in self.table.rows) else 1
        rows = [row for row in table.rows if not brief or any(self.scores[row.label].values())]
        datasets = [name for name in table.datasets if not brief or any(self.scores[r.label].get(name) for r in rows)]
        average = self.average if len(datasets) > 1 else []
        notes = ["Measured: mean ± deviation (seeds)."]
        if shown > 1:
            notes[0] += " Paper: as printed. Δ: measured minus printed."
        if len(self.metrics) > 1:
            whole = table.average_only and not brief and set(datasets) == set(table.averaged)
            datasets = average + ([] if whole else datasets)
            header = [
                "Dataset",
                "Method",
                *(word for m in self.metrics for word in [HEADINGS[m], "Paper", "Δ"][:shown]),
            ]
            lines = [
                [name, row.label, *(text for m in self.metrics for text in self.cell(row, name, m)[:shown])]
                for name in datasets
                for row in rows
            ]
        else:
            datasets, lines = datasets + average, []
            header = ["Method", "", *datasets]
            for row in rows:
                cells = [self.cell(row, name, self.metrics[0]) for name in datasets]
                for kind, texts in zip(["measured", "paper", "Δ"][: 3 if row.quoted else 1], zip(*cells)):
                    lines.append([row.label, kind, *texts])
            if table.source and average:
                notes.append(f"The average leaves out the source, {table.source}.")
        for row, name, metric in product(rows, datasets, self.metrics):
            if flag := self.flag(row, name, metric):
                notes.append(f"† The paper's {row.label} on {name} is inconsistent: {flag}.")
        return Sheet(table.title, header, lines, notes + self.caveats())

    def caveats(self) -> list[str]:
        changed = ", ".join(f"{key} {value}" for key, value in self.table.overrides.items())
        return ([f"Run with {changed}."] if changed else []) + [f"Data: {note}." for note in self.data_notes]

    def long(self) -> Sheet:
        """A line per cell, for other programs."""

        def number(value: float | None) -> str:
            return "" if value is None else f"{value:.4f}"

        lines = []
        for row, name, metric in product(self.table.rows, self.table.datasets + self.average, self.metrics):
            score, paper = self.score(row, name, metric), printed(self.table, row, name, metric)
            state = (
                ("partial" if self.is_partial(score) else "measured")
                if score
                else "missing"
                if row.trainer
                else "quoted only"
            )
            ours = [number(score.mean), number(score.deviation), str(len(score.by_seed))] if score else ["", "", "0"]
            compared = [number(paper), number(self.difference(row, name, metric)), self.flag(row, name, metric)]
            lines.append([row.label, name, metric, state, *ours, *compared])
        header = [
            "method",
            "dataset",
            "metric",
            "state",
            "mean",
            "deviation",
            "seeds",
            "paper",
            "difference",
            "paper_flag",
        ]
        return Sheet(self.table.title, header, lines)

    def gains(self, over_hosts: bool = False) -> list[plots.Gain]:
        """Over each row's matched control; or, as the papers compare, ATPCoOp over CoOp and so on."""
        by_label, found = {row.label: row for row in self.table.rows}, []
        for baseline, name in product(self.table.rows, self.table.datasets + self.average):
            if row := by_label.get(f"ATP{baseline.label}" if over_hosts else baseline.control_of):
                ours, theirs = (self.score(each, name, self.metrics[-1]) for each in (row, baseline))
                if ours and theirs and (gain := paired_gain(ours, theirs)):
                    found.append(plots.Gain(row.label, f"{name} (partial)" if self.is_partial(ours) else name, *gain))
        return found

    def searches(self, row: Row, dataset: str) -> list[dict[str, Any]]:
        return [results for (results,) in finished_runs(self.output, self.table, row, dataset).values() if results]

    def search_weights(self) -> Sheet:
        """Every candidate's weight beside the paper's."""
        table, lines = self.table, []
        runs = [
            {label(c["attributes"]): c["weight"] for c in run["candidates"]}
            for run in self.searches(table.rows[0], table.datasets[0])
        ]
        for words, paper in table.weights.items():
            if weights := [run[words] for run in runs if words in run]:
                lines.append(
                    [words, f"{fmean(weights):.3f} ({len(weights)})", f"{paper:.3f}", f"{fmean(weights) - paper:+.3f}"]
                )
            else:
                lines.append([words, "missing", f"{paper:.3f}", ""])
        return Sheet(table.title, ["Attributes", "Weight (seeds)", "Paper", "Δ"], lines, self.caveats())

    def search_winners(self) -> Sheet:
        lines = []
        for row, name in product(self.table.rows, self.table.datasets):
            winners = [f"{label(run['attributes'])} (seed {run['seed']})" for run in self.searches(row, name)]
            published = recipe(registry.trainer(row.trainer), registry.dataset(name).__name__)[
                "TRAINER.ATPROMPT.ATTRIBUTES"
            ]
            paper = label(published) if name in paper_table("atprompt-11").datasets else ""
            bases = row.expected.get(name, {}).get("TRAINER.SEARCH.BASES", [])
            lines.append([name, ", ".join(bases), "; ".join(winners) or "missing", paper])
        return Sheet(self.table.title, ["Dataset", "Bases", "Searched", "Paper"], lines, self.caveats())

    def sheets(self, brief: bool = False) -> list[Sheet]:
        if self.table.protocol == "search":
            return [self.search_weights() if self.table.weights else self.search_winners()]
        lines = [
            [
                g.method,
                g.dataset,
                f"{g.mean:+.2f}",
                "needs 2 seeds" if g.margin is None else f"{g.mean - g.margin:+.2f} to {g.mean + g.margin:+.2f}",
                str(g.seeds),
            ]
            for g in self.gains()
        ]
        title = f"Gain in {HEADINGS[self.metrics[-1]]} from the attribute words, over the same prompt without them"
        gains = Sheet(
            title, ["Method", "Dataset", "Gain", "95% interval", "Seeds"], lines, ["Paired by seed, with Student's t."]
        )
        return [self.main(brief), gains] if lines else [self.main(brief)]

    def write(self) -> None:
        """Into `report/`: Markdown, LaTeX, CSV and charts."""
        sheets, folder, name = self.sheets(), self.output / "report", self.table.name
        write(folder / f"{name}.md", "\n".join(sheet.markdown() for sheet in sheets))
        write(folder / f"{name}.tex", "\n".join(sheet.latex() for sheet in sheets))
        write(folder / f"{name}.csv", (sheets[0] if self.table.protocol == "search" else self.long()).csv())
        if gains := self.gains():
            write(folder / f"{name}-gain.csv", sheets[1].csv())
            plots.gains(
                folder / f"{name}-gain.png", gains, f"Gain in {HEADINGS[self.metrics[-1]]} over the matched control"
            )
        elif gains := self.gains(over_hosts=True):
            plots.gains(
                folder / f"{name}-gain.png", gains, f"Gain in {HEADINGS[self.metrics[-1]]} over the host method"
            )
        if self.table.axis:
            plots.curves(folder / f"{name}-curves.png", self.table, self.table.datasets + self.average, self.scores)
