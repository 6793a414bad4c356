"""Prototypes of the training images, and the familiarity below which an image is none of the classes."""

import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional as F

from atprompt.ridge.groups import first_of_each
from atprompt.ridge.inputs import CHUNK

OWN_UNKNOWN = 0.02  # the share of a task's own images that may be called unknown
PROTOTYPES = 2048  # at most, or one a class
IMAGES_A_PROTOTYPE = 32  # a class gets one more prototype for each so many images
SAMPLE = 8192  # images that set the threshold


def prototypes_and_threshold(units: Tensor, labels: Tensor, groups: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Unit-length cluster means in float16, and the cosine to the nearest below which an image is unknown."""
    clusters = _clusters(units, labels, weights)
    weighted = units * weights[:, None]
    sums = torch.zeros(int(clusters.max()) + 1, units.shape[1]).index_add_(0, clusters, weighted)
    cosines = _left_out_cosines(units, weighted, sums, clusters, groups)
    return F.normalize(sums, dim=1).half(), _threshold(cosines)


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


def _left_out_cosines(units: Tensor, weighted: Tensor, sums: Tensor, clusters: Tensor, groups: Tensor) -> Tensor:
    """For one image of each group, or of a sample of groups, the cosine to the nearest prototype made without it."""
    pairs, pair_of_row = torch.stack([groups, clusters], dim=1).unique(dim=0, return_inverse=True)
    pair_sums = torch.zeros(len(pairs), units.shape[1]).index_add_(0, pair_of_row, weighted)
    pair_sizes, cluster_sizes = pair_of_row.bincount(), clusters.bincount()
    first_rows = first_of_each(groups)
    prototypes = F.normalize(sums, dim=1)

    nearest = []
    for sample in torch.randperm(len(first_rows), generator=torch.Generator().manual_seed(0))[:SAMPLE].split(CHUNK):
        sample = sample.sort().values
        queries = units[first_rows[sample]]
        cosines = queries @ prototypes.T
        touched = torch.isin(pairs[:, 0], sample)  # the clusters that each group has a part in
        query, cluster = torch.searchsorted(sample, pairs[touched, 0]), pairs[touched, 1]
        without = F.cosine_similarity(queries[query], sums[cluster] - pair_sums[touched])
        cosines[query, cluster] = without.where(pair_sizes[touched] < cluster_sizes[cluster], -1)
        nearest.append(cosines.amax(dim=1))
    return torch.cat(nearest)


def _threshold(cosines: Tensor) -> Tensor:
    """The cosine that a new image of the same kind falls below with a chance of about `OWN_UNKNOWN`."""
    count = len(cosines)
    if count < 3:
        return torch.tensor(-2.0)  # nothing tells how far the task's own images lie, so none is unknown
    rank = int(OWN_UNKNOWN * (count + 1))
    if rank:
        return cosines.kthvalue(rank).values - 1e-3  # the margin covers the prototypes' rounding
    # Even the lowest of so few is too high. Take a normal prediction bound on the angles, if that is lower.
    angles = cosines.clamp(-1, 1).acos()
    bound = angles.mean() + angles.std() * stats.t.isf(OWN_UNKNOWN, count - 1) * (1 + 1 / count) ** 0.5
    return torch.maximum(bound, angles.max()).clamp(max=torch.pi).cos() - 1e-3
