"""How far the searches of several seeds agree."""

from collections import Counter
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from atprompt.files import write_json
from atprompt.formats import Sheet
from atprompt.runs.ranking import label, rank, show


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
    show(
        folder, Sheet(f"Attribute search, {len(results)} seeds", ["Rank", "Attributes", "Weight", "Wins"], rows, notes)
    )
    write_json(folder / "results.json", found | {"agreement": agreement})
    return found
