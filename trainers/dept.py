"""DePT (Zhang et al., 2024), on CoOp: a separate head learns what is particular to the trained classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Batch, Method, Scorer, classification, unit
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.prompts.names import find_classes


class ChannelMap(nn.Module):
    """g(x) = γ ⊙ x + b."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.ones(features)), nn.Parameter(torch.zeros(features))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.scale, x)


class DecoupledHead(Method):
    keys = {
        "COOP": CONTEXT_KEYS,
        "LINEAR_PROBE": {
            "WEIGHT": Option(-1.0, "λ, the head's share of the loss and of the logits", at_least=0, at_most=1),
            "LR_MULT": Option(-1.0, "the head's multiple of the learning rate", at_least=0),
        },
    }
    told_half = True

    def build(self) -> None:
        self.prompt = self.make_prompt()
        self.image_map, self.text_map = ChannelMap(self.clip.features), ChannelMap(self.clip.features)
        self.head = nn.Linear(self.clip.features, len(self.classes))
        self.balance = self.cfg.TRAINER.LINEAR_PROBE.WEIGHT

    def rate_factor(self, parameter: str) -> float:
        return 1.0 if parameter.startswith("prompt.") else self.cfg.TRAINER.LINEAR_PROBE.LR_MULT

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """(1 − λ)·CE of the text logits + λ·CE of the head, on each image and its class's text, un-normalised."""
        images, labels, text = batch["images"], batch["labels"], self.prompt(self.classes)
        matching = classification(self.logits(images, unit(text)), labels)
        mapped = torch.cat([self.image_map(images), self.text_map(text.index_select(0, labels))])
        head = F.cross_entropy(self.head(mapped), labels.repeat(2))
        return matching | {"loss": (1 - self.balance) * matching["loss"] + self.balance * head}

    def scorer(self, classes: Sequence[str]) -> Scorer:
        """The head scores on another scale than text does, so it joins in only if every class was trained."""
        rows, text = find_classes(classes, self.classes), self.text(classes)
        if None in rows:
            return lambda images: self.logits(images, text)
        weight, bias = self.head.weight[torch.tensor(rows)], self.head.bias[torch.tensor(rows)]

        def score(images: Tensor) -> Tensor:
            head = F.linear(self.image_map(images), weight, bias)
            return self.logits(images, text).lerp(head, self.balance)

        return score

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        require(
            None in find_classes(classes, self.classes),
            "DePT's head reads un-normalised features, so its trained classes have no plain weights. Export ONNX.",
        )
        return super().class_weights(classes)


class DePT(Trainer):
    method = DecoupledHead
    replayable = True


class ATPDePT(DePT):
    anchored = True
    replayable = True
