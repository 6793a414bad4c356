"""Random weights and generated JPEGs, so that the benchmark needs no download."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from atprompt.backbones.sources import OPENAI
from atprompt.data.dataset import DATASETS
from atprompt.data.wordnet import published_names

DISTINCT_PIXELS = 200_000_000  # in the pictures of each size; larger sets repeat them


def backbone(work, name="ViT-B/16"):
    return _random_clip(work / OPENAI[name], open_clip.get_model_config(OPENAI[name]))


def narrow_backbone(work):
    vision = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
    text = {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 1, "layers": 2}
    config = {"embed_dim": 64, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    return _random_clip(work / "narrow", config)


def _random_clip(folder, config):
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            state = open_clip.CLIP(**config).state_dict()
        folder.mkdir(parents=True)
        save_file(state, folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


def _photo(path, size):
    """A smooth field with grain, which compresses about as a photograph does. Sides vary by a tenth, unless square."""
    rng = np.random.default_rng(int(path.stem))
    shape = size if size[0] == size[1] else tuple(int(side * rng.uniform(0.9, 1.1)) for side in size)
    field = np.asarray(Image.fromarray(rng.integers(20, 220, (12, 16, 3), np.uint8)).resize(shape))
    Image.fromarray(field + rng.integers(0, 30, (*shape[::-1], 1), np.uint8)).save(path, quality=90)


def photos(work, size, count):
    """`count` different files."""
    folder = work / "photos" / "x".join(map(str, size))
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{index}.jpg" for index in range(count)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_photo, size=size), [file for file in files if not file.exists()]))
    return files


def write_classes(work, folder, names, count, size, first=0):
    """From picture `first` on. Each file has its number appended, so that no two have the same bytes."""
    paths = [folder / name / f"{index}.jpg" for name in names for index in range(count)]
    files = photos(work, size, min(first + len(paths), DISTINCT_PIXELS // math.prod(size)))
    for number, path in enumerate(paths, first):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[number % len(files)].read_bytes() + f"{folder.name} {number}".encode())
    return folder


def class_names(count):
    """ImageNet's, without its two repeats, and then numbered."""
    names = list(dict.fromkeys(name.replace("/", " ") for name in open_clip.IMAGENET_CLASSNAMES))
    return [names[i % len(names)] + f" {i // len(names)}" * (i >= len(names)) for i in range(count)]


@cache
def dataset(work, name, classes, train, val, test, size):
    """A data root whose dataset `name` has ImageNet's first class names, and so many images of each."""
    kind, root = DATASETS[name], work / f"{name}-{classes}-{train}-{val}-{test}"
    home, names = root / kind.folder, open_clip.IMAGENET_CLASSNAMES[:classes]
    write_classes(work, home / kind.images, map(str, range(classes)), train + val + test, size)
    ranges = {"train": range(train), "val": range(train, train + val), "test": range(train + val, train + val + test)}
    split = {key: [[f"{c}/{i}.jpg", c, names[c]] for c in range(classes) for i in span] for key, span in ranges.items()}
    (home / kind.split_file()).write_text(json.dumps(split))
    return root


@cache
def imagenet(work, classes, tested):
    """16 training and `tested` test images of each of its first `classes`."""
    home, names = work / "imagenet-root/imagenet", dict(list(published_names().items())[:classes])
    write_classes(work, home / "images/train", names, 16, (500, 375))
    write_classes(work, home / "images/val", names, tested, (500, 375))
    (home / "classnames.txt").write_text("".join(f"{wnid} {name}\n" for wnid, name in names.items()))
    return home.parent
