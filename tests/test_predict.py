import csv
import io
import json
import shutil

import fitted
import pytest
import torch
from fitted import CLASSES, IMAGES, write_classes
from sklearn.metrics import precision_score, recall_score

import atprompt
from atprompt.cli.classifier import _print_predictions

photos, model = fitted.photos, fitted.model  # fixtures


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    """Where `evaluate` writes its report."""
    monkeypatch.chdir(tmp_path)


def test_predict(cli, model, photos, tmp_path):
    (tmp_path / "bad.jpg").write_text("no")
    images = [photos / "=cmd/0.jpg", tmp_path / "bad.jpg", tmp_path / "absent.png", photos / "train"]
    error = cli("predict", model, *images, "--format", "jsonl", "--top-k", 9, fails="bad.jpg")
    lines = [json.loads(line) for line in cli.out.splitlines()]
    assert "absent.png" in error and [line["label"] for line in lines] == ["=cmd", *["train"] * 10]
    assert lines[0]["image"] == str(images[0]) and sum(lines[0]["probabilities"].values()) == pytest.approx(1, abs=1e-4)
    rows = list(csv.reader(io.StringIO(cli("predict", model, images[0], "--format", "csv", "-k", 1))))
    assert rows[0] == ["image", "label", "probability", "unknown"] and rows[1][1] == "'=cmd"
    assert "tabby cat" in cli("predict", model, images[0], "--classes", "tabby cat", "lynx")
    cli("predict", model, images[0], "--classes", "Lynx", "lynx", fails="read the same")
    cli("predict", model, model / "..", "--classes", " ", fails="is blank")


def test_evaluate_agrees_with_scikit_learn(model, tmp_path):
    write_classes(tmp_path, [CLASSES[1], "lynx", "TRAIN"], 3, first=60)
    found = atprompt.load(model).evaluate(tmp_path)
    assert found.classes == [*CLASSES, "lynx"] and sorted(set(found.labels)) == [1, 2, 4]
    for key, score in [("precision", precision_score), ("recall", recall_score)]:
        theirs = 100 * score(found.labels, found.predictions, labels=range(5), average=None, zero_division=0)
        assert [row[key] or 0 for row in found.per_class] == pytest.approx(theirs)


def test_other_spellings_are_the_trained_classes(cli, model, photos):
    classifier, spelled = atprompt.load(model), ["= CMD", "Crème-Brûlée", "T r a i n", "猫$x$"]
    assert torch.equal(classifier.logits(IMAGES, spelled), classifier.logits(IMAGES))
    assert [prediction.label for prediction in classifier.predict(IMAGES, spelled)] == spelled
    out = cli(
        "predict", model, photos / "train/1.jpg", "--classes", "Tra-in,", "lynx", ",", "puma", "--format", "jsonl"
    )
    assert set(json.loads(out)["probabilities"]) == {"Tra-in", "lynx", "puma"}
    assert "Tra-in as train" in cli.err and "by name alone: lynx, puma" in cli.err
    (remark,) = classifier.naming_remarks([f"breed {number}" for number in range(1000)])
    assert remark.endswith("breed 19 and 980 more")


def test_a_path_is_no_class(cli, model, photos, monkeypatch):
    monkeypatch.chdir(photos)
    cli("predict", model, "train", "--classes", "notes.txt", fails="--classes-file notes.txt")
    cli("predict", model, "train", "--classes", "cat", "dog", "train/", fails="Put folders before --classes")
    cli("predict", model, "--classes", "cat", "dog", "train/", fails="before --classes")
    cli("predict", model, "train/1.jpg", "--classes", "train", "lynx")


def test_evaluate_counts_no_training_image(cli, model, photos, mini, tmp_path):
    out = cli("evaluate", model, write_classes(tmp_path / "overlapping", CLASSES, 5, first=7))
    assert "on 8 images" in out and "a copy of one: 12 images" in out
    everything = atprompt.fit(write_classes(tmp_path / "a", ["x", "y"], 3), backbone=mini, epochs=1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(atprompt.UserError, match="is a training image"):
        everything.evaluate(tmp_path / "b")
    assert len(atprompt.fit(photos, backbone=mini, trainer="ZeroshotCLIP").evaluate(photos).labels) == 40


def test_evaluate_takes_the_readers_flags(cli, model, tmp_path):
    write_classes(tmp_path / "pictures", ["a", "b"], 2, first=60)
    (tmp_path / "names.txt").write_text("\n".join(CLASSES), encoding="utf-8")
    (tmp_path / "t.csv").write_text("f,kind,view\na/60.jpg,0,top\na/61.jpg,0,side\nb/60.jpg,1,top\n")
    command = ["evaluate", model, tmp_path / "t.csv", "--image-root", tmp_path / "pictures", "--label-column", "kind"]
    cli(*command, fails="--class-names")
    assert "Accuracy 100.0% on 3 images" in cli(*command, "--class-names", tmp_path / "names.txt")
    (tmp_path / "pictures/a/60.jpg").write_text("no")
    cli(*command, "--class-names", tmp_path / "names.txt", fails="60.jpg")


@pytest.mark.parametrize("trainer", ["Blend", "LinearProbe", "DePT"])
def test_classes_that_differ_only_in_where_their_digits_part_keep_their_scores(mini, tmp_path, trainer):
    classifier = atprompt.fit(write_classes(tmp_path, ["1_11", "11_1"], 4), backbone=mini, trainer=trainer)
    torch.testing.assert_close(classifier.logits(IMAGES, classifier.classes[::-1]), classifier.logits(IMAGES).flip(1))


def test_classes_of_one_name_shift_no_column(capsys):
    _print_predictions([atprompt.Prediction("a.jpg", "missile", {"missile": 0.9, "tank": 0.1})], "csv", ranks=3)
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (row["label_3"], row["unknown"]) == ("", "False")
