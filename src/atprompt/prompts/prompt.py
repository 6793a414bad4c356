"""The soft tokens of a layout, and the class features that they give."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.clip.backbone import Backbone, tokenize, tokenizer
from atprompt.clip.text import PackedText
from atprompt.errors import one_of, require
from atprompt.prompts.layout import CONTEXT, Layout, Soft, Text, fixed_tokens, name_tokens

DROPS = ["none", "partial", "full"]


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The index in `known` of each name, matched by tokens. Equal lists match in order, repeated names included."""
    wanted, have = list(map(name_tokens, names)), list(map(name_tokens, known))
    if wanted == have:
        return list(range(len(known)))
    first = {tokens: index for index, tokens in reversed(list(enumerate(have)))}
    return [first.get(tokens) for tokens in wanted]


def sentence(clip: Backbone, name: str, parts: Sequence[Text | tuple[int, ...]]) -> tuple[int, ...]:
    """The tokens of one class's prompt, from start to end of text."""
    tokens = [tokenizer().sot_token_id]
    for part in parts:
        tokens += fixed_tokens(part, name) if isinstance(part, Text) else part
    tokens.append(tokenizer().eot_token_id)
    require(
        len(tokens) <= len(clip.positions),
        f"The prompt of class {name!r} has {len(tokens)} tokens, and CLIP reads {len(clip.positions)}. "
        "Shorten the name, or use fewer soft tokens or attributes.",
    )
    return tuple(tokens)


@torch.no_grad()
def template_features(clip: Backbone, template: str, classes: Sequence[str]) -> Tensor:
    """Frozen CLIP's un-normalised features (classes, features) of `template`, filled with each name."""
    packed = PackedText(clip, [sentence(clip, name, [Text(template)]) for name in classes])
    return packed(clip.embeddings.new_zeros(1, 0, clip.width))[0]


class Prompt(nn.Module):
    """Learns the soft blocks of one or several layouts: class tokens from N(0.02), attribute tokens from N(0.01).

    - `phrase` starts the class tokens from its embeddings instead.
    - `specific` gives each of the `classes` its own class tokens.
    - With `depth` J, the class tokens' states are replaced before blocks 1…J−1. `drop` replaces the attributes'
      soft tokens too ("partial"), or resets their words as well ("full"). `misplace` shifts where the deep class
      tokens land, as ATPrompt's release does when the soft lengths differ.
    """

    def __init__(
        self,
        clip: Backbone,
        layouts: Sequence[Layout],
        classes: Sequence[str],
        phrase: str = "",
        specific: bool = False,
        depth: int = 1,
        drop: str = "none",
        misplace: int = 0,
    ) -> None:
        super().__init__()
        self.clip, self.layouts, self.classes, self.specific = clip, layouts, list(classes), specific
        require(1 <= depth <= len(clip.text), f"The text prompt depth must be 1 to {len(clip.text)}, not {depth}.")
        one_of("attribute drop", drop, DROPS)
        require(depth > 1 or drop == "none", "TRAINER.ATPROMPT.DROP needs deep prompts. Use ATPMaPLe or ATPPromptSRC.")

        self.lengths = Counter(s.block for layout in layouts for s in layout if isinstance(s, Soft))
        self.blocks, self.deep = nn.ParameterDict(), nn.ParameterDict()
        for block, length in self.lengths.items():
            is_context = block.endswith(CONTEXT)
            shape = (len(classes), length) if specific and is_context else (length,)
            self.blocks[block] = torch.randn(*shape, clip.width) * (0.02 if is_context else 0.01)
            if depth > 1 and (is_context or drop != "none"):
                self.deep[block] = torch.randn(depth - 1, length, clip.width) * (0.02 if is_context else 0.01)
        if phrase:
            self.blocks[CONTEXT] = clip.embeddings[list(tokenize(phrase))[: self.lengths[CONTEXT]]].cpu()

        # The table holds every block, then the fixed tokens that deep prompts may address.
        self.starts, row = {}, 0
        for block, tokens in self.blocks.items():
            self.starts[block], row = row, row + tokens.numel() // clip.width
        fixed: list[int] = []
        self.rows: list[list[Text | tuple[int, ...]]] = [[] for _ in layouts]
        for layout, rows in zip(layouts, self.rows):
            for segment in layout:
                if isinstance(segment, Text):
                    rows.append(segment)
                elif isinstance(segment, Soft):
                    rows.append((~(self.starts[segment.block] + segment.index),))
                elif depth == 1:
                    rows.append(fixed_tokens(segment))
                else:
                    rows.append(tuple(~(row + len(fixed) + i) for i in range(len(fixed_tokens(segment)))))
                    fixed += fixed_tokens(segment)
        self.fixed = clip.embeddings[fixed]

        self.resets_words = drop == "full"
        self.deep_rows = [row for block in self.deep for row in self._landing(block, misplace)]
        self.deep_rows += range(row, row + len(fixed)) if self.resets_words else []
        self._trained = self._pack(classes) if classes else None
        self._other: tuple[list[str], PackedText] | None = None

    def _landing(self, block: str, misplace: int) -> list[int]:
        """The table rows that a block's deep tokens overwrite."""
        own = [i for i, s in enumerate(self.layouts[0]) if isinstance(s, Soft) and s.block == block]
        parts = [self.rows[0][min(i + misplace, len(self.rows[0]) - 1)] for i in own]
        rows = [~part[0] for part in parts if not isinstance(part, Text)]
        require(len(rows) == len(own), "The release's deep prompts would overwrite the class name at these lengths.")
        return rows

    def _pack(self, classes: Sequence[str]) -> PackedText:
        if not self.specific:
            sequences = [sentence(self.clip, name, rows) for rows in self.rows for name in classes]
            return PackedText(self.clip, sequences, self.deep_rows)
        sequences = []
        for name, index in zip(classes, find_classes(classes, self.classes)):
            require(index is not None, f"Class-specific context has no tokens for {name!r}. Train without CSC.")
            first = self.starts[CONTEXT] + (index or 0) * self.lengths[CONTEXT]
            parts = [
                (~(first + s.index),) if isinstance(s, Soft) and s.block == CONTEXT else part
                for s, part in zip(self.layouts[0], self.rows[0])
            ]
            sequences.append(sentence(self.clip, name, parts))
        return PackedText(self.clip, sequences)

    def packed(self, classes: Sequence[str]) -> PackedText:
        if self._trained and list(classes) == self.classes:
            return self._trained
        if not self._other or self._other[0] != list(classes):
            self._other = list(classes), self._pack(classes)
        return self._other[1]

    def forward(self, classes: Sequence[str], shift: Tensor | None = None) -> Tensor:
        """Un-normalised features (layouts × classes, features), or one such set per row of `shift` (G, width).

        A row of `shift` is added to every class soft token.
        """
        table = torch.cat([*(tokens.view(-1, self.clip.width) for tokens in self.blocks.values()), self.fixed])[None]
        if shift is not None:
            start, length = self.starts[CONTEXT], self.lengths[CONTEXT]
            table = table + F.pad(shift[:, None].expand(-1, length, -1), (0, 0, start, table.shape[1] - start - length))
        deep = list(self.deep.values())
        if self.resets_words:
            deep.append(self.fixed.expand(len(deep[0]), -1, -1))
        features = self.packed(classes)(table, torch.cat(deep, 1) if deep else None)
        return features.squeeze(0) if shift is None else features

    def context_by_block(self) -> Tensor:
        """The class soft tokens (depth, M, width) that enter each prompted block."""
        return torch.cat([self.blocks[CONTEXT][None], *([self.deep[CONTEXT]] if self.deep else [])])
