"""For CoOp forks. Import this after the fork's own trainers and datasets, and call `extend_cfg` after its own."""

from atprompt.data.dataset import DATASETS
from atprompt.engine.configure import extend_cfg
from atprompt.engine.declaration import TRAINERS

__all__ = ["extend_cfg"]

TRAINERS.discover()
DATASETS.discover()
