"""One run from a config: what `train.py` does, and what scripts and sweeps call."""

import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yacs.config import CfgNode

from atprompt.config.tree import nest
from atprompt.console import Log, logged, say
from atprompt.engine import models
from atprompt.engine.configure import chosen, relevant
from atprompt.engine.trainer import Trainer, trainer_class
from atprompt.errors import require
from atprompt.files import read_json


class Outcome(NamedTuple):
    results: dict[str, Any]  # as in results.json; empty for `no_train`
    was_finished: bool = False  # the folder held them already


def run(
    cfg: CfgNode,
    eval_only: bool = False,
    model_dir: str = "",
    load_epoch: int | None = None,
    no_train: bool = False,
    remarks: Sequence[str] = (),
) -> Outcome:
    """Train and test, or only test. A finished run is not repeated.

    Args:
        cfg: From `merge`.
        eval_only, model_dir, load_epoch, no_train: As the flags of `train.py`.
        remarks: Lines for the log, on how the command was read.
    """
    require(eval_only or not model_dir, "--model-dir is for --eval-only. To go on training, rerun the same command.")
    require(model_dir or load_epoch is None, "--load-epoch needs --eval-only and --model-dir.")
    require(not (eval_only and (no_train or cfg.RESUME)), "--eval-only goes with neither --no-train nor --resume.")
    with logged() as log:
        trainer = _build(cfg, model_dir, load_epoch)
        for remark in remarks:
            say(f"Note: {remark}")
        if no_train:
            say(yaml.safe_dump(nest(relevant(trainer.cfg))))
            return Outcome({})
        try:
            trainer.check_task(eval_only)
            trainer.claim(eval_only)
            if trainer.folder.finished:
                return _finished(trainer)
            _work(trainer, eval_only, log)
        finally:
            trainer.close()
        return Outcome(trainer.results)


def _build(cfg: CfgNode, model_dir: str, load_epoch: int | None) -> Trainer:
    kind = trainer_class(cfg.TRAINER.NAME)
    if not model_dir:
        return kind(cfg)
    checkpoint = models.open_checkpoint(Path(model_dir), load_epoch, chosen(cfg))
    trainer = kind(models.adopt(cfg, checkpoint))
    trainer.use(checkpoint)
    return trainer


def _finished(trainer: Trainer) -> Outcome:
    results = read_json(trainer.folder.results)
    accuracy = f", with accuracy {results['accuracy']:.1f}%" if "accuracy" in results else ""
    say(f"This run is finished already{accuracy}: {trainer.folder.results}")
    return Outcome(results, was_finished=True)


def _work(trainer: Trainer, eval_only: bool, log: Log) -> None:
    log.open(trainer.folder.log)
    try:
        if trainer.cfg.VERBOSE:
            log.file.write(f"Config:\n{yaml.safe_dump(nest(relevant(trainer.cfg)), default_flow_style=None)}")
        if eval_only:
            trainer.test()
        else:
            trainer.train()
    except BaseException:
        with suppress(OSError):  # the failure may be a full disk
            log.file.write(traceback.format_exc())
        raise
