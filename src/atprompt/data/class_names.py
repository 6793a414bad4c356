"""Class names that users give."""

import re
import unicodedata
from collections.abc import Sequence

from atprompt.errors import UserError, require
from atprompt.prompts.layout import name_tokens

MAX_CLASSES = 50_000
MAX_NAME = 1000  # characters; far more than fits a prompt


def check_names(names: Sequence[str], distinct: bool = True) -> None:
    require(len(names) <= MAX_CLASSES, f"There are {len(names):,} classes, and the limit is {MAX_CLASSES:,}.")
    seen: dict[tuple[int, ...], str] = {}
    for name in names:
        require(isinstance(name, str), f"Class names must be text, and {name!r} is not.")
        require(len(name) <= MAX_NAME, f"The class name {name[:40]!r}… has {len(name):,} characters. Shorten it.")
        require(tokens := name_tokens(name), f"The class name {name!r} is blank. Name it or remove it.")
        if distinct and tokens in seen:
            raise UserError(
                f"The classes {seen[tokens]!r} and {name!r} read the same to CLIP. Merge them, or rename one."
            )
        seen[tokens] = name


def clean_name(name: str) -> str:
    """macOS stores accents decomposed, and spreadsheets leave odd spaces."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    require(not re.search("[\ud800-\udfff]", name), f"The name {name!r} is not valid UTF-8. Rename it.")
    return name
