"""A set of images that is decoded once, and the views that are cut from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from atprompt.backbones.devices import memory
from atprompt.backbones.ops import has_triton
from atprompt.backbones.sources import Preprocess
from atprompt.images.contents import file_digest
from atprompt.images.crops import Crop, mix, render, windows
from atprompt.images.reading import ImageLike, UnreadableImage, decode, read_plain
from atprompt.images.threads import spread, usual_workers
from atprompt.machine import host_memory

LARGE = 2_000_000  # pixels; larger images are cropped by PIL as they arrive, which bounds a batch's memory
RESERVED = 3 * 2**29  # bytes of the host's memory that a base-sized model and its work take


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _spare_memory() -> int:
    return max(host_memory() - RESERVED, 0)


def moments(preprocess: Preprocess, device: torch.device) -> tuple[Tensor, Tensor]:
    """Mean and deviation, each (3, 1, 1)."""
    mean, std = upload(np.array([preprocess.mean, preprocess.std], np.float32), device)[..., None, None]
    return mean, std


class ImageSet:
    """Images, decoded on demand. With `keep`, they stay decoded up to a quarter of the spare memory.

    Given `failed`, an unreadable image goes there by its index, and shows as black, instead of raising.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        device: torch.device,
        read: Callable[[ImageLike], Image.Image] = read_plain,
        keep: bool = False,
        workers: int | None = None,
        failed: dict[int, UnreadableImage] | None = None,
    ) -> None:
        self.sources, self.device, self.read, self.failed = sources, device, read, failed
        self.workers = usual_workers() if workers is None else workers
        self.kept: dict[int, np.ndarray | Tensor] = {}
        self.host_room = _spare_memory() // 4 if keep else 0
        self.device_room = memory(device) // 4 if keep else 0

    def __len__(self) -> int:
        return len(self.sources)

    @cached_property
    def digests(self) -> np.ndarray:
        """A hash of each file's content, so that features and crops follow an image wherever it moves."""
        return np.array(list(spread(file_digest, self.sources, self.workers)), np.uint64)

    def decode(self, index: int) -> np.ndarray:
        try:
            return decode(self.sources[index], self.read)
        except UnreadableImage as error:
            if self.failed is None:
                raise
            self.failed[index] = error
            return np.zeros((1, 1, 3), np.uint8)

    def preload(self) -> Iterator[UnreadableImage | None]:
        """Decode each image now, and yield what is wrong with it, if anything.

        Images are kept for later views as far as there is room. A set made without `keep` gets a little.
        """

        def load(index: int) -> UnreadableImage | None:
            try:
                self._keep(index, decode(self.sources[index], self.read))
            except UnreadableImage as error:
                return error
            return None

        self.host_room = self.host_room or _spare_memory() // 16
        return spread(load, range(len(self)), self.workers)

    def _keep(self, index: int, image: np.ndarray) -> None:
        if index not in self.kept and image.size <= self.host_room:
            self.kept[index] = image
            self.host_room -= image.size

    def centred(self) -> Views:
        """Every image under the test transform."""
        return Views(self, np.arange(len(self)), np.zeros(len(self), np.uint64), None)

    def epoch(self, crop: Crop, seed: int, epoch: int) -> Views:
        """One fresh view of every image, in the epoch's shuffled order."""
        order = mix(np.arange(len(self), dtype=np.uint64), seed, epoch).argsort()
        return Views(self, order, mix(self.digests[order], seed, epoch), crop)

    def cut(self, views: Views, preprocess: Preprocess) -> Tensor:
        """The views as bytes (n, size, size, 3) on the device."""
        size, fitting = preprocess.size, (preprocess.resize, preprocess.kept_share)
        on_device = has_triton(self.device) and preprocess.interpolation == "bicubic" and preprocess.resize != "longest"

        def prepare(view: int) -> tuple[np.ndarray | Tensor, bool]:
            """The whole image if the device is to cut it, else the finished view; and which of the two it is."""
            index = int(views.index[view])
            image = self.kept[index] if index in self.kept else self.decode(index)
            if isinstance(image, Tensor) or (on_device and image.size <= 3 * LARGE):
                return image, True
            self._keep(index, image)
            window = windows(np.array([image.shape[1::-1]]), views.keys[view : view + 1], views.crop, size, *fitting)[0]
            return render(image, window, size, preprocess.interpolation), False

        # Images that still need decoding go first, since they show whether threads pay.
        order = sorted(range(len(views)), key=lambda view: isinstance(self.kept.get(int(views.index[view])), Tensor))
        prepared = dict(zip(order, spread(prepare, order, self.workers)))
        images, whole = zip(*(prepared[view] for view in range(len(views))))
        if not on_device:
            return upload(np.stack(images), self.device)

        from atprompt.images.resample import resample

        sizes = np.array([image.shape[1::-1] for image in images])
        cuts = np.where(
            np.array(whole)[:, None, None],
            windows(sizes, views.keys, views.crop, size, *fitting),
            windows(sizes, views.keys, None, size),  # a finished view is copied as it is
        )
        return resample(self._place(list(images), np.where(whole, views.index, -1)), cuts, size)

    def _place(self, images: list[Any], indices: np.ndarray) -> list[Tensor]:
        """Move the arrays among `images` to the device in one copy, and keep those with an index if there is room."""
        new = [view for view, image in enumerate(images) if isinstance(image, np.ndarray)]
        if not new:
            return images
        lengths = [images[view].size for view in new]
        staged = torch.empty(sum(lengths), dtype=torch.uint8, pin_memory=True)
        np.concatenate([images[view].ravel() for view in new], out=staged.numpy())
        if keep := len(staged) <= self.device_room:
            self.device_room -= len(staged)
        for view, flat in zip(new, staged.to(self.device, non_blocking=True).split(lengths)):
            images[view] = flat.view(images[view].shape)
            if keep and indices[view] >= 0:
                self.kept[int(indices[view])] = images[view]
        return images


@dataclass(frozen=True)
class Views:
    """View i shows image `index[i]`, cropped as `keys[i]` decides; with no `crop`, under the test transform."""

    images: ImageSet
    index: np.ndarray
    keys: np.ndarray
    crop: Crop | None

    def __len__(self) -> int:
        return len(self.index)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {f.name: value for f in fields(self) if isinstance(value := getattr(self, f.name), np.ndarray)}

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        return replace(self, **{name: array[which] for name, array in self._arrays().items()})  # type: ignore[arg-type]

    @staticmethod
    def join(parts: Sequence[Views]) -> Views:
        """Views of one set of images, end to end."""
        index, keys = np.concatenate([part.index for part in parts]), np.concatenate([part.keys for part in parts])
        return Views(parts[0].images, index, keys, parts[0].crop)

    def split(self, count: int) -> Iterator[Self]:
        return (self[start : start + count] for start in range(0, len(self), count))

    def identity(self) -> bytes:
        """All that decides these views' pixels, wherever the files lie."""
        keys = self.keys if self.crop else self.images.digests[self.index]  # a crop's key is made from the digest
        reader = getattr(self.images.read, "__name__", self.images.read)  # a function's name, or a value's fields
        return f"{reader} {self.crop}".encode() + keys.tobytes()

    def pixels(self, preprocess: Preprocess) -> Tensor:
        """Normalised pixels (n, 3, size, size) on the device."""
        mean, std = moments(preprocess, self.images.device)
        return torch.addcmul(-mean / std, self.images.cut(self, preprocess).permute(0, 3, 1, 2), 1 / (255 * std))
