"""What results.json says besides the accuracy: mixed accuracy, each class's counts, and the training's effort."""

import json
import re
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from miniatures import NAMES

import atprompt
from atprompt.engine import trainer as engine
from atprompt.engine.checks import check_training
from atprompt.engine.configure import editable
from atprompt.errors import UserError
from atprompt.runs.checkpoint import Checkpoint


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", ["CoOp", "ATPCoCoOp", "DePT", "MaPLe", "Blend"])
def test_mixed_accuracy_is_that_of_one_label_set(name, train, build, tmp_path):
    train(name)
    new = {"OUTPUT_DIR": tmp_path / "new", "DATASET.SUBSAMPLE_CLASSES": "new"}
    log = train(name, "--eval-only", "--model-dir", tmp_path / "run", **new)

    items = build(name, **{"DATASET.SUBSAMPLE_CLASSES": "all"}).dataset.test
    truth = torch.tensor([item.label for item in items])
    right = atprompt.load(tmp_path / "run").logits([item.impath for item in items], NAMES).argmax(1) == truth
    base, novel = results(tmp_path / "run"), results(tmp_path / "new")
    assert base["mixed_accuracy"] == pytest.approx(100 * right[truth < 3].float().mean().item())
    assert novel["mixed_accuracy"] == pytest.approx(100 * right[truth >= 3].float().mean().item())
    assert float(re.findall(r"\* accuracy: ([\d.]+)%", log)[-1]) == pytest.approx(novel["accuracy"], abs=0.05)


def test_no_mixed_accuracy_where_there_is_none_to_be_had(train, tmp_path):
    assert "No mixed accuracy" in train("CoOp", **{"TRAINER.COOP.CSC": True})
    train("CoOp", OUTPUT_DIR=tmp_path / "all", **{"DATASET.SUBSAMPLE_CLASSES": "all"})
    assert not any("mixed_accuracy" in results(tmp_path / folder) for folder in ("run", "all"))


def test_each_class_is_counted_beside_zero_shot(train, tmp_path):
    train("CoOp")
    train("ZeroshotCLIP", OUTPUT_DIR=tmp_path / "plain")
    found = results(tmp_path / "run")
    counts = found["by_class"]
    assert (counts["names"], counts["total"]) == (NAMES[:3], [3, 3, 3])
    assert 100 * sum(counts["correct"]) / 9 == pytest.approx(found["accuracy"])
    assert counts["zero_shot"] == results(tmp_path / "plain")["by_class"]["correct"]


@pytest.mark.parametrize("recorded", [True, False])
def test_time_adds_up_over_resumes(recorded, build, monkeypatch, tmp_path):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(stop_at=None):
        trainer = build("CoOp", **{"OPTIM.MAX_EPOCH": 4, "TRAINER.COOP.N_CTX": 2, "OPTIM.LR": 0.01})
        run_epoch, calls = trainer.run_epoch, count()

        def slow_epoch():
            clock.now += 100
            if next(calls) == stop_at:
                raise KeyboardInterrupt
            run_epoch()

        trainer.run_epoch = slow_epoch
        trainer.train()
        return trainer

    with pytest.raises(KeyboardInterrupt):
        run(stop_at=3)
    if not recorded:  # as an earlier version left it
        last = Checkpoint.read(tmp_path / "run/checkpoints/last.safetensors")
        del last.training["seconds"]
        last.save(tmp_path / "run/checkpoints/last.safetensors")
    clock.now += 10_000
    trainer = run()
    trainer.test()
    found = results(tmp_path / "run")
    assert found["seconds"] == (400 if recorded else None)
    assert (found["epochs"], found["batch_size"], found["learning_rate"]) == (4, 12, 0.01)
    assert found["trained_parameters"] == 2 * trainer.clip.text.width


def test_nothing_trains_in_int8(build):
    trainer = build("CoOp")
    cfg = editable(trainer.cfg)
    cfg.TRAINER.COOP.PREC = "int8"
    with pytest.raises(UserError, match="PREC int8 is only for"):
        check_training(cfg, trainer.data, None)
