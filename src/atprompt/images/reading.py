"""Decode one image to RGB."""

import io
import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from atprompt.errors import UserError
from atprompt.formats import printable
from atprompt.images.crops import ASPECT

ImageLike = str | os.PathLike[str] | Image.Image | bytes
PixelRange = tuple[float, float]  # the values that become black and white

MAX_PIXELS = 150_000_000  # above any phone camera's usual output
SMALL = 1_000_000  # pixels; a photo of no more is never shrunk
WORTH_SHRINKING = 1.5  # nor is one, until its sides are this many times longer than they need be
UPRIGHT = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def name_of(source: ImageLike) -> str:
    """What follows "the image" in a message."""
    return f"given as {len(source):,} bytes" if isinstance(source, bytes) else str(source)


class UnreadableImage(UserError):
    def __init__(self, source: ImageLike, reason: str) -> None:
        super().__init__(source, reason)
        self.source, self.reason = source, reason

    def __str__(self) -> str:
        return f"Cannot read the image {self.name}: {self.reason}. Replace or remove it."

    @property
    def name(self) -> str:
        return name_of(self.source)


def refuse_unreadable(errors: Sequence[UnreadableImage], outcome: str) -> None:
    """If there are errors, raise one that names the images, with a line for each cause."""
    by_cause: dict[str, list[str]] = {}
    for error in errors:
        cause = re.sub(r" \(.*\)$", "", error.reason)  # without details such as a count of bytes
        by_cause.setdefault(cause, []).append(error.name)
    lines = [printable(f"  {cause}: {', '.join(sources)}") for cause, sources in by_cause.items()]
    if errors:
        heading = f"{len(errors):,} of the images cannot be read, so {outcome}. Replace or remove them."
        raise UserError("\n".join([heading, *lines]))


@contextmanager
def named_errors(source: ImageLike) -> Iterator[None]:
    """Decoders fail on a damaged file in any way at all. Each becomes an error that names the image."""
    try:
        yield
    except UnreadableImage:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImage(source, "it is in no image format that can be read") from error
    except MemoryError as error:
        raise UserError(f"The memory ran out at the image {name_of(source)}. Allow this process more.") from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        raise UnreadableImage(source, reason) from error


def read_plain(source: ImageLike) -> Image.Image:
    """As CoOp reads the benchmark datasets: the stored pixels, with no regard for rotation or transparency."""
    with opened(source) as image:
        return image.convert("RGB")


@dataclass(frozen=True)
class PhotoReader:
    """Reads users' images as a viewer shows them: upright, transparency over white, and deep greyscale scaled.

    Attributes:
        pixel_range: Black and white for greyscale of more than 8 bits. With None, each image's type decides.
        least_side: The short side to which a large photo may shrink. With 0, none does.
        least_area: The number of pixels to which it may shrink.
    """

    pixel_range: PixelRange | None = None
    least_side: int = 0
    least_area: int = 0

    @classmethod
    def for_input(cls, size: int, smallest_crop: float, pixel_range: PixelRange | None = None) -> Self:
        """A reader whose photos just fill a model's `size` pixels with a crop of `smallest_crop` of their area."""
        if smallest_crop <= 0:
            return cls(pixel_range)
        return cls(pixel_range, size, math.ceil(size**2 / (smallest_crop * ASPECT[0])))

    def __call__(self, source: ImageLike) -> Image.Image:
        register_heif()
        with opened(source) as stored:
            size = self.shrunk(stored.size)
            if size != stored.size and stored is not source:
                stored.draft(None, size)  # a JPEG then decodes at a half, a quarter or an eighth
            stored.load()  # a TIFF turns itself upright here, and forgets its orientation
            turn = _upright_turn(stored)
            image = self._colours(stored).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
            return image if turn is None else image.transpose(turn)

    def shrunk(self, size: tuple[int, int]) -> tuple[int, int]:
        """The width and height at which an image of `size` is kept."""
        width, height = size
        if not self.least_side or width * height <= SMALL:
            return size
        factor = min(min(size) / self.least_side, math.sqrt(width * height / self.least_area))
        return size if factor < WORTH_SHRINKING else (math.ceil(width / factor), math.ceil(height / factor))

    def _colours(self, image: Image.Image) -> Image.Image:
        if is_deep(image):
            values = np.asarray(image, np.float32)
            black, white = self.pixel_range or (0, _white_of_type(image.mode, values))
            values = np.nan_to_num(values, nan=black).clip(black, white)
            image = Image.fromarray(((values - black) * (255 / (white - black))).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError, struct.error:  # damaged metadata, which viewers pass over too
        return None


def is_deep(image: Image.Image) -> bool:
    """Whether it is greyscale of more than 8 bits: 16-bit, 32-bit or floating point."""
    return image.mode.startswith(("I", "F"))


def _white_of_type(mode: str, values: np.ndarray) -> float:
    """16-bit files have a known white. For 32-bit ones it is the least usual one that fits."""
    brightest = np.nan_to_num(values).max()
    whites = [65535] if mode.startswith("I;16") else [1, 255, 65535]
    return next((white for white in whites if brightest <= white), brightest)


def decode(source: ImageLike, read: Callable[[ImageLike], Image.Image]) -> np.ndarray:
    """`read(source)` as bytes (height, width, 3).

    An ordinary JPEG skips PIL, which holds the interpreter's lock for much of its work. Both use libjpeg-turbo, so the
    bytes are the same. Whatever is unusual or faulty about a file is left to `read`.
    """
    if isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith((".jpg", ".jpeg")):
        with suppress(Exception), open(source, "rb", buffering=0) as file:
            content = file.read()
            height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
            ordinary = colours in ("YCbCr", "Gray") and height * width <= MAX_PIXELS
            if ordinary and _reads_as_stored(read, content, (width, height)):
                return simplejpeg.decode_jpeg(content)
    return np.asarray(read(source))


def _reads_as_stored(read: Callable[[ImageLike], Image.Image], jpeg: bytes, size: tuple[int, int]) -> bool:
    if isinstance(read, PhotoReader):
        return read.shrunk(size) == size and b"Exif\0" not in jpeg and b"tiff:Orientation" not in jpeg
    return read is read_plain


@cache
def register_heif() -> None:
    """Let PIL open the HEIC photos of iPhones."""
    import pillow_heif

    pillow_heif.register_heif_opener()


@contextmanager
def opened(source: ImageLike) -> Iterator[Image.Image]:
    """The image, not yet decoded. Any failure in the block names it."""
    with named_errors(source):
        if isinstance(source, Image.Image):
            yield source
            return
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"its {image.width} × {image.height} pixels are past the limit of {MAX_PIXELS:,}")
            yield image
