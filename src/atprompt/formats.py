"""One table in four formats, in each of which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tabulate import tabulate

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$\dagger$",
    "Δ": r"$\Delta$",
}
LATEX |= {"[": "{[}", "]": "{]}", "*": "{*}", "–": "--"} | {sign: "\\" + sign for sign in "&%$#_{}"}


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

    def terminal(self) -> str:
        header, *rows = ([printable(cell) for cell in row] for row in [self.header, *self.rows])
        table = tabulate(rows, header, disable_numparse=True)
        return "\n".join([printable(self.title), table, *map(printable, self.notes)]) + "\n"

    def markdown(self) -> str:
        header, *rows = (f"| {' | '.join(map(_markdown, row))} |" for row in [self.header, *self.rows])
        table = "\n".join([header, "|" + " --- |" * len(self.header), *rows])
        return "\n\n".join([f"### {_markdown(self.title)}", table, *map(_markdown, self.notes)]) + "\n"

    def csv(self) -> str:
        return "".join(map(csv_line, [self.header, *self.rows]))

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in [self.header, *self.rows])
        caption = rf"\caption{{{_latex(' '.join([self.title + '.', *self.notes]))}}}"
        lines = [
            rf"\begin{{tabular}}{{{'l' * len(self.header)}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
        ]
        return "\n".join([r"\begin{table}", caption, *lines, r"\end{tabular}", r"\end{table}"]) + "\n"
