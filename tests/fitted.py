"""A folder of photos and a model fitted to it, for the tests of the classifier."""

import numpy as np
import pytest
from miniatures import COLOURS
from PIL import Image

import atprompt


def picture(label, index):
    """Random blotches, tinted with the class's colour. Unlike those of `miniatures`, two are no near-copies."""
    rng = np.random.default_rng([label, index])
    blotches = 0.4 * np.array(COLOURS[label]) + 77 + rng.normal(0, 90, (8, 8, 3))
    return Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((40, 36))


def write_classes(folder, names, count, first=0):
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(first, first + count):
            picture(label, index).save(folder / name / f"{index}.jpg")
    return folder


CLASSES, IMAGES = ["=cmd", "crème_brûlée", "train", "猫 $x$"], [picture(label, 50) for label in range(4)]
FOREIGN = Image.fromarray((255 * (np.indices((36, 40)).sum(0) // 3 % 2)).astype(np.uint8)).convert("RGB")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = write_classes(tmp_path_factory.mktemp("photos"), CLASSES, 10)
    (folder / "train/0.jpg").rename(folder / "train/0.JPG")
    for litter in (
        ".DS_Store",
        "train/._1.jpg",
        "train/Thumbs.db",
        "__MACOSX/a.jpg",
        "train/.ipynb_checkpoints/1.jpg",
        "notes.txt",
    ):
        (folder / litter).parent.mkdir(exist_ok=True)
        (folder / litter).write_text("no image")
    (folder / "train/loop").symlink_to(folder / "train")
    return folder


@pytest.fixture(scope="module")
def model(photos, mini, tmp_path_factory):
    atprompt.fit(photos, backbone=mini, epochs=3, precision="fp32", output=(folder := tmp_path_factory.mktemp("model")))
    return folder
