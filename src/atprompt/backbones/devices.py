"""Which device runs the towers, how much memory it has, and in which precision they run there."""

import os
import re
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from atprompt.errors import one_of, require
from atprompt.machine import host_memory, usable_cores

GIB = 2**30
PRECISIONS = ("fp16", "amp", "fp32", "int8")  # our fp16 is mixed precision already, so amp means the same


@dataclass(frozen=True)
class Precision:
    """The types in which each tower multiplies. Trained tensors and results are always fp32."""

    text: torch.dtype = torch.float32
    image: torch.dtype = torch.float32

    @classmethod
    def named(cls, name: str, device: torch.device) -> Self:
        """A GPU runs both towers in fp16. A CPU runs text in fp32, and images in bf16 where it has that natively.

        int8 is for the image tower's blocks on a CPU, and carries no gradients.
        """
        if one_of("precision", name, PRECISIONS) == "fp32":
            return cls()
        if name == "int8":
            _check_int8(device)
            return cls(image=torch.int8)
        if device.type == "cuda":
            return cls(torch.float16, torch.float16)
        return cls(image=_fastest_cpu_float())

    @property
    def trained_image(self) -> torch.dtype:
        """For the forward pass of training through the image tower.

        After one in bf16, gradients err four times as much as in fp16. A backward pass in bf16 does no such harm.
        """
        return torch.float32 if self.image == torch.bfloat16 else self.image

    @property
    def needs_loss_scale(self) -> bool:
        """Whether gradients pass through fp16, in which small ones vanish."""
        return torch.float16 in (self.text, self.image)


def _fastest_cpu_float() -> torch.dtype:
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The type of the states between products in `dtype`."""
    return _fastest_cpu_float() if dtype == torch.int8 else dtype


def has_int8() -> bool:
    """Without VNNI, a processor's int8 product is slow, and its sums can overflow."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    return bool(has_vnni) and torch.backends.mkldnn.is_available()


def _check_int8(device: torch.device) -> None:
    require(device.type == "cpu", "int8 runs only on a CPU. Use fp16 on a GPU, or choose the device cpu.")
    require(
        has_int8(),
        "int8 needs an x86 processor with VNNI (Intel's Cascade Lake or Alder Lake, AMD's Zen 4, or later) and a "
        "PyTorch with oneDNN. Use fp16 here.",
    )


def pick_device(use_cuda: bool = True) -> torch.device:
    """The current GPU, however many are visible, or else the CPU."""
    _limit_threads()
    if not (use_cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    _check_kernels(device)
    return device


@cache
def _limit_threads() -> None:
    """PyTorch counts the machine's cores, of which a batch job or `taskset` may allow only some."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())


def _check_kernels(device: torch.device) -> None:
    """A build runs on a GPU if it has machine code of the same major version, or PTX, that is not newer."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if torch.version.hip or not builds:
        return
    major, minor = torch.cuda.get_device_capability(device)
    require(
        any(
            (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
            for kind, built_major, built_minor in builds
        ),
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}). "
        "Install a build that has: for a V100 or P100, the CUDA 12.6 build of PyTorch 2.14, "
        "from https://download.pytorch.org/whl/cu126. Or hide the GPU with CUDA_VISIBLE_DEVICES=''.",
    )


@cache
def memory(device: torch.device) -> int:
    """The bytes that chunk sizes and caches are planned around.

    On a CPU it stops at 8 GiB: larger chunks are no faster, and equal chunks keep results equal between machines.
    """
    if device.type != "cuda":
        return min(host_memory() // 2, 8 * GIB)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed))
