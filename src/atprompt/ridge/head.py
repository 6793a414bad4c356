"""The fitted head: plain tensors, and scoring that exports to ONNX."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.errors import UserError, require
from atprompt.ridge.inputs import Features, chunks, shapes, take, unit_finals

VARIANCE_FLOOR = 0.1  # of a tensor's mean variance, added to each coordinate's so that quiet ones are not blown up
PRIOR_SHARPNESS = 0.3  # multiplies the prior's logits before their softmax


def _parts(features: Features) -> list[Tensor]:
    """Every tensor of every tower in float32, final features at unit length."""
    parts = []
    for final, *pooled in features:
        parts.append(F.normalize(final.float(), dim=1))
        parts.extend(state.float() for state in pooled)
    return parts


def standardisation(features: Features, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean of every coordinate, and the scale that standardises it. Both are (total width,)."""
    shares = weights.double() / weights.sum()
    sums, squares = torch.zeros(2, sum(map(sum, shapes(features))), dtype=torch.float64)
    for rows in chunks(len(weights)):
        values = torch.cat(_parts(take(features, rows)), dim=1).double()
        sums += shares[rows] @ values
        squares += shares[rows] @ values.square()
    widths = [width for tower in shapes(features) for width in tower]
    variances = (squares - sums.square()).clamp(min=0).split(widths)
    floored = torch.cat([variance + VARIANCE_FLOOR * variance.mean() for variance in variances])
    return sums.float(), floored.clamp(min=1e-12).rsqrt().float()


def join(features: Features, mean: Tensor, scale: Tensor) -> Tensor:
    """One vector an image, (images, total width + 1), whose last entry is 1 for the intercept.

    Each tensor is standardised and brought to unit length. Towers weigh the same, and a tower's final feature as much
    as its pooled states together. The squared lengths add up to 1/2.
    """
    shares = []
    for tower in features:
        pooled = len(tower) - 1
        shares += [0.5, *[0.5 / pooled] * pooled] if pooled else [1.0]
    parts = _parts(features)
    widths = [part.shape[1] for part in parts]
    joined = []
    for part, part_mean, part_scale, share in zip(parts, mean.split(widths), scale.split(widths), shares):
        unit = F.normalize((part - part_mean) * part_scale, dim=1)
        joined.append(unit * (share / len(features) / 2) ** 0.5)
    return torch.cat([*joined, torch.ones_like(parts[0][:, :1])], dim=1)


def prior_probabilities(logits: Tensor) -> Tensor:
    """What the regression starts from: the prior's softened probabilities, (images, classes)."""
    return (PRIOR_SHARPNESS * logits.float()).softmax(dim=1)


class Head(nn.Module):
    """A linear classifier on frozen features, which corrects a prior. `fit` makes one.

    It holds buffers only, and computes in float32 on the device that it was moved to. `state_dict()` is a flat
    dict of tensors that safetensors can save, and `Head(tensors)` takes it back, ignoring other keys.
    """

    widths: Tensor  # (towers, most tensors in a tower): the width of each tensor that it takes, padded with 0
    mean: Tensor  # (total width,)
    scale: Tensor  # (total width,)
    coefficients: Tensor  # (total width + 1, classes), with the temperature folded in
    prior_weight: Tensor  # (classes,): multiplies the prior's probabilities; 0 if there was no prior or it did not help
    prototypes: Tensor  # (prototypes, width of the final features) in float16, from means of training images
    threshold: Tensor  # (): an image whose familiarity is lower is unknown

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in Head.__annotations__:
            require(name in tensors, f"The classifier's head lacks {name!r}. The file is damaged: fit it again.")
            self.register_buffer(name, tensors[name].contiguous())
        self.shapes = [[width for width in tower if width] for tower in self.widths.tolist()]
        self.needs_prior = bool(self.prior_weight.any())

    @property
    def class_count(self) -> int:
        return self.coefficients.shape[1]

    def forward(
        self, features: Features, prior: Tensor | None = None, classes: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """Calibrated logits, (images, classes): their softmax is the probabilities.

        Args:
            features: A batch of images, with the towers and depths that `fit` had.
            prior: Its logits over **all** trained classes, in the trained order. Unused unless `needs_prior`.
            classes: Indices of the trained classes to return, in any order. By default all.
        """
        self._check(features)
        logits = join(features, self.mean, self.scale) @ self.coefficients
        if self.needs_prior:
            if prior is None or prior.shape[1] != self.class_count:
                raise UserError(f"This head needs the prior's logits for all of its {self.class_count} classes.")
            logits = logits + self.prior_weight * prior_probabilities(prior)
        return logits if classes is None else logits[:, classes]

    def familiarity(self, features: Features) -> Tensor:
        """How like the nearest training images each image is, (images,). Below `threshold` it is unknown."""
        self._check(features)
        return (unit_finals(features) @ self.prototypes.float().T).amax(dim=1)

    def unknown(self, features: Features) -> Tensor:
        """Whether each image is far from the training images of every trained class, (images,) of bool."""
        return self.familiarity(features) < self.threshold

    def _check(self, features: Features) -> None:
        given = shapes(features)
        require(given == self.shapes, f"This head takes features of widths {self.shapes}, not {given}.")
