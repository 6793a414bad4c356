"""Our one kind of checkpoint: a safetensors file whose header describes the model. Nothing in it is pickled."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from atprompt.backbones.transformer import under
from atprompt.errors import UserError, require
from atprompt.files import write

# Format 2 is format 1 with two optional entries more: `pixel_range` in the header, and the tensors under `images/`.
FORMAT = 2
DESCRIPTION = ("trainer", "fingerprint", "classes", "layout", "settings", "epoch")
IMAGES = "images/digests"


@dataclass
class Checkpoint:
    trainer: str
    fingerprint: str  # of the backbone's weights; its name is among the settings
    classes: list[str]
    layout: list[list[Any]]
    settings: dict[str, Any]  # the config keys that define the model
    epoch: int
    tensors: dict[str, Tensor] = field(default_factory=dict)  # the trained ones
    state_values: dict[str, Any] = field(default_factory=dict)  # the method's `State`, in its two parts
    state_tensors: dict[str, Tensor] = field(default_factory=dict)
    training: dict[str, Tensor] = field(default_factory=dict)  # what only resuming needs
    pixel_range: tuple[float, float] | None = None  # black and white of deep greyscale images
    image_digests: Tensor | None = None  # a 64-bit hash of each training image, so that no test counts one
    source: str = ""  # the file that it was read from

    def header(self) -> dict[str, Any]:
        header = {name: getattr(self, name) for name in DESCRIPTION} | {"notes": self.state_values}
        return header | ({"pixel_range": list(self.pixel_range)} if self.pixel_range else {})

    def all_tensors(self) -> dict[str, Tensor]:
        groups = {"tensors": self.tensors, "extras": self.state_tensors, "training": self.training}
        named = {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}
        named |= {} if self.image_digests is None else {IMAGES: self.image_digests}
        return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in sorted(named.items())}

    @classmethod
    def of(cls, header: dict[str, Any], tensors: dict[str, Tensor], source: str = "") -> Self:
        """The reverse of `header` and `all_tensors`."""
        pixel_range = header.get("pixel_range")
        return cls(
            **{name: header[name] for name in DESCRIPTION},
            tensors=under(tensors, "tensors/"),
            state_values=header["notes"],
            state_tensors=under(tensors, "extras/"),
            training=under(tensors, "training/"),
            pixel_range=(pixel_range[0], pixel_range[1]) if pixel_range else None,
            image_digests=tensors.get(IMAGES),
            source=source,
        )

    def digest(self) -> str:
        return _digest(self.header(), self.all_tensors())

    @classmethod
    def stored_digest(cls, path: Path) -> str:
        """The `digest` of the file's checkpoint, from its header alone."""
        try:
            with safe_open(path, "pt") as file:
                return json.loads((file.metadata() or {})["atprompt"])["checksum"]
        except (SafetensorError, KeyError, ValueError) as error:
            raise _damaged(path, error) from error

    def save(self, path: Path) -> None:
        header, tensors = self.header(), self.all_tensors()
        described = json.dumps({"format": FORMAT, "checksum": _digest(header, tensors), **header})
        write(path, safetensors.torch.save(tensors, {"atprompt": described}))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["atprompt"])
                tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
            version, checksum = header.pop("format"), header.pop("checksum")
        except (SafetensorError, KeyError, ValueError) as error:
            raise _damaged(path, error) from error
        require(version <= FORMAT, f"{path} has format {version}, and this version reads {FORMAT}. Upgrade atprompt.")
        require(
            checksum == _digest(header, tensors), f"{path} is damaged: its checksum is wrong. Restore or delete it."
        )
        return cls.of(header, tensors, str(path))


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged, or is no atprompt checkpoint ({error}). Restore or delete it.")


def _digest(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(json.dumps(header, sort_keys=True).encode())
    for name, tensor in tensors.items():
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
