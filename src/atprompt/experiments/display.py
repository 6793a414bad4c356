"""What a table for a paper calls its methods and datasets: the papers' names, and never a local path."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from atprompt.data.dataset import DATASETS
from atprompt.engine.declaration import TRAINERS
from atprompt.experiments.findings import Findings
from atprompt.experiments.tables import table_file


class Names:
    """The names for one table."""

    def __init__(self, findings: Findings) -> None:
        self.known: dict[str, str] = table_file()["names"]
        given = [findings.table.overrides, *(row.settings for row in findings.table.rows)]
        given += [{key: run.settings[key] for key in run.chosen} | {"root": run.root} for run in findings.runs]
        texts = {text for settings in given for value in settings.values() for text in _texts(value)}
        paths = {path for text in texts for path in _paths_in(text)}
        self.short_paths = {path: _shortest_tail(path, paths) for path in sorted(paths, key=len, reverse=True)}

    def text(self, text: str) -> str:
        """With each local path cut to its last part, or to as many parts as tell it from the others."""
        for path, short in self.short_paths.items():
            text = text.replace(path, short)
        return text

    def method(self, label: str) -> str:
        """A row's label, which usually starts with its trainer's name."""
        return re.sub(r"^\w+", lambda word: self._trainer(word[0]), self.text(label))

    def dataset(self, name: str) -> str:
        by_id = {dataset.id: dataset.__name__ for dataset in DATASETS}
        return self.known.get(name) or by_id.get(name) or self.text(name)

    def _trainer(self, name: str) -> str:
        host = name.removeprefix("ATP")
        if host != name and host in TRAINERS:
            return f"{self.known.get(host, host)} + ATPrompt"
        return self.known.get(name, name)


def _texts(value: Any) -> Iterator[str]:
    yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def _paths_in(text: str) -> set[str]:
    """A setting that is a path, or that ends in one as ARCHITECTURE:FILE does. ViT-B/16 is none."""
    candidates = {text, text.partition(":")[2]}
    paths = {path for path in candidates if os.path.isabs(path) or path.startswith(("~", "./", "../"))}
    paths |= {path for path in candidates if os.sep in path and os.path.exists(path)}
    return {path for path in paths if PurePath(path).name}


def _shortest_tail(path: str, paths: set[str]) -> str:
    parts = PurePath(path).parts
    others = [PurePath(other).parts for other in paths if os.path.abspath(other) != os.path.abspath(path)]
    lengths = (n for n in range(1, len(parts)) if all(other[-n:] != parts[-n:] for other in others))
    return "/".join(parts[-next(lengths, 1) :])
