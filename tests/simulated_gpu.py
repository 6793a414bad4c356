"""A stand-in for a GPU, so that the CUDA paths run where there is none. Its tensors say "cuda" and compute on the CPU.

It refuses what CUDA refuses: operands on two devices, an operator that has no CUDA kernel, and reading a value while a
graph is recorded. A graph replays its recorded operators without the Python around them. Plain forms take the place of
the Triton kernels, which test_kernels.py covers. It says nothing of speed, memory, or races between streams.
"""

import sys
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from atprompt.backbones import ops
from atprompt.backbones.layers import Affine
from atprompt.images.crops import render

_setup_privateuseone_for_python_backend("standin")
aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PLUG_IN = torch.device("standin", 0)  # what PyTorch's C++ is told, as for "cuda" it would look for a driver
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PRODUCTS = (aten.mm, aten.addmm, aten.bmm)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OnGpu(torch.Tensor):
    """`host` has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = GPU, True

    def __new__(cls, host):
        shape = (host.shape, host.stride(), host.storage_offset())
        tensor = cls._make_wrapper_subclass(cls, *shape, dtype=host.dtype, device=PLUG_IN)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, given=(), options=None):
        return run(operator, given, options or {})

    def __repr__(self):
        return f"OnGpu({self.host})"

    def tolist(self):
        return self.cpu().tolist()


class AnyGenerator(torch.Generator):
    """The CPU's, whatever device it is asked for."""

    def __new__(cls, device=CPU):
        return super().__new__(cls)


class Renaming(TorchFunctionMode):
    """Turns "cuda" into PLUG_IN on its way to PyTorch's C++."""

    def __torch_function__(self, function, types, given=(), options=None):
        def renamed(value):
            return PLUG_IN if isinstance(value, torch.device | str) and str(value) in ("cuda", "cuda:0") else value

        options = {name: renamed(value) for name, value in (options or {}).items()}
        if function is torch.Tensor.cuda:
            return given[0].to(PLUG_IN)
        return function(*(map(renamed, given) if function is torch.Tensor.to else given), **options)


class Creation(TorchDispatchMode):
    """Catches the operators that make a tensor on the GPU."""

    def __torch_dispatch__(self, operator, types, given=(), options=None):
        if options and options.get("device") == PLUG_IN:
            return run(operator, given, options)
        return operator(*given, **(options or {}))


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def on_host(values):
    return tree_map_only(OnGpu, lambda tensor: tensor.host, values)


def run(operator, given, options):
    """Check an operator that touches the GPU, compute it on the CPU, and add it to a graph that is being recorded."""
    fills_cpu = operator.overloadpacket is aten.copy_ and not isinstance(given[0], OnGpu)
    leaves = fills_cpu or options.get("device") == CPU
    check_devices(operator, given, options)
    options = options | {"device": CPU} if options.get("device") else options
    result = compute(operator, *on_host(given), **on_host(options))
    if leaves:
        Graph.forbid("A copy to the CPU")
        return result
    placed = tree_map_only(torch.Tensor, OnGpu, result)
    if result is not None:
        placed = return_and_correct_aliasing(operator, given, options, placed)
    if Graph.recording:
        check_recordable(operator, given)
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags):
            Graph.recording.add(partial(compute, operator), given, options, placed)
    return placed


def compute(operator, *given, **options):
    """A GPU sums fp16 products in fp32."""
    if operator.overloadpacket in PRODUCTS and all(tensor.dtype == torch.float16 for tensor in given):
        return operator(*(tensor.float() for tensor in given), **options).half()
    return operator(*given, **options)


def check_devices(operator, given, options):
    assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), "CUDA"), operator
    if operator.overloadpacket in COPIES:
        return
    if operator.overloadpacket in INDEXING:  # indices may be on the CPU
        given = (given[0], *given[2:])
    strays = [tensor for tensor in tensors_in((given, options)) if not isinstance(tensor, OnGpu) and tensor.ndim]
    if strays and not operator.name().endswith("_like"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def check_recordable(operator, given):
    from_cpu = [tensor for tensor in tensors_in(given) if not isinstance(tensor, OnGpu)]
    if from_cpu and operator.overloadpacket in (*COPIES, *INDEXING):
        Graph.forbid(f"A copy from the CPU, by {operator},")
    if operator.overloadpacket is aten.index:
        if any(index.dtype == torch.bool for index in tensors_in(given[1])):
            Graph.forbid("Indexing by a mask")
    elif READS_VALUES & set(operator.tags):
        Graph.forbid(f"Reading a value, by {operator},")


class Graph:
    """Recording runs the operators, where CUDA's does not, so the first replay is left out."""

    recording = None

    def __init__(self):
        self.calls, self.own, self.borrowed, self.replays = [], set(), set(), 0

    @classmethod
    def forbid(cls, what):
        if cls.recording:
            raise RuntimeError(f"{what} is not permitted while a graph is recorded")

    @contextmanager
    def record(self, **_):
        Graph.recording = self
        try:
            yield
        finally:
            Graph.recording = None

    def add(self, function, given, options, results=()):
        """Keep the call with its operands' memory. Values on the CPU stay as they are now."""

        def memory(values):
            return {StorageWeakRef(t.untyped_storage()) for t in tensors_in(values) if isinstance(t, OnGpu)}

        def fixed(tensor):
            return tensor.host.detach() if isinstance(tensor, OnGpu) else tensor.clone()

        self.borrowed |= memory((given, options)) - self.own
        self.own |= memory(results) - self.borrowed
        self.calls.append((function, *tree_map_only(torch.Tensor, fixed, (given, options, results))))

    @torch.no_grad()
    def replay(self):
        assert not any(memory.expired() for memory in self.borrowed), "the graph reads memory that was freed"
        self.replays += 1
        for function, given, options, results in self.calls if self.replays > 1 else []:
            for place, value in zip(tensors_in(results), tensors_in(function(*given, **options))):
                place.copy_(value)


def plain_kernels():
    """Stand-ins for the two modules of Triton kernels. Each result is a tensor of its own, as a kernel's is."""

    def add_norm(x, delta, weight, bias, epsilon):
        total = x if delta is None else x + delta
        return total, ops.norm(total, Affine(weight, bias), epsilon)

    def tree_attention(qkv, reach, heads):
        return ops.attention(qkv.float(), heads, reach).half()

    def resample(images, windows, size):
        views = [render(image.cpu().numpy(), window, size, "bicubic") for image, window in zip(images, windows)]
        return torch.from_numpy(np.stack(views)).to(images[0].device)

    towers = SimpleNamespace(
        try_out=lambda device: None,
        AddNorm=SimpleNamespace(apply=add_norm),
        shifted_norm=lambda *given: add_norm(*given)[1],
        TreeAttention=SimpleNamespace(apply=tree_attention),
        linear_silu=lambda *given: F.silu(F.linear(*given)),
    )
    return {"atprompt.backbones.kernels": towers, "atprompt.images.resample": SimpleNamespace(resample=resample)}


def enter_thread():
    """PyTorch keeps these settings for each thread."""
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    modes = ExitStack()
    modes.enter_context(Renaming())
    modes.enter_context(Creation())
    return modes


def plug_in():
    """From now on, this process has a GPU."""
    stream = mock.Mock()
    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "get_arch_list": ["sm_90"],
        "get_device_capability": (9, 0),
        "get_device_name": "simulated GPU",
        "mem_get_info": (2**34, 2**34),
        "memory_reserved": 0,
        "get_per_process_memory_fraction": 1.0,
        "current_stream": stream,
        "Stream": stream,
        "stream": nullcontext(),
        "device": nullcontext(),
        **dict.fromkeys(["_lazy_init", "manual_seed", "manual_seed_all"]),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.standin.get_amp_supported_dtype = lambda: [torch.float16]
    torch.standin.get_rng_state = torch.standin.set_rng_state = lambda *_: None  # it draws from the CPU's generator
    torch.Generator = AnyGenerator
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, Graph.record
    torch.Tensor.pin_memory, torch.Tensor.record_stream = torch.Tensor.clone, lambda *_: None
    empty = torch.empty
    torch.empty = lambda *given, pin_memory=False, **options: empty(*given, **options)

    torch.__future__.set_swap_module_params_on_conversion(True)
    sys.modules |= plain_kernels()
    enter_thread()
    run_thread = threading.Thread.run

    def run_with_gpu(thread):
        with enter_thread():
            run_thread(thread)

    threading.Thread.run = run_with_gpu
