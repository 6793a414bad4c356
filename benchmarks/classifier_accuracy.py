"""Measure `fit`'s default on real tasks, through the commands, beside logistic regression.

    python benchmarks/classifier_accuracy.py --task pets benchmarks/tasks/pets.csv CasCAM/ --task ...

real_tasks.py says what a task is. Each smaller draw is taken from its 16 training images a class. Every fit's figures
go to benchmarks/results/classifier.json, from which publish_accuracy.py makes the tables.
"""

import random
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from hardware import machine
from pages import RESULTS
from real_tasks import draw, parse, write_table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import atprompt
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.cli import main as command
from atprompt.console import silenced
from atprompt.data.items import by_label
from atprompt.engine.method import unit
from atprompt.files import read_json, write_json
from atprompt.images.features import FrozenEncoder
from atprompt.images.views import ImageSet

DRAWS = {1: [1, 2, 3], 4: [1, 2, 3], 16: [1]}  # the seeds, by shots
PEER = "DINOv2-B"
FOREIGN = 100  # test images of each other task, for the unknown test and as junk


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

    model = LogisticRegression(alpha=0.01, max_iter=1000)
    if shots >= 4:
        model = GridSearchCV(model, {"alpha": [1, 0.1, 0.01, 0.001]}, cv=4)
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
    (tasks, output), rows = parse(words, __doc__, RESULTS / "classifier.json"), []
    with TemporaryDirectory() as work:
        for task in tasks:
            for row in measure(Path(work), task, [other for other in tasks if other is not task]):
                rows.append({key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()})
                print(rows[-1])
                write_json(output, {"machine": machine(), "rows": rows})


if __name__ == "__main__":
    main()
