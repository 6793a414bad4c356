"""The image tower, with or without visual prompts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.clip import ops
from atprompt.clip.transformer import State, Transformer, affine
from atprompt.errors import require


class VisionTransformer:
    def __init__(self, state: State, config: dict[str, Any], quick_gelu: bool, dtype: torch.dtype) -> None:
        self.width, self.patch, self.dtype = config["width"], config["patch_size"], dtype
        heads = self.width // config.get("head_width", 64)
        self.transformer = Transformer(state, "visual.transformer.", config["layers"], heads, quick_gelu, dtype)
        self.patch_weight = state["visual.conv1.weight"].flatten(1).to(dtype)
        require(
            self.patch_weight.shape == (self.width, 3 * self.patch**2)
            and len(state["visual.positional_embedding"]) == (config["image_size"] // self.patch) ** 2 + 1,
            "The image tower's weights are for another width, patch or image size than the architecture named.",
        )
        self.class_token = state["visual.class_embedding"].to(self.transformer.stream)
        self.positions = state["visual.positional_embedding"].to(self.transformer.stream)
        self.ln_pre, self.ln_post = affine(state, "visual.ln_pre."), affine(state, "visual.ln_post.")
        self.projection = state["visual.proj"]

    def check_depth(self, depth: int) -> None:
        blocks = len(self.transformer)
        require(depth <= blocks, f"The prompt depth is {depth}, and the image tower has {blocks} blocks. Lower it.")

    def __call__(self, pixels: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Features of `pixels` (B, 3, S, S). `prompts` (depth, M, width) follow the patches, block by block."""
        B, P = pixels.shape[0], self.patch
        patches = pixels.unfold(2, P, P).unfold(3, P, P).permute(0, 2, 3, 1, 4, 5)  # (B, grid, grid, 3, P, P)
        patches = patches.to(self.dtype, memory_format=torch.contiguous_format).reshape(B, -1, 3 * P * P)
        x = torch.cat([self.class_token.expand(B, 1, -1), F.linear(patches, self.patch_weight)], 1) + self.positions
        deep: list[Tensor] = []
        if prompts is not None:
            first, *deep = prompts.to(x.dtype)[:, None].expand(-1, B, -1, -1)
            x = torch.cat([x, first], 1)
        x = ops.add_norm(x, None, self.ln_pre)[2]
        x = self.transformer(x, lambda states: states[:, 0], [partial(_replace_last, tokens) for tokens in deep])
        return ops.norm(x, self.ln_post) @ self.projection


def _replace_last(tokens: Tensor, x: Tensor) -> Tensor:
    return torch.cat([x[:, : -tokens.shape[1]], tokens], 1)


class ResNet:
    def __init__(self, visual: Any, dtype: torch.dtype) -> None:
        self.visual, self.dtype = visual.to(memory_format=torch.channels_last), dtype

    def __call__(self, pixels: Tensor) -> Tensor:
        reduced = self.dtype != torch.float32
        with (
            torch.autocast(pixels.device.type, self.dtype if reduced else None, enabled=reduced),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=reduced),
        ):
            return self.visual(pixels.contiguous(memory_format=torch.channels_last)).float()
