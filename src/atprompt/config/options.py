"""An option is declared once. Its checks, its help and its line in the manual all come from that."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from atprompt.config.tree import is_auto
from atprompt.errors import one_of, require

Settings = Mapping[str, Any]  # values by dotted key


class Condition(NamedTuple):
    """When an option has an effect. `otherwise` completes the sentence "KEY has no effect …"."""

    holds: Callable[[Settings], object]
    otherwise: str


def with_value(key: str, *values: Any) -> Condition:
    return Condition(lambda settings: settings[key] in values, f"unless {key} is {' or '.join(map(str, values))}")


def never(why: str) -> Condition:
    return Condition(lambda settings: False, why)


@dataclass(frozen=True)
class Option:
    """A config key. Its type is that of its default.

    Args:
        default: -1, "auto" or a list of them leaves the value to the recipe in `configs/settings.yaml`.
        help: One line.
        choices: The values allowed, if they are few.
        above, at_least, at_most: Bounds on a number, or on each number of a list.
        needs: When it has an effect. A value chosen at any other time is refused.
        names_weights: Whether it names a backbone. A saved model may be given another name for the same weights.
        of_schedule: Whether it belongs to the schedule, which a run that starts from a saved model does not inherit.
        formerly: For an option that is added later, the value that describes the runs and models saved without it.

    Example:
        `keys = {"SPREAD": {"WEIGHT": Option(1.0, "of the overlap penalty", at_least=0)}}`
    """

    default: Any
    help: str = ""
    choices: Collection[Any] = ()
    above: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    needs: Condition | None = None
    names_weights: bool = False
    formerly: Any = None
    of_schedule: bool = False

    @classmethod
    def of(cls, declared: Any) -> Option:
        """A bare default is declaration enough."""
        return declared if isinstance(declared, Option) else cls(declared)

    def has_effect(self, settings: Settings) -> bool:
        return self.needs is None or bool(self.needs.holds(settings))

    def check(self, key: str, value: Any) -> None:
        if self.choices:
            one_of(key, str(value), [str(choice) for choice in self.choices])
        for number in value if isinstance(value, list | tuple) else [value]:
            if type(number) in (int, float):
                self._check_number(key, number)

    def _check_number(self, key: str, number: float) -> None:
        require(math.isfinite(number), f"{key} must be finite, not {number}.")
        require(self.above is None or number > self.above, f"{key} must be above {self.above}, not {number}.")
        require(
            self.at_least is None or number >= self.at_least, f"{key} must be {self.at_least} or more, not {number}."
        )
        require(self.at_most is None or number <= self.at_most, f"{key} must be at most {self.at_most}, not {number}.")

    def describe_default(self) -> str:
        if is_auto(self.default):
            return "automatic"
        return ", ".join(map(str, self.default)) if isinstance(self.default, list | tuple) else str(self.default)

    def describe_values(self) -> str:
        """The choices, or else the type and its bounds."""
        if self.choices:
            return ", ".join(map(str, self.choices))
        kinds = {bool: "True or False", int: "whole number", float: "number", str: "text"}
        bounds = {">": self.above, "≥": self.at_least, "≤": self.at_most}
        limits = " and ".join(f"{sign} {bound}" for sign, bound in bounds.items() if bound is not None)
        return f"{kinds.get(type(self.default), 'list')} {limits}".strip()
