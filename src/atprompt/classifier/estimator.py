"""`fit` behind scikit-learn's interface."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from atprompt.classifier.fitting import fit
from atprompt.data.class_names import clean_name, is_number, name_key, some
from atprompt.errors import require
from atprompt.images.in_memory import each_image


class Estimator(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier whose samples are images, in any form that `atprompt.fit` takes.

    Labels that are text serve as class names. Other labels say nothing about the images, unless `class_names` maps
    each to a name. The other arguments are those of `atprompt.fit`.

    Attributes:
        classes_: The labels, sorted, in the order of `predict_proba`'s columns.
        classifier_: The fitted `atprompt.Classifier`.

    Example:
        >>> cross_val_score(Estimator(), images, labels)
    """

    def __init__(
        self,
        *,
        trainer: str | None = None,
        backbone: str | None = None,
        attributes: Sequence[str] | None = None,
        epochs: int | None = None,
        template: str | None = None,
        class_names: Mapping[Any, str] | Sequence[str] | None = None,
        seed: int = 1,
        precision: str = "fp16",
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.trainer = trainer
        self.backbone = backbone
        self.attributes = attributes
        self.epochs = epochs
        self.template = template
        self.class_names = class_names
        self.seed = seed
        self.precision = precision
        self.device = device
        self.settings = settings

    def fit(self, X: Any, y: Any, unlabelled: Any = None) -> Self:
        """Train on all the images `X`, with the labels `y`, and self-train on any `unlabelled` images."""
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        names = self._names(classes.tolist())
        options = {name: value for name, value in self.get_params().items() if name != "class_names"}
        labels = [names[number] for number in numbers]
        self.classifier_ = fit(_samples(X), labels, unlabelled=unlabelled, hold_out=False, **options)
        self.classes_ = classes
        columns = {name: column for column, name in enumerate(self.classifier_.classes)}
        self._columns = [columns[name] for name in names]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities (images, classes)."""
        check_is_fitted(self)
        images = _samples(X)
        logits = self.classifier_.logits(images)
        require(len(logits) == len(images), "A sample is one image, and some of these are folders.")
        return logits[:, self._columns].double().softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each image."""
        columns = self.predict_proba(X).argmax(1)
        return self.classes_[columns]

    def _names(self, labels: list[Any]) -> list[str]:
        """What the text tower reads for each label."""
        if self.class_names is not None:
            given = self.class_names if isinstance(self.class_names, Mapping) else dict(enumerate(self.class_names))
            unnamed = [str(label) for label in labels if label not in given]
            require(not unnamed, f"class_names has no name for the labels {some(unnamed)}. Add them.")
            names = [clean_name(given[label]) for label in labels]
            require(_are_distinct(names), "class_names must give each label a name of its own.")
            return names
        names = [clean_name(label) for label in labels if isinstance(label, str)]
        if len(names) == len(labels) and _are_distinct(names) and not all(map(is_number, names)):
            return names
        return [f"class {number}" for number in range(len(labels))]


def _are_distinct(names: list[str]) -> bool:
    return len(set(map(name_key, names)) - {""}) == len(names)


def _samples(X: Any) -> list[Any]:
    """The first axis counts images, even where three dimensions could be one image in colour."""
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OSUT":
        X = column_or_1d(X)
    return list(X if getattr(X, "ndim", 0) == 3 or isinstance(X, np.ndarray) else each_image(X))
