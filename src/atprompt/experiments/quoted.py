"""Published numbers: the two papers' tables as printed, and later methods' results with their sources."""

import csv
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from atprompt.experiments.tables import Row, Table

PAPERS = {"atprompt": "ATPrompt", "aapl": "AAPL"}


class Quote(NamedTuple):
    value: float
    source: str


def _read(name: str) -> csv.DictReader:
    return csv.DictReader((files("atprompt.configs") / name).read_text(encoding="utf-8").splitlines())


@cache
def _quotes() -> dict[tuple[str, str, int, str, str], Quote]:
    """By table, method, shots, dataset and metric."""
    quotes = {}
    for line in _read("paper-results.csv"):
        table, method = f"{line['paper']}-{line['table']}", f"{line['method']} {line['variant']}"
        source = f"{PAPERS[line['paper']]}'s Table {line['table']}"
        quotes[table, method, 16, line["dataset"], line["metric"]] = Quote(float(line["value"]), source)
    for line in _read("successor-results.csv"):
        cell = (line["table"], line["method"], int(line["shots"]), line["dataset"], line["metric"])
        quotes[cell] = Quote(float(line["value"]), line["source"])
    return quotes


def quote(table: Table, row: Row, dataset: str, metric: str) -> Quote | None:
    """The published value of a cell, if there is one."""
    names = [table.name.partition("@")[0], *table.also_quotes]
    cells = [(name, row.quoted, row.shots, dataset, metric) for name in names]
    return next((_quotes()[cell] for cell in cells if cell in _quotes()), None)


def printed(table: Table, row: Row, dataset: str, metric: str) -> float | None:
    found = quote(table, row, dataset, metric)
    return found.value if found else None


def flag(table: Table, row: Row, dataset: str, metric: str) -> str:
    """Why a published value disagrees with its source's other numbers, or "" if it does not."""
    cell = f"{row.quoted} {dataset} {metric}"
    return table.flags.get(cell) or table.flags.get(f"{cell} at {row.shots} shots", "")
