"""Run a training step: directly on a CPU, and as a replayed CUDA graph on a GPU."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Batch = dict[str, Tensor]

EAGER_STEPS = 2  # real steps that also create the optimiser's state and load the kernels


class Step:
    """Wraps `update`, which trains on a batch and returns named scalars.

    With `replay`, it is recorded once. A batch of other shapes than the recorded one runs directly.
    """

    def __init__(self, update: Callable[[Batch], dict[str, Tensor]], replay: bool) -> None:
        self.update, self.replay = update, replay
        self.shapes: list[torch.Size] = []
        self.names: list[str] = []
        self.count = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Tensor:
        """The scalars, in the order of `names`. The next call may overwrite them."""
        self.count += 1
        shapes = [tensor.shape for tensor in batch.values()]
        self.shapes = self.shapes or shapes
        if not self.replay or self.count <= EAGER_STEPS or shapes != self.shapes:
            return self._run(batch)
        if self.graph is None:
            self.inputs = {name: tensor.clone() for name, tensor in batch.items()}
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):  # records without running
                self.output = self._run(self.inputs)
        for name, tensor in batch.items():
            self.inputs[name].copy_(tensor)
        self.graph.replay()
        return self.output

    def record_again(self) -> None:
        """Forget the recording, because `update` does something else from now on."""
        self.count, self.graph = 0, None

    def _run(self, batch: Batch) -> Tensor:
        scalars = self.update(batch)
        self.names = list(scalars)
        return torch.stack([value.detach() for value in scalars.values()])


_side_stream = cache(torch.cuda.Stream)


def side_by_side(
    first: Callable[[], Tensor], second: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Both results. On a GPU the first is computed on a second stream, and so is its backward pass."""
    if device.type != "cuda":
        return first(), second()
    main, side = torch.cuda.current_stream(device), _side_stream(device, priority=-1)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        one = first()
    two = second()
    main.wait_stream(side)
    one.record_stream(main)
    return one, two
