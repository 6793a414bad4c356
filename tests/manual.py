"""The code on the manual's pages."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """The words of each command."""
    return [shlex.split(line, comments=True) for block in examples(page, "bash") for line in block.splitlines()]
