"""What a run writes, and how it survives."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from miniatures import pairs, picture
from PIL import ExifTags, Image
from sklearn.metrics import f1_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import atprompt
from atprompt import host
from atprompt.runs.checkpoint import Checkpoint


def weights(folder):
    return Checkpoint.read(folder / "model.safetensors").tensors


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_runs_files(train, build, tmp_path):
    train("ATPCoOp", **{"TEST.PER_CLASS_RESULT": True})
    run = tmp_path / "run"
    results, log = json.loads((run / "results.json").read_text()), (run / "log.txt").read_text()
    assert log.startswith("Host: ") and "\r" not in log
    assert re.search(
        rf"\nFinish training\n.*\n=> result\n\* total: 9\n.*\n\* accuracy: {results['accuracy']:.1f}0?%", log
    )
    items = build("ATPCoOp").dataset.test
    truth, guesses = (
        [item.label for item in items],
        atprompt.load(run).logits([item.impath for item in items]).argmax(1),
    )
    assert results["accuracy"] == pytest.approx(100 * (guesses == torch.tensor(truth)).float().mean().item())
    assert results["macro_f1"] == pytest.approx(100 * f1_score(truth, guesses, average="macro"))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert {"train/loss", "train/acc", "train/lr", "test/accuracy"} <= set(events.Tags()["scalars"])

    before = contents(run)
    assert "finished already" in train("ATPCoOp", **{"TEST.PER_CLASS_RESULT": True})
    assert contents(run) == before


def test_the_saved_config_repeats_an_unseeded_run(train, cli, tmp_path):
    train("ATPCoOp", SEED=-1)
    assert "finished already" in train("ATPCoOp", SEED=-1)
    cli("train", "--config-file", tmp_path / "run/config.yaml", "--output-dir", tmp_path / "twin")
    torch.testing.assert_close(weights(tmp_path / "twin"), weights(tmp_path / "run"), atol=0, rtol=0)


def test_a_different_run_is_refused_untouched(train, data, tmp_path):
    train("CoOp")
    before = contents(tmp_path / "run")
    train("CoOp", SEED=2, fails="SEED is 1 there and 2 here")
    train("ATPCoOp", fails="holds a different run")
    train("CoOp", "--eval-only", "--model-dir", tmp_path / "run", fails="not the same model")
    shutil.copytree(data / "eurosat", tmp_path / "eurosat")
    assert "finished already" in train("CoOp", **{"DATASET.ROOT": tmp_path})
    for index in range(2):
        shutil.copy(tmp_path / "eurosat/2750/5/0.jpg", tmp_path / f"eurosat/2750/0/{index}.jpg")
    train("CoOp", **{"DATASET.ROOT": tmp_path}, fails="not the same training data")
    assert contents(tmp_path / "run") == before
    (tmp_path / "log.txt").write_text("CoOp's own")
    train("CoOp", OUTPUT_DIR=tmp_path, fails="another program")


def test_two_processes_cannot_share_a_folder(build, train):
    first = build("CoOp")
    first.claim()
    train("CoOp", fails="Another process")


def test_evaluation(train, teacher, tmp_path):
    model = ["--eval-only", "--model-dir", tmp_path / "run"]
    elsewhere = {"OUTPUT_DIR": tmp_path / "test", "DATASET.NAME": "UCF101", "DATASET.SUBSAMPLE_CLASSES": "all"}
    train("ATPCoOp", "--eval-only", fails="--model-dir")
    train("ATPCoOp", *model, **elsewhere, fails="There is no model")
    train("ATPCoOp", **{"TRAINER.COOP.N_CTX": 3})
    train("CoOp", *model, **elsewhere, fails="was trained by ATPCoOp")
    train("ATPCoOp", *model, **elsewhere, **{"TRAINER.COOP.N_CTX": 2}, fails="has TRAINER.COOP.N_CTX 3, not 2")
    train("ATPCoOp", *model, **elsewhere, **{"MODEL.BACKBONE.NAME": teacher}, fails="weights of")
    train("ATPCoOp", *model, "--load-epoch", 1, **elsewhere, fails="was not kept")
    assert not (tmp_path / "test").exists()
    train("ATPCoOp", *model, "--load-epoch", 2, **elsewhere, **{"MODEL.BACKBONE.NAME": "auto"})
    results = json.loads((tmp_path / "test/results.json").read_text())
    assert (results["attributes"], results["total"]) == (["habitat"], 18)  # the source's words, all of the target
    assert "* accuracy" in train("ZeroshotCLIP", "--eval-only", OUTPUT_DIR=tmp_path / "zero")


def test_best_val_deploys_the_best_epoch(train, tmp_path):
    out = train("CoOp", **{"TEST.FINAL_MODEL": "best_val", "OPTIM.MAX_EPOCH": 6, "OPTIM.LR": 0.05})
    accuracies = [float(value) for value in re.findall(r"\* accuracy: (.*)%", out)][:6]
    assert Checkpoint.read(tmp_path / "run/model.safetensors").epoch == 1 + accuracies.index(max(accuracies))


DIE_WHILE_SAVING = """
import os, signal, sys
from pathlib import Path
from atprompt.cli import main
replace, saves = Path.replace, []
def dying(self, target):
    if target.name == "last.safetensors" and (saves.append(1) or len(saves) == 3):
        self.write_bytes(self.read_bytes()[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
Path.replace = dying
main(sys.argv[1:])
"""


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_kill_during_a_checkpoint_write(train, settings_for, tmp_path, optimizer):
    settings = {"OPTIM.MAX_EPOCH": 5, "TRAIN.CHECKPOINT_FREQ": 1, "OPTIM.NAME": optimizer}
    command = [sys.executable, "-c", DIE_WHILE_SAVING, "train", *pairs(settings_for("ATPCoOp", **settings))]
    cold = os.environ | {"ATPROMPT_CACHE": str(tmp_path / "other store")}
    assert subprocess.run(command, env=cold, capture_output=True).returncode == -signal.SIGKILL
    assert not (tmp_path / "run/results.json").exists()
    train("ATPCoOp", "--resume", tmp_path / "run", **settings, OUTPUT_DIR=tmp_path / "moved")
    assert "Resuming from epoch 2" in train("ATPCoOp", **settings)
    train("ATPCoOp", **settings, OUTPUT_DIR=tmp_path / "whole")
    for run in ("run", "moved"):
        torch.testing.assert_close(weights(tmp_path / run), weights(tmp_path / "whole"), atol=0, rtol=0)
    assert not list(tmp_path.glob("run/**/*.partial"))


def test_a_full_disk_keeps_the_last_checkpoint(train, tmp_path, monkeypatch):
    sync, last = os.fsync, tmp_path / "run/checkpoints/last.safetensors"

    def full(descriptor):
        if last.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    train("CoOp", fails=f"No space left on device: '{last}'")
    monkeypatch.undo()
    assert "Resuming from epoch 1" in train("CoOp")


def test_a_loss_that_is_not_finite_stops_the_run(train, tmp_path):
    train("CoOp", **{"OPTIM.LR": 1e38, "OPTIM.MAX_EPOCH": 5}, fails="not finite")
    assert all(
        t.isfinite().all() for t in Checkpoint.read(tmp_path / "run/checkpoints/last.safetensors").tensors.values()
    )
    assert not (tmp_path / "run/results.json").exists()


def test_bad_images_are_named(train, data, tmp_path):
    shutil.copytree(data / "eurosat", tmp_path / "eurosat")
    settings, image = {"DATASET.ROOT": tmp_path, "DATASET.NUM_SHOTS": -1}, tmp_path / "eurosat/2750/1/3.jpg"
    image.write_bytes(image.read_bytes()[:700])
    train("CoOp", **settings, fails=f"Cannot read the image {image}")
    shutil.copy(image.with_name("4.jpg"), image)
    train("CoOp", **settings)
    (tmp_path / "eurosat/2750/2/9.jpg").unlink()
    train("CoOp", **settings, OUTPUT_DIR=tmp_path / "other", fails="2750/2/9.jpg")
    assert not (tmp_path / "other").exists()


def test_a_damaged_model_is_refused(train, tmp_path):
    train("CoOp")
    file = tmp_path / "run/model.safetensors"
    good = file.read_bytes()
    for bad in (good[:-20], good[:-1] + bytes([good[-1] ^ 1]), good.replace(b'format\\": 2', b'format\\": 9')):
        file.write_bytes(bad)
        with pytest.raises(atprompt.UserError, match=r"damaged|Upgrade"):
            atprompt.load(tmp_path / "run")


JITTER = {"INPUT.TRANSFORMS": "[random_resized_crop, colorjitter, normalize]", "DATALOADER.NUM_WORKERS": 0}
needs_dassl = pytest.mark.skipif(not host.IS_DASSL, reason="give a checkout of Dassl on PYTHONPATH to test on it")


@pytest.mark.skipif(host.IS_DASSL, reason="Dassl has every transform")
def test_the_builtin_host_refuses_other_transforms(train):
    train("ATPCoOp", **JITTER, fails="the transform colorjitter")


@needs_dassl
def test_other_transforms_go_through_dassl(train, tmp_path):
    for run in ("a", "b"):
        assert "through Dassl's loaders" in train("PromptSRC", **JITTER, OUTPUT_DIR=tmp_path / run)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)


@needs_dassl
def test_dassls_workers_do_not_run_the_users_script_again(settings_for, tmp_path):
    words = ["train", *map(str, pairs(settings_for("CoOp", **JITTER | {"DATALOADER.NUM_WORKERS": 2})))]
    (tmp_path / "script.py").write_text(f"from atprompt.cli import main\nprint('started')\nmain({words})\n")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("started") == 1, done.stderr


@needs_dassl
def test_dassls_loaders_read_a_users_photos_upright(build, tmp_path):
    def pixels(name, turn, orientation):
        for label in range(2):
            (folder := tmp_path / name / f"class{label}").mkdir(parents=True)
            (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
            for index in range(2):
                picture(label, index).rotate(turn, expand=True).save(folder / f"{index}.png", exif=exif)
        own = {"DATASET.NAME": "ImageFolder", "DATASET.ROOT": tmp_path / name, "DATASET.SUBSAMPLE_CLASSES": "all"}
        loaders = {"INPUT.TRANSFORMS": "[center_crop, normalize]", "DATALOADER.NUM_WORKERS": 0}
        return torch.cat([chunk.tensor for chunk in build("CoOp", **own, **loaders).feeds["train"].epoch(0, 2)])

    torch.testing.assert_close(pixels("upright", 0, 1), pixels("turned", 90, 6), atol=0, rtol=0)


@needs_dassl
def test_both_hosts_train_the_same_weights(build, settings_for, tmp_path):
    import dassl.engine

    trainer = build("ATPCoOp")
    assert isinstance(trainer, dassl.engine.TrainerX)
    trainer.train()
    command = [
        sys.executable,
        "-m",
        "atprompt",
        "train",
        *pairs(settings_for("ATPCoOp", OUTPUT_DIR=tmp_path / "builtin")),
    ]
    assert subprocess.check_output(command, env=os.environ | {"ATPROMPT_HOST": "builtin"}).startswith(b"Host: builtin")
    torch.testing.assert_close(weights(tmp_path / "builtin"), weights(tmp_path / "run"), atol=0, rtol=0)
