"""Lay out a table's scores beside the paper's, and write them in every format."""

import re
from functools import cached_property
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from atprompt.data.dataset import DATASETS
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.recipe import recipe
from atprompt.experiments import plots, quoted
from atprompt.experiments.display import Names
from atprompt.experiments.effort import effort_sheet
from atprompt.experiments.findings import Findings
from atprompt.experiments.likeness import Line
from atprompt.experiments.marks import explain_marks, marks_of
from atprompt.experiments.paper import PaperTables
from atprompt.experiments.scores import HEADINGS, MIXED, Score
from atprompt.experiments.tables import paper_table
from atprompt.files import write
from atprompt.formats import Comparison, Sheet
from atprompt.runs.ranking import label

CSV_HEADER = ["method", "dataset", "metric", "state", "mean", "deviation", "seeds", "paper", "difference", "paper_flag"]
CSV_HEADER += ["marks"]


class Entry(NamedTuple):
    """One measured score beside the paper's."""

    state: str  # measured, partial, missing or quoted only
    score: Score | None
    paper: float | None
    flag: str  # why the paper's value is inconsistent, if it is

    @property
    def difference(self) -> float | None:
        """A partial average is not compared with the paper's whole one."""
        if self.score and self.state == "measured" and self.paper is not None:
            return self.score.mean - self.paper
        return None


class Report:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.table = findings.table
        self.metrics = findings.metrics
        self.all_metrics = [*self.metrics, MIXED] if findings.has_mixed else self.metrics

    def sheets(self, brief: bool = False) -> list[Sheet]:
        """Every detail: the table, its companion on training, and any paired gains.

        `brief` drops the rows and datasets without a result.
        """
        if self.table.protocol == "search":
            return [self._search_weights() if self.table.weights else self._search_winners()]
        return [self._main(brief), *(sheet for sheet in (self._effort(brief), self._gains()) if sheet.rows)]

    @cached_property
    def for_paper(self) -> list[Comparison | Sheet]:
        """The same in the papers' shape and with their names, each table with a LaTeX label."""
        names, start = Names(self.findings), "tab:" + re.sub(r"[^\w.-]", "-", self.table.name.partition("@")[0])
        if "@" in self.table.name:  # of what follows, only the hash: the rest may spell a path
            start += f"-{self.table.name.rpartition('-')[2]}"
        if self.table.protocol == "search":
            (sheet,) = self.sheets()
            rows = [list(map(names.text, row)) for row in sheet.rows]
            return [Sheet(sheet.title, sheet.header, rows, list(map(names.text, sheet.notes)), start)]
        measured = [line for line in self.findings.lines if line.runs]
        effort, gains = (
            effort_sheet(self.table.title, measured, lambda line: names.method(line.label)),
            self._gains(names),
        )
        effort.label, gains.label = f"{start}-training", f"{start}-gain"
        return [*PaperTables(self.findings, names, start).all(), *(sheet for sheet in (effort, gains) if sheet.rows)]

    def _effort(self, brief: bool = False) -> Sheet:
        lines = [line for line in self.findings.lines if line.runs or not brief]
        return effort_sheet(self.table.title, lines, lambda line: line.label)

    def write(self, folder: Path) -> None:
        """Write Markdown, LaTeX, CSV and charts into `folder`."""
        name = self.table.name
        write(folder / f"{name}.md", "\n".join(table.markdown() for table in self.for_paper))
        write(folder / f"{name}.tex", "\n".join(table.latex() for table in self.for_paper))
        write(folder / f"{name}-details.md", "\n".join(sheet.markdown() for sheet in self.sheets()))
        write(folder / f"{name}.csv", self.csv())
        write(folder / f"{name}-training.csv", self._effort().csv())

        heading = HEADINGS[self.metrics[-1]]
        over_controls = self.findings.gains()
        over_hosts = self.findings.gains(over_hosts=True)
        if over_controls:
            write(folder / f"{name}-gain.csv", self._gains().csv())
            plots.gains(folder / f"{name}-gain.png", over_controls, f"Gain in {heading} over the matched control")
        elif over_hosts:
            plots.gains(folder / f"{name}-gain.png", over_hosts, f"Gain in {heading} over the host method")
        if self.table.axis:
            plots.curves(folder / f"{name}-curves.png", self.findings)

    def csv(self) -> str:
        """A line per score, for other programs."""
        if self.table.protocol == "search":
            return self.sheets()[0].csv()
        rows = []
        datasets = self.table.datasets + self.findings.average
        for line, dataset, metric in product(self.findings.lines, datasets, self.all_metrics):
            entry = self._entry(line, dataset, metric)
            ours = ["", "", "0"]
            if entry.score:
                ours = [_number(entry.score.mean), _number(entry.score.deviation), str(len(entry.score.by_seed))]
            compared = [_number(entry.paper), _number(entry.difference), entry.flag]
            rows.append([line.label, dataset, metric, entry.state, *ours, *compared, marks_of(self.table, line)])
        return Sheet(self.table.title, CSV_HEADER, rows).csv()

    def _entry(self, line: Line, dataset: str, metric: str) -> Entry:
        score = self.findings.score(line, dataset, metric)
        if score:
            state = "partial" if self.findings.is_partial(score) else "measured"
        else:
            state = "missing" if line.row.trainer else "quoted only"
        cell = (self.table, line.row, dataset, metric)
        return Entry(state, score, quoted.printed(*cell), quoted.flag(*cell))

    def _marked(self, line: Line) -> str:
        return line.label + marks_of(self.table, line)

    def _texts(self, line: Line, dataset: str, metric: str) -> list[str]:
        """Ours, the paper's, and the difference."""
        entry = self._entry(line, dataset, metric)
        ours = entry.state
        if entry.score:
            deviation = "" if entry.score.deviation is None else f" ± {entry.score.deviation:.2f}"
            ours = f"{entry.score.mean:.2f}{deviation} ({len(entry.score.by_seed)})"
            if entry.state == "partial":
                ours += f" partial: {len(entry.score.datasets)} of {len(self.table.averaged)} datasets"
        paper = _number(entry.paper, ".2f")
        if paper and entry.flag:
            paper += "†"
        return [ours, paper, _number(entry.difference, "+.2f")]

    def _main(self, brief: bool) -> Sheet:
        table = self.table
        lines, datasets = self.findings.lines, table.datasets
        if brief:
            scores = self.findings.scores
            lines = [line for line in lines if scores[line.label]]
            datasets = [name for name in datasets if any(name in scores[line.label] for line in lines)]
        average = self.findings.average if len(datasets) > 1 else []
        quotes_paper = any(row.quoted for row in table.rows)

        notes = ["Measured: mean ± deviation (seeds)."]
        if quotes_paper:
            notes[0] += " Paper: as printed. Δ: measured minus printed."
        if self.findings.has_mixed:
            notes.append("Mixed: all test images, among base and novel classes together.")
        notes += explain_marks(table, lines)
        if len(self.metrics) > 1:
            only_average = table.average_only and not brief and set(datasets) == set(table.averaged)
            datasets = average if only_average else average + datasets
            header, rows = self._metrics_across(lines, datasets, quotes_paper)
        else:
            datasets = datasets + average
            header, rows = self._datasets_across(lines, datasets)
            if table.source and average:
                notes.append(f"The average leaves out the source, {table.source}.")
        for line, dataset, metric in product(lines, datasets, self.metrics):
            flag = self._entry(line, dataset, metric).flag
            if flag:
                notes.append(f"† The paper's {line.row.label} on {dataset} is inconsistent: {flag}.")
        return Sheet(table.title, header, rows, list(dict.fromkeys(notes)) + self.findings.caveats())

    def _metrics_across(
        self, lines: list[Line], datasets: list[str], quotes_paper: bool
    ) -> tuple[list[str], list[list[str]]]:
        """A row for each dataset and method."""
        columns = 3 if quotes_paper else 1
        header = ["Dataset", "Method"]
        for metric in self.metrics:
            header += [HEADINGS[metric], "Paper", "Δ"][:columns]
        header += [HEADINGS[MIXED]] if self.findings.has_mixed else []
        rows = []
        for dataset, line in product(datasets, lines):
            texts = [text for metric in self.metrics for text in self._texts(line, dataset, metric)[:columns]]
            texts += self._texts(line, dataset, MIXED)[:1] if self.findings.has_mixed else []
            rows.append([dataset, self._marked(line), *texts])
        return header, rows

    def _datasets_across(self, lines: list[Line], datasets: list[str]) -> tuple[list[str], list[list[str]]]:
        """For a single metric: a row for each method, with the paper's values below it."""
        rows = []
        for line in lines:
            cells = [self._texts(line, dataset, self.metrics[0]) for dataset in datasets]
            kinds = ["measured", "paper", "Δ"] if line.row.quoted else ["measured"]
            rows += [[self._marked(line), kind, *texts] for kind, texts in zip(kinds, zip(*cells))]
            if self.findings.has_mixed:
                rows.append([self._marked(line), MIXED, *(self._texts(line, name, MIXED)[0] for name in datasets)])
        return ["Method", "", *datasets], rows

    def _gains(self, names: Names | None = None) -> Sheet:
        rows = []
        for gain in self.findings.gains():
            method = names.method(gain.method) if names else gain.method
            dataset = names.dataset(gain.dataset) if names else gain.dataset
            interval = "needs 2 seeds"
            if gain.margin is not None:
                interval = f"{gain.mean - gain.margin:+.2f} to {gain.mean + gain.margin:+.2f}"
            rows.append([method, dataset, f"{gain.mean:+.2f}", interval, str(gain.seeds)])
        title = f"Gain in {HEADINGS[self.metrics[-1]]} from the attribute words, over the same prompt without them"
        header = ["Method", "Dataset", "Gain", "95% interval", "Seeds"]
        return Sheet(title, header, rows, ["Paired by seed, with Student's t."])

    def _search_weights(self) -> Sheet:
        """Every candidate's weight beside the paper's."""
        rows = []
        for line in self.findings.lines:
            runs = [run for run in line.runs if run.dataset == self.table.datasets[0]]
            candidates = [candidate for run in runs for candidate in run.results["candidates"]]
            for words, paper in self.table.weights.items():
                weights = [each["weight"] for each in candidates if label(each["attributes"]) == words]
                ours = f"{fmean(weights):.3f} ({len(weights)})" if weights else "missing"
                difference = f"{fmean(weights) - paper:+.3f}" if weights else ""
                rows.append([self._on_line(words, line), ours, f"{paper:.3f}", difference])
        return Sheet(self.table.title, ["Attributes", "Weight (seeds)", "Paper", "Δ"], rows, self.findings.caveats())

    def _search_winners(self) -> Sheet:
        rows, searched_in_paper = [], paper_table("atprompt-11").datasets
        for line, dataset in product(self.findings.lines, self.table.datasets):
            runs = [run for run in line.runs if run.dataset == dataset]
            winners = "; ".join(f"{label(run.results['attributes'])} (seed {run.seed})" for run in runs)
            settings = runs[0].settings if runs else line.row.expected.get(dataset, {})
            bases = ", ".join(settings.get("TRAINER.SEARCH.BASES", []))
            paper = ""
            if dataset in searched_in_paper:
                published = recipe(TRAINERS[line.row.trainer], DATASETS[dataset].__name__)
                paper = label(published["TRAINER.ATPROMPT.ATTRIBUTES"])
            rows.append([self._on_line(dataset, line), bases, winners or "missing", paper])
        return Sheet(self.table.title, ["Dataset", "Bases", "Searched", "Paper"], rows, self.findings.caveats())

    def _on_line(self, text: str, line: Line) -> str:
        """A search's table has no column of methods, so with several lines each row says which it is of."""
        return f"{text}: {line.label}" if len(self.findings.lines) > 1 else text


def _number(value: float | None, form: str = ".4f") -> str:
    return "" if value is None else format(value, form)
