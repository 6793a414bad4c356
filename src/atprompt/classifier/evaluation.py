"""How a classifier did on labelled images."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from atprompt import charts
from atprompt.formats import Sheet

SHOWN_CLASSES = 40  # in a table or a picture; past that, the worst


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Scores are in percent. Precision is None for a class never predicted, and recall for one with no image."""

    classes: list[str]
    labels: list[int]
    predictions: list[int]
    zero_shot: "Evaluation | None" = None
    summary: list[str] = field(default_factory=list)  # what was understood of the data

    def __repr__(self) -> str:
        return self.sheet().terminal()

    @property
    def accuracy(self) -> float:
        return 100 * float(np.mean(np.equal(self.labels, self.predictions)))

    @property
    def per_class(self) -> list[dict[str, Any]]:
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
        baseline = {"zero_shot_accuracy": self.zero_shot.accuracy} if self.zero_shot else {}
        return {"accuracy": self.accuracy, **baseline, "total": len(self.labels), "per_class": self.per_class}

    def _shown(self) -> list[int]:
        errors = Counter(c for pair in zip(self.labels, self.predictions) if pair[0] != pair[1] for c in pair)
        return sorted(sorted(range(len(self.classes)), key=lambda c: -errors[c])[:SHOWN_CLASSES])

    def sheet(self) -> Sheet:
        title = f"Accuracy {self.accuracy:.1f}% on {len(self.labels):,} images"
        title += f" (zero-shot CLIP: {self.zero_shot.accuracy:.1f}%)" if self.zero_shot else ""
        scores, shown = self.per_class, self._shown()
        rows = [
            [
                row["class"],
                str(row["images"]),
                *("–" if row[key] is None else f"{row[key]:.1f}" for key in ("precision", "recall")),
            ]
            for row in (scores[c] for c in shown)
        ]
        notes = (
            [f"These are the {len(shown)} most confused of {len(scores):,} classes."]
            if len(shown) < len(scores)
            else []
        )
        return Sheet(title, ["Class", "Images", "Precision", "Recall"], rows, notes)

    def draw(self, path: str | Path) -> None:
        """Save the confusion matrix as a PNG."""
        shown, pairs = self._shown(), Counter(zip(self.labels, self.predictions))
        matrix, side = np.array([[pairs[true, guess] for guess in shown] for true in shown]), 4 + len(shown) / 4
        names = [charts.plain(self.classes[c], 30) for c in shown]
        shares = matrix / matrix.sum(1, keepdims=True).clip(1)
        with charts.figure(Path(path), size=(side, side)) as (axes,):
            axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
            for row, column in zip(*matrix.nonzero()):
                colour = "white" if shares[row, column] > 0.6 else "black"
                axes.text(column, row, matrix[row, column], ha="center", va="center", color=colour, fontsize=8)
            axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
            axes.set_yticks(range(len(shown)), names)
            axes.set(xlabel="Predicted", ylabel="True", title=f"Accuracy {self.accuracy:.1f}%")
