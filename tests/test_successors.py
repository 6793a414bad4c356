"""MMRL++, CLIP-LoRA, 2SFS and the linear probe against their equations, computed the plain way."""

import copy
import json
import re
from functools import partial

import numpy as np
import plain
import pytest
import torch
from miniatures import NAMES, picture, small, write_classes, write_clip
from torch.nn import functional as F

import atprompt
from atprompt.backbones.backbone import Backbone
from atprompt.engine.configure import applicable
from atprompt.engine.declaration import TRAINERS
from atprompt.errors import UserError
from atprompt.runs.checkpoint import Checkpoint
from atprompt.trainers import linearprobe

LABELS, SATELLITE = torch.tensor([2, 0, 1, 1]), "a centered satellite photo of {}."
PHOTO, BATCH = "a photo of a {}.", "DATALOADER.TRAIN_X.BATCH_SIZE"


@pytest.fixture
def moved(build):
    """A model in fp32, moved away from its start so that no term vanishes."""

    def make(name, **settings):
        model = build(name, **{TRAINERS[name].method.key("PREC"): "fp32"}, **settings).model
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return model

    return make


def plain_mmrl(model, clip, pixels, names, sentence):
    """u, v and t. In the `sentence`, each X is a soft token."""

    def tokens(aligner):
        maps = aligner.weight + aligner.residual.a @ aligner.residual.b
        return torch.stack([F.linear(model.space, weight, bias) for weight, bias in zip(maps, aligner.bias)])

    def with_soft_tokens(embedded):
        places = [1 + place for place, word in enumerate(sentence.split()) if word == "X"]
        for place, token in zip(places, (row for block in model.prompt.blocks.values() for row in block), strict=True):
            embedded[:, place] = token
        return embedded

    states = plain.image_with_inserted(clip, pixels, tokens(model.image_aligner), 1, 0.2)
    v = states[:, 1:6].mean(1) @ (clip.visual.proj + model.projection.a @ model.projection.b)
    t = plain.text_with_inserted(clip, sentence, names, tokens(model.text_aligner), 1, 0.2, with_soft_tokens)
    return states[:, 0] @ clip.visual.proj, v, t


@pytest.mark.parametrize(
    ("name", "settings", "sentence"),
    [
        ("MMRLpp", {}, SATELLITE),
        ("ATPMMRLpp", {}, "X X X X habitat X X X X {}."),
        ("ATPMMRLpp", {"TRAINER.ATPROMPT.WORDS": False}, "X X X X X X X X {}."),
    ],
)
def test_mmrlpp(moved, mini, name, settings, sentence):
    model = moved(name, **settings, **{"TRAINER.MMRLPP.REG_WEIGHT": 3})
    clip, pixels = plain.clip(mini), torch.randn(4, 3, 32, 32)
    u, v, t = plain_mmrl(model, clip, pixels, model.classes, sentence)
    by_class, by_tokens = plain.logits(clip, u, t), plain.logits(clip, v, t)
    pull = 2 - F.cosine_similarity(u, clip.encode_image(pixels)).mean()
    pull = pull - F.cosine_similarity(t, plain.sentences(clip, SATELLITE, model.classes)).mean()
    theirs = 0.7 * F.cross_entropy(by_class, LABELS) + 0.3 * F.cross_entropy(by_tokens, LABELS) + 3 * pull
    plain.assert_same_loss(model.losses({"images": pixels, "labels": LABELS})["loss"], theirs, model.parameters())

    images = model.encode(pixels)
    assert plain.gap(model.scorer(model.classes)(images), 0.7 * by_class + 0.3 * by_tokens) < 1e-4
    u, _, t = plain_mmrl(model, clip, pixels, NAMES[2:], sentence)
    assert plain.gap(model.scorer(NAMES[2:])(images), plain.logits(clip, u, t)) < 1e-4


def plain_logits(clip, pixels, names):
    return plain.logits(clip, clip.encode_image(pixels), plain.sentences(clip, PHOTO, names))


def test_clip_lora(moved, mini):
    model, clip, pixels = moved("CLIPLoRA"), copy.deepcopy(plain.clip(mini)), torch.randn(4, 3, 32, 32)
    for tower, factors in [(clip.visual, model.image_factors), (clip, model.text_factors)]:
        for block, down, up in zip(tower.transformer.resblocks, factors.down, factors.up, strict=True):
            plain.change_weights(block, low_rank=up @ down / 2**0.5)
    logits, batch = plain_logits(clip, pixels, model.classes), {"images": pixels, "labels": LABELS}
    plain.assert_same_loss(model.eval().losses(batch)["loss"], F.cross_entropy(logits, LABELS), model.parameters())

    # Training has dropout in both towers, and encodes the same sentences.
    tested = model.text(model.classes)
    model.train()
    assert not torch.equal(model.encode(pixels), model.encode(pixels))
    assert plain.gap(model.text(model.classes), tested) > 1e-3
    model.text_factors.dropout = 1e-12
    assert plain.gap(model.text(model.classes), tested) < 1e-5


def test_two_stage_trains_as_a_plain_loop_does(build, mini):
    """Eight steps over batches of 5, 5 and 2 images, with PyTorch's own optimiser and schedule."""
    settings = {"OPTIM.MAX_EPOCH": -1, "OPTIM.LR": 0.01, BATCH: 5, "DATASET.NUM_SHOTS": 4}
    settings |= {"TRAINER.TWOSTAGE.STEPS_PER_SHOT": 2, "TRAINER.TWOSTAGE.PREC": "fp32", "OPTIM.NAME": "sgd"}
    trainer, batches = build("TwoStage", **settings), []
    update = trainer.forward_backward
    trainer.forward_backward = lambda batch: batches.append(batch) or update(batch)
    trainer.train()
    assert [len(batch["labels"]) for batch in batches] == [5, 5, 2, 5, 5, 2, 5, 5]

    def descend(parameters, logits_of, batches):
        optimizer = torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches), eta_min=1e-6)
        for batch in batches:
            optimizer.zero_grad()
            F.cross_entropy(logits_of(batch["images"]), batch["labels"]).backward()
            optimizer.step()
            schedule.step()

    model, clip = trainer.model, copy.deepcopy(plain.clip(mini))
    norms = [tensor.requires_grad_() for name, tensor in clip.named_parameters() if re.search(r"\.ln_[12]", name)]
    descend(norms, lambda pixels: plain_logits(clip, pixels, model.classes), batches[:5])
    start = F.normalize(plain.sentences(clip, PHOTO, model.classes)).detach()
    classifier = start.clone().requires_grad_()
    descend([classifier], lambda pixels: plain.logits(clip, clip.encode_image(pixels), classifier), batches[5:])
    assert plain.gap(model.classifier - start, classifier - start) < 1e-3

    pixels, unseen = batches[0]["images"], plain.sentences(clip, PHOTO, ["lynx"])
    theirs = plain.logits(clip, clip.encode_image(pixels), torch.cat([classifier[2:], unseen, classifier[:1]]))
    assert plain.gap(model.scorer([NAMES[2], "lynx", NAMES[0]])(model.encode(pixels)), theirs) < 1e-4


def test_the_second_stage_resumes_exactly(build, tmp_path):
    settings = {"OPTIM.MAX_EPOCH": 4, "TRAIN.CHECKPOINT_FREQ": 3, BATCH: 5}  # it starts at step 7 of 12
    build("TwoStage", **settings).train()
    again = settings | {"OUTPUT_DIR": str(tmp_path / "again")}
    broken = build("TwoStage", **again)
    broken.before_epoch = lambda: 1 / (3 - broken.epoch)
    with pytest.raises(ZeroDivisionError):
        broken.train()
    resumed = build("TwoStage", **again)
    resumed.train()
    assert resumed.start_epoch == 3
    whole = Checkpoint.read(tmp_path / "run/model.safetensors").tensors
    torch.testing.assert_close(resumed.model.state_dict(), whole, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "per_shot"), [("CLIPLoRA", 500), ("TwoStage", 300)])
def test_steps_or_epochs(build, train, name, per_shot):
    key, automatic = TRAINERS[name].method.key("STEPS_PER_SHOT"), {"OPTIM.MAX_EPOCH": -1}
    assert build(name, **automatic).total_steps == 4 * per_shot
    assert build(name, **automatic, **{"DATASET.NUM_SHOTS": -1}).total_steps == 5 * per_shot
    assert build(name, **{"OPTIM.MAX_EPOCH": 0}).total_steps == 0
    assert build(name, **{"OPTIM.MAX_EPOCH": 2, BATCH: 5}).total_steps == 6
    train(name, **{key: 1}, fails="has no effect beside OPTIM.MAX_EPOCH")
    assert "epoch [2/2] batch [1/3]" in train(name, **automatic, **{key: 1, BATCH: 5})


@pytest.mark.parametrize(
    ("name", "count"), [("MMRLpp", 813_312), ("CLIPLoRA", 184_320), ("TwoStage", 61_440 + 3 * 512)]
)
def test_parameters_on_the_shapes_of_vit_b16(build, mini, name, count):
    trainer = build(name)
    clip, cfg = Backbone(mini, trainer.device, trainer.clip.precision), trainer.cfg.clone()
    cfg.defrost()
    cfg.TRAINER.MMRLPP.FIRST_BLOCK = 5
    for tower, width in [(clip.text, 512), (clip.image, 768)]:
        tower.depth, tower.width, tower.features = 12, width, 512
        tower.norms = partial(torch.ones, 12, 2, 2, width)
    clip.image.projection = torch.zeros(768, 512)
    model = trainer.method(clip, cfg, NAMES[:3], trainer.model.layout, False)
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def test_a_tower_that_cannot_carry_a_method_is_refused(train, tmp_path):
    resnet = write_clip(tmp_path / "resnet", vision={"image_size": 32, "layers": [1, 1, 1, 1], "width": 8})
    for name in ("MMRLpp", "CLIPLoRA", "TwoStage"):
        train(name, **{"MODEL.BACKBONE.NAME": resnet}, fails="is a ResNet")
    train("MMRLpp", **{"TRAINER.MMRLPP.FIRST_BLOCK": 3}, fails="has only 3 blocks")


@pytest.mark.parametrize("classes", [2, 4])
def test_the_regression_minimises_its_objective(classes):
    torch.manual_seed(0)
    features, labels = torch.randn(40, 6).double(), torch.arange(40) % classes
    fitted = linearprobe.regress(linearprobe.Examples(features.numpy(), labels.numpy()), 0.3)
    weight, bias = (torch.from_numpy(part).requires_grad_() for part in fitted)
    objective = 0.3 * F.cross_entropy(F.linear(features, weight, bias), labels, reduction="sum")
    (objective + weight.square().sum() / 2).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 0.01 * weight.abs().max()


def test_the_search_for_c():
    assert linearprobe.search(lambda exponent: -abs(exponent - 2.3)) == pytest.approx(2.3, abs=0.02)
    assert linearprobe.search(lambda exponent: 1.0) == 5  # the first of the grid, and then the lower end


def test_the_linear_probe(train, mini, tmp_path):
    train("LinearProbe")
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["accuracy"] == 100 and results["C"] > 0
    new = {"DATASET.SUBSAMPLE_CLASSES": "new", "OUTPUT_DIR": tmp_path / "new"}
    train("LinearProbe", "--eval-only", "--model-dir", tmp_path / "run", **new, fails="cannot score 'River'")

    photos = write_classes(tmp_path / "photos", ["cat", "dog"], 6)
    fitted = atprompt.fit(photos, trainer="LinearProbe", backbone=mini)
    images = [picture(label, 99) for label in (1, 0)]
    assert np.array_equal(fitted.logits(images).argmax(1), [1, 0])
    assert torch.equal(fitted.logits(images, ["dog", "cat"]), fitted.logits(images).flip(1))
    with pytest.raises(UserError, match="cannot score 'lynx'"):
        fitted.logits(images, ["cat", "lynx"])


@pytest.mark.parametrize("name", ["MMRLpp", "CLIPLoRA", "TwoStage"])
def test_transfer_to_a_dataset_without_training_images(train, tmp_path, name):
    every = {"DATASET.SUBSAMPLE_CLASSES": "all"}
    train(name, **every, **{"DATASET.NAME": "OxfordPets"})
    target = every | {"DATASET.NAME": "ImageNetV2", "OUTPUT_DIR": tmp_path / "target"}
    train(name, "--eval-only", "--model-dir", tmp_path / "run", **target)
    assert json.loads((tmp_path / "target/results.json").read_text())["prompt"] == PHOTO


@pytest.mark.parametrize("name", ["ATPMMRLpp", "CLIPLoRA", "TwoStage", "LinearProbe"])
def test_fit_and_export(cli, mini, teacher, tmp_path, name):
    pytest.importorskip("onnxruntime")
    photos = write_classes(tmp_path / "photos", ["cat", "dog"], 6)
    settings, epochs = applicable(name, small(teacher)), None if name == "LinearProbe" else 2
    atprompt.fit(photos, trainer=name, backbone=mini, epochs=epochs, settings=settings, output=tmp_path / "model")
    cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx")  # it checks the network against `predict`
    assert (tmp_path / "model.onnx").is_file()
    cli("export", tmp_path / "model", "-o", tmp_path / "weights.safetensors", fails="Export ONNX")


def test_a_sweep_with_shared_epochs(cli, mini, data, tmp_path):
    grid = ["--protocol", "fewshot", "--shots", 1, "--seeds", 1, "--datasets", "eurosat"]
    grid += ["--trainers", "CLIPLoRA", "TwoStage", "LinearProbe"]
    cli("sweep", *grid, "--root", data, "-o", tmp_path, "--backbone", mini, "OPTIM.MAX_EPOCH", 3)
    results = [json.loads(path.read_text()) for path in tmp_path.rglob("results.json")]
    assert {run["trainer"]: run.get("epochs") for run in results} == {"CLIPLoRA": 3, "TwoStage": 3, "LinearProbe": None}
