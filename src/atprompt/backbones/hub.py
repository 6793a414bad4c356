"""Files from Hugging Face's hub. They are configs, vocabularies and tensors, and never code."""

from collections.abc import Iterator, Sequence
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


def cached(repository: str, name: str) -> Path | None:
    """The file in the hub's cache on this machine, if it is there. The hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name)
    return Path(found) if isinstance(found, str) else None


def file(repository: str, name: str) -> Path:
    """Downloaded once. A later revision is not looked for, as models that were trained on this one need it."""
    with _named_errors(f"{name} of {repository}"):
        return cached(repository, name) or _download(repository, name)


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def descriptions(repository: str, enough: Sequence[str] = ()) -> Path:
    """A folder with the repository's configs and tokenizer. `repository` may be a local folder already.

    If the cache holds the files named in `enough`, the hub is not asked for others.
    """
    if Path(repository).is_dir():
        return Path(repository)
    with _named_errors(repository):
        if enough and all(cached(repository, name) for name in enough):
            return file(repository, enough[0]).parent
        return _download_descriptions(repository)


def _download_descriptions(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=DESCRIPTIONS, tqdm_class=_NoBar))


def has_weights(repository: str) -> bool:
    """Whether the hub's cache on this machine has the repository's weights."""
    names = ["open_clip_model.safetensors", "model.safetensors", "open_clip_pytorch_model.bin"]
    return any(cached(repository, name) for name in names)


def refuse_remote_code(folder: Path) -> None:
    """Before transformers reads `folder`: it would offer to run the code that such a config names."""
    for config in (folder / "config.json", folder / "tokenizer_config.json"):
        require(
            not config.is_file() or "auto_map" not in read_json(config),
            f"{config} needs code from its publisher, which atprompt never runs. Use another backbone.",
        )
