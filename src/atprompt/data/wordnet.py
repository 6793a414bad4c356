"""Datasets whose classes are ImageNet's: a folder per WordNet id, named by `classnames.txt`."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import ClassVar

import xxhash

from atprompt.backbones import library
from atprompt.data.dataset import Dataset
from atprompt.data.download import Part
from atprompt.data.items import Item, Splits, visible
from atprompt.errors import require
from atprompt.files import cache_folder, read_text, write

NAMES = "classnames.txt"
CLIP_NAMES = list(library.module("zero_shot_metadata").IMAGENET_CLASSNAMES)


def published_names() -> dict[str, str]:
    """WordNet ids from timm, with the names of CLIP's prompt-engineering notebook from open_clip."""
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo("imagenet-1k").label_names(), CLIP_NAMES, strict=True))


def read_names(home: Path) -> dict[str, str]:
    lines = [line.split(maxsplit=1) for line in read_text(home / NAMES).splitlines() if line.strip()]
    require(all(len(line) == 2 for line in lines), f"Each line of {home / NAMES} must be a WordNet id and a name.")
    return {wnid: name.strip() for wnid, name in lines}


def listing(folder: Path) -> dict[str, list[str]]:
    """Each class folder's sorted files. The list is cached until one of the folders changes."""
    classes = [name for name in visible(folder) if (folder / name).is_dir()]
    return _listing(folder, tuple((name, (folder / name).stat().st_mtime_ns) for name in classes))


@lru_cache(maxsize=2)  # a run asks for ImageNet's two splits more than once
def _listing(folder: Path, changed: tuple[tuple[str, int], ...]) -> dict[str, list[str]]:
    stamp = repr(list(changed))
    cache = cache_folder() / "listings" / f"{xxhash.xxh3_64_hexdigest(os.fsencode(folder.resolve()))}.json"
    with suppress(OSError, ValueError):
        if (cached := json.loads(cache.read_bytes()))["stamp"] == stamp:
            return cached["files"]
    files = {name: visible(folder / name) for name, _ in changed}
    with suppress(OSError):
        write(cache, json.dumps({"stamp": stamp, "files": files}))
    return files


class WordNetDataset(Dataset):
    """By default a test-only variant, whose one split stands in for the training split too, as in CoOp."""

    trainable = False
    other_images: ClassVar[str] = ""  # where ATPrompt's users keep `images` instead

    @classmethod
    def parts(cls) -> list[Part]:
        def write_names(staging: Path, archives: Path) -> None:
            write(staging / NAMES, "".join(f"{wnid} {name}\n" for wnid, name in published_names().items()))

        return [*super().parts(), Part([NAMES], make=write_names)]

    @classmethod
    def image_folder(cls, home: Path) -> Path:
        other = home / cls.other_images
        return other if cls.other_images and other.is_dir() and not (home / cls.images).is_dir() else home / cls.images

    @classmethod
    def missing(cls, home: Path) -> list[str]:
        return [name for name in super().missing(home) if name != cls.images or not cls.image_folder(home).is_dir()]

    @classmethod
    def doubts(cls, home: Path) -> dict[str, str]:
        found = {}
        if list(read_names(home).values()) != CLIP_NAMES:
            found["names"] = f"{NAMES} is not the published list"
        counts = {split: sum(map(len, listing(folder).values())) for split, folder in cls.split_folders(home).items()}
        published = dict(zip(Splits._fields, cls.sizes[1:])) if cls.sizes else counts
        unlike = [
            f"{count:,} {split} images, not the published {published[split]:,}"
            for split, count in counts.items()
            if count != published[split]
        ]
        if unlike:
            found["sizes"] = f"this copy has {', and '.join(unlike)}"
        return found

    @classmethod
    def split_folders(cls, home: Path) -> dict[str, Path]:
        """For each split, the folder that holds its class folders."""
        return {"test": cls.image_folder(home)}

    @classmethod
    def items(cls, home: Path, folder: Path, files: dict[str, list[str]]) -> list[Item]:
        """Labels follow the order of `files`."""
        names = read_names(home)
        require(files, f"{folder} has no class folders. Run: atprompt data check {cls.id}")
        strangers = [wnid for wnid in files if wnid not in names]
        require(not strangers, f"{folder} has a folder {strangers[:1]} that {NAMES} does not list. Remove or list it.")
        return [
            Item(f"{folder}/{wnid}/{file}", label, names[wnid])
            for label, wnid in enumerate(files)
            for file in files[wnid]
        ]

    @classmethod
    def read(cls, home: Path) -> Splits:
        folder = cls.image_folder(home)
        items = cls.items(home, folder, listing(folder))
        return Splits(items, [], items)
