"""Triton forms of `atprompt.backbones.ops`, for fp16. None computes a gradient for weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from atprompt.backbones.packing import ROW

FUSED = {"enable_fp_fusion": True}  # multiply and add in one step. Triton warns if a launch leaves this to its default.


@triton.jit
def _standardise(x: tl.tensor, inside: tl.tensor, eps: float, D: tl.constexpr) -> tl.tensor:
    centred = tl.where(inside, x - tl.sum(x) / D, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / D + eps)
    return centred * scale, scale


@triton.jit
def _add_norm(
    X: tl.tensor, Delta: tl.tensor, Sum: tl.tensor, Out: tl.tensor, Weight: tl.tensor, Bias: tl.tensor,
    EPS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * D + column, column < D
    x = tl.load(X + at, inside, 0.0)
    if Sum is None:  # one `Delta` for all rows, and no need to keep the sum
        x += tl.load(Delta + column, inside, 0.0)
    elif Delta is not None:
        x += tl.load(Delta + at, inside, 0.0)
        tl.store(Sum + at, x, inside)
    normal, _ = _standardise(x.to(tl.float32), inside, EPS, D)
    tl.store(Out + at, normal * tl.load(Weight + column, inside) + tl.load(Bias + column, inside), inside)


@triton.jit
def _add_norm_backward(
    Sum: tl.tensor, Weight: tl.tensor, GradSum: tl.tensor, GradOut: tl.tensor, Grad: tl.tensor,
    EPS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * D + column, column < D
    normal, scale = _standardise(tl.load(Sum + at, inside, 0.0).to(tl.float32), inside, EPS, D)
    grad = tl.load(GradOut + at, inside, 0.0).to(tl.float32) * tl.load(Weight + column, inside, 0.0)
    grad = scale * (grad - tl.sum(grad) / D - normal * tl.sum(grad * normal) / D)
    if GradSum is not None:
        grad += tl.load(GradSum + at, inside, 0.0)
    tl.store(Grad + at, grad, inside)


def _by_row(kernel: Any, *tensors: Tensor | None, like: Tensor, eps: float) -> None:
    width = like.shape[-1]
    block = triton.next_power_of_2(width)
    dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    kernel[(like.numel() // width,)](*dense, eps, width, block, num_warps=max(1, block // 512), **FUSED)


def shifted_norm(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    _by_row(_add_norm, x, shift, None, out := x.new_empty(x.shape), weight, bias, like=x, eps=eps)
    return out


def try_out(device: torch.device) -> None:
    """Compile and launch one kernel. It raises if this machine cannot."""
    x, ones = torch.ones(1, 192, dtype=torch.float16, device=device), torch.ones(192, device=device)
    AddNorm.apply(x, None, ones, ones, 1e-5)


class AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, delta: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Any:
        total, out = x if delta is None else x.new_empty(x.shape), x.new_empty(x.shape)
        _by_row(_add_norm, x, delta, total, out, weight, bias, like=x, eps=eps)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return total, out

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        total, weight = ctx.saved_tensors
        grad = total.new_empty(total.shape)
        _by_row(_add_norm_backward, total, weight, *grads, grad, like=total, eps=ctx.eps)
        return *(grad if needed else None for needed in ctx.needs_input_grad[:2]), None, None, None


@triton.jit(do_not_specialize=["slots", "distinct"])
def _tree_attention(
    QKV: tl.tensor, Reach: tl.tensor, Out: tl.tensor, GradQKV: tl.tensor, slots: tl.int32, distinct: tl.int32,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one row. Forward, it writes `Out`; given `GradQKV`, it reads `Out` as the output's gradient."""
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    slot, width = tl.arange(0, BLOCK), HEADS * 64
    inside = (slot < slots)[:, None]
    token, channel = (row.to(tl.int64) * slots + slot)[:, None], (head * 64 + tl.arange(0, 64))[None, :]
    at = token * 3 * width + channel
    q, k = tl.load(QKV + at, inside, 0.0), tl.load(QKV + at + width, inside, 0.0)
    v = tl.load(QKV + at + 2 * width, inside, 0.0)
    reach = tl.load(Reach + row % distinct * slots + slot, slot < slots, BLOCK)
    seen = (slot[None, :] <= slot[:, None]) & (slot[:, None] < reach[None, :])
    scores = tl.where(seen, tl.dot(q, tl.trans(k)) * 0.125, float("-inf"))
    p = tl.exp(scores - tl.max(scores, 1)[:, None])
    p *= (1 / tl.sum(p, 1))[:, None]
    if GradQKV is None:
        tl.store(Out + token * width + channel, tl.dot(p.to(v.dtype), v), inside)
    else:
        grad = tl.load(Out + token * width + channel, inside, 0.0)
        tl.store(GradQKV + at + 2 * width, tl.dot(tl.trans(p.to(v.dtype)), grad), inside)
        grad_p = tl.dot(grad, tl.trans(v))
        grad_scores = (p * (grad_p - tl.sum(p * grad_p, 1)[:, None])).to(q.dtype)
        tl.store(GradQKV + at, tl.dot(grad_scores, k) * 0.125, inside)
        tl.store(GradQKV + at + width, tl.dot(tl.trans(grad_scores), q) * 0.125, inside)


def _by_head(qkv: Tensor, reach: Tensor, out: Tensor, grad_qkv: Tensor | None, heads: int) -> None:
    rows, slots, _ = qkv.shape
    _tree_attention[(rows * heads,)](qkv, reach, out, grad_qkv, slots, len(reach), heads, ROW, num_warps=8, **FUSED)


class TreeAttention(torch.autograd.Function):
    """For heads of width 64 and rows of at most ROW slots."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, reach: Tensor, heads: int) -> Tensor:
        out = qkv.new_empty(*qkv.shape[:2], heads * 64)
        _by_head(qkv, reach, out, None, heads)
        ctx.save_for_backward(qkv, reach)
        ctx.heads = heads
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        qkv, reach = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        _by_head(qkv, reach, grads[0].contiguous(), grad, ctx.heads)
        return grad, None, None


@triton.jit(do_not_specialize=["rows"])
def _linear_silu(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, rows: tl.int32,
    N: tl.constexpr, K: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // (N // TILE_N) * TILE_M + tl.arange(0, TILE_M)
    column, inner = tl.program_id(0) % (N // TILE_N) * TILE_N + tl.arange(0, TILE_N), tl.arange(0, 64)
    x = X + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * K + inner[None, :]
    weight = Weight + column[None, :] * K + inner[:, None]
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, 64):
        total = tl.dot(tl.load(x + start), tl.load(weight + start), total)
    total += tl.load(Bias + column)[None, :]
    half = 0.5 * total  # SiLU(x) = x/2·(1 + tanh(x/2)), and the hardware's tanh is as exact as fp16
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, True, 1)
    tl.store(Out + row.to(tl.int64)[:, None] * N + column[None, :], half * tanh + half, (row < rows)[:, None])


def linear_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Forward only, for widths that are multiples of 128. It saves a pass over the block's largest tensor."""
    (n, k), rows = weight.shape, x.numel() // x.shape[-1]
    out = x.new_empty(*x.shape[:-1], n)
    _linear_silu[(triton.cdiv(rows, 128) * (n // 128),)](
        x.contiguous(), weight, bias, out, rows, n, k, 128, 128, num_warps=8, num_stages=3, **FUSED
    )
    return out
