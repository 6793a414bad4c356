"""Compare a user's copy of a dataset with the published one."""

import os

from atprompt.data.dataset import Dataset
from atprompt.data.items import Splits, by_label
from atprompt.errors import UserError


def problems(dataset: type[Dataset], root: str) -> list[str]:
    try:
        home = dataset.locate(root)
        splits = dataset.read(home)
        found = [doubt for kind, doubt in dataset.doubts(home).items() if kind != "sizes"]  # sizes follow in full
    except UserError as error:
        return [str(error)]
    classes, *sizes = dataset.sizes or (len(by_label(splits.train)), *map(len, splits))
    for name, items, size in zip(Splits._fields, splits, sizes):
        if not size:
            continue
        if len(items) != size:
            found.append(f"{name} lists {len(items):,} images, not {size:,}")
        absent = {item for item in items if not os.path.isfile(item.impath)}
        if absent:
            found.append(f"{len(absent):,} {name} images are missing, such as {min(absent).impath}")
        if empty := sorted(set(range(classes)) - {item.label for item in items if item not in absent}):
            names = {item.label: item.classname for split in splits for item in split}
            shown = ", ".join(names.get(label, f"label {label}") for label in empty[:5])
            found.append(f"{len(empty):,} classes have no {name} image: {shown}{', …' * (len(empty) > 5)}")
    return found
