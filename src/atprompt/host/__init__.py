"""The seam to Dassl, and the only place that imports it. Without Dassl, a small built-in host has the same names."""

import logging
import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from atprompt.errors import UserError, one_of

__all__ = [
    "DATASET_REGISTRY",
    "DESCRIPTION",
    "IS_DASSL",
    "TRAINER_REGISTRY",
    "DataManager",
    "DatasetBase",
    "TrainerX",
    "get_cfg_default",
]


def _choose() -> tuple[bool, str]:
    """Whether to run on Dassl, and the line that tells the user."""
    wanted = one_of("ATPROMPT_HOST", os.environ.get("ATPROMPT_HOST") or "auto", ["auto", "dassl", "builtin"])
    if wanted == "builtin" or (wanted == "auto" and not find_spec("dassl")):
        return False, "builtin"
    level = logging.root.manager.disable  # importing Dassl silences all logging
    try:
        return True, f"dassl ({os.path.dirname(import_module('dassl.engine').__path__[0])})"
    except ImportError as error:
        if wanted == "dassl":
            raise UserError(
                f"ATPROMPT_HOST is dassl, but it does not import: {error}. Put a Dassl.pytorch checkout on "
                "PYTHONPATH, then run: pip install --no-deps wilds==1.2.2"
            ) from error
        return False, f"builtin (Dassl is present but does not import: {error})"
    finally:
        logging.disable(level)


IS_DASSL, DESCRIPTION = _choose()

if IS_DASSL and not TYPE_CHECKING:
    from dassl.config import get_cfg_default
    from dassl.data import DataManager
    from dassl.data.datasets import DATASET_REGISTRY, DatasetBase
    from dassl.engine import TRAINER_REGISTRY, TrainerX
else:
    from atprompt.host.builtin import (
        DATASET_REGISTRY,
        TRAINER_REGISTRY,
        DataManager,
        DatasetBase,
        TrainerX,
        get_cfg_default,
    )
