"""For CoOp forks. Import this after the fork's own trainers and datasets, and call `extend_cfg` after its own."""

from atprompt import registry
from atprompt.config.keys import extend_cfg

__all__ = ["extend_cfg"]

registry.trainers()
registry.datasets()
