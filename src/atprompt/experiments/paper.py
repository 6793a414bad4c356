"""Tables in the papers' own shape: methods down, datasets across, the best in bold, and gains beside ATP rows.

Measured and published numbers never share a table.
"""

from collections.abc import Callable, Sequence
from itertools import product

from atprompt.experiments import likeness, quoted
from atprompt.experiments.display import Names
from atprompt.experiments.findings import Findings
from atprompt.experiments.likeness import Line
from atprompt.experiments.marks import explain_marks, marks_of
from atprompt.experiments.scores import AVERAGE, HEADINGS, MIXED
from atprompt.formats import NONE, Cell, Comparison

Value = Callable[[Line, str, str], float | None]  # of a line, dataset and metric


class PaperTables:
    def __init__(self, findings: Findings, names: Names, label: str) -> None:
        """`label` starts each table's LaTeX label."""
        self.findings, self.table, self.names, self.label = findings, findings.table, names, label

    def all(self) -> list[Comparison]:
        """Those that have a number: the measured scores, their mixed accuracy, and the published scores."""
        metrics, title = self.findings.metrics, self.table.title
        measured = self._comparison(title, "", self.findings.lines, metrics, self._measured)
        mixed = self._comparison(f"{title}: mixed accuracy", "-mixed", self.findings.lines, [MIXED], self._measured)
        published = self._comparison(f"{title}, as published", "-published", self._quoting(), metrics, self._published)
        measured.notes = self._on_seeds(metrics) + measured.notes + list(map(self.names.text, self.findings.caveats()))
        mixed.notes = [
            "All test images, among base and novel classes together.",
            *self._on_seeds([MIXED]),
            *mixed.notes,
        ]
        published.notes = ["Quoted, not measured.", *published.notes, *self._on_quotes()]
        return [comparison for comparison in (measured, mixed, published) if comparison.sections]

    def _measured(self, line: Line, dataset: str, metric: str) -> float | None:
        score = self.findings.score(line, dataset, metric)
        return score.mean if score and not self.findings.is_partial(score) else None

    def _published(self, line: Line, dataset: str, metric: str) -> float | None:
        return quoted.printed(self.table, line.row, dataset, metric)

    def _quoting(self) -> list[Line]:
        return [Line(row, row.label, []) for row in self.table.rows if row.quoted]

    def _comparison(self, title: str, suffix: str, lines: list[Line], metrics: list[str], value: Value) -> Comparison:
        """Without the lines and datasets that have no value. Lines with the same shots compete for the bold."""

        def has_value(some_lines: Sequence[Line], datasets: Sequence[str]) -> bool:
            return any(value(*cell) is not None for cell in product(some_lines, datasets, metrics))

        average, datasets = self.findings.average, self.table.datasets
        datasets = average + datasets if len(metrics) > 1 else datasets + average
        datasets = [dataset for dataset in datasets if has_value(lines, [dataset])]
        if self.table.average_only and AVERAGE in datasets:
            datasets = [AVERAGE]
        lines = [line for line in lines if has_value([line], datasets)]

        # With one metric, a gain beside every number would make the table too wide to read.
        with_gains = [AVERAGE] if len(metrics) == 1 and AVERAGE in datasets else datasets
        sections = []
        for shots in sorted({line.row.shots for line in lines}):
            rivals = [line for line in lines if line.row.shots == shots]
            columns = [[Cell(self.names.method(line.label) + marks_of(self.table, line)) for line in rivals]]
            for dataset, metric in product(datasets, metrics):
                has_gain = metric == metrics[-1] and dataset in with_gains
                columns.append(self._column(rivals, dataset, metric, value, has_gain))
            sections.append([list(row) for row in zip(*columns)])

        notes = []
        if any(cell.aside for section in sections for row in section for cell in row):
            notes.append("In brackets: the gain over the same method without ATPrompt.")
        if self.table.source and AVERAGE in datasets:
            notes.append(f"The average leaves out the source, {self.names.dataset(self.table.source)}.")
        headings = [HEADINGS[metric] for metric in metrics]
        notes += explain_marks(self.table, lines)
        return Comparison(
            title, self.label + suffix, list(map(self.names.dataset, datasets)), headings, sections, notes
        )

    def _column(self, lines: list[Line], dataset: str, metric: str, value: Value, with_gains: bool) -> list[Cell]:
        values = {line.label: value(line, dataset, metric) for line in lines}
        shown = {label: round(number, 2) for label, number in values.items() if number is not None}
        cells = []
        for line in lines:
            if line.label not in shown:
                cells.append(Cell(NONE))
                continue
            number = shown[line.label]
            host = _host_of(line, lines) if with_gains else None
            gain = f"({number - shown[host.label]:+.2f})" if host and host.label in shown else ""
            is_flagged = value == self._published and quoted.flag(self.table, line.row, dataset, metric)
            is_best = len(shown) > 1 and number == max(shown.values())
            cells.append(Cell(f"{number:.2f}{'†' if is_flagged else ''}", is_best, gain))
        return cells

    def _on_seeds(self, metrics: list[str]) -> list[str]:
        cells = product(self.findings.lines, self.table.datasets, metrics)
        scores = filter(None, (self.findings.score(*cell) for cell in cells))
        counts = sorted({len(score.by_seed) for score in scores})
        if counts in ([], [1]):
            return ["Measured with one seed."]
        return [f"Measured: means over {counts[0] if len(counts) == 1 else f'{counts[0]} to {counts[-1]}'} seeds."]

    def _on_quotes(self) -> list[str]:
        """Where the published numbers come from, and which of them are inconsistent."""
        flags = []
        methods_by_source: dict[str, dict[str, None]] = {}
        for line, dataset, metric in product(self._quoting(), [*self.table.datasets, AVERAGE], self.findings.metrics):
            quote = quoted.quote(self.table, line.row, dataset, metric)
            if not quote:
                continue
            methods_by_source.setdefault(quote.source, {})[self.names.method(line.row.series or line.label)] = None
            flag = quoted.flag(self.table, line.row, dataset, metric)
            if flag:
                flags.append(f"† {self.names.method(line.label)}, {self.names.dataset(dataset)}: {flag}.")
        if len(methods_by_source) == 1:
            return flags
        return flags + [f"{'; '.join(methods)}: {source}." for source, methods in methods_by_source.items()]


def _host_of(line: Line, lines: list[Line]) -> Line | None:
    """For ATPCoOp's line, CoOp's, if the two differ in nothing else."""
    hosts = (other for other in lines if line.label == f"ATP{other.label}")
    return next((host for host in hosts if likeness.comparable(line, host)), None)
