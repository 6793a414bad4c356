"""Blend, our own method and the default of `fit`. It is in no paper; docs/head.md describes its head.

Learned prompts often make unseen classes worse than no training does, so here training speaks only about what it saw:

- Trained classes are ranked by a closed-form head on frozen features, which corrects a prior from the class names.
- Unseen classes are ranked by the zero-shot backbone, unchanged.
- When both kinds compete, the zero-shot backbone decides how much probability each group gets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt import ridge
from atprompt.backbones import sources
from atprompt.backbones.backbone import Backbone, load_backbone
from atprompt.config.options import Option
from atprompt.console import progress, say
from atprompt.data.class_names import match_names, some
from atprompt.data.copies import copy_groups, survey
from atprompt.data.items import Item
from atprompt.engine.feed import Feed
from atprompt.engine.identity import data_digest
from atprompt.engine.method import PRECISION_KEYS, Method, Scorer, unit
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.formats import printable
from atprompt.images.features import FrozenEncoder, JointEncoder
from atprompt.images.loaded import Loaded
from atprompt.images.reading import UnreadableImage, refuse_unreadable
from atprompt.images.views import Views
from atprompt.prompts.layout import Layout, Text
from atprompt.prompts.names import check_readable, stored_template_features
from atprompt.runs.state import State

ROWS_AT_ONCE = 2048
HEAD_KEYS = {
    "TOWERS": Option([], "further image towers, whose features join the backbone's", names_weights=True),
    "SELF_TRAIN": Option(True, "also learn from those of your own images that have no label"),
}


@dataclass(frozen=True)
class FittedHead(State):
    head: dict[str, Tensor]  # a `ridge.Head`; or, from format 1, the `weight` and `bias` of a linear one
    text: dict[str, Tensor]  # "zero-shot" and "prior": normalised features of the trained classes, if there is text
    towers: list[str]  # the fingerprints of the further towers

    @cached_property
    def module(self) -> ridge.Head:
        return ridge.Head(self.head)


def pooled_blocks(clip: Backbone) -> tuple[int, ...]:
    blocks = {round(share * clip.image.poolable) - 1 for share in ridge.DEPTHS}
    return tuple(sorted(blocks - {-1}))


class RidgeHead(Method):
    """The head, on the zero-shot prior. A row of `encode` holds each tower's final feature and pooled states."""

    keys = {"COOP": PRECISION_KEYS, "BLEND": HEAD_KEYS}
    state_type = FittedHead
    state: FittedHead | None

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        if anchored:
            return super().make_layout(cfg, anchored)
        return [] if sources.locate(cfg.MODEL.BACKBONE.NAME).is_timm else [Text(cfg.DATASET.TEMPLATE)]

    def build(self) -> None:
        self.towers = [
            load_backbone(name, self.clip.device, self.clip.precision) for name in self.cfg.TRAINER.BLEND.TOWERS
        ]
        main = FrozenEncoder(self.clip, self.preprocess, pooled_blocks(self.clip))
        self.encoder = JointEncoder.of(main, [(tower, pooled_blocks(tower)) for tower in self.towers])

    # Features

    def encode(self, pixels: Tensor) -> Tensor:
        return self.encoder.of_pixels(pixels)

    def encode_views(self, views: Views | Loaded, store: bool = True) -> Tensor:
        return self.encoder.by_image(views) if store else self.encoder.fresh(views)

    def plain_features(self, images: Tensor) -> Tensor:
        return images[:, : self.clip.features]

    def by_tower(self, images: Tensor) -> ridge.Features:
        """The rows of `encode`, as the head takes them."""
        parts = iter(images.split(self.encoder.sizes, 1))
        return [list(islice(parts, len(encoder.sizes))) for encoder in self.encoder.parts]

    def embedding(self, images: Tensor) -> Tensor:
        return unit(torch.cat([unit(final) for final, *_ in self.by_tower(images)], 1))

    def zero_shot_text(self, classes: Sequence[str]) -> Tensor:
        if self.state and "zero-shot" in self.state.text and list(classes) == self.classes:
            return self.state.text["zero-shot"]
        return super().zero_shot_text(classes)

    def text(self, classes: Sequence[str]) -> Tensor:
        """The prior's class features."""
        return self.zero_shot_text(classes)

    # Scores

    def fitted_head(self) -> ridge.Head | None:
        """None before the head is fitted, and for a model of format 1."""
        if not self.state or "weight" in self.state.head:
            return None
        require(
            self.state.towers == [tower.fingerprint for tower in self.towers],
            f"The weights of {', '.join(self.cfg.TRAINER.BLEND.TOWERS)} are not those that this model was fitted on.",
        )
        return self.state.module

    def unknown(self, images: Tensor) -> Tensor:
        head = self.fitted_head()
        return head.unknown(self.by_tower(images)) if head else super().unknown(images)

    def _linear_weights(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        """Of trained classes, without a ridge head: the prior's, plus a linear head's if there is one."""
        weight, bias = super().class_weights([self.classes[row] for row in rows])
        if self.state:
            return weight + self.state.head["weight"][rows], bias + self.state.head["bias"][rows]
        return weight, bias

    def _trained_scorer(self, rows: list[int]) -> Scorer:
        head = self.fitted_head()
        if not (head and self.state):
            weight, bias = self._linear_weights(rows)
            return lambda images: F.linear(unit(self.plain_features(images)), weight, bias)
        text, chosen = self.state.text.get("prior"), torch.tensor(rows, device=self.clip.device)

        def score(images: Tensor) -> Tensor:
            prior = None if text is None else self.logits(self.plain_features(images), text)
            return head(self.by_tower(images), prior, chosen)

        return score

    def _zero_shot_scorer(self, classes: Sequence[str]) -> Scorer:
        text = self.zero_shot_text(classes)
        return lambda images: self.logits(self.plain_features(images), text)

    def scorer(self, classes: Sequence[str]) -> Scorer:
        rows = match_names(classes, self.classes)
        trained = [place for place, row in enumerate(rows) if row is not None]
        unseen = [place for place, row in enumerate(rows) if row is None]
        trained_rows = [row for row in rows if row is not None]
        if not unseen:
            return self._trained_scorer(trained_rows)
        check_readable(self.clip.tokenizer, [classes[place] for place in unseen])
        if not trained:
            return self._zero_shot_scorer(classes)
        rank_trained = self._trained_scorer(trained_rows)
        zero_shot = self._zero_shot_scorer([classes[place] for place in trained + unseen])
        given_order = torch.tensor(trained + unseen, device=self.clip.device).argsort()

        def score(images: Tensor) -> Tensor:
            of_trained, of_unseen = zero_shot(images).split([len(trained), len(unseen)], 1)
            shared_out = rank_trained(images).log_softmax(1) + of_trained.logsumexp(1, keepdim=True)
            return torch.cat([shared_out, of_unseen], 1).index_select(1, given_order)

        return score

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        rows = [row for row in match_names(classes, self.classes) if row is not None]
        if not rows:
            weight = self.clip.scale * self.zero_shot_text(classes)
            return weight, weight.new_full((len(weight),), self.clip.bias)
        require(
            not self.fitted_head(),
            "This head reads states from inside the towers, so its trained classes have no plain weights. "
            "Export ONNX, or fit with --trainer ATPKgCoOp.",
        )
        require(len(rows) == len(classes), "A mix of trained and unseen classes is not linear. Export ONNX.")
        return self._linear_weights(rows)


class Blend(Trainer):
    """After `train`, `fitted` has the head's cross-validation, and `zero_shot` the backbone's guess at each image."""

    method: ClassVar[type[RidgeHead]] = RidgeHead
    takes_steps = False
    draws_own_views = True
    model: RidgeHead
    fitted: ridge.Fit
    zero_shot: Tensor | None
    unreadable_unlabelled: Sequence[str] = ()

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        cfg.TRAINER.BLEND.TOWERS = [sources.absolute(name) for name in cfg.TRAINER.BLEND.TOWERS]

    @classmethod
    def unread_keys(cls) -> tuple[str, ...]:
        return super().unread_keys() + (() if cls.takes_steps else ("INPUT.RRCROP_SCALE",))

    @cached_property
    def pile(self) -> Feed | None:
        """The unlabelled images, without copies of labelled ones: a test image must not shape the model."""
        paths = getattr(self.dataset, "unlabelled", [])
        if not paths:
            return None
        labelled = [item.impath for feed in self.feeds.values() for item in feed.items]
        found = survey(labelled + paths)
        self.unreadable_unlabelled = [path for path in paths if not found[path]]
        readable = [path for path in paths if found[path]]
        originals = copy_groups(labelled + readable, found)[len(labelled) :]
        items = [Item(path, 0, "") for path, original in zip(readable, originals) if original >= len(labelled)]
        return self.data.feed(items) if items else None

    def fingerprints(self) -> dict[str, str]:
        found = super().fingerprints() | {
            f"weights of tower {n}": t.fingerprint for n, t in enumerate(self.model.towers, 2)
        }
        return found | ({} if self.loaded else {"unlabelled images": data_digest([], self.pile)})

    def encoded(self, feed: Feed) -> tuple[Tensor, list[UnreadableImage]]:
        """`encode`'s rows of the feed's readable images, on the CPU, and what is wrong with the others."""
        failed: dict[int, UnreadableImage] = {}
        feed.images.failed = failed
        feed.images.host_room = feed.images.device_room = 0  # nothing reads them again
        rows = torch.empty(len(feed), sum(self.model.encoder.sizes))
        with progress("Encoding", len(feed), unit="image") as bar:
            for views in feed.centred():
                rows[torch.from_numpy(views.index)] = self.model.encode_views(views).cpu()
                bar.update(len(views))
        if failed:
            rows = rows[[index for index in range(len(feed)) if index not in failed]]
        return rows, [failed[index] for index in sorted(failed)]

    def encoded_pile(self) -> Tensor | None:
        """Unreadable images are passed over, since a pile is seldom tidy."""
        if not self.pile:
            return None
        rows, errors = self.encoded(self.pile)
        self.unreadable_unlabelled = [*self.unreadable_unlabelled, *(error.name for error in errors)]
        return rows if len(rows) else None

    def pile_remarks(self) -> list[str]:
        """After `train`: what became of the unlabelled images."""
        given, unreadable = len(getattr(self.dataset, "unlabelled", [])), list(self.unreadable_unlabelled)
        lines = [f"Self-trained on {self.fitted.pile_used:,} of {given:,} unlabelled images."] if given else []
        if self.fitted.pile_used < given - len(unreadable):
            lines[0] += " Copies, and images that are unknown or in doubt, are left out."
        if unreadable:
            lines.append(printable(f"Skipped unlabelled images that cannot be read: {some(unreadable, 20)}"))
        return lines

    def prior_of(self, images: Tensor, text: Tensor | None) -> ridge.Prior | None:
        """As a function of row indices, since images × classes may be too many to hold."""
        if text is None:
            return None
        return lambda rows: self.model.logits(self.model.plain_features(images[rows]).to(self.device), text)

    def training_prior(self, images: Tensor, groups: Tensor, text: Tensor | None) -> ridge.Prior | None:
        """The prior of the training images, as it would be for images that it has not seen."""
        return self.prior_of(images, text)

    def finish_model(self) -> None:
        model, feed = self.model, self.feeds["train"]
        model.state = None
        images, errors = self.encoded(feed)
        refuse_unreadable(errors, "nothing was trained")
        pile = self.encoded_pile()
        digests = feed.images.digests.view(np.int64)
        groups = torch.tensor(copy_groups([item.impath for item in feed.items]) if self.data.is_users_own else digests)
        text: dict[str, Tensor] = {}
        if self.clip.has_text:
            names = unit(stored_template_features(self.clip, self.cfg.DATASET.TEMPLATE, model.classes))
            text = {"zero-shot": names, "prior": model.text(model.classes).detach() if self.takes_steps else names}
        self.fitted = ridge.fit(
            model.by_tower(images),
            torch.from_numpy(feed.labels),
            self.training_prior(images, groups, text.get("prior")),
            groups=groups,
            pile=None if pile is None else model.by_tower(pile),
            pile_prior=None if pile is None else self.prior_of(pile, text.get("prior")),
        )
        head = {name: tensor.to(self.device) for name, tensor in self.fitted.head.state_dict().items()}
        model.state = FittedHead(head, text, [tower.fingerprint for tower in model.towers])
        zero_shot = self.prior_of(images, text.get("zero-shot"))
        chunks = torch.arange(len(images)).split(ROWS_AT_ONCE)
        self.zero_shot = (
            torch.cat([zero_shot(rows).argmax(1).cpu() for rows in chunks]) if callable(zero_shot) else None
        )
        for line in self.pile_remarks():
            say(line)

    def trained_parameters(self) -> int:
        return super().trained_parameters() + (sum(self.model.encoder.sizes) + 1) * self.num_classes

    def report(self) -> dict[str, Any]:
        return super().report() | ({"transductive": True} if self.pile and not self.loaded else {})
