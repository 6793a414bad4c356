"""Our one checkpoint format: a safetensors file whose header describes the model. Nothing in it is pickled."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import safetensors.torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from atprompt.errors import UserError, require
from atprompt.files import write

FORMAT = 1
GROUPS = ("tensors", "extras", "training")


@dataclass
class Checkpoint:
    trainer: str
    fingerprint: str  # of the backbone's weights; its name is among the settings
    classes: list[str]
    layout: list[list[Any]]
    settings: dict[str, Any]  # the config keys that define the model
    epoch: int
    notes: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Tensor] = field(default_factory=dict)  # what only resuming needs
    source: str = ""

    def header(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in (*GROUPS, "source")}

    def _flat(self) -> dict[str, Tensor]:
        named = {f"{group}/{name}": tensor for group in GROUPS for name, tensor in getattr(self, group).items()}
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in sorted(named.items())}

    def digest(self) -> str:
        return _digest(self.header(), self._flat())

    def save(self, path: Path) -> None:
        header, tensors = self.header(), self._flat()
        described = json.dumps({"format": FORMAT, "checksum": _digest(header, tensors), **header})
        write(path, safetensors.torch.save(tensors, {"atprompt": described}))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["atprompt"])
                tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
            version, checksum = header.pop("format"), header.pop("checksum")
        except (SafetensorError, KeyError, ValueError) as error:
            raise UserError(
                f"{path} is damaged, or is no atprompt checkpoint ({error}). Restore or delete it."
            ) from error
        require(version <= FORMAT, f"{path} has format {version}, and this version reads {FORMAT}. Upgrade atprompt.")
        require(
            checksum == _digest(header, tensors), f"{path} is damaged: its checksum is wrong. Restore or delete it."
        )
        header |= {group: under(tensors, f"{group}/") for group in GROUPS}
        return cls(**header, source=str(path))


def under(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _digest(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    for name, tensor in tensors.items():
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
