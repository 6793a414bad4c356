"""The operations that have a fused GPU kernel, each with its plain PyTorch definition."""

import sys
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.backbones import cpu_attention
from atprompt.backbones.layers import Affine, Linear
from atprompt.backbones.packing import ROW


class Stream(NamedTuple):
    """The residual stream. Its value is `base + pending`; the sum is left to the next LayerNorm, which saves a pass."""

    base: Tensor  # (rows, slots, width)
    pending: Tensor | None = None  # the same shape, or (width,)

    def value(self) -> Tensor:
        return self.base if self.pending is None else self.base + self.pending


@cache
def has_triton(device: torch.device) -> bool:
    """Whether the fused kernels run on `device`. One is tried, once, as much can be missing that they need."""
    if device.type != "cuda":
        return False
    problem = _kernel_problem(device)
    if problem:
        print(f"Running plain PyTorch, which is slower: the fused kernels {problem}.", file=sys.stderr)
    return not problem


def _kernel_problem(device: torch.device) -> str:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "need an NVIDIA GPU of the Ampere generation or later"
    try:
        import_module("atprompt.backbones.kernels").try_out(device)
    except Exception as error:  # Triton, the C compiler and the driver each fail in their own way
        return f"need Triton, a C compiler and Python's headers (python3-dev), and failed with {type(error).__name__}"
    return ""


def _kernels(x: Tensor) -> Any:
    return import_module("atprompt.backbones.kernels") if x.dtype == torch.float16 and has_triton(x.device) else None


def norm(x: Tensor, layer: Affine, epsilon: float) -> Tensor:
    """LayerNorm, computed in fp32."""
    return F.layer_norm(x.float(), layer.weight.shape, *layer, epsilon).to(x.dtype)


def add_norm(stream: Stream, layer: Affine, epsilon: float) -> tuple[Stream, Tensor]:
    """The stream again, and the LayerNorm of its value."""
    base, pending = stream
    kernels = None if layer.weight.requires_grad else _kernels(base)
    if not kernels:
        value = stream.value()
        return Stream(value), norm(value, layer, epsilon)
    if pending is not None and pending.ndim == 1:
        return stream, kernels.shifted_norm(base, pending, *layer, epsilon)
    value, normed = kernels.AddNorm.apply(base, pending, *layer, epsilon)
    return Stream(value), normed


def add_linear(stream: Stream, x: Tensor, layer: Linear) -> Stream:
    """Add `layer(x)` to a stream that `add_norm` returned.

    On a GPU without gradients the product adds itself to the base, which saves two passes, and only biases are pending.
    """
    base, pending = stream
    if x.requires_grad or not _kernels(base):
        return Stream(stream.value(), layer(x))
    base = base.contiguous()
    base.view(-1, base.shape[-1]).addmm_(x.flatten(0, -2), layer.weight.T)
    return Stream(base, layer.bias if pending is None else pending + layer.bias)


def linear_activation(x: Tensor, layer: Linear, activation: str) -> Tensor:
    fusable = activation == "silu" and not x.requires_grad and not any(size % 128 for size in layer.weight.shape)
    kernels = _kernels(x) if fusable else None
    return kernels.linear_silu(x, *layer.tensors) if kernels else layer(x, activation)


def attention(qkv: Tensor, heads: int, reach: Tensor | None = None, backward: torch.dtype | None = None) -> Tensor:
    """Self-attention within each row of `qkv` (rows, slots, 3 × width).

    With `reach` (distinct rows, slots), slot j is seen by slots j ≤ i < reach[j] alone; its rows repeat in a cycle.
    Without it, `backward` can name a narrower type for the backward pass.
    """
    rows, slots, _ = qkv.shape
    if reach is None and backward and qkv.requires_grad:
        return cpu_attention.RoundedBackward.apply(qkv, heads, backward)
    if reach is None and qkv.dtype == torch.bfloat16 and cpu_attention.beats_flash(qkv.device):
        return cpu_attention.attend(qkv, heads)
    q, k, v = qkv.view(rows, slots, 3, heads, -1).permute(2, 0, 3, 1, 4)  # each (rows, heads, slots, head width)
    mask = None
    if reach is not None:
        kernels = _kernels(qkv) if q.shape[-1] == 64 and slots <= ROW else None
        if kernels:
            return kernels.TreeAttention.apply(qkv, reach, heads)
        i = torch.arange(slots, device=qkv.device)[:, None]
        mask = ((i >= i.T) & (i < reach[:, None, None, :])).repeat(rows // len(reach), 1, 1, 1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).reshape(rows, slots, -1)


def warm_up(device: torch.device) -> None:
    """Load the GPU's libraries, which otherwise happens one by one during the first batch."""
    with torch.cuda.device(device):
        has_triton(device)
        x = torch.ones(1, 8, 192, dtype=torch.float16, device=device)
        attention(F.linear(x, x.new_ones(192, 192), x[0, 0]), heads=1)
