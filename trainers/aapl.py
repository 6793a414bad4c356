"""AAPL (Kim et al., 2024): CoCoOp whose meta-net is taught to tell augmentations apart, whatever the class."""

import numpy as np
import torch
from torch import Tensor

from atprompt.config.tree import AUTO
from atprompt.engine.feed import Loaded, frozen
from atprompt.engine.method import Batch, classification
from atprompt.engine.trainer import Trainer
from atprompt.errors import one_of, require
from atprompt.images.augment import NONE, augmented, kinds_of
from atprompt.images.crops import mix, uniform
from atprompt.images.views import Views, upload
from atprompt.profiling.tokens import PROFILED_IMAGES, profile

from .cocoop import ConditionalContext

TEMPERATURE = 0.1  # of the sampling weights


class DeltaMetaTokens(ConditionalContext):
    keys = {
        "AAPL": {
            "N_ATTR": -1,
            "ATTR_INIT": AUTO,
            "CLASS_TOKEN_POSITION": AUTO,
            "PREC": "fp16",
            "ALPHA": -1.0,
            "BETA": 1.0,
            "MARGIN": 0.2,
            "LOSS": "adtriplet",  # or triplet (Table 5)
            "CONSTRAINTS": 4,  # or 2 (Figure 5)
            "DISTANCE": "squared",  # as released; Eq. 4 has plain
            "AUGMENTATIONS": ["all"],  # names, or good or bad (Table 6)
            "SPACE": "normalized",  # as released; or pixel
            "WEIGHTED_SAMPLING": False,  # Table 7
        }
    }
    length_name, init_name = "N_ATTR", "ATTR_INIT"
    release_marker = ("learnable_attr$", 3)
    release_context = "learnable_attr"

    def build(self) -> None:
        super().build()
        one_of("AAPL loss", self.options.LOSS, ["adtriplet", "triplet"])
        one_of("AAPL distance", self.options.DISTANCE, ["squared", "plain"])
        one_of("AAPL augmentation space", self.options.SPACE, ["normalized", "pixel"])
        one_of("number of AAPL constraints", str(self.options.CONSTRAINTS), ["4", "2"])
        self.kinds = kinds_of(self.options.AUGMENTATIONS)
        require(
            len(self.kinds) >= 2, "AAPL contrasts two augmentations. List two or more in TRAINER.AAPL.AUGMENTATIONS."
        )

    def triplet(self, anchor: Tensor, same_augmentation: Tensor, same_class: Tensor) -> Tensor:
        """max(0, D(a, p) − D(a, n) + m). AdTriplet's positive shares the augmentation; a plain triplet's, the class."""
        gaps = anchor - torch.stack([same_augmentation, same_class])
        distances = gaps.square().sum(-1) if self.options.DISTANCE == "squared" else gaps.norm(dim=-1)
        positive, negative = distances if self.options.LOSS == "adtriplet" else distances.flip(0)
        return (positive - negative + self.options.MARGIN).relu().mean()

    def adtriplet(self, tokens: Tensor) -> Tensor:
        """Eq. 4 and 5, from meta tokens (batch, [image 1, image 2], [clean, A, B], width)."""
        d1a, d1b, d2a, d2b = (tokens[:, :, 1:] - tokens[:, :, :1]).flatten(1, 2).unbind(1)
        if self.options.CONSTRAINTS == 2:
            return self.triplet(d1b, d2b, d1a)
        return self.triplet(torch.cat([d1a, d2b]), torch.cat([d2a, d1b]), torch.cat([d1b, d2a])) * 2

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """α·AdTriplet + β·CE. The cross-entropy sees only the first image, unaugmented."""
        tokens = self.meta_tokens(batch["images"])
        logits = self.conditional_logits(batch["images"][:, 0, 0], tokens[:, 0, 0], self.classes)
        plain, adtriplet = classification(logits, batch["labels"]), self.adtriplet(tokens)
        total = self.options.ALPHA * adtriplet + self.options.BETA * plain["loss"]
        return plain | {"loss": total, "ce": plain["loss"], "adtriplet": adtriplet}


class AAPL(Trainer):
    method = DeltaMetaTokens
    draws_own_views = True
    model: DeltaMetaTokens

    def check_task(self, eval_only: bool) -> None:
        super().check_task(eval_only)
        require(eval_only or self.num_classes >= 2, "AAPL pairs images of two classes, and this dataset has one.")

    def partners(self, views: Views) -> Views:
        """For each view: another class at random, one of its images at random, and a crop of its own."""
        labels, draws = self.feeds["train"].labels, uniform(mix(views.keys, 1), 2)
        other = (labels[views.index] + 1 + (draws[:, 0] * (self.num_classes - 1)).astype(int)) % self.num_classes
        counts = np.bincount(labels)
        index = labels.argsort(kind="stable")[
            (counts.cumsum() - counts)[other] + (draws[:, 1] * counts[other]).astype(int)
        ]
        return Views(views.images, index, mix(views.images.digests[index], views.keys), views.crop)

    def augmentation_pairs(self, views: Views) -> np.ndarray:
        """A and B for each view, drawn without replacement from softmax(−silhouette / 0.1) by Gumbel's trick."""
        kinds = self.model.kinds
        silhouettes = self.carried["silhouettes"].cpu().numpy() if "silhouettes" in self.carried else 0
        gumbel = -np.log(-np.log(uniform(mix(views.keys, 2), len(kinds))))
        return kinds[(silhouettes / TEMPERATURE - gumbel).argsort(1)[:, :2]]

    def inputs(self, views: Views | Loaded) -> Batch:
        """Features (views, [image 1, image 2], [clean, A, B], features). None depends on what is trained."""
        assert isinstance(views, Views)
        partners, (a, b) = self.partners(views), self.augmentation_pairs(views).T
        plan = [(views, a), (views, b), (partners, np.full_like(a, NONE)), (partners, a), (partners, b)]
        others = augmented(
            Views.join([part for part, _ in plan]),
            np.concatenate([kinds for _, kinds in plan]),
            np.concatenate([mix(views.keys, 3 + i) for i in range(len(plan))]),
            pixel_space=self.model.options.SPACE == "pixel",
        )
        images = torch.cat([frozen(self.model, views), frozen(self.model, others)])
        return {
            "images": images.view(2, 3, len(views), -1).permute(2, 0, 1, 3),
            "labels": self.feeds["train"].labels_of(views),
        }

    def after_epoch(self) -> None:
        if self.model.options.WEIGHTED_SAMPLING and self.epoch + 1 < self.max_epoch:
            feed = self.feeds.get("val") or self.feeds["train"]  # never test images
            views, seed = feed.images.centred()[:PROFILED_IMAGES], (self.cfg.SEED, self.epoch)
            scores = profile(self.model, views, self.model.kinds, seed).silhouettes
            self.carried["silhouettes"] = upload(np.array(list(scores.values())), self.device)
        super().after_epoch()


class ATPAAPL(AAPL):
    """Both papers together, which neither tried: AAPL with attribute anchors."""

    anchored = True

    @classmethod
    def release_names(cls) -> list[str]:
        return []
