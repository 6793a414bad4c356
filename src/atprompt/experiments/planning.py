"""From a table to its runs. A run's folder follows from its settings, so tables that share a cell share the run."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

import xxhash

from atprompt.config.shared import BACKBONE
from atprompt.data.dataset import DATASETS
from atprompt.engine.configure import applicable
from atprompt.engine.declaration import TRAINERS
from atprompt.errors import one_of, require
from atprompt.experiments import places
from atprompt.experiments.protocols import Cell, Job, resolved
from atprompt.experiments.tables import Row, Table, saved_tables, short_key
from atprompt.runs.identity import INCIDENTAL
from atprompt.runs.source import source_digest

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
    words = []
    other_backbone = {BACKBONE, "INPUT.PIXEL_MEAN"} <= settings.keys()  # its normalisation would crowd out its name
    for key in sorted(settings):
        if other_backbone and key.startswith("INPUT."):
            continue
        value = str(settings[key])
        words += [short_key(key), os.path.basename(value) if os.path.isabs(value) else value]
    spelled = re.sub(r"[^a-z0-9_.]+", "-", "-".join(words).lower())[:48].strip("-")
    digest = xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())[:6]
    return f"{spelled}-{digest}"


def named(cell: Cell, output: Path, root: str) -> tuple[Cell, dict[str, Any]]:
    """The cell with its variant named after what its settings change, and its training run's resolved settings."""

    def training_settings(cell: Cell) -> dict[str, Any]:
        settings = resolved(cell.jobs(output, root)[0].settings)
        return {key: value for key, value in settings.items() if key not in (*INCIDENTAL, "SEED", places.TITLE)}

    ours = training_settings(cell)
    title_alone = {key: value for key, value in cell.settings.items() if key == places.TITLE}
    usual = training_settings(replace(cell, settings=title_alone)) if cell.settings else ours
    changed = {key: value for key, value in ours.items() if value != usual[key]}
    return replace(cell, variant=slug(changed)), ours


def plan(
    table: Table,
    output: Path,
    root: str,
    datasets: Sequence[str] = (),
    trainers: Sequence[str] = (),
    seeds: Sequence[int] = (),
) -> list[list[Job]]:
    """Note in `table` where each of its cells is kept. Return the chosen cells' runs, in groups that share features.

    `datasets`, `trainers` and `seeds` choose a part of the table; each defaults to all of it.
    """
    rows = [row for row in table.rows if row.trainer]
    _check_settings(table, rows)
    for row in rows:  # now, while the files are as they were imported
        source_digest(TRAINERS[row.trainer], TRAINERS[row.trainer].method)
    for name in trainers:
        one_of(f"trainer of {table.name}", name, dict.fromkeys(row.trainer for row in rows))
    chosen_labels = {row.label for row in rows if not trainers or row.trainer in trainers}
    chosen_datasets = [DATASETS[name].id for name in datasets] or table.datasets
    chosen_seeds = list(seeds or table.seeds)

    def place(dataset: str) -> str:
        return _cell(table, rows[0], dataset).place(output, root)

    table.averaged = [place(name) for name in table.datasets if table.protocol != "transfer" or name != table.source]
    table.datasets = [place(name) for name in table.datasets]
    _keep_earlier(table, output)
    chosen_places = [place(name) for name in chosen_datasets]
    table.datasets = _union(table.datasets, chosen_places)
    table.seeds = sorted(_union(table.seeds, chosen_seeds))

    groups: dict[tuple[str, int], dict[Path, Job]] = {}
    for where, row in product(table.datasets, [row for row in table.rows if row.trainer]):
        if places.is_own(where) and where not in chosen_places:
            continue  # images that an earlier sweep was given
        cell, expected = named(_cell(table, row, where.partition("@")[0]), output, root)
        table.note(row, where, cell.seed_parents(output, where), expected)
        if where not in chosen_places or row.label not in chosen_labels:
            continue
        for seed in chosen_seeds:
            seeded = replace(cell, seed=seed)
            if seeded.has_unnamed_run(output, root):
                table.note(row, cell.dataset, cell.seed_parents(output, cell.dataset), expected)
            group = groups.setdefault((cell.trained_on, seed), {})
            group.update({job.folder: job for job in seeded.jobs(output, root)})
    return [list(group.values()) for group in groups.values()]


def _check_settings(table: Table, rows: list[Row]) -> None:
    for key in {*table.overrides, *(key for row in rows for key in row.settings)}:
        require(
            key not in FIXED, f"{key} is set by the protocol. Use --seeds, --shots, --datasets, --trainers or --output."
        )
        require(
            any(applicable(row.trainer, {key: None}) for row in rows),
            f"{key} has no effect on these trainers. Remove it.",
        )
    for first, second in combinations(rows, 2):
        for key in table.overrides if first.trainer == second.trainer else []:
            require(
                first.settings.get(key) == second.settings.get(key),
                f"{key} is what tells the rows {first.label!r} and {second.label!r} apart. Remove it.",
            )
    require(
        not any(key in row.settings for row in rows for key in (places.ROOT, places.TITLE)),
        "The data cannot be varied. Sweep each folder in turn into the same output folder.",
    )


def _keep_earlier(table: Table, output: Path) -> None:
    """The datasets, seeds and controls that were run under the table's name before stay in it."""
    earlier = next((saved for saved in saved_tables(output) if saved.name == table.name), None)
    if not earlier:
        return
    table.datasets = _union(table.datasets, earlier.datasets)
    table.seeds = _union(table.seeds, earlier.seeds)
    if any(row.control_of for row in earlier.rows):
        table.add_controls()
    for row, before in product(table.rows, earlier.rows):
        if (row.label, row.settings, row.shots) == (before.label, before.settings, before.shots):
            for where in filter(places.is_own, before.folders):  # whose root this sweep does not know
                table.note(row, where, before.folders[where], before.expected[where])


def _cell(table: Table, row: Row, dataset: str) -> Cell:
    settings = applicable(row.trainer, row.settings | table.overrides)
    return Cell(table.protocol, dataset, row.trainer, 0, row.shots, settings, source=table.source)


def _union(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys([*first, *second]))
