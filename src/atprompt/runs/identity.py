"""What makes a run this run, and how one differs from another."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from atprompt.config.shared import IF_CHANGED

OWN_MODEL = "trained here"  # as the input "model" of a run that loaded none
# Settings that change neither the weights nor the results.
INCIDENTAL = {
    "OUTPUT_DIR",
    "RESUME",
    "USE_CUDA",
    "VERBOSE",
    "DATASET.ROOT",
    "DATASET.IMAGE_ROOT",
    "DATASET.TITLE",
    "DATALOADER.NUM_WORKERS",
    "TRAIN.PRINT_FREQ",
    "TRAIN.CHECKPOINT_FREQ",
    IF_CHANGED,
}


@dataclass(frozen=True)
class Identity:
    """A fingerprint that an earlier version did not record is not compared, so that version's runs stay valid."""

    settings: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)  # fingerprints of the weights, the code and the training data
    test: dict[str, str] = field(default_factory=dict)  # fingerprints of the test images, as results.json has them
    idle: Collection[str] = ()  # the settings that have no effect on this run
    former: dict[str, Any] = field(default_factory=dict)  # stands in for the settings that an earlier version lacked


def differences(old: dict[str, Any], new: dict[str, Any], idle: Collection[str] = ()) -> list[str]:
    """Between two runs' settings, in words."""
    keys = [key for key in new if key in old and key not in INCIDENTAL and key not in idle and old[key] != new[key]]
    return [f"{key} is {old[key]!r} there and {new[key]!r} here" for key in keys]


def changed(old: dict[str, Any], new: dict[str, str]) -> list[str]:
    """The names of the fingerprints that differ."""
    return [name for name, fingerprint in new.items() if old.get(name, fingerprint) != fingerprint]
