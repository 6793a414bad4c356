"""MMRL++ (Guo and Gu, 2025): tokens from one shared space join the upper blocks of both towers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.towers import Tower
from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, PRECISION_KEYS, Batch, Method, Scorer, classification, unit
from atprompt.engine.step import side_by_side
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.prompts.layout import Layout, Text
from atprompt.prompts.names import find_classes
from atprompt.prompts.prompt import Prompt

REPRESENTATION_KEYS = {
    "N_REP_TOKENS": Option(5, "representation tokens", above=0, at_most=64),
    "REP_DIM": Option(512, "the width of their shared space", above=0),
    "FIRST_BLOCK": Option(5, "the block, counted from 0, before which they join each tower", above=0),
    "RES_LORA_DIM": Option(4, "the rank of each block's change to its tower's aligner", above=0),
    "PROJ_LORA_DIM": Option(64, "the rank of the change to the projection that reads them", above=0),
    "ALPHA": Option(0.7, "α, the class token's share of the loss and of the logits", at_least=0, at_most=1),
    "BETA": Option(-1.0, "β, the share of a later block's own tokens in their states", at_least=0, at_most=1),
    "REG_WEIGHT": Option(-1.0, "λ, the weight of the pull towards the frozen features", at_least=0),
    **PRECISION_KEYS,
}


class Residual(nn.Module):
    """A·B, of shape (..., rows, columns). It starts at zero."""

    def __init__(self, *shape: int, rank: int) -> None:
        super().__init__()
        *stack, rows, columns = shape
        self.a = nn.Parameter(torch.empty(*stack, rows, rank).uniform_(-(rank**-0.5), rank**-0.5))
        self.b = nn.Parameter(torch.zeros(*stack, rank, columns))


class Aligner(nn.Module):
    """From the shared space into each of a tower's upper blocks: r_j = R·(W + A_j·B_j)ᵀ + b_j."""

    def __init__(self, tower: Tower, options: CfgNode) -> None:
        super().__init__()
        tower.check_depth(1)
        self.first, self.share = options.FIRST_BLOCK, options.BETA
        blocks = tower.depth - self.first
        require(
            blocks > 0,
            f"The {tower.kind} tower has only {tower.depth} blocks. Set TRAINER.MMRLPP.FIRST_BLOCK below that.",
        )
        shared = nn.Linear(options.REP_DIM, tower.width)
        self.weight = shared.weight
        self.bias = nn.Parameter(shared.bias.detach().repeat(blocks, 1))
        self.residual = Residual(blocks, tower.width, options.REP_DIM, rank=options.RES_LORA_DIM)

    def forward(self, space: Tensor) -> Tokens:
        by_block = space @ self.residual.b.mT @ self.residual.a.mT + self.bias[:, None]
        return Tokens(F.linear(space, self.weight) + by_block, self.first, self.share)


def drift(features: Tensor, frozen: Tensor) -> Tensor:
    """1 − mean cos."""
    return 1 - (unit(features) * unit(frozen)).sum(-1).mean()


class SharedRepresentation(Method):
    """A row of `encode` holds two image features: u of the class token, and v of the representation tokens."""

    keys = {"MMRLPP": REPRESENTATION_KEYS}
    prompts_images = True
    told_half = True

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        return super().make_layout(cfg, anchored) if anchored else [Text(cfg.DATASET.TEMPLATE)]

    def build(self) -> None:
        options, image = self.options, self.clip.image
        self.space = nn.Parameter(0.02 * torch.randn(options.N_REP_TOKENS, options.REP_DIM))
        self.image_aligner, self.text_aligner = Aligner(image, options), Aligner(self.clip.text, options)
        image.project(torch.zeros(image.width, device=self.clip.device))  # a tower without a projection refuses
        self.projection = Residual(image.width, image.features, rank=options.PROJ_LORA_DIM)
        if self.anchors:
            self.prompt = self.make_prompt(inserted=options.N_REP_TOKENS)
        else:  # on another dataset, a trained model reads that dataset's template
            self.layout = self.make_layout(self.cfg, anchored=False)
            self.prompt = Prompt(self.clip, [self.layout], self.classes, inserted=options.N_REP_TOKENS)

    def text(self, classes: Sequence[str]) -> Tensor:
        return unit(self.prompt(classes, adaptation=Adaptation(inserted=self.text_aligner(self.space))))

    def image_adaptation(self) -> Adaptation:
        return Adaptation(inserted=self.image_aligner(self.space), read_inserted=True)

    def project(self, states: Tensor) -> Tensor:
        """v = h·(P + A·B), for the mean state h of the representation tokens."""
        return self.clip.image.project(states) + states @ self.projection.a @ self.projection.b

    def encode(self, pixels: Tensor) -> Tensor:
        reading = self.clip.image.read(pixels, self.image_adaptation())
        assert reading.inserted is not None
        return torch.cat([reading.features, self.project(reading.inserted.mean(1))], 1)

    def embedding(self, images: Tensor) -> Tensor:
        return unit(images[:, : self.clip.features])

    @cached_property
    def frozen_text(self) -> Tensor:
        return self.zero_shot_text(self.classes)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """α·CE(u·t) + (1 − α)·CE(v·t) + λ·[(1 − mean cos(u, ū)) + (1 − mean cos(t, t̄))]."""
        tower, labels, alpha = self.clip.image, batch["labels"], self.options.ALPHA
        adaptation = replace(self.image_adaptation(), read_plain=True)

        def read_images() -> Tensor:
            reading = tower.read(batch["images"], adaptation)
            assert reading.inserted is not None and reading.plain is not None
            return torch.cat([reading.features, reading.plain, reading.inserted.mean(1)], 1)

        read, text = side_by_side(read_images, lambda: self.text(self.classes), self.clip.device)
        images, frozen_images, states = read.split([tower.features, tower.features, tower.width], 1)
        by_class, by_tokens = self.logits(images, text), self.logits(self.project(states), text)
        matching = alpha * F.cross_entropy(by_class, labels) + (1 - alpha) * F.cross_entropy(by_tokens, labels)
        pull = drift(images, frozen_images) + drift(text, self.frozen_text)
        scalars = classification(by_tokens.lerp(by_class, alpha), labels)
        return scalars | {"loss": matching + self.options.REG_WEIGHT * pull}

    def scorer(self, classes: Sequence[str]) -> Scorer:
        """v is particular to the trained classes, so it joins in only if every class was trained."""
        text, size = self.text(classes), self.clip.features
        if None in find_classes(classes, self.classes):
            return lambda images: self.logits(images[:, :size], text)

        def score(images: Tensor) -> Tensor:
            by_class, by_tokens = self.logits(images[:, :size], text), self.logits(images[:, size:], text)
            return by_tokens.lerp(by_class, self.options.ALPHA)

        return score


class AnchoredRepresentation(SharedRepresentation):
    """ATPrompt's layout stands in for the template, which is still what the text features are pulled towards."""

    keys = {"MMRLPP": REPRESENTATION_KEYS | CONTEXT_KEYS}


class MMRLpp(Trainer):
    method = SharedRepresentation
    replayable = True


class ATPMMRLpp(MMRLpp):
    method = AnchoredRepresentation
    anchored = True
    replayable = True
