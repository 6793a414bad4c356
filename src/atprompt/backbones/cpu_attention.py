"""Attention by plain products, one image at a time, so that its scores stay in the processor's cache.

PyTorch's own attention multiplies in bf16 only with AMX, and has one precision for both passes.
"""

from typing import Any

import torch
from torch import Tensor


def beats_flash(device: torch.device) -> bool:
    """Whether `attend` is the faster way in bf16. `bmm` multiplies in it with AVX-512 too."""
    if device.type != "cpu" or torch.compiler.is_exporting():
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")


def attend(qkv: Tensor, heads: int) -> Tensor:
    """(images, slots, width) from (images, slots, 3 × width)."""
    return _merged([_attended(image, heads)[0] for image in qkv])


class RoundedBackward(torch.autograd.Function):
    """`attend`, with the backward pass in a narrower `dtype`."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
        outputs, saved = [], []
        for image in qkv:
            output, q, k, v, weights = _attended(image, heads)
            outputs.append(output)
            saved += [part.to(dtype) for part in (q, k, _centred(v), weights)]  # no gradient depends on v's mean
        ctx.save_for_backward(*saved)
        return _merged(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        saved, results = ctx.saved_tensors, []
        for image, gradient in enumerate(gradients[0]):
            q, k, v, weights = saved[4 * image : 4 * image + 4]
            d_output = gradient.unflatten(1, (len(q), -1)).transpose(0, 1).to(q.dtype).contiguous()
            d_scores = torch.ops.aten._softmax_backward_data(_scores(d_output, v), weights, -1, q.dtype)
            results.append(torch.cat([d_scores @ k, d_scores.mT @ q, weights.mT @ d_output]))
        return _merged(results).to(gradients[0].dtype), None, None


def _attended(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """One image's output, q, k and v, each (heads, slots, head width), and its weights (heads, slots, slots)."""
    q, k, v = qkv.view(len(qkv), 3, heads, -1).permute(1, 2, 0, 3).contiguous()
    k = _centred(k)  # softmax ignores this shift, and smaller scores lose less to rounding
    weights = _scores(q, k).softmax(-1)
    return torch.bmm(weights, v), q, k, v, weights


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return torch.baddbmm(q.new_zeros(()), q, k.mT, beta=0, alpha=q.shape[-1] ** -0.5)


def _centred(x: Tensor) -> Tensor:
    return x - x.detach().mean(1, keepdim=True)


def _merged(images: list[Tensor]) -> Tensor:
    """With the heads side by side in each slot."""
    return torch.stack([heads.transpose(0, 1) for heads in images]).flatten(2)
