"""The soft tokens of a layout, and the class features that they give."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.backbones.adaptation import FROZEN, Adaptation, Tokens
from atprompt.backbones.backbone import Backbone
from atprompt.backbones.designs import is_openai_design
from atprompt.backbones.towers import Sentences
from atprompt.errors import one_of, require
from atprompt.prompts.layout import CONTEXT, Layout, Soft, Text, fixed_tokens
from atprompt.prompts.names import Part, check_readable, find_classes, sentence

DROPS = ["none", "partial", "full"]
CONTEXT_DEVIATION, ATTRIBUTE_DEVIATION = 0.02, 0.01  # of the random starts
CLIP_WORD_SIZE = 0.012  # the root mean square of USUAL_WORDS' embeddings in OpenAI's ViT-B/16
USUAL_WORDS = "a photo of a forest river color shape habitat"


def token_scale(clip: Backbone) -> float:
    """How many times larger the tower's word embeddings are than CLIP's, to the nearest power of two.

    The papers' starts and learning rates suit CLIP's. SigLIP 2's are 32 times larger, which would make each step a
    thousandth of what it should be. So soft tokens are kept in CLIP's units, and scaled on their way into the tower.
    """
    if is_openai_design(clip.source.config):
        return 1.0
    size = clip.text.embed(clip.tokenizer(USUAL_WORDS)).square().mean().sqrt()
    return 2.0 ** round(math.log2(size / CLIP_WORD_SIZE))


class Prompt(nn.Module):
    """Learns the soft blocks of one or several layouts.

    The text tower reads them from one table: every block's tokens, and then the fixed tokens that deep prompts may
    address.

    Args:
        classes: The names that it is trained on. It encodes any others too.
        phrase: Start the class tokens from this phrase's embeddings, and not at random.
        specific: Give each of `classes` class tokens of its own.
        depth: With depth J, the class tokens' states are replaced before blocks 1 to J − 1.
        drop: "partial" replaces the attributes' soft tokens too, and "full" also resets their words.
        misplace: Shifts where the deep class tokens land, as ATPrompt's release does when the soft lengths differ.
        inserted: The number of tokens that the adaptations given to `forward` insert.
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
        inserted: int = 0,
    ) -> None:
        super().__init__()
        self.clip, self.layouts, self.classes = clip, layouts, list(classes)
        self.specific, self.inserted, self.resets_words = specific, inserted, drop == "full"
        self.scale = token_scale(clip)
        one_of("attribute drop", drop, DROPS)
        require(depth > 1 or drop == "none", "TRAINER.ATPROMPT.DROP needs deep prompts. Use ATPMaPLe or ATPPromptSRC.")
        if depth > 1:
            clip.text.check_depth(depth)

        self.lengths = Counter(s.block for layout in layouts for s in layout if isinstance(s, Soft))
        self.blocks, self.deep = nn.ParameterDict(), nn.ParameterDict()
        self._draw_tokens(depth, deep_attributes=drop != "none")
        if phrase:
            tokens = clip.tokenizer(phrase, opens=layouts[0][0] == Soft(CONTEXT, 0))
            self.blocks[CONTEXT] = clip.text.embed(tokens[: self.lengths[CONTEXT]]) / self.scale

        self.starts: dict[str, int] = {}  # each block's first row in the table
        self.soft_rows = 0
        for block, learned in self.blocks.items():
            self.starts[block] = self.soft_rows
            self.soft_rows += learned.numel() // clip.text.width
        addressed: list[int] = []
        self.parts = [self._parts(layout, addressed if depth > 1 else None) for layout in layouts]
        self.fixed = clip.text.embed(addressed).to(clip.device) / self.scale

        self.deep_rows = [row for block in self.deep for row in self._landing(block, misplace)]
        if self.resets_words:
            self.deep_rows += range(self.soft_rows, self.soft_rows + len(addressed))
        self._trained = self._prepare(classes) if classes else None
        self._other: tuple[list[str], Sentences] | None = None

    def _draw_tokens(self, depth: int, deep_attributes: bool) -> None:
        width = self.clip.text.width
        for block, length in self.lengths.items():
            is_context = block.endswith(CONTEXT)
            deviation = CONTEXT_DEVIATION if is_context else ATTRIBUTE_DEVIATION
            shape = (len(self.classes), length) if self.specific and is_context else (length,)
            self.blocks[block] = torch.randn(*shape, width) * deviation
            if depth > 1 and (is_context or deep_attributes):
                self.deep[block] = torch.randn(depth - 1, length, width) * deviation

    def _parts(self, layout: Layout, addressed: list[int] | None) -> list[Part]:
        """Each segment as the text tower is to get it. With `addressed`, fixed tokens go there and into the table."""
        parts: list[Part] = []
        for segment in layout:
            if isinstance(segment, Text):
                parts.append(segment)
            elif isinstance(segment, Soft):
                parts.append((~(self.starts[segment.block] + segment.index),))
            elif addressed is None:
                parts.append(fixed_tokens(segment, self.clip.tokenizer, opens=not parts))
            else:
                first = self.soft_rows + len(addressed)
                addressed += fixed_tokens(segment, self.clip.tokenizer, opens=not parts)
                parts.append(tuple(~row for row in range(first, self.soft_rows + len(addressed))))
        return parts

    def _landing(self, block: str, misplace: int) -> list[int]:
        """The table rows that a block's deep tokens overwrite."""
        places = [i for i, s in enumerate(self.layouts[0]) if isinstance(s, Soft) and s.block == block]
        landings = [self.parts[0][min(place + misplace, len(self.parts[0]) - 1)] for place in places]
        rows = [~part[0] for part in landings if not isinstance(part, Text)]
        require(len(rows) == len(places), "The release's deep prompts would overwrite the class name at these lengths.")
        return rows

    def _prepare(self, classes: Sequence[str]) -> Sentences:
        tokenizer = self.clip.tokenizer
        check_readable(tokenizer, classes)
        if self.specific:
            indices = find_classes(classes, self.classes)
            sequences = [sentence(tokenizer, name, self._own_parts(name, i)) for name, i in zip(classes, indices)]
        else:
            sequences = [sentence(tokenizer, name, parts) for parts in self.parts for name in classes]
        return self.clip.text.prepare(sequences, self.deep_rows, self.inserted)

    def _own_parts(self, name: str, index: int | None) -> list[Part]:
        """With the class-specific tokens of trained class `index`."""
        require(index is not None, f"Class-specific context has no tokens for {name!r}. Train without CSC.")
        first = self.starts[CONTEXT] + (index or 0) * self.lengths[CONTEXT]
        return [
            (~(first + segment.index),) if isinstance(segment, Soft) and segment.block == CONTEXT else part
            for segment, part in zip(self.layouts[0], self.parts[0])
        ]

    def sentences(self, classes: Sequence[str]) -> Sentences:
        """The prompts of `classes`, arranged for the text tower. The trained and the latest ones are kept."""
        if self._trained and list(classes) == self.classes:
            return self._trained
        if not self._other or self._other[0] != list(classes):
            self._other = list(classes), self._prepare(classes)
        return self._other[1]

    def forward(self, classes: Sequence[str], shift: Tensor | None = None, adaptation: Adaptation = FROZEN) -> Tensor:
        """Un-normalised features (layouts × classes, features).

        Args:
            shift: (sets, width). Each row is added to every class soft token, and gives a set of features of its own.
            adaptation: Further changes to the text tower.
        """
        width = self.clip.text.width
        table = torch.cat([*(tokens.view(-1, width) for tokens in self.blocks.values()), self.fixed])[None]
        if shift is not None:
            before, length = self.starts[CONTEXT], self.lengths[CONTEXT]
            after = table.shape[1] - before - length
            table = table + F.pad(shift[:, None].expand(-1, length, -1), (0, 0, before, after))
        deep = list(self.deep.values())
        if self.resets_words:
            deep.append(self.fixed.expand(len(deep[0]), -1, -1))
        if deep:
            adaptation = replace(adaptation, replaced=Tokens(self.as_embeddings(torch.cat(deep, 1)), first=1))
        features = self.sentences(classes)(self.as_embeddings(table), adaptation)
        return features.squeeze(0) if shift is None else features

    def as_embeddings(self, tokens: Tensor) -> Tensor:
        """Soft tokens in the tower's own units."""
        return tokens if self.scale == 1 else self.scale * tokens

    def context_by_block(self) -> Tensor:
        """The class soft tokens (depth, M, width) that enter each prompted block."""
        return torch.cat([self.blocks[CONTEXT][None], *([self.deep[CONTEXT]] if self.deep else [])])
