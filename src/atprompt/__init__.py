"""Prompt learning for CLIP: `fit` a classifier to a folder of images, or `load` a trained one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from atprompt.errors import UserError

if TYPE_CHECKING:
    from atprompt.classifier.classifier import Classifier, Prediction
    from atprompt.classifier.estimator import Estimator
    from atprompt.classifier.evaluation import Evaluation
    from atprompt.classifier.fitting import fit
    from atprompt.classifier.loading import load

__version__ = "0.2.0.dev0"
__all__ = ["Classifier", "Estimator", "Evaluation", "Prediction", "UserError", "fit", "load"]

_HOMES = {
    "Classifier": "classifier",
    "Prediction": "classifier",
    "Estimator": "estimator",
    "Evaluation": "evaluation",
    "load": "loading",
    "fit": "fitting",
}


def __getattr__(name: str) -> Any:
    """Import PyTorch on first use, so that `atprompt --help` does not wait for it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'atprompt' has no attribute {name!r}")
    return getattr(import_module(f"atprompt.classifier.{_HOMES[name]}"), name)
