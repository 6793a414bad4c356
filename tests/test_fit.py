import csv
import io
import json
import os
import random
import shutil

import numpy as np
import plain
import pytest
import torch
from filelock import FileLock
from miniatures import pairs, picture, save, small, write_classes
from safetensors.torch import load_file
from sklearn.metrics import precision_score, recall_score

import atprompt
from atprompt.data.labelled import read_labelled
from atprompt.data.spreadsheets import read_class_list
from atprompt.engine.trainer import Trainer
from atprompt.experiments.planning import applicable
from atprompt.trainers.blend import discriminant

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


def test_fit_is_quiet_and_changes_no_global_state(photos, mini, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.no_grad():
        classifier = atprompt.fit(photos, backbone=mini, epochs=2, attributes=["size"])
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all() and capfd.readouterr() == ("", "") and not os.listdir()
    assert (classifier.classes, classifier.attributes) == (CLASSES, ["size"])
    assert [prediction.label for prediction in classifier.predict(IMAGES)] == CLASSES
    assert (classifier.evaluation.accuracy, len(classifier.evaluation.labels)) == (100, 8)
    classifier.save("saved")
    shutil.move("saved", "moved")
    assert torch.equal(atprompt.load("moved").logits(IMAGES), classifier.logits(IMAGES))
    with pytest.raises(atprompt.UserError, match="already holds a model"):
        classifier.save("moved")


def test_the_fit_command(cli, photos, mini, tmp_path):
    command = ["fit", photos, "-o", tmp_path / "model", "--backbone", mini, "--epochs", 1, "--shots", 3]
    out = cli(*command, "--attributes", "search", "TRAINER.SEARCH.BASES", "size,mood", "TRAINER.SEARCH.MIN_STEPS", 3)
    assert "zero-shot CLIP" in out and "Precision" in out
    assert sorted(os.listdir(tmp_path / "model")) == ["confusion.png", "model.safetensors", "results.json"]
    assert set(atprompt.load(tmp_path / "model").attributes) <= {"size", "mood"}
    cli(*command, fails="already holds a model")
    cli("fit", photos, "-o", photos, fails="not an empty folder")


def test_an_interrupted_fit_resumes_to_the_same_model(photos, mini, model, tmp_path, monkeypatch):
    epochs, run_epoch = [], Trainer.run_epoch

    def dying(self):
        epochs.append(self.epoch)
        if len(epochs) == 3:
            raise KeyboardInterrupt
        run_epoch(self)

    monkeypatch.setattr(Trainer, "run_epoch", dying)
    with pytest.raises(KeyboardInterrupt):
        atprompt.fit(photos, backbone=mini, epochs=3, precision="fp32", output=tmp_path)
    atprompt.fit(photos, backbone=mini, epochs=3, precision="fp32", output=tmp_path)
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
        assert "Trained on 8 images" in cli("fit", ".", "-o", output, "--backbone", mini, "--epochs", 1)
    assert atprompt.load("again").classes == ["a", "b"]
    with FileLock("busy/.unfinished/lock"):
        cli("fit", ".", "-o", "busy", "--backbone", mini, fails="Another process")
    cli("fit", ".", "-o", "other", "OUTPUT_DIR", "x", fails="fit sets OUTPUT_DIR itself")
    cli("predict", "model", "a", "--classes", "cat", "b/1.jpg", fails="is an image, not a class")
    cli("predict", "model", "a", "--classes", "cat,dog", fails="--classes cat dog")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "cat\nlabel\ndog", "header or a class"),
        ("a.txt", "0\tcat\n1\tdog", "which cell"),
        ("a.txt", "cat, dog", "one line"),
    ],
)
def test_ambiguous_class_lists(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(atprompt.UserError, match=message):
        read_class_list(tmp_path / name)


def test_too_many_classes_are_refused(photos, monkeypatch):
    monkeypatch.setattr("atprompt.data.class_names.MAX_CLASSES", 3)
    with pytest.raises(atprompt.UserError, match="the limit is 3"):
        atprompt.fit(photos)


def test_split_folders_serve_fit_train_and_sweeps(cli, mini, tmp_path):
    for split, count in [("Train", 4), ("valid", 1), ("test", 2)]:
        write_classes(tmp_path / "data" / split, ["a", "b"], count, first=10 * count)
    assert list(map(len, read_labelled(tmp_path / "data"))) == [8, 2, 4]
    assert len(atprompt.fit(tmp_path / "data", backbone=mini, trainer="ZeroshotCLIP").evaluation.labels) == 4
    flags = ["--root", tmp_path / "data", "--backbone", mini, "OPTIM.MAX_EPOCH", 1]
    assert "* total: 4" in cli(
        "train", "--trainer", "CoOp", "--dataset", "image_folder", "--output-dir", tmp_path / "run", *flags
    )
    assert "image_folder" in cli("sweep", "--datasets", "image_folder", "--seeds", 1, "-o", tmp_path / "runs", *flags)


@pytest.mark.parametrize(
    "text",
    [
        'x/1.jpg,"F/A-18, two seats"\nx/2.PNG,été',
        '\ufeffpath,label\r\nx/1.jpg,"F/A-18, two seats"\r\n\r\nx/2.PNG,e\u0301te\u0301 \r\n,\r\n',
        "sep=;\nMy photos;;\n\n;Label;File Name;notes\n;F/A-18, two seats;x\\1.jpg;old\n;été;./x/2.PNG;\n",
        "id\tclass\timage_path\n1\tF/A-18, two seats\tx/1.jpg\n2\tété\tx/2.PNG\n",
    ],
)
def test_csvs_as_people_save_them(tmp_path, text):
    (tmp_path / "list.csv").write_bytes(text.encode())
    expected = [(f"{tmp_path}/x/1.jpg", 0, "F/A-18, two seats", 0), (f"{tmp_path}/x/2.PNG", 1, "été", 0)]
    assert read_labelled(tmp_path / "list.csv").train == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n1.jpg,cat\n2.jpg,", "line 3: 2.jpg has no label"),
        (b"path,label\n1.jpg,cat\n2.jpg,lynx, wild", "more cells than columns"),
        (b"path,label\n1.jpg,lynx, wild\n2.jpg,cat", "more cells than columns"),
        (b"path,label\n0001,dog\n1.jpg,cat", "line 2"),
        (b"1.jpg,cat\n1.jpg,dog", "twice"),
        (b"id,filename\n0,1.jpg", "which column"),
        (b"1.jpg,3,cat", "which column"),
        ("1.jpg,été".encode("cp1252"), "not UTF-8"),
        ("1.jpg,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_csvs_are_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(atprompt.UserError, match=message):
        read_labelled(tmp_path / "list.csv")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeff tabby\xa0cat \r\n\r\nlynx, wild,\r\nété"),
        ("names.csv", 'tabby cat,\n"lynx, wild",\nété,'),
        ("names.csv", "sep=;\nMy list\nid;Class name\n1;tabby cat\n2;lynx, wild\n;\n3;été"),
    ],
)
def test_class_lists(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_list(tmp_path / name) == ["tabby cat", "lynx, wild", "été"]


def test_predict(cli, model, photos, tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    images = [photos / "=cmd/0.jpg", tmp_path / "bad.jpg", tmp_path / "absent.png", photos / "train"]
    error = cli("predict", model, *images, "--format", "jsonl", "--top-k", 9, fails="bad.jpg")
    lines = [json.loads(line) for line in cli.out.splitlines()]
    assert "absent.png" in error and [line["label"] for line in lines] == ["=cmd", *["train"] * 10]
    assert lines[0]["image"] == str(images[0]) and sum(lines[0]["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    rows = list(csv.reader(io.StringIO(cli("predict", model, images[0], "--format", "csv", "-k", 1))))
    assert rows[0] == ["image", "label", "probability"] and rows[1][1] == "'=cmd"
    assert "tabby cat" in cli("predict", model, images[0], "--classes", "tabby cat", "lynx")
    cli("predict", model, images[0], "--classes", "Lynx", "lynx", fails="read the same")
    cli("predict", model, model / "..", "--classes", " ", fails="is blank")


def test_evaluate_agrees_with_scikit_learn(model, tmp_path):
    write_classes(tmp_path, [CLASSES[1], "lynx", "TRAIN"], 3)
    found = atprompt.load(model).evaluate(tmp_path)
    assert found.classes == [*CLASSES, "lynx"] and sorted(set(found.labels)) == [1, 2, 4]
    for key, score in [("precision", precision_score), ("recall", recall_score)]:
        theirs = 100 * score(found.labels, found.predictions, labels=range(5), average=None, zero_division=0)
        assert [row[key] or 0 for row in found.per_class] == pytest.approx(theirs)


def test_the_discriminant_is_the_gaussian_posterior():
    torch.manual_seed(0)
    labels = torch.arange(3).repeat(9)
    features = torch.randn(27, 6) + labels[:, None] / 2
    means = torch.stack([features[labels == c].mean(0) for c in range(3)])
    covariance = (features - means[labels]).T.cov(correction=0)
    shrunk = covariance + covariance.trace() / 26 * torch.eye(6)
    theirs = torch.distributions.MultivariateNormal(means, shrunk).log_prob(features[:, None])
    theirs += (shrunk.inverse() @ covariance).trace() / 2 / (shots := torch.tensor([9, 3, 1]))
    ours = torch.nn.functional.linear(features, *discriminant(features, labels, shots))
    torch.testing.assert_close(ours.log_softmax(1), theirs.log_softmax(1), atol=1e-4, rtol=0)


def test_the_default_leaves_unseen_classes_to_zero_shot_clip(model, mini, photos):
    classifier, zero_shot = (
        atprompt.load(model, "fp32"),
        atprompt.fit(photos, backbone=mini, trainer="ZeroshotCLIP", precision="fp32"),
    )
    unseen, mixed = ["lynx", "tabby cat"], ["lynx", CLASSES[2], "tabby cat", CLASSES[0]]
    assert plain.gap(classifier.logits(IMAGES, unseen), zero_shot.logits(IMAGES, unseen)) < 1e-6
    together = classifier.logits(IMAGES, mixed)
    for group in ([0, 2], [1, 3]):  # mixing changes no ranking within a group
        alone = classifier.logits(IMAGES, [mixed[i] for i in group])
        torch.testing.assert_close(together[:, group].softmax(1), alone.softmax(1), atol=1e-4, rtol=0)


def test_exported_weights_work_with_plain_open_clip(cli, model, mini, tmp_path):
    cli("export", model, "-o", tmp_path / "w.safetensors")
    head, transform = load_file(tmp_path / "w.safetensors"), plain.open_clip.image_transform(32, is_train=False)
    features = plain.clip(mini).encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
    torch.testing.assert_close(
        features @ head["weight"].T + head["bias"], atprompt.load(model, "fp32").logits(IMAGES), atol=0.01, rtol=0
    )
    cli("export", model, "-o", tmp_path / "w.safetensors", fails="exists")
    cli("export", model, "-o", tmp_path / "x.safetensors", "--classes", "lynx", "train", fails="not linear")
    cli("export", model, "-o", tmp_path / "x.onnx", "--classes", "lynx", "train", "=cmd")


@pytest.mark.parametrize(
    ("trainer", "why", "onnx"),
    [("ATPMaPLe", "image tower", True), ("DePT", "un-normalised", True), ("CoCoOp", "every image", False)],
)
def test_what_has_no_class_weights(cli, photos, mini, teacher, tmp_path, trainer, why, onnx):
    cli(
        "fit",
        photos,
        "-o",
        tmp_path,
        "--backbone",
        mini,
        "--trainer",
        trainer,
        "--epochs",
        1,
        *pairs(applicable(trainer, small(teacher))),
    )
    cli("export", tmp_path, "-o", tmp_path / "w.safetensors", fails=why)
    cli("export", tmp_path, "-o", tmp_path / "m.onnx", fails=None if onnx else why)
    assert (tmp_path / "m.onnx").exists() == onnx and not (tmp_path / "w.safetensors").exists()
