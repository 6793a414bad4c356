"""The inputs on which released versions recorded their models and runs. They depend on no library's random start.

`format-1.zip` holds, for every trainer of that release, a finished run, a run stopped after two of its four epochs,
and the finished model's logits of IMAGES. It also holds a sweep's folder and the output of `fit`. All of it was
recorded under RECORDED_AT, in fp32.
"""

import json
import zlib

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.numpy import save_file

RECORDED_AT = "/data/recorded"
NAMES = ["Annual Crop Land", "Forest", "sea_or_lake", "River", "F/A-18", "2012 Audi TTS Coupe"]
CLASS_LISTS = {"trained": None, "unseen": ["tabby cat", "lynx"], "mixed": ["lynx", "Forest", "Annual Crop Land"]}


def uniform(key, shape):
    """Values in [-1, 1) from PCG64's raw bits, which NumPy promises not to change."""
    bits = np.random.PCG64(zlib.crc32(key.encode())).random_raw(int(np.prod(shape)))
    return ((bits >> np.uint64(40)) / 2**23 - 1).astype(np.float32).reshape(shape)


def picture(label, index):
    colour = 128 + 90 * uniform(f"colour {label}", (3,))
    return Image.fromarray((colour + 35 * uniform(f"image {label} {index}", (36, 40, 3))).astype(np.uint8))


IMAGES = [picture(label, 99) for label in range(4)]


def write_clip(folder, features):
    config = {
        "embed_dim": features,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 3, "width": 32, "patch_size": 8, "head_width": 16},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3},
    }
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in open_clip.CLIP(**config).state_dict().items()}
    state = {}
    for name, shape in shapes.items():
        centre = 3 if name == "logit_scale" else 1 if "ln_" in name and name.endswith("weight") else 0
        state[name] = np.asarray(centre + 0.15 * uniform(f"{features} {name}", shape), np.float32)
    folder.mkdir(parents=True)
    save_file(state, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def write_inputs(root):
    write_clip(root / "clip", 16)
    write_clip(root / "teacher", 24)
    split = {"train": [], "val": [], "test": []}
    for label, name in enumerate(NAMES):
        for folder in (root / f"eurosat/2750/{label}", root / f"photos/class {label}"):
            folder.mkdir(parents=True)
            for index in range(10):
                picture(label, index).save(folder / f"{index}.ppm")
        for index in range(10):
            split["train" if index < 5 else "val" if index < 7 else "test"].append(
                [f"{label}/{index}.ppm", label, name]
            )
    (root / "eurosat/split_zhou_EuroSAT.json").write_text(json.dumps(split))
