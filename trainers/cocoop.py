"""CoCoOp (Zhou et al., 2022): a meta-net shifts the class soft tokens for each image."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Batch, Method, Scorer, classification, unit
from atprompt.engine.trainer import Trainer
from atprompt.errors import UserError, require
from atprompt.images.augment import NAMES, augmented
from atprompt.images.crops import mix, uniform
from atprompt.images.loaded import Loaded
from atprompt.images.views import Views

PROMPTS_AT_ONCE = 2**16  # images × classes whose features are held together at test time


class ConditionalContext(Method):
    keys = {
        "COCOOP": CONTEXT_KEYS
        | {"AUGMENT": Option(False, "train with the meta-net on augmented images (AAPL's Table 1)")}
    }
    conditional = True

    def build(self) -> None:
        self.prompt = self.make_prompt()
        features, hidden = self.clip.features, self.clip.features // 16
        layers = OrderedDict(
            linear1=nn.Linear(features, hidden), relu=nn.ReLU(), linear2=nn.Linear(hidden, self.clip.text.width)
        )
        self.meta_net = nn.Sequential(layers)

    def meta_tokens(self, images: Tensor) -> Tensor:
        """π = h(u), on the normalised feature."""
        return self.meta_net(unit(images))

    def conditional_logits(self, images: Tensor, tokens: Tensor, classes: Sequence[str]) -> Tensor:
        text = unit(self.prompt(classes, shift=tokens))  # (images, classes, features)
        return self.clip.scale * (text @ unit(images)[..., None]).squeeze(-1) + self.clip.bias

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        tokens = self.meta_tokens(batch.get("conditions", batch["images"]))
        return classification(self.conditional_logits(batch["images"], tokens, self.classes), batch["labels"])

    def scorer(self, classes: Sequence[str]) -> Scorer:
        self.prompt.sentences(classes)  # refuses a name that is too long before any image is read

        def score(images: Tensor) -> Tensor:
            parts = images.split(max(1, PROMPTS_AT_ONCE // len(classes)))
            return torch.cat([self.conditional_logits(part, self.meta_tokens(part), classes) for part in parts])

        return score

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        raise UserError(
            "This method writes new prompts for every image, so it has no fixed class weights. Use predict."
        )


class CoCoOp(Trainer):
    method = ConditionalContext
    replayable = True

    def inputs(self, views: Views | Loaded) -> Batch:
        batch = super().inputs(views)
        if self.model.options.AUGMENT:
            require(isinstance(views, Views), "TRAINER.COCOOP.AUGMENT works only with the papers' transforms.")
            assert isinstance(views, Views)
            kinds = (uniform(mix(views.keys, 1), 1)[:, 0] * len(NAMES)).astype(int)
            batch["conditions"] = self.model.frozen.by_batch(augmented(views, kinds, mix(views.keys, 2)))
        return batch


class ATPCoCoOp(CoCoOp):
    anchored = True
    replayable = True
