"""OpenAI's own `.pt` files, which are TorchScript archives that do not name their architecture."""

import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

NOT_WEIGHTS = ("input_resolution", "context_length", "vocab_size", "attn_mask")


def is_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(member.endswith("constants.pkl") for member in archive.namelist())


def read(path: Path) -> dict[str, Tensor]:
    from torch.jit._serialization import load  # PyTorch 2.16 has no public reader left for the format

    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, but it is what OpenAI published
        state = load(path, map_location="cpu").state_dict()
    return {name: tensor for name, tensor in state.items() if name not in NOT_WEIGHTS}


def fits(path: Path, config: dict[str, Any]) -> bool:
    return _stored_shapes(path) == shapes(skeleton(config).state_dict())


@lru_cache(maxsize=1)
def _stored_shapes(path: Path) -> dict[str, torch.Size]:
    return shapes(read(path))


def shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    """Without BatchNorm's counters, which some copies of the same weights lack."""
    return {name: tensor.shape for name, tensor in state.items() if not name.endswith("num_batches_tracked")}


def skeleton(config: dict[str, Any]) -> Any:
    """open_clip's modules for a model of OpenAI's design, without any weights."""
    import open_clip

    with torch.device("meta"):
        return open_clip.CLIP(**config)
