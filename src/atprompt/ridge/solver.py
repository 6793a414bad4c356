"""Weighted ridge regression, with exact leave-one-group-out residuals.

Both forms minimise Σ weight·|target − input·coefficients|² + strength·|coefficients|², and give the same answers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from atprompt.ridge.inputs import chunks

Targets = Callable[[Tensor], Tensor]  # row indices -> (rows, outputs), so that no (images, classes) matrix need exist


class Ridge(ABC):
    """A solved regression."""

    def __init__(self, inputs: Tensor, targets: Targets, weights: Tensor) -> None:
        self.inputs = inputs
        self.targets = targets
        self.weights = weights

    @property
    @abstractmethod
    def coefficients(self) -> Tensor:
        """(width, outputs)."""

    @abstractmethod
    def _left_out_system(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix M and a right side b, such that M⁻¹b are the residuals of a fit without all of `rows`."""

    def left_out_residuals(self, rows: Tensor, groups: Tensor) -> Tensor:
        """Target minus prediction for each of `rows`, from the fit without its group.

        Args:
            rows: Indices that hold every member of each group they touch. Time is cubic in their number.
            groups: The group of each of `rows`.
        """
        matrix, right = self._left_out_system(rows)
        same_group = groups[:, None] == groups
        return torch.linalg.inv(matrix * same_group).float() @ right


class Dual(Ridge):
    """Solves an (images, images) system. `kernel` is inputs·inputsᵀ, for a caller that has it already."""

    def __init__(
        self, inputs: Tensor, targets: Targets, weights: Tensor, strength: float, kernel: Tensor | None = None
    ) -> None:
        super().__init__(inputs, targets, weights)
        kernel = inputs @ inputs.T if kernel is None else kernel
        self.inverse = _regularised_inverse(kernel, strength / weights)
        self.duals = (self.inverse @ targets(torch.arange(len(inputs))).double()).float()

    @cached_property
    def coefficients(self) -> Tensor:
        return self.inputs.T @ self.duals

    def _left_out_system(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.inverse[rows[:, None], rows], self.duals[rows]


class Primal(Ridge):
    """Solves a (width, width) system, in time linear in images."""

    def __init__(self, inputs: Tensor, targets: Targets, weights: Tensor, strength: float) -> None:
        super().__init__(inputs, targets, weights)
        width = inputs.shape[1]
        outputs = targets(torch.arange(1)).shape[1]
        gram = torch.zeros(width, width, dtype=torch.float64)
        moments = torch.zeros(width, outputs)
        for rows in chunks(len(inputs)):
            weighted = (inputs[rows] * weights[rows, None]).T
            gram += weighted @ inputs[rows]
            moments.addmm_(weighted, targets(rows))
        inverse = _regularised_inverse(gram, strength)
        self.solution = (inverse @ moments.double()).float()
        self.inverse = inverse.float()

    @property
    def coefficients(self) -> Tensor:
        return self.solution

    def _left_out_system(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.inputs[rows]
        hat = inputs @ self.inverse @ inputs.T * self.weights[rows]
        return torch.eye(len(rows)) - hat.double(), self.targets(rows) - inputs @ self.coefficients


def solve(inputs: Tensor, targets: Targets, weights: Tensor, strength: float) -> Ridge:
    """Fit in the form whose system is smaller. `inputs` is (images, width), and `weights` are positive."""
    form = Dual if len(inputs) <= inputs.shape[1] else Primal
    return form(inputs, targets, weights, strength)


def _regularised_inverse(matrix: Tensor, diagonal: Tensor | float) -> Tensor:
    regularised = matrix.to(torch.float64, copy=True)
    regularised.diagonal().add_(diagonal)
    return torch.cholesky_inverse(torch.linalg.cholesky(regularised))
