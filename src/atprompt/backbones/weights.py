"""Read a backbone's weights, and tell one set from another."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from atprompt.backbones import hub, library, torchscript
from atprompt.backbones.sources import Source, locate
from atprompt.errors import UserError
from atprompt.files import cache_folder, write

SETTLED = 2  # seconds: the coarsest clock of a file system. Within it, a file could change and keep its times.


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
        present = source.file or _downloaded(source)
        return present or Path(library.module("pretrained").download_pretrained(source.published))


def _downloaded(source: Source) -> Path | None:
    """The file that open_clip would choose, if it is here. open_clip would ask the hub each time."""
    if not source.repository:
        return None
    name = source.published["hf_hub"].removeprefix(source.repository).lstrip("/")
    return hub.cached(source.repository, name or "open_clip_model.safetensors")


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


def fingerprint(name: str, state: dict[str, Tensor], read_at: float) -> str:
    """Of the weights `state`, whose reading began at the time `read_at`. It is remembered until their file changes."""
    activation = b"quickgelu" if locate(name).config.get("quick_gelu") else b"gelu"
    path = file_of(name).resolve()
    status = path.stat()
    if max(status.st_mtime, status.st_ctime) > read_at - SETTLED:
        return _digest(activation, state)

    version = (path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    key = ascii((version, activation, torchscript.shapes(state)))
    note = cache_folder() / "fingerprints" / xxhash.xxh3_128_hexdigest(key.encode())
    with suppress(OSError):
        return note.read_text()
    found = _digest(activation, state)
    with suppress(OSError):  # a cache that cannot be written costs only time
        write(note, found)
    return found


def _digest(activation: bytes, state: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(activation)
    for key in sorted(torchscript.shapes(state)):
        for part in state[key].flatten().split(2**20):  # in parts that stay in the processor's cache
            digest.update(part.half().numpy().data)  # OpenAI's fp16 and fp32 copies agree
    return digest.hexdigest()
