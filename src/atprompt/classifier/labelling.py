"""Which images are most worth labelling next, among any number of them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from atprompt import ridge
from atprompt.data.joining import TO_LABEL_HEADER
from atprompt.errors import require
from atprompt.formats import csv_line
from atprompt.images.contents import file_digest
from atprompt.images.in_memory import is_path

if TYPE_CHECKING:
    from atprompt.classifier.classifier import Prediction


class Candidate(NamedTuple):
    prediction: Prediction
    margin: float  # between its two highest probabilities
    embedding: Tensor


class Shortlist:
    """Is shown predictions, and keeps only the few thousand least certain. From those it chooses `count`.

    It never chooses a file among `labelled`, which are a classifier's `training_digests`.
    """

    def __init__(self, count: int, labelled: set[str] | None = None) -> None:
        require(0 < count <= ridge.CANDIDATES, f"Ask for 1 to {ridge.CANDIDATES:,} images to label, not {count:,}.")
        self.count, self.labelled = count, labelled
        self.candidates: list[Candidate] = []

    def add(self, predictions: list[Prediction], probabilities: Tensor, embeddings: Tensor) -> None:
        """Consider a batch, with its `probabilities` (images, classes) and unit `embeddings` (images, width)."""
        best = probabilities.topk(min(2, probabilities.shape[1])).values
        margins = best[:, 0] - best[:, 1:].sum(1)
        rows = [row.clone() for row in embeddings]  # a view would keep its whole batch alive
        self.candidates += map(Candidate, predictions, margins.tolist(), rows)
        if len(self.candidates) > 2 * ridge.CANDIDATES:
            self.candidates.sort(key=lambda each: (each.prediction.unknown, each.margin))
            del self.candidates[ridge.CANDIDATES :]

    def chosen(self) -> list[Prediction]:
        """The most worth labelling first."""
        candidates = [each for each in self.candidates if not self._is_labelled(each.prediction.image)]
        if not candidates:
            return []
        predictions, margins, embeddings = zip(*candidates)
        unknown = torch.tensor([prediction.unknown for prediction in predictions])
        order = ridge.worth_labelling(torch.tensor(margins), unknown, torch.stack(embeddings), self.count)
        return [predictions[place] for place in order.tolist()]

    def _is_labelled(self, image: Any) -> bool:
        if not (self.labelled and is_path(image) and os.path.isfile(image)):
            return False
        return f"{file_digest(os.fspath(image)):016x}" in self.labelled

    def write(self, path: Path) -> None:
        """A new CSV file of the chosen files, which `fit` reads once its column `label` is filled in."""
        lines = [csv_line(TO_LABEL_HEADER)]
        for each in self.chosen():
            probability = round(each.probabilities[each.label], 4)
            lines.append(csv_line([str(Path(each.image).absolute()), "", each.label, probability, each.unknown]))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8-sig", errors="backslashreplace") as file:  # Excel needs the mark
            file.writelines(lines)
