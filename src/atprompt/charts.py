"""Draw to a file with matplotlib, without touching pyplot's global state."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from atprompt.files import write


@contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 4.2)) -> Iterator[list[Any]]:
    """Yield the axes, row by row; `size` is that of one, in inches."""
    from matplotlib.figure import Figure

    drawing = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(drawing.subplots(rows, columns, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    yield axes
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # tables beside the picture have such names in full
        drawing.savefig(png := io.BytesIO(), format="png", dpi=110)
    write(path, png.getvalue())


def plain(text: str, longest: int = 60) -> str:
    """A label that matplotlib neither reads as mathematics nor leaves out of a legend."""
    text = text if len(text) <= longest else text[: longest - 1] + "…"
    return text.replace("$", r"\$").replace("_", " ", text.startswith("_"))
