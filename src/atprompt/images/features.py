"""Features of a frozen image tower, computed ahead of training and at most once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from atprompt.backbones.adaptation import Adaptation
from atprompt.backbones.backbone import Backbone
from atprompt.backbones.sources import Preprocess
from atprompt.errors import require
from atprompt.images.loaded import Loaded
from atprompt.images.store import open_store
from atprompt.images.views import Views

VERSION = 2  # raise it when the same key would give other features


@dataclass(frozen=True)
class FrozenEncoder:
    """A backbone's image tower as published. Its features (images, size) are un-normalised.

    With `pooled`, the mean patch token after each of these blocks follows the final feature in each row.
    """

    clip: Backbone
    preprocess: Preprocess
    pooled: tuple[int, ...] = ()

    @property
    def sizes(self) -> list[int]:
        """Of the parts of a row."""
        return [self.clip.features, *(self.clip.image.width for _ in self.pooled)]

    def of_pixels(self, pixels: Tensor) -> Tensor:
        reading = self.clip.image.read(pixels, Adaptation(read_pooled=self.pooled))
        return torch.cat([reading.features, *reading.pooled], 1) if self.pooled else reading.features

    @torch.no_grad()
    def fresh(self, views: Views | Loaded) -> Tensor:
        """Without the store."""
        return torch.cat([self.of_pixels(batch.pixels(self.preprocess)) for batch in views.split(self.clip.batch)])

    def by_batch(self, views: Views | Loaded) -> Tensor:
        """Through the store, where an entry is one whole batch.

        So what the store already holds never changes which views are encoded together, nor any feature's last bit.
        """
        if isinstance(views, Loaded):
            return self.fresh(views)
        batches = list(views.split(self.clip.batch))
        parts = [self._stored(batch) for batch in batches]
        missing = [place for place, part in enumerate(parts) if part is None]
        # A GPU is left to run on while the next batch is decoded. A CPU saves each batch as it is done.
        for places in [missing] if self.clip.device.type == "cuda" else [[place] for place in missing]:
            computed = self._on_host([self.fresh(batches[place]) for place in places])
            for place, features in zip(places, computed):
                self._store(batches[place], features)
                parts[place] = features
        return torch.cat([part for part in parts if part is not None]).to(self.clip.device)

    def by_image(self, views: Views | Loaded) -> Tensor:
        """Through the store, with an entry for each view, so that a set with one image more costs one image more."""
        if isinstance(views, Loaded):
            return self.fresh(views)
        singles = list(views.split(1))
        rows = [self._stored(single) for single in singles]
        missing = np.flatnonzero([row is None for row in rows])
        if len(missing):
            (computed,) = self._on_host([self.fresh(views[missing])])
            for place, features in zip(missing, computed.split(1)):
                self._store(singles[place], features)
                rows[place] = features
        return torch.cat([row for row in rows if row is not None]).to(self.clip.device)

    @cached_property
    def identity(self) -> str:
        """All that decides a view's features, besides the view."""
        clip = self.clip
        precision = f"int8 and {clip.image.dtype}" if clip.precision.image == torch.int8 else clip.precision.image
        return f"{VERSION} {clip.fingerprint} {clip.device.type} {precision} {self.preprocess} {self.pooled}"

    def _key(self, views: Views) -> bytes:
        return self.identity.encode() + views.identity()

    def _stored(self, views: Views) -> Tensor | None:
        content = open_store().get(self._key(views))
        return torch.frombuffer(bytearray(content), dtype=torch.float32).view(len(views), -1) if content else None

    def _on_host(self, parts: list[Tensor]) -> list[Tensor]:
        if not parts:
            return []
        joined = torch.cat(parts).cpu()
        require(
            joined.isfinite().all(),
            f"{self.clip.name} gave image features that are not finite, in {self.clip.precision.image}. "
            "Set PREC (or --precision) to fp32. If it is so already, the weights are damaged.",
        )
        return list(joined.split([len(part) for part in parts]))

    def _store(self, views: Views, features: Tensor) -> None:
        unreadable = views.images.failed or {}  # these were shown as black
        if not any(index in unreadable for index in views.index.tolist()):
            open_store().put(self._key(views), features.numpy().tobytes())


@dataclass(frozen=True)
class JointEncoder(FrozenEncoder):
    """Several towers' features side by side. All see the first one's view, each under its own normalisation."""

    others: tuple[FrozenEncoder, ...] = ()

    @classmethod
    def of(cls, first: FrozenEncoder, others: Sequence[tuple[Backbone, tuple[int, ...]]]) -> Self:
        """`others` are backbones, each with the blocks to pool."""
        size = first.preprocess.size
        for clip, _ in others:
            require(
                clip.preprocess.size == size,
                f"{clip.name} takes images of {clip.preprocess.size} pixels, and {first.clip.name} of {size}. "
                f"Towers share one view, so choose one of that size, such as timm:NAME@{size}px.",
            )
        encoders = tuple(FrozenEncoder(clip, clip.preprocess, pooled) for clip, pooled in others)
        return cls(first.clip, first.preprocess, first.pooled, encoders)

    @property
    def parts(self) -> list[FrozenEncoder]:
        return [FrozenEncoder(self.clip, self.preprocess, self.pooled), *self.others]

    @property
    def sizes(self) -> list[int]:
        return [size for part in self.parts for size in part.sizes]

    @cached_property
    def identity(self) -> str:
        return " + ".join(part.identity for part in self.parts)

    def of_pixels(self, pixels: Tensor) -> Tensor:
        features = [super().of_pixels(pixels)]
        for other in self.others:
            features.append(other.of_pixels(_renormalised(pixels, self.preprocess, other.preprocess)))
        return torch.cat(features, 1)


def _renormalised(pixels: Tensor, given: Preprocess, wanted: Preprocess) -> Tensor:
    mean, std = pixels.new_tensor([given.mean, given.std])[..., None, None]
    new_mean, new_std = pixels.new_tensor([wanted.mean, wanted.std])[..., None, None]
    return torch.addcmul((mean - new_mean) / new_std, pixels, std / new_std)
