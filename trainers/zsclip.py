"""Zero-shot CLIP (Radford et al., 2021): hand-written sentences, and nothing learned."""

from collections.abc import Sequence

import torch
from torch import Tensor
from yacs.config import CfgNode

from atprompt.engine.method import PRECISION_KEYS, Method, unit
from atprompt.engine.trainer import Trainer
from atprompt.prompts.layout import Layout, Text
from atprompt.prompts.names import check_readable, template_features

ENSEMBLE = [
    "itap of a {}.",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
]


class Templates(Method):
    """The mean of the normalised features of the layout's sentences."""

    keys = {"COOP": PRECISION_KEYS}

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        return [Text(cfg.DATASET.TEMPLATE)]

    def build(self) -> None:
        self.templates = [segment.text for segment in self.layout if isinstance(segment, Text)]

    def text(self, classes: Sequence[str]) -> Tensor:
        check_readable(self.clip.tokenizer, classes)
        features = [unit(template_features(self.clip, template, classes)) for template in self.templates]
        return unit(torch.stack(features).mean(0))


class TemplateEnsemble(Templates):
    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        """The seven were selected on ImageNet; every other dataset adds its own."""
        own = [] if cfg.DATASET.NAME == "ImageNet" else [cfg.DATASET.TEMPLATE]
        return [Text(template) for template in ENSEMBLE + own]


class ZeroshotCLIP(Trainer):
    method = Templates
    learns = False


class ZeroshotCLIP2(ZeroshotCLIP):
    method = TemplateEnsemble
