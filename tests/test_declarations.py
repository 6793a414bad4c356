"""What a user's own trainer or dataset declares takes effect, and changes no other."""

import json

import pytest
import torch

from atprompt.data.dataset import DATASETS, SplitFileDataset
from atprompt.engine.configure import merge
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.method import CONTEXT_KEYS, Method
from atprompt.engine.resolve import resolve
from atprompt.engine.trainer import Trainer
from atprompt.errors import UserError


@pytest.fixture
def define(monkeypatch):
    """Make a trainer or a dataset that only this test knows."""
    for catalogue in (TRAINERS, DATASETS):
        catalogue.discover()
        for owner in (catalogue, catalogue.hosts_registry):
            for name, table in list(vars(owner).items()):
                if isinstance(table, dict):
                    monkeypatch.setattr(owner, name, dict(table))
    return lambda name, base, **members: type(name, (base,), members)


def method_with(**keys):
    return type("Own", (Method,), {"keys": keys})


def resolved(trainer, dataset="EuroSAT", classes="base", shots=16, **more):
    data = {"DATASET.NAME": dataset, "DATASET.SUBSAMPLE_CLASSES": classes, "DATASET.NUM_SHOTS": shots}
    return resolve(merge([{"TRAINER.NAME": trainer} | data | more]))


def schedule(trainer, *task):
    cfg, method = resolved(trainer, *task), TRAINERS[trainer].method
    options = cfg.TRAINER[method.group()]
    prompt = options[method.length_name], options[method.init_name]
    return cfg.OPTIM.MAX_EPOCH, cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.OPTIM.LR, *prompt


@pytest.mark.parametrize("named", ["CoOp", "DePT", "AAPL"])
@pytest.mark.parametrize("task", [("EuroSAT", "base"), ("ImageNet", "all"), ("UCF101", "all", 2)])
def test_a_recipe_reaches_a_method_with_its_own_keys(define, named, task):
    own = define("Own", Trainer, method=method_with(OWN=CONTEXT_KEYS), recipe=named)
    define("ATPOwn", own, anchored=True)
    assert schedule("Own", *task) == schedule(named, *task)
    assert schedule("ATPOwn", *task) == schedule(f"ATP{named}", *task)


def test_a_recipe_wins_over_that_of_a_base_and_loses_to_a_declared_length(define):
    define("Deep", TRAINERS["MaPLe"], recipe="CoOp")
    assert schedule("Deep") == (200, 32, 0.002, 4, "a photo of a")
    define("Lengthy", Trainer, method=method_with(LONG=CONTEXT_KEYS | {"N_CTX": 8}), recipe="CoOp")
    assert schedule("Lengthy") == (200, 32, 0.002, 8, "")


def test_a_recipe_of_steps_or_of_epochs_takes_effect_or_is_refused(define):
    lora = TRAINERS["CLIPLoRA"]
    define("ByEpochs", lora, recipe="CoOp")
    assert resolved("ByEpochs").OPTIM.MAX_EPOCH == 200
    define("BySteps", lora, method=type("Own", (lora.method,), {"keys": {"OWN": lora.method.keys["CLIPLORA"]}}))
    assert resolved("BySteps").TRAINER.OWN.STEPS_PER_SHOT == 500
    define("Plain", Trainer, recipe="CLIPLoRA")
    with pytest.raises(UserError, match="counts steps"):
        resolved("Plain")
    assert resolved("Plain", **{"OPTIM.MAX_EPOCH": 3}).OPTIM.LR == 0.0002


@pytest.mark.parametrize("imported_first", [False, True])
def test_trainers_that_declare_one_key_each_get_their_own_default(define, monkeypatch, imported_first):
    own = define("Own", Trainer, method=method_with(COOP=CONTEXT_KEYS | {"W": 2, "N_CTX": 8}))
    if imported_first:  # as with --import
        monkeypatch.setattr(TRAINERS, "_classes", {"Own": own} | TRAINERS._classes)
    found = {name: resolved(name).TRAINER.COOP for name in ("Own", "KgCoOp")}
    found = {name: (options.W, options.N_CTX, options.CTX_INIT) for name, options in found.items()}
    assert found == {"Own": (2, 8, ""), "KgCoOp": (8, 4, "a photo of a")}
    assert resolved("Own", **{"TRAINER.COOP.W": -1}).TRAINER.COOP.W == -1


def test_a_trainer_without_steps_runs_no_epochs(define, train, tmp_path):
    define("Closed", Trainer, takes_steps=False)
    (file := tmp_path / "method.yaml").write_text("OPTIM: {MAX_EPOCH: 10}")  # Dassl's default
    train("Closed")
    train("Closed", "--config-file", file, OUTPUT_DIR=tmp_path / "listed")
    assert all("epoch [" not in (tmp_path / run / "log.txt").read_text() for run in ("run", "listed"))


def test_a_frozen_parameter_is_neither_trained_nor_counted(define, build):
    class Frozen(Method):
        def build(self):
            super().build()
            self.gain = torch.nn.Parameter(torch.ones(3), requires_grad=False)

    define("Frozen", Trainer, method=Frozen)
    trainer = build("Frozen")
    trainer.train()
    assert trainer.results["trained_parameters"] == 4 * 64 and trainer.model.gain.tolist() == [1, 1, 1]


def test_a_method_without_soft_tokens_cannot_be_anchored(define):
    define("ATPCLIPLoRA", TRAINERS["CLIPLoRA"], anchored=True)
    with pytest.raises(UserError, match="cannot be anchored"):
        resolved("ATPCLIPLoRA")


def test_a_users_dataset_wins_over_ours_of_its_name_or_id(define, train, tmp_path):
    notes = classmethod(lambda cls, home: {"mine": "yes"})
    define("EuroSAT", DATASETS["EuroSAT"], doubts=notes)
    train("ZeroshotCLIP")
    assert json.loads((tmp_path / "run/results.json").read_text())["notes"] == {"mine": "yes"}

    ours, mine = DATASETS["dtd"], define("DTD", SplitFileDataset, folder="textures")
    DATASETS.add(ours, "dtd")  # with --import, ours are defined last
    assert DATASETS["dtd"] is mine
