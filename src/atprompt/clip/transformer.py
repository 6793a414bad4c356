"""CLIP's stack of residual blocks, written once for both towers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.clip import ops
from atprompt.clip.ops import Affine

QUICK = 1.702  # QuickGELU(x) = x·sigmoid(1.702x) = SiLU(1.702x) / 1.702

Edit = Callable[[Tensor], Tensor]
State = dict[str, Tensor]


def affine(state: State, name: str) -> Affine:
    return Affine(state[f"{name}weight"], state[f"{name}bias"])


class Block(NamedTuple):
    ln_1: Affine
    qkv: Affine
    out: Affine
    ln_2: Affine
    expand: Affine
    contract: Affine


class Transformer:
    """From fp32 weights under open_clip's names. Matrices move to `dtype`, and QuickGELU's constants into them."""

    def __init__(self, state: State, prefix: str, depth: int, heads: int, quick_gelu: bool, dtype: torch.dtype) -> None:
        self.heads, self.quick_gelu, self.dtype = heads, quick_gelu, dtype
        self.stream = torch.float16 if dtype == torch.float16 else torch.float32  # bf16 is too coarse for residuals
        self.blocks: list[Block] = []
        names = ["ln_1.", "attn.in_proj_", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj."]
        for j in range(depth):
            ln_1, qkv, out, ln_2, expand, contract = (affine(state, f"{prefix}resblocks.{j}.{name}") for name in names)
            if quick_gelu:
                expand = Affine(expand.weight * QUICK, expand.bias * QUICK)
                contract = Affine(contract.weight / QUICK, contract.bias)
            self.blocks.append(Block(ln_1, qkv.to(dtype), out.to(dtype), ln_2, expand.to(dtype), contract.to(dtype)))

    def __len__(self) -> int:
        return len(self.blocks)

    def __call__(self, x: Tensor, keep: Edit, overwrite: Sequence[Edit] = (), reach: Tensor | None = None) -> Tensor:
        """Run `x` (rows, slots, width) through the blocks and return the slots that `keep` picks, in fp32.

        `overwrite[j]` edits the states before block j + 1. The last block finishes only the kept slots.
        `x` itself may be overwritten.
        """
        x = x.to(self.stream)
        pending: Tensor | None = None
        for depth, block in enumerate(self.blocks):
            if pending is not None and depth <= len(overwrite):
                x, pending = overwrite[depth - 1](x + pending), None
            x, pending, h = ops.add_norm(x, pending, block.ln_1)
            h = ops.attention(F.linear(h.to(self.dtype), *block.qkv), self.heads, reach)
            if depth + 1 == len(self):
                x, h = keep(x), keep(h)
            x, pending, h = ops.add_norm(*ops.project(x, pending, h, block.out), block.ln_2)
            h = h.to(self.dtype)
            h = ops.linear_silu(h, block.expand) if self.quick_gelu else F.gelu(F.linear(h, *block.expand))
            x, pending = ops.project(x, pending, h, block.contract)
        return x.float() + (0 if pending is None else pending)
