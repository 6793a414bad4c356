"""A miniature random CLIP, and generated stand-ins for the datasets."""

import json

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from atprompt.data.dataset import DATASETS, SplitFileDataset

NAMES = ["Annual Crop Land", "Forest", "sea_or_lake", "River", "F/A-18", "2012 Audi TTS Coupe"]
COLOURS = [(230, 30, 30), (30, 200, 40), (40, 40, 230), (230, 220, 30), (20, 20, 20), (240, 240, 240)]
WNIDS = [f"n0{label}" for label in range(len(NAMES))]


def write_clip(folder, features=32, seed=0, vision=None, text=None, quick_gelu=True, scale=None):
    config = {
        "embed_dim": features,
        "quick_gelu": quick_gelu,
        "vision_cfg": vision or {"image_size": 32, "layers": 3, "width": 64, "patch_size": 8, "head_width": 32},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 64, "heads": 1, "layers": 3} | (text or {}),
    }
    torch.manual_seed(seed)
    model = open_clip.CLIP(**config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "ln_" in name or "bn3" in name:  # not left at 0 and 1, where mistakes would hide
            parameter.data += 0.1 * torch.randn_like(parameter) if "ln_" in name else 0.02 * torch.randn_like(parameter)
    if scale:
        model.logit_scale.data.fill_(np.log(scale))
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def small(teacher):
    """Settings that fit every trainer to three blocks."""
    depths = ["MAPLE.PROMPT_DEPTH", "PROMPTSRC.PROMPT_DEPTH_TEXT", "PROMPTSRC.PROMPT_DEPTH_VISION"]
    depths += ["PROMPTKD.PROMPT_DEPTH_VISION", "PROMPTKD.TEACHER_DEPTH"]
    kd = {"TEACHER_BACKBONE": teacher, "TEACHER_EPOCHS": 1, "MAX_UNLABELED": 16}
    settings = {f"TRAINER.{key}": 2 for key in depths} | {"TRAINER.MMRLPP.FIRST_BLOCK": 1}
    return settings | {f"TRAINER.PROMPTKD.{key}": value for key, value in kd.items()}


def pairs(settings):
    return [str(word) for pair in settings.items() for word in pair]


def picture(label, index, size=(40, 36)):
    """A noisy field of the class's colour."""
    noise = np.random.default_rng([label, index]).normal(0, 25, (size[1], size[0], 3))
    return Image.fromarray((COLOURS[label] + noise).clip(0, 255).astype(np.uint8))


def save(path, label, index):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(label, index).save(path)


def write_classes(folder, names, count, first=0):
    for label, name in enumerate(names):
        for index in range(first, first + count):
            save(folder / name / f"{index}.jpg", label, index)
    return folder


def write_datasets(root):
    ranges = {"train": range(5), "val": range(5, 7), "test": range(7, 10)}
    for dataset in DATASETS:
        if issubclass(dataset, SplitFileDataset):
            home, top = root / dataset.folder, dataset.image_part().names
            folders = [f"{top[label % 2]}/{label}" if len(top) > 1 else str(label) for label in range(len(NAMES))]
            write_classes(home / dataset.images, folders, 10)
            split = {
                name: [
                    [f"{folders[label]}/{i}.jpg", label, NAMES[label]] for label in range(len(NAMES)) for i in indices
                ]
                for name, indices in ranges.items()
            }
            (home / dataset.split_file()).write_text(json.dumps(split))
    home = root / "fgvc_aircraft"
    for name, indices in ranges.items():
        for label in range(len(NAMES)):
            for i in indices:
                save(home / f"images/{label}{i}.jpg", label, i)
        lines = [f"{label}{i} {variant}\n" for label, variant in enumerate(NAMES) for i in indices]
        (home / f"images_variant_{name}.txt").write_text("".join(lines))
    (home / "variants.txt").write_text("\n".join(NAMES))
    write_classes(root / "imagenet/images/train", WNIDS, 5)
    write_classes(root / "imagenet/images/val", WNIDS, 3, first=7)
    write_classes(root / "imagenetv2/imagenetv2-matched-frequency-format-val", map(str, range(len(NAMES))), 2, first=10)
    write_classes(root / "imagenet-sketch/images", WNIDS, 2, first=12)
    write_classes(root / "imagenet-adversarial/imagenet-a", WNIDS[1::2], 2, first=14)
    write_classes(root / "imagenet-rendition/imagenet-r", WNIDS[::2], 2, first=16)
    (root / "imagenet-rendition/imagenet-r/README.txt").write_text("not a class")
    for folder in root.glob("imagenet*"):
        (folder / "classnames.txt").write_text("".join(f"{wnid} {name}\n" for wnid, name in zip(WNIDS, NAMES)))
    return root
