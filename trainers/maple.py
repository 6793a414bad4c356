"""MaPLe (Khattak et al., 2023): deep text prompts, projected block by block into the image tower."""

import torch
from torch import Tensor, nn

from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Method
from atprompt.engine.trainer import Trainer


class CoupledPrompts(Method):
    keys = {"MAPLE": CONTEXT_KEYS | {"PROMPT_DEPTH": Option(-1, "prompted blocks in each tower", above=0)}}
    freezes_rest = True  # two soft tokens start as "a photo", and "of a" stays
    prompts_images = True

    def build(self) -> None:
        depth, misplace = self.options.PROMPT_DEPTH, 0
        self.clip.image.check_depth(depth)
        if self.anchors and self.anchors.PLACEMENT == "release":  # it assumes that all soft blocks have one length
            misplace = self.attribute_count() * (self.options.N_CTX - self.anchors.N_ATT)
        self.prompt = self.make_prompt(depth=depth, misplace=misplace)
        # F_j for each block. As in the release, those after the first start as copies of one layer.
        first, later = (nn.Linear(self.clip.text.width, self.clip.image.width) for _ in range(2))
        layers = [first, *[later] * (depth - 1)]
        self.coupling_weight = nn.Parameter(torch.stack([layer.weight for layer in layers]))
        self.coupling_bias = nn.Parameter(torch.stack([layer.bias for layer in layers]))

    def visual_prompts(self) -> Tensor:
        """Only the class soft tokens are projected, never the attributes'."""
        context = self.prompt.context_by_block()
        return torch.baddbmm(self.coupling_bias[..., None], self.coupling_weight, context.mT).mT


class MaPLe(Trainer):
    method = CoupledPrompts
    replayable = True


class ATPMaPLe(MaPLe):
    anchored = True
    replayable = True
