"""The speed benchmarks run, on miniature models, and their baseline computes what our towers do."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from statistics import fmean
from unittest import mock

import plain
import pytest
import torch
from fitted import write_classes
from miniatures import pairs

from atprompt.backbones.devices import has_int8

FOLDER = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read Linux's /proc")


@pytest.fixture
def benchmark(monkeypatch):
    """Imports one of the benchmarks' modules."""
    pytest.importorskip("onnxruntime")
    monkeypatch.syspath_prepend(FOLDER)
    return import_module


@pytest.mark.parametrize("name", ["ATPCoCoOp", "ATPMaPLe", "MMRLpp", "ATPPromptKD"])
def test_the_baseline_has_our_loss(benchmark, build, tmp_path, name):
    def first_loss(folder):
        trainer = build(name, OUTPUT_DIR=str(tmp_path / folder), **precision)
        trainer.before_train()
        loss = trainer.model.losses(next(trainer.batches()))["loss"]
        trainer.close()
        return trainer.model, loss

    baseline = benchmark("baseline")
    precision = {baseline.trainer_class(name).method.key("PREC"): "fp32"}
    _, ours = first_loss("ours")
    with baseline.plainly():
        model, theirs = first_loss("plain")
    assert plain.gap(ours, theirs) < 1e-4
    assert isinstance(model.clip.image, baseline.PlainImage)
    if "KD" in name:
        assert model.teacher is model.teacher and isinstance(model.teacher.clip.image, baseline.PlainImage)


def test_every_suite_runs_and_makes_a_table(benchmark, cli, monkeypatch, tmp_path):
    run, processes, publish = map(benchmark, ["run", "processes", "publish"])

    def in_this_process(command, environment):
        with mock.patch.dict(os.environ, environment):
            if command[0] == "bash":  # the scripts have tests of their own, and each would start PyTorch
                assert Path(command[1]).is_file()
            elif command[:4] == processes.ATPROMPT:
                cli(*command[4:])
            else:
                benchmark("baseline").main(*command[2:])
        return 1.0, 0.0

    monkeypatch.setattr(processes, "run", in_this_process)
    monkeypatch.chdir(tmp_path)
    run.main([*run.SUITES, "--miniature", "-o", "found.json", "--trainers", "PromptKD", "ZeroshotCLIP"])
    results = json.loads(Path("found.json").read_text(encoding="utf-8"))
    assert results.keys() == run.SUITES.keys()
    assert "plain_step_ms" in results["trainers"]["rows"][0]
    for suite in results.values():
        assert len(publish.table(suite["rows"]).splitlines()) == 2 + len(suite["rows"])


def test_a_commands_memory_is_read_and_its_failure_stops_the_run(benchmark):
    run = benchmark("processes").run
    assert 0.1 < run([sys.executable, "-c", "import time; held = b'x' * 2**27; time.sleep(0.3)"], {})[0] < 0.2
    with pytest.raises(SystemExit, match="Failed"):
        run([sys.executable, "-c", "raise SystemExit(1)"], {})


@pytest.fixture
def measured_on_tasks(benchmark, mini, teacher, monkeypatch, tmp_path):
    """Runs one of the scripts that take real tasks on two easy ones, and returns its rows."""
    monkeypatch.setattr("atprompt.classifier.plan.DEFAULT_TOWERS", (mini, teacher))
    words = ["-o", str(tmp_path / "rows.json")]
    for name, first in [("a", 0), ("b", 20)]:
        write_classes(tmp_path / name / "train", ["cat", "dog"], 5, first)
        write_classes(tmp_path / name / "test", ["cat", "dog"], 3, first + 10)
        words += ["--task", name, str(tmp_path / name), ""]

    def measure(script):
        benchmark(script).main(words)
        rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
        assert [row["task"] for row in rows] == ["a", "b"]
        return rows

    return measure


def test_the_classifiers_accuracy_is_measured(benchmark, measured_on_tasks, teacher, monkeypatch):
    monkeypatch.setattr(benchmark("classifier_accuracy"), "PEER", teacher)
    monkeypatch.setattr(benchmark("classifier_accuracy"), "DRAWS", {4: [2]})
    assert all(row["fit"] > 50 and "estimate" in row for row in measured_on_tasks("classifier_accuracy"))


@pytest.mark.skipif(not has_int8(), reason="needs VNNI")
def test_the_accuracy_of_int8_is_measured(measured_on_tasks):
    for row in measured_on_tasks("int8_accuracy"):
        assert row["images"] == 6 and min(row["usual"], row["int8"]) > 3
        assert row["usual"] - row["int8"] <= row["spoilt"] <= row["changed"]


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs AVX-512 bf16")
def test_gradients_err_less_by_default_than_in_bf16_throughout(benchmark, data, mini, tmp_path):
    settings = {"DATASET.ROOT": data, "MODEL.BACKBONE.NAME": mini, "TRAINER.MAPLE.PROMPT_DEPTH": 2}
    benchmark("gradients").main(["--trainers", "MaPLe", "-o", str(tmp_path / "rows.json"), *pairs(settings)])
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert 0 < fmean(row["default"]) < fmean(row["bf16"]) < 5 and 0 < fmean(row["fp16"]) < 1


@pytest.mark.gpu
def test_fp16_stays_near_fp32(benchmark, data, mini, tmp_path):
    settings = {"DATASET.ROOT": data, "MODEL.BACKBONE.NAME": mini, "TRAINER.MAPLE.PROMPT_DEPTH": 2}
    benchmark("fp16").main(["--trainers", "ATPMaPLe", "-o", str(tmp_path / "rows.json"), *pairs(settings)])
    (row,) = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert 0 < row["gradient"] < 2 and 0 < row["update"] < 2 and 0 < row["logits"] < 0.1 and row["skipped"] == 0


def test_kept_runs_make_the_tables_that_their_results_give(benchmark, cli, data, mini, monkeypatch, tmp_path):
    keep, publish = benchmark("keep_runs"), benchmark("publish_runs")
    for module in (keep, publish):
        monkeypatch.setattr(module, "KEPT", tmp_path / "kept")
    grid = ["--datasets", "eurosat", "--trainers", "ATPCoOp", "--controls", "--seeds", 1, 2, "--shots", 2]
    cli("sweep", *grid, "--root", data, "--backbone", mini, "-o", tmp_path / "out", "OPTIM.MAX_EPOCH", 1)
    keep.main([str(tmp_path / "out"), "--commit", "abc1234"])
    chosen = f"base2new eurosat 2 {mini} ATPCoOp"
    empty = f"<!-- runs: {chosen} -->\n<!-- end -->\n<!-- gains: {chosen} -->\n<!-- end -->"
    page = benchmark("pages").filled(empty, publish.TABLES)

    novel = {False: [], True: []}  # by whether the run is the control
    for file in (tmp_path / "out").glob("base2new/test_new/**/results.json"):
        novel["words" in file.parts[-3]].append(json.loads(file.read_text())["accuracy"])
    ours, control, gain = (line.split(" | ") for line in page.splitlines() if line.startswith("| ATPCoOp"))
    assert ours[3].startswith(f"{fmean(novel[False]):.2f}") and control[3].startswith(f"{fmean(novel[True]):.2f}")
    assert float(gain[4].split()[0]) == pytest.approx(fmean(novel[False]) - fmean(novel[True]), abs=0.01)
    assert "MAX_EPOCH 1" in ours[0] and "abc1234" in page


@pytest.mark.parametrize("script", ["publish", "publish_accuracy", "publish_runs"])
def test_the_published_tables_are_the_recorded_results(benchmark, script):
    pages, tables = benchmark("pages"), benchmark(script).TABLES
    manual = "".join(page.read_text(encoding="utf-8") for page in pages.DOCS.glob("*.md"))
    assert all(f"<!-- {kind}: " in manual for kind in tables) and pages.filled(manual, tables) == manual
