"""Pack token sequences into rows without padding, storing what they have in common once a row.

Attention is causal, so a token's state depends only on the tokens before it. Each row is therefore a prefix tree,
listed depth first: a slot is seen by the slots from itself up to its `reach`, which are its descendants.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

ROW = 128  # slots in a row: one tile of the attention kernel


@dataclass(frozen=True)
class Packing:
    tokens: np.ndarray  # (rows, width), like positions and reach
    positions: np.ndarray
    reach: np.ndarray | None  # None: each row is one padded sequence, whose tokens all see each other
    ends: np.ndarray  # (sequences,) the flat slot at which each sequence is read


def unpacked(rows: Sequence[tuple[int, ...]], ends: Sequence[int]) -> Packing:
    """For attention that is not causal: rows of one length, each read at its place in `ends`."""
    tokens = np.array(rows, np.int64)
    count, width = tokens.shape
    return Packing(tokens, np.tile(np.arange(width), (count, 1)), None, width * np.arange(count) + np.array(ends))


def pack(sequences: Sequence[tuple[int, ...]]) -> Packing:
    """As few rows as fit ROW slots each, and those as narrow as they can be. A sequence is read at its last token."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ordered = [sequences[i] for i in order]
    lengths = list(map(len, ordered))
    shared = [0, *(_common(a, b) for a, b in pairwise(ordered))]  # with the sequence before

    def row_starts(width: int) -> list[int]:
        starts, used = [], width
        for i, (length, common) in enumerate(zip(lengths, shared)):
            used += length - common
            if used > width:
                starts.append(i)
                used = length
        return starts

    widths = range(max(lengths), max(ROW, *lengths) + 1)
    fewest = len(row_starts(widths[-1]))
    width = widths[bisect_left(widths, True, key=lambda width: len(row_starts(width)) <= fewest)]
    starts = row_starts(width)

    tokens, positions = np.zeros((2, len(starts), width), np.int64)
    reach = np.tile(np.arange(1, width + 1, dtype=np.int32), (len(starts), 1))  # an empty slot sees only itself
    ends = np.zeros(len(sequences), np.int64)
    for row, (start, stop) in enumerate(pairwise([*starts, len(ordered)])):
        path: list[int] = []  # the slots of the sequence in hand
        used = 0
        for i in range(start, stop):
            common = shared[i] if i > start else 0
            new = slice(used, used + lengths[i] - common)
            tokens[row, new] = ordered[i][common:]
            positions[row, new] = range(common, lengths[i])
            path[common:] = range(new.start, new.stop)
            used = new.stop
            reach[row, path] = used
            ends[order[i]] = row * width + path[-1]
    return Packing(tokens, positions, reach, ends)


def _common(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
