"""A split's images on their way to the model: by the fast path, or through Dassl's own loaders."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from yacs.config import CfgNode

from atprompt import host
from atprompt.engine.method import Batch, Method
from atprompt.errors import UserError, require
from atprompt.images.crops import Crop, mix
from atprompt.images.features import frozen_features
from atprompt.images.reading import read_plain
from atprompt.images.views import ImageSet, Preprocess, Views, upload

FAST_TRANSFORMS = ["random_resized_crop", "random_flip", "normalize"]
BROKEN_TRANSFORMS = [
    "imagenet_policy",
    "cifar10_policy",
    "svhn_policy",
    "randaugment",
]  # they use NumPy's removed `int`
CHUNK = 4  # encoder batches that are prepared at a time


def needs_loaders(cfg: CfgNode, wrapper: type | None) -> str:
    """What in the config the fast path does not do, or "" if it does it all."""
    transforms, loader = cfg.INPUT.TRANSFORMS, cfg.DATALOADER
    for name in transforms:
        require(name not in BROKEN_TRANSFORMS, f"Dassl's transform {name} fails on current NumPy. Use randaugment2.")
    reasons = [f"the transform {name}" for name in transforms if name not in FAST_TRANSFORMS]
    reasons += [f"training without {name}" for name in ("random_resized_crop", "normalize") if name not in transforms]
    samplers = [(loader.TRAIN_X.SAMPLER, "RandomSampler"), (loader.TEST.SAMPLER, "SequentialSampler")]
    reasons += [f"the sampler {sampler}" for sampler, usual in samplers if sampler != usual]
    reasons += [f"the wrapper {wrapper.__name__}"] if wrapper else []
    reason = ", ".join(reasons)
    require(host.IS_DASSL or not reason, f"The built-in host cannot do {reason}. Put Dassl on PYTHONPATH for that.")
    return reason


@dataclass
class Loaded:
    """A batch that a Dassl loader has already transformed. It stands in for `Views`."""

    index: np.ndarray
    tensor: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def pixels(self, preprocess: Preprocess) -> Tensor:
        return self.tensor


class Feed:
    """The items of one split. With a `loader`, it supplies the images instead of the fast path."""

    def __init__(
        self,
        cfg: CfgNode,
        items: Sequence[Any],
        device: torch.device,
        dataset: Any,
        loader: Any = None,
        keep: bool = False,
    ) -> None:
        self.items, self.device, self.loader, self.seed = items, device, loader, cfg.SEED
        self.labels = np.array([item.label for item in items])
        read = getattr(dataset, "read_image", read_plain)
        self.images = ImageSet([item.impath for item in items], device, read, keep, cfg.DATALOADER.NUM_WORKERS)
        self.crop = Crop(tuple(cfg.INPUT.RRCROP_SCALE), "random_flip" in cfg.INPUT.TRANSFORMS)

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def stamp(self) -> str:
        """A fingerprint that reads no image: file names, sizes and labels. Missing files are refused."""
        digest, missing = xxhash.xxh3_64(), []
        for item in self.items:
            try:
                digest.update(ascii((os.path.basename(item.impath), os.stat(item.impath).st_size, item.label)).encode())
            except OSError:
                missing.append(item.impath)
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(self):,} images are missing, such as {missing[0]}. "
                "Restore them; `atprompt data check` shows what a dataset lacks."
            )
        return digest.hexdigest()

    def steps(self, batch_size: int) -> int:
        """Steps in an epoch: the last partial batch is dropped."""
        return len(self) // batch_size if self.loader is None else len(self.loader)

    def labels_of(self, views: Views | Loaded) -> Tensor:
        return upload(self.labels[views.index], self.device)

    def epoch(self, epoch: int, count: int, model: Method) -> Iterable[Views | Loaded]:
        """At least `count` training views, in chunks. Chunks hold whole encoder batches, whatever `count` is."""
        if self.loader is not None:
            seed = int(mix(np.zeros(1, np.uint64), self.seed, epoch)[0]) % 2**32
            for reseed in (random.seed, np.random.seed, torch.manual_seed):  # Dassl draws from the global generators
                reseed(seed)
            return self._loaded()
        batch = model.clip.batch
        return self.images.epoch(self.crop, self.seed, epoch)[: -(-count // batch) * batch].split(CHUNK * batch)

    def centred(self, model: Method) -> Iterable[Views | Loaded]:
        return self._loaded() if self.loader is not None else self.images.centred().split(CHUNK * model.clip.batch)

    def _loaded(self) -> Iterator[Loaded]:
        try:
            for batch in self.loader:
                yield Loaded(batch["index"].numpy(), batch["img"].to(self.device))
        except OSError:
            for item in self.items:  # Dassl's error does not name the file; ours does
                read_plain(item.impath)
            raise


def split_feeds(cfg: CfgNode, manager: Any, device: torch.device, use_loaders: bool) -> dict[str, Feed]:
    """A feed for each split that the DataManager's dataset has.

    A validation split that shares images with the test split, as CoOp's ImageNet does, counts as absent.
    """
    data = manager.dataset
    test = data.test if getattr(data, "has_test", True) else []
    tested = {item.impath for item in test}
    val = [] if any(item.impath in tested for item in data.val or []) else data.val
    splits = {
        "train": (data.train_x, manager.train_loader_x),
        "val": (val, manager.val_loader),
        "test": (test, manager.test_loader),
    }
    return {
        split: Feed(cfg, items, device, data, loader if use_loaders else None, keep=split != "test")
        for split, (items, loader) in splits.items()
        if items
    }


@torch.no_grad()
def frozen(model: Method, views: Views | Loaded) -> Tensor:
    """Unprompted CLIP's features of the views."""
    if isinstance(views, Loaded):
        return model.clip.image(views.tensor)
    return frozen_features(model.clip, model.preprocess, views)


@torch.no_grad()
def features(model: Method, views: Views | Loaded) -> Tensor:
    """The model's own features of the views."""
    if not model.prompts_images:
        return frozen(model, views)
    return model.encode(views.tensor) if isinstance(views, Loaded) else model.encode_views(views)


def rebatch(chunks: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Whole batches of `size` rows from chunks of any length."""
    rest: Batch = {}
    for chunk in chunks:
        chunk = {name: torch.cat([rest[name], rows]) if rest else rows for name, rows in chunk.items()}
        length = len(next(iter(chunk.values())))
        for start in range(0, length - size + 1, size):
            yield {name: rows[start : start + size] for name, rows in chunk.items()}
        rest = {name: rows[length - length % size :] for name, rows in chunk.items()} if length % size else {}
