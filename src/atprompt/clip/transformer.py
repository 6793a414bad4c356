"""CLIP's stack of residual blocks, written once for both towers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from atprompt.clip import ops

QUICK = 1.702  # QuickGELU(x) = x·sigmoid(1.702x) = SiLU(1.702x) / 1.702

Edit = Callable[[Tensor], Tensor]


class Transformer:
    """Takes over open_clip's blocks: matrices move to `dtype`, and QuickGELU's constants move into them."""

    def __init__(self, blocks: Any, quick_gelu: bool, dtype: torch.dtype) -> None:
        self.blocks, self.quick_gelu, self.dtype = list(blocks), quick_gelu, dtype
        for block in self.blocks:
            if quick_gelu:
                for parameter in block.mlp.c_fc.parameters():
                    parameter.data = parameter * QUICK
                block.mlp.c_proj.weight.data = block.mlp.c_proj.weight / QUICK
            block.attn.to(dtype)
            block.mlp.to(dtype)

    def __len__(self) -> int:
        return len(self.blocks)

    def __call__(self, x: Tensor, keep: Edit, overwrite: Sequence[Edit] = (), reach: Tensor | None = None) -> Tensor:
        """Run `x` (rows, slots, width) through the blocks and return the slots that `keep` picks.

        `overwrite[j]` edits the states before block j + 1. The last block finishes only the kept slots.
        """
        x = x.to(torch.float16 if self.dtype == torch.float16 else torch.float32)  # bf16 is too coarse for the stream
        delta = None
        for depth, block in enumerate(self.blocks):
            if delta is not None and depth <= len(overwrite):
                x, delta = overwrite[depth - 1](x + delta), None
            attn, mlp = block.attn, block.mlp
            x, h = ops.add_norm(x, delta, block.ln_1)
            qkv = torch.nn.functional.linear(h.to(self.dtype), attn.in_proj_weight, attn.in_proj_bias)
            h = ops.attention(qkv, attn.num_heads, reach)
            if block is self.blocks[-1]:
                x, h = keep(x), keep(h)
            x, h = ops.add_norm(x, attn.out_proj(h), block.ln_2)
            h = h.to(self.dtype)
            delta = mlp.c_proj(ops.linear_silu(h, mlp.c_fc) if self.quick_gelu else mlp.gelu(mlp.c_fc(h)))
        return x.float() + delta
