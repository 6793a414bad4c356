"""Only like runs share a cell or an average, and own images go by their names."""

import csv
import io
import json
import shutil

import pytest
from miniatures import write_classes


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run(cli, data, mini, output):
    def run(*words, root=data, backbone=mini, epochs=1, fails=None):
        return cli(*words, "--root", root, "--backbone", backbone, "-o", output, "OPTIM.MAX_EPOCH", epochs, fails=fails)

    return run


@pytest.fixture
def measured(cli, output):
    """The number of seeds behind each score of a metric, by method and dataset."""

    def read(metric):
        rows = csv.DictReader(io.StringIO(cli("report", output, "--format", "csv")))
        found = [row for row in rows if row["metric"] == metric and row["state"] == "measured"]
        return {(row["method"], row["dataset"]): int(row["seeds"]) for row in found}

    return read


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def photos(folder, first):
    return write_classes(folder, ["cat", "dog", "fox", "owl"], 5, first)


OWN = ["sweep", "--datasets", "image_folder", "--seeds", 1]
ROW = "ATPCoOp, 16 shots"


def test_a_seed_tested_on_val_is_not_averaged_with_those_tested_on_test(run, measured):
    for seed in (1, 2, 3):
        run("protocol", "base2new_train", "dtd", seed)
        run("protocol", "base2new_test", "dtd", seed, "TEST.SPLIT", "val" if seed == 2 else "test")
    assert measured("base") == {(ROW, "dtd"): 3}
    assert measured("novel") == {(ROW, "dtd"): 2, (f"{ROW}, SPLIT val", "dtd"): 1}


def test_validation_images_that_each_seed_draws_are_alike(run, cli, measured, output):
    for seed in (1, 2, 3):
        run("protocol", "fewshot", "dtd", seed, "--shots", 1, "TEST.SPLIT", "val")
    assert len({json.loads(path.read_text())["test_data"] for path in output.rglob("results.json")}) > 1
    assert measured("accuracy") == {("ATPCoOp, 1 shots", "dtd"): 3}
    assert "TEST.SPLIT val" in cli("report", output)


def test_other_backbones_and_epochs_get_their_own_rows(run, measured, mini, teacher):
    run("protocol", "fewshot", "dtd", 1)
    run("protocol", "fewshot", "ucf101", 1, backbone=teacher)
    run("protocol", "fewshot", "eurosat", 1, epochs=2)
    assert set(measured("accuracy")) == {
        (f"{ROW}, BACKBONE {mini}, MAX_EPOCH 1", "dtd"),
        (f"{ROW}, BACKBONE {teacher}, MAX_EPOCH 1", "ucf101"),
        (f"{ROW}, BACKBONE {mini}, MAX_EPOCH 2", "eurosat"),
    }


def test_each_datasets_own_defaults_share_a_row(run, measured):
    for dataset in ("dtd", "eurosat"):  # with other attributes, templates and lengths
        run("protocol", "fewshot", dataset, 1)
    assert measured("accuracy")[ROW, "average"] == 1


def test_a_sweep_does_not_show_a_test_that_it_did_not_plan(run, measured, output):
    run("sweep", "--datasets", "dtd", "--seeds", 1, 2)
    (record,) = output.glob("base2new/test_new/*/*/*/seed2/run.json")
    edit(record, lambda content: content["settings"].update({"TEST.SPLIT": "val"}))
    novel = measured("novel")
    assert novel.pop(("ATPCoOp", "dtd")) == 1 and list(novel.values()) == [1]


@pytest.mark.parametrize("what", ["backbone weights", "source code", "dtd test images"])
def test_seeds_with_other_inputs_are_shown_apart_and_not_paired(run, cli, measured, output, what):
    run("sweep", "--protocol", "fewshot", "--shots", 2, "--datasets", "dtd", "--controls")
    for folder in output.glob("fewshot/dtd/*/*/seed*"):
        is_control = not json.loads((folder / "run.json").read_text())["settings"]["TRAINER.ATPROMPT.WORDS"]
        digest = "bbbbbbbb" if folder.name == "seed3" and not is_control else "aaaaaaaa"
        if "test images" in what:
            edit(folder / "results.json", lambda content, digest=digest: content.update(test_data=digest))
        else:
            edit(folder / "run.json", lambda content, digest=digest: content["inputs"].update({what: digest}))
    assert measured("accuracy") == {
        (f"ATPCoOp, {what} aaaaaa", "dtd"): 2,
        (f"ATPCoOp, {what} bbbbbb", "dtd"): 1,
        ("ATPCoOp without words", "dtd"): 3,
    }
    (gains,) = output.glob("report/*-gain.csv")
    assert [row["Seeds"] for row in csv.DictReader(gains.read_text().splitlines())] == ["2"]


def test_a_run_that_recorded_no_source_code_is_like_one_that_did(run, measured, output):
    run("sweep", "--protocol", "fewshot", "--shots", 2, "--datasets", "dtd", "--seeds", 1, 2)
    old, new = sorted(output.glob("fewshot/**/run.json"))
    edit(old, lambda content: content["inputs"].pop("source code", None))
    edit(new, lambda content: content["inputs"].update({"source code": "aaaaaaaa"}))
    assert measured("accuracy") == {("ATPCoOp", "dtd"): 2}


def test_a_run_without_its_model_is_not_finished(run, measured, output):
    command = ["sweep", "--datasets", "dtd", "--seeds", 1, 2]
    run(*command)
    (model,) = output.glob("**/seed2/model.safetensors")
    model.unlink()
    assert measured("base") == measured("novel") == {("ATPCoOp", "dtd"): 1}
    assert "4 runs: 2 to run, 2 finished" in run(*command, "--dry-run")


def test_folders_swept_into_one_output_keep_their_own_runs_and_names(run, measured, tmp_path):
    roots = [photos(tmp_path / name, 5 * index) for index, name in enumerate(["my pets", "a/zoo", "b/zoo", "dtd"])]
    for root in roots:
        assert "finished already" not in run(*OWN, root=root)
    for root in roots:
        assert run(*OWN, root=root).count("finished already") == 2
    run(*OWN, "DATASET.TITLE", "猫/犬", root=photos(tmp_path / "more", 20))
    names = {dataset for _, dataset in measured("hm")}
    assert names == {"my pets", f"zoo ({roots[1]})", f"zoo ({roots[2]})", f"dtd ({roots[3]})", "猫/犬"}


def test_moved_images_keep_their_runs(run, tmp_path):
    run(*OWN, root=photos(tmp_path / "a/zoo", 0))
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert run(*OWN, root=tmp_path / "b/zoo").count("finished already") == 2


def test_runs_under_the_bare_id_are_found_skipped_and_named(run, measured, output, tmp_path):
    """Version 0.1 kept the runs on all own images under `image_folder`, and recorded no title."""
    pets, zoo = photos(tmp_path / "pets", 0), photos(tmp_path / "zoo", 5)
    run(*OWN, root=pets)
    run(*OWN[:-1], 2, root=zoo)
    for folder in list(output.glob("base2new/*/image_folder@*/*/*/seed*")):
        edit(folder / "results.json", lambda content: content.pop("dataset_title"))
        shutil.move(folder, folder.parents[3].joinpath("image_folder", *folder.parts[-3:]))
    (table,) = output.glob("tables/*.json")
    table.write_text(table.read_text().replace("image_folder@pets", "image_folder").replace("@zoo", ""))

    assert measured("hm") == {("ATPCoOp", "pets"): 1, ("ATPCoOp", "zoo"): 1, ("ATPCoOp", "average"): 0}
    assert run(*OWN, 2, root=pets).count("finished already") == 2
    assert measured("hm") == {("ATPCoOp", "pets"): 2, ("ATPCoOp", "zoo"): 1}


def test_transfer_to_and_from_own_images(run, measured, tmp_path):
    pets, zoo = photos(tmp_path / "pets", 0), photos(tmp_path / "zoo", 5)
    run("protocol", "xd_train", "imagenet", 1)
    for root in (pets, zoo):
        run("protocol", "xd_test", "image_folder", 1, root=root)
    run("protocol", "xd_train", "image_folder", 1, root=pets)
    from_own = ["protocol", "xd_test", "dtd", 1, "--source", "image_folder"]
    run(*from_own)
    run("protocol", "xd_train", "image_folder", 1, root=zoo)
    run(*from_own, fails="DATASET.TITLE")
    run(*from_own, "DATASET.TITLE", "zoo")
    expected = {("imagenet", "pets"), ("imagenet", "zoo"), ("image_folder@pets", "dtd"), ("image_folder@zoo", "dtd")}
    assert {(f"{ROW}, from {source}", target) for source, target in expected} < set(measured("accuracy"))
