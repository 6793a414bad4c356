"""2SFS (Farina et al., 2025): tune both towers' LayerNorms, then a classifier that starts from their text features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from atprompt.backbones.adaptation import Adaptation
from atprompt.config.options import Option
from atprompt.engine.method import PRECISION_KEYS, Batch, classification, unit
from atprompt.engine.optim import Optimizer
from atprompt.prompts.names import find_classes

from .cliplora import CLIPLoRA, TunedTowers, schedule_keys


class NormsThenClassifier(TunedTowers):
    """The first stage's loss is the usual one. The LayerNorms outside the blocks stay frozen, as in the release."""

    keys = {
        "TWOSTAGE": {
            "FIRST_SHARE": Option(0.6, "the share of the steps that train the LayerNorms", at_least=0, at_most=1),
            **schedule_keys("TWOSTAGE"),
            **PRECISION_KEYS,
        }
    }
    has_classifier: Tensor

    def build(self) -> None:
        super().build()
        self.image_norms, self.text_norms = nn.Parameter(self.clip.image.norms()), nn.Parameter(self.clip.text.norms())
        self.classifier = nn.Parameter(torch.zeros(len(self.classes), self.clip.features))
        self.register_buffer("has_classifier", torch.tensor(False))

    def image_adaptation(self) -> Adaptation:
        return with_norms(self.image_norms)

    def text_adaptation(self) -> Adaptation:
        return with_norms(self.text_norms)

    @torch.no_grad()
    def start_classifier(self) -> None:
        self.classifier.copy_(self.text(self.classes))
        self.has_classifier.fill_(True)

    def classifier_losses(self, batch: Batch) -> dict[str, Tensor]:
        """The second stage: CE of s·u·norm(V), with the tuned image tower frozen."""
        with torch.no_grad():
            images = self.encode(batch["images"])
        return classification(self.logits(images, unit(self.classifier)), batch["labels"])

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """A trained class has its row of the classifier, and any other the tuned text tower's feature."""
        weight, bias = super().class_weights(classes)
        if self.has_classifier:
            learned = self.clip.scale * unit(self.classifier)
            rows = find_classes(classes, self.classes)
            weight = torch.stack([text if row is None else learned[row] for text, row in zip(weight, rows)])
        return weight, bias


def with_norms(norms: Tensor) -> Adaptation:
    """A tower has faster kernels for LayerNorms that need no gradient, so without gradients they are detached."""
    return Adaptation(norms=dict(enumerate(norms if torch.is_grad_enabled() else norms.detach())))


class TwoStage(CLIPLoRA):
    """Each stage has an optimiser and a schedule of its own."""

    method = NormsThenClassifier
    replayable = True
    model: NormsThenClassifier
    in_second_stage = False

    def build_optimizers(self) -> list[Optimizer]:
        stages = [[self.model.image_norms, self.model.text_norms], [self.model.classifier]]
        return [Optimizer([(tensor, 1.0) for tensor in stage], self.cfg.OPTIM, self.loss_scale) for stage in stages]

    @property
    def first_steps(self) -> int:
        return round(self.model.options.FIRST_SHARE * self.total_steps)

    def stage(self, step: int) -> range:
        return range(self.first_steps) if step < self.first_steps else range(self.first_steps, self.total_steps)

    def before_step(self, step: int) -> None:
        super().before_step(step)
        if step == self.first_steps:
            self.model.start_classifier()
        if step >= self.first_steps and not self.in_second_stage:  # a resumed run may begin past the first such step
            self.in_second_stage = True
            self.step.record_again()

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        if not self.in_second_stage:
            return super().forward_backward(batch)
        losses = self.model.classifier_losses(batch)
        self.optimizers[1].descend(losses["loss"])
        return losses
