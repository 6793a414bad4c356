"""The fused text tower. Text is packed where attention is causal, and elsewhere padded as the model was trained.

Shapes: G sets of soft tokens, S soft tokens in a set, N sequences, D width.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from atprompt.backbones import ops
from atprompt.backbones.adaptation import FROZEN, Adaptation, Tokens
from atprompt.backbones.devices import GIB, memory
from atprompt.backbones.layers import Layer
from atprompt.backbones.ops import Stream
from atprompt.backbones.packing import Packing, pack, unpacked
from atprompt.backbones.tokenizers import Tokenizer
from atprompt.backbones.towers import Sentences, TextTower
from atprompt.backbones.transformer import Design, Edit, State, Transformer, affine, appended

RESERVED = -(2**40)  # tokens from here down hold the places of inserted ones


class Sheet:
    """As many rows of a packing as fit in memory at once. Calling it gives their features (G, sequences, features)."""

    def __init__(self, packing: Packing, rows: slice, device: torch.device) -> None:
        self.device = device
        self.shape = packing.tokens[rows].shape
        self.tokens = packing.tokens[rows].ravel()
        soft = np.flatnonzero((self.tokens < 0) & (self.tokens > RESERVED))
        self.soft_slots, self.soft_rows = self.on_device(soft), self.on_device(~self.tokens[soft])
        ends = packing.ends - rows.start * self.shape[1]
        self.sequences = np.flatnonzero((ends >= 0) & (ends < len(self.tokens)))
        self.ends = ends[self.sequences]

    def on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def __call__(self, table: Tensor, adaptation: Adaptation) -> Tensor:
        raise NotImplementedError


class ChunkedSentences(Sentences):
    """Work past the memory budget goes in chunks, which training recomputes in the backward pass."""

    def __init__(self, tower: TextTower, packing: Packing, blocks: int, make_sheet: Callable[[slice], Sheet]) -> None:
        self.tower = tower
        rows, width = packing.tokens.shape
        self.slots = rows * width
        saved_per_slot = 12 * blocks * tower.width * tower.dtype.itemsize  # for the backward pass
        self.training_slots = min(memory(tower.device) // 2, 12 * GIB) // saved_per_slot
        self.inference_slots = 2**16 if tower.device.type == "cuda" else 2**11
        step = max(1, self.training_slots // width)
        self.sheets = [make_sheet(slice(row, row + step)) for row in range(0, rows, step)]
        order = np.concatenate([sheet.sequences for sheet in self.sheets]).argsort()
        self.order = torch.from_numpy(order).to(tower.device)

    def __call__(self, table: Tensor, adaptation: Adaptation = FROZEN) -> Tensor:
        self.tower.check(adaptation)
        training = torch.is_grad_enabled() and (table.requires_grad or not adaptation.is_frozen)
        budget = self.training_slots if training else self.inference_slots
        recompute = training and len(table) * self.slots > budget
        features = []
        for sheet in self.sheets:
            encode: Callable[[Tensor, Adaptation], Tensor] = sheet
            if recompute:
                encode = partial(checkpoint, sheet, use_reentrant=False, preserve_rng_state=adaptation.is_random)
            parts = [encode(sets, adaptation) for sets in table.split(max(1, budget // len(sheet.tokens)))]
            features.append(parts[0] if len(parts) == 1 else torch.cat(parts))
        return features[0] if len(features) == 1 else torch.cat(features, 1).index_select(1, self.order)


class TextTransformer(TextTower):
    """open_clip's text tower. It is read at the end-of-text token, or with `reads_last` at the last of the padding."""

    positions: Tensor
    projection: Tensor
    projection_bias: Tensor | None

    def __init__(
        self,
        state: State,
        vocabulary: Tensor,
        design: Design,
        tokenizer: Tokenizer,
        dtype: torch.dtype,
        causal: bool,
        reads_last: bool,
    ) -> None:
        super().__init__()
        self.tokenizer, self.dtype, self.causal, self.reads_last = tokenizer, dtype, causal, reads_last
        self.vocabulary = vocabulary  # it stays in the weights' file, as few of its rows are ever read
        self.register_buffer("positions", state["positional_embedding"])
        self.transformer = Transformer(state, design, dtype)
        self.final_norm = Layer(affine(state, "ln_final."))
        bias = state.get("text_projection.bias")
        projection = state["text_projection"] if bias is None else state["text_projection.weight"].T
        self.register_buffer("projection", projection)
        self.register_buffer("projection_bias", bias)
        self.width, self.features = projection.shape
        self.depth, self.device = design.depth, projection.device
        if len(self.positions) != tokenizer.length:
            raise KeyError("the positions are for another context length")

    def norms(self) -> Tensor:
        return self.transformer.norms()

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.vocabulary[torch.as_tensor(np.asarray(tokens, np.int64))].float()

    def prepare(
        self, sequences: Sequence[tuple[int, ...]], deep_rows: Sequence[int] = (), inserted: int = 0
    ) -> Sentences:
        start, end = self.tokenizer.start, self.tokenizer.end
        if self.causal:
            places = tuple(RESERVED - index for index in range(inserted))
            packing = pack([start + places + sequence + end for sequence in sequences])
            later = packing.positions >= len(start) + inserted  # words keep the positions that they had without them
            packing = replace(packing, positions=packing.positions - inserted * later)
        else:
            last = self.tokenizer.length - 1
            ends = [last if self.reads_last else len(start + sequence + end) - 1 for sequence in sequences]
            packing = unpacked([self.tokenizer.padded(sequence) for sequence in sequences], ends)
        return ChunkedSentences(self, packing, self.depth, lambda rows: _FusedSheet(self, packing, rows, deep_rows))


class _FusedSheet(Sheet):
    def __init__(self, tower: TextTransformer, packing: Packing, rows: slice, deep_rows: Sequence[int]) -> None:
        super().__init__(packing, rows, tower.device)
        self.tower, tokens = tower, self.tokens
        words = tower.embed(tokens.clip(0).tolist()).to(self.device) * self.on_device(tokens >= 0)[:, None]
        positions = tower.positions[self.on_device(packing.positions[rows].ravel())]
        self.fixed = (words + positions).to(tower.transformer.stream_dtype)  # (slots, D)

        slots, which = np.nonzero(~tokens[:, None] == np.array(deep_rows, np.int64))
        self.deep = self._places(slots, which)
        self.end_rows, self.end_columns = map(self.on_device, np.divmod(self.ends, self.shape[1]))

        self.reach = self.reach_before_insertion = None
        if packing.reach is not None:
            slots = np.flatnonzero(tokens <= RESERVED)
            self.reserved = self._places(slots, RESERVED - tokens[slots])
            hidden = packing.reach[rows].copy()
            hidden.flat[slots] = slots % self.shape[1] + 1  # seen by no other slot
            self.reach, self.reach_before_insertion = self.on_device(packing.reach[rows]), self.on_device(hidden)

    def _places(self, slots: np.ndarray, which: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and columns of flat `slots`, and which of a run of tokens each holds."""
        row, column = np.divmod(slots, self.shape[1])
        return self.on_device(row), self.on_device(column), self.on_device(which)

    def _flat(self, states: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`states` as (G, slots, D), and the slots at these places. Inserted tokens may have lengthened the rows."""
        _, length, width = states.shape
        slots = rows * length + columns
        return states.reshape(-1, self.shape[0] * length, width), slots

    def _writes(self, tokens: Tokens, places: tuple[Tensor, Tensor, Tensor], new: bool) -> dict[int, Edit]:
        """By block, the edit that writes `tokens` at `places`. If they are `new`, the first has nothing to blend."""
        rows, columns, which = places
        values = tokens.values.index_select(1, which).to(self.fixed.dtype).unbind()

        def write(block: int, states: Tensor) -> Tensor:
            flat, slots = self._flat(states, rows, columns)
            written = values[block - tokens.first].expand(len(flat), -1, -1)
            if tokens.share != 1 and not (new and block == tokens.first):
                written = flat.index_select(1, slots).lerp(written, tokens.share)
            return flat.index_copy(1, slots, written).view_as(states)

        return {block: partial(write, block) for block in tokens.blocks}

    def _edits(self, adaptation: Adaptation) -> dict[int, list[Edit]]:
        inserted, replaced = adaptation.inserted, adaptation.replaced
        if inserted and self.reach is not None:
            edits = {block: [edit] for block, edit in self._writes(inserted, self.reserved, new=True).items()}
        else:
            edits = appended(inserted)
        if replaced:
            for block, edit in self._writes(replaced, self.deep, new=False).items():
                edits.setdefault(block, []).append(edit)
        return edits

    def _ends(self, states: Tensor) -> Tensor:
        flat, slots = self._flat(states, self.end_rows, self.end_columns)
        return flat.index_select(1, slots)

    def __call__(self, table: Tensor, adaptation: Adaptation) -> Tensor:
        tower, edits = self.tower, self._edits(adaptation)
        soft = table.index_select(1, self.soft_rows).to(self.fixed.dtype)
        tokens = self.fixed.expand(len(table), -1, -1).index_add(1, self.soft_slots, soft)
        stream = Stream(tokens.view(-1, self.shape[1], tower.width))

        joined = adaptation.inserted.first if adaptation.inserted else 0
        for blocks, reach in [(range(joined), self.reach_before_insertion), (range(joined, tower.depth), self.reach)]:
            stream = tower.transformer(stream, blocks, adaptation, edits, reach, self._ends)

        ends = Stream(stream.base.float(), stream.pending).value()
        features = ops.norm(ends, tower.final_norm.tensors, tower.transformer.epsilon) @ tower.projection
        return features if tower.projection_bias is None else features + tower.projection_bias
