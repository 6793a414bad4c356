"""AAPL's 14 augmentations, on batches (n, 3, H, W) in which every image has parameters of its own.

As in the release they act on normalised tensors, with torchvision's semantics: brightness, contrast and saturation
clamp to [0, 1], and nothing else does. Each takes `draws` (n, DRAWS), uniform in [0, 1).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.backbones.sources import Preprocess
from atprompt.errors import one_of
from atprompt.images.crops import uniform
from atprompt.images.views import Views, moments, upload

DRAWS = 12
NONE = -1  # the kind of a view that is left as it is
Range = tuple[float, float]


def _each(values: np.ndarray, like: Tensor) -> Tensor:
    return upload(values.astype(np.float32), like.device).view(-1, 1, 1, 1)


def _edit(x: Tensor, chosen: np.ndarray, change: Callable[[Tensor], Tensor]) -> None:
    if chosen.any():
        rows = upload(np.flatnonzero(chosen), x.device)
        x.index_copy_(0, rows, change(x.index_select(0, rows)))


def _luma(x: Tensor) -> Tensor:
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _brightness(x: Tensor, factor: Tensor) -> Tensor:
    return (factor * x).clamp(0, 1)


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x).mean((1, 2, 3), keepdim=True), x, factor).clamp(0, 1)


def _saturation(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_luma(x), x, factor).clamp(0, 1)


def _hue(x: Tensor, turn: Tensor) -> Tensor:
    """Through HSV and back. The largest channel keeps its value; the others are clamped."""
    (red, green, blue), low, value = x.split(1, 1), x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    spread = value - low
    angle = torch.where(
        value == red, green - blue, torch.where(value == green, 2 * spread + blue - red, 4 * spread + red - green)
    )
    sixths = angle / torch.where(spread == 0, 1, spread) + 6 * turn
    phase = (sixths + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    fall = torch.minimum(phase, 4 - phase).clamp(0, 1)
    return torch.where(fall == 0, value, (value - spread * fall).clamp(0, 1))


def jitter(x: Tensor, draws: np.ndarray, ranges: Sequence[Range]) -> Tensor:
    """Brightness, contrast, saturation and perhaps hue, in random order. `draws`: four factors, then four ranks."""
    x, order = x.clone(), draws[:, 4:8].argsort(1)
    for turn in order.T:
        for index, (adjust, limits) in enumerate(zip([_brightness, _contrast, _saturation, _hue], ranges)):
            if (chosen := turn == index).any():
                factors = _each(np.interp(draws[chosen, index], (0, 1), limits), x)
                _edit(x, chosen, lambda part: adjust(part, factors))  # noqa: B023 (it is called at once)
    return x


def noise(x: Tensor, draws: np.ndarray) -> Tensor:
    generator = torch.Generator(x.device).manual_seed(int(draws[0, 0] * 2**53))
    return x + torch.randn(x.shape, generator=generator, device=x.device)


def _neighbours(x: Tensor, dim: int) -> list[Tensor]:
    """The three shifts of `x` along `dim`, reflected at the border."""
    padded = F.pad(x, (1, 1, 0, 0) if dim == 3 else (0, 0, 1, 1), "reflect")
    return [padded.narrow(dim, start, x.shape[dim]) for start in range(3)]


def blur(x: Tensor, draws: np.ndarray) -> Tensor:
    side = np.exp(-0.5 / np.interp(draws[:, 0], (0, 1), (0.1, 2)) ** 2)
    share = _each(2 * side / (1 + 2 * side), x)
    for dim in (2, 3):
        before, centre, after = _neighbours(x, dim)
        x = torch.lerp(centre, (before + after) / 2, share)
    return x


def sobel(x: Tensor, draws: np.ndarray) -> Tensor:
    def gradient(along: int, across: int) -> Tensor:
        before, _, after = _neighbours(x, along)
        left, centre, right = _neighbours(after - before, across)
        return left + 2 * centre + right

    return torch.hypot(gradient(2, 3), gradient(3, 2))


def shift(x: Tensor, draws: np.ndarray) -> Tensor:
    """The release's "crop": 30 of 224 pixels up and to the left, with zeros behind."""
    step = round(30 * x.shape[-1] / 224)
    return F.pad(x[..., step:, step:], (0, step, 0, step))


def cutout(x: Tensor, draws: np.ndarray) -> Tensor:
    """Zero half of the area, in the first of ten aspect ratios that fits."""
    size = x.shape[-1]
    aspect = np.exp(np.interp(draws[:, :10], (0, 1), np.log((0.3, 3.3))))
    tries = np.round(np.sqrt(size**2 / 2 * np.stack([aspect, 1 / aspect], -1)))  # (n, 10, [height, width])
    fits = (tries < size).all(-1)
    length = tries[np.arange(len(x)), fits.argmax(1)] * fits.any(1, keepdims=True)
    start, place = np.floor(draws[:, 10:] * (size - length + 1)), np.arange(size)
    rows, columns = upload((start[..., None] <= place) & (place < (start + length)[..., None]), x.device).unbind(1)
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


AUGMENTATIONS: dict[str, Callable[[Tensor, np.ndarray], Tensor]] = {
    # The colour names are the release's, and mean nothing.
    "jitter_red": partial(jitter, ranges=[(0, 2.5), (0, 2), (0, 2), (-0.2, 0.2)]),
    "jitter_green": partial(jitter, ranges=[(0, 2), (0, 2), (0, 2.5)]),
    "jitter_blue": partial(jitter, ranges=[(0, 2), (0, 2), (0, 2), (-0.5, 0.5)]),
    "grayscale": lambda x, _: _luma(x).expand_as(x),
    "noise": noise,
    "blur": blur,
    "hflip": lambda x, _: x.flip(3),
    "vflip": lambda x, _: x.flip(2),
    "rotate90": lambda x, _: x.rot90(1, (2, 3)),
    "rotate180": lambda x, _: x.rot90(2, (2, 3)),
    "rotate270": lambda x, _: x.rot90(3, (2, 3)),
    "crop": shift,
    "cutout": cutout,
    "sobel": sobel,
}
NAMES = list(AUGMENTATIONS)
GOOD = ["grayscale", "noise", "blur", "hflip", "crop", "cutout", "sobel"]
SETS = {"all": NAMES, "good": GOOD, "bad": [name for name in NAMES if name not in GOOD]}


def kinds_of(names: Sequence[str]) -> np.ndarray:
    """The indices in NAMES of the named augmentations and sets."""
    chosen = [each for name in names for each in SETS.get(one_of("augmentation", name, [*NAMES, *SETS]), [name])]
    return np.unique([NAMES.index(name) for name in chosen]).astype(int)


@dataclass(frozen=True)
class AugmentedViews(Views):
    """View i then gets augmentation `kinds[i]`, with parameters that `seeds[i]` decides."""

    kinds: np.ndarray
    seeds: np.ndarray
    pixel_space: bool  # augment values in [0, 1] instead; noise keeps its strength relative to the image

    def identity(self) -> bytes:
        return super().identity() + self.kinds.tobytes() + self.seeds.tobytes() + bytes([self.pixel_space])

    def pixels(self, preprocess: Preprocess) -> Tensor:
        x, draws = super().pixels(preprocess), uniform(self.seeds, DRAWS)
        mean, std = moments(preprocess, x.device)

        def apply(name: str, draws: np.ndarray, part: Tensor) -> Tensor:
            if not self.pixel_space or name == "noise":
                return AUGMENTATIONS[name](part, draws)
            return (AUGMENTATIONS[name](part * std + mean, draws).clamp(0, 1) - mean) / std

        for kind, name in enumerate(NAMES):
            _edit(x, self.kinds == kind, partial(apply, name, draws[self.kinds == kind]))
        return x


def augmented(views: Views, kinds: np.ndarray, seeds: np.ndarray, pixel_space: bool = False) -> AugmentedViews:
    return AugmentedViews(views.images, views.index, views.keys, views.crop, kinds, seeds, pixel_space)
