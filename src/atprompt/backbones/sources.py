"""From a backbone's name to its architecture, its preprocessing and the place of its weights."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from atprompt.backbones import hub, library, torchscript
from atprompt.errors import one_of, require, unknown
from atprompt.files import read_json

OPENAI = {
    name: name.replace("/", "-").replace("@", "-").removesuffix("px") + "-quickgelu"  # plain names build GELU
    for name in ["ViT-B/16", "ViT-B/32", "ViT-L/14", "ViT-L/14@336px", "RN50", "RN101", "RN50x4", "RN50x16", "RN50x64"]
}
SHORT_NAMES = {
    "SigLIP2-B/16": "ViT-B-16-SigLIP2:webli",
    "DINOv2-S": "timm:vit_small_patch14_dinov2.lvd142m@224px",
    "DINOv2-B": "timm:vit_base_patch14_dinov2.lvd142m@224px",
}
FORMS = ["ARCHITECTURE:TAG", "ARCHITECTURE:FILE", "hf-hub:NAME", "timm:NAME"]
OPEN_CLIP_CONFIG, TIMM_CONFIG = "open_clip_config.json", "config.json"


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes a tower's input. The fields are in the order in which they apply."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"
    resize: str = "shortest"  # that side is fitted and the centre kept; or "longest", with black bars; or "squash"
    kept_share: float = 1.0  # of the fitted side, which timm calls crop_pct


@dataclass(frozen=True)
class Source:
    """A published model: `config` is open_clip's, or timm's if `is_timm`."""

    config: dict[str, Any]
    preprocess: Preprocess
    file: Path | None = None  # of local weights
    published: dict[str, Any] = field(default_factory=dict)  # open_clip's entry for weights to download
    architecture: str = ""  # open_clip's name for `config`, if it has one
    folder: Path | None = None  # that describes the model, if it is local
    is_timm: bool = False

    @property
    def features(self) -> int:
        return self.config["num_features" if self.is_timm else "embed_dim"]

    @property
    def text_key(self) -> str:
        """Where the config describes the text tower. A model whose one tower also writes captions has it elsewhere."""
        return "text_cfg" if "text_cfg" in self.config else "multimodal_cfg"

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config[self.text_key]

    @property
    def repository(self) -> str:
        """On Hugging Face, if the weights are to come from there."""
        return "" if self.file else "/".join(self.published.get("hf_hub", "").split("/")[:2])


def split_name(name: str) -> tuple[str, str]:
    """What stands before and after the colon. A path has no such parts, even with a drive letter."""
    found = re.fullmatch(r"([\w.-]{2,}):(.+)", name)
    return (found[1], found[2]) if found else ("", name)


def absolute(name: str) -> str:
    """The backbone's name with any local path made absolute, so that it holds from every folder."""
    if name in OPENAI or name in SHORT_NAMES:
        return name
    prefix, rest = split_name(name)
    path = Path(rest).expanduser()
    if not rest or prefix in ("hf-hub", "timm") or not path.exists():
        return name
    return f"{prefix}:{path.resolve()}" if prefix else str(path.resolve())


@cache
def locate(name: str) -> Source:
    """Read any form of name. Only `hf-hub:` and `timm:` names need the network for that, and only once."""
    if name in OPENAI:
        source = _tagged(OPENAI[name], "openai")
        file = Path.home() / ".cache/clip" / f"{name.replace('/', '-').replace('@', '-')}.pt"
        return replace(source, file=file) if file.is_file() else source
    prefix, rest = split_name(SHORT_NAMES.get(name, name))
    if prefix == "timm":
        model, _, size = rest.partition("@")
        require(re.fullmatch(r"([1-9]\d*px)?", size), f"Give the image size as in {prefix}:{model}@224px.")
        require("." in model, f"Give the weights' tag too, as in timm:resnet50.a1_in1k. {model} has none.")
        return _on_hub(f"timm/{model}", TIMM_CONFIG, int(size.removesuffix("px") or 0))
    if prefix == "hf-hub":
        return _on_hub(rest, OPEN_CLIP_CONFIG)
    is_path = os.path.isabs(rest) or re.match(r"[A-Za-z]:[\\/]", rest)
    require(
        not is_path or os.path.exists(rest),
        f"The backbone's weights are not at {rest}. Say where they are with --backbone.",
    )
    if prefix in ("", "local-dir"):
        if not os.path.exists(rest):
            tags = library.module("pretrained").list_pretrained_tags_by_model(name)
            require(not tags, f"{name} has several sets of weights. Name one, as in {name}:{''.join(tags[:1])}.")
            raise unknown("backbone (or missing file)", name, [*OPENAI, *SHORT_NAMES, *FORMS])
        return _local(Path(rest))
    architecture = one_of("open_clip architecture", prefix, library.architectures())
    if os.path.isfile(rest):
        return _from_open_clip(
            library.model_config(architecture), _usual_preprocessing(architecture), Path(rest), architecture
        )
    return _tagged(architecture, rest)


def _tagged(architecture: str, tag: str) -> Source:
    models = library.module("pretrained")
    one_of(f"weights file or tag of {architecture}", tag, models.list_pretrained_tags_by_model(architecture))
    published = models.get_pretrained_cfg(architecture, tag)
    config = library.model_config(architecture)
    if "quick_gelu" in published or "hf_model_name" not in config.get("text_cfg", {}):
        config["quick_gelu"] = published.get("quick_gelu", False)  # as these weights were trained, whatever the name
    return replace(_from_open_clip(config, published, None, architecture), published=published)


def _usual_preprocessing(architecture: str) -> dict[str, Any]:
    """For a bare file: that of the architecture's published weights if they all agree, else open_clip's default."""
    models = library.module("pretrained")
    keys = ("mean", "std", "interpolation", "resize_mode")
    entries = [
        models.get_pretrained_cfg(architecture, tag) for tag in models.list_pretrained_tags_by_model(architecture)
    ]
    ways = [{key: entry[key] for key in keys if key in entry} for entry in entries]
    return ways[0] if ways and all(way == ways[0] for way in ways) else {}


def _on_hub(repository: str, config_name: str, size: int = 0) -> Source:
    source = _described(hub.file(repository, config_name), size)
    weights = "model.safetensors" if source.is_timm else ""  # open_clip knows its own files' names
    return replace(source, published={"hf_hub": f"{repository}/{weights}"})


def _local(path: Path) -> Source:
    if path.is_file() and torchscript.is_archive(path):
        for architecture in OPENAI.values():
            config = library.model_config(architecture)
            if torchscript.fits(path, config):
                return _from_open_clip(config, {}, path, architecture)
    folder = path if path.is_dir() else path.parent
    files = [*sorted(path.glob("*.safetensors")), *sorted(path.glob("*.bin"))] if path.is_dir() else [path]
    descriptions = [folder / name for name in (OPEN_CLIP_CONFIG, TIMM_CONFIG) if (folder / name).is_file()]
    require(
        descriptions and files,
        f"Cannot tell the architecture of {path}. Name it, as in ViT-B-16-quickgelu:FILE, "
        f"or keep {OPEN_CLIP_CONFIG} beside the weights.",
    )
    own = [file for file in files if file.name.startswith("open_clip")]  # hub folders also hold transformers' copy
    return replace(_described(descriptions[0]), file=(own or files)[0])


def _described(path: Path, size: int = 0) -> Source:
    description = read_json(path)
    require(
        isinstance(description, dict) and ("model_cfg" in description or "pretrained_cfg" in description),
        f"{path} describes no model of open_clip's or timm's. Use one of theirs.",
    )
    if "model_cfg" in description:
        source = _from_open_clip(description["model_cfg"], description.get("preprocess_cfg", {}))
        return replace(source, folder=path.parent)
    how = description["pretrained_cfg"]
    resize = {"center": "shortest", "squash": "squash", "border": "longest"}[how.get("crop_mode", "center")]
    moments = tuple(how["mean"]), tuple(how["std"])
    preprocess = Preprocess(
        size or how["input_size"][-1], *moments, how["interpolation"], resize, how.get("crop_pct", 1.0)
    )
    return Source(description, preprocess, folder=path.parent, is_timm=True)


def _from_open_clip(
    config: dict[str, Any], how: dict[str, Any], file: Path | None = None, architecture: str = ""
) -> Source:
    require(
        "vision_cfg" in config and config.keys() & {"text_cfg", "multimodal_cfg"} and "genlip_cfg" not in config,
        f"{architecture or 'This model'} does not embed both images and text for matching. Use one that does.",
    )
    size = config["vision_cfg"].get("image_size", 224)
    require(isinstance(size, int) or size[0] == size[1], f"This backbone takes images of {size}. Use a square one.")
    constants = library.module("constants")
    preprocess = Preprocess(
        size if isinstance(size, int) else size[0],
        tuple(how.get("mean", constants.OPENAI_DATASET_MEAN)),
        tuple(how.get("std", constants.OPENAI_DATASET_STD)),
        "bilinear" if how.get("interpolation") == "bilinear" else "bicubic",
        how.get("resize_mode", "shortest"),
    )
    return Source(config, preprocess, file, architecture=architecture)
