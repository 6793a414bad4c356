"""List what lies in users' folders: images, tables, and whatever is passed over."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from atprompt.data.items import LITTER

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".ppm", ".pgm",
            ".jp2", ".heic", ".heif")  # fmt: skip
TABLE_NAME = re.compile(r".*\.(csv|tsv|xlsx|jsonl|parquet)|split_.*\.json", re.IGNORECASE)
TOOLS_OWN = re.compile(
    r"\.(_.*|atprompt.*|git.*|ds_store|ipynb_checkpoints|cache|venv|thumbnails|trash.*)|~\$.*", re.IGNORECASE
)
UNFINISHED = ".unfinished"  # where `fit` works, inside its output folder
SORTED_MARK = ".atprompt-sorted"  # in a folder that `predict --sort-into` made
OUTPUT_MARKS = ["model.safetensors", UNFINISHED]
SORTED = "holding sorted copies"
HIDDEN, SAVED_MODEL, NO_IMAGE = "hidden", "holding a saved model", "in no image format that can be read"

Skipped = dict[str, list[str]]  # a reason, and the paths that were passed over for it


@dataclass
class Folder:
    """A folder's own files and its subfolders, each in sorted order."""

    path: Path
    images: list[str] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    folders: list[Folder] = field(default_factory=list)
    skipped: Skipped = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.name

    def walk(self) -> Iterator[Folder]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def all_images(self) -> list[str]:
        return [image for folder in self.walk() for image in folder.images]

    def filled(self) -> list[Folder]:
        """The subfolders that hold an image at any depth."""
        return [child for child in self.folders if any(folder.images for folder in child.walk())]


def is_image(path: str | Path) -> bool:
    """By its name; or, since scrapers and cameras leave odd endings, by its first bytes."""
    if os.fspath(path).lower().endswith(SUFFIXES):
        return not os.path.isdir(path)
    if os.path.isfile(path):
        with suppress(Exception), Image.open(path, formats=["JPEG", "PNG", "WEBP"]):
            return True
    return False


def _entries(folder: Path, skipped: Skipped) -> Iterator[os.DirEntry[str]]:
    """Without hidden entries, and without our own outputs: a model saved among the photos must not become a class."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.lower() in LITTER or TOOLS_OWN.fullmatch(entry.name):
            continue
        if entry.name.startswith("."):
            skipped.setdefault(HIDDEN, []).append(entry.path)
        elif entry.is_dir() and any(Path(entry, mark).exists() for mark in OUTPUT_MARKS):
            skipped.setdefault(SAVED_MODEL, []).append(entry.path)
        elif entry.is_dir() and Path(entry, SORTED_MARK).exists():
            skipped.setdefault(SORTED, []).append(entry.path)
        else:
            yield entry


def scan(path: Path, depth: int = 100, above: frozenset[Path] = frozenset()) -> Folder:
    """List a folder, and `depth` levels of folders below it. Links are followed, but not in a circle."""
    folder, visited = Folder(path), above | {path.resolve()}
    for entry in _entries(path, folder.skipped):
        if entry.is_dir():
            if depth and Path(entry).resolve() not in visited:
                folder.folders.append(scan(Path(entry), depth - 1, visited))
        elif TABLE_NAME.fullmatch(entry.name):
            folder.tables.append(Path(entry))
        elif entry.name.lower().endswith(SUFFIXES) or is_image(entry.path):
            folder.images.append(entry.path)
        else:
            folder.skipped.setdefault(NO_IMAGE, []).append(entry.path)
    return folder


def images_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Image files at any depth, in sorted order, without listing them all first."""
    if (real := folder.resolve()) not in above:
        for entry in _entries(folder, {}):
            if entry.is_dir():
                yield from images_in(Path(entry), above | {real})
            elif is_image(entry.path):
                yield entry.path


def expand(sources: Iterable[Any]) -> Iterator[Any]:
    """Each source, with folders replaced by their images."""
    for source in sources:
        source = os.path.expanduser(source) if isinstance(source, str) else source
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            yield from images_in(Path(source))
        else:
            yield source
