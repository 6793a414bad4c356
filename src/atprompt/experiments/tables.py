"""A table is rows of trainers and settings, over datasets and seeds: a paper's, or a user's grid."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from atprompt.engine.declaration import TRAINERS
from atprompt.errors import one_of
from atprompt.files import read_json, write_json

SEEDS = [1, 2, 3]
CONTROL = "TRAINER.ATPROMPT.WORDS"


@dataclass
class Row:
    trainer: str = ""
    label: str = ""
    quoted: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    shots: int = 16
    x: float | None = None  # where the row lies on a curve, which `series` names
    series: str = ""
    control_of: str = ""  # the label of the row whose matched control this is
    only_shots: list[int] = field(default_factory=list)  # if it lacks some of its table's shots
    told_half: bool = False  # these two mark its published numbers; a measured run says so itself
    transductive: bool = False
    # By the dataset's place, once planned: the folders that hold the seeds' folders, and the training run's settings.
    folders: dict[str, list[str]] = field(default_factory=dict)
    expected: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.label = self.label or self.trainer

    def has_control(self) -> bool:
        sets_layout = any(key in self.settings for key in (CONTROL, "TRAINER.ATPROMPT.PLACEMENT"))
        return bool(self.trainer) and TRAINERS[self.trainer].anchored and not sets_layout

    def control(self) -> Row:
        """The same layout and schedule without the attribute words."""
        return Row(
            trainer=self.trainer,
            label=f"{self.label} without words",
            settings=self.settings | {CONTROL: False},
            shots=self.shots,
            x=self.x if self.series else None,
            series=self.series and f"{self.series} without words",
            control_of=self.label,
        )


@dataclass
class Table:
    name: str
    title: str
    datasets: list[str]
    rows: list[Row]
    protocol: str = "base2new"
    seeds: list[int] = field(default_factory=lambda: list(SEEDS))
    source: str = ""  # of a transfer
    averaged: list[str] = field(default_factory=list)  # the datasets in the average, once planned
    average_only: bool = False
    hm_only: bool = False  # such a table's average is the mean of its HMs, not the HM of its means
    axis: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    also_quotes: list[str] = field(default_factory=list)  # other tables whose published numbers its rows take
    weights: dict[str, float] = field(default_factory=dict)  # that the paper's search printed
    overrides: dict[str, Any] = field(default_factory=dict)  # settings that the user laid over every row

    @classmethod
    def of(cls, described: dict[str, Any]) -> Table:
        rest = {key: value for key, value in described.items() if key != "rows"}
        return cls(rows=[Row(**row) for row in described["rows"]], **rest)

    def save(self, output: Path) -> None:
        write_json(output / "tables" / f"{self.name}.json", asdict(self))

    def note(self, row: Row, place: str, folders: list[str], expected: dict[str, Any]) -> None:
        """Record where a row's runs on one dataset are kept, and the settings that they train with."""
        row.folders[place] = folders
        row.expected[place] = expected
        if place not in self.datasets:
            self.datasets.append(place)

    def add_controls(self) -> None:
        """After each row with attributes, the same layout and schedule without the words."""
        labels, rows = {row.label for row in self.rows}, []
        for row in self.rows:
            rows.append(row)
            if row.has_control() and row.control().label not in labels:
                rows.append(row.control())
        self.rows = rows


def short_key(key: str) -> str:
    """A config key's last telling word: LR for OPTIM.LR, BACKBONE for MODEL.BACKBONE.NAME."""
    return key.removesuffix(".NAME").rpartition(".")[2]


def saved_tables(output: Path) -> list[Table]:
    return [Table.of(read_json(path)) for path in sorted(output.glob("tables/*.json"))]


@cache
def table_file() -> dict[str, Any]:
    return yaml.safe_load((files("atprompt.configs") / "tables.yaml").read_text(encoding="utf-8"))


def described_tables() -> dict[str, dict[str, Any]]:
    return table_file()["tables"]


def paper_table(name: str) -> Table:
    """A table of `configs/tables.yaml`. One that lists `shots` has each of its rows at each of them, as a curve."""
    described = deepcopy(described_tables()[one_of("table", name, described_tables())])
    shots = described.pop("shots", [])
    table = Table.of({"name": name, **described})
    if shots:
        table.axis = "shots"
        table.rows = [
            replace(deepcopy(row), label=f"{row.label}, shots {count}", shots=count, x=count, series=row.label)
            for row, count in product(table.rows, shots)
            if not row.only_shots or count in row.only_shots
        ]
    return table


def grid(
    name: str,
    protocol: str,
    datasets: list[str],
    trainers: Sequence[str],
    shots: Sequence[int],
    varied: dict[str, list[str]],
) -> Table:
    """Every combination of trainer, shots and varied settings. Shots, or one varied number, make a curve."""
    axis = "shots" if len(shots) > 1 else _numeric_key(varied)
    rows = []
    for trainer, count, values in product(trainers, shots, product(*varied.values())):
        settings = dict(zip(varied, values))
        facts: dict[str, Any] = ({"shots": count} if len(shots) > 1 else {}) | settings
        words = {key: f"{key.rpartition('.')[2]} {value}" for key, value in facts.items()}
        row = Row(trainer, ", ".join([trainer, *words.values()]), settings=settings, shots=count)
        if axis:
            row.x = float(facts[axis])
            row.series = ", ".join([trainer, *(word for key, word in words.items() if key != axis)])
        rows.append(row)
    titles = {"base2new": "Base-to-novel", "transfer": "Transfer", "fewshot": "Few-shot"}
    return Table(name, f"{titles[protocol]} accuracy", datasets, rows, protocol, axis=axis)


def _numeric_key(varied: dict[str, list[str]]) -> str:
    """The key that takes several numbers, if there is exactly one."""

    def is_number(text: str) -> bool:
        return bool(re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))

    keys = [key for key, values in varied.items() if len(values) > 1 and all(map(is_number, values))]
    return keys[0] if len(keys) == 1 else ""
