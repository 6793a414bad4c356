"""The Triton kernels against their plain forms, in Triton's interpreter. It is slow, so the inputs are small."""

from importlib import import_module
from unittest import mock

import numpy as np
import plain
import pytest
import torch
from miniatures import picture

from atprompt.backbones import ops
from atprompt.backbones.layers import Affine, Linear
from atprompt.backbones.packing import pack
from atprompt.images.crops import Crop, render, windows

interpreter = pytest.importorskip("triton.runtime.interpreter", reason="PyTorch brings Triton only on Linux")
WIDTH, HEADS = 384, 6  # no power of two


@pytest.fixture
def agrees(monkeypatch):
    """Checks an operation's results and gradients: through one kernel in fp16, against plain PyTorch in fp32."""
    launches, launch = [], interpreter.GridExecutor.__call__
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: launches.append(launch(*a, **k)))
    monkeypatch.setattr(ops, "has_triton", lambda _: True)
    torch.manual_seed(0)

    def results(operation, inputs, backward):
        outputs = operation(*(tensor.requires_grad_(backward) for tensor in inputs))
        total = sum(output.float().sin().sum() for output in outputs)
        return [*outputs, *(torch.autograd.grad(total, inputs) if backward else [])]

    def check(operation, *shapes, backward=True):
        half = [torch.randn(shape).half() for shape in shapes]
        exact = results(operation, [tensor.float() for tensor in half], backward)
        assert not launches
        assert max(map(plain.gap, results(operation, half, backward), exact)) < 2e-3
        assert len(launches) == 1 + backward

    return check


@pytest.mark.parametrize("pending", [[], [(2, 3, WIDTH)], [(WIDTH,)]], ids=["nothing", "states", "a bias"])
def test_add_norm(agrees, pending):
    layer = Affine(torch.randn(WIDTH), torch.randn(WIDTH))

    def operation(*parts):
        stream, normed = ops.add_norm(ops.Stream(*parts), layer, epsilon=0.1)
        return stream.value(), normed

    agrees(operation, (2, 3, WIDTH), *pending, backward=pending != [(WIDTH,)])


def test_tree_attention(agrees):
    reach = torch.from_numpy(pack([(1, 2, 3, 9), (1, 2, 4, 5, 9), (1, 6, 9)]).reach).int()
    agrees(lambda qkv: [ops.attention(qkv, HEADS, reach)], (2, reach.shape[1], 3 * WIDTH))


def test_linear_silu(agrees, monkeypatch):
    """The interpreter runs no assembly, so NumPy's tanh stands in for the hardware's."""

    def tanh(builder, code, constraints, values, *_):
        return mock.Mock(get_result=lambda _: builder.unary_op(values[0], np.tanh))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", tanh)
    layer = Affine(0.1 * torch.randn(256, WIDTH), torch.randn(256))
    agrees(lambda x: [ops.linear_activation(x, Linear(layer, x.dtype), "silu")], (2, 70, WIDTH), backward=False)


@pytest.mark.parametrize("crop", [None, Crop()], ids=["centred", "random"])
def test_resampling_gives_pils_bytes(crop):
    sizes, side = np.array([(5, 4), (13, 9), (1, 1)]), 6
    images = [np.array(picture(label, 0, size)) for label, size in enumerate(sizes)]
    cuts = windows(sizes, np.arange(len(sizes), dtype=np.uint64), crop, side)
    ours = import_module("atprompt.images.resample").resample(list(map(torch.from_numpy, images)), cuts, side)
    assert np.array_equal(ours, [render(image, cut, side) for image, cut in zip(images, cuts)])
