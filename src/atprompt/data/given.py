"""Labelled images in every form that Python callers give: paths, DataFrames, dictionaries, datasets and lists."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from PIL import Image, ImageOps

from atprompt.data.cells import read_rows
from atprompt.data.class_names import clean_name, is_number, some
from atprompt.data.finding import ImageFinder
from atprompt.data.folders import expand
from atprompt.data.items import by_label
from atprompt.data.joining import read_joined
from atprompt.data.labelled import GIVEN, LabelledImages, from_reading, read_labelled
from atprompt.data.rows import Reading, ReadOptions, Row
from atprompt.data.split_names import sibling_splits
from atprompt.data.tables import names_image, table_of_frame
from atprompt.errors import UserError, require
from atprompt.images.in_memory import each_image, is_one_image, is_path, snapshot
from atprompt.images.reading import PhotoReader, UnreadableImage, is_deep, opened, register_heif

FORMS = (
    "The data is a folder, a table's file, a list of those, a DataFrame, {class: images}, a dataset of (image, label), "
    "or images with `labels`"
)


class Staging:
    """Gives each image in memory a lossless file in `folder`, which the caller removes.

    All that follows, from finding copies to storing features, goes by a file's content.

    Attributes:
        names: For each file written, what the caller would call its image, such as "image 3".
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, str] = {}

    def files(self, image: Any, name: str) -> list[str]:
        """The file of an image, or the files of a folder."""
        if is_path(image):
            return [os.path.abspath(file) for file in expand([image])]
        file = self.folder / f"{len(self.names):08}.png"  # decoders go by the content, whatever the ending
        try:
            _write(snapshot(image), file)
        except UnreadableImage as error:
            raise UnreadableImage(f"given as {name}", error.reason) from error
        os.utime(file, (0, 0))  # it will not change, so its digests may be remembered at once
        self.names[str(file)] = name
        return [str(file)]


def _write(image: Any, file: Path) -> None:
    register_heif()
    with opened(image) as picture:
        is_decoded = isinstance(image, Image.Image)
        if is_decoded:
            picture = ImageOps.exif_transpose(picture) if is_deep(picture) else PhotoReader()(picture)
    if not is_decoded:
        file.write_bytes(image)
    elif is_deep(picture):
        picture.save(file, "TIFF", compression="raw")
    else:
        picture.save(file, "PNG", compress_level=1, icc_profile=None)


def read_given(
    data: Any, labels: Iterable[Any] | None, options: ReadOptions, staging: Staging, known: Collection[str] = ()
) -> LabelledImages:
    """As `read_labelled`, for any form of data.

    Args:
        data: A folder or a table's file, or a list of them; a DataFrame; {class: images}; pairs of (image, label);
            or images.
        labels: For the last form, one for each image. None, NaN and "" mean that an image has none.
        options: What the user chose, where the data could be read in several ways.
        staging: Where images in memory go.
        known: Names that are classes for certain.
    """
    if is_path(data):
        require(labels is None, f"{data} is one path, which has its own labels. With `labels`, give a list of images.")
        return read_labelled(Path(data), options, known)
    if labels is None and _are_sources(data):
        return read_joined(list(map(Path, data)), options, known)
    if labels is None and hasattr(data, "columns"):
        return from_reading(GIVEN, _from_frame(data, options, staging), options, {})
    require(not options.need_table, "label_column, path_column and image_root are for tables. Remove them.")
    if labels is not None:
        reading = _from_pairs(_zipped(data, labels), staging, "the given labels")
    elif isinstance(data, Mapping):
        reading = _from_mapping(data, staging)
    else:
        reading = _from_pairs(_pairs_of(data), staging, "the dataset's labels")
        options = replace(options, class_names=options.class_names or _own_names(data, reading))
    return from_reading(GIVEN, reading, options, {})


def _are_sources(data: Any) -> bool:
    """Whether it is a list of folders and tables."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    return is_list and all(is_path(each) and not names_image(os.fspath(each)) for each in data)


def with_pile(data: LabelledImages, pile: Any, staging: Staging) -> LabelledImages:
    """The data with more unlabelled images: a folder, or one or many images in any form."""
    files: set[str] = set()
    for place, image in enumerate(each_image(pile)):
        if is_path(image):
            require(os.path.lexists(os.path.expanduser(image)), f"{image} does not exist. Correct --unlabelled.")
        try:
            files.update(staging.files(image, f"unlabelled image {place}"))
        except UnreadableImage:
            unreadable = [*data.skipped.get("unreadable", []), f"unlabelled image {place}"]
            data = replace(data, skipped=data.skipped | {"unreadable": unreadable})
    require(files, "There are no images among the unlabelled ones. Give a folder of images, or leave it out.")
    _refuse_pile_as_class(data, files)
    labelled = {item.impath for split in data.splits for item in split}
    return replace(data, unlabelled=sorted((files - labelled).union(data.unlabelled)))


def _refuse_pile_as_class(data: LabelledImages, files: set[str]) -> None:
    """A pile that lies among the class folders has been read as one of them. A table may give its images any label."""
    groups = by_label(data.splits.train).values()
    within = [items[0] for items in groups if all(item.impath in files for item in items)]
    swallowed = [item.classname for item in within if item.classname in Path(normalize("NFC", item.impath)).parts]
    require(
        not swallowed or len(within) == len(groups),
        f"The unlabelled images are also read as the class {some(swallowed)}. Move them out of {data.path}.",
    )


def _label_text(label: Any) -> str:
    """A label as a class name, or "" for none."""
    import pandas as pd

    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list | tuple) and len(label) == 1:
        label = label[0]
    if isinstance(label, list | tuple | set | dict):
        raise UserError(f"An image has the label {str(label)[:40]}. Give each image one name or number.")
    if pd.isna(label):
        return ""
    return str(int(label)) if isinstance(label, float) and label.is_integer() else clean_name(str(label))


def _from_pairs(pairs: Iterable[tuple[Any, Any]], staging: Staging, source: str) -> Reading:
    rows = []
    for place, (image, label) in enumerate(pairs):
        name = _label_text(label)
        rows += [Row(file, name, None) for file in staging.files(image, f"image {place}")]
    return Reading(rows, source)


def _from_mapping(data: Mapping[Any, Any], staging: Staging) -> Reading:
    keys = list(map(str, data))
    require(
        not keys or len(sibling_splits(keys)) < len(keys),
        f"The dictionary's keys name classes, and {some(keys)} look like splits. Give a folder or a table with splits.",
    )
    rows = []
    for label, images in data.items():
        name = _label_text(label)
        files = [
            file
            for place, image in enumerate(each_image(images))
            for file in staging.files(image, f"image {place} of {name}")
        ]
        require(files, f"The class {name!r} has no images. Add some, or remove it.")
        rows += [Row(file, name, None) for file in files]
    return Reading(rows, "the dictionary's keys")


def _from_frame(frame: Any, options: ReadOptions, staging: Staging) -> Reading:
    """Relative paths start from the working folder, unless `options` name another."""
    frame = frame.to_pandas() if hasattr(frame, "to_pandas") else frame  # as the tables of Polars and Arrow have
    frame = frame.reset_index() if frame.index.name and frame.index.name not in frame.columns else frame.copy()
    for column in frame.columns:
        cells = frame[column].tolist()
        if cells and all(is_one_image(cell) and not is_path(cell) and getattr(cell, "ndim", 2) > 1 for cell in cells):
            frame[column] = [staging.files(cell, f"image {place}")[0] for place, cell in enumerate(cells)]
    finder = ImageFinder(Path(os.path.abspath(os.path.expanduser(options.image_root))))
    found = read_rows(table_of_frame("The DataFrame", frame), options, finder)
    require(found.columns.labels, "The DataFrame has no column of labels. Add one, or choose it with label_column.")
    return Reading(found.rows, f"a DataFrame ({found.columns_used})")


def _zipped(images: Any, labels: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | Mapping)
    require(is_list, "`labels` is a list with one label for each image.")
    is_grey_stack = getattr(images, "ndim", 0) == 3
    remaining = iter(images if is_grey_stack else each_image(images))
    labels, missing = list(each_image(labels) if hasattr(labels, "columns") else labels), object()
    for count, label in enumerate(labels):
        image = next(remaining, missing)
        require(image is not missing, f"There are {len(labels):,} labels, but only {count:,} images.")
        yield image, label
    require(next(remaining, missing) is missing, f"There are more images than the {len(labels):,} labels.")


def _pairs_of(dataset: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(dataset, Iterable):  # PyTorch's datasets need not raise IndexError at their end
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        require(is_indexed, f"{FORMS}, not {type(dataset).__name__}.")
        dataset = map(dataset.__getitem__, range(len(dataset)))
    for pair in dataset:
        require(isinstance(pair, tuple | list) and len(pair) == 2, f"{FORMS}. This yields {type(pair).__name__}.")
        yield pair[0], pair[1]


def _own_names(dataset: Any, reading: Reading) -> dict[str, str] | str:
    """The names of a dataset that numbers its labels and lists its `classes`, as torchvision's do."""
    names = {str(number): str(name) for number, name in enumerate(getattr(dataset, "classes", []))}
    labels = {row.label for row in reading.rows if row.label}
    return names if all(map(is_number, labels)) and labels <= names.keys() else ""
