"""Labelled images, and CoOp's ways of choosing among them."""

import os
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

VALIDATION_SHOTS = 4
LITTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")


class Item(NamedTuple):
    """Has the attributes of Dassl's `Datum`."""

    impath: str
    label: int
    classname: str
    domain: int = 0


class Splits(NamedTuple):
    train: list[Item]
    val: list[Item]
    test: list[Item]


def sample[T](group: Sequence[T], shots: int, rng: random.Random) -> list[T]:
    """A group smaller than `shots` is kept whole, and does not advance the generator."""
    return rng.sample(group, shots) if len(group) >= shots else list(group)


def by_label(items: Iterable[Item]) -> dict[int, list[Item]]:
    """Groups in order of first appearance, which is the order that CoOp draws in."""
    groups: dict[int, list[Item]] = {}
    for item in items:
        groups.setdefault(item.label, []).append(item)
    return groups


def draw_shots(splits: Splits, shots: int, seed: int) -> Splits:
    """One generator draws from every class of train, then of val. Test is never sampled."""
    rng = random.Random(seed if seed >= 0 else None)
    train, val = (
        [item for group in by_label(items).values() for item in sample(group, count, rng)]
        for items, count in [(splits.train, shots), (splits.val, min(shots, VALIDATION_SHOTS))]
    )
    return Splits(train, val, splits.test)


def subsample(splits: Splits, classes: str) -> Splits:
    """Keep the first half of the labels ("base"), the rest ("new") or "all", and number them from 0."""
    if classes == "all":
        return splits
    labels = sorted({item.label for item in splits.train})
    half = (len(labels) + 1) // 2
    renumbered = {label: new for new, label in enumerate(labels[:half] if classes == "base" else labels[half:])}
    return Splits(
        *(
            [item._replace(label=renumbered[item.label]) for item in split if item.label in renumbered]
            for split in splits
        )
    )


def visible(folder: Path) -> list[str]:
    """A folder's names in sorted order, without those that operating systems and notebooks leave behind."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in LITTER)
