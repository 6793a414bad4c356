"""The releases' command lines mean here what they mean there. The expected values are from each release's code."""

import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from atprompt.config.reading import read_yaml
from atprompt.config.tree import flatten, nest
from atprompt.engine.configure import defaults, merge
from atprompt.engine.declaration import TRAINERS
from atprompt.errors import UserError
from atprompt.releases.commands import Command, translate

# Like every method file for Dassl, this spells out CLIP's preprocessing. It names no context.
RELEASE_FILE = {
    "INPUT.SIZE": "(32, 32)",
    "INPUT.INTERPOLATION": "bicubic",
    "INPUT.PIXEL_MEAN": [0.48, 0.46, 0.41],
    "INPUT.PIXEL_STD": [0.27, 0.26, 0.28],
    "INPUT.TRANSFORMS": ["random_resized_crop", "normalize"],
    "DATALOADER.TRAIN_X.BATCH_SIZE": 4,
    "OPTIM.NAME": "sgd",
    "OPTIM.LR": 0.01,
    "OPTIM.MAX_EPOCH": 2,
    "OPTIM.LR_SCHEDULER": "cosine",
    "OPTIM.WARMUP_EPOCH": 1,
    "OPTIM.WARMUP_TYPE": "constant",
    "OPTIM.WARMUP_CONS_LR": "1e-5",
}
ON = "ATPROMPT.USE_ATPROMPT True"


def words(text):
    """KEY VALUE pairs, in which `TRAINER.` may be left out."""
    pairs = zip(text.split()[::2], text.split()[1::2])
    top = r"(DATASET|OPTIM|TEST|TRAIN|MODEL|LOSS|TRAINER)\."
    return {key if re.match(top, key) else f"TRAINER.{key}": value for key, value in pairs}


def read(trainer, pairs="", file=RELEASE_FILE, dataset="EuroSAT", **how):
    command = Command({"DATASET.NAME": dataset}, file, {"TRAINER.NAME": trainer}, words(pairs), **how)
    return translate(command, flatten(defaults()), TRAINERS.names())


@pytest.fixture
def command(cli, data, mini, tmp_path, monkeypatch):
    """`atprompt train` on EuroSAT, from a folder of its own, with a method file if one is given."""
    monkeypatch.chdir(tmp_path)

    def run(trainer, pairs="", *flags, file=None, fails=None):
        if file is not None:
            Path("method.yaml").write_text(yaml.safe_dump(nest(file)))
            flags += ("--config-file", "method.yaml")
        common = ["--root", data, "--dataset", "eurosat", "--backbone", mini, "--seed", 1]
        settings = [word for pair in words(pairs).items() for word in pair]
        return cli("train", "--trainer", trainer, *common, *flags, *settings, fails=fails)

    return run


@pytest.fixture
def resolved(command):
    """The resolved settings of a command, and what it printed before them."""

    def run(*args, **kwargs):
        log, _, config = command(*args, "--no-train", **kwargs).partition("DATALOADER:")
        return flatten(yaml.safe_load(f"DATALOADER:{config}")), log

    return run


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_atprompts_trainer_name_and_numbered_keys(resolved):
    cfg, log = resolved("CoOp_ATP", f"{ON} ATPROMPT.N_ATT1 2")
    assert (cfg["TRAINER.NAME"], cfg["TRAINER.ATPROMPT.N_ATT"]) == ("ATPCoOp", 2)
    assert cfg["TRAINER.ATPROMPT.ATTRIBUTES"] == ["habitat"]
    assert "CoOp_ATP runs as ATPCoOp" in log


@pytest.mark.parametrize(
    ("file", "flags", "context", "said"),
    [
        (RELEASE_FILE, [], (16, ""), "defaults of CoOp's release"),
        (RELEASE_FILE, ["--defaults", "ours"], (4, "a photo of a"), "our settings"),
        ({"OPTIM.LR": 0.01}, [], (4, "a photo of a"), "our settings"),
        (
            {"INPUT.TRANSFORMS": RELEASE_FILE["INPUT.TRANSFORMS"]},
            ["--defaults", "release"],
            (16, ""),
            "defaults of CoOp's release",
        ),
    ],
)
def test_the_method_file_decides_whose_defaults_apply(resolved, file, flags, context, said):
    cfg, log = resolved("CoOp", "DATASET.SUBSAMPLE_CLASSES base", *flags, file=file)
    assert (cfg["TRAINER.COOP.N_CTX"], cfg["TRAINER.COOP.CTX_INIT"]) == context
    assert said in log


def test_a_phrase_sets_the_length(resolved):
    cfg, log = resolved("CoOp", "COOP.N_CTX 16", "TRAINER.COOP.CTX_INIT", "a photo of a")
    assert (cfg["TRAINER.COOP.N_CTX"], cfg["TRAINER.COOP.CTX_INIT"]) == (4, "a photo of a")
    assert "sets the length" in log


def test_kgcoops_phrase_is_a_switch(resolved):
    for pairs, file in [("COOP.CTX_INIT True", None), ("", RELEASE_FILE | {"TRAINER.COOP.CTX_INIT": True})]:
        cfg, _ = resolved("KgCoOp", pairs, file=file)
        assert (cfg["TRAINER.COOP.N_CTX"], cfg["TRAINER.COOP.CTX_INIT"]) == (4, "a photo of a")


def test_promptkd_trains_and_ends_its_log_with_the_novel_classes(command, teacher):
    pairs = f"PROMPTKD.TEACHER_NAME {teacher} PROMPTKD.PROMPT_DEPTH_TEXT 9 PROMPTKD.PROJECT_LAYER 2"
    pairs += " PROMPTKD.CE_WEIGHT 0.0 MODAL base2novel DATASET.NUM_SHOTS 0"
    pairs += " PROMPTKD.PROMPT_DEPTH_VISION 2 PROMPTKD.TEACHER_DEPTH 2 PROMPTKD.TEACHER_EPOCHS 1"
    assert "one is trained first" in command("PromptKD", pairs, "--no-train")

    file = RELEASE_FILE | {"TEST.FINAL_MODEL": "best_val"}
    assert "The last epoch is tested" in command("PromptKD", pairs, "--output-dir", "kd", file=file)
    assert [results(folder)["classes"] for folder in ("kd/teacher", "kd", "kd/novel")] == ["base", "base", "new"]
    log = Path("kd/log.txt").read_text()
    logged = [float(found) for found in re.findall(r"\* accuracy: ([\d.]+)%", log)]
    assert logged == [round(results(folder)["accuracy"], 1) for folder in ("kd", "kd/novel")]
    command("PromptKD", pairs, "--output-dir", "kd", file=file)
    assert Path("kd/log.txt").read_text() == log


def test_promptkd_finds_its_teacher_where_the_release_keeps_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    places = {
        "base2novel": Path("teacher_model/EuroSAT/VLPromptLearner/model-best.pth.tar"),
        "cross": Path("teacher_model/ImageNet-xd/VLPromptLearner_large/model.pth.tar-20"),
    }
    with pytest.raises(UserError, match="needs a teacher trained on ImageNet"):
        read("PromptKD", "MODAL cross")
    for mode, file in places.items():
        file.parent.mkdir(parents=True)
        file.touch()
        translation = read("PromptKD", f"MODAL {mode} DATASET.NUM_SHOTS 0")
        assert translation.settings["TRAINER.PROMPTKD.TEACHER"] == str(file)
        assert bool(translation.second_test) == (mode == "base2novel")


@pytest.mark.parametrize(
    ("trainer", "ours", "both", "training", "epoch"),
    [
        ("ExtrasLinearProbeCoOp", "DePT", "", "LINEAR_PROBE.WEIGHT 0.6", -1),
        ("KgCoOp", "KgCoOp", "COOP.CTX_INIT True COOP.CSC False", "COOP.W 8.0", 2),
        ("CoCoOp_ATP", "ATPCoCoOp", f"{ON} ATPROMPT.N_ATT1 2 COCOOP.N_CTX 2 COCOOP.CTX_INIT a_photo_of_a", "", 2),
        ("MaPLe", "MaPLe", "MAPLE.PROMPT_DEPTH 2 TEST.FINAL_MODEL best_val", "", 2),
    ],
)
def test_a_training_script_and_then_its_test_script(command, trainer, ours, both, training, epoch):
    both += " DATASET.NUM_SHOTS 2"
    command(trainer, f"{both} {training} DATASET.SUBSAMPLE_CLASSES base", "--output-dir", "base", file=RELEASE_FILE)
    flags = ["--output-dir", "new", "--model-dir", "base", "--load-epoch", epoch, "--eval-only"]
    command(trainer, f"{both} DATASET.SUBSAMPLE_CLASSES new", *flags, file=RELEASE_FILE)
    assert (results("new")["trainer"], results("new")["classes"]) == (ours, "new")
    assert results("new")["prompt"] == results("base")["prompt"]


def test_two_tests_that_a_script_sends_to_one_folder_are_both_kept(command):
    for length in (2, 3):
        command("CoOp", f"COOP.N_CTX {length} DATASET.NUM_SHOTS 1", "--output-dir", f"n{length}", file=RELEASE_FILE)
    for length in (2, 3, 3, 2):
        command("CoOp", "", "--output-dir", "test", "--model-dir", f"n{length}", "--eval-only", file=RELEASE_FILE)
    tested = {str(file.parent): results(file.parent)["prompt"] for file in Path("test").rglob("results.json")}
    assert tested == {"test": results("n2")["prompt"], "test/2": results("n3")["prompt"]}


def test_zero_shot_with_a_file_for_training(command):
    log = command("ZeroshotCLIP", "", "--output-dir", "zs", "--eval-only", file=RELEASE_FILE)
    assert "OPTIM.MAX_EPOCH" in log and results("zs")["total"] == 18


@pytest.mark.parametrize(
    ("trainer", "pairs", "expected"),
    [
        ("CoCoOp", "", "COCOOP.N_CTX 16"),
        ("CoOp", "COOP.CTX_INIT a_photo COOP.CSC True", "COOP.CSC False"),
        ("CoOp", "COOP.CTX_INIT True COOP.N_CTX 5", "COOP.CTX_INIT a_centered_satellite_photo_of"),
        ("CoOp", "DATASET.NUM_SHOTS 0 TRAIN.CHECKPOINT_FREQ -1", "DATASET.NUM_SHOTS -1 TRAIN.CHECKPOINT_FREQ 0"),
        ("KgCoOp", "COOP.CTX_INIT a_map_of", "COOP.CTX_INIT a_photo_of_a COOP.W 1.0"),
        ("MaPLe", "", "MAPLE.N_CTX 2 MAPLE.CTX_INIT a_photo_of_a MAPLE.PROMPT_DEPTH 9"),
        ("PromptSRC", "", "PROMPTSRC.GPA_MEAN 15.0 PROMPTSRC.PROMPT_DEPTH_TEXT 9"),
        ("PromptKD", "", "PROMPTKD.KD_WEIGHT 1.0 PROMPTKD.RECIPE release DATASET.NUM_SHOTS 16"),
        ("AAPL_visualize", "TEST.FINAL_MODEL best_val", "NAME AAPL AAPL.ALPHA 0.2 TEST.FINAL_MODEL last_step"),
        ("ExtrasLinearProbeCoOp", "", "LINEAR_PROBE.LR_MULT 6.5 LINEAR_PROBE.WEIGHT 0.7 COOP.N_CTX 16"),
        ("ExtrasLinearProbeCoOp", "OPTIM.LR_EXP 3", "LINEAR_PROBE.LR_MULT 3.0"),
        ("ExtrasLinearProbeCoOp", "OPTIM.STAGED_LR False OPTIM.LR_EXP 3", "LINEAR_PROBE.LR_MULT 1.0"),
        ("DePT", "", "LINEAR_PROBE.LR_MULT 1.0"),
        ("DePT_ATP", ON, "NAME ATPDePT LINEAR_PROBE.LR_MULT 1.0 COOP.N_CTX 16 ATPROMPT.N_ATT 4"),
        ("CoOp_ATP", "ATPROMPT.N_ATT1 2", "NAME CoOp"),
        ("CoOp_ATP", f"{ON} ATPROMPT.N_ATT1 2 ATPROMPT.N_ATT2 6", "ATPROMPT.N_ATT 2"),  # EuroSAT has one attribute
        ("CoOp_ATP", f"{ON} ATPROMPT.ATT1_TEXT size ATPROMPT.ATT2_TEXT age", "ATPROMPT.ATTRIBUTES ['size','age']"),
        ("CoCoOp_ATP", "COOP.USE_ATPROMPT True COOP.N_ATT1 2", "NAME ATPCoCoOp ATPROMPT.N_ATT 2"),
        (
            "AttributeCompute",
            "COOP.N_CTX 3 COOP.N_ATT1 2 COOP.N_ATT2 9 COOP.ATT1_TEXT size COOP.ATT2_TEXT age",
            "NAME AttributeSearch SEARCH.N_CTX 3 SEARCH.N_ATT 2 SEARCH.BASES ['size','age'] SEARCH.PREC fp32",
        ),
    ],
)
def test_meanings(trainer, pairs, expected):
    cfg = flatten(merge([read(trainer, pairs).settings]))
    found = {key: str(cfg[key]).replace(", ", ",").replace(" ", "_") for key in words(expected)}
    assert found == words(expected)


@pytest.mark.parametrize(("trainer", "pairs"), [("MaPLe", "MAPLE.N_CTX 5"), ("MaPLe_ATP", ON)])
def test_random_starts_despite_a_phrase(trainer, pairs):
    assert read(trainer, f"{pairs} MAPLE.CTX_INIT a_photo_of_a").settings["TRAINER.MAPLE.CTX_INIT"] == ""


def test_a_file_without_an_optimiser_gets_dassls():
    file = {key: value for key, value in RELEASE_FILE.items() if key.startswith("INPUT.")}
    optim = merge([read("CoOp", file=file).settings]).OPTIM
    assert (optim.NAME, optim.LR, optim.MAX_EPOCH, optim.LR_SCHEDULER) == ("adam", 0.0003, 10, "single_step")
    assert optim.WARMUP_EPOCH == 0


def test_unread_keys_are_dropped_with_one_line():
    pairs = "MAPLE.N_CTX 3 IVLP.N_CTX_TEXT 2 COOP.W 2 LOSS.T 1 OPTIM.GAMMA 0.5 OPTIM.WARMUP_MIN_LR 0.1"
    pairs += " DATASET.SOURCE_DOMAINS art"
    translation = read("CoOp", pairs)
    assert translation.settings == read("CoOp").settings
    (line,) = (remark for remark in translation.remarks if "Left out" in remark)
    assert re.findall(r"[A-Z]+\.[A-Z_.]*[A-Z]", line) == list(words(pairs))


def test_every_cause_is_refused_at_once(command):
    pairs = f"{ON} ATPROMPT.ATT1_TEXT size ATPROMPT.ATT2_TEXT age ATPROMPT.N_ATT1 2 LINEAR_PROBE.TYPE similarity"
    error = command("DePT_ATP", f"{pairs} OPTIM.LR fast COOP.N_CXT 2", file=RELEASE_FILE, fails="4 settings")
    for cause in ("N_ATT2 is 4", "TYPE is 'similarity'", "OPTIM.LR takes a number", "Did you mean TRAINER.COOP.N_CTX"):
        assert cause in error
    assert not Path("output").exists()


@pytest.mark.parametrize(
    ("trainer", "pairs", "file", "message"),
    [
        ("ProGrad", "", RELEASE_FILE, "lacks the trainer ProGrad"),
        ("CoOp", "COOP.CTX_INIT True", RELEASE_FILE, "pads or cuts"),
        ("KgCoOp", "COOP.CSC True", RELEASE_FILE, "implements only False"),
        ("PromptKD", "DATASET.NUM_SHOTS 4", RELEASE_FILE, "Use 0 for all images"),
        ("PromptKD", "MODAL both", {}, "base2novel, cross"),
        ("CoOp_ATP", "ATPROMPT.ATT_NUM 2 ATPROMPT.ATT1_TEXT size", {}, "need a word each"),
        ("CoOp", ON, {}, "starts with ATP"),
        ("ATPCoOp", "ATPROMPT.USE_ATPROMPT False", {}, "implements only True"),
    ],
)
def test_refusals(trainer, pairs, file, message):
    with pytest.raises(UserError, match=message):
        read(trainer, pairs, file)


def test_aapls_flags(resolved):
    cfg, log = resolved("AAPL", "", "--alpha", 1, "--beta", 2, "--margin", 0.5, file=RELEASE_FILE)
    assert [cfg[f"TRAINER.AAPL.{key}"] for key in ("ALPHA", "BETA", "MARGIN")] == [1, 2, 0.5]
    assert "MARGIN takes effect" in log


PACKAGED = sorted(Path(str(files("atprompt.configs"))).glob("trainers/*/*.yaml"))


@given(st.sampled_from(PACKAGED), st.sets(st.sampled_from(sorted(RELEASE_FILE.keys() - {"INPUT.SIZE"}))))
def test_edited_copies_of_our_files_are_not_translated(path, edited):
    trainer = path.parent.name
    file = flatten(read_yaml(path)) | {key: RELEASE_FILE[key] for key in edited}
    untranslated = merge([file, {"TRAINER.NAME": trainer, "DATASET.NAME": "EuroSAT"}])
    assert merge([read(trainer, file=file).settings]) == untranslated


@pytest.mark.parametrize("trainer", ["KgCoOp", "DePT", "ATPCoOp", "AAPL", "AttributeSearch", "ZeroshotCLIP"])
def test_a_saved_config_is_ours(resolved, trainer):
    saved, _ = resolved(trainer, "DATASET.NUM_SHOTS 2")
    again, log = resolved(trainer, "", file=saved)
    assert again == saved and "our settings" in log


def test_retrain_reaches_a_releases_test(command):
    test = ["--output-dir", "test", "--model-dir", "run", "--eval-only"]
    command("CoOp", "DATASET.NUM_SHOTS 1", "--output-dir", "run", file=RELEASE_FILE)
    command("CoOp", "", *test, file=RELEASE_FILE)
    command("CoOp", "DATASET.NUM_SHOTS 2", "--output-dir", "run", "--retrain", file=RELEASE_FILE)
    command("CoOp", "", *test, file=RELEASE_FILE, fails="Add --retrain")
    command("CoOp", "", *test, "--retrain", file=RELEASE_FILE)
    assert Path("test/replaced/1/results.json").is_file()


@pytest.fixture
def step(cli, data, mini):
    """`atprompt protocol` on EuroSAT with seed 2, and with a method file."""

    def run(name, file, *flags, fails=None):
        Path("method.yaml").write_text(yaml.safe_dump(nest(file)))
        common = ["--root", data, "--backbone", mini, "--config-file", "method.yaml"]
        return cli("protocol", name, "eurosat", 2, *common, *flags, fails=fails)

    return run


def test_a_protocol_reads_a_releases_file_as_train_does(step, command):
    file = RELEASE_FILE | words(f"{ON} ATPROMPT.N_ATT1 3 COOP.CTX_INIT a_photo_of_a")
    assert "defaults of ATPrompt's release" in step("base2new_train", file, "--trainer", "CoOp_ATP")
    step("base2new_test", file, "--trainer", "CoOp_ATP")
    trained, tested = (f"output/base2new/{s}/eurosat/shots_16/ATPCoOp/seed2" for s in ("train_base", "test_new"))
    assert (results(tested)["prompt"], results(tested)["classes"]) == ("[att1×3] habitat [ctx×16] {}.", "new")
    pairs = "DATASET.NUM_SHOTS 16 DATASET.SUBSAMPLE_CLASSES base"
    assert "finished already" in command("CoOp_ATP", pairs, "--seed", 2, "--output-dir", trained, file=file)
    step("base2new_train", RELEASE_FILE, "--trainer", "PromptKD", fails="has a protocol of its own")


def test_a_protocols_arguments_win_over_its_file_and_its_folder_follows_its_pairs(step):
    file = words("NAME CoOp DATASET.NAME UCF101 DATASET.NUM_SHOTS 4 DATASET.SUBSAMPLE_CLASSES base OPTIM.MAX_EPOCH 1")
    file |= {"SEED": 7, "OUTPUT_DIR": "elsewhere", "DATASET.ROOT": "nowhere"}
    for name in ("base2new_train", "base2new_test"):
        step(name, file, "--shots", 1)
    found = results("output/base2new/test_new/eurosat/shots_1/CoOp/seed2")
    assert [found[key] for key in ("dataset", "shots", "seed", "classes")] == ["EuroSAT", 1, 2, "new"]
    step("fewshot", file, "SEED", 3)
    assert results("output/fewshot/eurosat/shots_4/CoOp/seed3")["seed"] == 3
    step("fewshot", file, "DATASET.NUM_SHOTS", "all", fails="takes a whole number")
