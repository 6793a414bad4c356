"""MaPLe (Khattak et al., 2023): deep text prompts, projected block by block into the image tower."""

import torch
from torch import Tensor, nn

from atprompt.engine.method import CONTEXT_KEYS, Method
from atprompt.engine.releases import Release
from atprompt.engine.trainer import Trainer
from atprompt.prompts.layout import CONTEXT


class CoupledPrompts(Method):
    keys = {"MAPLE": CONTEXT_KEYS | {"PROMPT_DEPTH": -1}}
    freezes_rest = True  # two soft tokens start as "a photo", and "of a" stays
    prompts_images = True
    release_marker = (r"compound_prompt|proj\.", 2)

    def build(self) -> None:
        depth, misplace = self.options.PROMPT_DEPTH, 0
        self.clip.vit.check_depth(depth)
        if self.anchors and self.anchors.PLACEMENT == "release":  # it assumes that all soft blocks have one length
            misplace = self.attribute_count() * (self.options.N_CTX - self.anchors.N_ATT)
        self.prompt = self.make_prompt(depth=depth, misplace=misplace)
        # F_j for each block. As in the release, those after the first start as copies of one layer.
        first, later = (nn.Linear(self.clip.width, self.clip.vit.width) for _ in range(2))
        layers = [first, *[later] * (depth - 1)]
        self.coupling_weight = nn.Parameter(torch.stack([layer.weight for layer in layers]))
        self.coupling_bias = nn.Parameter(torch.stack([layer.bias for layer in layers]))

    def visual_prompts(self) -> Tensor:
        """Only the class soft tokens are projected, never the attributes'."""
        context = self.prompt.context_by_block()
        return torch.baddbmm(self.coupling_bias[..., None], self.coupling_weight, context.mT).mT

    @classmethod
    def from_release(cls, release: Release) -> dict[str, Tensor]:
        tensors, deep = release.prompt(cls), release.stack("compound_prompts_text.{}")
        release.settings["TRAINER.MAPLE.PROMPT_DEPTH"] = 1 + len(deep)
        if deep:
            tensors[f"prompt.deep.{CONTEXT}"] = release.join(deep)
        for kind in ("weight", "bias"):
            later = release.stack(f"compound_prompt_projections.{{}}.{kind}")
            tensors[f"coupling_{kind}"] = release.join([release[f"proj.{kind}"], *later])
        return tensors


class MaPLe(Trainer):
    method = CoupledPrompts


class ATPMaPLe(MaPLe):
    anchored = True
