"""A rough time for planned runs: their multiplications, over what this machine does in a second.

It needs neither weights nor images. It leaves out downloads, and assumes that no feature is stored yet.
"""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from atprompt.backbones import sources
from atprompt.backbones.devices import Precision, pick_device
from atprompt.backbones.layers import Affine, Linear
from atprompt.config.shared import BACKBONE
from atprompt.data.dataset import DATASETS
from atprompt.engine.declaration import TRAINERS
from atprompt.experiments.effort import steps_per_shot
from atprompt.machine import usable_cores

TOWER_SHARE = {"cpu": 0.7, "cuda": 0.5}  # of a bare matrix product's speed, which a whole tower reaches
LEAST_STEP = 1.5e-3  # seconds
DECODING = 3e-3  # core-seconds for a photo
NAME_TOKENS, PROMPT_TOKENS = 4, 6  # that each class adds to packed text, and that all classes share


@dataclass(frozen=True)
class Speeds:
    """Seconds for a backbone's passes on this machine."""

    image: float  # forward
    token: float  # forward
    tuned: float  # an image, forward and backward


class Estimate:
    """Give it a sweep's runs in turn. It counts the frozen features that they share once."""

    def __init__(self) -> None:
        self._encoded: dict[tuple[Any, ...], float] = {}  # views, by what decides their features

    def seconds(self, settings: dict[str, Any], trains: bool) -> float | None:
        """For a run with these resolved settings. None if its dataset's or backbone's size is not known."""
        trainer, sizes = TRAINERS[settings["TRAINER.NAME"]], DATASETS[settings["DATASET.NAME"]].sizes
        how = (settings[trainer.method.key("PREC")], settings["USE_CUDA"])
        speeds = _speeds(settings[BACKBONE], *how)
        if not (sizes and speeds):
            return None
        all_classes, pool, _, all_tested = sizes
        share = 1 if settings["DATASET.SUBSAMPLE_CLASSES"] == "all" else 0.5
        shots, classes = settings["DATASET.NUM_SHOTS"], share * all_classes
        images = shots * classes if shots > 0 else share * pool
        seconds = 0.0 if settings["TEST.NO_TEST"] else self._testing(settings, speeds, share * all_tested, all_classes)
        if not (trains and trainer.learns):
            return seconds

        batch = min(settings["DATALOADER.TRAIN_X.BATCH_SIZE"], images)
        views = images * settings["OPTIM.MAX_EPOCH"] or steps_per_shot(settings) * images / classes * batch
        teacher = settings.get("TRAINER.PROMPTKD.TEACHER_BACKBONE")
        if teacher:  # it learns first, and then both models see the whole pool
            taught = _speeds(teacher, *how) or speeds
            pooled = settings["OPTIM.MAX_EPOCH"] * min(pool, settings["TRAINER.PROMPTKD.MAX_UNLABELED"] or pool)
            teaching = (
                0 if settings["TRAINER.PROMPTKD.TEACHER"] else settings["TRAINER.PROMPTKD.TEACHER_EPOCHS"] * images
            )
            return seconds + (teaching + pooled) * taught.image + teaching * taught.tuned + pooled * speeds.tuned
        if not trainer.takes_steps:
            return seconds + self._new_views(settings, images, trainer.__name__, shots, settings["SEED"]) * speeds.image
        return seconds + self._training(settings, speeds, views, batch, classes)

    def _testing(self, settings: dict[str, Any], speeds: Speeds, images: float, classes: int) -> float:
        method = TRAINERS[settings["TRAINER.NAME"]].method
        reads_blocks = "TRAINER.BLEND.TOWERS" in settings  # its rows hold more than the final feature
        encoded = images if method.prompts_images else self._new_views(settings, images, "test", reads_blocks)
        text = _text_tokens(classes) * (images if method.conditional else 1)
        return encoded * max(speeds.image, DECODING / usable_cores()) + text * speeds.token

    def _training(self, settings: dict[str, Any], speeds: Speeds, views: float, batch: float, classes: float) -> float:
        """A backward pass through frozen weights costs as much as the forward one."""
        trainer = TRAINERS[settings["TRAINER.NAME"]]
        text = 2 * _text_tokens(classes) * speeds.token * (batch if trainer.method.conditional else 1)
        if trainer.method.prompts_images:
            return views / batch * max(text + batch * speeds.tuned, LEAST_STEP)
        crops = (settings["SEED"], settings["DATASET.NUM_SHOTS"], *settings["INPUT.RRCROP_SCALE"])
        encoded = self._new_views(settings, views, *crops)
        encoded += self._new_views(settings, views * trainer.further_views, "further", *crops)
        return views / batch * max(text, LEAST_STEP) + encoded * speeds.image

    def _new_views(self, settings: dict[str, Any], views: float, *kind: Any) -> float:
        """How many of these views of the run's images no earlier run has encoded."""
        key = (settings[BACKBONE], settings["DATASET.NAME"], settings["DATASET.SUBSAMPLE_CLASSES"], *kind)
        stored = self._encoded.get(key, 0)
        self._encoded[key] = max(stored, views)
        return max(views - stored, 0)


def _text_tokens(classes: float) -> float:
    return PROMPT_TOKENS + NAME_TOKENS * classes


@cache
def _speeds(backbone: str, precision: str, use_cuda: bool) -> Speeds | None:
    """None for a backbone that is not a pair of plain transformers."""
    source = sources.locate(backbone)
    vision = source.config.get("vision_cfg", {})
    if not (isinstance(vision.get("layers"), int) and vision.get("patch_size") and "width" in source.text_config):
        return None
    device = pick_device(use_cuda)
    types, text = Precision.named(precision, device), source.text_config
    patches = (source.preprocess.size // vision["patch_size"]) ** 2 + 1
    image = patches * _operations(vision["layers"], vision["width"])
    token = _operations(text["layers"], text["width"]) / _rate(device, types.text)
    frozen = image / _rate(device, types.image)  # a backward pass costs the same
    return Speeds(frozen, token, frozen + image / _rate(device, types.trained_image))


def _operations(layers: int, width: int) -> float:
    """For one token: each block has 12 × width² weights, each of which is multiplied and added."""
    return 24.0 * layers * width**2


@cache
def _rate(device: torch.device, dtype: torch.dtype) -> float:
    """The operations that a tower does in a second, from the best of a few products of a ViT-B's size."""
    rows, inputs, outputs = (2**15 if device.type == "cuda" else 2**10), 768, 3072
    layer = Linear(Affine(torch.rand(outputs, inputs), torch.zeros(outputs)), dtype).to(device)
    x = torch.rand(rows, inputs, device=device).to(dtype)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        layer(x)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return TOWER_SHARE[device.type] * 2 * rows * inputs * outputs / min(times)
