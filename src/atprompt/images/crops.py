"""Which part of an image a view shows. A draw depends on the view's key alone, never on a generator's state."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

ASPECT = (3 / 4, 4 / 3)
ATTEMPTS = 10
LONGEST = 2**14  # a side that would be resized past this is cropped first


def mix(keys: np.ndarray, *salts: int | np.ndarray) -> np.ndarray:
    """New 64-bit keys from `keys` and each salt in turn (SplitMix64's output function)."""
    for salt in salts:
        keys = keys + (np.array(salt, np.uint64, ndmin=1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        keys = keys ^ keys >> np.uint64(31)
    return keys


def uniform(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each key."""
    return (mix(keys[:, None], np.arange(count)) >> np.uint64(11)) / 2.0**53


@dataclass(frozen=True)
class Crop:
    """The training transform: torchvision's RandomResizedCrop, then a horizontal flip half of the time."""

    scale: tuple[float, float] = (0.08, 1.0)
    flip: bool = True


def windows(
    sizes: np.ndarray, keys: np.ndarray, crop: Crop | None, size: int, resize: str = "shortest", kept_share: float = 1.0
) -> np.ndarray:
    """For images of `sizes` (n, [width, height]), each view's (n, [x, y], [start, length, resized, offset, flip]).

    Along an axis, `length` pixels from `start` are resized to `resized`, and `size` of those are kept from `offset`.
    Without a `crop` this is the test transform, which `resize` and `kept_share` describe as in `Preprocess`.
    """
    zeros = np.zeros_like(sizes)
    if crop is None:
        resized = _fitted(sizes, int(size / kept_share), resize)
        offset = np.where(resized < size, -((size - resized) // 2), np.round((resized - size) / 2).astype(int))
        return np.stack([zeros, sizes, resized, offset, zeros], -1)

    draws = uniform(keys, 2 * ATTEMPTS + 3)
    area = sizes.prod(1, keepdims=True) * np.interp(draws[:, :ATTEMPTS], (0, 1), crop.scale)
    aspect = np.exp(np.interp(draws[:, ATTEMPTS:-3], (0, 1), np.log(ASPECT)))
    tries = np.round(np.sqrt(np.stack([area * aspect, area / aspect], -1))).astype(int)  # (n, attempts, 2)
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(-1)
    found = fits.any(1, keepdims=True)
    largest = np.minimum(sizes, np.round(sizes[:, ::-1] * ASPECT[1]).astype(int))
    length = np.where(found, tries[np.arange(len(keys)), fits.argmax(1)], largest)
    start = np.where(found, (draws[:, -3:-1] * (sizes - length + 1)).astype(int), (sizes - length) // 2)
    flip = np.outer((draws[:, -1] < 0.5) & crop.flip, [1, 0])
    return np.stack([start, length, zeros + size, zeros, flip], -1)


def _fitted(sizes: np.ndarray, side: int, resize: str) -> np.ndarray:
    if resize == "squash":
        return np.full_like(sizes, side)
    if resize == "longest":
        return np.round(sizes / (sizes.max(1, keepdims=True) / side)).astype(int).clip(1)
    return side * sizes // sizes.min(1, keepdims=True)


def render(pixels: np.ndarray, window: np.ndarray, size: int, interpolation: str = "bicubic") -> np.ndarray:
    """One view (size, size, 3) of an image's bytes (height, width, 3), by PIL."""
    (left, top), (width, height), resized, (x, y), (flip, _) = window.T.tolist()
    resample = Image.Resampling[interpolation.upper()]
    image = Image.fromarray(pixels[top : top + height, left : left + width])
    if max(resized) > LONGEST:
        step = min(width, height) / min(resized)
        box = (x * step, y * step, min((x + size) * step, width), min((y + size) * step, height))
        image = image.resize((size, size), resample, box)
    else:
        image = image.resize(tuple(resized), resample).crop((x, y, x + size, y + size))
    return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image)
