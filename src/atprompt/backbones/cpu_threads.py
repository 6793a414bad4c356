"""Share PyTorch's threads out among images, where each operation is too small to be worth dividing."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

_libraries = cache(ThreadpoolController)


def map_on_threads[Result](work: Callable[[Tensor], Result], parts: Sequence[Tensor]) -> list[Result]:
    """`work` on each part, several at a time, on as many threads in all as PyTorch has."""
    threads, with_gradients = torch.get_num_threads(), torch.is_grad_enabled()
    workers = min(threads, len(parts))
    if workers < 2:
        return list(map(work, parts))

    def start() -> None:
        """`torch.set_num_threads` would also limit every thread that the user's program starts later."""
        torch.set_grad_enabled(with_gradients)
        torch.get_num_threads()  # a thread's first call resets its limit
        _libraries().limit(limits=threads // workers, user_api="openmp")

    restored = _libraries().limit(limits=threads, user_api="openmp")  # on Windows, a worker's limit can reach everyone
    with restored, ThreadPoolExecutor(workers, initializer=start) as pool:
        return list(pool.map(work, parts))
