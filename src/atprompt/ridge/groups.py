"""Groups of copies and near-copies, which are left out together and weigh as one image."""

from collections.abc import Iterator

import numpy as np
import scipy
import torch
from torch import Tensor

NEAR_COSINE = 0.9  # near-copies are at least this alike
NEAR_IN_CLASS = 0.2  # and their squared distance is under this share of the mean one within a class,
NEAR_OVERALL = 0.05  # or this share of the mean one between any two images
LEAF = 2048  # up to this many images, every pair is compared
TREES = 4


def merge_near_copies(units: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Join `groups` along chains of near-copies, whatever their labels.

    Args:
        units: Unit-length features, (images, width).
        labels: Class indices, which set the scale of "near".
        groups: Any integer ids.

    Returns:
        Group ids from 0, and each image's weight: 1 over its number of copies, itself included. A long chain, such
        as a video, so weighs as much as the distinct views in it.
    """
    count = len(units)
    overall = _mean_squared_distance(units, torch.zeros_like(labels))
    in_class = _mean_squared_distance(units, labels)
    limit = min(2 * (1 - NEAR_COSINE), max(NEAR_IN_CLASS * in_class, NEAR_OVERALL * overall))

    # A graph on images and groups: each image is linked to its given group, and to the first of its near-copies' chain.
    starts = [torch.arange(count)]
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    ends = [count + groups]
    copies = sizes[groups]
    generator = torch.Generator().manual_seed(0)
    for _ in range(1 if count <= LEAF else TREES):
        for rows in _leaves(units, torch.arange(count), generator):
            centred = units[rows] - units[rows].mean(dim=0)  # keeps small distances exact in float32
            near = torch.cdist(centred, centred).square() <= limit
            chains = _components(scipy.sparse.coo_array(near.numpy()))
            copies[rows] = torch.maximum(copies[rows], near.sum(dim=1))
            starts.append(rows)
            ends.append(rows[first_of_each(chains)[chains]])
    edges = torch.stack([torch.cat(starts), torch.cat(ends)]).numpy()
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(2 * count, 2 * count))
    components = _components(graph)[:count]
    return components.unique(return_inverse=True)[1], 1 / copies


def _mean_squared_distance(units: Tensor, labels: Tensor) -> float:
    """Between two images with one label, pooled over labels; 0 if there are no such two."""
    counts = labels.bincount()
    sums = torch.zeros(len(counts), units.shape[1], dtype=torch.float64).index_add_(0, labels, units.double())
    scatter = units.double().square().sum() - (sums.square().sum(dim=1) / counts.clamp(min=1)).sum()
    freedom = len(units) - int(counts.count_nonzero())
    return max(0.0, 2 * float(scatter) / freedom) if freedom else 0.0


def _leaves(units: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Split `rows` in halves along the line between two of them, down to `LEAF`. Close images mostly stay together."""
    if len(rows) <= LEAF:
        yield rows
        return
    one, other = rows[torch.randperm(len(rows), generator=generator)[:2]]
    order = (units[rows] @ (units[one] - units[other])).argsort(stable=True)
    for half in rows[order].chunk(2):
        yield from _leaves(units, half, generator)


def first_of_each(groups: Tensor) -> Tensor:
    """The index of the first image of each group, for ids from 0."""
    return torch.from_numpy(np.unique(groups.numpy(), return_index=True)[1])


def whole_groups(rows: Tensor, groups: Tensor, size: int = 256) -> list[Tensor]:
    """Split `rows` into batches of about `size` that part no group, in a fixed random order of groups."""
    if not len(rows):
        return []
    ranks = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(0))[groups[rows]]
    ranks, order = ranks.sort(stable=True)
    group_starts = torch.searchsorted(ranks, ranks)
    lengths = (group_starts // size).unique_consecutive(return_counts=True)[1]
    return list(rows[order].split(lengths.tolist()))


def folds(groups: Tensor, labels: Tensor, count: int) -> Tensor:
    """A fold from 0 to `count` − 1 for each image. A group stays whole, and each class is dealt out in turn.

    `groups` are ids from 0, as `copy_groups` gives them.
    """
    group_labels = labels.new_zeros(int(groups.max()) + 1).scatter_(0, groups, labels)
    return group_labels.argsort(stable=True).argsort()[groups] % count


def _components(graph: scipy.sparse.coo_array) -> Tensor:
    """For each node, the number of its connected component."""
    return torch.from_numpy(scipy.sparse.csgraph.connected_components(graph, directed=False)[1]).long()
