"""Blend and ATPBlend as trainers. The head's own mathematics is in test_ridge.py."""

import json

import numpy as np
import plain
import pytest
import torch
from miniatures import NAMES, picture, write_classes
from PIL import Image

import atprompt
from atprompt import ridge
from atprompt.backbones.vision import VisionTransformer
from atprompt.trainers.blend_prompted import ATPBlend

IMAGES = [picture(label, 50) for label in range(4)]
EXACT = {"TRAINER.COOP.PREC": "fp32"}
TEMPLATE = "a centered satellite photo of {}."


def own_images(folder):
    return {
        "DATASET.NAME": "ImageFolder",
        "DATASET.ROOT": str(folder),
        "DATASET.SUBSAMPLE_CLASSES": "all",
        "DATASET.NUM_SHOTS": -1,
        "DATASET.HOLD_OUT": False,
        "TEST.NO_TEST": True,
    }


def test_the_head_gets_each_towers_states_and_the_zero_shot_prior(build, mini, teacher, tmp_path):
    trainer = build("Blend", **EXACT, **{"TRAINER.BLEND.TOWERS": [teacher]})
    trainer.train()
    transform = plain.open_clip.image_transform(32, is_train=False)

    def features_and_prior(images):
        pixels, towers = torch.stack([transform(image) for image in images]), []
        for model in map(plain.clip, (mini, teacher)):
            states = model.visual.forward_intermediates(pixels, [0, 1], output_fmt="NLC")["image_intermediates"]
            towers.append([model.encode_image(pixels), *(state.mean(1) for state in states)])
        return towers, plain.logits(
            plain.clip(mini), towers[0][0], plain.sentences(plain.clip(mini), TEMPLATE, NAMES[:3])
        )

    items = trainer.dataset.train_x
    features, prior = features_and_prior([Image.open(item.impath) for item in items])
    head = ridge.fit(features, torch.tensor([item.label for item in items]), prior).head
    assert plain.gap(atprompt.load(tmp_path / "run", "fp32").logits(IMAGES), head(*features_and_prior(IMAGES))) < 1e-3


@pytest.mark.parametrize("name", ["Blend", "ATPBlend"])
def test_unseen_classes_are_left_to_the_zero_shot_backbone(train, tmp_path, name):
    train(name, **EXACT)
    train("ZeroshotCLIP", **EXACT, OUTPUT_DIR=tmp_path / "zero")
    classifier, zero_shot = atprompt.load(tmp_path / "run", "fp32"), atprompt.load(tmp_path / "zero", "fp32")
    unseen, mixed = ["lynx", "tabby cat"], ["lynx", NAMES[2], "tabby cat", NAMES[0]]
    assert plain.gap(classifier.logits(IMAGES, unseen), zero_shot.logits(IMAGES, unseen)) < 1e-5
    together = classifier.logits(IMAGES, mixed)
    for group in ([0, 2], [1, 3]):  # mixing changes no ranking within a group, nor the group's share
        alone = classifier.logits(IMAGES, [mixed[i] for i in group])
        torch.testing.assert_close(together[:, group].softmax(1), alone.softmax(1), atol=1e-4, rtol=0)
        shares = [logits.softmax(1)[:, group].sum(1) for logits in (together, zero_shot.logits(IMAGES, mixed))]
        torch.testing.assert_close(*shares, atol=1e-4, rtol=0)
    train(
        name,
        "--eval-only",
        "--model-dir",
        tmp_path / "run",
        OUTPUT_DIR=tmp_path / "new",
        **{"DATASET.SUBSAMPLE_CLASSES": "new"},
    )
    assert json.loads((tmp_path / "new/results.json").read_text())["total"] == 9


def test_fitting_again_encodes_only_what_is_new(build, tmp_path, monkeypatch):
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "store"))
    photos = write_classes(tmp_path / "photos", "ab", 9)
    build("Blend", **own_images(photos)).train()
    picture(0, 77).save(photos / "a/00.jpg")
    write_classes(photos, "abc", 2)
    images, sentences, read = [], [], VisionTransformer.read
    monkeypatch.setattr(VisionTransformer, "read", lambda self, x, how: images.append(len(x)) or read(self, x, how))
    trainer = build("Blend", **own_images(photos), OUTPUT_DIR=str(tmp_path / "again"))
    encode = trainer.clip.text.encode
    monkeypatch.setattr(trainer.clip.text, "encode", lambda rows: sentences.append(len(rows)) or encode(rows))
    trainer.train()
    assert (sum(images), sum(sentences)) == (3, 1)


def test_no_image_is_scored_by_a_prompt_that_saw_it_or_its_copy(build, tmp_path, monkeypatch):
    photos = write_classes(tmp_path / "photos", "ab", 6)
    (photos / "a/copy.jpg").write_bytes((photos / "a/0.jpg").read_bytes())
    seen = []

    def marked(self, images):
        seen.append(images)
        return torch.full((2, 32), float(len(seen)))

    monkeypatch.setattr(ATPBlend, "_text_trained_on", marked)
    trainer = build("ATPBlend", **own_images(photos))
    images = torch.ones(13, sum(trainer.model.encoder.sizes)) + 0.5 * torch.randn(13, sum(trainer.model.encoder.sizes))
    groups = torch.tensor([*range(6), 0, *range(7, 13)])
    logits = trainer.training_prior(images, groups, None)(torch.arange(13))
    first = trainer.model.logits(trainer.model.plain_features(images), torch.ones(2, 32))
    scored_by = (logits / first)[:, 0].round().long() - 1
    assert all(image not in seen[fold] for image, fold in enumerate(scored_by.tolist()))
    assert scored_by[0] == scored_by[6] and sorted(np.concatenate(seen)) == list(range(13))


def test_the_pile_holds_no_test_image_and_is_part_of_the_run(train, build, tmp_path):
    write_classes(tmp_path, "ab", 8)
    rows = [
        f"{name}/{i}.jpg,{name if i < 5 else ''},{'test' if i == 4 else 'train'}" for name in "ab" for i in range(8)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    (tmp_path / "a/7.jpg").write_bytes((tmp_path / "a/4.jpg").read_bytes())
    settings = own_images(tmp_path / "labels.csv") | {"TEST.NO_TEST": False}
    assert "of 6 unlabelled images" in train("Blend", **settings)
    pile = build("Blend", **settings).pile.items
    assert len(pile) == 5 and str(tmp_path / "a/7.jpg") not in [item.impath for item in pile]
    picture(1, 77).save(tmp_path / "b/7.jpg")
    train("Blend", **settings, fails="not the same unlabelled images")


def test_best_val_chooses_the_prompt_and_keeps_the_head(train, tmp_path):
    train("ATPBlend", **{"TEST.FINAL_MODEL": "best_val"})
    assert "coefficients" in atprompt.load(tmp_path / "run").model.state.head
