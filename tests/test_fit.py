import json
import os
import random
import shutil
from pathlib import Path

import fitted
import numpy as np
import pytest
import torch
import xxhash
from filelock import FileLock
from fitted import CLASSES, IMAGES, picture, write_classes
from miniatures import save
from PIL import Image
from safetensors import safe_open

import atprompt
from atprompt.data.labelled import read_labelled
from atprompt.engine.trainer import Trainer
from atprompt.images import views

photos, model = fitted.photos, fitted.model  # fixtures


def test_fit_is_quiet_and_changes_no_global_state(photos, mini, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.no_grad():
        classifier = atprompt.fit(photos, backbone=mini, epochs=2, attributes=["size"])
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all() and capfd.readouterr() == ("", "") and not os.listdir()
    assert (classifier.classes, classifier.attributes) == (CLASSES, ["size"])
    assert [prediction.label for prediction in classifier.predict(IMAGES)] == CLASSES
    assert (classifier.evaluation.accuracy, len(classifier.evaluation.labels)) == (100, 40)
    classifier.save("saved")
    shutil.move("saved", "moved")
    assert torch.equal(atprompt.load("moved").logits(IMAGES), classifier.logits(IMAGES))
    with pytest.raises(atprompt.UserError, match="already holds a model"):
        classifier.save("moved")


def test_the_fit_command(cli, photos, mini, tmp_path):
    command = ["fit", photos, "-o", tmp_path / "model", "--backbone", mini, "--epochs", 1, "--shots", 3]
    out = cli(*command, "--attributes", "search", "TRAINER.SEARCH.BASES", "size,mood", "TRAINER.SEARCH.MIN_STEPS", 3)
    assert "; zero-shot: " in out and "Precision" in out
    assert sorted(os.listdir(tmp_path / "model")) == [
        "confusion.png",
        "model.safetensors",
        "report.html",
        "results.json",
    ]
    assert set(atprompt.load(tmp_path / "model").attributes) <= {"size", "mood"}
    cli(*command, fails="already holds a model")
    cli("fit", photos, "-o", photos, fails="not an empty folder")


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_interrupted_fit_resumes_to_the_same_model(photos, mini, model, tmp_path, monkeypatch, in_memory):
    items = read_labelled(photos).splits.train
    data = [(Path(item.impath).read_bytes(), item.classname) for item in items] if in_memory else photos
    epochs, run_epoch = [], Trainer.run_epoch

    def dying(self):
        epochs.append(self.epoch)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        run_epoch(self)

    monkeypatch.setattr(Trainer, "run_epoch", dying)
    with pytest.raises(KeyboardInterrupt):
        atprompt.fit(data, backbone=mini, epochs=3, precision="fp32", output=tmp_path)
    atprompt.fit(data, backbone=mini, epochs=3, precision="fp32", output=tmp_path)
    assert epochs == [0, 1, 2, 1, 2]
    assert (tmp_path / "model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()


def test_bad_data_is_refused_before_training(cli, mini, tmp_path):
    data, command = tmp_path / "data", ["fit", tmp_path / "data", "-o", tmp_path / "model", "--backbone", mini]
    cli(*command, fails="does not exist")
    write_classes(data, ["Cat"], 1)
    cli(*command, fails="two classes or more")
    (data / "cat").mkdir()
    cli(*command, fails="cat has no images")
    save(data / "cat/0.jpg", 1, 0)
    cli(*command, fails="'Cat' and 'cat' read the same")
    (data / "cat").rename(data / "dog")
    (data / "dog/a.png").write_text("no")
    (data / "Cat/b.jpg").symlink_to("nowhere")
    error = cli(*command, fails="2 of the images")
    assert "a.png" in error and "b.jpg" in error and not (tmp_path / "model").exists()
    for file in ("dog/a.png", "Cat/b.jpg"):
        (data / file).unlink()
    assert "too few images" in cli(*command, "--epochs", 1)


def test_a_model_among_the_photos_is_no_class_and_odd_endings_are_images(cli, mini, tmp_path, monkeypatch):
    monkeypatch.chdir(write_classes(tmp_path, ["a", "b"], 5))
    os.rename("a/0.jpg", "a/scraped")
    for output in ("model", "again"):
        assert "Trained on 10 images" in cli("fit", ".", "-o", output, "--backbone", mini, "--epochs", 1)
    assert atprompt.load("again").classes == ["a", "b"]
    with FileLock("busy/.unfinished/lock"):
        cli("fit", ".", "-o", "busy", "--backbone", mini, fails="Another process")
    cli("fit", ".", "-o", "other", "OUTPUT_DIR", "x", fails="fit sets OUTPUT_DIR itself")
    cli("predict", "model", "a", "--classes", "cat", "b/1.jpg", fails="is an image, not a class")
    cli("predict", "model", "a", "--classes", "cat,dog", fails="--classes cat dog")


def test_too_many_classes_are_refused(photos, monkeypatch):
    monkeypatch.setattr("atprompt.data.class_names.MAX_CLASSES", 3)
    with pytest.raises(atprompt.UserError, match="the limit is 3"):
        atprompt.fit(photos)


def test_split_folders_serve_fit_train_and_sweeps(cli, mini, tmp_path):
    for split, count in [("Train", 4), ("valid", 1), ("test", 2)]:
        write_classes(tmp_path / "data" / split, ["a", "b"], count, first=10 * count)
    assert list(map(len, read_labelled(tmp_path / "data").splits)) == [8, 2, 4]
    assert len(atprompt.fit(tmp_path / "data", backbone=mini, trainer="ZeroshotCLIP").evaluation.labels) == 4
    flags = ["--root", tmp_path / "data", "--backbone", mini, "OPTIM.MAX_EPOCH", 1]
    assert "* total: 4" in cli(
        "train", "--trainer", "CoOp", "--dataset", "image_folder", "--output-dir", tmp_path / "run", *flags
    )
    assert "image_folder" in cli("sweep", "--datasets", "image_folder", "--seeds", 1, "-o", tmp_path / "runs", *flags)


def test_fit_and_train_read_a_table_alike(cli, mini, tmp_path):
    write_classes(tmp_path / "pets", ["x", "y"], 5)
    rows = [f"{folder}/{i}.jpg,{label},{i % 2}" for label, folder in enumerate("xy") for i in range(5)]
    (table := tmp_path / "pets/labels.csv").write_text("\n".join(["file,kind,view", *rows]))
    (tmp_path / "names.txt").write_text("lynx\ncat")
    flags = ["--backbone", mini, "--epochs", 1, "--label-column", "kind"]
    assert "Numbers mean nothing" in cli("fit", table, "-o", tmp_path / "numbers", *flags)
    out = cli("fit", table, "-o", tmp_path / "named", *flags, "--class-names", tmp_path / "names.txt")
    assert out.startswith(
        "2 classes, from labels.csv (labels in 'kind', images in 'file'): cat, lynx\nImages: 10 train"
    )
    classifier = atprompt.fit(table, backbone=mini, epochs=3, label_column="kind", class_names=["lynx", "cat"])
    assert classifier.summary == out.splitlines()[:2] and classifier.predict(IMAGES[0])[0].label == "lynx"
    flags = ["--trainer", "ZeroshotCLIP", "--dataset", "image_folder", "--root", table, "--backbone", mini]
    keys = ["DATASET.LABEL_COLUMN", "kind", "DATASET.CLASS_NAMES", tmp_path / "names.txt"]
    assert classifier.summary[0] in cli("train", *flags, "--output-dir", tmp_path / "run", *keys)
    assert json.loads((tmp_path / "run/results.json").read_text())["dataset_title"] == "pets/labels"


def test_fit_lists_once_and_reads_a_large_photo_once(mini, tmp_path, monkeypatch):
    for label in range(2):
        (tmp_path / f"c{label}").mkdir()
        for index in range(5):
            picture(label, index).resize((900, 700)).save(file := tmp_path / f"c{label}/{index}.jpg")
            os.utime(file, (0, 0))
    listed, decoded, hashed = [], [], []
    scandir, decode, digest = os.scandir, views.decode, xxhash.xxh3_64_intdigest
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(views, "decode", lambda path, read: decoded.append(path) or decode(path, read))
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", lambda data, **how: hashed.append(data) or digest(data, **how))
    atprompt.fit(tmp_path, backbone=mini, epochs=2)
    assert listed.count(tmp_path) == 1 and len(decoded) == 10 and hashed.count(file.read_bytes()) == 1


def test_the_pixel_range_is_printed_and_kept_for_predict(cli, mini, tmp_path):
    noise = np.random.default_rng(0).random((2, 6, 20, 20), np.float32)
    for label, index in np.ndindex(2, 6):
        (folder := tmp_path / "radar" / ["calm", "rough"][label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(-30 + 15 * label + 10 * noise[label, index]).save(folder / f"{index}.tif")
    assert "as black" in cli("fit", tmp_path / "radar", "-o", tmp_path / "model", "--backbone", mini, "--epochs", 1)
    classifier = atprompt.load(tmp_path / "model")
    assert classifier.read_image.pixel_range == pytest.approx((-30, -5), abs=0.1)
    assert [each.label for each in classifier.predict(tmp_path / "radar")] == ["calm"] * 6 + ["rough"] * 6
    cli("export", tmp_path / "model", "-o", "weights.safetensors", "--classes", "sea", "ice")
    with safe_open("weights.safetensors", "pt") as exported:
        assert json.loads(exported.metadata()["pixel_range"]) == list(classifier.read_image.pixel_range)
