"""Each method and ablation against its equations, computed the plain way."""

import open_clip
import plain
import pytest
import torch
from torch.nn import functional as F

import atprompt
from atprompt.engine.declaration import TRAINERS
from atprompt.prompts.layout import describe
from atprompt.runs.checkpoint import Checkpoint

LABELS, TEMPLATE = torch.tensor([2, 0, 1, 1]), "a centered satellite photo of {}."
WORDS = {"TRAINER.ATPROMPT.ATTRIBUTES": ["color", "playfulness"]}


@pytest.fixture
def model_of(build):
    """A model in fp32, moved away from its start so that no term vanishes."""

    def make(name, **settings):
        group = TRAINERS[name].method.group()
        make.trainer = build(name, **{f"TRAINER.{group}.PREC": "fp32"}, **settings)
        torch.manual_seed(0)
        for parameter in make.trainer.model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)
        return make.trainer.model

    return make


def anchored(model):
    blocks = model.prompt.blocks
    return [blocks["att1"], "color", blocks["att2"], "playfulness", blocks["ctx"], "{}."]


@pytest.mark.parametrize(
    ("name", "settings", "sentence"),
    [
        ("CoOp", {}, "T {}."),
        ("CoOp", {"COOP.CLASS_TOKEN_POSITION": "front"}, "{} T ."),
        ("CoOp", {"COOP.CLASS_TOKEN_POSITION": "middle", "COOP.N_CTX": 5}, "T[:2] {} T[2:] ."),
        ("ATPCoOp", {}, "A color B playfulness T {}."),
        ("ATPCoOp", {"COOP.N_CTX": 7}, "A color B playfulness T {}."),
        ("ATPCoOp", {"COOP.CLASS_TOKEN_POSITION": "front"}, "T {} A color B playfulness ."),
        ("ATPCoOp", {"COOP.CLASS_TOKEN_POSITION": "middle"}, "A color T {} B playfulness ."),
        ("ATPCoOp", {"ATPROMPT.PLACEMENT": "adjacent_front"}, "color playfulness A B T {}."),
        ("ATPCoOp", {"ATPROMPT.PLACEMENT": "adjacent_middle"}, "A B[:1] color playfulness B[1:] T {}."),
        ("ATPCoOp", {"ATPROMPT.PLACEMENT": "adjacent_end"}, "A B T color playfulness {}."),
        ("ATPCoOp", {"ATPROMPT.PLACEMENT": "separate"}, "color A B T playfulness {}."),
        ("ATPCoOp", {"ATPROMPT.WORDS": False}, "A B T {}."),
        ("ATPCoOp", {"ATPROMPT.ATTRIBUTES": ["playfulness", "color"]}, "A playfulness B color T {}."),
    ],
)
def test_layouts(model_of, mini, name, settings, sentence):
    model = model_of(name, **(WORDS if "ATP" in name else {}) | {f"TRAINER.{k}": v for k, v in settings.items()})
    blocks = {letter: model.prompt.blocks.get(block) for letter, block in zip("ABT", ["att1", "att2", "ctx"])}
    pieces = [eval(word, blocks) if word[0] in "ABT" else word for word in sentence.split()]
    clip, images = plain.clip(mini), torch.randn(4, 32)
    theirs = F.cross_entropy(plain.logits(clip, images, plain.texts(clip, pieces, model.classes)), LABELS)
    plain.assert_same_loss(model.losses({"images": images, "labels": LABELS})["loss"], theirs, model.parameters())


def test_the_releases_layout_loses_part_of_a_long_attribute(build):
    settings = {"TRAINER.ATPROMPT.ATTRIBUTES": ["playfulness", "energy"], "TRAINER.ATPROMPT.PLACEMENT": "release"}
    assert build("ATPCoOp", **settings).model.describe_prompt() == "[att1×2] play [att2×2] x [ctx×2] x {}."


def test_initialisation(build, mini):
    blocks = build("ATPCoOp", **{"TRAINER.COOP.N_CTX": 30}).model.prompt.blocks
    assert blocks["att1"].std().item() == pytest.approx(0.01, rel=0.1)
    assert blocks["ctx"].std().item() == pytest.approx(0.02, rel=0.1)
    phrase = plain.words(plain.clip(mini), "a photo of a")
    blocks = build(
        "ATPCoOp", **{"TRAINER.COOP.CTX_INIT": "a_photo_of_a", "TRAINER.ATPROMPT.N_ATT": 2}
    ).model.prompt.blocks
    assert torch.equal(blocks["ctx"], phrase) and len(blocks["att1"]) == 2
    maple = build("MaPLe", **{"TRAINER.MAPLE.PROMPT_DEPTH": 3}).model
    assert describe(maple.layout) == "[ctx×2] of a {}." and torch.equal(maple.prompt.blocks["ctx"], phrase[:2])
    first, second, third = maple.coupling_weight
    assert torch.equal(second, third) and not torch.equal(first, second)


def test_class_specific_context(model_of, mini):
    model, clip = model_of("CoOp", **{"TRAINER.COOP.CSC": True}), plain.clip(mini)
    theirs = torch.stack(
        [plain.text(clip, [t, "{}."], name) for t, name in zip(model.prompt.blocks["ctx"], model.classes)]
    )
    assert plain.gap(model.prompt(model.classes[::-1]), theirs.flip(0)) < 1e-5
    with pytest.raises(atprompt.UserError, match="no tokens for 'lynx'"):
        model.scorer(["lynx"])


@pytest.mark.parametrize("dataset", ["EuroSAT", "ImageNet"])
def test_zero_shot_ensemble(model_of, mini, dataset):
    model = model_of("ZeroshotCLIP2", **{"DATASET.NAME": dataset})
    assert len(model.templates) == (7 if dataset == "ImageNet" else 8) and (TEMPLATE in model.templates) == (
        dataset == "EuroSAT"
    )
    mean = sum(F.normalize(plain.sentences(plain.clip(mini), t, model.classes)) for t in model.templates)
    assert plain.gap(model.text(model.classes), F.normalize(mean)) < 1e-5


def test_cocoop_shifts_only_the_class_tokens(model_of, mini):
    model, clip, images = model_of("ATPCoCoOp", **WORDS), plain.clip(mini), torch.randn(4, 32)
    rows = []
    for image in images:
        pieces = anchored(model)
        pieces[4] = pieces[4] + model.meta_net(image / image.norm())
        rows.append(plain.logits(clip, image[None], plain.texts(clip, pieces, model.classes)))
    assert plain.gap(model.scorer(model.classes)(images), torch.cat(rows)) < 1e-5
    ours = model.losses({"images": images, "labels": LABELS})["loss"]
    plain.assert_same_loss(ours, F.cross_entropy(torch.cat(rows), LABELS), model.parameters())


def test_kgcoop(model_of, mini):
    model, clip, images = model_of("ATPKgCoOp", **WORDS), plain.clip(mini), torch.randn(4, 32)
    text = plain.texts(clip, anchored(model), model.classes)
    cosine = F.cosine_similarity(text, plain.sentences(clip, TEMPLATE, model.classes))
    theirs = F.cross_entropy(plain.logits(clip, images, text), LABELS) + 8 * (1 - cosine.mean())
    plain.assert_same_loss(model.losses({"images": images, "labels": LABELS})["loss"], theirs, model.parameters())


@pytest.mark.parametrize("drop", ["none", "partial", "full"])
def test_maple_and_its_deep_ablations(model_of, mini, drop):
    model = model_of("ATPMaPLe", **WORDS, **{"TRAINER.ATPROMPT.DROP": drop, "TRAINER.MAPLE.PROMPT_DEPTH": 3})
    clip, pixels, deep = plain.clip(mini), torch.randn(4, 3, 32, 32), model.prompt.deep
    layers = [{4: deep["ctx"][j]} for j in range(2)]
    for j, layer in enumerate(layers):
        layer |= {0: deep["att1"][j], 2: deep["att2"][j]} if drop != "none" else {}
        layer |= {1: plain.words(clip, "color"), 3: plain.words(clip, "playfulness")} if drop == "full" else {}
    visual = list(map(F.linear, [model.prompt.blocks["ctx"], *deep["ctx"]], model.coupling_weight, model.coupling_bias))
    logits = plain.logits(
        clip, plain.image(clip, pixels, visual), plain.texts(clip, anchored(model), model.classes, layers)
    )
    ours = model.losses({"images": pixels, "labels": LABELS})["loss"]
    plain.assert_same_loss(ours, F.cross_entropy(logits, LABELS), model.parameters())


def test_maple_in_the_releases_placement_misplaces_deep_prompts_as_it_does(model_of, mini):
    settings = {
        "ATPROMPT.ATTRIBUTES": ["color", "shape"],
        "ATPROMPT.PLACEMENT": "release",
        "ATPROMPT.N_ATT": 4,
        "MAPLE.N_CTX": 2,
    }
    model = model_of("ATPMaPLe", **{f"TRAINER.{key}": value for key, value in settings.items()})
    a, b, t = model.prompt.blocks.values()
    pieces = [a, "color", b[:1], b[1:3], b[3:], "shape", t, "{}."]  # positions 7 and 8 are the fourth piece
    theirs = plain.texts(plain.clip(mini), pieces, model.classes, [{3: model.prompt.deep["ctx"][0]}])
    assert plain.gap(model.prompt(model.classes), theirs) < 1e-5


def test_dept(model_of, mini):
    model, clip, images = model_of("ATPDePT", **WORDS), plain.clip(mini), torch.randn(4, 32)
    text = plain.texts(clip, anchored(model), model.classes)
    logits = plain.logits(clip, images, text)
    by_image = model.head(images * model.image_map.scale + model.image_map.bias)
    by_text = model.head(text[LABELS] * model.text_map.scale + model.text_map.bias)
    theirs = 0.3 * F.cross_entropy(logits, LABELS) + 0.35 * (
        F.cross_entropy(by_image, LABELS) + F.cross_entropy(by_text, LABELS)
    )
    subset = [model.classes[2].upper(), model.classes[0]]
    assert plain.gap(model.scorer(subset)(images), (0.3 * logits + 0.7 * by_image)[:, [2, 0]]) < 1e-5
    assert plain.gap(model.scorer([*model.classes, "lynx"])(images)[:, :3], logits) < 1e-5
    plain.assert_same_loss(model.losses({"images": images, "labels": LABELS})["loss"], theirs, model.parameters())


def test_depts_head_learns_faster_but_warms_up_alike(build):
    trainer, rates = build("DePT"), []
    for trainer.epoch in (0, 1):
        trainer.before_epoch()
        rates += sorted(group.rate.item() for group in trainer.optimizers[0].groups)
    assert rates == pytest.approx([1e-5, 1e-5, 0.0035, 6.5 * 0.0035])


def test_promptsrc(model_of, mini):
    model, clip, pixels = model_of("ATPPromptSRC", **WORDS), plain.clip(mini), torch.randn(4, 3, 32, 32)
    u, u0 = F.normalize(plain.image(clip, pixels, model.visual)), F.normalize(clip.encode_image(pixels))
    t = F.normalize(plain.texts(clip, anchored(model), model.classes, [{4: model.prompt.deep["ctx"][0]}]))
    t0 = F.normalize(
        sum(plain.sentences(clip, make("{}"), model.classes) for make in open_clip.OPENAI_IMAGENET_TEMPLATES[:60])
    )
    z, z0 = plain.logits(clip, u, t), plain.logits(clip, u0, t0)
    theirs = F.cross_entropy(z, LABELS) + 25 * (t - t0).abs().mean() + 10 * (u - u0).abs().mean() + plain.kl(z0, z) / 12
    ours = model.losses({"images": pixels, "labels": LABELS, "frozen": clip.encode_image(pixels)})["loss"]
    plain.assert_same_loss(ours, theirs, model.parameters())


def test_promptsrc_ends_with_the_gaussian_average_of_its_epochs(build, tmp_path):
    settings = {"OPTIM.MAX_EPOCH": 3, "TRAIN.CHECKPOINT_FREQ": 1, "TRAINER.PROMPTSRC.GPA_MEAN": 2, "OPTIM.LR": 0.05}
    build("PromptSRC", **settings).train()
    epochs = [
        Checkpoint.read(tmp_path / f"run/checkpoints/{name}.safetensors").tensors
        for name in ("epoch-1", "epoch-2", "last")
    ]
    weights = torch.tensor([-0.5, 0, -0.5]).exp()
    expected = {key: sum(w * epoch[key] for w, epoch in zip(weights / weights.sum(), epochs)) for key in epochs[0]}
    torch.testing.assert_close(atprompt.load(tmp_path / "run", epoch=3).model.state_dict(), expected)


@pytest.mark.parametrize(("recipe", "classes"), [("release", 6), ("fitted", 1000)])
def test_promptkd(model_of, mini, teacher, recipe, classes):
    model = model_of("ATPPromptKD", **WORDS, **{"TRAINER.PROMPTKD.TEMPERATURE": 2, "TRAINER.PROMPTKD.RECIPE": recipe})
    trainer, small, large = model_of.trainer, plain.clip(mini), plain.clip(teacher)
    trainer.prepare()
    assert len({item.label for item in trainer.feeds["train"].items}) > 3  # novel classes too
    views = next(iter(trainer.feeds["train"].epoch(0, 8)))
    batch, master = trainer.inputs(views), model.teacher
    text = plain.texts(large, anchored(master), model.state.classes, [{4: master.prompt.deep["ctx"][0]}])
    target = plain.logits(large, plain.image(large, batch["images"], master.visual), text)
    first, norm, _, second = model.projector
    hidden = F.batch_norm(
        first(plain.image(small, batch["images"], model.visual)), None, None, norm.weight, norm.bias, True
    )
    theirs = 1000 * 4 * plain.kl(target / 2, plain.logits(small, second(hidden.relu()), text) / 2) / (8 * classes)
    assert "labels" not in batch
    # BatchNorm cancels the first bias, whose gradient is only rounding.
    plain.assert_same_loss(
        model.losses(batch)["loss"], theirs, [p for p in model.parameters() if p is not first.bias], 1e-3
    )


def test_promptkd_takes_a_teacher_that_agrees_with_its_settings(train, teacher, tmp_path):
    train("ATPPromptSRC", **{"MODEL.BACKBONE.NAME": teacher, "OUTPUT_DIR": tmp_path / "teacher"}, **WORDS)
    given = {"TRAINER.PROMPTKD.TEACHER": tmp_path / "teacher", "TRAINER.PROMPTKD.TEACHER_BACKBONE": "auto"}
    train("PromptKD", **given, fails="was trained by ATPPromptSRC")
    train("ATPPromptKD", **given, **{"TRAINER.ATPROMPT.ATTRIBUTES": "size"}, fails="not ['size']")
    assert "Training the teacher" not in train("ATPPromptKD", **given)
    (tmp_path / "teacher").rename(tmp_path / "gone")
    student = atprompt.load(tmp_path / "run")
    with torch.no_grad():  # a product that carries gradients may round otherwise
        assert torch.equal(student.model.text(["lynx"]), atprompt.load(tmp_path / "gone").model.text(["lynx"]))
    assert student.attributes == ["color", "playfulness"]
