"""Refuse a run that cannot be done, before it writes anything."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from yacs.config import CfgNode

from atprompt.config.tree import get
from atprompt.engine.data import Data
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.leaks import refuse_shared
from atprompt.engine.method import Method
from atprompt.errors import require
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder
from atprompt.runs.identity import Identity


def check_data(cfg: CfgNode, data: Data, draws_own_views: bool) -> None:
    require(
        not (data.loader_reason and draws_own_views),
        f"{cfg.TRAINER.NAME} draws its own views, so it cannot do {data.loader_reason}.",
    )
    wants_val = cfg.TEST.SPLIT == "val" or cfg.TEST.FINAL_MODEL == "best_val"
    require(
        "val" in data.feeds or not wants_val,
        f"{cfg.DATASET.NAME} has no validation images apart from its test set. Use last_step on the test split.",
    )


def check_test(cfg: CfgNode, has_model: bool) -> None:
    require(has_model, f"{cfg.TRAINER.NAME} has nothing to evaluate. Give a trained model with --model-dir.")
    require(not cfg.TEST.NO_TEST, "TEST.NO_TEST leaves nothing to do in an evaluation. Remove it.")


def check_training(cfg: CfgNode, data: Data, loaded: Checkpoint | None) -> None:
    require(loaded is None, "A loaded model can only be tested. To go on training one, use RESUME.")
    trainer = TRAINERS[cfg.TRAINER.NAME]
    if not trainer.learns:
        return
    precision = trainer.method.key("PREC")
    require(get(cfg, precision) != "int8", f"{precision} int8 is only for testing a trained model. Use fp16 or fp32.")
    require(
        getattr(data.dataset, "trainable", True),
        f"{cfg.DATASET.NAME} has only test images. Train on its source, then use --eval-only --model-dir.",
    )
    if "test" in data.feeds:
        refuse_shared(data.dataset.train_x, data.feeds["test"].items, cfg.DATASET.NAME)


def check_resumable(source: RunFolder, identity: Identity, if_changed: str) -> None:
    """`source` is another run's folder, which is only read. Its test images are nothing to this run."""
    require(source.last.is_file(), f"RESUME names {source.path}, which holds no checkpoint to resume from.")
    source.check(replace(identity, test={}), "keep" if if_changed == "keep" else "refuse")


@torch.no_grad()
def check_scorable(model: Method, classes: Sequence[str]) -> None:
    """A model refuses classes that it cannot score when it is asked for their scorer."""
    model.scorer(classes)
