"""The regression on what the prior leaves unexplained, and the three numbers that leave-one-out chooses for it."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.ridge.groups import whole_groups
from atprompt.ridge.head import prior_probabilities
from atprompt.ridge.inputs import Prior, prior_rows, prior_subset
from atprompt.ridge.solver import Dual, Ridge, solve

STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1.0)
DEFAULT_STRENGTH = 0.03  # where nothing can be left out
SAMPLE = 2048  # images that choose the strength, the share and the temperature
LARGEST_GROUP = 2048  # a larger group is trained on but not left out, which takes cubic time
HALF_SCORE_SHOTS = 4  # a class of k images scores about k / (k + this) of what a large one does
TEMPERATURE_SPREAD = 0.25  # the standard deviation of the log temperature about its usual value


class Settings(NamedTuple):
    strength: float  # the ridge's penalty
    share: float  # the weight of the prior's probabilities


@dataclass(frozen=True)
class Examples:
    """Labelled images, ready for the regression."""

    inputs: Tensor  # (images, width), from `join`
    labels: Tensor
    groups: Tensor  # ids from 0
    weights: Tensor
    prior: Prior | None
    class_count: int

    def one_hot(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows), self.class_count).scatter_(1, self.labels[rows, None], 1)

    def prior_probabilities(self, rows: Tensor) -> Tensor:
        if self.prior is None:
            return torch.zeros(len(rows), self.class_count)
        return prior_probabilities(prior_rows(self.prior, rows, self.class_count))

    def targets(self, rows: Tensor, share: float) -> Tensor:
        """The labels, less `share` of the prior's probabilities."""
        return self.one_hot(rows) - share * self.prior_probabilities(rows) if share else self.one_hot(rows)

    def subset(self, rows: Tensor) -> Examples:
        groups = self.groups[rows].unique(return_inverse=True)[1]
        prior = prior_subset(self.prior, rows, self.class_count)
        return Examples(self.inputs[rows], self.labels[rows], groups, self.weights[rows], prior, self.class_count)

    @cached_property
    def groups_of_class(self) -> Tensor:
        """How many groups hold each class."""
        pairs = (self.groups * self.class_count + self.labels).unique()
        return (pairs % self.class_count).bincount(minlength=self.class_count)

    @cached_property
    def shots(self) -> float:
        """The number of distinct images in a typical class."""
        return max(1.0, float(self.class_sizes.median()))

    @cached_property
    def class_sizes(self) -> Tensor:
        """The total weight of each class's images."""
        return self.labels.bincount(self.weights, minlength=self.class_count).float()

    @cached_property
    def testable(self) -> Tensor:
        """For each image, whether its group can be left out and its class still has an image."""
        small = self.groups.bincount()[self.groups] <= LARGEST_GROUP
        return small & (self.groups_of_class[self.labels] > 1)

    def testable_batches(self) -> list[Tensor]:
        """Batches of the whole groups that hold a testable image, in a fixed random order."""
        rows = torch.isin(self.groups, self.groups[self.testable]).nonzero()[:, 0]
        return whole_groups(rows, self.groups)


@dataclass(frozen=True)
class Scorer:
    """A class's score is inputs·`coefficients` + `prior_weight` × its prior probability."""

    coefficients: Tensor
    prior_weight: Tensor

    @classmethod
    def of(cls, ridge: Ridge, class_gains: Tensor, share: float) -> Scorer:
        return cls(class_gains * ridge.coefficients, class_gains * share)

    def towards(self, other: Scorer, weight: float) -> Scorer:
        return Scorer(
            self.coefficients.lerp(other.coefficients, weight), self.prior_weight.lerp(other.prior_weight, weight)
        )


def regress(examples: Examples, settings: Settings) -> Ridge:
    """Fit what the prior leaves unexplained."""
    return solve(examples.inputs, partial(examples.targets, share=settings.share), examples.weights, settings.strength)


def gains(sizes: Tensor, typical_size: float) -> Tensor:
    """Factors for the scores of classes of these sizes, which undo the regression's neglect of small ones."""
    return (1 + HALF_SCORE_SHOTS / sizes.clamp(min=1)) / (1 + HALF_SCORE_SHOTS / typical_size)


def left_out_scores(examples: Examples, ridge: Ridge, batch: Tensor) -> tuple[Tensor, Tensor]:
    """The testable images of a batch of whole groups, and their scores with their group left out."""
    one_hot, groups = examples.one_hot(batch), examples.groups[batch]
    left_out_sizes = ((groups[:, None] == groups) * examples.weights[batch]) @ one_hot
    scores = one_hot - ridge.left_out_residuals(batch, groups)
    scores *= gains(examples.class_sizes - left_out_sizes, examples.shots)
    testable = examples.testable[batch]
    return batch[testable], scores[testable]


def choose_settings(examples: Examples) -> Settings:
    """The ridge's strength and the prior's share with the least leave-one-out squared error, on a sample."""
    largest_share = 0.6 + 0.6 / examples.shots  # squared error asks for more than is good for accuracy
    sample = examples.subset(_sample_by_class(examples))
    everything = torch.arange(len(sample.labels))
    both = torch.cat([sample.one_hot(everything), sample.prior_probabilities(everything)], dim=1)
    kernel = sample.inputs @ sample.inputs.T
    batches = whole_groups(everything, sample.groups)
    order = torch.cat(batches)
    weights, testable = sample.weights[order], sample.testable[order]

    trials = []
    for strength in STRENGTHS if testable.any() else [DEFAULT_STRENGTH]:
        ridge = Dual(sample.inputs, both.__getitem__, sample.weights, strength, kernel)
        residuals = torch.cat([ridge.left_out_residuals(rows, sample.groups[rows]) for rows in batches])
        of_labels, of_prior = residuals.chunk(2, dim=1)  # residuals are linear in the targets
        share = min(largest_share, _cautious_slope(of_labels, of_prior, weights))
        errors = (of_labels - share * of_prior).square().sum(dim=1) * weights
        trials.append((float(errors[testable].sum()), Settings(strength, share)))
    return min(trials)[1]


def _sample_by_class(examples: Examples) -> Tensor:
    """At most `SAMPLE` images: of many classes only some, so that each keeps enough images to learn from."""
    labels = examples.labels
    if len(labels) <= SAMPLE:
        return torch.arange(len(labels))
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.randperm(len(labels), generator=generator)
    class_ranks = torch.randperm(examples.class_count, generator=generator)[labels[shuffled]]
    class_ranks, order = class_ranks.sort(stable=True)
    place_in_class = torch.arange(len(labels)) - torch.searchsorted(class_ranks, class_ranks)
    return shuffled[order][(place_in_class // 16).argsort(stable=True)[:SAMPLE]]  # 16 of each class in turn


def _cautious_slope(response: Tensor, predictor: Tensor, weights: Tensor) -> float:
    """The least-squares slope less its standard error, and at least 0: a prior has to show that it helps."""
    products = (response * predictor).sum(dim=1) * weights
    squares = predictor.square().sum(dim=1) * weights
    if squares.sum() < 1e-8:
        return 0.0
    slope = products.sum() / squares.sum()
    error = (products - slope * squares).norm() / squares.sum()
    return max(0.0, float(slope - error))


def choose_temperature(examples: Examples, ridge: Ridge) -> float:
    """The factor that turns scores into calibrated logits.

    It maximises the likelihood of left-out labels, drawn towards its usual value, which decides alone when nothing can
    be left out and keeps it finite when every left-out image is right.
    """
    usual = math.log(usual_temperature(examples.shots, examples.class_count))
    batches = examples.testable_batches()[: SAMPLE // 256]
    if not batches:
        return math.exp(usual)
    scored = [left_out_scores(examples, ridge, batch) for batch in batches]
    rows = torch.cat([rows for rows, _ in scored])
    scores = torch.cat([scores for _, scores in scored])

    def loss(log_temperature: float) -> float:
        losses = F.cross_entropy(math.exp(log_temperature) * scores, examples.labels[rows], reduction="none")
        return float(losses @ examples.weights[rows]) + ((log_temperature - usual) / TEMPERATURE_SPREAD) ** 2 / 2

    return math.exp(scipy.optimize.minimize_scalar(loss, bounds=(usual - 5, usual + 5), options={"xatol": 1e-3}).x)


def usual_temperature(shots: float, class_count: int) -> float:
    """A fit to the best temperatures on validation images, for 2 to 100 classes of 1 to 12 images."""
    return 4.5 + 3 * math.log(class_count) + 0.8 * math.log(shots)
