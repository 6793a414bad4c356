"""What `predict` does with a pile: unknown images, sorting, what to label next, and class names alone."""

import csv
import io
import json
import os
from pathlib import Path

import fitted
import plain
import pytest
import torch
from fitted import CLASSES, FOREIGN, IMAGES, picture
from hypothesis import given
from hypothesis import strategies as st

import atprompt
from atprompt import ridge
from atprompt.classifier.labelling import Shortlist
from atprompt.classifier.sorting import folder_names

photos, model = fitted.photos, fitted.model  # fixtures


@pytest.fixture(autouse=True)
def pile(tmp_path, monkeypatch):
    """In the working folder: two images of one name in each class, and a foreign one."""
    monkeypatch.chdir(tmp_path)
    for index in (50, 51):
        Path(f"pile/{index}").mkdir(parents=True)
        for label in range(4):
            picture(label, index).save(f"pile/{index}/{label}.png")
    FOREIGN.save("pile/foreign.png")


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*.png")}


def test_unknown_is_in_every_format_and_nothing_is_stored(cli, model, tmp_path, monkeypatch):
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "cache"))
    command = ["predict", model, "pile/50/0.png", "pile/foreign.png", "--format"]
    assert [json.loads(line)["unknown"] for line in cli(*command, "jsonl").splitlines()] == [False, True]
    assert [row["unknown"] for row in csv.DictReader(io.StringIO(cli(*command, "csv")))] == ["False", "True"]
    assert [line.startswith("unknown") for line in cli(*command, "table").splitlines()] == [False, True]
    cli(*command, "csv", "--classes", "train", "lynx")
    assert os.listdir() == ["pile"]


def test_an_image_that_goes_to_an_unseen_name_is_not_unknown(model):
    classifier, outcomes = atprompt.load(model), set()
    for trained in CLASSES:
        for unseen in ("lynx", "puma", "a chessboard", "fog"):
            (prediction,) = classifier.predict(FOREIGN, [trained, unseen])
            assert prediction.unknown == (prediction.label == trained)
            assert classifier.evaluate({unseen: FOREIGN}, [trained, unseen]).unknown == [prediction.unknown]
            outcomes.add(prediction.unknown)
    assert outcomes == {False, True}


@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_sorting_keeps_every_file_and_can_be_rerun(cli, model, flags):
    before = contents("pile")
    command = ["predict", model, "pile", "--sort-into", "pile/sorted", "--format", "jsonl", *flags]
    lines = [json.loads(line) for line in cli(*command).splitlines()]
    after = contents("pile/sorted")
    expected = [("unknown" if line["unknown"] else line["label"], Path(line["image"]).read_bytes()) for line in lines]
    assert sorted((os.path.dirname(name), content) for name, content in after.items()) == sorted(expected)
    assert len(after) == 9 and Path("pile/sorted/unknown/foreign.png").is_symlink() == bool(flags)
    assert len(cli(*command).splitlines()) == 9 and "0 added, 9 there already" in cli.err
    assert contents("pile/sorted") == after and before.items() <= contents("pile").items()
    assert len(cli("predict", model, "pile").splitlines()) == 9


def test_sorting_into_a_users_own_folder(cli, model):
    Path("pile/mine/unknown").mkdir(parents=True)
    Path("pile/mine/unknown/foreign.png").write_text("mine")
    cli("predict", model, "pile", "--sort-into", "pile/mine")
    assert len(contents("pile/mine")) == 10 and Path("pile/mine/unknown/foreign.png").read_text() == "mine"
    cli("predict", model, "pile", "--sort-into", "pile", fails="the input itself")
    cli("predict", model, "pile", "--link", fails="--sort-into")


AWKWARD = [
    "unknown",
    "Unknown",
    "unknown (class)",
    "..",
    ".",
    "../up",
    "a/b",
    "a\\b",
    "a_b",
    "a_b (2)",
    "CON",
    "猫" * 300,
]


@given(st.lists(st.sampled_from(AWKWARD) | st.text(min_size=1), unique=True))
def test_classes_get_distinct_visible_folders(classes):
    folders = folder_names(classes).values()
    assert len({folder.casefold() for folder in folders} - {"unknown", "con", ""}) == len(classes)
    assert all(
        folder[0] != "." and not set(folder) & set("/\\\0:") and len(folder.encode()) < 256 for folder in folders
    )


def test_the_table_to_label_goes_back_into_fit(cli, model, mini):
    cli("predict", model, "pile", "--to-label", "out/next.csv")
    table = Path("out/next.csv")
    header, *rows = csv.reader(table.read_text("utf-8-sig").splitlines())
    assert len(rows) == 9 and rows[-1][-1] == "True"
    for row in rows:
        row[1] = {"0": "red", "1": "green"}.get(Path(row[0]).stem, "")
    with table.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    assert atprompt.fit(table, backbone=mini).summary[1] == "Images: 4 train, 5 unlabelled to self-train on."
    cli("predict", model, "pile", "--to-label", table, fails="may hold your labels")


def test_the_shortlist_is_bounded_and_chooses_as_if_it_were_not(monkeypatch):
    for module in (ridge, ridge.trust):
        monkeypatch.setattr(module, "CANDIDATES", 20)
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(300, 3, generator=generator).softmax(1)
    embeddings = torch.nn.functional.normalize(torch.randn(300, 8, generator=generator))
    unknown, shortlist = torch.arange(300) % 3 == 0, Shortlist(10)
    for rows in torch.arange(300).split(7):
        predictions = [atprompt.Prediction(row, "", {}, bool(unknown[row])) for row in rows.tolist()]
        shortlist.add(predictions, probabilities[rows], embeddings[rows])
        assert len(shortlist.candidates) <= 40
    best, second = probabilities.topk(2).values.T
    expected = ridge.worth_labelling(best - second, unknown, embeddings, 10)
    assert [each.image for each in shortlist.chosen()] == expected.tolist()


def test_a_backbone_alone_is_a_zero_shot_classifier(cli, mini, photos):
    classifier, clip = atprompt.load(mini, "fp32"), plain.clip(mini)
    pixels = torch.stack([plain.open_clip.image_transform(32, is_train=False)(image) for image in IMAGES])
    expected = plain.logits(clip, clip.encode_image(pixels), plain.sentences(clip, "a photo of a {}.", ["cat", "dog"]))
    assert plain.gap(classifier.logits(IMAGES, ["cat", "dog"]), expected) < 1e-3
    assert len(classifier.worth_labelling("pile", ["cat", "dog"], count=3)) == 3
    assert classifier.evaluate(photos).classes == CLASSES
    assert len(cli("predict", mini, "pile", "--classes", "cat", "dog").splitlines()) == 9
    cli("predict", mini, "pile", fails="--classes")


def test_a_model_wins_over_a_backbones_name_and_a_typo_gets_a_hint(cli, model):
    atprompt.load(model).save("ViT-B/32")
    assert atprompt.load("ViT-B/32").classes == CLASSES
    cli("predict", "vit-b16", "pile", fails="Did you mean ViT-B/16?")
    cli("predict", "modle", "pile", fails="There is no model at modle")
