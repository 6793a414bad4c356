"""The examples of first-method.md and extending.md run, and every command finds a user's classes.

Each runs in a process of its own, as a class stays registered once it is defined.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from manual import commands, examples
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from atprompt.experiments.protocols import Job
from atprompt.experiments.sweep import run_group
from atprompt.host import plugins

(SPREAD,), (RAMPED, BIRDS) = examples("first-method.md"), examples("extending.md")


@pytest.fixture
def atprompt(tmp_path):
    def run(*words, **environment):
        command = [sys.executable, "-m", "atprompt", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    return run


def test_a_new_method_in_under_50_lines_runs_on_a_clusters_workers(atprompt, mini, tmp_path):
    assert len(SPREAD.splitlines()) < 50
    (tmp_path / "spread.py").write_text(SPREAD)
    sweep, inspect = (words[1:] for words in commands("first-method.md"))
    done = atprompt(*(mini if word == "ViT-B/32" else word for word in sweep), "--workers", 1)
    assert done.returncode == 0, done.stderr
    results = [json.loads(path.read_text()) for path in tmp_path.glob("output/base2new/test_new/**/results.json")]
    assert {(r["trainer"], "shape" in r["prompt"]) for r in results} == {
        ("CoOp", False),
        ("Spread", False),
        ("ATPSpread", True),
    }
    logs = [log.read_text() for log in tmp_path.glob("output/base2new/train_base/**/*Spread@*/*/log.txt")]
    assert len(logs) == 2 and all("overlap" in log for log in logs)
    assert re.search(r"^Spread +10 +8 +0.002 +256 ", done.stdout, re.MULTILINE)  # CoOp's recipe for the digits
    assert "Nearest words" in atprompt(*inspect[:-1], *tmp_path.glob(inspect[-1])).stdout


def test_an_installed_plugins_weight_follows_the_epoch_on_an_imported_dataset(atprompt, data, mini, tmp_path):
    (info := tmp_path / "site/ramp-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ramp\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[atprompt.plugins]\nramp = ramp\nbroken = no_such_module\n")
    (tmp_path / "site/ramp.py").write_text(RAMPED)
    (tmp_path / "datasets.py").write_text(BIRDS)
    shutil.copytree(data / "dtd/images", tmp_path / "birds/photos")
    command = ["train", "--import", "datasets.py", "--trainer", "Ramped", "--dataset", "birds", "--root", "."]
    command += ["--backbone", mini, "--output-dir", "run", "OPTIM.MAX_EPOCH", 4]
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    refused = atprompt(*command, PYTHONPATH=path).stderr
    assert "split_zhou_Birds.json   (missing)" in refused and "download" not in refused
    assert "The plugin broken (no_such_module) did not load" in refused

    shutil.copy(data / "dtd/split_zhou_DescribableTextures.json", tmp_path / "birds/split_zhou_Birds.json")
    done = atprompt(*command, PYTHONPATH=path)
    assert done.returncode == 0, done.stderr
    logged = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("train/weight")
    assert [event.value for event in logged] == [0, 0.25, 0.5, 0.75]


def test_a_users_class_wins_over_ours_of_its_name(atprompt, tmp_path):
    (tmp_path / "mine.py").write_text(SPREAD.replace("Spread(", "KgCoOp(").replace("(Spread)", "(KgCoOp)"))
    assert "TRAINER.SPREAD.SMOOTHING" in atprompt("train", "--trainer", "KgCoOp", "--import", "mine.py", "-h").stdout


def test_a_worker_refuses_a_file_that_has_changed_or_is_missing(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(plugins, "imported", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "mine.py").write_text("WEIGHT = 1")
    plugins.import_file(file)
    jobs = [Job({"OUTPUT_DIR": str(tmp_path / "run")})]
    assert "another version" in run_group(jobs, {str(file): "of a later edit"})[0].summary
    assert "takes a .py file" in run_group(jobs, {str(tmp_path / "gone.py"): ""})[0].summary
    cli("keys", "--import", tmp_path / "gone.py", fails="takes a .py file")
