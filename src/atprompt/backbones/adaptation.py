"""What a method does to a tower, as one value that goes with the call. The tower's own weights never change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Tokens:
    """Learned states for a run of blocks: `values[i]` (tokens, width) enters block `first + i`.

    Where the tokens have a state already, it becomes `share * value + (1 - share) * state`.
    """

    values: Tensor  # (blocks, tokens, width)
    first: int = 0
    share: float = 1.0

    @property
    def blocks(self) -> range:
        return range(self.first, self.first + self.values.shape[0])

    @property
    def count(self) -> int:
        return self.values.shape[1]


@dataclass(frozen=True)
class LowRank:
    """An addition to a block's query, key and value maps: `scale * up @ down`, with dropout on its input."""

    down: Tensor  # (3, rank, width)
    up: Tensor  # (3, width, rank)
    scale: float = 1.0
    dropout: float = 0.0

    def __call__(self, states: Tensor) -> Tensor:
        """What is added to the three maps' outputs (..., 3 × width)."""
        additions = []
        for down, up in zip(self.down.to(states.dtype), self.up.to(states.dtype)):
            kept = F.dropout(states, self.dropout) if self.dropout else states
            additions.append(F.linear(self.scale * F.linear(kept, down), up))
        return torch.cat(additions, -1)


@dataclass(frozen=True)
class Adaptation:
    """Changes to one tower, and what to read from it besides its final feature. Blocks count from 0.

    Attributes:
        inserted: Tokens that join the sequence before their first block, without a position. In a causal tower
            they follow the start token, so that every word sees them.
        replaced: For a text tower, new states of the prompt's own soft tokens: deep prompts.
        low_rank: By block, an addition to its attention's input maps.
        norms: By block, the (2, [gain, bias], width) that its two LayerNorms use instead of their own.
        read_inserted: Whether to read the inserted tokens' final states.
        read_pooled: The blocks after which to read the mean patch token.
        read_plain: Whether to read the unadapted feature too. The blocks below the first change run once for both.

    Example:
        `tower(pixels, Adaptation(inserted=Tokens(prompts)))` is visual prompt tuning.
    """

    inserted: Tokens | None = None
    replaced: Tokens | None = None
    low_rank: Mapping[int, LowRank] = field(default_factory=dict)
    norms: Mapping[int, Tensor] = field(default_factory=dict)
    read_inserted: bool = False
    read_pooled: tuple[int, ...] = ()
    read_plain: bool = False

    @property
    def changed_blocks(self) -> list[int]:
        edited = [block for tokens in (self.inserted, self.replaced) if tokens for block in tokens.blocks]
        return sorted({*edited, *self.low_rank, *self.norms})

    @property
    def is_frozen(self) -> bool:
        """Whether the tower computes what it was published to. Only such features can be stored."""
        return not self.changed_blocks

    @property
    def is_being_trained(self) -> bool:
        """Whether gradients will flow back through the tower to one of its tensors."""
        tensors = [tokens.values for tokens in (self.inserted, self.replaced) if tokens]
        tensors += [factor for change in self.low_rank.values() for factor in (change.down, change.up)]
        tensors += self.norms.values()
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    @property
    def is_random(self) -> bool:
        return any(change.dropout for change in self.low_rank.values())

    def copied(self) -> Adaptation:
        """With copies of its tensors, through which gradients flow back."""
        return replace(
            self,
            inserted=self.inserted and replace(self.inserted, values=self.inserted.values.clone()),
            replaced=self.replaced and replace(self.replaced, values=self.replaced.values.clone()),
            low_rank={j: replace(old, down=old.down.clone(), up=old.up.clone()) for j, old in self.low_rank.items()},
            norms={j: norms.clone() for j, norms in self.norms.items()},
        )


FROZEN = Adaptation()


class Reading(NamedTuple):
    """What an image tower gives, in fp32 and un-normalised. A part that the adaptation did not ask for is None."""

    features: Tensor  # (images, features)
    inserted: Tensor | None = None  # (images, tokens, width), after the final LayerNorm
    pooled: tuple[Tensor, ...] = ()  # (images, width) for each block of `read_pooled`
    plain: Tensor | None = None  # (images, features)

    @staticmethod
    def joined(parts: Sequence[Reading]) -> Reading:
        """One reading of all the parts' images."""
        features, inserted, pooled, plain = zip(*parts)
        return Reading(
            torch.cat(features),
            None if inserted[0] is None else torch.cat(inserted),
            tuple(torch.cat(block) for block in zip(*pooled)),
            None if plain[0] is None else torch.cat(plain),
        )
