"""AAPL (Kim et al., 2024): CoCoOp whose meta-net is taught to tell augmentations apart, whatever the class."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from atprompt.config.options import Option
from atprompt.engine.method import CONTEXT_KEYS, Batch, classification
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.augment import NAMES, NONE, augmented, kinds_of
from atprompt.images.crops import mix, uniform
from atprompt.images.loaded import Loaded
from atprompt.images.views import Views, upload

from .cocoop import ConditionalContext

TEMPERATURE = 0.1  # of the sampling weights
PROFILED_IMAGES = 100


class DeltaMetaTokens(ConditionalContext):
    keys = {
        "AAPL": {
            "N_ATTR": CONTEXT_KEYS["N_CTX"],
            "ATTR_INIT": CONTEXT_KEYS["CTX_INIT"],
            "CLASS_TOKEN_POSITION": CONTEXT_KEYS["CLASS_TOKEN_POSITION"],
            "PREC": CONTEXT_KEYS["PREC"],
            "ALPHA": Option(-1.0, "the weight of AdTriplet", at_least=0),
            "BETA": Option(1.0, "the weight of the cross-entropy", at_least=0),
            "MARGIN": Option(0.2, "the margin of each triplet loss", at_least=0),
            "LOSS": Option(
                "adtriplet", "with triplet, the positive shares the class (Table 5)", ["adtriplet", "triplet"]
            ),
            "CONSTRAINTS": Option(4, "4 sums two triplet losses, and 2 has one (Figure 5)", [4, 2]),
            "DISTANCE": Option("squared", "squared is as released, and plain as in Eq. 4", ["squared", "plain"]),
            "AUGMENTATIONS": Option(["all"], "two or more names, or good or bad (Table 6)"),
            "SPACE": Option(
                "normalized", "normalized is as released; pixel augments values in [0, 1]", ["normalized", "pixel"]
            ),
            "WEIGHTED_SAMPLING": Option(False, "after each epoch, draw from softmax(−silhouette / 0.1) (Table 7)"),
        }
    }
    length_name, init_name = "N_ATTR", "ATTR_INIT"

    def build(self) -> None:
        super().build()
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


@dataclass
class Profile:
    """How well meta tokens cluster by augmentation."""

    names: list[str]  # of the augmentations
    clean: np.ndarray  # meta tokens (images, width)
    tokens: np.ndarray  # (augmentations, images, width)

    @property
    def deltas(self) -> np.ndarray:
        return self.tokens - self.clean

    @cached_property
    def silhouettes(self) -> dict[str, float]:
        """Each augmentation's mean Euclidean silhouette, among delta meta tokens grouped by augmentation."""
        from sklearn.metrics import silhouette_samples

        kinds, images, width = self.deltas.shape
        scores = silhouette_samples(self.deltas.reshape(-1, width), np.arange(kinds).repeat(images))
        return dict(zip(self.names, scores.reshape(kinds, images).mean(1).tolist()))

    @property
    def silhouette(self) -> float:
        return float(np.mean(list(self.silhouettes.values())))


@torch.no_grad()
def profile(model: ConditionalContext, views: Views, kinds: np.ndarray, seed: tuple[int, ...]) -> Profile:
    """Apply each augmentation to all `views`, with one draw of its parameters."""
    require(len(views) >= 2, "Profiling needs two validation images or more.")
    each = kinds.repeat(len(views))
    pixel_space = model.options.get("SPACE") == "pixel"
    changed = augmented(Views.join([views] * len(kinds)), each, mix(each.astype(np.uint64), *seed), pixel_space)
    clean, tokens = (model.meta_tokens(model.frozen.by_batch(part)).cpu().numpy() for part in (views, changed))
    return Profile([NAMES[kind] for kind in kinds], clean, tokens.reshape(len(kinds), len(views), -1))


class AAPL(Trainer):
    method = DeltaMetaTokens
    draws_own_views = True
    further_views = 5
    replayable = True
    model: DeltaMetaTokens

    @property
    def uses_val(self) -> bool:
        return super().uses_val or (self.model.options.WEIGHTED_SAMPLING and "val" in self.feeds)

    def check_task(self, eval_only: bool) -> None:
        super().check_task(eval_only)
        require(eval_only or self.num_classes >= 2, "AAPL pairs images of two classes, and this dataset has one.")

    def partners(self, views: Views) -> Views:
        """For each view: another class at random, one of its images at random, and a crop of its own."""
        labels, draws = self.feeds["train"].labels, uniform(mix(views.keys, 1), 2)
        other = (labels[views.index] + 1 + (draws[:, 0] * (self.num_classes - 1)).astype(int)) % self.num_classes
        counts = np.bincount(labels)
        by_class, class_starts = labels.argsort(kind="stable"), counts.cumsum() - counts
        index = by_class[class_starts[other] + (draws[:, 1] * counts[other]).astype(int)]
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
        images = torch.cat([self.model.frozen.by_batch(views), self.model.frozen.by_batch(others)])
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
    replayable = True
