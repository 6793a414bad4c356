"""ATPBlend: Blend, with a trained ATPKgCoOp prompt as its prior in place of the zero-shot one."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from atprompt import ridge
from atprompt.config.options import Option, never
from atprompt.config.tree import is_auto
from atprompt.console import progress
from atprompt.engine import models
from atprompt.engine.feed import rebatch
from atprompt.engine.method import Batch, unit
from atprompt.engine.optim import Optimizer
from atprompt.images.crops import mix
from atprompt.images.views import upload
from atprompt.runs.checkpoint import Checkpoint

from .blend import HEAD_KEYS, Blend, FittedHead, RidgeHead
from .kgcoop import GuidedContext

MAX_BATCH = 2048


class PromptedRidgeHead(RidgeHead, GuidedContext):
    """The same head, on the prior of a prompt that is trained as KgCoOp's is."""

    keys = {
        **GuidedContext.keys,
        "BLEND": HEAD_KEYS
        | {
            "VIEWS": Option(4, "crops of each image for the prompt, encoded once and reused in every epoch", above=0),
            "STEPS": Option(25, "the most steps in an epoch", above=0),
            "MAX_BATCH": Option(-1, f"what large sets' batches grow to: {MAX_BATCH}, or a size that you set", above=0),
            "FOLDS": Option(
                2, "further prompts, each trained without a share of the images in order to score it", above=1
            ),
            "HEAD_WEIGHT": Option(
                0.5, "is in the config files of version 0.1", needs=never("since the head chooses its own weight")
            ),
        },
    }

    def build(self) -> None:
        super().build()
        self.prompt = self.make_prompt()

    def text(self, classes: Sequence[str]) -> Tensor:
        return unit(self.prompt(classes))

    def load_tensors(self, tensors: dict[str, Tensor], source: object) -> None:
        """Format 1 kept a linear head among the trained tensors."""
        tensors = dict(tensors)
        if "head_weight" in tensors:
            head = {name: tensors.pop(f"head_{name}").to(self.clip.device) for name in ("weight", "bias")}
            self.state = FittedHead(head, {}, [])
        super().load_tensors(tensors, source)


class ATPBlend(Blend):
    method = PromptedRidgeHead
    anchored = True
    takes_steps = True
    replayable = True

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        super().choose_settings(cfg)
        batch, options = cfg.DATALOADER.TRAIN_X.BATCH_SIZE, cfg.TRAINER.BLEND
        if is_auto(options.MAX_BATCH):
            options.MAX_BATCH = MAX_BATCH if is_auto(batch) else batch

    def prepare(self) -> None:
        """Encode the prompt's budget of crops."""
        self.model.state = None
        feed, count = self.feeds["train"], self.cfg.TRAINER.BLEND.VIEWS
        chunks = [views for epoch in range(count) for views in feed.epoch(epoch, len(feed))]
        parts = []
        with progress("Encoding", count * len(feed), unit="view") as bar:
            for views in chunks:
                parts.append(self.model.frozen.by_batch(views))
                bar.update(len(views))
        self.bank = {"images": torch.cat(parts), "labels": torch.cat([feed.labels_of(views) for views in chunks])}
        self.bank_images = np.concatenate([views.index for views in chunks])

    def plan(self) -> tuple[int, int]:
        return self._plan_for(len(self.feeds["train"]))

    def _plan_for(self, images: int) -> tuple[int, int]:
        """A step costs as much as the class names, whatever its batch, so capping the steps keeps the time linear."""
        options, size = self.cfg.TRAINER.BLEND, min(self.cfg.DATALOADER.TRAIN_X.BATCH_SIZE, images)
        return max(size, min(images // options.STEPS, options.MAX_BATCH)), min(images // size, options.STEPS)

    def batches(self) -> Iterator[Batch]:
        return self._drawn(np.arange(len(self.bank_images)), self.epoch, self.batch_size, self.num_batches)

    def _drawn(self, views: np.ndarray, epoch: int, size: int, steps: int) -> Iterator[Batch]:
        """An epoch's batches from these rows of the bank."""
        order = mix(views.astype(np.uint64), self.cfg.SEED, epoch).argsort()
        drawn = upload(views[order[: size * steps]], self.device)
        return rebatch([{name: rows[drawn] for name, rows in self.bank.items()}], size)

    def _text_trained_on(self, images: np.ndarray) -> Tensor:
        """The class features of a prompt that is trained afresh, in the same way, on these images alone."""
        model = models.new_model(self.cfg, self.clip, self.model.classes)
        optimizer = Optimizer([(parameter, 1.0) for parameter in model.parameters()], self.cfg.OPTIM, self.loss_scale)
        views = np.flatnonzero(np.isin(self.bank_images, images))
        for epoch in range(self.max_epoch if len(images) else 0):
            optimizer.set_epoch(epoch, self.max_epoch)
            for batch in self._drawn(views, epoch, *self._plan_for(len(images))):
                optimizer.descend(model.losses(batch)["loss"])
        return model.text(model.classes).detach()

    def training_prior(self, images: Tensor, groups: Tensor, text: Tensor | None) -> ridge.Prior:
        """Each image is scored by a prompt that saw neither it nor a copy, which keeps the cross-validation honest."""
        labels, count = torch.from_numpy(self.feeds["train"].labels), self.cfg.TRAINER.BLEND.FOLDS
        folds = ridge.folds(ridge.copy_groups(self.model.by_tower(images), labels, groups), labels, count)
        priors = []
        with progress("Cross-validating the prompt", count, unit="fold") as bar:
            for fold in range(count):
                priors.append(self.prior_of(images, self._text_trained_on(np.flatnonzero(folds != fold))))
                bar.update()

        def prior(rows: Tensor) -> Tensor:
            by_fold = torch.stack([each(rows).cpu() for each in priors if callable(each)])
            return by_fold[folds[rows], torch.arange(len(rows))]

        return prior

    def finish_model(self) -> None:
        """Under best_val, the validation images choose the prompt, and the head is fitted on that."""
        if self.folder.best.is_file():
            models.load_into(self.model, Checkpoint.read(self.folder.best))
            self.progress.best = -torch.inf
        super().finish_model()
