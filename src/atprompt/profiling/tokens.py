"""Meta tokens of augmented images, and their silhouette scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from atprompt.engine.feed import frozen
from atprompt.errors import require
from atprompt.images.augment import NAMES, augmented
from atprompt.images.crops import mix
from atprompt.images.views import Views

PROFILED_IMAGES = 100


@dataclass
class Profile:
    names: list[str]  # of the augmentations
    clean: np.ndarray  # meta tokens (images, width)
    tokens: np.ndarray  # (augmentations, images, width)

    @property
    def deltas(self) -> np.ndarray:
        return self.tokens - self.clean

    @cached_property
    def silhouettes(self) -> dict[str, float]:
        """Each augmentation's mean Euclidean silhouette, among delta meta tokens grouped by augmentation."""
        from sklearn.metrics import silhouette_samples

        kinds, images, width = self.deltas.shape
        scores = silhouette_samples(self.deltas.reshape(-1, width), np.arange(kinds).repeat(images))
        return dict(zip(self.names, scores.reshape(kinds, images).mean(1).tolist()))

    @property
    def silhouette(self) -> float:
        return float(np.mean(list(self.silhouettes.values())))


@torch.no_grad()
def profile(model: Any, views: Views, kinds: np.ndarray, seed: tuple[int, ...]) -> Profile:
    """Apply each augmentation to all `views`, with one draw of its parameters."""
    require(len(views) >= 2, "Profiling needs two validation images or more.")
    each = kinds.repeat(len(views))
    pixel_space = model.options.get("SPACE") == "pixel"
    changed = augmented(Views.join([views] * len(kinds)), each, mix(each.astype(np.uint64), *seed), pixel_space)
    clean, tokens = (model.meta_tokens(frozen(model, part)).cpu().numpy() for part in (views, changed))
    return Profile([NAMES[kind] for kind in kinds], clean, tokens.reshape(len(kinds), len(views), -1))
