import csv
import io
import json
import os
import re
import shutil
import signal
import statistics
import threading
import time

import pytest
import torch
from miniatures import pairs, save, small
from scipy import stats

from atprompt.experiments import cluster, planning
from atprompt.experiments.quoted import flag, printed
from atprompt.experiments.scores import AVERAGE, harmonic, metrics, summarise
from atprompt.experiments.tables import described_tables, grid, paper_table
from atprompt.formats import Sheet
from atprompt.runs.checkpoint import Checkpoint

QUOTING = [name for name in described_tables() if any(row.quoted for row in paper_table(name).rows)]


@pytest.fixture
def sweep(cli, data, mini, tmp_path):
    def run(*words, output=tmp_path, root=data, fails=None):
        cli(*words, "--root", root, "--backbone", mini, "-o", output, "OPTIM.MAX_EPOCH", 1, fails=fails)
        return cli.out

    return run


def cells(cli, folder, *flags):
    return {
        tuple(row.values())[:3]: row
        for row in csv.DictReader(io.StringIO(cli("report", folder, "--format", "csv", *flags)))
    }


@pytest.fixture(scope="module")
def shared_output(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


@pytest.mark.parametrize("name", described_tables())
def test_every_table_runs(sweep, cli, teacher, shared_output, name):
    """The transfer tables and the first one visit all 15 datasets; the others run their rows on one or two."""
    table = paper_table(name)
    quick = small(teacher) | {"TRAINER.SEARCH.MAX_WORDS": 5}
    quick = {
        key: v
        for key, v in quick.items()
        if any(planning.applicable(r.trainer, {key: v}) for r in table.rows if r.trainer)
    }
    datasets = table.datasets if table.protocol == "transfer" or name == "aapl-2" else table.datasets[-2:]
    datasets = datasets[-1:] if name == "fewshot" else datasets
    sweep("reproduce", name, "--seeds", 1, "--datasets", *datasets, *pairs(quick), output=shared_output)
    (saved,) = shared_output.glob(f"tables/{name}@*.json")
    if table.protocol == "search":
        out = cli("report", shared_output, "--table", saved.stem)
        assert out.count("(1)") == 31 if table.weights else all(re.search(rf"{d} .*seed 1", out) for d in datasets)
        return
    found = cells(cli, shared_output, "--table", saved.stem)
    for row in table.rows:
        for dataset in datasets:
            state = "measured" if row.trainer else "quoted only"
            assert found[row.label, dataset, metrics(table)[-1]]["state"] == state
    assert all((shared_output / "report" / f"{saved.stem}.{suffix}").stat().st_size for suffix in ("md", "tex"))
    assert (shared_output / "report" / f"{saved.stem}-curves.png").exists() == (name in ("atprompt-fig5", "fewshot"))


@pytest.mark.parametrize("name", QUOTING)
def test_the_papers_cells_give_their_averages_unless_flagged(name):
    table = paper_table(name)
    table.averaged = [dataset for dataset in table.datasets if table.protocol != "transfer" or dataset != "imagenet"]
    measured, checked = (
        (["accuracy"] if table.protocol != "base2new" else ["hm"] if table.hm_only else ["base", "novel"]),
        0,
    )
    for row in table.rows:
        if table.average_only:
            base, novel, hm = (printed(table, row, AVERAGE, metric) for metric in metrics(table))
            pairs = {(AVERAGE, "hm"): (harmonic(base, novel), hm)}
        else:
            whole = [d for d in table.datasets if all(printed(table, row, d, m) for m in measured)]
            scores = summarise(table, {d: {m: {1: printed(table, row, d, m)} for m in measured} for d in whole})
            if whole != table.datasets:
                scores.pop(AVERAGE, None)
            pairs = {(d, m): (s.mean, printed(table, row, d, m)) for d, cell in scores.items() for m, s in cell.items()}
        for (dataset, metric), (ours, theirs) in pairs.items():
            if theirs is not None and not flag(table, row, dataset, metric):
                rounding = 0.051 if row.quoted == "clip_lora" else 0.0151  # it prints one decimal
                assert ours == pytest.approx(theirs, abs=rounding), (row.label, dataset, metric)
                checked += 1
    assert checked
    for key in table.flags:
        *quoted, dataset, metric = key.partition(" at ")[0].split()
        assert any(row.quoted == " ".join(quoted) and printed(table, row, dataset, metric) for row in table.rows)


def test_a_dry_run_lists_runs_and_missing_data_and_shared_cells_share_folders(cli, tmp_path):
    def folders(name):
        part = ["--datasets", "imagenet", "--seeds", 1, "--root", tmp_path, "-o", tmp_path]
        out = cli("reproduce", name, "--dry-run", "--list", *part)
        assert f"atprompt data download imagenet --root {tmp_path}" in out
        return {line.split()[-1] for line in out.splitlines() if line.startswith("to run")}

    main = {f"base2new/{stage}/imagenet/shots_16/ATPCoOp/seed1" for stage in ("train_base", "test_new")}
    assert folders("atprompt-7") & folders("atprompt-fig5") == main and len(folders("atprompt-9")) == 24
    assert not list(tmp_path.iterdir())


def test_a_sweep_goes_on_past_failures_and_skips_what_is_finished(sweep, cli, data, tmp_path):
    (root := tmp_path / "data").mkdir()
    (root / "dtd").symlink_to(data / "dtd")
    command = ["sweep", "--datasets", "ucf101", "dtd", "--seeds", 1, 2]
    assert sweep(*command, root=root, fails="atprompt data download ucf101").count("FAILED") == 4
    found = cells(cli, tmp_path)
    assert [found["ATPCoOp", name, "hm"]["state"] for name in ("ucf101", "dtd", AVERAGE)] == [
        "missing",
        "measured",
        "partial",
    ]
    assert "partial: 1 of 2 datasets" in cli("report", tmp_path)
    (root / "ucf101").symlink_to(data / "ucf101")
    assert sweep(*command, root=root).count("finished already") == 4


def test_report_arithmetic_and_the_paired_gain(sweep, cli, tmp_path):
    sweep("sweep", "--datasets", "dtd", "--controls", "--name", "mine")
    values = {False: ([80, 84, 91], [50, 70, 66]), True: ([81, 83, 88], [45, 69, 58])}
    for path in tmp_path.glob("base2new/**/results.json"):
        results = json.loads(path.read_text())
        accuracy = values["pattern" not in results["prompt"]][results["classes"] == "new"][results["seed"] - 1]
        path.write_text(json.dumps(results | {"accuracy": accuracy}))
    found = cells(cli, tmp_path)
    assert float(found["ATPCoOp", "dtd", "base"]["deviation"]) == pytest.approx(
        statistics.pstdev([80, 84, 91]), abs=1e-4
    )
    assert float(found["ATPCoOp", "dtd", "hm"]["mean"]) == pytest.approx(stats.hmean([85, 62]), abs=1e-4)
    low, high = stats.ttest_rel(stats.hmean(values[False]), stats.hmean(values[True])).confidence_interval()
    assert f"{low:+.2f} to {high:+.2f}" in cli("report", tmp_path, "--format", "markdown")
    assert list(tmp_path.glob("report/mine*-gain.png"))


def test_few_shot_curves_and_runs_of_the_scripts(sweep, cli, tmp_path):
    sweep(
        "sweep",
        "--protocol",
        "fewshot",
        "--shots",
        1,
        2,
        "--datasets",
        "dtd",
        "--seeds",
        1,
        "--vary",
        "TRAINER.COOP.N_CTX",
        2,
        3,
    )
    for step, dataset in [
        ("base2new_train", "dtd"),
        ("base2new_test", "dtd"),
        ("xd_train", "imagenet"),
        ("xd_test", "imagenet_a"),
    ]:
        sweep("protocol", step, dataset, 0)
    found = cells(cli, tmp_path)
    assert found["ATPCoOp, shots 2, N_CTX 3", "dtd", "accuracy"]["seeds"] == "1"
    assert found["ATPCoOp, 16 shots", "dtd", "hm"]["state"] == "measured"
    assert found["ATPCoOp, 16 shots, from imagenet", "imagenet_a", "accuracy"]["state"] == "measured"
    assert len(list(tmp_path.glob("report/fewshot*-curves.png"))) == 1


def test_a_run_with_other_settings_is_not_reported_as_the_papers(sweep, cli, data, tmp_path):
    sweep("protocol", "base2new_train", "eurosat", 1)
    cli(
        "reproduce",
        "atprompt-1",
        "--datasets",
        "eurosat",
        "--trainers",
        "ATPCoOp",
        "--seeds",
        1,
        "-o",
        tmp_path,
        fails="different run",
    )
    assert cells(cli, tmp_path)["ATPCoOp", "eurosat", "base"]["state"] == "missing"
    assert "† The paper's PromptKD on ucf101 is inconsistent" in cli("report", tmp_path)


def test_names_stay_text_in_every_format():
    sheet = Sheet("t", ["a", "b"], [["=1+1", "<b>|x_y & 5% \\input{z}\n\x1b[2J"], ["-0.50", "@x"]])
    assert list(csv.reader(io.StringIO(sheet.csv())))[1:] == [["'=1+1", sheet.rows[0][1]], ["-0.50", "'@x"]]
    assert r"\<b\>\|x\_y \&" in sheet.markdown() and len(sheet.markdown().splitlines()) == 6
    assert r"x\_y \& 5\% \textbackslash{}input\{z\}" in sheet.latex()
    assert "\x1b" not in sheet.terminal()


def test_a_cluster_equals_the_serial_sweep_and_survives_a_killed_worker(sweep, tmp_path):
    psutil = pytest.importorskip("psutil")
    command, killed = ["sweep", "--datasets", "dtd", "ucf101", "--trainers", "ATPCoOp", "AAPL", "--seeds", 1, 2], []
    sweep(*command, output=tmp_path / "serial")
    with cluster.local_cluster("2") as local, local.get_client() as client:
        client.wait_for_workers(2)
        workers = list(client.run(os.getpid).values())
        sockets = [
            s for pid in [os.getpid(), *workers] for s in psutil.Process(pid).net_connections() if s.status == "LISTEN"
        ]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}

        def kill_one():
            for _ in range(6000):
                if any(tmp_path.glob("dask/**/last.safetensors")):
                    return killed.append(os.kill(workers[0], signal.SIGKILL))
                time.sleep(0.01)

        threading.Thread(target=kill_one, daemon=True).start()
        sweep(*command, "--scheduler", local.scheduler_address, output=tmp_path / "dask")
    models = sorted(path.relative_to(tmp_path / "serial") for path in tmp_path.glob("serial/**/model.safetensors"))
    assert killed and len(models) == 8
    for model in models:
        torch.testing.assert_close(
            *(Checkpoint.read(tmp_path / run / model).tensors for run in ("serial", "dask")), atol=0, rtol=0
        )
    shutil.rmtree(tmp_path / "dask/base2new/test_new/dtd")
    assert sweep(*command, "--workers", 2, output=tmp_path / "dask").count("finished already") == 12


def test_stale_results_are_neither_skipped_nor_reported(sweep, cli, data, tmp_path):
    shutil.copytree(data / "dtd", tmp_path / "data/dtd")
    command, root = ["sweep", "--datasets", "dtd", "--seeds", 1], tmp_path / "data"
    sweep(*command, root=root)
    assert sweep(*command, root=tmp_path / "gone").count("finished already") == 2
    save(root / "dtd/images/5/9.jpg", 4, 1)
    sweep(*command, root=root, fails="not the same test images")
    save(root / "dtd/images/0/0.jpg", 4, 1)
    sweep(*command, root=root, fails="its training run failed")
    shutil.rmtree(tmp_path / "base2new/train_base")
    sweep(*command, root=root, fails="not the same model")
    assert [cells(cli, tmp_path)["ATPCoOp", "dtd", m]["state"] for m in ("base", "novel")] == ["measured", "missing"]


def test_script_runs_with_different_settings_are_not_averaged(sweep, cli, tmp_path):
    for seed in (1, 2, 3):
        sweep("protocol", "base2new_train", "dtd", seed, "OPTIM.LR", 0.1 if seed == 2 else 0.2)
    assert [row["seeds"] for key, row in cells(cli, tmp_path).items() if key[2] == "base"] == ["2", "1"]


def test_promptkd_distils_a_student_on_each_target(sweep, teacher, tmp_path):
    settings = pairs(planning.applicable("ATPPromptKD", small(os.path.relpath(teacher))))
    flags = ["--protocol", "transfer", "--datasets", "dtd", "imagenet_a", "--trainers", "ATPPromptKD", "--seeds", 1]
    assert "missing" not in sweep("sweep", *flags, *settings)
    (student,) = tmp_path.glob("xd/test/*/*/*/seed1/model.safetensors")
    assert "imagenet-to-dtd" in str(student) and len(list(tmp_path.rglob("teacher"))) == 1
    assert json.loads(student.with_name("results.json").read_text())["attributes"] == ["color", "shape"]


def test_a_setting_that_would_make_a_tables_rows_the_same_is_refused(cli):
    cli("reproduce", "atprompt-5", "--dry-run", "TRAINER.COOP.CLASS_TOKEN_POSITION", "end", fails="tells the rows")
    cli("sweep", "--controls", "--dry-run", "TRAINER.ATPROMPT.WORDS", True, fails="tells the rows")


def test_rates_with_exponents_make_a_curve():
    table = grid("rates", "base2new", ["dtd"], ["CoOp"], [16], {"OPTIM.LR": ["1e-3", "0.01"]})
    assert [row.x for row in table.rows] == [0.001, 0.01]
