"""Open a saved model, whether we wrote it or a release did."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from atprompt.engine.declaration import TRAINERS
from atprompt.errors import require
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder

# Reads another program's checkpoint, given its file or folder, the epoch, and the settings that the caller knows.
# `atprompt.releases`, which lies above the engine, adds the one for the authors' files.
foreign_readers: list[Callable[[Path, int | None, dict[str, Any]], Checkpoint]] = []


def open_checkpoint(path: Path, epoch: int | None = None, known: dict[str, Any] | None = None) -> Checkpoint:
    """The final model, or that of `epoch`, from a file or folder of ours or of a release.

    `known` supplies settings that a release's file omits.
    """
    require(path.exists(), f"There is no model at {path}. Train one there first, or correct the path.")
    folder = RunFolder(path)
    if path.is_dir() and (folder.record.is_file() or folder.model.is_file()):
        path = folder.epoch(epoch) if epoch is not None and folder.epoch(epoch).is_file() else folder.model
        require(path.is_file(), f"{folder.path} holds no trained model. Rerun its training command to finish it.")
    if path.suffix != ".safetensors":
        TRAINERS.discover()  # which brings in the releases
        return foreign_readers[0](path, epoch, known or {})
    checkpoint = Checkpoint.read(path)
    require(
        epoch in (None, checkpoint.epoch),
        f"{path} is from epoch {checkpoint.epoch}, and epoch {epoch} was not kept. "
        "Leave out --load-epoch, or train with TRAIN.CHECKPOINT_FREQ.",
    )
    return checkpoint
