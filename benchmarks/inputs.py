"""Random weights and generated JPEGs, so that the benchmark needs no download."""

import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from atprompt.backbones.sources import OPENAI
from atprompt.data.dataset import DATASETS
from atprompt.data.wordnet import published_names

DISTINCT = 1024  # files of each size; larger sets link to them again, and still decode every entry


def backbone(work, name="ViT-B/16"):
    return _random_clip(work / OPENAI[name], open_clip.get_model_config(OPENAI[name]))


def narrow_backbone(work):
    vision = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
    text = {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 1, "layers": 2}
    return _random_clip(work / "narrow", {"embed_dim": 64, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text})


def _random_clip(folder, config):
    if not folder.exists():
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            state = open_clip.CLIP(**config).state_dict()
        folder.mkdir(parents=True)
        save_file(state, folder / "open_clip_model.safetensors")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder)


@cache
def photos(work, size):
    """Smooth fields with grain, which compress about as photographs do. Sides vary by a tenth, unless square."""

    def make(index):
        rng = np.random.default_rng(index)
        shape = size if size[0] == size[1] else tuple(int(side * rng.uniform(0.9, 1.1)) for side in size)
        field = np.asarray(Image.fromarray(rng.integers(20, 220, (12, 16, 3), np.uint8)).resize(shape))
        Image.fromarray(field + rng.integers(0, 30, (*shape[::-1], 1), np.uint8)).save(
            jpeg := io.BytesIO(), "JPEG", quality=90
        )
        (path := folder / f"{index}.jpg").write_bytes(jpeg.getvalue())
        return path

    (folder := work / "photos" / "x".join(map(str, size))).mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(make, range(DISTINCT)))


def link_classes(work, folder, names, count, size, offset=0):
    files = photos(work, size)
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for index in range(count):
            os.link(files[(offset + label * count + index) % DISTINCT], folder / name / f"{index}.jpg")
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
    link_classes(work, home / kind.images, map(str, range(classes)), train + val + test, size)
    ranges = {"train": range(train), "val": range(train, train + val), "test": range(train + val, train + val + test)}
    split = {key: [[f"{c}/{i}.jpg", c, names[c]] for c in range(classes) for i in span] for key, span in ranges.items()}
    (home / kind.split_file()).write_text(json.dumps(split))
    return root


@cache
def imagenet(work):
    """16 training and 50 test images of each of 1,000 classes."""
    home, names = work / "imagenet-root/imagenet", published_names()
    link_classes(work, home / "images/train", names, 16, (500, 375))
    link_classes(work, home / "images/val", names, 50, (500, 375), offset=7)
    (home / "classnames.txt").write_text("".join(f"{wnid} {name}\n" for wnid, name in names.items()))
    return home.parent
