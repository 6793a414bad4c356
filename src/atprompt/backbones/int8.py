"""Frozen layers that multiply in int8, for using a trained model on a CPU.

A few channels of a ViT's states are far larger than the rest, and would take up the whole range of a byte. So inputs
and weights are first turned by the same Hadamard matrix, which spreads each channel over its group and leaves their
product as it was (Ashkboos et al., 2024: QuaRot). Scales come from the input itself, so nothing is calibrated.
"""

import math
from functools import cache, cached_property

import torch
from torch import Tensor

from atprompt.backbones.layers import POST_OPERATIONS, Affine, Linear
from atprompt.errors import require

GROUP = 32  # channels that are turned together
LARGEST = 127
ZERO = 128  # oneDNN is fast only on unsigned inputs, so this byte stands for zero
ROUNDER = 2.0**23  # from here up fp32 holds only whole numbers, and their last byte is its last byte


class Int8Linear(Linear):
    """A `Linear` for one image's tokens at a time.

    Args:
        dtype: Of its inputs and outputs.
        normed: Whether its inputs come from a LayerNorm. Such tokens are alike in size and share one scale, so that
            the product can apply the bias and an activation. Other tokens have a scale each.
    """

    def __init__(self, tensors: Affine, dtype: torch.dtype, normed: bool) -> None:
        super().__init__(tensors)
        self.dtype, self.normed = dtype, normed
        self.group = math.gcd(GROUP, self.weight.shape[1])

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, {torch.int8}"

    def forward(self, x: Tensor, activation: str = "") -> Tensor:
        require(not x.requires_grad, "No gradient passes through int8. Train in fp16 or fp32.")
        turned = _turned(x.to(self.dtype), self.group)
        scales = _scales(turned)
        if self.normed:
            scale = float(scales.max())
            return self._product(_bytes(turned.mul_(1 / scale)), scale, self.bias, self.dtype, activation)
        assert not activation
        product = self._product(_bytes(turned.mul_(1 / scales)), 1.0, None, torch.float32, activation)
        return product.mul_(scales).add_(self.bias)

    @cached_property
    def quantised(self) -> tuple[Tensor, Tensor, Tensor]:
        """The turned weight in oneDNN's own order, and each output's scale and zero point."""
        turned = _turned(self.weight, self.group)
        scales = _scales(turned)
        weight = turned.div_(scales).round_().to(torch.int8)
        zero_points = torch.zeros(len(weight), dtype=torch.long)
        return torch.ops.onednn.qlinear_prepack(weight, None), scales[:, 0] / self.group, zero_points

    def _product(self, x: Tensor, scale: float, bias: Tensor | None, dtype: torch.dtype, activation: str) -> Tensor:
        operation, variant = POST_OPERATIONS[activation]
        unscaled_output = (1.0, 0, dtype)
        return torch.ops.onednn.qlinear_pointwise(
            x, scale, ZERO, *self.quantised, bias, *unscaled_output, operation, [], variant
        )


@cache
def _hadamard(size: int, dtype: torch.dtype) -> Linear:
    """Entries of ±1, which every type holds exactly. Its square is `size` times the identity."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return Linear(Affine(matrix, torch.zeros(size)), dtype)


def _turned(x: Tensor, group: int) -> Tensor:
    """A new fp32 tensor."""
    return _hadamard(group, x.dtype)(x.reshape(-1, group)).view(x.shape).float()


def _scales(x: Tensor) -> Tensor:
    """For each row, what one step of a byte is worth."""
    peaks = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
    return peaks.clamp_(min=1e-20) / LARGEST


def _bytes(x: Tensor) -> Tensor:
    """`(x.round() + ZERO).byte()`, several times as fast. It overwrites `x`."""
    return x.add_(ROUNDER + ZERO).view(torch.int32).to(torch.uint8)
