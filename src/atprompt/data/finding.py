"""Find the files that a table's cells stand for: paths, bare file names, or ids without an ending."""

import os
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from atprompt.data.folders import Folder, is_image, scan
from atprompt.data.rows import Row
from atprompt.data.split_names import TRAIN, split_in
from atprompt.errors import require

SEARCHED_DEPTH = 4  # levels of folders

Folders = tuple[str, ...]  # of a path, from the outermost


class ImageFinder:
    """Looks for cells as paths from `base`, and else by name anywhere in `tree`, which by default is `base` too."""

    def __init__(self, base: Path, tree: Folder | None = None) -> None:
        self.base, self._tree = base, tree
        self._grouped: dict[tuple[str, int | None], dict[Folders, list[str]]] = {}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Each image, under its file's name with and without the ending."""
        index: dict[str, list[str]] = {}
        for image in (self._tree or scan(self.base, SEARCHED_DEPTH)).all_images():
            name = normalize("NFC", os.path.basename(image))
            for key in {name, os.path.splitext(name)[0]}:
                index.setdefault(key, []).append(image)
        return index

    def as_written(self, cell: str) -> str | None:
        """The image at the path that the cell gives, if there is one."""
        written = os.path.normpath(os.path.join(self.base, os.path.expanduser(cell.replace("\\", "/"))))
        for path in (written, normalize("NFC", written), normalize("NFD", written)):
            if os.path.isfile(path) and is_image(path):
                return path
        return None

    def by_name(self, cell: str) -> list[str]:
        """The images whose paths end as the cell does, or, for another machine's path, that the cell ends with."""
        given = PureWindowsPath(normalize("NFC", cell))
        wanted = given.parent.parts
        if given.name not in self._by_name:
            return []
        if not given.anchor:
            return self._namesakes(given.name, len(wanted)).get(wanted, [])
        namesakes = self._namesakes(given.name, None)
        return [image for start in range(len(wanted) + 1) for image in namesakes.get(wanted[start:], [])]

    def _namesakes(self, name: str, depth: int | None) -> dict[Folders, list[str]]:
        """The images of this name, under their last `depth` folders or, with None, under all those inside the tree.

        They are grouped once, since thousands of folders may each hold a 001.jpg.
        """
        if (name, depth) not in self._grouped:
            groups = self._grouped[name, depth] = {}
            for image in self._by_name[name]:
                folders = self._folders(image) if depth is None else Path(image).parts[-depth - 1 : -1]
                groups.setdefault(tuple(normalize("NFC", folder) for folder in folders), []).append(image)
        return self._grouped[name, depth]

    def finds(self, cell: str) -> bool:
        return bool(self.as_written(cell) or self.by_name(cell))

    def locate(self, rows: Sequence[Row], table_split: str | None) -> list[str | None]:
        """The file of each row, or None. All rows are looked for in the same way, so a lost file finds no namesake."""
        written = [self.as_written(row.path) for row in rows]
        if any(written):
            return written
        found = [self.by_name(row.path) for row in rows]
        if any(len(images) > 1 for images in found):
            found = self._narrowed(rows, table_split)
        for images, row in zip(found, rows):
            require(
                len(images) < 2,
                f"{row.path} could be {' or '.join(images[:2])}. Name the images' folder with --image-root, "
                "or write their paths in full.",
            )
        return [images[0] if images else None for images in found]

    def _narrowed(self, rows: Sequence[Row], table_split: str | None) -> list[list[str]]:
        """Each row's namesakes that lie in no other split's folder; and of those, any that lie in its label's."""

        @cache
        def candidates(cell: str, split: str) -> tuple[list[str], dict[str, list[str]]]:
            images = [image for image in self.by_name(cell) if self.split_of(image) in (None, split)]
            in_split = [image for image in images if self.split_of(image)] or images
            by_folder: dict[str, list[str]] = {}
            for image in in_split:
                for folder in set(self._folders(image)):
                    by_folder.setdefault(folder, []).append(image)
            return in_split, by_folder

        narrowed = []
        for row in rows:
            in_split, by_folder = candidates(row.path, table_split or row.split or TRAIN)
            narrowed.append(by_folder.get(row.label, in_split))
        return narrowed

    def split_of(self, image: str) -> str | None:
        """The split that the outermost folder on the image's path is named after, if any is."""
        return next(filter(None, map(split_in, self._folders(image))), None)

    def _folders(self, image: str) -> Folders:
        root = self._tree.path if self._tree else self.base
        return Path(os.path.relpath(image, root)).parent.parts
