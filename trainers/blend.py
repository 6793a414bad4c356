"""ATPBlend, our own method and the default of `fit`. It is in neither paper.

Learned prompts make unseen classes worse than no training at all, so here training speaks only about what it saw:

- Trained classes are ranked by an ATPKgCoOp prompt plus a closed-form Gaussian discriminant (Wang et al., 2024).
- Unseen classes are ranked by zero-shot CLIP, unchanged.
- When both kinds compete, zero-shot CLIP decides how much probability each group gets.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.config.options import Option
from atprompt.config.tree import is_auto
from atprompt.console import progress
from atprompt.engine.feed import rebatch
from atprompt.engine.method import Batch, Scorer, unit
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.crops import mix
from atprompt.images.views import upload
from atprompt.prompts.names import find_classes, template_features

from .kgcoop import GuidedContext

MAX_BATCH = 2048
ENOUGH_SHOTS = 16


def discriminant(features: Tensor, labels: Tensor, shots: Tensor) -> tuple[Tensor, Tensor]:
    """Weight and bias of the classifier for equally likely Gaussians with one shrunk covariance.

    `shots` are each class's distinct images. The mean of a few lies off centre, which would count against its class
    by half the expected squared distance, so the bias gives that back.
    """
    features, labels, size = features.cpu(), labels.cpu(), features.shape[1]
    means = torch.zeros(len(shots), size).index_add(0, labels, features) / labels.bincount()[:, None]
    centred = features - means[labels]
    covariance = (centred.T @ centred).double() / len(features)
    ridge = (covariance.trace() / (len(features) - 1)).clamp(min=1e-6)
    precision = torch.linalg.inv(covariance + ridge * torch.eye(size))
    middle = means.double().mean(0)  # measured from here, logits stay small; no probability changes
    weight = (means - middle) @ precision
    bias = -0.5 * (weight * (means + middle)).sum(1) + 0.5 * (precision * covariance).sum() / shots
    return weight.float(), (bias - bias.mean()).float()


class Blend(GuidedContext):
    keys = {
        **GuidedContext.keys,
        "BLEND": {
            "VIEWS": Option(4, "crops of each image, encoded once and reused in every epoch", above=0),
            "STEPS": Option(25, "in an epoch, at most", above=0),
            "MAX_BATCH": Option(
                -1, "what the batch grows to on large sets; by default 2048, or a batch size that you set", above=0
            ),
            "HEAD_WEIGHT": Option(0.5, "at 16 shots or more; it falls to 0 at one, where a head does harm", at_least=0),
        },
    }

    def build(self) -> None:
        super().build()
        self.register_buffer("head_weight", torch.zeros(len(self.classes), self.clip.features))
        self.register_buffer("head_bias", torch.zeros(len(self.classes)))

    def groups(self, classes: Sequence[str]) -> tuple[list[int], list[int], list[int]]:
        """Which of `classes` are trained, which are unseen, and the trained ones' rows of the head."""
        rows = find_classes(classes, self.classes)
        trained, unseen = ([i for i, row in enumerate(rows) if (row is None) == absent] for absent in (False, True))
        return trained, unseen, [row for row in rows if row is not None]

    def zero_shot(self, classes: Sequence[str]) -> Tensor:
        return self.clip.scale * unit(template_features(self.clip, self.cfg.DATASET.TEMPLATE, classes))

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        trained, unseen, rows = self.groups(classes)
        require(
            not (trained and unseen),
            "A mix of trained and unseen classes is not linear. Export ONNX, or one kind alone.",
        )
        if unseen:
            return self.zero_shot(classes), self.get_buffer("head_bias").new_zeros(len(classes))
        text, _ = super().class_weights(classes)
        return text + self.get_buffer("head_weight")[rows], self.get_buffer("head_bias")[rows]

    def scorer(self, classes: Sequence[str]) -> Scorer:
        trained, unseen, _ = self.groups(classes)
        if not (trained and unseen):
            return super().scorer(classes)
        ordered = [classes[i] for i in trained + unseen]
        within = [super(Blend, self).scorer([classes[i] for i in group]) for group in (trained, unseen)]
        judge = self.zero_shot(ordered)
        back = torch.tensor(trained + unseen, device=judge.device).argsort()

        def score(images: Tensor) -> Tensor:
            shares = F.linear(unit(images), judge).split([len(trained), len(unseen)], 1)
            logits = [
                rank(images).log_softmax(1) + share.logsumexp(1, keepdim=True) for rank, share in zip(within, shares)
            ]
            return torch.cat(logits, 1).index_select(1, back)

        return score


class ATPBlend(Trainer):
    method = Blend
    anchored = True
    draws_own_views = True

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        batch, options = cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.TRAINER.BLEND
        if is_auto(options.MAX_BATCH):
            options.MAX_BATCH = MAX_BATCH if is_auto(batch) else batch

    def prepare(self) -> None:
        """Encode the budget of views, and fit the head to them."""
        feed, options = self.feeds["train"], self.cfg.TRAINER.BLEND
        chunks = [views for epoch in range(options.VIEWS) for views in feed.epoch(epoch, len(feed))]
        parts = []
        with progress("Encoding", options.VIEWS * len(feed), unit="view") as bar:
            for views in chunks:
                parts.append(self.model.frozen.by_batch(views))
                bar.update(len(views))
        self.bank = {"images": torch.cat(parts), "labels": torch.cat([feed.labels_of(views) for views in chunks])}
        shots = torch.from_numpy(np.bincount(feed.labels))
        trust = min(1.0, (1 / (1 / shots).mean().item() - 1) / (ENOUGH_SHOTS - 1))  # small classes weigh most
        head = discriminant(unit(self.bank["images"]), self.bank["labels"], shots)
        for name, tensor in zip(("head_weight", "head_bias"), head):
            self.model.get_buffer(name).copy_(options.HEAD_WEIGHT * trust * tensor)

    def plan(self) -> tuple[int, int]:
        """A step costs as much as the class names, whatever its batch, so capping the steps keeps the time linear."""
        (size, steps), most = super().plan(), self.cfg.TRAINER.BLEND.STEPS
        return max(size, min(len(self.feeds["train"]) // most, self.cfg.TRAINER.BLEND.MAX_BATCH)), min(steps, most)

    def batches(self) -> Iterator[Batch]:
        order = mix(np.arange(len(self.bank["labels"]), dtype=np.uint64), self.cfg.SEED, self.epoch).argsort()
        drawn = upload(order[: self.batch_size * self.num_batches], self.device)
        return rebatch([{name: rows[drawn] for name, rows in self.bank.items()}], self.batch_size)
