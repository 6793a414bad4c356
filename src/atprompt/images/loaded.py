"""Images that one of Dassl's own loaders has already transformed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from atprompt.backbones.sources import Preprocess


@dataclass(frozen=True)
class Loaded:
    """A loader's batch. It stands in for `Views`. Nothing identifies its pixels, so no feature is stored."""

    index: np.ndarray
    tensor: Tensor

    def __len__(self) -> int:
        return len(self.index)

    def split(self, count: int) -> Iterator[Self]:
        yield self

    def pixels(self, preprocess: Preprocess) -> Tensor:
        return self.tensor
