"""Frozen CLIP on one device, under the one precision policy."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import torch

from atprompt.clip import library, ops, weights
from atprompt.clip.transformer import Transformer, affine
from atprompt.clip.vision import ResNet, VisionTransformer
from atprompt.errors import UserError, one_of, require

GIB = 2**30


class Backbone:
    """Not a module, so that methods can hold it without training or saving it.

    A GPU runs both towers in fp16. A CPU runs text in fp32, and images in bf16 where it has that natively.
    """

    def __init__(self, name: str, device: torch.device, reduced: bool) -> None:
        with ThreadPoolExecutor() as pool:  # none of these holds the interpreter's lock for long
            warmed = pool.submit(ops.warm_up, device) if device.type == "cuda" else None
            stored, config = weights.read(name), weights.locate(name).config
            fingerprint = pool.submit(weights.fingerprint, name, stored)
            state = {key: tensor.to(device).float() for key, tensor in stored.items()}
        if warmed:
            warmed.result()
        self.fingerprint = fingerprint.result()
        self.name, self.device, self.reduced = name, device, reduced
        text_dtype = image_dtype = torch.float32
        if reduced and device.type == "cuda":
            text_dtype = image_dtype = torch.float16
        elif reduced and _native_bf16():
            image_dtype = torch.bfloat16
        quick_gelu, text, vision = bool(config.get("quick_gelu")), config["text_cfg"], config["vision_cfg"]
        unfit = f"The weights of {name} do not fit its architecture. Name the architecture that they were trained as."
        try:
            self.text = Transformer(state, "transformer.", text["layers"], text["heads"], quick_gelu, text_dtype)
            self.embeddings, self.positions = state["token_embedding.weight"], state["positional_embedding"]
            self.ln_final, self.projection = affine(state, "ln_final."), state["text_projection"]
            self.image: VisionTransformer | ResNet = (
                VisionTransformer(state, vision, quick_gelu, image_dtype)
                if isinstance(vision["layers"], int)
                else ResNet(weights.plain_model(name, stored).visual.to(device), image_dtype)
            )
            self.scale = float(state["logit_scale"].exp())
        except KeyError as error:
            raise UserError(unfit) from error
        self.width, self.features = self.projection.shape
        blocks = len(self.text) + (len(self.image.transformer) if isinstance(self.image, VisionTransformer) else 0)
        per_block = sum(".resblocks." in key for key in state) / blocks
        require((self.width, self.features, per_block) == (text["width"], config["embed_dim"], 12), unfit)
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
    return library.module("tokenizer").SimpleTokenizer()


def tokenize(text: str) -> tuple[int, ...]:
    """CLIP's tokens of `text`, without start, end or truncation. No token spans a space."""
    return tuple(token for word in text.split() for token in _tokenize_word(word))


@lru_cache(maxsize=2**17)
def _tokenize_word(word: str) -> list[int]:
    return tokenizer().encode(word)
