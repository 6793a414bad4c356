"""Features of a frozen image tower, computed ahead of training and at most once."""

from dataclasses import dataclass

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

    def _key(self, views: Views) -> bytes:
        clip = self.clip
        model = (
            f"{VERSION} {clip.fingerprint} {clip.device.type} {clip.precision.image} {self.preprocess} {self.pooled}"
        )
        return model.encode() + views.identity()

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
