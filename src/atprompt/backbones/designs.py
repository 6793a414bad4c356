"""Which architectures the fused towers compute. Any other runs on its library's own modules."""

import re
from typing import Any

from atprompt.backbones.transformer import OPEN_CLIP_NAMES, TIMM_NAMES, Design

# The keys of an open_clip config that leave a tower plain.
MODEL_KEYS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "custom_text", "init_logit_bias", "init_logit_scale"}
VISION_KEYS = {"image_size", "layers", "width", "patch_size", "head_width", "mlp_ratio"}
TIMM_KEYS = {"image_size", "timm_model_name", "timm_model_pretrained", "timm_pool", "timm_proj", "timm_model_kwargs"}
TEXT_KEYS = {
    *("context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio", "no_causal_mask", "pool_type"),
    *("proj_bias", "norm_kwargs", "act_kwargs", "hf_tokenizer_name", "tokenizer_kwargs"),
}

# timm's plain ViTs, described here so that running one does not wait for timm's import. A test compares the two.
SIGLIP = r"vit_(base|large|so400m|giantopt)_patch\d+_siglip_\d+"
SIGLIP_WITH_TANH = r"vit_(base_patch32_.*|large_.*_512|so400m_patch16_.*|giantopt_.*)"
DINOV2 = r"vit_(small|base|large)_patch14(?:_reg4)?_dinov2"
DEPTH_AND_HEADS = {"small": (12, 6), "base": (12, 12), "large": (24, 16), "so400m": (27, 16), "giantopt": (40, 16)}
TIMM_ARGUMENTS = {"depth", "num_heads", "embed_dim", "img_size", "patch_size"}


def timm_design(architecture: str, arguments: dict[str, Any]) -> Design | None:
    """`arguments` are those given to `timm.create_model`."""
    family = re.fullmatch(SIGLIP, architecture) or re.fullmatch(DINOV2, architecture)
    if not family or arguments.keys() - TIMM_ARGUMENTS:
        return None
    depth, heads = DEPTH_AND_HEADS[family[1]]
    is_dino = architecture.endswith("dinov2")
    activation = "gelu_tanh" if not is_dino and re.fullmatch(SIGLIP_WITH_TANH, architecture) else "gelu"
    return Design(
        TIMM_NAMES, arguments.get("depth", depth), arguments.get("num_heads", heads), activation, 1e-6, is_dino
    )


def image_design(config: dict[str, Any]) -> Design | None:
    """For the image tower of an open_clip config."""
    vision = config["vision_cfg"]
    if config.keys() - MODEL_KEYS:
        return None
    if "timm_model_name" in vision:
        plain = not vision.keys() - TIMM_KEYS and (vision.get("timm_pool"), vision.get("timm_proj")) == ("map", "none")
        return timm_design(vision["timm_model_name"], vision.get("timm_model_kwargs") or {}) if plain else None
    if vision.keys() - VISION_KEYS or is_resnet(config):
        return None
    heads = vision.get("width", 768) // vision.get("head_width", 64)
    return Design(OPEN_CLIP_NAMES, vision.get("layers", 12), heads, _activation(config))


def text_design(config: dict[str, Any]) -> Design | None:
    """For the text tower of an open_clip config. The defaults are open_clip's."""
    text = config.get("text_cfg", {})
    norm, activation = text.get("norm_kwargs") or {}, text.get("act_kwargs") or {}
    if config.keys() - MODEL_KEYS or text.keys() - TEXT_KEYS or norm.keys() - {"eps"}:
        return None
    if activation not in ({}, {"approximate": "tanh"}):
        return None
    pool = text.get("pool_type", "argmax")
    read_at_end = pool == "argmax" and "hf_tokenizer_name" not in text  # CLIP's end of text is its highest token
    if not (read_at_end or (pool == "last" and text.get("no_causal_mask"))):
        return None
    name = "gelu_tanh" if activation else _activation(config)
    return Design(OPEN_CLIP_NAMES, text.get("layers", 12), text.get("heads", 8), name, norm.get("eps", 1e-5))


def is_resnet(config: dict[str, Any]) -> bool:
    return isinstance(config["vision_cfg"].get("layers"), list | tuple)


def is_openai_design(config: dict[str, Any]) -> bool:
    """Whether `open_clip.CLIP` builds it from its weights alone."""
    return not config.get("custom_text") and not config["vision_cfg"].keys() - VISION_KEYS and bool(text_design(config))


def _activation(config: dict[str, Any]) -> str:
    return "quick_gelu" if config.get("quick_gelu") else "gelu"
