"""What released versions stored opens whole: their models, their finished runs and their interrupted ones."""

import json
import zipfile
from pathlib import Path

import pytest
import recorded
import torch
from miniatures import pairs
from safetensors.torch import load_file

import atprompt
from atprompt.runs.checkpoint import Checkpoint

ARCHIVE = Path(__file__).with_name("format-1.zip")
with zipfile.ZipFile(ARCHIVE) as archive:
    TRAINERS = list(json.loads(archive.read("settings.json")))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The recorded folders, moved here. Only their text files say where the inputs lie now."""
    root = tmp_path_factory.mktemp("recorded")
    recorded.write_inputs(root)
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(root)
    for file in [*root.rglob("*.json"), *root.rglob("*.yaml")]:
        file.write_text(file.read_text(encoding="utf-8").replace(recorded.RECORDED_AT, str(root)), encoding="utf-8")
    return root


def command(stored, trainer, folder):
    settings = json.loads((stored / "settings.json").read_text())[trainer]
    return ["train", "--output-dir", stored / folder / trainer, *pairs(settings)]


def assert_recorded_logits(stored, classifier, name, class_lists):
    logits = load_file(stored / "logits.safetensors")
    for kind, classes in class_lists.items():
        torch.testing.assert_close(
            classifier.logits(recorded.IMAGES, classes), logits[f"{name}/{kind}"], atol=2e-4, rtol=1e-5
        )


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_model_keeps_its_logits(stored, trainer, tmp_path):
    checkpoint = Checkpoint.read(stored / "finished" / trainer / "model.safetensors")
    for key, value in checkpoint.settings.items():
        if key.endswith("BACKBONE"):
            checkpoint.settings[key] = value.replace(recorded.RECORDED_AT, str(stored))
    checkpoint.save(tmp_path / "model.safetensors")
    opened = [tmp_path] if "KD" in trainer else [tmp_path, stored / "finished" / trainer]
    for folder in opened:
        classifier = atprompt.load(folder, "fp32", backbone=stored / "clip")
        assert_recorded_logits(stored, classifier, trainer, recorded.CLASS_LISTS)


def test_the_model_of_fit_keeps_its_logits(stored):
    class_lists = {"trained": None, "unseen": ["lynx", "tabby cat"], "mixed": ["lynx", "class 2", "class 0"]}
    assert_recorded_logits(stored, atprompt.load(stored / "fit", "fp32", backbone=stored / "clip"), "fit", class_lists)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_finished_run_stays_finished(cli, stored, trainer):
    assert "finished already" in cli(*command(stored, trainer, "finished"))
    assert "finished already" in cli("train", "--config-file", stored / "finished" / trainer / "config.yaml")


def test_atpblends_config_trains_again_unless_its_head_weight_was_chosen(cli, stored, tmp_path):
    config, chosen = stored / "finished/ATPBlend/config.yaml", tmp_path / "chosen.yaml"
    assert "Finish training" in cli("train", "--config-file", config, "--output-dir", tmp_path / "again")
    chosen.write_text(config.read_text().replace("HEAD_WEIGHT: 0.5", "HEAD_WEIGHT: 0.2"))
    cli("train", "--config-file", chosen, "--output-dir", tmp_path / "other", fails="chooses its own weight")


@pytest.mark.parametrize("trainer", [name for name in TRAINERS if "Zeroshot" not in name])
def test_a_stopped_run_resumes_to_the_same_weights(cli, stored, trainer):
    assert "Resuming from epoch 2" in cli(*command(stored, trainer, "stopped"))
    resumed, whole = (Checkpoint.read(stored / run / trainer / "model.safetensors") for run in ("stopped", "finished"))
    trained = {name: tensor for name, tensor in whole.tensors.items() if not name.startswith("head_")}  # ATPBlend's
    torch.testing.assert_close(resumed.tensors, trained, atol=2e-4, rtol=1e-3)


def test_a_run_on_own_images_stays_finished(cli, stored):
    assert "finished already" in cli("train", "--config-file", stored / "own/config.yaml")


def test_a_sweep_is_reported_and_its_runs_stay_finished(cli, stored):
    report = cli("report", stored / "sweep")
    results = [json.loads(file.read_text()) for file in (stored / "sweep").rglob("results.json")]
    assert len(results) == 4 and all(f"{each['accuracy']:.2f}" in report for each in results)
    for config in (stored / "sweep/base2new/train_base").rglob("config.yaml"):
        assert "finished already" in cli("train", "--config-file", config)
    (test,) = (stored / "sweep/base2new/test_new").rglob("ATPCoOp*/seed1")
    trained = str(test).replace("test_new", "train_base")
    assert "finished already" in cli(
        "train", "--config-file", test / "config.yaml", "--eval-only", "--model-dir", trained
    )
