"""Files from Hugging Face's hub. They are configs, vocabularies and tensors, and never code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from atprompt.errors import UserError, require
from atprompt.files import read_json

DESCRIPTIONS = ["*.json", "*.txt", "*.model", "*.tiktoken"]  # all that tokenizers and configs consist of


class _NoBar(tqdm):
    """The hub would draw a bar on every run, even when it has nothing to fetch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@contextmanager
def _named_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client has errors of its own for every cause
        reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot get {what} from Hugging Face ({reason}). Check the name and the connection, "
            "or give a local copy with --backbone."
        ) from error


def file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _named_errors(f"{name} of {repository}"):
        return Path(hf_hub_download(repository, name))


def descriptions(repository: str) -> Path:
    """A folder with the repository's configs and tokenizer. `repository` may be a local folder already."""
    from huggingface_hub import snapshot_download

    if Path(repository).is_dir():
        return Path(repository)
    with _named_errors(repository):
        return Path(snapshot_download(repository, allow_patterns=DESCRIPTIONS, tqdm_class=_NoBar))


def has_weights(repository: str) -> bool:
    """Whether the hub's cache on this machine has the repository's weights."""
    from huggingface_hub import try_to_load_from_cache

    names = ["open_clip_model.safetensors", "model.safetensors", "open_clip_pytorch_model.bin"]
    return any(isinstance(try_to_load_from_cache(repository, name), str) for name in names)


def refuse_remote_code(folder: Path) -> None:
    """Before transformers reads `folder`: it would offer to run the code that such a config names."""
    for config in (folder / "config.json", folder / "tokenizer_config.json"):
        require(
            not config.is_file() or "auto_map" not in read_json(config),
            f"{config} needs code from its publisher, which atprompt never runs. Use another backbone.",
        )
