"""PromptKD's projector, and our closed-form start for it. The release starts it at random."""

from typing import cast

import torch
from torch import Tensor, nn

from atprompt.engine.method import unit
from atprompt.ridge.solver import solve

RIDGE = 0.3  # the penalty, as a multiple of a centred feature's mean squared length
MARGIN = 3.0  # deviations by which the hidden units start above 0, so that the ReLU passes them
# Of a fitted output. Only its direction is scored, so this length slows the projector's updates by its square. At
# length 1 the first steps after the warm-up would undo the fit.
LENGTH = 300.0
TINY = 1e-6  # stands in for a spread of 0


class Projector(nn.Sequential):
    """From the student's features to the teacher's: Linear, BatchNorm, ReLU, Linear."""

    def __init__(self, student: int, teacher: int) -> None:
        super().__init__(nn.Linear(student, teacher), nn.BatchNorm1d(teacher), nn.ReLU(), nn.Linear(teacher, teacher))

    @torch.no_grad()
    def fit(self, student: Tensor, teacher: Tensor) -> None:
        """Become the ridge regression of the `teacher`'s normalised features on the `student`'s, a row for each view.

        The first layer predicts each feature in standard units, and the last turns those back into the teacher's.
        """
        inputs, targets = student.cpu(), unit(teacher).cpu()
        input_mean, target_mean = inputs.mean(0), targets.mean(0)
        inputs, targets = inputs - input_mean, targets - target_mean
        strength = RIDGE * inputs.square().sum(1).mean().item() + TINY
        coefficients = solve(inputs, targets.__getitem__, torch.ones(len(inputs)), strength).coefficients
        deviation = (inputs @ coefficients).std(0, correction=0) + TINY
        standardised = coefficients / deviation  # (student features, teacher features)

        first, norm, last = cast(tuple[nn.Linear, nn.BatchNorm1d, nn.Linear], (self[0], self[1], self[3]))
        first.weight.copy_(standardised.T)
        first.bias.copy_(-input_mean @ standardised)
        norm.reset_parameters()
        norm.bias.fill_(MARGIN)
        last.weight.copy_(LENGTH * deviation.diag())
        last.bias.copy_(LENGTH * (target_mean - MARGIN * deviation))
