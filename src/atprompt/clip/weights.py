"""Find a backbone's architecture and weights from its name."""

import os
import warnings
import zipfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from atprompt.clip import library
from atprompt.errors import UserError, one_of, require, unknown
from atprompt.files import read_json

OPENAI = {
    name: name.replace("/", "-").replace("@", "-").removesuffix("px") + "-quickgelu"  # plain names build GELU
    for name in ["ViT-B/16", "ViT-B/32", "ViT-L/14", "ViT-L/14@336px", "RN50", "RN101", "RN50x4", "RN50x16", "RN50x64"]
}
# Any other key changes the architecture from the one that our towers compute.
PLAIN = {
    "model": {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"},
    "vision_cfg": {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"},
    "text_cfg": {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"},
}


@dataclass(frozen=True)
class Source:
    """An open_clip model config, and the local file or the pretrained config that holds its weights."""

    config: dict[str, Any]
    file: Path | None = None
    published: dict[str, Any] = field(default_factory=dict)

    @property
    def image_size(self) -> int:
        return self.config["vision_cfg"]["image_size"]

    @property
    def mean(self) -> list[float]:
        return list(self.published.get("mean", library.module("constants").OPENAI_DATASET_MEAN))

    @property
    def std(self) -> list[float]:
        return list(self.published.get("std", library.module("constants").OPENAI_DATASET_STD))


def absolute(name: str) -> str:
    """The backbone's name with any local path made absolute, so that it holds from every folder."""
    architecture, colon, weights = name.rpartition(":")
    path = Path(weights).expanduser()
    return name if name in OPENAI or not weights or not path.exists() else f"{architecture}{colon}{path.resolve()}"


@cache
def locate(name: str) -> Source:
    """Read an OpenAI name, `ARCHITECTURE:TAG`, `ARCHITECTURE:FILE`, an open_clip folder or an OpenAI `.pt` file."""
    source = _locate(name)
    config = source.config
    require(
        not config["text_cfg"].get("no_causal_mask") and "hf_model_name" not in config["text_cfg"],
        f"The text tower of {name} is not causal, and packed prompts are exact only when no token sees a later one. "
        "Use a model of CLIP's own architecture, such as ViT-B/16.",
    )
    odd = [key for part, plain in PLAIN.items() for key in config.get(part, config) if key not in plain]
    require(not odd, f"{name} departs from CLIP's architecture ({', '.join(odd)}). Use a model such as ViT-B/16.")
    return source


def _locate(name: str) -> Source:
    if name in OPENAI:
        published = library.module("pretrained").get_pretrained_cfg(OPENAI[name], "openai")
        file = Path.home() / ".cache/clip" / f"{name.replace('/', '-').replace('@', '-')}.pt"
        return Source(library.model_config(OPENAI[name]), file if file.is_file() else None, published)
    path = Path(name)
    if path.is_file() and _is_torchscript(path):
        shapes = _shapes(_read(path))
        for architecture in OPENAI.values():
            if _shapes(_skeleton(config := library.model_config(architecture)).state_dict()) == shapes:
                return Source(config, path)
    if path.exists():
        described = (path if path.is_dir() else path.parent) / "open_clip_config.json"
        files = [*path.glob("*.safetensors"), *path.glob("*.bin")] if path.is_dir() else [path]
        require(
            described.is_file() and files,
            f"Cannot tell the architecture of {name}. Name it, as in ViT-B-16-quickgelu:FILE, "
            "or keep open_clip_config.json beside the weights.",
        )
        description = read_json(described)
        return Source(description["model_cfg"], files[0], description.get("preprocess_cfg", {}))
    architecture, _, weights = name.partition(":")
    require(
        not os.path.isabs(weights or name) or os.path.exists(weights or name),
        f"The backbone's weights are not at {weights or name}. Say where they are with --backbone.",
    )
    if not weights:
        raise unknown("backbone (or missing file)", name, [*OPENAI, "ARCHITECTURE:TAG", "ARCHITECTURE:FILE"])
    config = library.model_config(one_of("open_clip architecture", architecture, library.architectures()))
    if Path(weights).is_file():
        return Source(config, Path(weights))
    published_models = library.module("pretrained")
    tag = one_of(
        f"weights file or tag of {architecture}", weights, published_models.list_pretrained_tags_by_model(architecture)
    )
    published = published_models.get_pretrained_cfg(architecture, tag)
    return Source({**config, "quick_gelu": published.get("quick_gelu", False)}, None, published)


def read(name: str) -> dict[str, Tensor]:
    """The weights as stored, downloaded first if need be."""
    source = locate(name)
    try:
        return _read(source.file or Path(library.module("pretrained").download_pretrained(source.published)))
    except Exception as error:  # each weights format and download client has errors of its own
        raise UserError(f"Cannot get the weights of {name}: {error}. Give a local copy with --backbone.") from error


def fingerprint(name: str, state: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(b"quickgelu" if locate(name).config.get("quick_gelu") else b"gelu")
    for key in sorted(_shapes(state)):
        digest.update(state[key].half().contiguous().numpy().data)  # OpenAI's fp16 and fp32 copies agree
    return digest.hexdigest()


def plain_model(name: str, state: dict[str, Tensor]) -> Any:
    """open_clip's own modules around `state`, for images alone. No random model is made on the way."""
    model = _skeleton(locate(name).config)
    require(_shapes(state) == _shapes(model.state_dict()), f"The weights of {name} do not fit its architecture.")
    model.load_state_dict(state, assign=True)
    return model.float().eval().requires_grad_(False)


def _skeleton(config: dict[str, Any]) -> Any:
    import open_clip

    with torch.device("meta"):
        return open_clip.CLIP(**config)


def _shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items() if not key.endswith("num_batches_tracked")}


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.endswith("constants.pkl") for member in archive.namelist())


def _read(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if not _is_torchscript(path):
        from open_clip.factory import load_state_dict

        return load_state_dict(str(path))
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but it is what OpenAI published
        state = torch.jit.load(path, map_location="cpu").state_dict()
    return {
        k: v for k, v in state.items() if k not in ("input_resolution", "context_length", "vocab_size", "attn_mask")
    }
