"""Read a backbone's weights, and tell one set from another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from atprompt.backbones import hub, library, torchscript
from atprompt.backbones.sources import locate
from atprompt.errors import UserError


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each weights format and download client has errors of its own
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"Cannot get the weights of {name}: {reason}. Give a local copy with --backbone.") from error


def file_of(name: str) -> Path:
    """Downloaded first, if need be."""
    source = locate(name)
    with named_errors(name):
        return source.file or Path(library.module("pretrained").download_pretrained(source.published))


def read(name: str) -> dict[str, Tensor]:
    """The weights as stored. No format runs code."""
    path = file_of(name)
    with named_errors(name):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if torchscript.is_archive(path):
            return torchscript.read(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return {key.removeprefix("module."): tensor for key, tensor in saved.get("state_dict", saved).items()}


def to_download(names: Sequence[str]) -> list[str]:
    """The repositories on Hugging Face from which loading these backbones would download weights."""
    repositories = [locate(name).repository for name in names]
    return [repository for repository in repositories if repository and not hub.has_weights(repository)]


def fingerprint(name: str, state: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(b"quickgelu" if locate(name).config.get("quick_gelu") else b"gelu")
    for key in sorted(torchscript.shapes(state)):
        for part in state[key].flatten().split(2**20):  # in parts that stay in the processor's cache
            digest.update(part.half().numpy().data)  # OpenAI's fp16 and fp32 copies agree
    return digest.hexdigest()
