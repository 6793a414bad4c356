"""Class names that users give: cleaning, checking and matching them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from atprompt.errors import UserError, require

MAX_CLASSES = 50_000
MAX_NAME = 1000  # characters; far more than fits a prompt


def clean_name(name: str) -> str:
    """macOS stores accents decomposed, and spreadsheets leave odd spaces, some of them invisible."""
    name = " ".join(re.sub("[\u200b\ufeff]", "", unicodedata.normalize("NFC", name)).split())
    require(not re.search("[\ud800-\udfff]", name), f"The name {name!r} is not valid UTF-8. Rename it.")
    return name


def name_key(name: str) -> str:
    """A name without what no text tower tells apart: case, spacing, and `_` for a space."""
    return " ".join(unicodedata.normalize("NFC", name).lower().replace("_", " ").split())


def _loose_key(name: str) -> str:
    """Without spaces and punctuation either, except in a number: 1.5 is not 15, nor is -1 the same as 1."""
    key = name_key(name)
    in_numbers = {match.start() for match in re.finditer(r"(?<=\d)\W(?=\d)|^\W(?=\d)", key)}
    return "".join(
        sign for place, sign in enumerate(key) if place in in_numbers or unicodedata.category(sign)[0] not in "PZ"
    )


def check_names(names: Sequence[str], distinct: bool = True) -> None:
    """Refuse names that are blank, too long or too many, and with `distinct`, two that read the same."""
    require(len(names) <= MAX_CLASSES, f"There are {len(names):,} classes, and the limit is {MAX_CLASSES:,}.")
    seen: dict[str, str] = {}
    for name in names:
        require(isinstance(name, str), f"Class names must be text, and {name!r} is not.")
        require(len(name) <= MAX_NAME, f"The class name {name[:40]!r}… has {len(name):,} characters. Shorten it.")
        key = name_key(name)
        require(key, f"The class name {name!r} is blank. Name it or remove it.")
        if distinct and key in seen:
            raise UserError(f"The classes {seen[key]!r} and {name!r} read the same. Merge them, or rename one.")
        seen[key] = name


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The index in `known` of each name, or None for a name that is new.

    Names match if they differ only in case, spaces or punctuation: "Sea Lake" is "SeaLake". Where that would join
    names that either list tells apart, such as "C" and "C#", spaces and punctuation count.
    """
    keys, known_keys = list(map(name_key, names)), list(map(name_key, known))
    if keys == known_keys:  # a list may repeat a name, as ImageNet's does
        return list(range(len(known)))
    exact = {key: index for index, key in reversed(list(enumerate(known_keys)))}
    loose = {_loose_key(key): index for key, index in exact.items()}
    for spellings in (exact, set(keys)):
        for key, count in Counter(map(_loose_key, spellings)).items():
            if count > 1 or not key:
                loose.pop(key, None)
    return [exact.get(key, loose.get(_loose_key(key))) for key in keys]


def is_number(name: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.0+)?", name))


def some(names: Sequence[str], shown: int = 5) -> str:
    """The first few names for a message, and how many more there are."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
