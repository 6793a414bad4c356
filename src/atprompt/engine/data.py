"""A run's data: the dataset that its config names, and a feed for each split."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from yacs.config import CfgNode

from atprompt import host
from atprompt.backbones.backbone import Backbone
from atprompt.console import silenced
from atprompt.engine.feed import Feed, Transformed
from atprompt.errors import require
from atprompt.images.crops import Crop
from atprompt.images.reading import PhotoReader, PixelRange, read_plain
from atprompt.images.views import ImageSet

LOADERS = ["train_loader_x", "train_loader_u", "val_loader", "test_loader"]  # of a DataManager
FAST_TRANSFORMS = ["random_resized_crop", "random_flip", "normalize"]
BROKEN_TRANSFORMS = ["imagenet_policy", "cifar10_policy", "svhn_policy", "randaugment"]  # they use NumPy's `int`


def needs_loaders(cfg: CfgNode, wrapper: type | None = None) -> str:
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


def fork_workers(manager: Any) -> None:
    """Python's default, a fork server, would import PyTorch and run the user's script anew in every epoch's workers."""
    for loader in (getattr(manager, name) for name in LOADERS):
        if sys.platform == "linux" and loader is not None and loader.num_workers:
            loader.multiprocessing_context = "fork"


class Data:
    """From a resolved config.

    Attributes:
        feeds: By split: train, val and test. A split without images has none, and so has a validation split that
            shares images with the test split, as CoOp's ImageNet does.
        manager: The host's `DataManager`.
        loader_reason: Why images go through Dassl's loaders, or "" if they take the fast path.
    """

    def __init__(self, cfg: CfgNode, clip: Backbone, wrapper: type | None = None) -> None:
        self.cfg, self.clip = cfg, clip
        self.loader_reason = needs_loaders(cfg, wrapper)
        with nullcontext() if self.loader_reason else silenced():
            self.manager = host.DataManager(cfg, dataset_wrapper=wrapper or Transformed)
        fork_workers(self.manager)
        self.dataset = self.manager.dataset
        self.read_image = getattr(self.dataset, "read_image", read_plain)
        if self.loader_reason:
            require(
                self.pixel_range is None and (clip.preprocess.resize, clip.preprocess.kept_share) == ("shortest", 1),
                f"Dassl's loaders, which {self.loader_reason} needs, cannot prepare these images as {clip.name} "
                "takes them. Keep to the usual transforms.",
            )
        self.feeds = self._split_feeds()

    @property
    def classes(self) -> list[str]:
        return self.dataset.classnames

    @property
    def pixel_range(self) -> PixelRange | None:
        return getattr(self.read_image, "pixel_range", None)

    @property
    def is_users_own(self) -> bool:
        """Unlike a benchmark's, its splits are not published ones, and its images are read as photos."""
        return isinstance(self.read_image, PhotoReader)

    def feed(self, items: Sequence[Any], keep: bool = False, loader: Any = None) -> Feed:
        """For any items of this dataset. With `keep`, their images stay decoded, as far as there is room."""
        cfg = self.cfg
        paths = [item.impath for item in items]
        images = ImageSet(paths, self.clip.device, self.read_image, keep, cfg.DATALOADER.NUM_WORKERS)
        crop = Crop(tuple(cfg.INPUT.RRCROP_SCALE), "random_flip" in cfg.INPUT.TRANSFORMS)
        return Feed(items, images, self.clip.batch, cfg.SEED, crop, loader if self.loader_reason else None)

    def use_pixel_range(self, pixel_range: PixelRange | None) -> None:
        """Read deep greyscale as a model's training images were read."""
        if isinstance(self.read_image, PhotoReader):
            self.read_image = replace(self.read_image, pixel_range=pixel_range)
            for feed in self.feeds.values():
                feed.images.read = self.read_image

    def _split_feeds(self) -> dict[str, Feed]:
        dataset, manager = self.dataset, self.manager
        test = dataset.test if getattr(dataset, "has_test", True) else []
        tested = {item.impath for item in test}
        val = [] if any(item.impath in tested for item in dataset.val or []) else dataset.val
        splits = {
            "train": (dataset.train_x, manager.train_loader_x),
            "val": (val, manager.val_loader),
            "test": (test, manager.test_loader),
        }
        return {split: self.feed(items, split != "test", loader) for split, (items, loader) in splits.items() if items}

    def summary(self) -> list[str]:
        """Lines for the log."""
        sizes = ", ".join(f"{len(feed):,} {split}" for split, feed in self.feeds.items())
        lines = [f"Dataset: {self.cfg.DATASET.NAME}, {len(self.classes):,} classes, images: {sizes}"]
        lines += getattr(self.dataset, "summary", [])
        lines += [f"Images go through Dassl's loaders, for {self.loader_reason}"] if self.loader_reason else []
        return lines + [f"Note: {note}" for note in getattr(self.dataset, "notes", {}).values()]
