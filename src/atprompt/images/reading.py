"""Decode one image to RGB."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from atprompt.errors import UserError

ImageLike = str | os.PathLike[str] | Image.Image

MAX_PIXELS = 150_000_000  # above any phone camera's usual output


class UnreadableImage(UserError):
    pass


@contextmanager
def named_errors(source: ImageLike) -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error).split(" '")[0]
        raise UnreadableImage(f"Cannot read the image {source}: {reason}. Replace or remove it.") from error


def decode(source: ImageLike, read: Callable[[ImageLike], Image.Image]) -> np.ndarray:
    """`read(source)` as bytes (height, width, 3).

    An ordinary JPEG skips PIL, which holds the interpreter's lock for much of its work. Both use libjpeg-turbo, so the
    bytes are the same. Whatever is unusual or faulty about a file is left to `read`.
    """
    if not isinstance(source, Image.Image) and os.fspath(source).lower().endswith((".jpg", ".jpeg")):
        with suppress(OSError, ValueError, KeyError), open(source, "rb", buffering=0) as file:
            content = file.read()
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            upright = read is read_plain or (b"Exif\0" not in content and b"tiff:Orientation" not in content)
            if upright and colours in ("YCbCr", "Gray") and height * width <= MAX_PIXELS:
                return simplejpeg.decode_jpeg(content)
    return np.asarray(read(source))


def read_plain(source: ImageLike) -> Image.Image:
    """As CoOp reads the benchmark datasets: the stored pixels, with no regard for rotation or transparency."""
    with named_errors(source), _opened(source) as image:
        return image.convert("RGB")


def read_photo(source: ImageLike) -> Image.Image:
    """As a viewer shows it: upright, transparency over white, and deep greyscale scaled instead of clipped."""
    with named_errors(source), _opened(source) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            values = np.nan_to_num(np.asarray(image, np.float32))
            # 16-bit files have a known white. For 32-bit ones it is the least usual one that fits.
            whites = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
            white = next((white for white in whites if values.max() <= white), values.max())
            image = Image.fromarray((values * (255 / white)).round().clip(0).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(source: ImageLike) -> Iterator[Image.Image]:
    if isinstance(source, Image.Image):
        yield source
        return
    with Image.open(source) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its {image.width} × {image.height} pixels are past the limit of {MAX_PIXELS:,}")
        yield image
