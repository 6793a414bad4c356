"""No image, nor a copy of it, lies on both sides of a split."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from miniatures import save, write_classes
from PIL import Image

from atprompt import UserError
from atprompt.data.copies import copy_groups
from atprompt.data.dividing import for_evaluation, for_training
from atprompt.data.labelled import read_labelled


def test_copies_are_found_by_bytes_and_by_pixels(tmp_path):
    write_classes(tmp_path, ["a"], 2)
    shutil.copy(tmp_path / "a/0.jpg", tmp_path / "same.jpg")
    with Image.open(tmp_path / "a/1.jpg") as image:
        image.save(tmp_path / "converted.png")
    names = ["a/0.jpg", "a/1.jpg", "converted.png", "same.jpg", "absent.jpg", "lost.jpg"]
    assert copy_groups([str(tmp_path / name) for name in names]) == [0, 1, 1, 0, 4, 5]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 25)), min_size=20, max_size=40))
def test_the_held_out_fifth_has_no_twin_in_training(tmp_path_factory, images):
    folder = tmp_path_factory.mktemp("copies")
    for number, (name, content) in enumerate(images):
        save(folder / name / f"{number}.png", 0, content)
    data = for_training(read_labelled(folder))
    train, _, test = ([Path(item.impath).read_bytes() for item in split] for split in data.splits)
    assert len(train + test) == len(images) and not set(train) & set(test)
    copies = len(images) - len({content for _, content in images})
    assert (f"of any split: {copies}." in data.summary()[1]) == (copies > 0)


def test_without_copies_the_fifth_is_that_of_version_0_1(tmp_path):
    train, _, test = for_training(read_labelled(write_classes(tmp_path, ["b", "a"], 10))).splits
    order = " ".join(item.classname + Path(item.impath).stem for item in test + train)
    assert order == "a1 a6 b1 b6 a0 a4 a2 a3 a5 a7 a8 a9 b0 b4 b2 b3 b5 b7 b8 b9"


def test_test_images_that_copy_training_images_are_left_out(tmp_path):
    for split in ("train", "val", "test"):
        write_classes(tmp_path / split, ["a", "b"], 2)
    with pytest.raises(UserError, match="Every test image"):
        for_training(read_labelled(tmp_path))
    write_classes(tmp_path / "test", ["a"], 1, first=5)
    write_classes(tmp_path / "val", ["a"], 3, first=5)
    data = for_training(read_labelled(tmp_path))
    assert list(map(len, data.splits)) == [4, 2, 1]
    assert "4 test images" in data.summary()[1] and "5 validation images" in data.summary()[1]
    assert for_evaluation(read_labelled(tmp_path), None).splits.test == data.splits.test
