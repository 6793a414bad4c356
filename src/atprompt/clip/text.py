"""The text tower over packed sequences. Shapes: G sets of soft tokens, S soft tokens, N sequences, D width."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atprompt.clip import ops
from atprompt.clip.backbone import GIB, Backbone, memory
from atprompt.clip.packing import Packing, pack


class PackedText:
    """Encodes fixed sequences of tokens, in which `~s` stands for row s of a table of soft tokens.

    `deep_rows` are the table rows whose hidden states deep prompts overwrite.
    """

    def __init__(self, clip: Backbone, sequences: Sequence[tuple[int, ...]], deep_rows: Sequence[int] = ()) -> None:
        packing = pack(sequences)
        rows, width = packing.tokens.shape
        saved_per_slot = 12 * len(clip.text) * clip.width * clip.text.dtype.itemsize  # for the backward pass
        self.training_slots = min(memory(clip.device) // 2, 12 * GIB) // saved_per_slot
        self.inference_slots = 2**16 if clip.device.type == "cuda" else 2**11
        step = max(1, self.training_slots // width)
        self.sheets = [_Sheet(clip, packing, slice(row, row + step), deep_rows) for row in range(0, rows, step)]
        self.slots = rows * width
        order = np.concatenate([sheet.sequences for sheet in self.sheets]).argsort()
        self.order = torch.from_numpy(order).to(clip.device)

    def __call__(self, table: Tensor, deep: Tensor | None = None) -> Tensor:
        """Un-normalised features (G, N, features), from `table` (G, S, D) and `deep` (blocks, deep rows, D).

        Work past the memory budget goes in chunks, which training recomputes in the backward pass.
        """
        training = torch.is_grad_enabled() and table.requires_grad
        budget = self.training_slots if training else self.inference_slots
        recompute = training and len(table) * self.slots > budget
        features = []
        for sheet in self.sheets:
            encode = partial(checkpoint, sheet, use_reentrant=False, preserve_rng_state=False) if recompute else sheet
            features.append(_join([encode(part, deep) for part in table.split(max(1, budget // len(sheet.fixed)))], 0))
        return features[0] if len(features) == 1 else torch.cat(features, 1).index_select(1, self.order)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class _Sheet:
    """As many rows of a packing as fit in memory at once."""

    def __init__(self, clip: Backbone, packing: Packing, rows: slice, deep_rows: Sequence[int]) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(clip.device)

        self.clip, self.reach = clip, tensor(packing.reach[rows])
        tokens, positions = packing.tokens[rows].ravel(), packing.positions[rows].ravel()
        words = clip.embeddings[tensor(tokens.clip(0))] * tensor(tokens >= 0)[:, None]
        self.fixed = (words + clip.positions[tensor(positions)]).to(clip.text.dtype)  # (slots, D)

        slots = np.flatnonzero(tokens < 0)
        self.soft_slots, self.soft_rows = tensor(slots), tensor(~tokens[slots])
        slots, which = np.nonzero(~tokens[:, None] == np.array(deep_rows, np.int64))
        self.deep_slots, self.deep_rows = tensor(slots), tensor(which)

        ends = packing.ends - rows.start * packing.tokens.shape[1]
        self.sequences = np.flatnonzero((ends >= 0) & (ends < len(tokens)))
        self.ends = tensor(ends[self.sequences])

    def __call__(self, table: Tensor, deep: Tensor | None) -> Tensor:
        clip, G, (slots, D) = self.clip, len(table), self.fixed.shape
        soft = table.index_select(1, self.soft_rows).to(self.fixed.dtype)
        x = self.fixed.expand(G, -1, -1).index_add(1, self.soft_slots, soft).view(-1, self.reach.shape[1], D)

        def overwrite(tokens: Tensor, x: Tensor) -> Tensor:
            return x.view(G, slots, D).index_copy(1, self.deep_slots, tokens.expand(G, -1, -1)).view_as(x)

        def ends(x: Tensor) -> Tensor:
            return x.view(G, slots, D).index_select(1, self.ends)

        layers = () if deep is None else deep.index_select(1, self.deep_rows).to(x.dtype).unbind()
        x = clip.text(x, ends, [partial(overwrite, tokens) for tokens in layers], self.reach)
        return ops.norm(x, clip.ln_final) @ clip.projection
