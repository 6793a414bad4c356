"""The forms in which features and priors arrive, and their checks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.errors import require

DEPTHS = (1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6)
"""Where to pool a tower's states, as fractions of its depth: the mean patch token after blocks 2, 4, 6, 8, 10 of 12."""

Features = Sequence[Sequence[Tensor]]
"""For each tower, `[final, *pooled]`: tensors of shape (images, width), of any length and float type.

A tower without pooled states is `[final]`. Widths may differ.
"""

Prior = Tensor | Callable[[Tensor], Tensor]
"""Logits (images, classes) at CLIP's scale, about 100 × cosine, or a function from row indices to those rows."""

CHUNK = 1024  # rows that are worked on at once


def chunks(count: int) -> tuple[Tensor, ...]:
    """The indices 0 to `count` − 1, in runs of `CHUNK`."""
    return torch.arange(count).split(CHUNK)


def take(features: Features, rows: Tensor, device: torch.device | str = "cpu") -> Features:
    """Some images' features, in float32 on `device`."""
    return [[part[rows].to(device, torch.float32) for part in tower] for tower in features]


def shapes(features: Features) -> list[list[int]]:
    """The width of each tensor."""
    return [[part.shape[1] for part in tower] for tower in features]


def checked_count(features: Features) -> int:
    """The number of images, once the features are known to be well formed."""
    require(features and all(len(tower) for tower in features), "Each tower needs its final feature.")
    parts = [part for tower in features for part in tower]
    count = len(parts[0])
    for part in parts:
        require(part.ndim == 2 and len(part) == count, f"Features need {count} rows, not shape {tuple(part.shape)}.")
        require(part.isfinite().all(), "An image's features are not finite. Encode the images in fp32.")
    return count


def check_prior(prior: Prior | None, count: int) -> None:
    """Refuse a matrix of logits whose rows are not these images'."""
    if isinstance(prior, Tensor):
        require(len(prior) == count, f"The prior needs a row an image: {count}, not {len(prior)}.")


def prior_rows(prior: Prior, rows: Tensor, classes: int) -> Tensor:
    """Some images' prior logits, in float32 on the CPU."""
    logits = prior(rows) if callable(prior) else prior[rows]
    require(logits.shape == (len(rows), classes), f"The prior needs a row an image and {classes} columns, one a class.")
    require(logits.isfinite().all(), "The prior's logits are not finite. Encode the images and names in fp32.")
    return logits.float().cpu()


def prior_subset(prior: Prior | None, rows: Tensor, classes: int) -> Prior | None:
    """The prior of some images, which are then numbered from 0."""
    if prior is None:
        return None
    return lambda among: prior_rows(prior, rows[among], classes)


def unit_finals(features: Features) -> Tensor:
    """The towers' final features side by side, (images, width). A dot product is the towers' mean cosine."""
    finals = [F.normalize(tower[0].float(), dim=1) for tower in features]
    return torch.cat(finals, dim=1) / len(finals) ** 0.5
