"""What all datasets share: finding the files, drawing the shots, and halving the classes."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

from PIL import Image
from yacs.config import CfgNode

from atprompt import host
from atprompt.data.download import Mirror, Part, drive
from atprompt.data.items import Item, Splits, by_label, draw_shots, subsample
from atprompt.data.saved_draws import read_draw
from atprompt.errors import UserError, require
from atprompt.host.catalogue import Catalogue
from atprompt.images.reading import ImageLike, PixelRange, read_plain

SPLIT_MIRROR = (
    "https://raw.githubusercontent.com/linzhiqiu/cross_modal_adaptation/ac9077ee4e422f768c9b9109551468605e33ec9a/splits"
)
OWN_IMAGE_KEYS = ["TITLE", "LABEL_COLUMN", "PATH_COLUMN", "IMAGE_ROOT", "CLASS_NAMES"]  # under DATASET


class Dataset(host.DatasetBase):
    """A subclass states where its files are and how to `read` them. Nothing is ever written to its folder."""

    id: ClassVar[str] = ""  # its name in commands and paths; by default, the class's in lower case
    folder: ClassVar[str]  # under the data root
    images: ClassVar[str] = "images"  # under `folder`
    sizes: ClassVar[tuple[int, int, int, int] | None] = None  # published classes, and train, val and test images
    trainable: ClassVar[bool] = True
    mirrors: ClassVar[list[Mirror]] = []  # of an archive that holds `images`
    read_image: Callable[[ImageLike], Image.Image] = staticmethod(read_plain)
    pixel_range: PixelRange | None = None  # the values that are black and white in images of more than 8 bits

    def __init_subclass__(cls) -> None:
        if "folder" in vars(cls) and "id" not in vars(cls):
            cls.id = cls.__name__.lower()
        replaces_a_base = cls.__name__ in [base.__name__ for base in cls.__mro__[1:]]
        if cls.id and ("id" in vars(cls) or replaces_a_base):
            DATASETS.add(cls, alias=cls.id)

    def __init__(self, cfg: CfgNode) -> None:
        home = self.locate(cfg.DATASET.ROOT)
        self.notes = self.doubts(home)
        classes = cfg.DATASET.get("SUBSAMPLE_CLASSES", "all")
        require(self.trainable or classes == "all", f"{type(self).__name__} has no base and new classes. Use 'all'.")
        chosen = self.choose(home, cfg)
        self.all_classes = _class_names(chosen.train)  # of both halves
        train, val, test = subsample(chosen, classes)
        labels = sorted(by_label(train))
        require(labels, f"{home} has no training images of the {classes} classes. Run: atprompt data check {self.id}")
        require(
            labels == list(range(len(labels))) and all(0 <= item.label < len(labels) for item in val + test),
            f"Some classes of {home} have no training image. Run: atprompt data check {self.id}",
        )
        self.notes |= _shortfall(train, cfg.DATASET.NUM_SHOTS) if self.trainable else {}
        self.has_test = bool(test)  # Dassl insists on a test set, so an empty one gets a stand-in that is never used
        super().__init__(train_x=train, val=val or None, test=test or train[:1])

    def choose(self, home: Path, cfg: CfgNode) -> Splits:
        """The items of this run, before its classes are halved."""
        name, shots = type(self).__name__, cfg.DATASET.NUM_SHOTS
        require(cfg.DATASET.get("HOLD_OUT", True), f"{name} has its own test split. Remove DATASET.HOLD_OUT.")
        for key in OWN_IMAGE_KEYS:
            require(not cfg.DATASET.get(key), f"DATASET.{key} is for the dataset image_folder, not {name}. Remove it.")
        return self.draw(home, shots, cfg.SEED) if shots > 0 and self.trainable else self.read(home)

    @classmethod
    def read(cls, home: Path) -> Splits:
        """All items of each split, in the order that CoOp lists them."""
        raise NotImplementedError

    @classmethod
    def parts(cls) -> list[Part]:
        """What the dataset's folder must hold, and where to get it."""
        return [cls.image_part()]

    @classmethod
    def image_part(cls) -> Part:
        return Part([cls.images], cls.mirrors)

    @classmethod
    def doubts(cls, home: Path) -> dict[str, str]:
        """Ways in which this copy is not the published one. They go into a run's log and results."""
        return {}

    @classmethod
    def missing(cls, home: Path) -> list[str]:
        return [name for part in cls.parts() for name in part.names if not (home / name).exists()]

    @classmethod
    def can_download(cls) -> bool:
        """Whether `atprompt data download` knows where to get any of it."""
        return any(part.mirrors or part.make for part in cls.parts())

    @classmethod
    def locate(cls, root: str) -> Path:
        then = f", then run: atprompt data download {cls.id}" if cls.can_download() else "."
        require(root, f"{cls.__name__} needs a data root. Set DATA or --root{then}")
        home = Path(root).expanduser().absolute() / cls.folder
        if missing := cls.missing(home):
            names = [name for part in cls.parts() for name in part.names]
            layout = "".join(f"\n    {name}{'   (missing)' * (name in missing)}" for name in names)
            command = f"atprompt data download {cls.id} --root {home.parent}"
            fix = f"Get it with: {command}" if cls.can_download() else "Put those there, or correct the data root."
            raise UserError(f"{cls.__name__} is not complete. Expected:\n  {home}/{layout}\n{fix}")
        return home

    @classmethod
    def draw(cls, home: Path, shots: int, seed: int) -> Splits:
        """The user's saved draw if there is one, else the same draw that CoOp makes for this seed."""
        train, val, test = cls.read(home)
        if saved := cls.saved_draw(home, shots, seed):
            return Splits(saved["train"], saved.get("val", []), test)
        return draw_shots(Splits(train, val, test), shots, seed)

    @classmethod
    def saved_draw(cls, home: Path, shots: int, seed: int) -> dict[str, list[Item]]:
        path = home / "split_fewshot" / f"shot_{shots}-seed_{seed}.pkl"
        return read_draw(path, home / cls.images) if path.is_file() else {}

    @classmethod
    def names(cls, root: str, classes: str) -> list[str]:
        """The names of "all", "base" or "new" classes, in label order."""
        return _class_names(subsample(cls.draw(cls.locate(root), 1, 0), classes).train)


DATASETS: Catalogue[Dataset] = Catalogue("dataset", "atprompt.datasets", host.DATASET_REGISTRY)


def _class_names(items: list[Item]) -> list[str]:
    return [group[0].classname for _, group in sorted(by_label(items).items())]


def _shortfall(train: list[Item], shots: int) -> dict[str, str]:
    """A note, if some classes have fewer training images than the shots that were asked for."""
    groups = by_label(train).values()
    short = [group for group in groups if len(group) < shots]
    if not short:
        return {}
    least = min(short, key=len)
    return {
        "shots": f"{len(short):,} of {len(groups):,} classes have fewer than {shots} training images; "
        f"{least[0].classname} has {len(least)}"
    }


class SplitFileDataset(Dataset):
    """A dataset whose labels, names and order come from CoOp's `split_zhou_*.json` alone.

    That file lies in `folder`, and lists `[path under images, label, class name]` under train, val and test.

    Example:
        class Birds(SplitFileDataset):  # reads birds/split_zhou_Birds.json
            folder = "birds"
            images = "photos"
    """

    split_drive_id: ClassVar[str] = ""  # of a split that CoOp published
    split_sha256: ClassVar[str] = ""

    @classmethod
    def split_file(cls) -> str:
        return f"split_zhou_{cls.__name__}.json"

    @classmethod
    def parts(cls) -> list[Part]:
        name, checksum = cls.split_file(), cls.split_sha256 and f"sha256:{cls.split_sha256}"
        mirrors = [Mirror(f"{SPLIT_MIRROR}/{name}", checksum), drive(cls.split_drive_id, name, checksum)]
        return [*super().parts(), Part([name], mirrors if cls.split_drive_id else [])]

    @classmethod
    def read(cls, home: Path) -> Splits:
        return cls._parse(home, (home / cls.split_file()).read_bytes())[0]

    @classmethod
    def doubts(cls, home: Path) -> dict[str, str]:
        published = cls._parse(home, (home / cls.split_file()).read_bytes())[1]
        return {} if published else {"split": f"{cls.split_file()} is not the published split"}

    @classmethod
    @lru_cache(maxsize=2)  # a sweep reads one file for run after run
    def _parse(cls, home: Path, content: bytes) -> tuple[Splits, bool]:
        """The splits, and whether they are the published ones, however an editor has spaced the file."""
        images = os.path.join(home / cls.images, "")
        try:
            listed = json.loads(content)
            splits = Splits(
                *(
                    [Item(images + file, int(label), name) for file, label, name in listed[key]]
                    for key in Splits._fields
                )
            )
        except (KeyError, TypeError, ValueError) as error:
            fix = f"Remove it and run: atprompt data download {cls.id}" if cls.split_drive_id else "Correct it."
            raise UserError(
                f"{home / cls.split_file()} must be JSON that lists [path, label, name] under train, val and test. "
                + fix
            ) from error

        def matches(text: bytes) -> bool:
            return hashlib.sha256(text).hexdigest() == cls.split_sha256

        if cls.split_sha256:
            return splits, matches(content) or matches(json.dumps(listed, indent=4).encode())
        return splits, not cls.sizes or tuple(map(len, splits)) == cls.sizes[1:]  # no checksum is known
