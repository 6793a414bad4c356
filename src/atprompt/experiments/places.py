"""What a dataset is called in the paths of its runs: its id, or `image_folder@NAME` for a user's own images."""

import re
from itertools import count
from pathlib import Path

from atprompt.data.dataset import DATASETS
from atprompt.errors import require
from atprompt.runs.folder import RunFolder

ROOT, TITLE = "DATASET.ROOT", "DATASET.TITLE"
TRANSFER = "-to-"  # between the source's place and the target's
LONGEST_NAME = 40  # characters, so that the place fits a file name in any script


def is_own(dataset: str) -> bool:
    """Whether the id, Dassl name or place is that of a dataset whose root is the data itself."""
    name = dataset.partition("@")[0]
    return any(name in (kind.id, kind.__name__) and not kind.folder for kind in DATASETS)


def name_of_root(root: str) -> str:
    """The name of a folder of images, or of a table without its suffix."""
    path = Path(root).expanduser().resolve()
    return path.stem if path.is_file() else path.name


def own_place(output: Path, dataset: str, root: str, title: str = "") -> str:
    """The place in `output` for the images at `root`. Other images of the same name get a number."""
    name = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", title or name_of_root(root))
    name = name[:LONGEST_NAME].replace(TRANSFER, "_to_").rstrip(". ")
    roots = _roots_by_place(output)
    candidates = (f"{dataset}@{name}" + (f"-{number}" if number > 1 else "") for number in count(1))
    moved = []
    while (place := next(candidates)) in roots:
        if any(_same(recorded, root) for recorded in roots[place]):
            return place
        if not any(Path(recorded).exists() for recorded in roots[place]):
            moved.append(place)
    return moved[0] if moved else place


def trained_place(stage: Path, dataset: str, title: str = "") -> str:
    """The place in `stage` of the own images that a model was trained on, where their root is not given."""
    found = sorted(path.name for path in stage.glob(f"{dataset}*") if path.name.partition("@")[0] == dataset)
    if title:
        return next((place for place in found if place.partition("@")[2] == title), f"{dataset}@{title}")
    require(
        len(found) <= 1,
        f"{stage} holds models of several folders: {', '.join(found)}. Choose one with {TITLE} and the name after @.",
    )
    return found[0] if found else dataset


def ran_on(folder: Path, root: str) -> bool:
    """Whether `folder` holds a run on the images at `root`, which may have moved there since."""
    recorded = RunFolder(folder).settings().get(ROOT)
    if not recorded:
        return False
    moved = not Path(recorded).exists() and Path(recorded).name == Path(root).name
    return moved or _same(recorded, root)


def _same(first: str, second: str) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def _roots_by_place(output: Path) -> dict[str, set[str]]:
    roots: dict[str, set[str]] = {}
    for stage in ("*", "*/*"):
        for record in output.glob(f"{stage}/*@*/shots_*/*/seed*/run.json"):
            place = record.parts[-5].rpartition(TRANSFER)[2]
            roots.setdefault(place, set()).add(RunFolder(record.parent).settings()[ROOT])
    return roots
