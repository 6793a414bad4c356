"""Dassl, on which every release is built: its defaults, and the keys that it leaves unread."""

from collections.abc import Mapping
from typing import Any

from atprompt.config.tree import is_auto
from atprompt.releases.draft import Draft

# Dassl's defaults, where ours are different. The input size and the backbone are left to follow each other.
DEFAULTS = {
    "DATASET.SUBSAMPLE_CLASSES": "all",
    "DATALOADER.TRAIN_X.BATCH_SIZE": 32,
    "DATALOADER.TEST.BATCH_SIZE": 32,
    "INPUT.INTERPOLATION": "bilinear",
    "INPUT.TRANSFORMS": (),
    "INPUT.RRCROP_SCALE": (0.08, 1.0),
    "INPUT.PIXEL_MEAN": [0.485, 0.456, 0.406],
    "INPUT.PIXEL_STD": [0.229, 0.224, 0.225],
    "OPTIM.NAME": "adam",
    "OPTIM.LR": 0.0003,
    "OPTIM.MAX_EPOCH": 10,
    "OPTIM.LR_SCHEDULER": "single_step",
    "OPTIM.WARMUP_EPOCH": 0,
    "OPTIM.WARMUP_TYPE": "linear",
    "TRAIN.PRINT_FREQ": 10,
}
# The keys for which Dassl itself gives -1 a meaning. Anywhere else, -1 is our "automatic".
TAKE_MINUS_ONE = {
    "SEED",
    "DATASET.NUM_SHOTS",
    "DATASET.NUM_LABELED",
    "DATASET.STL10_FOLD",
    "OPTIM.STEPSIZE",
    "OPTIM.WARMUP_EPOCH",
    "TRAIN.CHECKPOINT_FREQ",
}
FOR_OTHER_TASKS = (
    r"VERSION|TRAIN\.COUNT_ITER|DATALOADER\.TRAIN_U\..*|MODEL\.(HEAD\..*|BACKBONE\.PRETRAINED)"
    r"|DATASET\.((SOURCE|TARGET)_DOMAINS|NUM_LABELED|VAL_PERCENT|STL10_FOLD|CIFAR_C_\w+|ALL_AS_UNLABELED)"
)
FOR_TRAINING = r"(OPTIM|DATALOADER\.TRAIN_X)\..*|TRAIN\.(PRINT|CHECKPOINT)_FREQ|TEST\.FINAL_MODEL"


def is_release_file(settings: Mapping[str, Any]) -> bool:
    """Whether a method file was written for a release.

    Such a file must spell out CLIP's pixel statistics, because Dassl's are ImageNet's. Of our files, a packaged one has
    automatic values, which no release accepts, and a run's saved config names its protocol.
    """
    has_automatic = any(is_auto(value) for key, value in settings.items() if key not in TAKE_MINUS_ONE)
    return "INPUT.PIXEL_MEAN" in settings and not has_automatic and "TRAINER.PROTOCOL" not in settings


def drop_unread(draft: Draft, trains: bool) -> None:
    """Drop the keys that Dassl would not read in this run."""
    draft.drop(FOR_OTHER_TASKS)
    if not trains:
        draft.drop(FOR_TRAINING)
        return
    optimiser = draft.get("OPTIM.NAME", "sgd")
    draft.drop(r"OPTIM\.ADAM_BETA\d" if optimiser == "sgd" else r"OPTIM\.(MOMENTUM|SGD_\w+)")
    draft.drop(r"OPTIM\.RMSPROP_ALPHA")
    if not draft.get("OPTIM.STAGED_LR", False):
        draft.drop(r"OPTIM\.(STAGED_LR|NEW_LAYERS|BASE_LR_MULT)")
    if draft.get("OPTIM.LR_SCHEDULER", "cosine") == "cosine":
        draft.drop(r"OPTIM\.(GAMMA|STEPSIZE)")
    if draft.get("OPTIM.WARMUP_EPOCH", 1) <= 0:
        draft.drop(r"OPTIM\.WARMUP_(TYPE|CONS_LR|MIN_LR|RECOUNT)")
    elif draft.get("OPTIM.WARMUP_TYPE", "constant") == "constant":
        draft.drop(r"OPTIM\.WARMUP_MIN_LR")
    else:
        draft.drop(r"OPTIM\.WARMUP_CONS_LR")


def keep_last_epoch(draft: Draft) -> None:
    """Dassl saves the last epoch even beside a better one, and test scripts load it by its number."""
    if draft.get("TRAIN.CHECKPOINT_FREQ", 0) > 0:
        return
    draft.settings.pop("TRAIN.CHECKPOINT_FREQ", None)
    if draft.settings.get("TEST.FINAL_MODEL") == "best_val" and "OPTIM.MAX_EPOCH" in draft.settings:
        draft.settings["TRAIN.CHECKPOINT_FREQ"] = draft.settings["OPTIM.MAX_EPOCH"]


def use_last_epoch(draft: Draft, why: str) -> None:
    """Test the last epoch of a trainer whose release selects one in a way that we do not follow."""
    if draft.from_release and draft.settings.get("TEST.FINAL_MODEL") == "best_val":
        del draft.settings["TEST.FINAL_MODEL"]
        draft.remarks.append(f"The last epoch is tested, not the best: {why}.")
