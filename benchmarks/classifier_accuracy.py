"""Measure `fit`'s default on real tasks, through the commands, beside logistic regression.

    python benchmarks/classifier_accuracy.py --task pets benchmarks/tasks/pets.csv CasCAM/ --task ...

A task is a name, a table with a train and a test split, and the folder of its images. Up to 16 training images a class
are drawn once, and each smaller draw is taken from those. Of over 1,200 test images, each class's first are taken, 600
in all. Every fit's figures go to benchmarks/results/classifier.json, from which publish_accuracy.py makes the tables.
"""

import argparse
import csv
import random
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from run import machine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import atprompt
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.cli import main as command
from atprompt.console import silenced
from atprompt.data.items import by_label, sample
from atprompt.data.labelled import read_labelled
from atprompt.data.rows import ReadOptions
from atprompt.engine.method import unit
from atprompt.files import read_json, write_json
from atprompt.images.features import FrozenEncoder
from atprompt.images.views import ImageSet

DRAWS = {1: [1, 2, 3], 4: [1, 2, 3], 16: [1]}  # the seeds, by shots
PEER = "DINOv2-B"
FOREIGN = 100  # test images of each other task, for the unknown test and as junk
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


def fit(work, train, pile=()):
    """The classifier that `atprompt fit` makes, and its results.json."""
    with silenced(), suppress(SystemExit):
        command(["fit", str(write_table(work / "train.csv", train, pile)), "-o", str(work / "model")])
    results = read_json(work / "model/results.json")
    classifier = atprompt.load(work / "model")
    shutil.rmtree(work / "model")
    return classifier, results


def piles(task, foreign):
    """Unlabelled test images: all of them, and three piles that could mislead."""
    classes = list(by_label(task.test).values())
    random.Random(0).shuffle(classes)
    shares = np.geomspace(1, 0.05, len(classes))
    return {
        "whole": task.test,
        "unbalanced": [item for group, share in zip(classes, shares) for item in group[: round(share * len(group))]],
        "lacking classes": [item for group in classes[: max(2, len(classes) // 3)] for item in group],
        "with junk": task.test[::2] + foreign,
    }


def peer_features(classifier, task):
    """By peer and then by path, the normalised final features of all the task's images."""
    model, paths = classifier.model, [item.impath for item in task.train + task.test]
    dino = load_backbone(PEER, pick_device())
    encoders = {
        "SigLIP 2": lambda views: model.plain_features(model.encode_views(views)),
        "DINOv2-B": FrozenEncoder(dino, dino.preprocess).by_image,
    }
    views = ImageSet(paths, dino.device, classifier.read_image).centred()
    rows = {name: torch.cat([unit(encode(part)) for part in views.split(64)]) for name, encode in encoders.items()}
    return {name: dict(zip(paths, features.cpu().numpy())) for name, features in rows.items()}


def logistic_accuracy(features, train, test, shots):
    """With the penalty chosen by cross-validation, where there are images enough."""

    def examples(items):
        return np.stack([features[item.impath] for item in items]), [item.label for item in items]

    model = LogisticRegression(C=100, max_iter=1000)
    if shots >= 4:
        model = GridSearchCV(model, {"C": [1, 10, 100, 1000]}, cv=4)
    return 100 * model.fit(*examples(train)).score(*examples(test))


def measure(work, task, others):
    """A row for each draw."""
    foreign = [item for other in others for item in other.test[:: max(1, len(other.test) // FOREIGN)][:FOREIGN]]
    test = write_table(work / "test.csv", task.test)
    strangers = write_table(work / "foreign.csv", [item._replace(classname=task.test[0].classname) for item in foreign])
    features = {}
    for shots, seed in ((shots, seed) for shots, seeds in DRAWS.items() for seed in seeds):
        train = draw(task.train, shots, seed)
        classifier, results = fit(work, train)
        features = features or peer_features(classifier, task)
        scores = classifier.evaluate(test)
        row = {"task": task.name, "shots": shots, "seed": seed, "fit": scores.accuracy}
        row["zero-shot"] = scores.zero_shot.accuracy
        row |= {
            f"logistic on {name}": logistic_accuracy(own, train, task.test, shots) for name, own in features.items()
        }
        row |= {"calibration error": scores.calibration_error, "own unknown": scores.unknown_share}
        if foreign:
            row["others unknown"] = classifier.evaluate(strangers).unknown_share
        if results["accuracy"] is not None:
            low, high = results["interval"]
            row |= {"estimate": results["accuracy"], "interval holds": 100.0 * (low <= scores.accuracy <= high)}
        for name, pile in piles(task, foreign).items():
            if seed == 1 or name == "whole":
                row[f"gain, pile {name}"] = fit(work, train, pile)[0].evaluate(test).accuracy - scores.accuracy
        yield row


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", nargs=3, action="append", required=True, metavar=("NAME", "TABLE", "IMAGES"))
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parent / "results/classifier.json")
    options = parser.parse_args(words)
    tasks, rows = [read_task(*words) for words in options.task], []
    with TemporaryDirectory() as work:
        for task in tasks:
            for row in measure(Path(work), task, [other for other in tasks if other is not task]):
                rows.append({key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()})
                print(rows[-1])
                write_json(options.output, {"machine": machine(cpu_time=False), "rows": rows})


if __name__ == "__main__":
    main()
