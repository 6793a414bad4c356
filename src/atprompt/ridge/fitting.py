"""From features and labels to a head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from atprompt.errors import require
from atprompt.ridge.groups import first_of_each, merge_near_copies
from atprompt.ridge.head import Head, join, standardisation
from atprompt.ridge.inputs import (
    Features,
    Prior,
    check_prior,
    checked_count,
    chunks,
    prior_subset,
    shapes,
    take,
    unit_finals,
)
from atprompt.ridge.pile import self_train
from atprompt.ridge.regression import (
    Examples,
    Scorer,
    choose_settings,
    choose_temperature,
    gains,
    left_out_scores,
    regress,
)
from atprompt.ridge.solver import Ridge
from atprompt.ridge.trust import CrossValidation
from atprompt.ridge.unknown import prototypes_and_threshold

TOP = 5  # classes kept of each cross-validated image


@dataclass(frozen=True)
class Fit:
    """What `fit` found.

    Attributes:
        head: The classifier, on the CPU.
        cross_validation: The labelled images' left-out probabilities, from the labelled images alone.
        strength: The ridge's penalty.
        share: The weight of the prior's probabilities; 0 if they did not help.
        temperature: The factor from scores to logits.
        pile_used: How many unlabelled images were trained on.
    """

    head: Head
    cross_validation: CrossValidation
    strength: float
    share: float
    temperature: float
    pile_used: int


@torch.no_grad()
def fit(
    features: Features,
    labels: Tensor,
    prior: Prior | None = None,
    *,
    groups: Tensor | None = None,
    pile: Features | None = None,
    pile_prior: Prior | None = None,
) -> Fit:
    """Fit a head in closed form, on the CPU. The same arguments give the same head.

    Args:
        features: For each tower `[final, *pooled]`, each (images, width); pooled at `DEPTHS` where the tower can.
        labels: Class indices, (images,). Every class from 0 to the highest needs an image.
        prior: Logits from the class names, (images, classes), a function from row indices to those rows, or None.
            If the prior was trained on these images, give its **out-of-fold** logits, with each of `copy_groups` in
            one fold: the head must learn the errors that the prior makes on new images. Score with the full prior.
        groups: An integer for each image, equal for known copies. Near-copies are found here.
        pile: Features of unlabelled images to self-train on.
        pile_prior: Their prior logits, needed if `prior` is given.

    Example:
        >>> result = fit([[final, *pooled]], labels, zero_shot_logits)
        >>> probabilities = result.head(new_features, new_zero_shot_logits).softmax(dim=1)
    """
    _check_pile(features, prior, pile, pile_prior)
    labels = labels.cpu().long()
    groups, weights = _groups_and_weights(features, labels, groups)
    check_prior(prior, len(labels))
    mean, scale = standardisation(features, weights)
    inputs = _joined(features, torch.arange(len(labels)), mean, scale)
    examples = Examples(inputs, labels, groups, weights, prior, int(labels.max()) + 1)

    settings = choose_settings(examples)
    ridge = regress(examples, settings)
    temperature = choose_temperature(examples, ridge)
    cross_validation = _cross_validate(examples, ridge, temperature)
    prototypes, threshold = prototypes_and_threshold(unit_finals(features).cpu(), labels, groups, weights)

    def head(scorer: Scorer) -> Head:
        tensors = {
            "widths": pad_sequence([torch.tensor(tower) for tower in shapes(features)], batch_first=True),
            "mean": mean,
            "scale": scale,
            "coefficients": temperature * scorer.coefficients,
            "prior_weight": temperature * scorer.prior_weight,
            "prototypes": prototypes,
            "threshold": threshold,
        }
        return Head(tensors)

    scorer = Scorer.of(ridge, gains(examples.class_sizes, examples.shots), settings.share)
    pile_used = 0
    if pile is not None:
        usable = _usable(pile, head(scorer))
        pile_inputs = _joined(pile, usable, mean, scale)
        usable_prior = prior_subset(pile_prior, usable, examples.class_count)
        scorer, pile_used = self_train(examples, ridge, settings, temperature, pile_inputs, usable_prior)
    return Fit(head(scorer), cross_validation, settings.strength, settings.share, temperature, pile_used)


@torch.no_grad()
def copy_groups(features: Features, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """The groups that `fit` leaves out together, given the same arguments: an id from 0 for each image."""
    return _groups_and_weights(features, labels, groups)[0]


def _groups_and_weights(features: Features, labels: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor]:
    count = checked_count(features)
    require(count > 0, "There are no labelled images to fit.")
    require(labels.shape == (count,), f"There are {count} images, but labels of shape {tuple(labels.shape)}.")
    require(labels.min() >= 0 and labels.bincount().all(), "Labels must run from 0, with an image for every class.")
    groups = torch.arange(count) if groups is None else groups.cpu()
    require(groups.shape == (count,), f"There are {count} images, but groups of shape {tuple(groups.shape)}.")
    return merge_near_copies(unit_finals(features).cpu(), labels.cpu().long(), groups)


def _check_pile(features: Features, prior: Prior | None, pile: Features | None, pile_prior: Prior | None) -> None:
    if pile is None:
        require(pile_prior is None, "A prior was given for a pile, but no pile.")
        return
    check_prior(pile_prior, checked_count(pile))
    require(shapes(pile) == shapes(features), "The pile needs the same towers and depths as the labelled images.")
    require(
        (prior is None) == (pile_prior is None), "Give a prior for both the labelled images and the pile, or neither."
    )


def _usable(pile: Features, head: Head) -> Tensor:
    """The pile's images that are not unknown, one of each group of copies."""
    known = torch.cat([rows[~head.unknown(take(pile, rows))] for rows in chunks(len(pile[0][0]))])
    if not len(known):
        return known
    units = unit_finals(take([tower[:1] for tower in pile], known))
    groups, _ = merge_near_copies(units, labels=torch.arange(len(known)), groups=torch.arange(len(known)))
    return known[first_of_each(groups)]


def _joined(features: Features, rows: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    inputs = torch.empty(len(rows), len(mean) + 1)
    for chunk in chunks(len(rows)):
        inputs[chunk] = join(take(features, rows[chunk]), mean, scale)
    return inputs


def _cross_validate(examples: Examples, ridge: Ridge, temperature: float) -> CrossValidation:
    count, top = len(examples.labels), min(TOP, examples.class_count)
    classes = torch.zeros(count, top, dtype=torch.long)
    top_probabilities = torch.zeros(count, top)
    label_probabilities = torch.zeros(count)
    for batch in examples.testable_batches():
        rows, scores = left_out_scores(examples, ridge, batch)
        probabilities = (temperature * scores).softmax(dim=1)
        top_probabilities[rows], classes[rows] = probabilities.topk(top)
        label_probabilities[rows] = probabilities.gather(1, examples.labels[rows, None])[:, 0]
    rows = examples.testable.nonzero()[:, 0]
    columns = (examples.labels, examples.groups, classes, top_probabilities, label_probabilities)
    return CrossValidation(rows, *(column[rows] for column in columns))
