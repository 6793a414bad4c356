import json
import shutil

import plain
import pytest
import torch
from miniatures import NAMES, write_classes
from torch.nn import functional as F

import atprompt
from atprompt.images.features import FrozenEncoder

BASES = {"TRAINER.SEARCH.BASES": ["color", "playfulness", "size"], "TRAINER.SEARCH.PREC": "fp32"}


def test_mixed_logits_and_both_gradients_equal_a_loop_over_candidates(build, mini):
    model, clip = build("AttributeSearch", **BASES).model, plain.clip(mini)
    assert len(model.candidates) == 7 and ["color", "size"] in model.candidates
    model.weights.data.normal_()
    images, labels, logits = torch.randn(5, 32), torch.tensor([0, 1, 2, 1, 0]), 0
    for i, (words, share) in enumerate(zip(model.candidates, model.weights.softmax(0))):
        pieces = [p for k, word in enumerate(words) for p in (model.prompt.blocks[f"candidate{i}_att{k + 1}"], word)]
        text = plain.texts(clip, [*pieces, model.prompt.blocks[f"candidate{i}_ctx"], "{}."], model.classes)
        logits = logits + share * plain.logits(clip, images, text)
    assert plain.gap(model.scorer(model.classes)(images), logits) < 1e-5
    ours = model.losses({"images": images, "labels": labels})["loss"]
    plain.assert_same_loss(ours, F.cross_entropy(logits, labels), model.parameters())


@pytest.mark.parametrize(("seed", "best"), [(1, 0), (2, 4), (3, 6)])
def test_the_search_finds_a_planted_candidate(build, monkeypatch, seed, best):
    """Images are made to point along one candidate's class features, and away from what the others' explain."""
    trainer = build("AttributeSearch", **BASES, SEED=seed, **{"OPTIM.MAX_EPOCH": 40, "OPTIM.LR": 1e-4})
    with torch.no_grad():
        features = trainer.model.features_by_candidate(trainer.model.classes)
    planted = torch.linalg.pinv(features.flatten(0, 1)).T.view_as(features)[best]

    def frozen(encoder, views):
        split = next(each for each in trainer.feeds.values() if each.images is views.images)
        return planted[split.labels[views.index]]

    monkeypatch.setattr(FrozenEncoder, "by_batch", frozen)
    trainer.train()
    assert trainer.results["attributes"] == trainer.model.candidates[best]


def test_no_test_or_novel_image_is_read(train, build, data, tmp_path):
    shutil.copytree(data / "imagenet", tmp_path / "imagenet")
    for file in [*tmp_path.glob("imagenet/images/val/*/*"), *tmp_path.glob("imagenet/images/train/n0[345]/*")]:
        file.write_bytes(b"")
    settings = BASES | {"DATASET.NAME": "ImageNet", "DATASET.ROOT": tmp_path, "DATASET.SUBSAMPLE_CLASSES": "auto"}
    train("AttributeSearch", **settings)
    feeds = build("AttributeSearch", **settings | {"DATASET.ROOT": str(tmp_path)}).feeds
    assert len(feeds["train"]) == len(feeds["val"]) == 6 and not set(feeds["train"].items) & set(feeds["val"].items)


def test_short_searches_are_lengthened_and_words_can_be_capped(build):
    trainer = build("AttributeSearch", **{"OPTIM.MAX_EPOCH": -1, "TRAINER.SEARCH.MAX_WORDS": 2})
    trainer.prepare()
    assert (trainer.max_epoch, len(trainer.model.candidates)) == (200, 15)
    assert len(build("AttributeSearch").model.candidates) == 31


def test_from_bases_to_a_trained_prompt(cli, train, data, mini, tmp_path):
    flags = ["--root", data, "--backbone", mini, "-o", tmp_path, "--bases", "color", "=size", "--train", "ATPCoOp"]
    out = cli("search", "eurosat", *flags, "--seeds", 1, 2, "OPTIM.MAX_EPOCH", 2)
    assert "words: ('color', '=size'), conf: 0." in out and "of 2 seeds" in out
    (combined,), (first,) = tmp_path.glob("search/**/combined-1-2"), tmp_path.glob("search/**/seed1")
    found = json.loads((combined / "results.json").read_text())
    weights = [candidate["weight"] for candidate in found["candidates"]]
    assert weights == sorted(weights, reverse=True) and sum(weights) == pytest.approx(1)
    assert found["attributes"] == found["candidates"][0]["attributes"] and found["agreement"]["seeds"] == [1, 2]
    assert (first / "weights.png").stat().st_size and "Rank" in (first / "ranking.md").read_text()
    assert "% zero-shot" in cli("inspect", first)  # on the validation images, as the search was tested
    tested = [json.loads(path.read_text()) for path in tmp_path.glob("base2new/test_new/**/results.json")]
    assert [result["attributes"] for result in tested] == [found["attributes"]] * 2

    train("ATPCoOp", **{"TRAINER.ATPROMPT.ATTRIBUTES": "size", "TRAINER.ATPROMPT.ATTRIBUTES_FROM": combined})
    tested = {"TRAINER.ATPROMPT.ATTRIBUTES_FROM": combined, "OUTPUT_DIR": tmp_path / "test"}
    train("ATPCoOp", "--eval-only", "--model-dir", tmp_path / "run", **tested)
    classifier = atprompt.load(tmp_path / "run")
    assert (classifier.attributes, classifier.classes) == (found["attributes"], NAMES[:3])
    train("ATPCoOp", **{"TRAINER.ATPROMPT.ATTRIBUTES_FROM": tmp_path / "run"}, fails="no finished attribute search")


def test_a_search_on_the_base_half_of_own_images_ends_with_a_test_on_the_other(cli, mini, tmp_path):
    photos = write_classes(tmp_path / "zoo", ["cat", "dog", "fox", "owl"], 5)
    command = ["search", "image_folder", "--root", photos, "--backbone", mini, "--bases", "color", "--train", "ATPCoOp"]
    cli(*command, "OPTIM.MAX_EPOCH", 1, "DATASET.SUBSAMPLE_CLASSES", "base", "DATASET.NUM_SHOTS", 2)
    (tested,) = tmp_path.glob("output/base2new/test_new/*/shots_2/*/seed1/results.json")
    assert json.loads(tested.read_text())["by_class"]["names"] == ["fox", "owl"]
    cli(*command, "--seeds", 1, 2, "SEED", 5, fails="SEED is set by the search")
