"""From a table to its runs. A run's folder follows from its settings, so tables that share a cell share the run."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from atprompt import registry
from atprompt.config.keys import own_keys, relevant
from atprompt.config.resolve import resolve
from atprompt.engine.folder import INCIDENTAL
from atprompt.errors import one_of, require
from atprompt.experiments.protocols import Cell, Job
from atprompt.experiments.tables import Row, Table, saved_tables

FIXED = [
    "SEED",
    "OUTPUT_DIR",
    "RESUME",
    "TRAINER.NAME",
    "TRAINER.PROTOCOL",
    "DATASET.NAME",
    "DATASET.NUM_SHOTS",
    "DATASET.SUBSAMPLE_CLASSES",
]


def slug(settings: dict[str, Any]) -> str:
    """A short folder name for settings: the first few spelled out, then a hash of all."""
    if not settings:
        return ""
    short = {
        key: os.path.basename(str(value)) if os.path.isabs(str(value)) else value for key, value in settings.items()
    }
    words = "-".join(f"{key.removesuffix('.NAME').rpartition('.')[2]}-{short[key]}" for key in sorted(short))
    digest = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())[:6]
    return f"{re.sub(r'[^a-z0-9_.]+', '-', words.lower())[:48].strip('-')}-{digest}"


def applicable(trainer: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that only other trainers read. Zero-shot has no use for an optimiser's either."""
    kind = registry.trainer(trainer)
    others = {key for other in registry.trainers().values() for key in own_keys(other)} - own_keys(kind).keys()
    return {
        key: v for key, v in settings.items() if key not in others and (kind.learns or not key.startswith("OPTIM."))
    }


def named(cell: Cell, output: Path, root: str) -> tuple[Cell, dict[str, Any]]:
    """The cell with its variant named after what its settings change, and its training run's resolved settings."""

    def resolved(cell: Cell) -> dict[str, Any]:
        settings = relevant(resolve(cell.jobs(output, root)[0].config()))
        return {key: value for key, value in settings.items() if key not in (*INCIDENTAL, "SEED")}

    ours = resolved(cell)
    usual = resolved(replace(cell, settings={})) if cell.settings else ours
    return replace(cell, variant=slug({key: value for key, value in ours.items() if value != usual[key]})), ours


def plan(
    table: Table,
    output: Path,
    root: str,
    datasets: Sequence[str] = (),
    trainers: Sequence[str] = (),
    seeds: Sequence[int] = (),
) -> list[list[Job]]:
    """Note in `table` where each of its cells is kept. Return the chosen cells' runs, in groups that share features."""
    datasets = [registry.dataset(name).id for name in datasets]
    for name in trainers:
        one_of(f"trainer of {table.name}", name, dict.fromkeys(row.trainer for row in table.rows if row.trainer))
    rows = [row for row in table.rows if row.trainer]
    for key in {*table.overrides, *(key for row in rows for key in row.settings)}:
        require(
            key not in FIXED, f"{key} is set by the protocol. Use --seeds, --shots, --datasets, --trainers or --output."
        )
        require(
            any(applicable(row.trainer, {key: None}) for row in rows),
            f"{key} has no effect on these trainers. Remove it.",
        )

    table.averaged = [name for name in table.datasets if table.protocol != "transfer" or name != table.source]
    chosen_datasets, chosen_seeds = datasets or table.datasets, list(seeds or table.seeds)
    chosen_rows = [row.label for row in rows if not trainers or row.trainer in trainers]
    for earlier in saved_tables(output):  # what was run under this name before stays in the table
        if earlier.name == table.name:
            table.datasets, table.seeds = _union(table.datasets, earlier.datasets), _union(table.seeds, earlier.seeds)
            if any(row.control_of for row in earlier.rows):
                table.add_controls()
    table.datasets, table.seeds = _union(table.datasets, datasets), sorted(_union(table.seeds, chosen_seeds))

    groups: dict[tuple[str, int], dict[Path, Job]] = {}
    for dataset in table.datasets:
        for row in filter(lambda row: row.trainer, table.rows):
            cell = _place(table, row, dataset, output, root)
            for seed in chosen_seeds if dataset in chosen_datasets and row.label in chosen_rows else []:
                jobs = replace(cell, seed=seed).jobs(output, root)
                groups.setdefault((cell.trained_on, seed), {}).update({job.folder: job for job in jobs})
    return [list(group.values()) for group in groups.values()]


def _place(table: Table, row: Row, dataset: str, output: Path, root: str) -> Cell:
    settings = applicable(row.trainer, row.settings | table.overrides)
    cell = Cell(table.protocol, dataset, row.trainer, 0, row.shots, settings, source=table.source)
    cell, row.expected[dataset] = named(cell, output, root)
    row.folders[dataset] = [str(job.folder.parent.relative_to(output.absolute())) for job in cell.jobs(output, root)]
    return cell


def _union(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys([*first, *second]))
