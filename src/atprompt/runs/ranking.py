"""What a search found: the ranked table, and the chart of its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from atprompt import charts
from atprompt.console import say
from atprompt.files import write
from atprompt.formats import Sheet

NAMED_LINES = 6


def label(words: Sequence[str]) -> str:
    return f"({', '.join(words)})"


def rank(candidates: list[list[str]], weights: np.ndarray) -> dict[str, Any]:
    ranked = [{"attributes": candidates[i], "weight": float(weights[i])} for i in np.argsort(-weights, kind="stable")]
    return {"attributes": ranked[0]["attributes"], "candidates": ranked}


def show(folder: Path, sheet: Sheet) -> None:
    say(sheet.terminal())
    write(folder / "ranking.md", sheet.markdown())


def publish(folder: Path, candidates: list[list[str]], history: np.ndarray) -> dict[str, Any]:
    """Write the table and the chart of `history` (epochs + 1, candidates), and return the entries of results.json."""
    found = rank(candidates, history[-1])
    rows = [[str(i + 1), label(c["attributes"]), f"{c['weight']:.3f}"] for i, c in enumerate(found["candidates"])]
    show(folder, Sheet("Attribute search", ["Rank", "Attributes", "Weight"], rows))
    with charts.figure(folder / "weights.png") as (axes,):
        for place, i in enumerate(np.argsort(-history[-1], kind="stable")):
            named = {"label": charts.plain(label(candidates[i])), "zorder": 3}
            axes.plot(history[:, i], **(named if place < NAMED_LINES else {"color": "0.8", "linewidth": 0.8}))
        axes.set(xlabel="Epoch", ylabel="Weight", title="Attribute search")
        axes.legend()
    return found
