"""What `results.json` says of a run besides its scores."""

from typing import Any

from yacs.config import CfgNode

from atprompt.engine.data import Data
from atprompt.engine.method import Method


def describe_run(cfg: CfgNode, model: Method, data: Data, split: str) -> dict[str, Any]:
    return {
        "trainer": cfg.TRAINER.NAME,
        "dataset": cfg.DATASET.NAME,
        "dataset_title": getattr(data.dataset, "title", ""),
        "classes": cfg.DATASET.SUBSAMPLE_CLASSES,
        "split": split,
        "shots": cfg.DATASET.NUM_SHOTS,
        "seed": cfg.SEED,
        "backbone": cfg.MODEL.BACKBONE.NAME,
        "prompt": model.describe_prompt(),
        "notes": getattr(data.dataset, "notes", {}),
    }
