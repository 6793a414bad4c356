"""Frozen layers, and the fastest exact route for their products on a CPU.

`F.linear` goes to MKL, which on AMD processors reaches under half of what oneDNN does in the same fp32. oneDNN also
applies an activation as it writes the product. PyTorch offers it only through the operators that its compiler emits.
"""

from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Each activation as oneDNN names it, with its variant.
POST_OPERATIONS = {"": ("none", ""), "silu": ("swish", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
# Tokens. Packing copies every weight, which one image or a few names do not repay. The choice rests on the input's
# shape alone, so that a result never depends on what ran before it.
PACKED_FROM = 384


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Layer(nn.Module):
    """A frozen weight and bias, such as a LayerNorm's."""

    weight: Tensor
    bias: Tensor

    def __init__(self, tensors: Affine, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.register_buffer("weight", tensors.weight.to(dtype))
        self.register_buffer("bias", tensors.bias.to(dtype))

    @property
    def tensors(self) -> Affine:
        return Affine(self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, {self.weight.dtype}"


class Linear(Layer):
    backward_dtype: torch.dtype | None = None  # a narrower type than the weight's, for oneDNN's backward product

    def forward(self, x: Tensor, activation: str = "") -> Tensor:
        """`activation` is "", "silu", "gelu" or "gelu_tanh"."""
        if x.device.type != "cpu" or not _has_onednn(x.dtype) or torch.compiler.is_exporting() or not x.numel():
            return _activate(F.linear(x, self.weight, self.bias), activation)
        if x.requires_grad:
            return _activate(_Product.apply(x, self), activation)
        is_small = x.numel() < PACKED_FROM * x.shape[-1]
        return _product(x, self.weight if is_small else self.packed, self.bias, activation)

    @cached_property
    def packed(self) -> Tensor:
        """The weight in oneDNN's own order."""
        with torch.inference_mode(False):
            return torch.ops.mkldnn._reorder_linear_weight(self.weight)

    @cached_property
    def packed_for_backward(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.T.to(self.backward_dtype).contiguous())


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and capabilities.get("avx512_bf16"))
    return bool(native) and capabilities["architecture"] == "x86_64" and torch.backends.mkldnn.is_available()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "") -> Tensor:
    operation, variant = POST_OPERATIONS[activation]
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, operation, [], variant)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear) -> Tensor:
        ctx.layer = layer
        return _product(x, layer.packed, layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        weight, gradient = ctx.layer.packed_for_backward, gradients[0]
        return _product(gradient.to(weight.dtype), weight, None).to(gradient.dtype), None


def _activate(x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return F.silu(x, inplace=not x.requires_grad)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none") if activation else x
