"""Draw to a file with matplotlib, without pyplot, and with users' names readable in any script."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from atprompt.files import write
from atprompt.formats import printable

FONT = "DejaVu Sans"  # which matplotlib ships
ZERO_WIDTH_SPACE = "\u200b"


@contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4.2)) -> Iterator[list[Any]]:
    """Yield the axes, row by row; `size` is that of one, in inches. Pass users' text through `plain`."""
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    drawing = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(drawing.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    yield axes

    for text in drawing.findobj(Text):
        text.set_text("".join(map(_drawable, text.get_text())))
        families = [FONT, *filter(None, map(_family_with, text.get_text()))]
        text.set_fontfamily(list(dict.fromkeys(families)))
    png = io.BytesIO()
    drawing.savefig(png, format="png", dpi=110)
    write(path, png.getvalue())


def plain(text: str, longest: int = 60) -> str:
    """`text` as a label that matplotlib shows as it is, cut to `longest` characters.

    A character that no installed font has is spelled as its code point.
    """
    pieces = [_drawable(character) for character in printable(text)]
    if sum(map(len, pieces)) > longest:
        while pieces and sum(map(len, pieces)) >= longest:
            pieces.pop()
        pieces.append("…")
    label = "".join(pieces).replace("$", r"\$")  # a pair would start mathematics
    return ZERO_WIDTH_SPACE + label if label.startswith("_") else label  # a legend leaves out what starts with _


def _drawable(character: str) -> str:
    if _family_with(character):
        return character
    warnings.warn(
        "No installed font has some characters of a chart's labels, so they are shown as code points. "
        "Install a font for their script, such as Noto.",
        stacklevel=1,
    )
    return character.encode("unicode_escape").decode()


@cache
def _family_with(character: str) -> str | None:
    """The name of a font that can draw `character`, if there is one."""
    from matplotlib import font_manager

    if character.isascii() or font_manager.get_font(font_manager.findfont(FONT)).get_char_index(ord(character)):
        return FONT
    for path in _installed_fonts():
        with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
            font = font_manager.get_font(path)
            if _has_outline(font, character):
                _register(path)
                return font_manager.ttfFontProperty(font).name
    return None


def _has_outline(font: Any, character: str) -> bool:
    """Colour emoji have none, and macOS's font of last resort has only a box for every character."""
    if not font.get_char_index(ord(character)) or "lastresort" in font.family_name.lower().replace(" ", ""):
        return False
    font.load_char(ord(character))
    vertices, _ = font.get_path()
    return len(vertices) > 0


@cache
def _installed_fonts() -> list[str]:
    """Looked up afresh: matplotlib's own list lacks the fonts installed since its first use."""
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda path: ("sans" not in path.lower(), path))


@cache
def _register(path: str) -> None:
    from matplotlib import font_manager

    font_manager.fontManager.addfont(path)
