"""One run from a config: what `train.py` does, and what scripts, sweeps and `fit` call."""

from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from atprompt import registry
from atprompt.config.keys import relevant
from atprompt.config.tree import nest
from atprompt.console import logged, say
from atprompt.engine import models
from atprompt.engine.folder import RunFolder
from atprompt.errors import require
from atprompt.files import read_json


def run(
    cfg: CfgNode, eval_only: bool = False, model_dir: str = "", load_epoch: int | None = None, no_train: bool = False
) -> dict[str, Any]:
    """Train and test, or only test, and return the results. A finished run is not repeated."""
    kind, folder = registry.trainer(cfg.TRAINER.NAME), RunFolder(Path(cfg.OUTPUT_DIR))
    require(eval_only or not model_dir, "--model-dir is for --eval-only. To go on training, rerun the same command.")
    require(model_dir or load_epoch is None, "--load-epoch needs --eval-only and --model-dir.")
    require(not (eval_only and (no_train or cfg.RESUME)), "--eval-only goes with neither --no-train nor --resume.")
    require(
        folder.record.is_file() or not folder.log.exists(),
        f"{folder.path} holds a different run (another program wrote it). Choose another output folder.",
    )
    with logged() as log:
        checkpoint = (
            models.open_checkpoint(Path(model_dir), load_epoch, models.chosen_settings(cfg)) if model_dir else None
        )
        trainer = kind(models.adopt(cfg, checkpoint) if checkpoint else cfg)
        if checkpoint:
            trainer.use(checkpoint)
        if no_train:
            say(yaml.safe_dump(nest(relevant(trainer.cfg))))
            return {}
        try:
            trainer.check_task(eval_only)
            trainer.claim()
            if folder.finished:
                results = read_json(folder.results)
                accuracy = f", with accuracy {results['accuracy']:.1f}%" if "accuracy" in results else ""
                say(f"This run is finished already{accuracy}: {folder.results}")
                return results
            log.open(folder.log)
            if cfg.VERBOSE:
                log.file.write(f"Config:\n{yaml.safe_dump(nest(relevant(trainer.cfg)), default_flow_style=None)}")
            if eval_only:
                trainer.test()
            else:
                trainer.train()
        finally:
            trainer.close()
        return trainer.results
