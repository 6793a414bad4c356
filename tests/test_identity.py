"""A run never trusts stale work, and never replaces a file that it did not write."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from miniatures import picture, write_classes

from atprompt.backbones.vision import VisionTransformer
from atprompt.engine.method import Method
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.source import source_digest

METHOD = '''
from atprompt.cli import main
from atprompt.engine.method import Method
from atprompt.engine.trainer import Trainer
import penalties

SHARE = 1.0


def unrelated():
    return 1


class Penalised(Method):
    def losses(self, batch):
        """Before."""
        plain = super().losses(batch)["loss"]
        return {"loss": plain + SHARE * penalties.size(self.prompt.blocks["ctx"])}


class Mine(Trainer):
    method = Penalised


if __name__ == "__main__":
    main()
'''
PENALTIES = "def size(x):\n    return x.square().sum()\n"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_edited_loss_is_refused_with_two_ways_on(data, mini, tmp_path):
    def sweep(*flags):
        command = [
            sys.executable,
            "-B",
            "mine.py",
            "sweep",
            "--datasets",
            "eurosat",
            "--trainers",
            "Mine",
            "--seeds",
            "1",
        ]
        more = ["--root", data, "--backbone", mini, "--shots", "2", *flags, "OPTIM.MAX_EPOCH", "1"]
        return subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "penalties.py").write_text(PENALTIES)
    (tmp_path / "mine.py").write_text(METHOD)
    assert sweep().returncode == 0
    (run,) = tmp_path.glob("output/base2new/train_base/**/seed1")
    before = (run / "model.safetensors").read_bytes()

    (tmp_path / "mine.py").write_text(METHOD.replace("plain + SHARE", "plain + 50 * SHARE"))
    refused = sweep()
    assert refused.returncode == 1 and "Base" not in refused.stdout
    assert all(words in refused.stderr for words in ("not the same source code", "--retrain", "--keep-results"))
    assert sweep("--keep-results").stdout.count("finished already") == 2
    assert "finished already" not in sweep("--retrain").stdout
    assert (run / "replaced/1/model.safetensors").read_bytes() == before != (run / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("Before.", "After.", False),
        ("        plain =", "        # a comment\n\n        plain  =", False),
        ("return 1", "return 2", False),
        ("SHARE = 1.0", "SHARE = 2.0", True),
        ("square()", "abs()", True),  # in the other file
        ("plain + ", "plain - ", True),
    ],
)
def test_what_counts_as_a_methods_source(tmp_path, monkeypatch, old, new, counts):
    def digest(name, edit):
        (folder := tmp_path / name).mkdir()
        (folder / "penalties.py").write_text(edit(PENALTIES))
        (folder / "mine.py").write_text(edit(METHOD).replace("Mine(Trainer)", "Mine"))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "penalties", raising=False)
        monkeypatch.delitem(sys.modules, "mine", raising=False)
        return source_digest(__import__("mine").Penalised)

    assert (digest("before", str) != digest("after", lambda text: text.replace(old, new))) == counts


def test_changed_test_images_are_noticed_by_their_content(train, tmp_path):
    for split, first in [("train", 0), ("test", 10)]:
        for label, name in enumerate("ab"):
            (tmp_path / "own" / split / name).mkdir(parents=True)
            for index in range(3):
                picture(label, first + index).save(tmp_path / "own" / split / name / f"{index}.bmp")
    own = {"DATASET.NAME": "ImageFolder", "DATASET.ROOT": tmp_path / "own", "DATASET.SUBSAMPLE_CLASSES": "all"}
    train("CoOp", **own)
    picture(1, 50).save(tmp_path / "own/test/a/0.bmp")  # the same name and size
    train("CoOp", **own, fails="not the same test images")
    assert "finished already" in train("CoOp", "--keep-results", **own)
    train("CoOp", "--keep-results", **own, SEED=2, fails="SEED is 1 there")


def test_a_run_without_its_model_is_not_finished(train, tmp_path):
    train("CoOp")
    model = tmp_path / "run/model.safetensors"
    before = model.read_bytes()
    model.unlink()
    assert "finished already" not in train("CoOp")
    assert model.read_bytes() == before


def test_a_users_config_in_the_output_folder_is_kept(train, tmp_path):
    (tmp_path / "run").mkdir()
    (own := tmp_path / "run/config.yaml").write_text(text := "# mine\nOPTIM: {LR: 0.01}\n")
    (tmp_path / "run/.notes.partial").write_text("mine too")
    train("CoOp", "--config-file", own)
    train("CoOp", "--config-file", own, "--retrain", SEED=2)
    assert own.read_text() == text and (tmp_path / "run/.notes.partial").exists()
    assert "SEED: 2" in (tmp_path / "run/resolved-config.yaml").read_text()


@pytest.mark.parametrize("name", ["run.json", "results.json", "log.txt", "weights.png", "checkpoints/last.safetensors"])
def test_other_files_with_our_names_are_refused_untouched(train, tmp_path, name):
    (file := tmp_path / "run" / name).parent.mkdir(parents=True)
    file.write_text("[1]")
    train("CoOp", "--retrain", fails="another program wrote it")
    assert contents(tmp_path / "run") == {file: b"[1]"}


def test_a_failure_is_in_the_log(build, train, tmp_path, monkeypatch):
    monkeypatch.setattr(Method, "losses", lambda self, batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("CoOp")
    assert "ZeroDivisionError" in (log := (tmp_path / "run/log.txt").read_text()) and "Traceback" in log
    monkeypatch.undo()
    train("CoOp", **{"OPTIM.LR": 0.01})  # nothing was saved, so other settings lose nothing


def poison_gradients(monkeypatch, is_bad):
    losses, steps = Method.losses, iter(range(1000))

    def poisoned(self, batch):
        found = losses(self, batch)
        if is_bad(next(steps)):
            found["loss"].register_hook(lambda gradient: gradient * torch.nan)
        return found

    monkeypatch.setattr(Method, "losses", poisoned)


def test_a_step_with_gradients_that_are_not_finite_is_skipped(train, tmp_path, monkeypatch):
    poison_gradients(monkeypatch, lambda step: step == 1)
    assert "Skipped 1 updates" in train("CoOp", **{"OPTIM.MAX_EPOCH": 4})
    assert json.loads((tmp_path / "run/results.json").read_text())["skipped_steps"] == 1
    assert all(
        tensor.isfinite().all() for tensor in Checkpoint.read(tmp_path / "run/model.safetensors").tensors.values()
    )


def test_a_run_that_only_skips_is_no_result(train, tmp_path, monkeypatch):
    poison_gradients(monkeypatch, lambda step: True)
    train("CoOp", fails="gradients were not finite")
    assert not (tmp_path / "run/results.json").exists()


def test_features_that_are_not_finite_are_never_stored(train, tmp_path, monkeypatch):
    monkeypatch.setenv("ATPROMPT_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr(VisionTransformer, "_feature", lambda self, states, _: torch.full((len(states), 32), torch.nan))
    train("CoOp", fails="not finite")
    assert not list(tmp_path.glob("store/**/*.features"))


def test_a_test_leaves_out_the_models_own_training_images(train, tmp_path):
    write_classes(tmp_path / "all/train", "ab", 4)
    write_classes(tmp_path / "all/test", "ab", 2, first=10)
    write_classes(tmp_path / "later/train", "ab", 1, first=20)
    write_classes(tmp_path / "later/test", "ab", 3, first=2)  # two of each class were trained on
    own = {"DATASET.NAME": "ImageFolder", "DATASET.SUBSAMPLE_CLASSES": "all"}
    train("CoOp", **own, **{"DATASET.ROOT": tmp_path / "all"})
    later = own | {"DATASET.ROOT": tmp_path / "later", "OUTPUT_DIR": tmp_path / "test"}
    out = train("CoOp", "--eval-only", "--model-dir", tmp_path / "run", **later)
    assert "Left out 4 test images" in out and "* total: 2" in out


def test_promptkds_pool_is_part_of_its_identity_and_holds_no_test_image(train, data, tmp_path):
    shutil.copytree(data / "eurosat", tmp_path / "eurosat")
    settings = {"DATASET.ROOT": tmp_path, "TRAINER.PROMPTKD.MAX_UNLABELED": 0, "OPTIM.MAX_EPOCH": 1}
    train("PromptKD", **settings)
    picture(5, 77).save(tmp_path / "eurosat/2750/5/0.jpg")  # of a novel class, which only the pool has
    train("PromptKD", **settings, fails="not the same unlabelled pool")
    split = json.loads((file := tmp_path / "eurosat/split_zhou_EuroSAT.json").read_text())
    file.write_text(json.dumps(split | {"train": split["train"] + split["test"][-1:]}))
    train("PromptKD", **settings, OUTPUT_DIR=tmp_path / "leaky", fails="1 unlabelled images are test images")


def test_promptkds_teacher_averages_as_its_release_does(train, tmp_path):
    train("PromptKD", **{"DATASET.SUBSAMPLE_CLASSES": "all", "OPTIM.MAX_EPOCH": 1})
    settings = json.loads((tmp_path / "run/teacher/run.json").read_text())["settings"]
    assert [settings[f"TRAINER.{key}"] for key in ("PROTOCOL", "PROMPTSRC.GPA_MEAN", "PROMPTSRC.GPA_STD")] == [
        "fewshot",
        15,
        1,
    ]


@pytest.mark.parametrize("averaged_wins", [True, False])
def test_promptsrcs_average_competes_for_best_val(build, tmp_path, averaged_wins):
    trainer = build("PromptSRC", **{"TEST.FINAL_MODEL": "best_val", "TRAINER.PROMPTSRC.GPA_MEAN": 1.5})
    accuracies = iter([50, 40, 60 if averaged_wins else 45, 0])  # two epochs, their average, and the test
    trainer.evaluate = lambda split: {"accuracy": next(accuracies)}
    trainer.train()
    final = Checkpoint.read(tmp_path / "run/model.safetensors")
    assert torch.equal(final.tensors["visual"], trainer.carried["visual"]) == averaged_wins


def test_a_small_batch_takes_effect_under_atpblend(build):
    settings = {"DATASET.NUM_SHOTS": -1, "TRAINER.BLEND.STEPS": 2}
    assert build("ATPBlend", **settings, **{"DATALOADER.TRAIN_X.BATCH_SIZE": 3}).plan() == (3, 2)


def test_an_installed_plugins_other_files_count_and_other_libraries_do_not(tmp_path, monkeypatch):
    def digest(name, own, library):
        (folder := tmp_path / name / "site-packages/plug").mkdir(parents=True)
        (folder.parent / "library.py").write_text(f"def helper():\n    return {library}\n")
        (folder / "losses.py").write_text(f"def penalty():\n    return {own}\n")
        method = "class Mine:\n    def loss(self):\n        return penalty() + helper()\n"
        (folder / "__init__.py").write_text(f"from library import helper\nfrom plug.losses import penalty\n{method}")
        monkeypatch.syspath_prepend(folder.parent)
        for module in ("plug", "plug.losses", "library"):
            monkeypatch.delitem(sys.modules, module, raising=False)
        return source_digest(__import__("plug").Mine)

    assert digest("a", 1, 1) == digest("b", 1, 2) != digest("c", 2, 1)


def test_a_module_whose_name_starts_like_a_frameworks_counts(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for weight in (1, 2):
        (tmp_path / f"torch_prompts{weight}.py").write_text(f"class Mine:\n    weight = {weight}\n")
    assert source_digest(__import__("torch_prompts1").Mine) != source_digest(__import__("torch_prompts2").Mine)


def test_a_newer_python_gives_the_same_fingerprint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "with_record.py").write_text(
        "from typing import NamedTuple\n"
        "class Views(NamedTuple):\n    first: int\n"
        "class Mine:\n    def loss(self, x: int) -> Views:\n        return Views(x)\n"
    )
    assert source_digest(__import__("with_record").Mine) == "3a2bc0d4184ba3fb"  # as Python 3.11 gave it
