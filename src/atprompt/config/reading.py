"""Settings as users write them: YAML files, and KEY VALUE pairs."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from atprompt.errors import UserError, require, unknown
from atprompt.files import read_text

PACKAGED = Path(str(files("atprompt.configs")))


class _Loader(yaml.SafeLoader):
    """It refuses a repeated key. PyYAML would drop all of a first `OPTIM:` block for a second one."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}. Join the two.")
            seen.add(str(key.value))
        return node


def read_yaml(name: str | Path) -> Any:
    """A YAML file. `configs/...` means the packaged file wherever no such file is at hand."""
    path = Path(name).expanduser()
    if not path.exists() and path.parts[:1] == ("configs",):
        path = PACKAGED.joinpath(*path.parts[1:])
    if not path.is_file():
        shipped = sorted(f"configs/{file.relative_to(PACKAGED)}" for file in PACKAGED.rglob("*.yaml"))
        raise unknown("config file", str(name), shipped)
    try:
        return yaml.load(path.read_bytes() if path.is_relative_to(PACKAGED) else read_text(path), _Loader)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error


def read_pairs(words: Sequence[str]) -> dict[str, str]:
    require(len(words) % 2 == 0, f"Settings come in KEY VALUE pairs, and one is short in: {' '.join(words)}")
    settings: dict[str, str] = {}
    for key, value in zip(words[::2], words[1::2]):
        settings.pop(key, None)  # keep them in the order in which they were last set
        settings[key] = value
    return settings
