"""The interfaces of the two kinds of tower. Each has a fused form, and one on the publishing library's own modules."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atprompt.backbones.adaptation import FROZEN, Adaptation, Reading
from atprompt.backbones.tokenizers import Tokenizer
from atprompt.errors import UserError, require


class Tower(nn.Module):
    """Frozen weights, in the modules that `print(tower)` shows."""

    kind: str  # "image" or "text"
    features: int  # the size of its final feature
    width: int  # of its tokens
    depth: int  # the blocks that an adaptation can reach; 0 if the tower can only be used whole
    dtype: torch.dtype
    why_fixed = ""  # why it has no such blocks
    replayable = True  # whether it runs inside a recorded CUDA graph

    def check_depth(self, depth: int) -> None:
        """Refuse an adaptation of the first `depth` blocks, if the tower cannot carry it."""
        require(
            self.depth,
            f"This method changes the inside of the {self.kind} tower, but {self.why_fixed}. "
            "Use a plain ViT such as ViT-B/16 or SigLIP2-B/16, or a method that leaves it alone, such as CoOp.",
        )
        require(
            depth <= self.depth,
            f"The prompt depth is {depth}, and the {self.kind} tower has {self.depth} blocks. Lower it.",
        )

    def check(self, adaptation: Adaptation) -> None:
        if not adaptation.is_frozen:
            self.check_depth(adaptation.changed_blocks[-1] + 1)

    def norms(self) -> Tensor:
        """A copy of every block's LayerNorms (depth, 2, [gain, bias], width), from which to start tuning them."""
        self.check_depth(1)
        raise NotImplementedError


class ImageTower(Tower):
    kind = "image"
    poolable = 0  # the blocks after which the mean patch token can be read

    def forward(self, pixels: Tensor, adaptation: Adaptation = FROZEN) -> Tensor:
        """Un-normalised fp32 features (images, features) of normalised `pixels` (images, 3, size, size)."""
        return self.read(pixels, adaptation).features

    def read(self, pixels: Tensor, adaptation: Adaptation = FROZEN) -> Reading:
        """The features, and whatever else `adaptation` asks to read."""
        raise NotImplementedError

    def project(self, states: Tensor) -> Tensor:
        """Map final-normed token `states` (..., width) to features, as the class token's are."""
        raise UserError(
            "This method projects tokens as CLIP projects its class token, and this image tower has no such "
            "projection. Use a backbone of CLIP's design, such as ViT-B/16."
        )


class Sentences:
    """Fixed token sequences, ready to be encoded again and again with different soft tokens."""

    def __call__(self, table: Tensor, adaptation: Adaptation = FROZEN) -> Tensor:
        """Un-normalised fp32 features (sets, sequences, features), for `table` (sets, soft tokens, width)."""
        raise NotImplementedError


class TextTower(Tower):
    kind = "text"
    tokenizer: Tokenizer
    device: torch.device

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """The vocabulary's fp32 embeddings (tokens, width), on the CPU."""
        raise NotImplementedError

    def prepare(
        self, sequences: Sequence[tuple[int, ...]], deep_rows: Sequence[int] = (), inserted: int = 0
    ) -> Sentences:
        """Arrange sequences for encoding.

        Args:
            sequences: Tokens without start, end or padding. `~s` stands for row s of the table of soft tokens.
            deep_rows: The table's rows whose states `Adaptation.replaced` replaces, in its order.
            inserted: The number of tokens that `Adaptation.inserted` will hold.
        """
        raise NotImplementedError

    @torch.no_grad()
    def encode(self, sequences: Sequence[tuple[int, ...]]) -> Tensor:
        """The frozen tower's un-normalised features (sequences, features) of sequences without soft tokens."""
        return self.prepare(sequences)(torch.zeros(1, 0, self.width, device=self.device))[0]

    def nearest_tokens(self, vectors: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """For `vectors` (n, width): the Euclidean distances (n, count) to the nearest embeddings, and their tokens."""
        vocabulary = self.embed(range(self.tokenizer.size))
        found = [torch.cdist(part, vocabulary).topk(count, largest=False) for part in vectors.cpu().split(256)]
        return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])
