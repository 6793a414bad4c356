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


def learning_rate(optim: CfgNode, base: float, epoch: int, epochs: int) -> float:
    """The rate of `epoch`, counted from 0. After a warm-up, the schedule starts from its beginning."""
    warmup = max(optim.WARMUP_EPOCH, 0)
    if epoch < warmup:
        if optim.WARMUP_TYPE == "constant":
            return optim.WARMUP_CONS_LR
        return base * epoch / warmup if epoch else optim.WARMUP_MIN_LR

    def decay(epoch: int) -> float:
        if optim.LR_SCHEDULER == "cosine":
            return (1 + math.cos(math.pi * epoch / epochs)) / 2
        if optim.LR_SCHEDULER == "multi_step":
            return optim.GAMMA ** sum(0 <= milestone <= epoch for milestone in optim.STEPSIZE)
        return optim.GAMMA ** (epoch // (optim.STEPSIZE[-1] if optim.STEPSIZE[-1] > 0 else epochs))

    return base * (decay(epoch - warmup) if optim.WARMUP_RECOUNT else decay(epoch) / decay(warmup))


@dataclass
class Group:
    """Parameters that share a rate. It is a tensor, so that it can change under a captured graph."""

    parameters: list[Tensor]
    base_rate: float
    rate: Tensor


class Optimizer:
    """SGD or Adam, by PyTorch's fused functions. Its optimiser classes take a second to import its compiler."""

    def __init__(self, rated: Iterable[tuple[Tensor, float]], optim: CfgNode) -> None:
        """`rated` has each parameter with its multiple of OPTIM.LR."""
        self.optim = optim
        self.groups: list[Group] = []
        by_rate: dict[float, list[Tensor]] = {}
        for parameter, factor in rated:
            by_rate.setdefault(optim.LR * factor, []).append(parameter)
        for rate, parameters in by_rate.items():
            self.groups.append(Group(parameters, rate, torch.tensor(rate, device=parameters[0].device)))
        self.state: dict[str, Tensor] = {}  # by group, kind and parameter

    def set_epoch(self, epoch: int, epochs: int) -> None:
        for group in self.groups:
            group.rate.fill_(learning_rate(self.optim, group.base_rate, epoch, epochs))

    def descend(self, loss: Tensor, scale: float = 1.0) -> None:
        """One update of this optimiser's own parameters."""
        parameters = [parameter for group in self.groups for parameter in group.parameters]
        gradients = [g.contiguous() for g in torch.autograd.grad(loss if scale == 1 else loss * scale, parameters)]
        remaining = iter(gradients if scale == 1 else torch._foreach_div(gradients, scale))
        with torch.no_grad():
            for index, group in enumerate(self.groups):
                update = self._sgd if self.optim.NAME == "sgd" else self._adam
                update(index, group, list(islice(remaining, len(group.parameters))))

    def _sgd(self, index: int, group: Group, gradients: list[Tensor]) -> None:
        optim, keys = self.optim, [f"{index}/momentum/{i}" for i in range(len(gradients))]
        momenta = [self.state.get(key) for key in keys]  # the first step fills them in
        settings = {"momentum": optim.MOMENTUM, "dampening": optim.SGD_DAMPNING, "nesterov": optim.SGD_NESTEROV}
        sgd(group.parameters, gradients, momenta, **settings, **self._shared(group))
        self.state |= {key: momentum for key, momentum in zip(keys, momenta) if momentum is not None}

    def _adam(self, index: int, group: Group, gradients: list[Tensor]) -> None:
        optim, kinds = self.optim, ["mean", "square", "largest", "steps"]
        if f"{index}/steps/0" not in self.state:
            for kind, (i, p) in product(kinds, enumerate(group.parameters)):
                self.state[f"{index}/{kind}/{i}"] = p.new_zeros(() if kind == "steps" else p.shape)
        mean, square, largest, steps = ([self.state[f"{index}/{k}/{i}"] for i in range(len(gradients))] for k in kinds)
        amsgrad = optim.NAME == "amsgrad"
        settings = {"beta1": optim.ADAM_BETA1, "beta2": optim.ADAM_BETA2, "eps": 1e-8, "amsgrad": amsgrad}
        settings |= {"decoupled_weight_decay": optim.NAME == "adamw", **self._shared(group)}
        adam(group.parameters, gradients, mean, square, largest if amsgrad else [], steps, **settings)

    def _shared(self, group: Group) -> dict[str, Any]:
        return {"lr": group.rate, "weight_decay": self.optim.WEIGHT_DECAY, "maximize": False, "fused": True}
