"""Optimisers whose steps a CUDA graph can replay, and Dassl's learning-rate schedules as functions of the epoch."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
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


def build_optimizer(parameters: Iterable[tuple[nn.Parameter, float]], optim: CfgNode) -> torch.optim.Optimizer:
    """From parameters and the multiple of the rate for each. Rates are tensors, so they change under a graph."""
    by_factor: dict[float, list[nn.Parameter]] = {}
    for parameter, factor in parameters:
        by_factor.setdefault(factor, []).append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": group, "base_lr": optim.LR * factor, "lr": torch.tensor(optim.LR * factor, device=group[0].device)}
        for factor, group in by_factor.items()
    ]
    shared: dict[str, Any] = {"weight_decay": optim.WEIGHT_DECAY, "fused": True}
    if optim.NAME == "sgd":
        shared |= {"momentum": optim.MOMENTUM, "dampening": optim.SGD_DAMPNING, "nesterov": optim.SGD_NESTEROV}
        return torch.optim.SGD(groups, **shared)
    shared |= {"betas": (optim.ADAM_BETA1, optim.ADAM_BETA2), "capturable": groups[0]["lr"].is_cuda}
    adam = torch.optim.AdamW if optim.NAME == "adamw" else torch.optim.Adam
    return adam(groups, amsgrad=optim.NAME == "amsgrad", **shared)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, scale: float = 1.0) -> None:
    """One update of the optimiser's own parameters."""
    parameters = parameters_of(optimizer)
    gradients = torch.autograd.grad(loss if scale == 1 else loss * scale, parameters)
    gradients = tuple(gradient.contiguous() for gradient in gradients)
    if scale != 1:
        gradients = torch._foreach_div(gradients, scale)
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient
    optimizer.step()


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{index}/{name}": value
        for index, parameter in enumerate(parameters_of(optimizer))
        for name, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Tensor]) -> None:
    parameters = parameters_of(optimizer)
    for key, value in state.items():
        index, name = key.split("/")
        optimizer.state[parameters[int(index)]][name] = value.to(parameters[int(index)].device)
