"""PromptSRC (Khattak et al., 2023): deep prompts in both towers, regularised by CLIP and averaged over epochs."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.clip import library
from atprompt.config.tree import AUTO
from atprompt.engine.feed import Loaded, frozen
from atprompt.engine.method import Batch, Method, classification, unit
from atprompt.engine.releases import Release
from atprompt.engine.trainer import Trainer
from atprompt.images.views import Views
from atprompt.prompts.layout import CONTEXT
from atprompt.prompts.prompt import template_features

TEMPLATES = [template("{}") for template in library.module("zero_shot_metadata").OPENAI_IMAGENET_TEMPLATES[:60]]
PROMPT_KEYS = {
    "N_CTX_TEXT": -1,
    "N_CTX_VISION": 4,
    "PROMPT_DEPTH_VISION": -1,
    "CTX_INIT": AUTO,
    "CLASS_TOKEN_POSITION": AUTO,
    "PREC": "fp16",
}


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    """Σ KL(softmax target ‖ softmax logits) / (B·C)."""
    return F.kl_div(logits.log_softmax(1), target.log_softmax(1), reduction="sum", log_target=True) / logits.numel()


class VisualPrompts(Method):
    """Independent soft tokens for each prompted block of the image tower."""

    length_name = "N_CTX_TEXT"
    freezes_rest = True
    prompts_images = True

    def build(self) -> None:
        self.clip.vit.check_depth(self.options.PROMPT_DEPTH_VISION)
        shape = (self.options.PROMPT_DEPTH_VISION, self.options.N_CTX_VISION, self.clip.vit.width)
        self.visual = nn.Parameter(0.02 * torch.randn(shape))

    def visual_prompts(self) -> Tensor:
        return self.visual

    @classmethod
    def from_release(cls, release: Release) -> dict[str, Tensor]:
        deep = release.stack("image_encoder.transformer.resblocks.{}.VPT_shallow", first=1)
        visual, group = release.join([release["image_encoder.VPT"], *deep]), f"TRAINER.{cls.group()}"
        release.settings |= {f"{group}.PROMPT_DEPTH_VISION": len(visual), f"{group}.N_CTX_VISION": visual.shape[1]}
        return {"visual": visual}


class SelfRegulatedPrompts(VisualPrompts):
    keys = {
        "PROMPTSRC": PROMPT_KEYS
        | {
            "PROMPT_DEPTH_TEXT": -1,
            "TEXT_LOSS_WEIGHT": 25.0,
            "IMAGE_LOSS_WEIGHT": 10.0,
            "GPA_MEAN": -1.0,
            "GPA_STD": -1.0,
        }
    }
    release_marker = (r"image_encoder\.VPT$|.*\.VPT_shallow$", 2)

    def build(self) -> None:
        super().build()
        self.prompt = self.make_prompt(depth=self.options.PROMPT_DEPTH_TEXT)

    @cached_property
    def frozen_text(self) -> Tensor:
        """t̄: the un-normalised features of many templates, averaged and then normalised."""
        return unit(torch.stack([template_features(self.clip, t, self.classes) for t in TEMPLATES]).mean(0))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """CE + 25·mean|t − t̄| + 10·mean|u − ū| + KL from the frozen logits."""
        images, text = self.both_towers(batch["images"])
        logits = self.logits(images, text)
        agreement = (
            self.options.TEXT_LOSS_WEIGHT * F.l1_loss(text, self.frozen_text)
            + self.options.IMAGE_LOSS_WEIGHT * F.l1_loss(unit(images), unit(batch["frozen"]))
            + divergence(logits, self.logits(batch["frozen"], self.frozen_text))
        )
        return classification(logits, batch["labels"], agreement)

    @classmethod
    def from_release(cls, release: Release) -> dict[str, Tensor]:
        deep = release.stack("text_encoder.transformer.resblocks.{}.VPT_shallow", first=1)
        release.settings["TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT"] = 1 + len(deep)
        tensors = super().from_release(release) | release.prompt(cls)
        return tensors | ({f"prompt.deep.{CONTEXT}": release.join(deep)} if deep else {})


class PromptSRC(Trainer):
    method = SelfRegulatedPrompts

    def inputs(self, views: Views | Loaded) -> Batch:
        return super().inputs(views) | {"frozen": frozen(self.model, views)}

    def after_epoch(self) -> None:
        """Add this epoch's prompts to their Gaussian-weighted average."""
        options, epochs = self.model.options, torch.arange(1, self.max_epoch + 1, dtype=torch.float64)
        weight = (-0.5 * ((epochs - options.GPA_MEAN) / options.GPA_STD) ** 2).softmax(0)[self.epoch].item()
        for name, tensor in self.model.state_dict().items():
            self.carried[name] = self.carried.get(name, 0) + weight * tensor
        super().after_epoch()

    def finish_model(self) -> None:
        if self.carried:
            self.model.load_state_dict(self.carried)


class ATPPromptSRC(PromptSRC):
    anchored = True
