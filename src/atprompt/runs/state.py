"""What a method knows besides its trained tensors, as a typed value that checkpoints keep."""

from dataclasses import dataclass, fields
from typing import Any, Self, get_type_hints

import torch
from torch import Tensor

from atprompt.backbones.transformer import under
from atprompt.runs.checkpoint import Checkpoint

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class State:
    """Subclass it as a frozen dataclass. A field is a JSON value, a `Tensor`, a dict of them, or a `Checkpoint`.

    Unlike parameters, its tensors may have shapes that no setting foretells.
    """

    def split(self) -> tuple[dict[str, Any], Tensors]:
        """The part for a checkpoint's header, and the tensors."""
        values: dict[str, Any] = {}
        tensors: Tensors = {}
        kinds = get_type_hints(type(self))
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if kinds[name] is Tensor:
                tensors[name] = value
            elif kinds[name] == Tensors:
                tensors |= {f"{name}/{key}": tensor for key, tensor in value.items()}
            elif kinds[name] is Checkpoint:
                values[name] = value.header()
                tensors |= {f"{name}/{key}": tensor for key, tensor in value.tensors.items()}
            else:
                values[name] = value
        return values, tensors

    @classmethod
    def joined(cls, values: dict[str, Any], tensors: Tensors, device: torch.device) -> Self:
        """The reverse of `split`, with the tensors on `device`."""
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        found: dict[str, Any] = {}
        kinds = get_type_hints(cls)
        for name in (field.name for field in fields(cls)):
            if kinds[name] is Tensor:
                found[name] = tensors[name]
            elif kinds[name] == Tensors:
                found[name] = under(tensors, f"{name}/")
            elif kinds[name] is Checkpoint:
                found[name] = Checkpoint.of(values[name], {})
                found[name].tensors = under(tensors, f"{name}/")
            else:
                found[name] = values[name]
        return cls(**found)
