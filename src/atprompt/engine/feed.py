"""A split's images on their way to a model: by the fast path, or through one of Dassl's own loaders."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from atprompt.engine.step import Batch
from atprompt.errors import UserError
from atprompt.images.crops import Crop, mix
from atprompt.images.loaded import Loaded
from atprompt.images.reading import read_plain
from atprompt.images.views import ImageSet, Views, upload

CHUNK = 4  # encoder batches that are prepared at a time


def epoch_seed(seed: int, epoch: int) -> int:
    """For random generators that must draw the same in an epoch whether or not the run was resumed."""
    return int(mix(np.zeros(1, np.uint64), seed, epoch)[0]) % 2**32


@dataclass
class Feed:
    """Labelled items, and their images in chunks that hold whole encoder batches.

    Attributes:
        items: Each has an `impath`, a `label` and a `classname`.
        batch: The images that the encoder takes at once.
        seed, crop: Decide the training views.
        loader: One of Dassl's, which then supplies the images instead of the fast path.
    """

    items: Sequence[Any]
    images: ImageSet
    batch: int
    seed: int = 0
    crop: Crop = field(default_factory=Crop)
    loader: Any = None

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array([item.label for item in self.items])

    @cached_property
    def listing_digest(self) -> str:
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

    def contents(self) -> bytes:
        """What identifies the images and their labels, wherever the files lie."""
        return self.images.digests.tobytes() + self.labels.tobytes()

    def steps(self, batch_size: int, keep_last: bool = False) -> int:
        """Steps in an epoch. The last partial batch is dropped, unless `keep_last`; Dassl's loaders always drop it."""
        if self.loader is not None:
            return len(self.loader)
        return -(-len(self) // batch_size) if keep_last else len(self) // batch_size

    def labels_of(self, views: Views | Loaded) -> Tensor:
        return upload(self.labels[views.index], self.images.device)

    def epoch(self, epoch: int, count: int) -> Iterable[Views | Loaded]:
        """At least `count` training views. Which are encoded together does not depend on `count`."""
        if self.loader is not None:
            for reseed in (random.seed, np.random.seed, torch.manual_seed):  # Dassl draws from the global generators
                reseed(epoch_seed(self.seed, epoch))
            return self._loaded()
        whole_batches = -(-count // self.batch) * self.batch
        return self.images.epoch(self.crop, self.seed, epoch)[:whole_batches].split(CHUNK * self.batch)

    def centred(self) -> Iterable[Views | Loaded]:
        """Every image under the test transform, in order."""
        return self._loaded() if self.loader is not None else self.images.centred().split(CHUNK * self.batch)

    def _loaded(self) -> Iterator[Loaded]:
        if isinstance(self.loader.dataset, Transformed):
            self.loader.dataset.read = self.images.read
        try:
            for batch in self.loader:
                yield Loaded(batch["index"].numpy(), batch["img"].to(self.images.device))
        except Exception:
            for item in self.items:  # a worker's error does not say plainly which file it was
                self.images.read(item.impath)
            raise


class Transformed:
    """In place of Dassl's `DatasetWrapper`, so that its loaders read each image as the fast path does."""

    def __init__(self, cfg: Any, items: Sequence[Any], transform: Callable[[Any], Tensor], is_train: bool) -> None:
        self.items, self.transform = items, transform
        self.read: Callable[[str], Any] = read_plain

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.items[index]
        return {"img": self.transform(self.read(item.impath)), "label": item.label, "index": index}


def rebatch(chunks: Iterable[Batch], size: int, keep_last: bool = False) -> Iterator[Batch]:
    """Batches of `size` rows from chunks of any length. With `keep_last`, the rows left over make one more."""
    rest: Batch = {}
    for chunk in chunks:
        chunk = {name: torch.cat([rest[name], rows]) if rest else rows for name, rows in chunk.items()}
        length = len(next(iter(chunk.values())))
        for start in range(0, length - size + 1, size):
            yield {name: rows[start : start + size] for name, rows in chunk.items()}
        rest = {name: rows[length - length % size :] for name, rows in chunk.items()} if length % size else {}
    if keep_last and rest:
        yield rest
