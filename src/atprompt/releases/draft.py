"""A command's settings while they are translated, and what we know of a release's trainer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atprompt.config.tree import convert
from atprompt.errors import UserError


@dataclass
class Draft:
    """The settings of one command, which each rule of a release rewrites in turn."""

    trainer: str  # our name for it
    settings: dict[str, Any]
    tests_model: bool  # whether the command tests a saved model, which then knows its own prompt
    from_release: bool  # whether the trainer's name or the method file is a release's
    release_defaults: bool  # whether a key left out takes the release's default
    remarks: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # keys dropped because they have no effect in the release
    second_test: dict[str, Any] = field(default_factory=dict)  # what differs in a further test after training

    @property
    def dataset(self) -> str:
        return self.settings.get("DATASET.NAME", "")

    def get(self, key: str, default: Any) -> Any:
        """The value of `key` in the type of `default`. A value of another type is refused."""
        try:
            return convert(key, self.settings.get(key, default), default)
        except UserError as error:
            self.refusals.append(str(error))
            return default

    def take(self, key: str, default: Any) -> Any:
        """Like `get`, and remove the key."""
        value = self.get(key, default)
        self.settings.pop(key, None)
        return value

    def rename(self, theirs: str, ours: str) -> None:
        """Move a value to our key. If the command sets both, the later one wins."""
        self.settings = {ours if key == theirs else key: value for key, value in self.settings.items()}

    def drop(self, pattern: str) -> None:
        """Remove the keys that match `pattern`, as having no effect."""
        for key in [key for key in self.settings if re.fullmatch(pattern, key)]:
            del self.settings[key]
            self.unread.append(key)

    def allow_only(self, key: str, value: Any) -> None:
        """Remove a switch that we lack, and refuse it unless it has the one `value` that we implement."""
        given = self.take(key, value)
        if given != value:
            self.refusals.append(f"{key} is {given!r}, and {self.trainer} implements only {value!r}. Remove it.")


Rule = Callable[[Draft], None]


@dataclass(frozen=True)
class ReleasedTrainer:
    """What one trainer name means in the code that published it."""

    release: str
    ours: str
    groups: Sequence[str]  # the groups under TRAINER that it reads
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of its train.py, for a command that trains
    rules: Sequence[Rule] = ()
