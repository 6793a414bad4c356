"""Copy or link classified images into a folder for each class. No file is ever moved or replaced."""

import filecmp
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path

from pathvalidate import sanitize_filename

from atprompt.classifier.classifier import Prediction
from atprompt.data.folders import SORTED_MARK, expand
from atprompt.errors import require
from atprompt.images.contents import file_digest

UNKNOWN = "unknown"
LONGEST_NAME = 200  # bytes, which leaves room for a suffix within file systems' 255


def folder_names(classes: Sequence[str]) -> dict[str, str]:
    """A visible folder's name for each class: valid on every system, distinct in any case, and never `UNKNOWN`."""
    taken, names = {UNKNOWN}, {}
    repeats: Counter[str] = Counter()
    for name in dict.fromkeys(classes):
        safe = sanitize_filename(name, "_", max_len=LONGEST_NAME)
        safe = f"_{safe}" if not safe or safe.startswith(".") else safe
        safe = f"{safe} (class)" if safe.casefold() == UNKNOWN else safe
        folder = safe
        while folder.casefold() in taken:
            repeats[safe.casefold()] += 1
            folder = f"{safe} ({repeats[safe.casefold()] + 1})"
        taken.add(folder.casefold())
        names[name] = folder
    return names


class Sorter:
    """Sorts images into `folder`. With `link`, it makes symbolic links in place of copies.

    Attributes:
        added, present: How many images it put there, and how many it found there already.
    """

    def __init__(self, folder: Path, classes: Sequence[str], link: bool = False) -> None:
        require(folder.is_dir() or not os.path.lexists(folder), f"{folder} is a file. Sort into a folder.")
        self.folder, self.link = folder, link
        self.names = folder_names(classes)
        self.added = self.present = 0

    def unsorted(self, sources: Iterable[str]) -> Iterator[str]:
        """The images of these files and folders, without the sorted ones where `folder` lies inside one of them."""
        home = self.folder.resolve()
        places = {source: Path(source).expanduser().resolve() for source in sources}
        require(home not in places.values(), f"{self.folder} is the input itself. Sort into another folder.")
        for source, place in places.items():
            is_asked_for = not place.is_dir() or place.is_relative_to(home)
            for image in expand([source]):
                if is_asked_for or not Path(image).parent.resolve().is_relative_to(home):
                    yield image

    def sorting(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Pass on each prediction, once its image is in its folder."""
        for prediction in predictions:
            self._add(prediction)
            yield prediction

    def _add(self, prediction: Prediction) -> None:
        image = Path(prediction.image)
        if not self.folder.exists():
            self.folder.mkdir(parents=True)
            (self.folder / SORTED_MARK).touch()
        folder = self.folder / (UNKNOWN if prediction.unknown else self.names[prediction.label])
        folder.mkdir(exist_ok=True)
        for name in _file_names(image):
            target = folder / name
            if not os.path.lexists(target):
                self._place(image, target)
                self.added += 1
                return
            if target.is_file() and filecmp.cmp(image, target, shallow=False):
                self.present += 1
                return

    def _place(self, image: Path, target: Path) -> None:
        if self.link:
            target.symlink_to(image.resolve())
            return
        with image.open("rb") as original, target.open("xb") as copy:
            try:
                shutil.copyfileobj(original, copy)
                copy.flush()
            except BaseException:
                target.unlink()
                raise
        shutil.copystat(image, target)


def _file_names(image: Path) -> Iterator[str]:
    """Its own name; and then, for when another image has that, names that are the same on every run."""
    yield image.name
    stem = os.fsencode(image.stem)[:LONGEST_NAME].decode(errors="ignore")
    digest = f"{file_digest(str(image)):016x}"[:8]
    yield f"{stem}-{digest}{image.suffix}"
    for number in count(2):
        yield f"{stem}-{digest}-{number}{image.suffix}"
