"""The one reader of users' labelled images, behind `fit`, `evaluate` and the dataset `image_folder`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from atprompt.data.class_names import check_names, some
from atprompt.data.folders import Skipped
from atprompt.data.items import Item, Splits
from atprompt.data.renaming import names_for
from atprompt.data.rows import Reading, ReadOptions, Row
from atprompt.data.sources import from_folder, from_table
from atprompt.data.split_names import TRAIN, UNLABELLED, parse_split
from atprompt.errors import require
from atprompt.formats import printable
from atprompt.images.reading import PixelRange

FORMS = "Give a folder with one folder of images per class, or a table of paths and labels."
GIVEN = Path("the data")  # what messages call data that has no one path
GENERIC_NAMES = {"labels", "label", "metadata", "annotations", "data", "dataset", "images", "list", "index", "_classes"}


@dataclass(frozen=True)
class LabelledImages:
    """What was understood of a folder or a table.

    Attributes:
        path: The folder or table.
        classes: The names, sorted. An item's label is an index here.
        splits: Where the data has no splits of its own, all is `train`.
        source: Where the labels came from, in words.
        unlabelled: The paths of the images that have no label.
        skipped: The paths that were passed over, by reason.
        remarks: Sentences on what was done with the splits.
        pixel_range: Black and white for deep greyscale, once the training images have been looked at.
        uses_unlabelled: Whether the trainer learns from the unlabelled images.
    """

    path: Path
    classes: list[str]
    splits: Splits
    source: str
    unlabelled: list[str] = field(default_factory=list)
    skipped: Skipped = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    pixel_range: PixelRange | None = None
    uses_unlabelled: bool = False

    @property
    def title(self) -> str:
        """A name for reports. One that says nothing, such as labels.csv or train, gets its folder's in front."""
        name = self.path.name if self.path.is_dir() else self.path.stem
        as_split = parse_split(name)
        says_nothing = name.lower() in GENERIC_NAMES or (as_split and not as_split.rest)
        return f"{self.path.parent.name}/{name}" if says_nothing else name

    def summary(self) -> list[str]:
        """The classes and their source; the images in each split; and, if anything was, what was left out."""
        classes = f"{counted(len(self.classes), 'class')}, from {self.source}: {some(self.classes, 12)}"
        sizes = ", ".join(f"{len(items):,} {split}" for split, items in zip(Splits._fields, self.splits) if items)
        left_out = []
        if self.unlabelled and self.uses_unlabelled:
            sizes += f", {len(self.unlabelled):,} unlabelled to self-train on"
        elif self.unlabelled:
            left_out.append(f"{counted(len(self.unlabelled), 'image')} with no label ({self._where(self.unlabelled)})")
        left_out += [f"{len(paths):,} {reason} ({self._where(paths)})" for reason, paths in self.skipped.items()]
        lines = [classes, " ".join([f"Images: {sizes}.", *self.remarks])]
        lines += [f"Skipped: {'; '.join(left_out)}"] if left_out else []
        return list(map(printable, lines))

    def _where(self, paths: list[str]) -> str:
        """A few paths by name; many, by their folder if they have one to themselves."""
        home = self.path if self.path.is_dir() else self.path.parent
        inside = [path.removeprefix(os.path.join(home, "")) for path in paths]
        folders = {os.path.dirname(path) for path in inside}
        if len(paths) > 3 and len(folders) == 1 and "" not in folders:
            return f"in {os.path.join(folders.pop(), '')}, such as {os.path.basename(paths[0])}"
        return some(inside, 3)


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def read_labelled(path: Path, options: ReadOptions | None = None, known: Collection[str] = ()) -> LabelledImages:
    """List a folder or a table of labelled images. No image is decoded.

    Args:
        path: A folder in any layout of docs/classifier.md, or a table.
        options: What the user chose, where the data could be read in several ways.
        known: Names that are classes for certain, such as those of a model that is to be tested.

    Raises:
        UserError: Where two readings are plausible, with the flag that settles it.
    """
    path, options = Path(os.path.abspath(path.expanduser())), options or ReadOptions()
    reading, skipped = read_source(path, options, known)
    return from_reading(path, reading, options, skipped)


def read_source(path: Path, options: ReadOptions, known: Collection[str]) -> tuple[Reading, Skipped]:
    """The rows of the folder or table at an absolute path, and what they leave out."""
    require(path.exists(), f"{path} does not exist. {FORMS}")
    return from_folder(path, options, known) if path.is_dir() else from_table(path, options)


def from_reading(path: Path, reading: Reading, options: ReadOptions, skipped: Skipped) -> LabelledImages:
    """Name and number the classes of rows from any source, and sort the rows into splits."""
    rows = [row for row in reading.rows if row.label and row.split != UNLABELLED]
    require(rows, f"{path} has no images with labels. {FORMS}")
    if options.class_names:
        names = names_for({row.label for row in rows}, options.class_names)
        rows = [row._replace(label=names[row.label]) for row in rows]
    classes = sorted({row.label for row in rows})
    check_names(classes)
    numbers, by_path = {name: number for number, name in enumerate(classes)}, _one_row_each(path, rows)
    splits = Splits([], [], [])
    for file, row in sorted(by_path.items()):
        getattr(splits, row.split or TRAIN).append(Item(file, numbers[row.label], row.label))
    unlabelled = sorted({row.path for row in reading.rows} - by_path.keys())
    return LabelledImages(path, classes, splits, reading.source, unlabelled, skipped)


def _one_row_each(path: Path, rows: list[Row]) -> dict[str, Row]:
    """An image may be listed again, but not under another label or split."""
    by_path: dict[str, Row] = {}
    for row in rows:
        first = by_path.setdefault(row.path, row)
        if first is row:
            continue
        twice = f"{path} lists {row.path} twice"
        require(first.label == row.label, f"{twice}, as {first.label!r} and {row.label!r}. Keep one label an image.")
        require(len({first.split, row.split} - {None}) < 2, f"{twice}, in {first.split} and {row.split}. Keep one.")
        by_path[row.path] = first if first.split else row
    return by_path
