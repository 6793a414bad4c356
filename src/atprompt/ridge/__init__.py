"""A closed-form classifier on frozen features, which says how sure it is. docs/head.md describes the method.

It works on tensors alone: the caller encodes the images, and scores them against the class names for the prior.
"""

from atprompt.ridge.fitting import Fit, copy_groups, fit
from atprompt.ridge.groups import folds
from atprompt.ridge.head import Head
from atprompt.ridge.inputs import DEPTHS, Features, Prior
from atprompt.ridge.trust import (
    CANDIDATES,
    LEFT_OUT_DESIGN_EFFECT,
    CrossValidation,
    Estimate,
    estimate,
    worth_labelling,
)

__all__ = [
    "CANDIDATES",
    "DEPTHS",
    "LEFT_OUT_DESIGN_EFFECT",
    "CrossValidation",
    "Estimate",
    "Features",
    "Fit",
    "Head",
    "Prior",
    "copy_groups",
    "estimate",
    "fit",
    "folds",
    "worth_labelling",
]
