"""Users' labelled images as splits, from folders or a CSV alike."""

from itertools import pairwise
from pathlib import Path

from atprompt.data.class_names import check_names
from atprompt.data.folders import folder_rows
from atprompt.data.items import Item, Splits
from atprompt.data.spreadsheets import csv_rows
from atprompt.errors import UserError, require


def read_labelled(path: Path) -> Splits:
    """The splits that the data itself has; without any, all is `train`. Classes are in sorted order."""
    path = path.expanduser().absolute()
    require(path.exists(), f"{path} does not exist. Give a folder with one folder of images per class, or a CSV.")
    rows = sorted(set(folder_rows(path) if path.is_dir() else csv_rows(path)))
    require(rows, f"{path} has no images. Give a folder with one folder of images per class, or a CSV.")
    names = sorted({name for _, name, _ in rows})
    check_names(names)
    for (file, name, _), (again, other, _) in pairwise(rows):
        if file == again:
            how = "in two splits" if name == other else f"as {name!r} and {other!r}"
            raise UserError(f"{path} lists {file} twice, {how}. Keep one.")
    labels, splits = {name: label for label, name in enumerate(names)}, Splits([], [], [])
    for file, name, split in rows:
        splits[split].append(Item(file, labels[name], name))
    return splits
