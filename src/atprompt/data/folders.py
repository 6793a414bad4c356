"""Users' images on disk: loose, or in a folder per class."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image

from atprompt.data.class_names import MAX_CLASSES, clean_name
from atprompt.data.items import visible
from atprompt.errors import UserError, require
from atprompt.images.reading import ImageLike

# HEIC is listed so that such photos are reported as unreadable, not passed over.
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm",
            ".jp2", ".heic", ".heif")  # fmt: skip
SPLITS = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
UNFINISHED = ".unfinished"  # where `fit` works, inside its output folder
OUTPUT_MARKS = ["model.safetensors", UNFINISHED]

Row = tuple[str, str, int]  # path, class name, index of the split


def is_image(path: str | Path) -> bool:
    """By its name; or, since scrapers and cameras leave odd endings, by its first bytes."""
    if os.fspath(path).lower().endswith(SUFFIXES):
        return not os.path.isdir(path)
    if os.path.isfile(path):
        with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["JPEG", "PNG", "WEBP"]):
            return True
    return False


def _contents(folder: Path) -> list[str]:
    """Without our own outputs, so that a model saved among the photos never becomes a class."""
    paths = [os.path.join(folder, name) for name in visible(folder)]
    return [
        path for path in paths if not (os.path.isdir(path) and any(Path(path, mark).exists() for mark in OUTPUT_MARKS))
    ]


def images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Image files at any depth, in sorted order. Links are followed, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for path in _contents(folder):
            if os.path.isdir(path):
                yield from images_in(Path(path), above | {real})
            elif is_image(path):
                yield path


def expand(sources: Iterable[ImageLike]) -> Iterator[ImageLike]:
    """Each source, with folders replaced by their images."""
    for source in sources:
        require(
            isinstance(source, str | os.PathLike | Image.Image),
            f"Images are paths or PIL images, not {type(source).__name__}.",
        )
        source = os.path.expanduser(source) if isinstance(source, str) else source
        if isinstance(source, Image.Image) or not os.path.isdir(source):
            yield source
        else:
            yield from images_in(Path(source))


def folder_rows(root: Path) -> Iterator[Row]:
    def subfolders(folder: Path) -> list[Path]:
        entries = list(map(Path, _contents(folder)))
        if loose := next(filter(is_image, entries), None):
            raise UserError(f"{loose} is in no class folder. Put each image in a folder named after its class.")
        require(
            len(entries) <= 2 * MAX_CLASSES,
            f"{folder} has {len(entries):,} entries, and the limit is {MAX_CLASSES:,} classes.",
        )
        return [entry for entry in entries if entry.is_dir()]

    top = subfolders(root)
    # A class may be called "train"; a split's folder holds folders, not images.
    splits = [f for f in top if f.name.lower() in SPLITS and not any(map(is_image, _contents(f)))]
    others = [folder.name for folder in top if folder not in splits]
    if any(map(visible, splits)):
        require(
            not others,
            f"{root} has the split {splits[0].name} beside {others[:3]}. "
            "Each split needs a folder per class, and nothing else may lie beside the splits.",
        )
        parents = [(folder, SPLITS[folder.name.lower()]) for folder in splits]
    else:
        parents = [(root, 0)]
    for parent, split in parents:
        for folder in subfolders(parent):
            files = list(images_in(folder))
            require(files or split, f"The class folder {folder} has no images. Add some, or remove it.")
            yield from ((file, clean_name(folder.name), split) for file in files)
