"""KgCoOp (Yao et al., 2023): CoOp, held close to the hand-written prompt's class features."""

from functools import cached_property

from torch import Tensor

from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Batch, Method, classification
from atprompt.engine.trainer import Trainer


class GuidedContext(Method):
    keys = {
        "COOP": CONTEXT_KEYS | {"W": Option(8.0, "the weight of the pull towards the template's features", at_least=0)}
    }

    @cached_property
    def handwritten(self) -> Tensor:
        return self.zero_shot_text(self.classes)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """CE + W·(1 − mean cos(t, t⁰))."""
        text = self.text(self.classes)
        drift = 1 - (text * self.handwritten).sum(-1).mean()
        return classification(self.logits(batch["images"], text), batch["labels"], self.options.W * drift)


class KgCoOp(Trainer):
    method = GuidedContext
    replayable = True


class ATPKgCoOp(KgCoOp):
    anchored = True
    replayable = True
