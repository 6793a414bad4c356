"""Decide which of users' images train and which test, so that no image, nor a copy of it, does both."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import xxhash

from atprompt.data.class_names import is_number, some
from atprompt.data.copies import Survey, copy_groups, digests, survey
from atprompt.data.items import Item, Splits, by_label
from atprompt.data.labelled import LabelledImages, counted
from atprompt.errors import require
from atprompt.images.contents import shared_range

HELD_OUT = 5  # without a test split, one image in this many becomes one


def for_training(data: LabelledImages, hold_out: bool = True, shots: int = -1) -> LabelledImages:
    """The data with a test split that shares no image with the others, and with the training images' pixel range.

    Args:
        data: As `read_labelled` gives it.
        hold_out: Whether data with neither a test nor a validation split gives up a fifth to make one.
        shots: The images a class that will be drawn for training. It is only remarked on.
    """
    train, val, test = data.splits
    untrained = sorted({item.classname for item in val + test} - {item.classname for item in train})
    require(
        not untrained, f"{data.path} has no training image of {some(untrained)}. Add some, or remove those classes."
    )
    found = survey(item.impath for item in train + val + test)
    remarks = list(_remarks_on_copies(train, found))
    if val and not test:
        val, test = [], val
        remarks.insert(0, "The validation split is the test.")
    if test:
        sizes = len(val), len(test)
        test = _without(test, _digests(train, found), found)
        require(test, f"Every test image of {data.path} copies a training image. Give other test images, or none.")
        val = _without(val, _digests(train + test, found), found)
        remarks += _left_out(sizes[1] - len(test), "test image", "copying a training image")
        remarks += _left_out(sizes[0] - len(val), "validation image", "copying a training or test image")
    elif hold_out:
        train, test = hold_out_fifth(train, found)
        remarks[:0] = ["A fifth of each class is held out as the test."] if test else []
    if shots > 0:
        drawn = sum(min(len(group), shots) for group in by_label(train).values())
        remarks.append(f"Training draws up to {shots:,} a class, {drawn:,} in all.")
    pixel_range = shared_range(found[item.impath] for item in train)
    if pixel_range:
        remarks.append(f"Deep greyscale is read with {pixel_range[0]:.5g} as black and {pixel_range[1]:.5g} as white.")
    if all(map(is_number, data.classes)):
        remarks.append("Numbers mean nothing to the text tower: name the classes with --class-names FILE.")
    return replace(data, splits=Splits(train, val, test), remarks=tuple(remarks), pixel_range=pixel_range)


def for_evaluation(data: LabelledImages, trained_on: set[str] | None) -> LabelledImages:
    """The data with one split, `test`: its test images, else its validation images, else all; less those trained on.

    `trained_on` are the digests of a model's training images. Where they are unknown, the data's own stand in.
    """
    train, val, test = data.splits
    tested = test or val or train
    remarks = [f"Only the {'test' if test else 'validation'} split is scored."] if train and (test or val) else []
    if trained_on is None:
        remarks.append("The model does not record its training images, so check that none is among these.")
        trained_on = _digests(train, survey(item.impath for item in train)) if test or val else set()
    kept = _without(tested, trained_on, survey(item.impath for item in tested)) if trained_on else tested
    require(kept, f"Every image to be scored in {data.path} is a training image, or a copy of one. Give other images.")
    remarks += _left_out(len(tested) - len(kept), "image", "being a training image or a copy of one")
    return replace(data, splits=Splits([], [], kept), remarks=tuple(remarks))


def hold_out_fifth(items: list[Item], found: Survey) -> tuple[list[Item], list[Item]]:
    """Training and test images: the same for every seed, wherever the data lies.

    Copies count as one image and stay together. An image that is in several classes trains, and so does a whole class
    of under five images.
    """
    groups = dict(zip(items, copy_groups([item.impath for item in items], found)))
    disputed = _disputed(groups)
    train, test = [], []
    for members in by_label(items).values():
        members.sort(key=lambda item: xxhash.xxh3_64_intdigest(os.fsencode(os.path.basename(item.impath))))
        distinct = list(dict.fromkeys(groups[item] for item in members if groups[item] not in disputed))
        held = set(distinct[: len(distinct) // HELD_OUT])
        test += [item for item in members if groups[item] in held]
        train += [item for item in members if groups[item] not in held]
    return train, test


def _disputed(groups: dict[Item, int]) -> set[int]:
    """The groups of copies that have more than one label."""
    labels = Counter(group for group, _ in {(group, item.label) for item, group in groups.items()})
    return {group for group, count in labels.items() if count > 1}


def _remarks_on_copies(items: list[Item], found: Survey) -> Iterator[str]:
    groups = dict(zip(items, copy_groups([item.impath for item in items], found)))
    copies, disputed = len(items) - len(set(groups.values())), _disputed(groups)
    if copies:
        yield f"Copies of another image, which stay on its side of any split: {copies:,}."
    if disputed:
        example = items[min(disputed)].impath
        yield f"Images that are in more than one class: {len(disputed):,}, such as {example}."


def _digests(items: list[Item], found: Survey) -> set[str]:
    return {digest for item in items for digest in digests(found[item.impath])}


def _without(items: list[Item], taken: set[str], found: Survey) -> list[Item]:
    return [item for item in items if taken.isdisjoint(digests(found[item.impath]))]


def _left_out(count: int, noun: str, reason: str) -> list[str]:
    return [f"Left out for {reason}: {counted(count, noun)}."] if count else []
