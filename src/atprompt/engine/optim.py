"""Optimisers whose steps a CUDA graph can replay, and Dassl's learning-rate schedules as functions of the epoch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from yacs.config import CfgNode

GROWTH_STEPS = 2000  # as in PyTorch's GradScaler
SCALE_RANGE = (2.0**-10, 2.0**24)


def learning_rate(optim: CfgNode, base: float, epoch: float, epochs: float, final: float = 0.0) -> float:
    """The rate of `epoch`, counted from 0. After a warm-up, the schedule starts from its beginning.

    A schedule by step passes fractions of an epoch. A cosine ends at the rate `final`, or at `base` if that is lower.
    """
    warmup = max(optim.WARMUP_EPOCH, 0)
    if epoch < warmup:
        if optim.WARMUP_TYPE == "constant":
            return optim.WARMUP_CONS_LR
        return base * epoch / warmup if epoch else optim.WARMUP_MIN_LR

    def decay(epoch: float) -> float:
        if optim.LR_SCHEDULER == "cosine":
            return (1 + math.cos(math.pi * epoch / epochs)) / 2
        if optim.LR_SCHEDULER == "multi_step":
            return optim.GAMMA ** sum(0 <= milestone <= epoch for milestone in optim.STEPSIZE)
        return optim.GAMMA ** (epoch // (optim.STEPSIZE[-1] if optim.STEPSIZE[-1] > 0 else epochs))

    floor = min(final, base) if optim.LR_SCHEDULER == "cosine" else 0.0
    return floor + (base - floor) * (decay(epoch - warmup) if optim.WARMUP_RECOUNT else decay(epoch) / decay(warmup))


@dataclass
class Group:
    """Parameters that share a rate. It is a tensor, so that it can change under a captured graph."""

    parameters: list[Tensor]
    base_rate: float
    rate: Tensor


class Optimizer:
    """SGD or Adam, by PyTorch's fused functions. Its optimiser classes take a second to import its compiler.

    An update whose gradients are not finite is skipped. That is decided on the device, so a replayed step does it too.

    Args:
        rated: Each parameter, with its multiple of OPTIM.LR.
        optim: The config's OPTIM group.
        loss_scale: For fp16: what the loss is multiplied by at first. It halves with each skipped update, and doubles
            after GROWTH_STEPS good ones. With None, the loss is left as it is.
    """

    def __init__(self, rated: Iterable[tuple[Tensor, float]], optim: CfgNode, loss_scale: float | None = None) -> None:
        self.optim, self.scales_loss = optim, loss_scale is not None
        by_rate: dict[float, list[Tensor]] = {}
        for parameter, factor in rated:
            by_rate.setdefault(optim.LR * factor, []).append(parameter)
        self.parameters = [parameter for parameters in by_rate.values() for parameter in parameters]
        device = self.parameters[0].device
        self.groups = [
            Group(parameters, rate, torch.tensor(rate, device=device)) for rate, parameters in by_rate.items()
        ]
        # All that resuming restores. The update rules add their own, by group, kind and parameter.
        counters = {"skipped": 0.0}
        if loss_scale is not None:  # or a run that moves from a CPU to a GPU would resume with the CPU's
            counters |= {"scale": float(loss_scale), "good in a row": 0.0}
        self.state = {name: torch.tensor(value, device=device) for name, value in counters.items()}

    @property
    def skipped(self) -> int:
        """How many updates were skipped so far. Reading it waits for the device."""
        return int(self.state["skipped"])

    def set_epoch(self, epoch: int, epochs: int) -> None:
        for group in self.groups:
            group.rate.fill_(learning_rate(self.optim, group.base_rate, epoch, epochs))

    def set_rate(self, rate: float) -> None:
        """Put `rate` in the place of OPTIM.LR. Each group keeps its multiple."""
        for group in self.groups:
            group.rate.fill_(rate * group.base_rate / self.optim.LR if self.optim.LR else rate)

    def descend(self, loss: Tensor) -> None:
        """One update of this optimiser's own parameters."""
        scaled = loss * self.state["scale"] if self.scales_loss else loss
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(scaled, self.parameters)]
        with torch.no_grad():
            if self.scales_loss:  # into copies: the parameters of a sum share one gradient tensor
                gradients = list(torch._foreach_div(gradients, self.state["scale"]))
            skip = (~torch.nn.utils.get_total_norm(gradients).isfinite()).float()
            update = self._sgd if self.optim.NAME == "sgd" else self._adam
            remaining = iter(gradients)
            for index, group in enumerate(self.groups):
                update(index, group, list(islice(remaining, len(group.parameters))), skip)
            self.state["skipped"] += skip
            if self.scales_loss:
                self._adjust_scale(skip)

    def _adjust_scale(self, skip: Tensor) -> None:
        good = self.state["good in a row"].add_(1).mul_(1 - skip).remainder_(GROWTH_STEPS)
        factor = torch.where(skip > 0, 0.5, torch.where(good == 0, 2.0, 1.0))
        self.state["scale"].mul_(factor).clamp_(*SCALE_RANGE)

    def _sgd(self, index: int, group: Group, gradients: list[Tensor], skip: Tensor) -> None:
        optim, keys = self.optim, [f"{index}/momentum/{i}" for i in range(len(gradients))]
        momenta = [self.state.get(key) for key in keys]  # the first step fills them in
        settings = {"momentum": optim.MOMENTUM, "dampening": optim.SGD_DAMPNING, "nesterov": optim.SGD_NESTEROV}
        sgd(group.parameters, gradients, momenta, **settings, **self._shared(group, skip))
        for key, momentum in zip(keys, momenta):
            if momentum is not None and key not in self.state:
                self.state[key] = momentum.masked_fill_(skip > 0, 0)  # a skipped first step leaves it uninitialised

    def _adam(self, index: int, group: Group, gradients: list[Tensor], skip: Tensor) -> None:
        optim, kinds = self.optim, ["mean", "square", "largest", "steps"]
        if f"{index}/steps/0" not in self.state:
            for kind, (i, parameter) in product(kinds, enumerate(group.parameters)):
                self.state[f"{index}/{kind}/{i}"] = parameter.new_zeros(() if kind == "steps" else parameter.shape)
        mean, square, largest, steps = ([self.state[f"{index}/{k}/{i}"] for i in range(len(gradients))] for k in kinds)
        amsgrad = optim.NAME == "amsgrad"
        settings = {"beta1": optim.ADAM_BETA1, "beta2": optim.ADAM_BETA2, "eps": 1e-8, "amsgrad": amsgrad}
        settings |= {"decoupled_weight_decay": optim.NAME == "adamw", **self._shared(group, skip)}
        adam(group.parameters, gradients, mean, square, largest if amsgrad else [], steps, **settings)

    def _shared(self, group: Group, skip: Tensor) -> dict[str, Any]:
        return {
            "lr": group.rate,
            "weight_decay": self.optim.WEIGHT_DECAY,
            "maximize": False,
            "fused": True,
            "found_inf": skip,
        }
