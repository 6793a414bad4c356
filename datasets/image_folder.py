"""Your own images. The data root is the data itself: a folder of labelled images, or a table of paths and labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from atprompt.data.dataset import Dataset
from atprompt.data.dividing import for_training
from atprompt.data.download import Part
from atprompt.data.items import Splits, draw_shots
from atprompt.data.labelled import LabelledImages, read_labelled
from atprompt.data.rows import ReadOptions
from atprompt.engine.declaration import TRAINERS
from atprompt.errors import require
from atprompt.images.reading import PhotoReader

_given: ContextVar[LabelledImages | None] = ContextVar("given", default=None)


@contextmanager
def already_read(data: LabelledImages) -> Iterator[None]:
    """Within the block, every ImageFolder takes `data`, from `for_training`, and lists nothing itself.

    A host builds a dataset from a config alone, and one `fit` may build several.
    """
    token = _given.set(data)
    try:
        yield
    finally:
        _given.reset(token)


def read_options(cfg: CfgNode) -> ReadOptions:
    keys = ["LABEL_COLUMN", "PATH_COLUMN", "IMAGE_ROOT", "CLASS_NAMES"]
    return ReadOptions(**{key.lower(): cfg.DATASET.get(key, "") for key in keys})


def self_trains(cfg: CfgNode) -> bool:
    """Whether this run learns from the images that have no label. They may be of any class, so it needs all classes."""
    name = cfg.TRAINER.NAME
    is_able = name in TRAINERS and "TRAINER.BLEND.SELF_TRAIN" in TRAINERS[name].own_options()
    return is_able and cfg.TRAINER.BLEND.SELF_TRAIN and cfg.DATASET.SUBSAMPLE_CLASSES not in ("base", "new")


class ImageFolder(Dataset):
    id = "image_folder"
    folder = ""

    title: str  # what reports call the data
    summary: list[str]  # what was understood of it
    unlabelled: list[str]  # the paths of its images without labels, if the trainer learns from those

    @classmethod
    def parts(cls) -> list[Part]:
        return []

    @classmethod
    def locate(cls, root: str) -> Path:
        require(root, "ImageFolder needs its data. Give the folder or table as --root.")
        return Path(root).expanduser().absolute()

    @classmethod
    def read(cls, home: Path) -> Splits:
        return read_labelled(home).splits

    def choose(self, home: Path, cfg: CfgNode) -> Splits:
        shots, hold_out = cfg.DATASET.NUM_SHOTS, cfg.DATASET.get("HOLD_OUT", True)
        data = _given.get() or for_training(read_labelled(home, read_options(cfg)), hold_out, shots)
        data = replace(data, uses_unlabelled=self_trains(cfg))
        self.title = cfg.DATASET.get("TITLE") or data.title
        self.summary, self.pixel_range = data.summary(), data.pixel_range
        self.unlabelled = data.unlabelled if data.uses_unlabelled else []
        self.read_image = PhotoReader.for_input(cfg.INPUT.SIZE[0], cfg.INPUT.RRCROP_SCALE[0], data.pixel_range)
        return draw_shots(data.splits, shots, cfg.SEED) if shots > 0 else data.splits
