"""Self-training on a pile of unlabelled images, guarded for piles that are unbalanced, lack classes or hold junk.

As in StatA (Zanella et al., 2025), nothing assumes that a class is in the pile, and the result is shrunk towards an
anchor, here the fit to the labelled images alone: the more so, the fewer classes the pile covers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from atprompt.ridge.head import prior_probabilities
from atprompt.ridge.inputs import Prior, prior_rows
from atprompt.ridge.regression import Examples, Scorer, Settings, gains
from atprompt.ridge.solver import Ridge, solve

ROUNDS = (0.25, 0.5, 0.75, 1.0)  # each round trains on this surest share of each predicted class
SURE = 0.7  # and on no image whose best class is less probable
WEIGHT = 0.1  # of a pile image in the regression; a labelled one weighs 1
SHOTS = 0.4  # what a pile image adds to the size of its class
SATURATION = 40  # however many pile images a class gets, they count as fewer than this many
CAUTION = 0.9  # multiplies the final scores, as a fit to its own guesses is too sure
TOP = 5  # classes in a pile image's soft label
BATCH = 256


def self_train(
    examples: Examples, ridge: Ridge, settings: Settings, temperature: float, pile: Tensor, prior: Prior | None
) -> tuple[Scorer, int]:
    """Label the pile and refit, in rounds. A pile image is always scored by a fit that did not see it.

    Args:
        examples: The labelled images.
        ridge: Their regression.
        settings: Its strength and share.
        temperature: Its temperature.
        pile: Joined features of distinct images, none of them unknown.
        prior: Their prior logits.

    Returns:
        The new scorer, and how many pile images it was trained on.
    """
    trainer = _SelfTrainer(examples, settings, temperature, pile, prior)
    class_gains = gains(examples.class_sizes, examples.shots)
    anchor = Scorer.of(ridge, class_gains, settings.share)
    chosen, evenness = torch.arange(0), 0.0
    for fraction in ROUNDS if len(pile) else ():
        probabilities, classes = trainer.soft_labels(ridge, class_gains, chosen)
        surest, counts = _surest(probabilities[:, 0], classes[:, 0], fraction)
        if len(surest):
            chosen = surest
            evenness = _evenness(classes[chosen, 0], examples.class_count)
            discounts = SATURATION / (SATURATION + counts)
            ridge, class_gains = trainer.refit(chosen, probabilities[chosen], classes[chosen], discounts)
    trained = Scorer.of(ridge, CAUTION * class_gains, settings.share)
    return anchor.towards(trained, evenness**2), len(chosen)


def _evenness(predictions: Tensor, class_count: int) -> float:
    """1 if the images are spread evenly over all classes, and m / `class_count` if over m of them."""
    shares = predictions.bincount() / len(predictions)
    return 1 / float(shares.square().sum()) / class_count


def _surest(confidence: Tensor, predictions: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """The images to train on, and for each how many of them share its predicted class."""
    order = confidence.argsort(descending=True, stable=True)
    classes, by_class = predictions[order].sort(stable=True)
    order = order[by_class]
    place_in_class = torch.arange(len(order)) - torch.searchsorted(classes, classes)
    keep = (place_in_class + 0.5 <= fraction * classes.bincount()[classes]) & (confidence[order] >= SURE)
    return order[keep], classes[keep].bincount()[classes[keep]]


@dataclass(frozen=True)
class _SelfTrainer:
    examples: Examples
    settings: Settings
    temperature: float
    pile: Tensor
    prior: Prior | None

    def base(self, rows: Tensor) -> Tensor:
        """The prior's part of some pile images' scores."""
        if self.prior is None or not len(rows):
            return torch.zeros(len(rows), self.examples.class_count)
        return self.settings.share * prior_probabilities(prior_rows(self.prior, rows, self.examples.class_count))

    def soft_labels(self, ridge: Ridge, class_gains: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The highest probabilities of every pile image, and their classes. `ridge` was trained on `chosen`."""
        place = torch.full((len(self.pile),), -1)  # among the rows of the regression
        place[chosen] = len(self.examples.labels) + torch.arange(len(chosen))
        best = []
        for rows in torch.arange(len(self.pile)).split(BATCH):
            predicted = self.pile[rows] @ ridge.coefficients
            trained = place[rows] >= 0
            if trained.any():
                own = place[rows][trained]
                predicted[trained] = ridge.targets(own) - ridge.left_out_residuals(own, groups=own)
            logits = self.temperature * class_gains * (predicted + self.base(rows))
            best.append(logits.softmax(dim=1).topk(min(TOP, self.examples.class_count)))
        return torch.cat([top.values for top in best]), torch.cat([top.indices for top in best])

    def refit(self, chosen: Tensor, probabilities: Tensor, classes: Tensor, discounts: Tensor) -> tuple[Ridge, Tensor]:
        """Fit the labelled images and the `chosen` ones, which have these soft labels and factors on their weight.

        Returns the regression and the gain of each class.
        """
        examples, labelled = self.examples, len(self.examples.labels)
        probabilities = probabilities / probabilities.sum(dim=1, keepdim=True)

        def targets(rows: Tensor) -> Tensor:
            result = torch.zeros(len(rows), examples.class_count)
            from_pile = rows >= labelled
            if not from_pile.all():
                result[~from_pile] = examples.targets(rows[~from_pile], self.settings.share)
            own = rows[from_pile] - labelled
            soft = result[from_pile].scatter(1, classes[own], probabilities[own])
            result[from_pile] = soft - self.base(chosen[own])
            return result

        inputs = torch.cat([examples.inputs, self.pile[chosen]])
        weights = torch.cat([examples.weights, WEIGHT * discounts])
        added = SHOTS * discounts[:, None] * probabilities
        sizes = examples.class_sizes.index_add(0, classes.flatten(), added.flatten())
        ridge = solve(inputs, targets, weights, self.settings.strength)
        return ridge, gains(sizes, float(sizes.median()))
