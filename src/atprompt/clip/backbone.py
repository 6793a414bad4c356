"""Frozen CLIP on one device, under the one precision policy."""

from functools import cache, lru_cache
from typing import Any

import open_clip
import torch

from atprompt.clip import weights
from atprompt.clip.transformer import Transformer
from atprompt.clip.vision import ResNet, VisionTransformer
from atprompt.errors import UserError, one_of

GIB = 2**30


class Backbone:
    """Not a module, so that methods can hold it without training or saving it.

    A GPU runs both towers in fp16. A CPU runs text in fp32, and images in bf16 where it has that natively.
    """

    def __init__(self, name: str, device: torch.device, reduced: bool) -> None:
        model, self.fingerprint = weights.build(name)
        model.to(device).float()
        self.name, self.device, self.reduced = name, device, reduced
        text_dtype = image_dtype = torch.float32
        if reduced and device.type == "cuda":
            text_dtype = image_dtype = torch.float16
        elif reduced and _native_bf16():
            image_dtype = torch.bfloat16
        quick_gelu = bool(weights.locate(name).config.get("quick_gelu"))

        self.text = Transformer(model.transformer.resblocks, quick_gelu, text_dtype)
        self.embeddings, self.positions = model.token_embedding.weight, model.positional_embedding
        self.ln_final, self.projection = model.ln_final, model.text_projection
        self.width, self.features = self.projection.shape
        self.scale = float(model.logit_scale.exp())
        self.image: VisionTransformer | ResNet = (
            VisionTransformer(model.visual, quick_gelu, image_dtype)
            if hasattr(model.visual, "transformer")
            else ResNet(model.visual, image_dtype)
        )
        # Images per call. It is fixed, because the last bits of a feature depend on its batch.
        self.batch = 256 if device.type == "cuda" else 8

    @property
    def vit(self) -> VisionTransformer:
        """The image tower, for methods that prompt it."""
        if not isinstance(self.image, VisionTransformer):
            raise UserError(
                f"{self.name} is a ResNet, which has no token sequence for visual prompts to join. "
                "Use a ViT backbone, or a method that prompts only text."
            )
        return self.image


def pick_device(use_cuda: bool = True) -> torch.device:
    """The current GPU, however many are visible, or else the CPU."""
    if use_cuda and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def load_backbone(name: str, device: torch.device, precision: str = "fp16") -> Backbone:
    one_of("precision", precision, ["fp16", "amp", "fp32"])  # our fp16 is mixed precision already
    return _load(weights.absolute(name), device, precision != "fp32")


_load = lru_cache(maxsize=2)(Backbone)  # a student and its teacher; a sweep loads each once


@cache
def memory(device: torch.device) -> int:
    """The bytes that chunk sizes and caches are planned around."""
    if device.type != "cuda":
        return 8 * GIB
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed))


def _native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


@cache
def tokenizer() -> Any:
    return open_clip.SimpleTokenizer()


def tokenize(text: str) -> tuple[int, ...]:
    """CLIP's tokens of `text`, without start, end or truncation. No token spans a space."""
    return tuple(token for word in text.split() for token in _tokenize_word(word))


@lru_cache(maxsize=2**17)
def _tokenize_word(word: str) -> list[int]:
    return tokenizer().encode(word)
