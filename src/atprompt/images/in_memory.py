"""Images that are no files: PIL images, arrays, tensors, bytes and open files."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from atprompt.errors import UserError, require
from atprompt.images.reading import ImageLike, named_errors

FORMS = "An image is a path, a PIL image, an array, a tensor, bytes or an open file"
CHANNELS = (1, 3, 4)
OVERSHOOT = 1e-3  # how far rounding may carry a float past 0 or 1


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_one_image(value: Any) -> bool:
    """As opposed to a collection of images, which an array of four dimensions is, or one of paths or objects."""
    if isinstance(value, str | os.PathLike | Image.Image | bytes | bytearray | memoryview) or hasattr(value, "read"):
        return True
    is_numeric = isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OSUT")
    return is_numeric and value.ndim < 4


def each_image(images: Any) -> Iterable[Any]:
    """One image or many, as many."""
    if is_one_image(images):
        return [images]
    if hasattr(images, "columns"):  # iterating over a DataFrame would give its headers
        require(len(images.columns) == 1, "Give the one column of the DataFrame that holds the images.")
        return images[images.columns[0]]
    require(isinstance(images, Iterable) or hasattr(images, "__getitem__"), f"{FORMS}, not {type(images).__name__}.")
    return images


def snapshot(image: Any) -> ImageLike:
    """The image in a form that can be decoded later, when its file may be closed or its buffer hold the next frame."""
    if is_path(image):
        return image
    if isinstance(image, Image.Image):
        with named_errors(image):
            return image.copy()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "read"):
        return _content(image)
    require(hasattr(image, "__array__"), f"{FORMS}, not {type(image).__name__}.")
    return from_array(_as_array(image))


def _content(file: Any) -> bytes:
    require(not hasattr(file, "encoding"), "An image's file is open as text. Open it with the mode 'rb'.")
    require(not getattr(file, "closed", False), "An image's file is closed. Give its path, or keep it open.")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return file.read()


def _as_array(image: Any) -> np.ndarray:
    if isinstance(image, Tensor):  # NumPy takes no tensor that is on a GPU, has a gradient or is in bfloat16
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    return np.asarray(image)


def from_array(array: np.ndarray) -> Image.Image:
    """Grey, RGB or RGBA, with the channels first or last: integers up to 255, or floats from 0 to 1.

    Greyscale may also be uint16, and is then read as a 16-bit file is.
    """
    pixels = _channels_last(array)
    if pixels.dtype == np.uint16 and pixels.ndim == 2:
        return Image.fromarray(pixels.copy())
    require(pixels.dtype.kind in "biuf", f"An image's array holds {pixels.dtype}, not numbers.")
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind in "bf":
        require(
            low >= -OVERSHOOT and high <= 1 + OVERSHOOT,
            f"An image's array has floats from {low:.3g} to {high:.3g}, so black and white are unclear. "
            "Give uint8, or floats from 0 to 1, without any normalisation.",
        )
        pixels = (255 * pixels.astype(np.float32)).round()
    else:
        require(
            low >= 0 and high <= 255,
            f"An image's array has integers from {low:.0f} to {high:.0f}. Give 0 to 255, or greyscale as uint16.",
        )
    return Image.fromarray(pixels.astype(np.uint8))


def _channels_last(array: np.ndarray) -> np.ndarray:
    """As (height, width) or (height, width, 3 or 4)."""
    described = f"An image's array has the shape {array.shape}"
    require(array.ndim in (2, 3) and array.size, f"{described}. Give (height, width), or that with 1, 3 or 4 channels.")
    if array.ndim == 2:
        return array
    first, last = array.shape[0] in CHANNELS, array.shape[2] in CHANNELS
    if first and last:
        raise UserError(f"{described}, so its channels could be first or last. Give a PIL image.")
    require(first or last, f"{described}, without 1, 3 or 4 channels. If these are grey images, give list(array).")
    pixels = np.moveaxis(array, 0, 2) if first else array
    return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
