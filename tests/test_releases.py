"""Checkpoints of the authors' code: the real ones where they are at hand, and miniatures in their formats."""

import json
import re
import shutil
import tarfile

import plain
import pytest
import torch
from miniatures import picture

import atprompt
from atprompt.images.views import ImageSet

# The release's name of each tensor, and ours. A number is the block, of which we keep one stack.
OURS = {
    "ctx": "prompt.blocks.ctx",
    "ctx_att1": "prompt.blocks.att1",
    r"compound_prompts_text\.(\d)": "prompt.deep.ctx",
    r"proj\.(weight|bias)": r"coupling_\1",
    r"compound_prompt_projections\.\d\.(weight|bias)": r"coupling_\1",
    r"film_lp_img\.(.*)": r"image_map.\1",
    r"film_lp_text\.(.*)": r"text_map.\1",
    r"linear_probe_proj\.(.*)": r"head.\1",
    r"(meta_net\..*)": r"\1",
}


def gradient(model, theirs):
    theirs = theirs.removeprefix("prompt_learner.")
    (name,) = (found.expand(ours) for pattern, ours in OURS.items() if (found := re.fullmatch(pattern, theirs)))
    grad = model.get_parameter(name).grad
    if block := re.search(r"compound.*\.(\d)", theirs):
        return grad[int(block[1]) + ("coupling" in name)]
    return grad[0] if "coupling" in name else grad


@pytest.fixture(scope="module")
def eurosat(shared, tmp_path_factory):
    expected = json.loads((shared / "reference/checkpoints/CoOp_ATP/expected.json").read_text())
    wanted, folder = tuple(expected["base"]["images"] + expected["new"]["images"]), tmp_path_factory.mktemp("eurosat")
    with tarfile.open(shared / "data/eurosat.tar.xz") as archive:
        archive.extractall(folder, (member for member in archive if member.name.endswith(wanted)), filter="data")
    return folder / "eurosat/2750"


@pytest.mark.filterwarnings("ignore:.*Assuming")
@pytest.mark.parametrize("name", ["CoOp_ATP", "CoCoOp_ATP", "MaPLe_ATP", "DePT_ATP", "AAPL"])
def test_the_authors_checkpoints(shared, eurosat, name):
    folder = shared / "reference/checkpoints" / name
    expected, classifier = json.loads((folder / "expected.json").read_text()), atprompt.load(folder, precision="fp32")
    for half in (expected["base"], expected["new"]):
        logits = classifier.logits([eurosat / image for image in half["images"]], half["classes"])
        torch.testing.assert_close(logits, torch.tensor(half["logits"]), atol=0.01, rtol=0)
    if name == "AAPL":
        return
    assert classifier.attributes == ["habitat"]
    assert classifier.classes == [name.lower() for name in expected["base"]["classes"]]
    model, step = classifier.model, expected["train_step"]
    pixels = (
        ImageSet([eurosat / image for image in step["images"]], model.clip.device).centred().pixels(model.preprocess)
    )
    images = pixels if model.prompts_images else model.encode(pixels)
    loss = model.losses({"images": images, "labels": torch.tensor(step["labels"])})["loss"]
    loss.backward()
    assert loss.item() == pytest.approx(step["loss"], rel=1e-3)
    for key, norm in step["grad_norm"].items():
        assert gradient(model, key).norm().item() == pytest.approx(norm, rel=1e-3)
        assert plain.gap(gradient(model, key).flatten()[:8], torch.tensor(step["grad_first8"][key])) < 1e-3


NAMES, IMAGES = ["sea or lake", "f/a-18", "2012 audi"], [picture(0, 0), picture(1, 1)]


@pytest.fixture
def release(mini, tmp_path):
    """Write a state as a release does, with a live optimiser and a log."""
    clip = plain.clip(mini)

    def write(state, sentence=None, suffix_from=0, middles=(), log="", **more):
        if sentence:
            embedded = clip.token_embedding(plain.TOKENIZER([sentence.format(name) for name in NAMES])).half()
            state = state | {"token_prefix": embedded[:, :1], "token_suffix": embedded[:, suffix_from:]}
            state |= {f"token_middle{k + 1}": embedded[:, at : at + 1] for k, at in enumerate(middles)}
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(torch.optim.SGD([torch.zeros(1)], 0.1), 5)
        (folder := tmp_path / "theirs/prompt_learner").mkdir(parents=True, exist_ok=True)
        torch.save(
            {"state_dict": state, "epoch": 10, "scheduler": {"successor": scheduler}, **more},
            folder / "model.pth.tar-10",
        )
        config = (
            f"DATASET:\n  NAME: EuroSAT\n  SOURCE_DOMAINS: ()\nMODEL:\n  BACKBONE:\n    NAME: {mini}\nRESUME: \n{log}"
        )
        (folder.parent / "log.txt").write_text(
            f"************\n** Config **\n************\n{config}Collecting env info ...\n"
        )
        return folder.parent

    return write


def assert_logits(classifier, clip, text, visual=None):
    pixels = ImageSet(IMAGES, torch.device("cpu")).centred().pixels(classifier.model.preprocess)
    images = clip.encode_image(pixels) if visual is None else plain.image(clip, pixels, visual)
    assert plain.gap(classifier.logits(IMAGES), plain.logits(clip, images, text)) < 1e-4


def soft(*shape):
    return 0.02 * torch.randn(*shape, 64)


def test_coop_takes_its_class_position_from_the_caller_the_log_or_the_paper(release, mini, train):
    ctx, clip = soft(4), plain.clip(mini)
    folder = release({"ctx": ctx}, "X X X X {}.", 5, log="TRAINER:\n  COOP:\n    CLASS_TOKEN_POSITION: middle\n")
    classifier = atprompt.load(folder, "fp32")
    assert classifier.classes == NAMES
    assert_logits(classifier, clip, plain.texts(clip, [ctx[:2], "{}", ctx[2:], "."], NAMES))
    assert_logits(
        atprompt.load(folder, "fp32", class_position="front"), clip, plain.texts(clip, ["{}", ctx, "."], NAMES)
    )
    assert "[ctx×2] {} [ctx×2] ." in train("CoOp", "--eval-only", "--model-dir", folder, "--load-epoch", 10)
    (folder / "log.txt").unlink()
    with pytest.warns(UserWarning, match="Assuming TRAINER.COOP.CLASS_TOKEN_POSITION end"):
        atprompt.load(folder, backbone=mini)


def test_an_attribute_of_two_tokens_keeps_the_releases_layout(release, mini, tmp_path):
    a, b, ctx, clip = soft(2), soft(2), soft(2), plain.clip(mini)
    state = {"ctx": ctx, "ctx_att1": a, "ctx_att2": b, "ctx_att3": soft(2)}
    classifier = atprompt.load(release(state, "X X playfulness X X energy X X {}.", 9, [3, 6]), "fp32")
    assert classifier.model.describe_prompt() == "[att1×2] play [att2×2] x [ctx×2] x {}."
    text = plain.texts(clip, [a, plain.words(clip, "playfulness")[:1], b, "x", ctx, "x {}."], NAMES)
    classifier.save(tmp_path / "ours")
    for each in (classifier, atprompt.load(tmp_path / "ours", "fp32")):
        assert_logits(each, clip, text)


def test_maple_keeps_its_frozen_words(release, mini):
    ctx, deep, clip, layers = soft(2), soft(2), plain.clip(mini), [torch.nn.Linear(64, 64) for _ in range(2)]
    state = {"ctx": ctx, "compound_prompts_text.0": deep}
    for name, layer in zip(["proj", "compound_prompt_projections.0"], layers):
        state |= layer.state_dict(prefix=f"{name}.")
    classifier = atprompt.load(release(state, "a photo of a {}.", 3), "fp32")
    assert_logits(
        classifier, clip, plain.texts(clip, [ctx, "of a {}."], NAMES, [{0: deep}]), [layers[0](ctx), layers[1](deep)]
    )


def test_promptsrc_and_a_student_of_it(release, mini, tmp_path):
    ctx, deep, visual, clip = soft(4), soft(4), soft(2, 4), plain.clip(mini)
    vision = {
        "image_encoder.VPT": visual[0],
        "image_encoder.transformer.resblocks.1.VPT_shallow": visual[1],
        "image_encoder.proj": soft(3),
    }
    state = vision | {"prompt_learner.ctx": ctx, "text_encoder.transformer.resblocks.1.VPT_shallow": deep}
    teacher, text = release(state, "a photo of a {}.", 5), plain.texts(clip, [ctx, "{}."], NAMES, [{0: deep}])
    assert_logits(atprompt.load(teacher, "fp32"), clip, text, visual)

    teacher = teacher.rename(tmp_path / "teacher")
    head = torch.nn.Sequential(
        torch.nn.Conv2d(32, 32, 1), torch.nn.BatchNorm2d(32), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 1)
    ).eval()
    student = atprompt.load(release(vision | head.state_dict(prefix="VPT_image_trans.conv1.")), "fp32", teacher=teacher)
    pixels = ImageSet(IMAGES, torch.device("cpu")).centred().pixels(student.model.preprocess)
    theirs = plain.logits(clip, head(plain.image(clip, pixels, visual)[..., None, None]).flatten(1), text)
    assert plain.gap(student.logits(IMAGES, NAMES), theirs) < 1e-4


def test_missing_and_misshapen_tensors_are_errors(release, teacher):
    net = {
        f"meta_net.linear{k}.{kind}": t
        for k, sizes in [(1, (32, 2)), (2, (2, 64))]
        for kind, t in torch.nn.Linear(*sizes).state_dict().items()
    }
    assert atprompt.load(release({"learnable_attr": soft(4)} | net), classes=NAMES).classes == NAMES
    for state, message in [
        (net, "lacks the trained tensor ctx"),
        ({"ctx": soft(4), "meta_net.linear1.weight": soft(2)}, "lacks the trained tensor meta_net.linear1.bias"),
        ({"ctx": soft(4)} | net | {"meta_net.linear2.bias": torch.zeros(3)}, r"should be \(64,\), but is \(3,\)"),
        ({"ctx": soft(3)} | net, "do not fit its prompt"),
    ]:
        with pytest.raises(atprompt.UserError, match=message):
            atprompt.load(release(state, "X X X X {}.", 5))
    with pytest.raises(atprompt.UserError, match="was not trained on"):
        atprompt.load(release({"ctx": soft(4)} | net, "X X X X {}.", 5), backbone=teacher)


@pytest.mark.filterwarnings("ignore:.*Assuming")
def test_pickled_code_never_runs(release, tmp_path):
    class Call:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    assert atprompt.load(release({"ctx": soft(4)}, "X X X X {}.", 5, optimizer=Call())).classes == NAMES
    assert not (tmp_path / "ran").exists()


def test_a_file_of_another_epoch_is_refused(release):
    file = release({"ctx": soft(4)}, "X X X X {}.", 5) / "prompt_learner/model.pth.tar-10"
    with pytest.raises(atprompt.UserError, match="from epoch 10, not 5"):
        atprompt.load(file, epoch=5)
