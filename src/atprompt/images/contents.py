"""What an image file holds: digests that recognise it under any name, and the range of its values."""

import json
import os
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, wraps
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from atprompt.images.reading import (
    PhotoReader,
    PixelRange,
    UnreadableImage,
    is_deep,
    named_errors,
    opened,
    register_heif,
)
from atprompt.images.store import open_store

VERSION = 1  # raise it when the same file would give other `Contents`
REMEMBERED = 2**18  # files
SETTLED = 2  # seconds. A file that is younger could change again without its coarse timestamp showing it.
QUICK_TO_DECODE = 2**19  # pixels
STRAY = 0.1  # percent of an image's values at each end, such as dead and hot pixels, that do not widen its range
GDAL_NODATA = 42113  # the TIFF tag for the value that marks a pixel without data
USUAL_WHITES = (1, 255, 65535)


class Contents(NamedTuple):
    file: int  # a digest of the bytes
    picture: int  # a digest of the pixels, where they are quick to decode; else of the bytes again
    values: PixelRange | None  # the darkest and brightest, of greyscale of more than 8 bits


def _once_per_file[T](function: Callable[[str], T]) -> Callable[[str], T]:
    """Remember a function's result for a path, until the file changes."""
    remembered = lru_cache(REMEMBERED)(lambda path, version: function(path))

    @wraps(function)
    def wrapped(path: str) -> T:
        with named_errors(path):
            stat = os.stat(path)
        if time.time() - stat.st_mtime < SETTLED:
            return function(path)
        return remembered(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))

    return wrapped


@_once_per_file
def file_digest(path: str) -> int:
    """A 64-bit hash of the file's bytes."""
    with named_errors(path), open(path, "rb", buffering=0) as file:
        return xxhash.xxh3_64_intdigest(file.read())


def contents_of(path: str) -> Contents | None:
    """None for an unreadable image, which is reported if and when it is used."""
    try:
        return _contents(path)
    except UnreadableImage:
        return None


@_once_per_file
def _contents(path: str) -> Contents:
    """What had to be decoded is kept in the feature store, so that a later process decodes only new images."""
    digest = file_digest(path)
    key = f"contents {VERSION} {Image.__version__} {digest}".encode()
    stored = open_store().get(key)
    if stored:
        picture, values = json.loads(stored)
        return Contents(digest, picture, values and tuple(values))
    register_heif()
    with opened(path) as image:
        if is_deep(image):
            pixels = np.asarray(image, np.float32)
            contents = Contents(digest, _pixel_digest(pixels), _span(image, pixels))
        elif image.width * image.height <= QUICK_TO_DECODE:
            contents = Contents(digest, _pixel_digest(np.asarray(PhotoReader()(image))), None)
        else:
            return Contents(digest, digest, None)
    open_store().put(key, json.dumps([contents.picture, contents.values]).encode())
    return contents


def _pixel_digest(pixels: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(pixels.tobytes(), seed=len(pixels))


def _span(image: Image.Image, values: np.ndarray) -> PixelRange | None:
    no_data = float(getattr(image, "tag_v2", {}).get(GDAL_NODATA, "nan"))
    measured = values[(np.abs(values) < 1e30) & (values != no_data)]  # ±3.4e38 and NaN mean "no data" too
    if not measured.size:
        return None
    low, high = np.percentile(measured, [STRAY, 100 - STRAY])
    return (float(low), float(high)) if low < high else (float(measured.min()), float(measured.max()))


def shared_range(contents: Iterable[Contents | None]) -> PixelRange | None:
    """One black and white for all the deep images of a set, so that their brightness stays comparable.

    Values that fill most of a usual range, such as 0 to 65535, keep that range. None if no image is deep.
    """
    spans = [each.values for each in contents if each and each.values]
    if not spans:
        return None
    low, high = min(low for low, _ in spans), max(high for _, high in spans)
    for white in USUAL_WHITES:
        if low >= 0 and high <= white and high - low >= white / 2:
            return 0.0, float(white)
    return low, high if high > low else low + 1
