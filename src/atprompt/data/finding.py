"""Find the files that a table's cells stand for: paths, bare file names, or ids without an ending."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from atprompt.data.folders import Folder, is_image, scan
from atprompt.data.rows import Row
from atprompt.data.split_names import TRAIN, split_in
from atprompt.errors import require

SEARCHED_DEPTH = 4  # levels of folders


class ImageFinder:
    """Looks for cells as paths from `base`, and else by name anywhere in `tree`, which by default is `base` too."""

    def __init__(self, base: Path, tree: Folder | None = None) -> None:
        self.base, self._tree = base, tree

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

        def agrees(image: str) -> bool:
            if given.anchor:
                inside = self._folders(image)
                return not inside or wanted[-len(inside) :] == inside
            return not wanted or Path(normalize("NFC", image)).parent.parts[-len(wanted) :] == wanted

        return list(filter(agrees, self._by_name.get(given.name, [])))

    def finds(self, cell: str) -> bool:
        return bool(self.as_written(cell) or self.by_name(cell))

    def locate(self, rows: Sequence[Row], table_split: str | None) -> list[str | None]:
        """The file of each row, or None. All rows are looked for in the same way, so a lost file finds no namesake."""
        written = [self.as_written(row.path) for row in rows]
        if any(written):
            return written
        found = [self.by_name(row.path) for row in rows]
        if any(len(images) > 1 for images in found):
            found = [self._narrow(images, row, table_split) for images, row in zip(found, rows)]
        for images, row in zip(found, rows):
            require(
                len(images) < 2,
                f"{row.path} could be {' or '.join(images[:2])}. Name the images' folder with --image-root, "
                "or write their paths in full.",
            )
        return [images[0] if images else None for images in found]

    def _narrow(self, images: list[str], row: Row, table_split: str | None) -> list[str]:
        """Those of several namesakes that lie in no other split's folder, and if any does, in the label's."""
        wanted = table_split or row.split or TRAIN
        images = [image for image in images if self.split_of(image) in (None, wanted)]
        in_split = [image for image in images if self.split_of(image)] or images
        return [image for image in in_split if row.label in self._folders(image)] or in_split

    def split_of(self, image: str) -> str | None:
        """The split that the outermost folder on the image's path is named after, if any is."""
        return next(filter(None, map(split_in, self._folders(image))), None)

    def _folders(self, image: str) -> tuple[str, ...]:
        root = self._tree.path if self._tree else self.base
        return Path(os.path.relpath(image, root)).parent.parts
