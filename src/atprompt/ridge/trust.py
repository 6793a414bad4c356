"""What cross-validation says of a head and of its labels, and which images to label next."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from atprompt.errors import require

LEFT_OUT_DESIGN_EFFECT = 2.0  # left-out results come in pairs: an image that misleads another is misled by it
SUSPECT_ODDS = 10  # a label is suspect if another class is this many times as probable
CANDIDATES = 4096  # the least certain images, among which the next to label are chosen


@dataclass(frozen=True)
class Estimate:
    """An accuracy and its 95% interval, as fractions, from `count` distinct images."""

    accuracy: float
    low: float
    high: float
    count: int


def estimate(correct: Tensor, groups: Tensor | None = None, design_effect: float = 1.0) -> Estimate | None:
    """The share of `correct` that is true, with Wilson's 95% interval; None if it is empty.

    Args:
        correct: Whether each image was classified rightly.
        groups: Ids of copies, which count as one image together.
        design_effect: The variance, as a multiple of that of independent trials.
    """
    if not len(correct):
        return None
    groups = torch.arange(len(correct)) if groups is None else groups.cpu().unique(return_inverse=True)[1]
    count = int(groups.max()) + 1
    accuracy = float((groups.bincount(correct.cpu().double()) / groups.bincount()).mean())
    spread = design_effect * NormalDist().inv_cdf(0.975) ** 2 / count
    centre = (accuracy + spread / 2) / (1 + spread)
    half = (spread * accuracy * (1 - accuracy) + spread**2 / 4) ** 0.5 / (1 + spread)
    return Estimate(accuracy, max(0.0, min(accuracy, centre - half)), min(1.0, max(accuracy, centre + half)), count)


@dataclass(frozen=True)
class CrossValidation:
    """Each labelled image as scored by the head fitted without its group.

    Attributes:
        rows: The images that could be left out, ascending. A class's only group cannot. The rest follow this order.
        labels: Their labels.
        groups: Their groups, with near-copies merged.
        classes: Their five most probable classes (or all, if fewer), best first, (rows, 5).
        probabilities: The calibrated probabilities of those, (rows, 5).
        label_probabilities: The calibrated probability of each one's own label.
    """

    rows: Tensor
    labels: Tensor
    groups: Tensor
    classes: Tensor
    probabilities: Tensor
    label_probabilities: Tensor

    @property
    def predictions(self) -> Tensor:
        """The most probable class of each of `rows`."""
        return self.classes[:, 0]

    def accuracy(self) -> Estimate | None:
        """The accuracy to expect on new images like these; None if nothing could be left out."""
        return estimate(self.predictions == self.labels, self.groups, LEFT_OUT_DESIGN_EFFECT)

    def mislabelled(self) -> Tensor:
        """Positions in `rows` of the images whose label is probably wrong, the most suspect first."""
        odds = self.probabilities[:, 0] / self.label_probabilities
        order = odds.argsort(descending=True, stable=True)
        return order[odds[order] >= SUSPECT_ODDS]


@torch.no_grad()
def worth_labelling(margins: Tensor, unknown: Tensor, embeddings: Tensor, count: int = 100) -> Tensor:
    """Indices of up to `count` unlabelled images, the most worth labelling first.

    The first is the image whose two best classes are closest. Each later one is also unlike those before it, so a
    burst of near-copies takes one place. Unknown images come last. At most `CANDIDATES` are returned.

    Args:
        margins: Each image's highest probability less its second highest, under any classifier.
        unknown: Whether each is far from all training images.
        embeddings: Unit vectors (images, width).
        count: How many to return.
    """
    require(count >= 0, f"The number of images to label cannot be {count}.")
    doubt, penalty = 1 - margins, 10.0 * unknown
    candidates = (doubt - penalty).argsort(descending=True, stable=True)[:CANDIDATES]
    doubt, penalty, units = doubt[candidates], penalty[candidates], embeddings[candidates]

    chosen = []
    distance = torch.full_like(doubt, 2.0)  # to the nearest chosen image
    for _ in range(min(count, len(candidates))):
        best = (doubt * distance - penalty).argmax()
        chosen.append(int(best))
        penalty[best] = torch.inf
        distance = torch.minimum(distance, (2 - 2 * units @ units[best]).clamp(min=0).sqrt())
    return candidates[chosen]
