"""Marks on the rows that have an advantage over the others."""

from collections.abc import Iterable

from atprompt.engine.declaration import TRAINERS
from atprompt.experiments.likeness import Line
from atprompt.experiments.tables import Table

TOLD_HALF, UNLABELLED = "‡", "§"
MEANINGS = {
    TOLD_HALF: "Is told which half of the classes it is tested on, and scores the halves by different rules.",
    UNLABELLED: "Also learns from unlabelled images, of all classes.",
}


def marks_of(table: Table, line: Line) -> str:
    """From what its runs recorded, and from what is known of its trainer and its row."""
    trainer = line.row.trainer
    told = trainer in TRAINERS and TRAINERS[trainer].method.told_half
    told = told or line.row.told_half or any(run.results.get("told_half") for run in line.runs)
    unlabelled = line.row.transductive or any(run.results.get("transductive") for run in line.runs)
    return (TOLD_HALF if told and table.protocol == "base2new" else "") + (UNLABELLED if unlabelled else "")


def explain_marks(table: Table, lines: Iterable[Line]) -> list[str]:
    """A note for each mark that these lines have."""
    used = "".join(marks_of(table, line) for line in lines)
    return [f"{mark} {meaning}" for mark, meaning in MEANINGS.items() if mark in used]
