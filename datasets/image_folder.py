"""Your own images. The data root is the data itself: a folder per class, or a CSV of paths and labels."""

import os
from pathlib import Path

import xxhash
from yacs.config import CfgNode

from atprompt.data.dataset import Dataset
from atprompt.data.download import Part
from atprompt.data.items import Item, Splits, by_label, draw_shots
from atprompt.data.labelled import read_labelled
from atprompt.errors import require
from atprompt.images.reading import read_photo

HELD_OUT = 5  # without a test split, one image in this many becomes one


def hold_out(items: list[Item]) -> tuple[list[Item], list[Item]]:
    """The same images for every seed, wherever the data lies. A class of under five images is all for training."""
    train, test = [], []
    for group in by_label(items).values():
        group.sort(key=lambda item: xxhash.xxh3_64_intdigest(os.fsencode(os.path.basename(item.impath))))
        cut = len(group) // HELD_OUT
        test += group[:cut]
        train += group[cut:]
    return train, test


class ImageFolder(Dataset):
    id = "image_folder"
    folder = ""
    read_image = staticmethod(read_photo)

    @classmethod
    def parts(cls) -> list[Part]:
        return []

    @classmethod
    def locate(cls, root: str) -> Path:
        require(root, "ImageFolder needs its data. Give the folder or CSV as --root.")
        return Path(root).expanduser().absolute()

    @classmethod
    def read(cls, home: Path) -> Splits:
        train, val, test = read_labelled(home)
        untrained = sorted({item.classname for item in val + test} - {item.classname for item in train})
        require(not untrained, f"{home} has no training image of {untrained[:5]}. Add some, or remove those classes.")
        return Splits(train, val, test) if test else Splits(train, [], val)

    @classmethod
    def choose(cls, home: Path, cfg: CfgNode) -> Splits:
        train, val, test = cls.read(home)
        if not test and cfg.DATASET.get("HOLD_OUT", True):
            train, test = hold_out(train)
        splits = Splits(train, val, test)
        return draw_shots(splits, cfg.DATASET.NUM_SHOTS, cfg.SEED) if cfg.DATASET.NUM_SHOTS > 0 else splits
