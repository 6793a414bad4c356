"""The light modules of open_clip, without the rest.

Importing the package itself brings in torchvision, timm, PyTorch's compiler and any installed transformers. That takes
longer than PyTorch does, and a run on a ViT needs only the tokenizer and the tables of models.
This leans on how open_clip lays out its files, so its version is bounded, and a test compares both imports.
"""

import json
import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

SET_AT_IMPORT = "TOKENIZERS_PARALLELISM"  # by the tokenizer module, for tokenizers that we do not use
ALIAS = "_atprompt_open_clip"  # a package over the same folder, with nothing in its __init__


@cache
def _folder() -> Path:
    spec = find_spec("open_clip")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("No module named 'open_clip'. Run: pip install open_clip_torch")
    return Path(spec.origin).parent


def module(name: str) -> Any:
    """`open_clip.<name>`."""
    if ALIAS not in sys.modules:
        spec = ModuleSpec(ALIAS, None, is_package=True)
        spec.submodule_search_locations = [str(_folder())]
        sys.modules[ALIAS] = module_from_spec(spec)
    before = os.environ.get(SET_AT_IMPORT)
    found = import_module(f"{ALIAS}.{name}")
    if os.environ.get(SET_AT_IMPORT) != before:
        del os.environ[SET_AT_IMPORT]
        os.environ.update({} if before is None else {SET_AT_IMPORT: before})
    return found


def architectures() -> list[str]:
    return sorted(path.stem for path in _folder().glob("model_configs/*.json"))


def model_config(architecture: str) -> dict[str, Any]:
    return json.loads((_folder() / f"model_configs/{architecture}.json").read_bytes())
