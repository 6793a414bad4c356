"""MODEL.INIT_WEIGHTS."""

import json
import shutil

import pytest
import torch
from miniatures import write_classes

from atprompt.config.tree import get
from atprompt.engine import leaks
from atprompt.engine.configure import merge
from atprompt.engine.resolve import resolve
from atprompt.runs.checkpoint import Checkpoint

INIT = "MODEL.INIT_WEIGHTS"


def saved(folder):
    return Checkpoint.read(folder / "model.safetensors")


@pytest.fixture
def start(train, tmp_path):
    """A run of no epochs from the model in run/, so that it saves the tensors that it started with."""

    def run(trainer, *flags, **more):
        settings = {INIT: tmp_path / "run", "OUTPUT_DIR": tmp_path / "next", "OPTIM.MAX_EPOCH": 0, "SEED": 2}
        return train(trainer, *flags, **settings | more)

    return run


def test_the_prompt_carries_over_to_other_data_and_another_method(train, start, tmp_path):
    train("ATPCoOp", **{"TRAINER.COOP.N_CTX": 3})
    log = start("ATPCoCoOp", **{"DATASET.NAME": "DescribableTextures"})  # whose recipe has other words and lengths
    first, second = saved(tmp_path / "run"), saved(tmp_path / "next")
    assert second.layout == first.layout
    assert all(torch.equal(tensor, second.tensors[name]) for name, tensor in first.tensors.items())
    assert "start afresh: meta_net.linear1.bias" in log


@pytest.mark.parametrize("classes", ["base", "new"])
def test_a_head_carries_over_only_to_its_own_classes(train, start, tmp_path, classes):
    train("DePT")
    log = start("DePT", **{"DATASET.SUBSAMPLE_CLASSES": classes})  # as many classes either way
    first, second = saved(tmp_path / "run").tensors, saved(tmp_path / "next").tensors
    fresh = {name for name in first if not torch.equal(first[name], second[name])}
    assert fresh == (set() if classes == "base" else {"head.bias", "head.weight"})
    assert ("depend on the classes, and start afresh: head.bias, head.weight" in log) == (classes == "new")


def test_what_does_not_fit_is_refused(train, start, teacher, tmp_path):
    train("CoCoOp")
    start("CoOp", fails="meta_net.linear1.bias is (2,) there and absent here")
    start("CoCoOp", **{"TRAINER.COCOOP.N_CTX": 2, "TRAINER.COCOOP.CTX_INIT": "a photo"}, fails="does not fit")
    start("CoCoOp", **{"MODEL.BACKBONE.NAME": teacher}, fails="other weights")
    start("CoCoOp", "--retrain", OUTPUT_DIR=tmp_path / "run", fails="this run's own model")
    assert not (tmp_path / "next").exists()


def test_the_initial_model_is_part_of_a_runs_identity(train, start, cli, tmp_path):
    train("CoOp", **{"DATASET.SUBSAMPLE_CLASSES": "all"})
    start("CoOp")
    assert (
        "3 of the 3 novel classes" in json.loads((tmp_path / "next/results.json").read_text())["notes"]["initial model"]
    )
    assert "finished already" in cli("train", "--config-file", tmp_path / "next/config.yaml")
    train("CoOp", "--retrain", SEED=5, **{"DATASET.SUBSAMPLE_CLASSES": "all"})
    start("CoOp", fails="not the same initial model")
    shutil.rmtree(tmp_path / "run")
    start("CoOp", "--eval-only", "--model-dir", tmp_path / "next", OUTPUT_DIR=tmp_path / "test")


def test_the_initial_models_images_count_as_trained_on(train, start, tmp_path):
    for root, train_from, test_from in [("first", 0, 20), ("second", 10, 2)]:
        write_classes(tmp_path / root / "train", ["cat", "dog"], 4, train_from)
        write_classes(tmp_path / root / "test", ["cat", "dog"], 5, test_from)
    own = {"DATASET.NAME": "ImageFolder", "DATASET.SUBSAMPLE_CLASSES": "all"}
    train("CoOp", **own, **{"DATASET.ROOT": tmp_path / "first"})
    assert "Left out 4 test images" in start("CoOp", **own, **{"DATASET.ROOT": tmp_path / "second"})
    assert json.loads((tmp_path / "next/results.json").read_text())["total"] == 6
    learnt = leaks.digests_of(map(str, tmp_path.glob("*/train/*/*.jpg")))
    assert leaks.as_set(saved(tmp_path / "next").image_digests) == leaks.as_set(learnt)


def test_a_releases_command_starts_from_a_releases_checkpoint(train, start, mini, tmp_path):
    context = torch.randn(5, 64)
    torch.save({"state_dict": {"ctx": context}, "epoch": 7}, tmp_path / "model.pth.tar-7")
    start("CoOp", "--defaults", "release", **{INIT: tmp_path / "model.pth.tar-7", "TRAINER.COOP.N_CTX": 5}, **RELEASE)
    assert torch.equal(saved(tmp_path / "next").tensors["prompt.blocks.ctx"], context)


RELEASE = {"INPUT.TRANSFORMS": "random_resized_crop,normalize"}


@pytest.mark.parametrize(
    ("trainer", "key", "first", "usual"),
    [("CLIPLoRA", "TRAINER.CLIPLORA.STEPS_PER_SHOT", -1, 500), ("PromptSRC", "TRAINER.PROMPTSRC.GPA_MEAN", 1, 15)],
)
def test_the_schedule_starts_anew(train, settings_for, tmp_path, trainer, key, first, usual):
    train(trainer, **{key: first, "OPTIM.MAX_EPOCH": 1})
    later = {INIT: str(tmp_path / "run"), "OUTPUT_DIR": str(tmp_path / "next"), "OPTIM.MAX_EPOCH": -1}
    assert get(resolve(merge([settings_for(trainer, **later)])), key) == usual
