"""The linear probe of CLIP and CoOp (Zhou et al., 2022): logistic regression on frozen, un-normalised features."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.config.options import Option
from atprompt.console import progress, say
from atprompt.data.class_names import match_names
from atprompt.engine.feed import Feed
from atprompt.engine.method import PRECISION_KEYS, Method, Scorer
from atprompt.engine.trainer import Trainer
from atprompt.errors import UserError, require
from atprompt.prompts.layout import Layout

EXPONENTS = [6, 4, 2, 0, -2, -4, -6]  # of ten, for the first values of C that are tried
BISECTIONS = 8


class Examples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def only(self, chosen: np.ndarray) -> Examples:
        return Examples(self.features[chosen], self.labels[chosen])


def regress(examples: Examples, c: float) -> tuple[np.ndarray, np.ndarray]:
    """The weight (classes, features) and bias (classes,) that minimise C·ΣCE + ½‖W‖²."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    is_binary = examples.labels.max() == 1  # scikit-learn then fits one row, the difference of our two
    penalty = 1 / (2 * c if is_binary else c)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the limit is part of the method
        fitted = LogisticRegression(alpha=penalty, max_iter=1000).fit(*examples)
    weight, bias = fitted.coef_, fitted.intercept_
    return (np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2) if is_binary else (weight, bias)


def search(accuracy: Callable[[float], float]) -> float:
    """The exponent of C: the first best of a coarse grid, refined by moving the worse end of a range to its middle."""
    peak = max(EXPONENTS, key=accuracy)
    low, high = peak - 1.0, peak + 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if accuracy(high) > accuracy(low):
            winner, low = high, middle
        else:
            winner, high = low, middle
    return winner


def held_out(labels: np.ndarray) -> np.ndarray:
    """Which training images stand in for validation images: a quarter of each class, leaving it at least one."""
    chosen = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        chosen[rows[1::4]] = True
    return chosen


class Probe(Method):
    keys = {
        "LINEARPROBE": {
            "C": Option(0.0, "the inverse strength of the penalty; 0 searches for it", at_least=0),
            **PRECISION_KEYS,
        }
    }

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        return []

    def build(self) -> None:
        self.weight = nn.Parameter(torch.zeros(len(self.classes), self.clip.features))
        self.bias = nn.Parameter(torch.zeros(len(self.classes)))

    def scorer(self, classes: Sequence[str]) -> Scorer:
        rows = match_names(classes, self.classes)
        if None in rows:
            raise UserError(
                f"A linear probe reads no class names, so it cannot score {classes[rows.index(None)]!r}, which it was "
                "not trained on. Train it on all classes, or use Blend."
            )
        weight, bias = self.weight[torch.tensor(rows)], self.bias[torch.tensor(rows)]
        return lambda images: F.linear(images, weight, bias)

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        raise UserError("A linear probe reads un-normalised features, so it has no plain weights. Export ONNX.")


class LinearProbe(Trainer):
    method = Probe
    model: Probe
    takes_steps = False
    draws_own_views = True
    c: float | None = None  # once fitted

    @classmethod
    def unread_keys(cls) -> tuple[str, ...]:
        return (*super().unread_keys(), "INPUT.RRCROP_SCALE")

    @property
    def uses_val(self) -> bool:
        return not self.model.options.C and "val" in self.feeds

    def prepare(self) -> None:
        require(self.num_classes > 1, "A linear probe needs training images of two classes or more.")

    def examples(self, feed: Feed) -> Examples:
        """Under the test transform."""
        chunks = []
        with progress("Encoding", len(feed), unit="image") as bar:
            for views in feed.centred():
                chunks.append(self.model.encode_views(views).cpu())
                bar.update(len(views))
        return Examples(torch.cat(chunks).double().numpy(), feed.labels)

    def choose_c(self, train: Examples) -> float:
        if self.uses_val:
            validation = self.examples(self.feeds["val"])
        else:
            chosen = held_out(train.labels)
            if not chosen.any():
                say("With one image a class and no validation images, C cannot be searched for")
                return 1.0
            say("There are no validation images, so a quarter of the training images choose C")
            train, validation = train.only(~chosen), train.only(chosen)

        @cache
        def accuracy(exponent: float) -> float:
            weight, bias = regress(train, 10.0**exponent)
            return float(np.mean((validation.features @ weight.T + bias).argmax(1) == validation.labels))

        return 10.0 ** search(accuracy)

    def finish_model(self) -> None:
        train = self.examples(self.feeds["train"])
        self.c = self.model.options.C or self.choose_c(train)
        say(f"C: {self.c:.3g}")
        weight, bias = regress(train, self.c)
        self.model.load_state_dict({"weight": torch.from_numpy(weight), "bias": torch.from_numpy(bias)})

    def report(self) -> dict[str, Any]:
        return super().report() | ({"C": self.c} if self.c else {})
