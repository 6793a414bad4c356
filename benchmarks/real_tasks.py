"""The real few-shot tasks that the classifier's accuracy is measured on.

A task is a name, a table with a train and a test split, and the folder of its images. Up to 16 training images a class
are drawn once. Of over 1,200 test images, each class's first are taken, 600 in all.
"""

import argparse
import csv
import random
from pathlib import Path
from typing import NamedTuple

from atprompt.data.items import by_label, sample
from atprompt.data.labelled import read_labelled
from atprompt.data.rows import ReadOptions

MOST_SHOTS, MOST_TESTED = 16, 600


class Task(NamedTuple):
    name: str
    train: list
    test: list


def draw(items, shots, seed):
    rng = random.Random(seed)
    return [item for group in by_label(items).values() for item in sample(group, shots, rng)]


def read_task(name, data, root):
    splits = read_labelled(Path(data), ReadOptions(image_root=root)).splits
    classes = by_label(splits.test)
    test = splits.test
    if len(test) > 2 * MOST_TESTED:
        test = [item for group in classes.values() for item in group[: MOST_TESTED // len(classes)]]
    return Task(name, draw(splits.train, MOST_SHOTS, 0), test)


def write_table(path, items, unlabelled=()):
    rows = [(item.impath, item.classname) for item in items] + [(item.impath, "") for item in unlabelled]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def parse(words, description, output):
    """The tasks that a command line names, and the file for its results."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", nargs=3, action="append", required=True, metavar=("NAME", "TABLE", "IMAGES"))
    parser.add_argument("-o", "--output", type=Path, default=output)
    options = parser.parse_args(words)
    return [read_task(*task) for task in options.task], options.output
