"""Cut and resize many views on the GPU, to exactly the bytes that PIL's bicubic filter gives.

PIL resizes across, rounds to bytes, resizes down and rounds again, with weights in 22-bit fixed point.
Skipping either rounding costs EuroSAT up to three points of zero-shot accuracy.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from atprompt.images.views import upload


def bicubic_taps(windows: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """Each output's first source pixel (n, 2, size) and `count` fixed-point weights (n, 2, count, size)."""
    start, length, resized, offset, flip = windows.double()[..., None, None].unbind(2)
    output = torch.arange(size, device=windows.device)
    scale = length / resized
    centre, spread = (offset + torch.where(flip > 0, size - 1 - output, output) + 0.5) * scale, scale.clamp(min=1)
    first = (centre - 2 * spread + 0.5).trunc().clamp(min=0)
    source = first + torch.arange(count, device=windows.device)[:, None]
    x = ((source - centre + 0.5) / spread).abs()
    taps = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (((x - 5) * x + 8) * x - 4))
    taps = taps * ((x < 2) & (source < length))
    taps = taps / taps.sum(2, keepdim=True) * 2**22
    return (start + first).squeeze(2).int(), (taps + 0.5 * taps.sign()).trunc().int()


@triton.jit
def _to_byte(total: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum((total + (1 << 21)) >> 22, 0), 255)


@triton.jit(do_not_specialize=["count"])
def _resample(
    Images: tl.tensor, First: tl.tensor, Taps: tl.tensor, Out: tl.tensor, count: tl.int32,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One output row. `Images` has, for each view, the image's address and width, and its taps across and down."""
    y, view = tl.program_id(0), tl.program_id(1)
    image, width = tl.load(Images + 4 * view).to(tl.pointer_type(tl.uint8)), tl.load(Images + 4 * view + 1)
    across, down = tl.load(Images + 4 * view + 2).to(tl.int32), tl.load(Images + 4 * view + 3).to(tl.int32)
    byte = tl.arange(0, BLOCK)
    x, inside = byte // 3, byte < 3 * SIZE
    left = 3 * tl.load(First + 2 * view * SIZE + x, inside, 0) + byte % 3
    top = tl.load(First + (2 * view + 1) * SIZE + y)
    total = tl.zeros((BLOCK,), tl.int32)
    for j in range(down):
        weight = tl.load(Taps + ((2 * view + 1) * count + j) * SIZE + y)
        if weight != 0:
            line = tl.zeros((BLOCK,), tl.int32)
            for i in range(across):
                tap = tl.load(Taps + (2 * view * count + i) * SIZE + x, inside, 0)
                line += tap * tl.load(image + 3 * ((top + j) * width + i) + left, tap != 0, 0).to(tl.int32)
            total += weight * _to_byte(line)
    tl.store(Out + (view * SIZE + y) * 3 * SIZE + byte, _to_byte(total).to(tl.uint8), inside)


def resample(images: list[Tensor], windows: np.ndarray, size: int) -> Tensor:
    """Views (n, size, size, 3) of contiguous byte `images` (height, width, 3), under `crops.windows`."""
    device = images[0].device
    counts = np.ceil(4 * np.maximum(windows[..., 1] / windows[..., 2], 1)).astype(np.int64) + 1
    first, taps = bicubic_taps(upload(windows, device), size, count := int(counts.max()))
    described = np.hstack([np.array([(image.data_ptr(), image.shape[1]) for image in images]), counts])
    out = torch.empty(len(images), size, size, 3, dtype=torch.uint8, device=device)
    block = triton.next_power_of_2(3 * size)
    tensors = upload(described, device), first, taps.contiguous(), out
    _resample[size, len(images)](*tensors, count, size, block, enable_fp_fusion=False)  # it has only integers
    return out
