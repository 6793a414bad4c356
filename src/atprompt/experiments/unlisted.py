"""Tables for the runs that no sweep shows, such as those of the scripts."""

import re
from collections.abc import Collection
from pathlib import Path

from atprompt.experiments.places import TRANSFER
from atprompt.experiments.protocols import STAGES
from atprompt.experiments.tables import Row, Table


def unlisted_tables(output: Path, shown: Collection[Path]) -> list[Table]:
    """A table for each protocol, and for each source of a transfer, of the runs whose folders are not in `shown`."""
    tables: dict[tuple[str, str], Table] = {}
    for protocol, stages in STAGES.items():
        found = [path.parent for stage in stages for path in output.glob(f"{stage}/*/shots_*/*/seed*/results.json")]
        for run in sorted(found):
            if run in shown or not re.fullmatch(r"shots_-?\d+ seed\d+", f"{run.parts[-3]} {run.name}"):
                continue
            source = run.parts[-4].partition(TRANSFER)[0] if protocol == "transfer" else ""
            empty = Table(f"other-{protocol}", f"Other runs: {protocol}", [], [], protocol, seeds=[], source=source)
            _add_run(tables.setdefault((protocol, source), empty), run)

    transfers = [table for table in tables.values() if table.source]
    if len(transfers) > 1:
        for table in transfers:
            table.name += f"-{table.source}"
    return list(tables.values())


def _add_run(table: Table, run: Path) -> None:
    """To the row of its trainer and shots."""
    place, shots, name, seed = run.parts[-4:]
    label = f"{name}, {shots.removeprefix('shots_')} shots"
    if table.source:
        label += f", from {table.source}"
    row = next((row for row in table.rows if row.label == label), None)
    if not row:
        row = Row(name.partition("@")[0], label, shots=int(shots.removeprefix("shots_")))
        table.rows.append(row)

    if table.source:
        dataset = place.rpartition(TRANSFER)[2]
        stage_places = [place] if place == table.source else [table.source, place]
    else:
        dataset = place
        stage_places = [place, place]
    stages = zip(STAGES[table.protocol], stage_places)
    row.folders[dataset] = [f"{stage}/{where}/{shots}/{name}" for stage, where in stages]

    if dataset not in table.datasets:
        table.datasets.append(dataset)
        if dataset != table.source:
            table.averaged.append(dataset)
    table.seeds = sorted({*table.seeds, int(seed.removeprefix("seed"))})
