"""Prototypes of the training images, and the familiarity below which an image is none of the classes."""

import scipy
import torch
from torch import Tensor
from torch.nn import functional as F

from atprompt.ridge.groups import first_of_each
from atprompt.ridge.inputs import CHUNK

OWN_UNKNOWN = 0.025  # the share of a task's own images that may be called unknown
PROTOTYPES = 2048  # at most, or one a class
IMAGES_A_PROTOTYPE = 32  # a class gets one more prototype for each so many images
BACKGROUND = 0.5  # this much of the mean cosine is taken off: an image that is like every class is like none
ROUNDING = 1e-3  # a margin for prototypes in float16
SAMPLE = 8192  # images that set the threshold


def prototypes_and_threshold(units: Tensor, labels: Tensor, groups: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Prototypes in float16, and the familiarity below which an image is unknown.

    An image's familiarity is its highest dot product with a prototype. That is its cosine to the nearest cluster's
    mean, less `BACKGROUND` of its mean cosine to all clusters.
    """
    clusters = _clusters(units, labels, weights)
    weighted = units * weights[:, None]
    sums = torch.zeros(int(clusters.max()) + 1, units.shape[1]).index_add_(0, clusters, weighted)
    directions = F.normalize(sums, dim=1)
    prototypes = directions - BACKGROUND * directions.mean(dim=0)
    return prototypes.half(), _threshold(_left_out_familiarities(units, weighted, sums, clusters, groups))


def _clusters(units: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """A cluster id from 0 for each image: its class, which is split by spherical k-means if it is large."""
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    most = max(1, min(64, PROTOTYPES // len(members)))
    generator = torch.Generator().manual_seed(0)
    within = torch.zeros_like(labels)
    for rows in members:
        count = min(most, int(weights[rows].sum()) // IMAGES_A_PROTOTYPE)
        if count < 2:
            continue
        points = units[rows]
        centres = points[torch.multinomial(weights[rows], count, generator=generator)]
        for _ in range(5):
            nearest = (points @ centres.T).argmax(dim=1)
            centres = F.normalize(torch.zeros_like(centres).index_add_(0, nearest, points), dim=1)
        within[rows] = nearest
    return (labels * most + within).unique(return_inverse=True)[1]


def _left_out_familiarities(units: Tensor, weighted: Tensor, sums: Tensor, clusters: Tensor, groups: Tensor) -> Tensor:
    """For one image of each group, or of a sample of groups, its familiarity to prototypes made without the group."""
    pairs, pair_of_row = torch.stack([groups, clusters], dim=1).unique(dim=0, return_inverse=True)
    pair_sums = torch.zeros(len(pairs), units.shape[1]).index_add_(0, pair_of_row, weighted)
    pair_sizes, cluster_sizes = pair_of_row.bincount(), clusters.bincount()
    first_rows = first_of_each(groups)
    directions = F.normalize(sums, dim=1)

    familiarities = []
    for sample in torch.randperm(len(first_rows), generator=torch.Generator().manual_seed(0))[:SAMPLE].split(CHUNK):
        sample = sample.sort().values
        queries = units[first_rows[sample]]
        cosines = queries @ directions.T
        touched = torch.isin(pairs[:, 0], sample)  # the clusters that each group has a part in
        query, cluster = torch.searchsorted(sample, pairs[touched, 0]), pairs[touched, 1]
        without = F.cosine_similarity(queries[query], sums[cluster] - pair_sums[touched])
        cosines[query, cluster] = without.where(pair_sizes[touched] < cluster_sizes[cluster], torch.nan)
        familiarities.append(cosines.nan_to_num(-1).amax(dim=1) - BACKGROUND * cosines.nanmean(dim=1).nan_to_num(1))
    return torch.cat(familiarities)


def _threshold(familiarities: Tensor) -> Tensor:
    """The familiarity that a new image of the same kind falls below with a chance of about `OWN_UNKNOWN`."""
    count = len(familiarities)
    if count < 3:
        return torch.tensor(-2.0)  # nothing tells how far the task's own images lie, so none is unknown
    rank = OWN_UNKNOWN * (count + 1)  # a new image falls below the r-th lowest with a chance of r / (count + 1)
    if rank >= 1:
        return familiarities.quantile((rank - 1) / (count - 1)) - ROUNDING
    # Even the lowest of so few is too high. Take a normal prediction bound, if that is lower.
    spread = familiarities.std() * scipy.special.stdtrit(count - 1, 1 - OWN_UNKNOWN) * (1 + 1 / count) ** 0.5
    return torch.minimum(familiarities.mean() - spread, familiarities.min()) - ROUNDING
