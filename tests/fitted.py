"""A folder of photos and a model fitted to it, for the tests of the classifier."""

import pytest
from miniatures import picture, write_classes

import atprompt

CLASSES, IMAGES = ["=cmd", "crème_brûlée", "train", "猫 $x$"], [picture(label, 50) for label in range(4)]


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
