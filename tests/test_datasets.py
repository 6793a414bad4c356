import json
import os
import pickle
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import pytest
from miniatures import NAMES, WNIDS

from atprompt import UserError
from atprompt.data import wordnet
from atprompt.data.dataset import DATASETS
from atprompt.data.items import subsample
from atprompt.engine.configure import merge
from atprompt.engine.resolve import resolve

BENCHMARK = sorted(dataset.id for dataset in DATASETS if dataset.sizes)


def load(name, root, shots=-1, classes="all", seed=1):
    kind = DATASETS[name]
    settings = {"ROOT": str(root), "NAME": kind.__name__, "NUM_SHOTS": shots, "SUBSAMPLE_CLASSES": classes}
    return kind(
        resolve(merge([{"TRAINER.NAME": "CoOp", "SEED": seed}, {f"DATASET.{k}": v for k, v in settings.items()}]))
    )


@pytest.fixture(scope="module")
def splits(shared, tmp_path_factory):
    """The real split files, without images."""
    root = tmp_path_factory.mktemp("splits")
    for name in ("splits", "eurosat"):
        with tarfile.open(shared / f"data/{name}.tar.xz") as archive:
            archive.extractall(root, (member for member in archive if not member.name.endswith(".jpg")), filter="data")
    return root


@pytest.mark.parametrize(
    ("name", "halves", "drawn"),
    [
        ("eurosat", (4200, 3900), ("AnnualCrop_2365", "SeaLake_354", "AnnualCrop_2105")),
        ("caltech101", (1549, 916), ("Faces/image_0201", "yin_yang/image_0027", "Faces/image_0163")),
        ("stanford_cars", (4002, 4039), ("cars_train/00467", "cars_train/02637", "cars_train/03289")),
        ("oxford_pets", (1881, 1788), None),
        ("dtd", (864, 828), None),
        ("ucf101", (1934, 1849), None),
    ],
)
def test_the_real_splits(splits, name, halves, drawn):
    kind = DATASETS[name]
    whole = kind.read(home := splits / kind.folder)
    assert not kind.doubts(home)
    assert (len({item.label for item in whole.train}), *map(len, whole)) == kind.sizes
    assert tuple(len(subsample(whole, half).test) for half in ("base", "new")) == halves
    train, val, _ = kind.draw(home, 16, 1)
    for item, expected in zip((train[0], train[-1], val[0]), drawn or ()):
        assert item.impath.endswith(f"/{expected}.jpg")


def test_the_class_names_that_we_write_are_the_published_ones(splits):
    assert wordnet.published_names() == wordnet.read_names(splits / "imagenet")
    assert list(wordnet.read_names(splits / "imagenet").values()) == wordnet.CLIP_NAMES


def test_too_few_shots_and_a_partial_imagenet_are_noted(data, monkeypatch):
    assert "shots" not in load("eurosat", data, shots=5).notes
    assert "3 of 3 classes have fewer than 6 training images" in load("eurosat", data, 6, "base").notes["shots"]
    notes = load("imagenet", data, shots=16).notes
    assert "fewer than 16" in notes["shots"] and "30 train images, not the published 1,281,167" in notes["sizes"]
    assert "12 test images, not the published 10,000" in load("imagenetv2", data).notes["sizes"]
    monkeypatch.setattr(DATASETS["imagenet"], "sizes", (6, 30, 0, 18))
    assert "sizes" not in load("imagenet", data, shots=2).notes


@pytest.mark.parametrize("key", ["TITLE", "LABEL_COLUMN", "PATH_COLUMN", "IMAGE_ROOT", "CLASS_NAMES"])
def test_the_keys_for_own_images_are_refused_elsewhere(train, key):
    train("CoOp", **{f"DATASET.{key}": "x"}, fails=f"DATASET.{key} is for the dataset image_folder")


@pytest.mark.parametrize("name", BENCHMARK)
def test_every_layout_is_read_and_left_alone(data, name):
    before = sorted((data / DATASETS[name].folder).rglob("*"))
    dataset = load(name, data, shots=2)
    assert len(BENCHMARK) == 15
    assert dataset.classnames == {"imagenet_a": NAMES[1::2], "imagenet_r": NAMES[::2]}.get(name, NAMES)
    assert all(
        os.path.isfile(item.impath) and item.classname == dataset.classnames[item.label] for item in dataset.test
    )
    if dataset.trainable:
        assert set(Counter(item.label for item in dataset.train_x).values()) == {2}
        assert not set(dataset.test) & {*dataset.train_x, *(dataset.val or [])}
        assert load(name, data, 2, "new").train_x == [
            item._replace(label=item.label - 3) for item in dataset.train_x[6:]
        ]
    assert sorted((data / dataset.folder).rglob("*")) == before


def test_atprompts_other_layouts(data, tmp_path):
    shutil.copytree(data / "imagenet-sketch/images", tmp_path / "imagenet-sketch/sketch")
    shutil.copytree(next(data.glob("imagenetv2/*-val")), tmp_path / "imagenetv2")
    for folder in ("imagenet-sketch", "imagenetv2"):
        text = (data / folder / "classnames.txt").read_text()
        (tmp_path / folder / "classnames.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", " \r\n\r\n").encode())
    for name in ("imagenet_sketch", "imagenetv2"):
        assert [item[1:] for item in load(name, tmp_path).test] == [item[1:] for item in load(name, data).test]


def test_imagenets_draw_ignores_the_listing_order_and_its_cache_follows_changes(data, tmp_path, monkeypatch):
    shutil.copytree(data / "imagenet", tmp_path / "imagenet")
    first, listdir, listed = (
        [Path(item.impath).parts[-2:] for item in load("imagenet", data, 2).train_x],
        os.listdir,
        [],
    )
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(Path(folder).name) or listdir(folder)[::-1])
    assert [Path(item.impath).parts[-2:] for item in load("imagenet", tmp_path, 2).train_x] == first
    listed.clear()
    assert len(load("imagenet", tmp_path).train_x) == 30 and not set(listed) & set(WNIDS)
    (tmp_path / "imagenet/images/train/n01/0.jpg").unlink()
    assert len(load("imagenet", tmp_path).train_x) == 29


class Datum:
    def __init__(self, path, label):
        self._impath, self._label, self._domain, self._classname = path, label, 0, NAMES[label]


@pytest.mark.parametrize(
    ("name", "place"), [("eurosat", "/old/eurosat/2750/{}/4.jpg"), ("imagenet", r"D:\x\images\train\n0{}\4.jpg")]
)
def test_a_saved_draw_is_honoured_after_a_move_and_runs_nothing(data, tmp_path, name, place):
    shutil.copytree(data / name, tmp_path / name)
    (file := tmp_path / name / "split_fewshot/shot_1-seed_1.pkl").parent.mkdir()
    file.write_bytes(pickle.dumps({"train": [Datum(place.format(label), label) for label in range(6)]}))
    items = load(name, tmp_path, 1).train_x
    assert len(items) == 6 and all(
        item.impath.startswith(str(tmp_path)) and item.impath.endswith(f"{item.label}/4.jpg") for item in items
    )

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file.write_bytes(pickle.dumps({"train": [Call()]}))
    with pytest.raises(UserError, match="refers to"):
        load(name, tmp_path, 1)
    assert not (tmp_path / "ran").exists()


def test_digits(tmp_path):
    dataset = load("digits", "", shots=16, classes="new")
    assert dataset.classnames == ["five", "six", "seven", "eight", "nine"]
    assert (len(dataset.train_x), len(dataset.val), len(dataset.test)) == (80, 20, 200)
    assert not set(dataset.test) & set(load("digits", "", classes="new").train_x)


def test_check_list_and_an_unpublished_split(cli, train, data, tmp_path):
    shutil.copytree(data / "eurosat", tmp_path / "eurosat")
    assert "is not the published split" in train("ZeroshotCLIP", **{"DATASET.ROOT": tmp_path})
    assert "not the published" in json.loads((tmp_path / "run/results.json").read_text())["notes"]["split"]
    shutil.rmtree(tmp_path / "eurosat/2750/1")
    cli("data", "check", "--root", tmp_path, fails="")
    for finding in ("not the published split", "5 train images are missing", "have no test image: Forest"):
        assert finding in cli.out
    rows = {line.split()[0]: line.split()[-1] for line in cli("data", "list", "--root", tmp_path).splitlines()[3:]}
    assert rows == {name: "ready" if name == "eurosat" else "missing" for name in BENCHMARK}
    train(
        "CoOp",
        **{"DATASET.NAME": "Food101", "DATASET.ROOT": tmp_path},
        fails=f"atprompt data download food101 --root {tmp_path}",
    )


def test_a_saved_draw_of_test_images_is_refused(train, data, tmp_path):
    shutil.copytree(data / "eurosat", tmp_path / "eurosat")
    (file := tmp_path / "eurosat/split_fewshot/shot_4-seed_1.pkl").parent.mkdir()
    file.write_bytes(pickle.dumps({"train": [Datum(f"/old/2750/{label}/9.jpg", label) for label in range(6)]}))
    train("CoOp", **{"DATASET.ROOT": tmp_path}, fails="3 training images are test images too")
