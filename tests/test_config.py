import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from miniatures import pairs

from atprompt.config.layers import RECIPE, TYPED, Layer, origins
from atprompt.config.tree import flatten
from atprompt.engine.configure import chosen, defaults, merge, read_config, relevant
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.loop import Progress
from atprompt.engine.optim import Optimizer, learning_rate
from atprompt.engine.resolve import resolve

ROOT = Path(__file__).parents[1]


def resolved(trainer, dataset, classes="base", shots=16, **more):
    basic = {
        "TRAINER.NAME": trainer,
        "DATASET.NAME": dataset,
        "DATASET.SUBSAMPLE_CLASSES": classes,
        "DATASET.NUM_SHOTS": shots,
    }
    return resolve(merge([basic, {"SEED": 1}, more]))


@pytest.mark.parametrize(
    ("run", "expected"),  # length, epochs, batch size, rate
    [
        (("CoOp", "EuroSAT"), (4, 200, 32, 0.002)),
        (("CoOp", "ImageNet", "all"), (4, 50, 32, 0.002)),
        (("CoOp", "EuroSAT", "all", 2), (16, 100, 32, 0.002)),
        (("CoOp", "ImageNet", "all", 8), (16, 50, 32, 0.002)),
        (("ATPCoOp", "EuroSAT"), (2, 100, 32, 0.002)),
        (("ATPCoOp", "DescribableTextures"), (4, 100, 32, 0.002)),
        (("ATPCoOp", "ImageNet"), (2, 10, 32, 0.002)),
        (("ATPCoOp", "ImageNet", "all"), (4, 10, 32, 0.002)),
        (("ATPCoCoOp", "EuroSAT"), (6, 10, 1, 0.002)),
        (("ATPCoCoOp", "ImageNet", "all"), (4, 5, 1, 0.002)),
        (("MaPLe", "EuroSAT"), (2, 5, 4, 0.0035)),
        (("ATPMaPLe", "EuroSAT"), (4, 10, 4, 0.0035)),
        (("ATPMaPLe", "UCF101"), (2, 5, 4, 0.0035)),
        (("ATPMaPLe", "ImageNet", "all"), (4, 2, 4, 0.0026)),
        (("DePT", "EuroSAT"), (16, 10, 4, 0.0035)),
        (("ATPDePT", "OxfordPets"), (2, 10, 4, 0.0035)),
        (("KgCoOp", "SUN397"), (4, 100, 128, 0.002)),
        (("PromptSRC", "Food101", "all", 4), (4, 50, 4, 0.0025)),
        (("AAPL", "Food101"), (4, 10, 1, 0.002)),
    ],
)
def test_the_authors_settings(run, expected):
    cfg = resolved(*run)
    length = flatten(cfg)[TRAINERS[run[0]].method.key(TRAINERS[run[0]].method.length_name)]
    assert expected == (length, cfg.OPTIM.MAX_EPOCH, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.OPTIM.LR)


@pytest.mark.parametrize("name", TRAINERS.names())
def test_a_method_file_overrides_every_default_of_a_fork_that_matters(name):
    from atprompt import host, plugin

    fork = host.get_cfg_default()
    fork.TRAINER.COOP, fork.TRAINER.COCOOP = (
        type(fork)({"N_CTX": 16, "CTX_INIT": "", "PREC": "fp16"}) for _ in range(2)
    )
    plugin.extend_cfg(fork)
    assert fork.TRAINER.COOP.N_CTX == 16
    fork.merge_from_file(ROOT / f"configs/trainers/{name}/vit_b16.yaml")
    fork.merge_from_list(["TRAINER.NAME", name, "DATASET.NAME", "EuroSAT", "SEED", 1])
    fork.freeze()
    assert relevant(resolve(fork)) == relevant(resolved(name, "EuroSAT", "auto", -1))


def test_the_script_and_the_bare_command_resolve_alike(data, mini, tmp_path):
    environment = {"DATA": str(data), "OUTPUT": str(tmp_path), "PYTHON": sys.executable}
    extra = ["--backbone", mini, "--no-train", "TRAINER.ATPROMPT.ATTRIBUTES", "[color, shape]"]
    script = ["bash", ROOT / "scripts/atprompt/base2new_train.sh", "eurosat", "0", *extra]
    bare = [sys.executable, ROOT / "train.py", "--trainer", "ATPCoOp", "--root", data, "--seed", "0"]
    bare += [
        "--dataset-config-file",
        "configs/datasets/eurosat.yaml",
        "--config-file",
        "configs/trainers/ATPCoOp/vit_b16.yaml",
    ]
    bare += ["DATASET.NUM_SHOTS", "16", "DATASET.SUBSAMPLE_CLASSES", "base", *extra]
    configs = []
    for command in (script, bare):
        out = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, text=True, stdout=subprocess.PIPE, check=True
        ).stdout
        configs.append(flatten(yaml.safe_load(out[out.index("DATALOADER:") :])) | {"OUTPUT_DIR": ""})
    assert configs[0] == configs[1]
    assert (configs[0]["SEED"], configs[0]["TRAINER.ATPROMPT.ATTRIBUTES"]) == (0, ["color", "shape"])
    assert not list(tmp_path.iterdir())


def test_what_is_set_last_wins_and_automatic_values_override_nothing(tmp_path):
    (tmp_path / "data.yaml").write_bytes(
        b"\xef\xbb\xbfOPTIM:\r\n  MAX_EPOCH: 7\r\n  LR: 1e-3\r\nTRAINER: {ATPROMPT: {ATTRIBUTES: [size]}}"
    )
    layers = [read_config(tmp_path / "data.yaml"), read_config("configs/trainers/ATPCoOp/vit_b16.yaml")]
    layers += [{"TRAINER.NAME": "ATPCoOp", "DATASET.NAME": "EuroSAT"}]
    cfg = resolve(merge(layers))
    assert (cfg.OPTIM.MAX_EPOCH, cfg.OPTIM.LR, cfg.TRAINER.ATPROMPT.ATTRIBUTES) == (7, 0.001, ["size"])
    for typed in ("[on, land use]", "on,land use", '["on", "land use"]', "('on','land use',)"):
        assert merge([*layers, {"TRAINER.ATPROMPT.ATTRIBUTES": typed}]).TRAINER.ATPROMPT.ATTRIBUTES == [
            "on",
            "land use",
        ]


def test_schedules():
    optim = defaults().OPTIM
    rates = [learning_rate(optim, 0.002, epoch, 10) * 1e3 for epoch in range(10)]
    assert rates == pytest.approx([0.01, 2, 1.9511, 1.8090, 1.5878, 1.3090, 1, 0.69098, 0.41221, 0.19098], rel=1e-4)
    optim.WARMUP_EPOCH, optim.STEPSIZE, schedulers = 0, (2, 3), torch.optim.lr_scheduler
    for optim.LR_SCHEDULER, make in [
        ("single_step", lambda o: schedulers.StepLR(o, 3)),
        ("multi_step", lambda o: schedulers.MultiStepLR(o, [2, 3])),
    ]:
        scheduler = make(torch.optim.SGD([torch.zeros(1)], lr=1))
        for epoch in range(8):
            assert learning_rate(optim, 1, epoch, 8) == pytest.approx(scheduler.get_last_lr()[0])
            scheduler.optimizer.step()
            scheduler.step()


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        ("ATPCoOp", {"TRAINER.NAME": "ATPCop"}, "Did you mean ATPCoOp?"),
        ("ATPCoOp", {"DATASET.NAME": "eurosat"}, "Did you mean EuroSAT?"),
        ("ATPCoOp", {"OPTIM.MAX_EPOCHS": 3}, "Did you mean OPTIM.MAX_EPOCH?"),
        ("ATPCoOp", {"OPTIM.LR": "fast"}, "OPTIM.LR takes a number"),
        ("ATPCoOp", {"TRAINER.COOP.N_CTX": 0}, "must be above 0"),
        ("ATPCoOp", {"TRAINER.COOP.N_CTX": 40}, "class 'Annual Crop Land' has"),
        ("ATPCoOp", {"TRAINER.ATPROMPT.ATTRIBUTES": "[]"}, "is empty"),
        ("ATPCoOp", {"TRAINER.COOP.CLASS_TOKEN_POSITION": "middle"}, "two attributes or more"),
        ("ATPCoOp", {"TRAINER.ATPROMPT.DROP": "full"}, "needs deep prompts"),
        ("ATPCoOp", {"TRAINER.MAPLE.N_CTX": 3}, "has no effect on ATPCoOp"),
        ("CoOp", {"TRAINER.ATPROMPT.ATTRIBUTES": "color"}, "has no effect on CoOp"),
        ("CoOp", {"MODEL.INIT_WEIGHTS": "x"}, "There is no model at x"),
        ("ZeroshotCLIP", {"MODEL.INIT_WEIGHTS": "x"}, "has no effect"),
        ("CoOp", {"OPTIM.GAMMA": 0.5}, "OPTIM.GAMMA, set by the command line, has no effect unless"),
        ("CoOp", {"OPTIM.GAMMA": 0.1}, "OPTIM.GAMMA, set by the command line, has no effect unless"),
        ("CoOp", {"OPTIM.GAMMA": 0.5, "OPTIM.LR_SCHEDULER": "single_step"}, "with a STEPSIZE"),
        ("CoOp", {"OPTIM.STEPSIZE": 3, "OPTIM.ADAM_BETA1": 0.5}, "adamw. OPTIM.STEPSIZE"),
        ("CoOp", {"OPTIM.WARMUP_MIN_LR": 0.1}, "WARMUP_TYPE linear"),
        ("CoOp", {"OPTIM.NAME": "adam", "OPTIM.MOMENTUM": 0.5}, "unless OPTIM.NAME is sgd"),
        ("CoOp", {"DATASET.SOURCE_DOMAINS": "photo"}, "only on Dassl's own"),
        ("ZeroshotCLIP", {"OPTIM.LR": 0.1}, "no effect on ZeroshotCLIP"),
        ("DePT", {"TRAINER.LINEAR_PROBE.WEIGHT": 1.5}, "at most 1"),
        ("AAPL", {"TRAINER.AAPL.CONSTRAINTS": 3}, "Choose from: 4, 2"),
        ("CoOp", {"INPUT.SIZE": "(64, 64)"}, "this backbone takes (32, 32)"),
        ("CoOp", {"INPUT.RRCROP_SCALE": "8, 100"}, "must be at most 1"),
        ("CoOp", {"DATASET.NUM_SHOTS": -2}, "must be -1 or more"),
        ("MMRLpp", {"TRAINER.MMRLPP.N_REP_TOKENS": 100}, "must be at most 64"),
        ("CoOp", {"DATASET.ROOT": "/nowhere"}, "2750   (missing)"),
        ("CoOp", {"DATASET.NAME": "ImageNet", "TEST.FINAL_MODEL": "best_val"}, "no validation images"),
        ("CoOp", {"DATASET.NAME": "ImageNetA", "DATASET.SUBSAMPLE_CLASSES": "all"}, "only test images"),
        ("MaPLe", {"TRAINER.MAPLE.PROMPT_DEPTH": 9}, "has 3 blocks"),
        ("AAPL", {"TRAINER.AAPL.AUGMENTATIONS": "[blur, blur]"}, "two or more"),
        ("AAPL", {"TRAINER.AAPL.AUGMENTATIONS": "[blur, sobol]"}, "Did you mean sobel?"),
        ("AttributeSearch", {"TRAINER.SEARCH.BASES": "a,b,c,d,e,f,g,h,i"}, "511 candidates"),
        ("AttributeSearch", {"DATASET.SUBSAMPLE_CLASSES": "new"}, "must not see novel"),
    ],
)
def test_refusals_come_before_anything_is_written(train, tmp_path, trainer, settings, message):
    train(trainer, **settings, fails=message)
    assert not (tmp_path / "run").exists()


def test_help_does_not_import_torch():
    code = "import sys; from atprompt.cli import COMMANDS, main\n"
    code += "for c in COMMANDS:\n try: main([c, '--help'])\n except SystemExit: pass"
    out = subprocess.check_output([sys.executable, "-c", f"{code}\nassert 'torch' not in sys.modules"], text=True)
    assert "--eval-only" in out and "--top-k" in out


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.05)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.05)),
        ("amsgrad", lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.05, amsgrad=True)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.05)),
    ],
)
def test_optimizers_equal_pytorchs_classes(name, make):
    optim = defaults().OPTIM
    optim.NAME, optim.LR, optim.WEIGHT_DECAY = name, 0.1, 0.05
    a, b = (torch.linspace(-1, 2, 9).requires_grad_() for _ in range(2))
    ours, theirs = Optimizer([(a, 1.0)], optim, loss_scale=64), make([b])
    for step in range(6):
        if step in (0, 3):  # these updates must leave no trace
            ours.descend((a * torch.inf).sum())
        ours.descend((a * step).sin().sum())
        theirs.zero_grad()
        (b * step).sin().sum().backward()
        theirs.step()
    torch.testing.assert_close(a, b)
    assert (ours.skipped, ours.state["scale"]) == (2, 16)


def test_the_loss_scale_saves_gradients_that_fp16_would_lose_and_grows_again(monkeypatch):
    monkeypatch.setattr("atprompt.engine.optim.GROWTH_STEPS", 3)
    optim = defaults().OPTIM
    optim.LR, optim.MOMENTUM, optim.WEIGHT_DECAY = 1.0, 0.0, 0.0
    moves = {}
    for scale in (None, 2.0**10):
        weight = torch.zeros(1, requires_grad=True)
        optimizer = Optimizer([(weight, 1.0)], optim, scale)
        for _ in range(3):
            optimizer.descend(weight.half().float().sum() * 1e-8)
        moves[scale] = -weight.item()
    assert moves == {None: 0, 2.0**10: pytest.approx(3e-8, rel=0.01)}
    assert optimizer.state["scale"] == 2**11


def test_the_config_knows_which_layer_set_each_value():
    files = Layer("mine.yaml", {"OPTIM.LR": 0.1, "OPTIM.GAMMA": 0.1, "TRAINER.COOP.W": 8.0})
    typed = Layer(TYPED, {"TRAINER.NAME": "KgCoOp", "DATASET.NAME": "EuroSAT", "OPTIM.LR": "0.2"})
    cfg = resolve(merge([files, typed]))
    found = [origins(cfg).get(key) for key in ("OPTIM.LR", "TRAINER.COOP.W", "OPTIM.MAX_EPOCH", "OPTIM.MOMENTUM")]
    assert found == [TYPED, "mine.yaml", RECIPE, None]
    assert chosen(cfg)["TRAINER.COOP.W"] == 8 and "OPTIM.MAX_EPOCH" not in chosen(cfg)  # chosen, though the default


def test_help_and_the_manual_list_the_declared_keys(cli):
    assert "TRAINER.AAPL.MARGIN" in cli("train", "--trainer", "AAPL", "--help")
    assert "OPTIM.LR" not in cli("keys", "ZeroshotCLIP")
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8").endswith(cli("keys", "--format", "markdown"))


def test_a_run_on_a_vit_imports_nothing_heavy(settings_for):
    code = (
        "import sys; from atprompt.cli import main\ntry: main(sys.argv[1:])\nexcept SystemExit as e: assert not e.code"
    )
    check = "assert not {'torchvision', 'timm', 'torch._dynamo', 'sklearn', 'matplotlib'} & set(sys.modules)"
    command = [sys.executable, "-c", f"{code}\n{check}", "train", *pairs(settings_for("ATPCoOp"))]
    subprocess.run(command, check=True, env=os.environ | {"ATPROMPT_HOST": "builtin"})


def test_two_parameters_that_share_a_gradient_are_unscaled_once():
    optim = defaults().OPTIM
    optim.LR, optim.WEIGHT_DECAY = 1.0, 0.0
    context, residual = (torch.zeros(20, requires_grad=True) for _ in range(2))
    Optimizer([(context, 1.0), (residual, 1.0)], optim, loss_scale=128).descend((context + residual).exp().sum())
    assert context.tolist() == residual.tolist() == [-1] * 20


def test_a_run_that_resumes_in_fp16_has_its_loss_scale():
    rated, optim = [(torch.zeros(1, requires_grad=True), 1.0)], defaults().OPTIM
    exact, half = (Progress([Optimizer(rated, optim, scale)]) for scale in (None, 128))
    half.restore(exact.tensors(), torch.device("cpu"))
    assert half.optimizers[0].state["scale"] == 128


def test_a_value_set_through_yacs_is_chosen():
    cfg = merge([{"TRAINER.NAME": "KgCoOp", "DATASET.NAME": "EuroSAT"}])
    cfg.defrost()
    cfg.merge_from_list(["OPTIM.LR", 0.5, "TRAINER.COOP.W", 3.0])
    cfg = resolve(cfg)
    assert (cfg.OPTIM.LR, cfg.TRAINER.COOP.W) == (0.5, 3)


def test_a_config_file_as_people_write_it(train, tmp_path, monkeypatch):
    (file := tmp_path / "mine.yaml").write_text("OPTIM:\n  LR: 0.1\nSEED: 1\nOPTIM:\n  MOMENTUM: 0.5\n")
    train("CoOp", "--config-file", file, fails="line 4 repeats OPTIM")
    monkeypatch.setenv("HOME", str(tmp_path))
    train("ZeroshotCLIP", OUTPUT_DIR="~/here")
    assert (tmp_path / "here/results.json").is_file()
