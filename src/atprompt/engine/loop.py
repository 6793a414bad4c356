"""The training loop, and the state from which it resumes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from atprompt.backbones.transformer import under
from atprompt.console import say
from atprompt.engine.monitor import Monitor
from atprompt.engine.optim import Optimizer
from atprompt.engine.step import Batch, Step
from atprompt.errors import require

TOLERATED_SKIPS = 20  # a loss scale that starts too high costs this many updates at most


@dataclass
class Progress:
    """All that resuming needs besides the model."""

    optimizers: list[Optimizer] = field(default_factory=list)
    carried: dict[str, Tensor] = field(default_factory=dict)  # a trainer's own
    best: float = -torch.inf  # validation accuracy

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"carried/{name}": tensor for name, tensor in self.carried.items()}
        tensors["best"] = torch.tensor(self.best, dtype=torch.float64)
        for index, optimizer in enumerate(self.optimizers):
            tensors |= {f"optimizer{index}/{name}": tensor for name, tensor in optimizer.state.items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        self.best = tensors["best"].item()
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        self.carried = under(tensors, "carried/")
        for index, optimizer in enumerate(self.optimizers):
            optimizer.state |= under(tensors, f"optimizer{index}/")

    @property
    def skipped(self) -> int:
        """Updates whose gradients were not finite."""
        return sum(optimizer.skipped for optimizer in self.optimizers)


def train_epoch(
    step: Step, batches: Iterable[Batch], monitor: Monitor, rate: float, seed: int, device: torch.device
) -> None:
    """A step for each batch. What they draw at random follows from `seed`, and nobody else's draws change."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        for batch in batches:
            values = step(batch)
            monitor.add(step.names, values, rate)


def check_skips(before: int, now: int, steps_done: int, steps_in_all: int) -> None:
    """After an epoch: report the updates that it skipped, and stop a run that skips too many to be called trained."""
    if now > before:
        say(f"Skipped {now - before:,} updates, as their gradients were not finite")
    require(
        now <= max(steps_done // 10, min(TOLERATED_SKIPS, steps_in_all // 2)),
        f"The gradients were not finite in {now:,} of {steps_done:,} steps, so training stopped. "
        "The last good checkpoint is kept. Lower OPTIM.LR, or set PREC to fp32.",
    )
