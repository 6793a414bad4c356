"""One table in four formats, in each of which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\S$",
    "Δ": r"$\Delta$",
}
LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "–": "--"} | {sign: "\\" + sign for sign in "&%$#_{}"}
NONE = "–"  # in a cell without a value
COLUMNS_ACROSS = 12  # of numbers, in one block of a paper's table


def duration(seconds: float) -> str:
    """Such as 8.1 s, 45 min or 120 h."""
    number, unit = (
        (seconds, "s") if seconds < 120 else (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    )
    return f"{number:.1f} {unit}" if number < 10 else f"{number:,.0f} {unit}"


def printable(text: str) -> str:
    """Without line breaks, terminal control codes or bytes that are not text."""
    return "".join(sign if sign.isprintable() else sign.encode("unicode_escape").decode() for sign in text)


def csv_line(cells: Iterable[object]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
        return f"'{cell}" if risky else cell

    csv.writer(line := io.StringIO()).writerow(map(inert, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return "".join(LATEX.get(sign, sign) for sign in printable(text))


@dataclass
class Sheet:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    label: str = ""  # for LaTeX's references, in letters, digits and :.-_

    def terminal(self) -> str:
        header, *rows = ([printable(cell) for cell in row] for row in [self.header, *self.rows])
        table = [tabulate(rows, header, disable_numparse=True)] if header else []
        return "\n".join([printable(self.title), *table, *map(printable, self.notes)]) + "\n"

    def markdown(self) -> str:
        rows = [list(map(_markdown, row)) for row in [self.header, *self.rows]]
        return _markdown_page(self.title, [_markdown_table(rows, "---")], self.notes)

    def csv(self) -> str:
        return "".join(map(csv_line, [self.header, *self.rows]))

    def latex(self) -> str:
        """Needs the packages booktabs and graphicx."""
        header, *rows = (_latex_row(map(_latex, row)) for row in [self.header, *self.rows])
        tabular = _tabular("l" * len(self.header), [header, r"\midrule", *rows])
        return _latex_float(self.title, self.notes, self.label, [tabular])


class Cell(NamedTuple):
    text: str
    bold: bool = False
    aside: str = ""  # follows in small type

    def markdown(self) -> str:
        text = f"**{_markdown(self.text)}**" if self.bold else _markdown(self.text)
        return f"{text} {_markdown(self.aside)}".strip()

    def latex(self) -> str:
        text = rf"\textbf{{{_latex(self.text)}}}" if self.bold else _latex(self.text)
        aside = _latex(self.aside).replace("-", "$-$")
        return rf"{text}\,{{\scriptsize {aside}}}" if aside else text


@dataclass
class Comparison:
    """A paper's table: methods down, and datasets across, each with the same metrics. A wide one comes in blocks."""

    title: str
    label: str
    datasets: list[str]
    metrics: list[str]
    sections: list[list[list[Cell]]]  # rows between rules. A row is its method, then each dataset's metrics.
    notes: list[str] = field(default_factory=list)

    def _blocks(self) -> Iterator[tuple[list[str], list[list[list[Cell]]]]]:
        """As many datasets at a time as a page takes, with their part of every section."""
        width = len(self.metrics)
        step = COLUMNS_ACROSS // width
        for first in range(0, len(self.datasets), step):
            columns = slice(1 + first * width, 1 + (first + step) * width)
            sections = [[[row[0], *row[columns]] for row in section] for section in self.sections]
            yield self.datasets[first : first + step], sections

    def markdown(self) -> str:
        tables = []
        for datasets, sections in self._blocks():
            header = ["Method"]
            for dataset in datasets:  # Markdown has no cell that spans columns
                header += [f"{dataset} {self.metrics[0]}", *self.metrics[1:]] if len(self.metrics) > 1 else [dataset]
            rows = [[cell.markdown() for cell in row] for section in sections for row in section]
            tables.append(_markdown_table([list(map(_markdown, header)), *rows], "---:"))
        return _markdown_page(self.title, tables, self.notes)

    def latex(self) -> str:
        """Needs the packages booktabs and graphicx."""
        tabulars = []
        for datasets, sections in self._blocks():
            lines = self._latex_header(list(map(_latex, datasets)))
            for section in sections:
                lines += [r"\midrule", *(_latex_row(cell.latex() for cell in row) for row in section)]
            tabulars.append(_tabular("l" * (1 + len(datasets) * len(self.metrics)), lines))
        return _latex_float(self.title, self.notes, self.label, tabulars)

    def _latex_header(self, datasets: list[str]) -> list[str]:
        width = len(self.metrics)
        if width == 1:
            return [_latex_row(["Method", *datasets])]
        spanning = [rf"\multicolumn{{{width}}}{{c}}{{{dataset}}}" for dataset in datasets]
        rules = [rf"\cmidrule(lr){{{2 + n * width}-{1 + (n + 1) * width}}}" for n in range(len(datasets))]
        metrics = list(map(_latex, self.metrics)) * len(datasets)
        return [_latex_row(["", *spanning]), " ".join(rules), _latex_row(["Method", *metrics])]


def _markdown_table(rows: list[list[str]], alignment: str) -> str:
    """The first row is the header, and `alignment` is that of all columns but the first."""
    header, *body = rows
    rule = ["---", *[alignment] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body])


def _markdown_page(title: str, tables: list[str], notes: list[str]) -> str:
    return "\n\n".join([f"### {_markdown(title)}", *tables, *map(_markdown, notes)]) + "\n"


def _latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _tabular(columns: str, lines: list[str]) -> str:
    """Shrunk to the line's width, if it is wider."""
    body = "\n".join([rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *lines, r"\bottomrule", r"\end{tabular}"])
    return r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%" + f"\n{body}}}"


def _latex_float(title: str, notes: list[str], label: str, tabulars: list[str]) -> str:
    lines = [r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{6pt}"]
    caption = re.sub("(?<= [†‡§]) ", "", " ".join([f"{title}.", *notes]))  # a mark stays on the line of its note
    lines.append(rf"\caption{{{_latex(caption)}}}")
    lines += [rf"\label{{{label}}}"] if label else []
    return "\n".join([*lines, "\n\\par\\smallskip\n".join(tabulars), r"\end{table*}"]) + "\n"
