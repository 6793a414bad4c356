"""What a search found: the ranked table, the chart of its weights, and how far several seeds agree."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from atprompt import charts
from atprompt.console import say
from atprompt.files import write, write_json
from atprompt.formats import Sheet

NAMED_LINES = 6


def label(words: Sequence[str]) -> str:
    return f"({', '.join(words)})"


def rank(candidates: list[list[str]], weights: np.ndarray) -> dict[str, Any]:
    ranked = [{"attributes": candidates[i], "weight": float(weights[i])} for i in np.argsort(-weights, kind="stable")]
    return {"attributes": ranked[0]["attributes"], "candidates": ranked}


def _show(folder: Path, sheet: Sheet) -> None:
    say(sheet.terminal())
    write(folder / "ranking.md", sheet.markdown())


def publish(folder: Path, candidates: list[list[str]], history: np.ndarray) -> dict[str, Any]:
    """Write the table and the chart of `history` (epochs + 1, candidates), and return the entries of results.json."""
    found = rank(candidates, history[-1])
    rows = [[str(i + 1), label(c["attributes"]), f"{c['weight']:.3f}"] for i, c in enumerate(found["candidates"])]
    _show(folder, Sheet("Attribute search", ["Rank", "Attributes", "Weight"], rows))
    with charts.figure(folder / "weights.png") as (axes,):
        for place, i in enumerate(np.argsort(-history[-1], kind="stable")):
            named = {"label": charts.plain(label(candidates[i])), "zorder": 3}
            axes.plot(history[:, i], **(named if place < NAMED_LINES else {"color": "0.8", "linewidth": 0.8}))
        axes.set(xlabel="Epoch", ylabel="Weight", title="Attribute search")
        axes.legend()
    return found


def combine(folder: Path, results: list[dict[str, Any]]) -> dict[str, Any]:
    """Average several seeds' searches, and say whether their winner is more than noise."""
    from scipy.stats import spearmanr

    candidates = sorted(candidate["attributes"] for candidate in results[0]["candidates"])
    weights = np.array([[c["weight"] for c in sorted(r["candidates"], key=lambda c: c["attributes"])] for r in results])
    found, wins = rank(candidates, weights.mean(0)), Counter(label(result["attributes"]) for result in results)
    pairs = [spearmanr(a, b).statistic for a, b in combinations(weights, 2) if np.ptp(a) and np.ptp(b)]
    agreement = {
        "seeds": [result["seed"] for result in results],
        "winners": [result["attributes"] for result in results],
        "winner_share": wins[label(found["attributes"])] / len(results),
        "rank_correlation": float(np.mean(pairs)) if pairs else None,
    }
    winner = label(found["attributes"])
    notes = [f"{winner} has the highest mean weight, and won {wins[winner]} of {len(results)} seeds."]
    if pairs:
        notes.append(f"Mean Spearman correlation between the seeds' rankings: {np.mean(pairs):.2f}.")
    if len(wins) > 1:
        notes.append("The seeds disagree, so the choice among the leading candidates is partly noise.")
    rows = []
    for place, candidate in enumerate(found["candidates"]):
        seeds, name = weights[:, candidates.index(candidate["attributes"])], label(candidate["attributes"])
        rows.append([str(place + 1), name, f"{seeds.mean():.3f} ± {seeds.std():.3f}", str(wins[name])])
    _show(
        folder, Sheet(f"Attribute search, {len(results)} seeds", ["Rank", "Attributes", "Weight", "Wins"], rows, notes)
    )
    write_json(folder / "results.json", found | {"agreement": agreement})
    return found
