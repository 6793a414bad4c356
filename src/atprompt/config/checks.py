"""Refuse settings that are out of range or that nothing would read."""

import math
import re

from yacs.config import CfgNode

from atprompt import host
from atprompt.config.keys import relevant
from atprompt.config.tree import flatten
from atprompt.errors import one_of, require

UNUSED = (
    r"MODEL\.(INIT_WEIGHTS|HEAD\..*|BACKBONE\.PRETRAINED)|OPTIM\.(STAGED_LR|NEW_LAYERS|BASE_LR_MULT|RMSPROP_ALPHA)"
    r"|DATALOADER\.(K_TRANSFORMS|RETURN_IMG0|TRAIN_U\..*)|INPUT\.NO_TRANSFORM|TRAIN\.COUNT_ITER"
)
POSITIVE = r".*\.(\w*BATCH_SIZE|PRINT_FREQ|N_CTX\w*|N_ATTR?|\w*DEPTH\w*|TEMPERATURE|GPA_STD|VIEWS|STEPS)"
NOT_NEGATIVE = r"OPTIM\.(LR|MAX_EPOCH|MOMENTUM|WEIGHT_DECAY|WARMUP_\w+_LR)|TRAINER\..*|TRAIN\..*|DATALOADER\..*"
CHOICES = {
    "DATASET.SUBSAMPLE_CLASSES": ["all", "base", "new"],
    "INPUT.INTERPOLATION": ["bicubic", "bilinear", "nearest"],
    "OPTIM.NAME": ["sgd", "adam", "amsgrad", "adamw"],
    "OPTIM.LR_SCHEDULER": ["cosine", "single_step", "multi_step"],
    "OPTIM.WARMUP_TYPE": ["constant", "linear"],
    "TEST.SPLIT": ["test", "val"],
    "TEST.FINAL_MODEL": ["last_step", "best_val"],
}


def check(cfg: CfgNode) -> None:
    settings, initial = relevant(cfg), flatten(host.get_cfg_default())
    for key, value in settings.items():
        if re.fullmatch(UNUSED, key):
            require(value == initial[key], f"{key} has no effect on prompt learning. Remove it.")
        if key in CHOICES:
            one_of(key, value, CHOICES[key])
        if type(value) in (int, float):
            require(math.isfinite(value), f"{key} must be finite, not {value}.")
            require(value > 0 or not re.fullmatch(POSITIVE, key), f"{key} must be above 0, not {value}.")
            require(value >= 0 or not re.fullmatch(NOT_NEGATIVE, key), f"{key} must not be negative, but is {value}.")
    scale, std = cfg.INPUT.RRCROP_SCALE, cfg.INPUT.PIXEL_STD
    require(len(scale) == 2 and 0 < scale[0] <= scale[1], "INPUT.RRCROP_SCALE must be a range such as (0.08, 1.0).")
    require(
        len(cfg.INPUT.PIXEL_MEAN) == len(std) == 3 and min(std) > 0,
        "INPUT.PIXEL_MEAN and PIXEL_STD take three numbers each, the deviations above 0.",
    )
    require(cfg.DATASET.NUM_SHOTS != 0, "DATASET.NUM_SHOTS is 0. Use -1 for all images, or the trainer ZeroshotCLIP.")
    require("{}" in cfg.DATASET.TEMPLATE, "DATASET.TEMPLATE needs {} where the class name goes.")
    require(cfg.SEED < 2**32, f"The seed must be below {2**32}.")
    require(
        not (cfg.TEST.NO_TEST and cfg.TEST.FINAL_MODEL == "best_val"),
        "TEST.FINAL_MODEL best_val needs evaluation. Remove TEST.NO_TEST.",
    )
    require(
        not cfg.OPTIM.SGD_NESTEROV or (cfg.OPTIM.MOMENTUM and not cfg.OPTIM.SGD_DAMPNING),
        "OPTIM.SGD_NESTEROV needs a momentum and no dampening.",
    )
