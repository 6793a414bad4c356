"""The operations that have a fused GPU kernel, each with its plain PyTorch definition."""

import os
import shutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.clip.packing import ROW

EPSILON = 1e-5  # of every LayerNorm in CLIP


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def to(self, dtype: torch.dtype) -> "Affine":
        return Affine(self.weight.to(dtype), self.bias.to(dtype))


@cache
def has_triton(device: torch.device) -> bool:
    """Triton needs an Ampere or newer GPU, and a C compiler for its launcher."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    )


def _kernels(x: Tensor) -> Any:
    return import_module("atprompt.clip.kernels") if x.dtype == torch.float16 and has_triton(x.device) else None


def norm(x: Tensor, ln: Affine) -> Tensor:
    """LayerNorm, computed in fp32."""
    return F.layer_norm(x.float(), ln.weight.shape, *ln, EPSILON).to(x.dtype)


def project(x: Tensor, pending: Tensor | None, h: Tensor, linear: Affine) -> tuple[Tensor, Tensor]:
    """Add `linear(h)` to the residual stream, whose value is `x` plus what is `pending`.

    On a GPU without gradients the product adds itself to `x`, which saves two passes, and only biases are pending.
    """
    if not h.requires_grad and _kernels(x):
        x = x.contiguous()
        x.view(-1, x.shape[-1]).addmm_(h.flatten(0, -2), linear.weight.T)
        return x, linear.bias if pending is None else pending + linear.bias
    return x, F.linear(h, *linear)


def add_norm(x: Tensor, pending: Tensor | None, ln: Affine) -> tuple[Tensor, Tensor | None, Tensor]:
    """The residual stream `x + pending` in its two parts again, and its LayerNorm."""
    if kernels := _kernels(x):
        if pending is not None and pending.ndim == 1:
            return x, pending, kernels.shifted_norm(x, pending, *ln, EPSILON)
        x, h = kernels.AddNorm.apply(x, pending, *ln, EPSILON)
        return x, None, h
    x = x if pending is None else x + pending
    return x, None, norm(x, ln)


def linear_silu(x: Tensor, linear: Affine) -> Tensor:
    if not x.requires_grad and not any(size % 128 for size in linear.weight.shape) and (kernels := _kernels(x)):
        return kernels.linear_silu(x, *linear)
    return F.silu(F.linear(x, *linear), inplace=not x.requires_grad)


def attention(qkv: Tensor, heads: int, reach: Tensor | None = None) -> Tensor:
    """Self-attention within each row of `qkv` (rows, slots, 3 × width).

    With `reach` (distinct rows, slots), slot j is seen by slots j ≤ i < reach[j] alone; its rows repeat in a cycle.
    """
    rows, slots, _ = qkv.shape
    q, k, v = qkv.view(rows, slots, 3, heads, -1).permute(2, 0, 3, 1, 4)  # each (rows, heads, slots, head width)
    mask = None
    if reach is not None:
        if q.shape[-1] == 64 and slots <= ROW and (kernels := _kernels(qkv)):
            return kernels.TreeAttention.apply(qkv, reach, heads)
        i = torch.arange(slots, device=qkv.device)[:, None]
        mask = ((i >= i.T) & (i < reach[:, None, None, :])).repeat(rows // len(reach), 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).reshape(rows, slots, -1)


def warm_up(device: torch.device) -> None:
    """Load the GPU's libraries, which otherwise happens one by one during the first batch."""
    with torch.cuda.device(device):
        x = torch.ones(1, 8, 192, dtype=torch.float16, device=device)
        add_norm(x, None, Affine(*x[0, :2].float()))
        attention(F.linear(x, x.new_ones(192, 192), x[0, 0]), heads=1)
