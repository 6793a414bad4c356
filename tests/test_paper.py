"""Tables for a paper, their companion on training, dry runs, and `inspect`."""

import csv
import io
import json
import re
import shutil
import subprocess

import pytest
from miniatures import NAMES, write_classes

from atprompt.experiments import estimate

SCORES = {  # base, novel, and each half among all classes
    "CoOp": (90, 60, 80, 40),
    "ATPCoOp": (80, 80, 70, 60),
    "DePT": (95, 55, 90, 20),
}


@pytest.fixture
def sweep(cli, data, mini, tmp_path):
    def run(*words, root=data, fails=None):
        return cli("sweep", *words, "--root", root, "--backbone", mini, "-o", tmp_path, "--seeds", 1, fails=fails)

    return run


def edit_results(folder, change):
    for path in folder.rglob("results.json"):
        path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture
def scored(sweep, tmp_path):
    """A sweep whose results are those of SCORES, with three novel test images to each base one."""
    sweep("--datasets", "dtd", "eurosat", "--trainers", *SCORES, "--name", "mine", "OPTIM.MAX_EPOCH", 1)

    def change(results):
        half, scores = results["classes"] == "new", SCORES[results["trainer"]]
        return results | {"accuracy": scores[half], "mixed_accuracy": scores[2 + half], "total": 300 if half else 100}

    edit_results(tmp_path, change)
    return tmp_path


def test_the_papers_shape(cli, scored, mini):
    markdown = cli("report", scored, "--format", "markdown")
    assert "| Method | Average Base | Novel | HM | DTD Base | Novel | HM | EuroSAT Base | Novel | HM |" in markdown
    assert "| CoOp | 90.00 | 60.00 | 72.00 | 90.00 |" in markdown
    assert "| CoOp + ATPrompt | 80.00 | **80.00** | **80.00** (+8.00) | 80.00 |" in markdown
    assert "| DePT‡ | **95.00** | 55.00 | 69.67 |" in markdown and "‡ Is told which half" in markdown
    assert "| CoOp + ATPrompt | **62.50** | **62.50** | **62.50** (+12.50) |" in markdown  # mixed, by images
    latex = cli("report", scored, "--format", "latex")
    assert re.search(r"\\label\{tab:mine-[0-9a-f]{6}\}", latex) and r"\multicolumn{3}{c}{DTD}" in latex
    assert mini in cli("report", scored) and not any(mini.rpartition("/")[0] in text for text in (markdown, latex))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(cli, scored):
    page = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}%s\end{document}"
    (scored / "page.tex").write_text(page % cli("report", scored, "--format", "latex"))
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "page.tex"], cwd=scored, capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout


def test_folders_of_one_name_are_told_apart_without_their_whole_paths(sweep, cli, tmp_path):
    for first, parent in [(0, "a"), (5, "my b")]:
        root = write_classes(tmp_path / parent / "zoo", ["cat", "dog", "fox", "owl"], 5, first)
        sweep("--datasets", "image_folder", "OPTIM.MAX_EPOCH", 1, root=root)
    markdown = cli("report", tmp_path, "--format", "markdown")
    assert "zoo (a/zoo)" in markdown and "zoo (my b/zoo)" in markdown and tmp_path.name not in markdown


def test_the_companion_shows_each_rows_training_and_what_old_runs_have(sweep, cli, tmp_path):
    (config := tmp_path / "short.yaml").write_text("OPTIM: {MAX_EPOCH: 2, LR: 0.5}\nTRAINER: {COOP: {N_CTX: 7}}")
    trainers = ["--trainers", "CoOp", "CoCoOp", "ZeroshotCLIP"]
    sweep("--datasets", "dtd", *trainers, "--config-file", config, "OPTIM.LR", 0.01)

    def companion():
        cli("report", tmp_path)
        (file,) = tmp_path.glob("report/*-training.csv")
        return {row[0]: row[1:] for row in csv.reader(io.StringIO(file.read_text(encoding="utf-8")))}

    found = companion()
    assert found["CoOp"][:4] == ["2", "15", "0.01", "448"] and found["CoOp"][4].endswith(" s")
    assert found["CoCoOp"][:3] == ["2", "1", "0.01"] and found["ZeroshotCLIP"][:4] == ["–", "–", "–", "0"]
    recent = ("epochs", "batch_size", "learning_rate", "trained_parameters", "seconds", "device", "mixed_accuracy")
    edit_results(tmp_path, lambda results: {key: value for key, value in results.items() if key not in recent})
    assert companion()["CoOp"] == ["2", "32", "0.01", "not recorded", "not recorded"]
    assert "Mixed" not in cli("report", tmp_path)


def test_vary_wins_over_the_config_file_which_may_not_set_the_protocols_keys(sweep, tmp_path):
    (config := tmp_path / "mine.yaml").write_text("OPTIM: {MAX_EPOCH: 3, LR: 0.5}")
    out = sweep("--datasets", "dtd", "--config-file", config, "--vary", "OPTIM.LR", 0.1, 0.2, "--dry-run")
    assert re.findall(r"LR \S+ +(\d+) +32 +(\S+)", out) == [("3", "0.1"), ("3", "0.2")]
    config.write_text("SEED: 4")
    sweep("--datasets", "dtd", "--config-file", config, fails="SEED is set by the protocol")


def test_a_dry_runs_time_counts_shared_features_once(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(estimate, "_speeds", lambda *how: estimate.Speeds(image=1.0, token=0.0, tuned=2.0))
    monkeypatch.setattr(estimate, "LEAST_STEP", 0)
    rows = ["--trainers", "ATPCoOp", "CoOp", "AAPL", "MaPLe", "Blend", "--datasets", "eurosat", "--seeds", 1]
    out = cli("sweep", *rows, "--dry-run", "-o", tmp_path)
    hours = dict(re.findall(r"^(\w+) .* 2 of 2 +(\S+) h$", out, re.MULTILINE))
    images = {"ATPCoOp": 80 * 100 + 8100, "CoOp": 80 * (200 - 100), "MaPLe": 2 * 80 * 5 + 8100, "Blend": 80 + 8100}
    assert hours == {name: f"{count / 3600:.1f}" for name, count in images.items()}
    assert re.search(r"^AAPL .* 67 min$", out, re.MULTILINE)  # 800 steps of five more views each
    assert "10 runs: 10 to run" in out and "seed1" not in out

    rows = ["--protocol", "fewshot", "--shots", 16, "--trainers", "ZeroshotCLIP", "LinearProbe", *rows[-4:]]
    assert re.search(r"^LinearProbe .* 2.7 min$", cli("sweep", *rows, "--dry-run", "-o", tmp_path), re.MULTILINE)


def test_a_dry_run_of_students_whose_teacher_is_yet_to_be_trained(cli, tmp_path):
    rows = ["--protocol", "transfer", "--trainers", "PromptKD", "--datasets", "dtd", "--seeds", 1]
    assert "Rough time on this machine" in cli("sweep", *rows, "--dry-run", "-o", tmp_path)


def test_inspect_finds_the_words_that_a_prompt_started_from(train, cli, mini, tmp_path):
    train("CoOp", **{"OPTIM.MAX_EPOCH": 0, "TRAINER.COOP.CTX_INIT": "red planet seen"})
    out = cli("inspect", tmp_path / "run", "--words", 1)
    assert "[ctx×3] {}." in out and re.findall(r"^ctx \d +(\w+) \(0.0", out, re.MULTILINE) == ["red", "planet", "seen"]
    assert "against" not in cli("inspect", tmp_path / "run/model.safetensors")
    cli("inspect", tmp_path / "nothing", fails="There is no model")


@pytest.mark.parametrize("trainer", ["ATPCoOp", "MaPLe"])
def test_inspect_compares_each_class_with_zero_shot(sweep, cli, trainer, tmp_path):
    depth = ["TRAINER.MAPLE.PROMPT_DEPTH", 2] if trainer == "MaPLe" else []
    sweep("--datasets", "dtd", "--trainers", trainer, "ZeroshotCLIP", "OPTIM.MAX_EPOCH", 3, *depth)

    def by_class(name):
        counts = [
            json.loads(path.read_text())["by_class"] for path in tmp_path.glob(f"*/*/*/*/{name}@*/*/results.json")
        ]
        return {n: f"{100 * c / 3:.1f}" for each in counts for n, c in zip(each["names"], each["correct"])}

    plain, ours = by_class("ZeroshotCLIP"), by_class(trainer)
    (run,) = tmp_path.glob(f"base2new/test_new/*/*/{trainer}@*/seed1")
    out = cli("inspect", run)
    assert all(re.search(rf"^{name} +3 +{plain[name]} +{ours[name]} ", out, re.MULTILINE) for name in NAMES)

    edit_results(tmp_path, lambda results: {key: value for key, value in results.items() if key != "by_class"})
    assert cli("inspect", run) == out  # as for a run of an earlier version
    assert "No comparison with zero-shot" in cli("inspect", run, "--root", tmp_path / "gone")
