"""PromptSRC (Khattak et al., 2023): deep prompts in both towers, regularised by CLIP and averaged over epochs."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.backbones import library
from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Batch, Method, classification, unit
from atprompt.engine.trainer import Trainer
from atprompt.images.loaded import Loaded
from atprompt.images.views import Views
from atprompt.prompts.names import template_features

TEMPLATES = [template("{}") for template in library.module("zero_shot_metadata").OPENAI_IMAGENET_TEMPLATES[:60]]
PROMPT_KEYS = {
    "N_CTX_TEXT": CONTEXT_KEYS["N_CTX"],
    "N_CTX_VISION": Option(4, "soft tokens in each prompted block of the image tower", above=0),
    "PROMPT_DEPTH_VISION": Option(-1, "prompted blocks in the image tower", above=0),
    **{name: option for name, option in CONTEXT_KEYS.items() if name != "N_CTX"},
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
        self.clip.image.check_depth(self.options.PROMPT_DEPTH_VISION)
        shape = (self.options.PROMPT_DEPTH_VISION, self.options.N_CTX_VISION, self.clip.image.width)
        self.visual = nn.Parameter(0.02 * torch.randn(shape))

    def visual_prompts(self) -> Tensor:
        return self.visual


class SelfRegulatedPrompts(VisualPrompts):
    keys = {
        "PROMPTSRC": PROMPT_KEYS
        | {
            "PROMPT_DEPTH_TEXT": Option(-1, "prompted blocks in the text tower", above=0),
            "TEXT_LOSS_WEIGHT": Option(25.0, "the weight of the pull to the frozen text features", at_least=0),
            "IMAGE_LOSS_WEIGHT": Option(10.0, "the weight of the pull to the frozen image features", at_least=0),
            "GPA_MEAN": Option(
                -1.0, "the epoch that weighs most in the averaged prompts", at_least=0, of_schedule=True
            ),
            "GPA_STD": Option(-1.0, "the deviation of those weights, in epochs", above=0, of_schedule=True),
        }
    }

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


class PromptSRC(Trainer):
    method = SelfRegulatedPrompts
    replayable = True

    def inputs(self, views: Views | Loaded) -> Batch:
        return super().inputs(views) | {"frozen": self.model.frozen.by_batch(views)}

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
    replayable = True
