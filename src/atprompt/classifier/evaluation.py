"""How a classifier did on labelled images."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from atprompt import charts, ridge
from atprompt.classifier import report
from atprompt.engine.evaluation import Verdicts
from atprompt.formats import NONE, Sheet
from atprompt.images.reading import PixelRange

SHOWN_CLASSES = 40  # in a table or a picture; past that, the worst
CALIBRATION_BINS = 15


class Mistake(NamedTuple):
    """An image whose label and prediction differ."""

    path: str
    label: str
    prediction: str
    probability: float  # of the prediction


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Scores are in percent. The lists from `labels` to `unknown` have an entry for each image.

    Attributes:
        classes: The names that `labels` and `predictions` index.
        paths: Each image's file. One that was given in memory is named by its place, as in "image 3".
        confidences: The probability of each prediction, from 0 to 1.
        unknown: Whether the image lies far from all training images. It still counts by its prediction. Empty after
            cross-validation, which does not test that.
        zero_shot: The same images, classified by the backbone from the class names alone.
        summary: What was understood of the data.
        groups: Only after cross-validation: ids of near-copies, which were left out together and count as one image.
        mislabelled: Only from `fit`: training images whose label is probably wrong, the most suspect first.
    """

    classes: list[str]
    labels: list[int]
    predictions: list[int]
    paths: list[str] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    unknown: list[bool] = field(default_factory=list)
    zero_shot: Evaluation | None = None
    summary: list[str] = field(default_factory=list)
    groups: list[int] | None = None
    mislabelled: list[Mistake] = field(default_factory=list)
    pixel_range: PixelRange | None = None  # with which thumbnails show deep greyscale
    thumbnails: dict[str, str] = field(default_factory=dict)  # of the images that have no file

    @classmethod
    def of(cls, verdicts: Verdicts, classes: Sequence[str], paths: list[str]) -> Self:
        """From the engine's evaluation of the images at `paths`."""
        names, labels = list(classes), verdicts.labels.tolist()
        zero_shot = None if verdicts.zero_shot is None else cls(names, labels, verdicts.zero_shot.tolist(), paths)
        confidences, unknown = verdicts.confidences.tolist(), verdicts.unknown.tolist()
        return cls(names, labels, verdicts.predictions.tolist(), paths, confidences, unknown, zero_shot)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With other names for temporary files. Their thumbnails are made now, while the files exist."""
        if not names:
            return self
        shown = {each.path for listed in (self.mistakes, self.mislabelled) for each in listed[: report.THUMBNAILS]}
        thumbnails = {names[path]: report.thumbnail(path, self.pixel_range) for path in shown if path in names}
        paths = [names.get(path, path) for path in self.paths]
        mislabelled = [each._replace(path=names.get(each.path, each.path)) for each in self.mislabelled]
        zero_shot = self.zero_shot and replace(self.zero_shot, paths=paths)
        return replace(self, paths=paths, mislabelled=mislabelled, zero_shot=zero_shot, thumbnails=thumbnails)

    # Scores

    @property
    def cross_validated(self) -> bool:
        """Whether these are training images, each scored by a model that was fitted without it."""
        return self.groups is not None

    @cached_property
    def _correct(self) -> np.ndarray:
        return np.equal(self.labels, self.predictions)

    @cached_property
    def _estimate(self) -> ridge.Estimate:
        correct = torch.from_numpy(self._correct)
        if self.groups is None:
            estimate = ridge.estimate(correct)
        else:
            estimate = ridge.estimate(correct, torch.tensor(self.groups), ridge.LEFT_OUT_DESIGN_EFFECT)
        assert estimate
        return estimate

    @property
    def accuracy(self) -> float:
        """The share of images whose likeliest class is their label."""
        return 100 * self._estimate.accuracy

    @property
    def interval(self) -> tuple[float, float]:
        """The accuracy's 95% interval: Wilson's, and after cross-validation at twice the variance."""
        return 100 * self._estimate.low, 100 * self._estimate.high

    @property
    def calibration_error(self) -> float | None:
        """The expected gap between confidence and accuracy, over 15 equally wide bins of confidence."""
        if not self.confidences:
            return None
        confidences = np.array(self.confidences)
        gaps, _ = np.histogram(confidences, CALIBRATION_BINS, (0, 1), weights=confidences - self._correct)
        return 100 * float(np.abs(gaps).sum()) / len(confidences)

    @property
    def unknown_share(self) -> float | None:
        """The share of images that are marked unknown, or None for a model that marks none."""
        return 100 * float(np.mean(self.unknown)) if self.unknown else None

    @cached_property
    def mistakes(self) -> list[Mistake]:
        """The images that were classified wrongly, the most confident first."""
        rows = zip(self.paths, self.labels, self.predictions, self.confidences or [float("nan")] * len(self.paths))
        wrong = [
            Mistake(path, self.classes[label], self.classes[prediction], confidence)
            for path, label, prediction, confidence in rows
            if label != prediction
        ]
        return sorted(wrong, key=lambda mistake: -mistake.probability)

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """Precision is None for a class never predicted, and recall for one with no image."""
        images, predicted = Counter(self.labels), Counter(self.predictions)
        correct = Counter(label for label, guess in zip(self.labels, self.predictions) if label == guess)
        return [
            {
                "class": name,
                "images": images[c],
                "precision": 100 * correct[c] / predicted[c] if predicted[c] else None,
                "recall": 100 * correct[c] / images[c] if images[c] else None,
            }
            for c, name in enumerate(self.classes)
        ]

    def to_json(self) -> dict[str, Any]:
        """The scores, without any path."""
        baseline = {"zero_shot_accuracy": self.zero_shot.accuracy} if self.zero_shot else {}
        return {
            "accuracy": self.accuracy,
            "interval": list(self.interval),
            "cross_validated": self.cross_validated,
            **baseline,
            "calibration_error": self.calibration_error,
            "unknown_share": self.unknown_share,
            "total": len(self.labels),
            "per_class": self.per_class,
        }

    # Showing them

    def __repr__(self) -> str:
        return self.sheet().terminal()

    def _repr_html_(self) -> str:
        return report.render(self, whole_page=False)

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page. It replaces an earlier report, and no other file."""
        report.write_report(self, Path(path).expanduser())

    def _shown(self) -> list[int]:
        errors = Counter(c for pair in zip(self.labels, self.predictions) if pair[0] != pair[1] for c in pair)
        return sorted(sorted(range(len(self.classes)), key=lambda c: -errors[c])[:SHOWN_CLASSES])

    def confusion(self) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The classes shown; their counts (true, predicted); and each count's share of its true class's images."""
        shown, pairs, sizes = self._shown(), Counter(zip(self.labels, self.predictions)), Counter(self.labels)
        counts = np.array([[pairs[true, guess] for guess in shown] for true in shown])
        shares = counts / np.array([[max(sizes[true], 1)] for true in shown])
        return [self.classes[c] for c in shown], counts, shares

    def sheet(self) -> Sheet:
        low, high = self.interval
        kind = "Cross-validated accuracy" if self.cross_validated else "Accuracy"
        beside = f"; zero-shot: {self.zero_shot.accuracy:.1f}%" if self.zero_shot else ""
        title = (
            f"{kind} {self.accuracy:.1f}% on {len(self.labels):,} images (95% interval {low:.1f} to {high:.1f}{beside})"
        )
        scores, shown = self.per_class, self._shown()
        rows = [
            [row["class"], str(row["images"]), _percent(row["precision"]), _percent(row["recall"])]
            for row in (scores[c] for c in shown)
        ]
        notes = []
        if len(shown) < len(scores):
            notes.append(f"These are the {len(shown)} most confused of {len(scores):,} classes.")
        if any(self.unknown):
            notes.append(f"Unknown, as unlike all training images: {sum(self.unknown):,}. They count as predicted.")
        if self.mislabelled:
            notes.append(f"Training images that are probably mislabelled: {len(self.mislabelled):,}.")
        return Sheet(title, ["Class", "Images", "Precision", "Recall"], rows, notes)

    def draw(self, path: str | Path) -> None:
        """Save the confusion matrix as a PNG."""
        classes, counts, shares = self.confusion()
        names, side = [charts.plain(name, 30) for name in classes], 4 + len(classes) / 4
        with charts.figure(Path(path).expanduser(), size=(side, side)) as (axes,):
            axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            for row, column in zip(*counts.nonzero()):
                colour = "white" if shares[row, column] > 0.6 else "black"
                axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, fontsize=8)
            axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(names)), names)
            axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {self.accuracy:.1f}%")


def _percent(value: float | None) -> str:
    return NONE if value is None else f"{value:.1f}"
