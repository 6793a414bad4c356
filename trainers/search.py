"""ATPrompt's differentiable attribute search (section 3.3): learn a weight for every combination of the bases."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.config.options import Option
from atprompt.config.tree import AUTO, is_auto
from atprompt.console import say
from atprompt.data.copies import copy_groups
from atprompt.data.items import Item, by_label
from atprompt.engine.method import CONTEXT_KEYS, Batch, Method, unit
from atprompt.engine.optim import Optimizer
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.crops import mix
from atprompt.images.views import upload
from atprompt.prompts.layout import Layout, Soft, attribute_layout
from atprompt.prompts.prompt import Prompt
from atprompt.runs import ranking

MAX_CANDIDATES = 255  # every combination of eight bases


def candidates(options: CfgNode) -> list[list[str]]:
    """The non-empty subsets of the bases, with words in the order given."""
    bases = list(options.BASES)
    require(bases and all(map(str.strip, bases)), "TRAINER.SEARCH.BASES needs words, as in [color, shape, size].")
    require(
        len({" ".join(base.lower().split()) for base in bases}) == len(bases),
        f"TRAINER.SEARCH.BASES repeats a word: {bases}.",
    )
    sizes = range(1, min(options.MAX_WORDS or len(bases), len(bases)) + 1)
    count = sum(math.comb(len(bases), size) for size in sizes)
    require(
        count <= MAX_CANDIDATES,
        f"{len(bases)} bases give {count:,} candidates, and the search takes {MAX_CANDIDATES}. "
        "Use at most 8 bases, or cap the words per candidate with TRAINER.SEARCH.MAX_WORDS.",
    )
    return [list(words) for size in sizes for words in combinations(bases, size)]


class Mixture(Method):
    """Candidate i has its own prompt and a weight a_i. Logits are s·Σ softmax(a)_i·u·t_i (Eq. 8)."""

    keys = {
        "SEARCH": {
            "BASES": Option([AUTO], "the pool of words; at most 8, or 255 candidates"),
            "MAX_WORDS": Option(0, "the most attributes in a candidate; 0 for no cap", at_least=0),
            "N_CTX": CONTEXT_KEYS["N_CTX"],
            "N_ATT": Option(4, "soft tokens before each attribute", above=0),
            "WEIGHT_LR": Option(0.02, "Adam's rate for the candidates' weights", at_least=0),
            "VAL_BATCH_SIZE": Option(100, "validation images in a step", above=0),
            "MIN_STEPS": Option(
                -1,
                "epochs are added to reach it; by default 200, unless the epochs are set",
                at_least=0,
                of_schedule=True,
            ),
            "PREC": CONTEXT_KEYS["PREC"],
        }
    }
    loss_scale = 32 * Method.loss_scale  # each candidate gets only its share of the gradient

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        """That of the longest candidate."""
        options = cfg.TRAINER.SEARCH
        return attribute_layout(candidates(options)[-1], options.N_ATT, options.N_CTX)

    def build(self) -> None:
        self.candidates = candidates(self.options)
        layouts: list[Layout] = [
            [
                Soft(f"candidate{i}_{s.block}", s.index) if isinstance(s, Soft) else s
                for s in attribute_layout(words, self.options.N_ATT, self.options.N_CTX)
            ]
            for i, words in enumerate(self.candidates)
        ]
        self.prompt = Prompt(self.clip, layouts, self.classes)
        self.weights = nn.Parameter(torch.zeros(len(layouts)))  # equal at the start: a draw would pick the winner

    def features_by_candidate(self, classes: Sequence[str]) -> Tensor:
        return unit(self.prompt(classes)).view(len(self.candidates), len(classes), -1)

    def mixed(self, features: Tensor) -> Tensor:
        """Each candidate's features are normalised; their sum is not."""
        return torch.tensordot(self.weights.softmax(0), features, dims=1)

    def text(self, classes: Sequence[str]) -> Tensor:
        return self.mixed(self.features_by_candidate(classes))


class AttributeSearch(Trainer):
    method = Mixture
    draws_own_views = True
    replayable = True
    model: Mixture

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        require(cfg.DATASET.SUBSAMPLE_CLASSES != "new", "The search must not see novel classes. Use base.")
        require(
            cfg.TEST.FINAL_MODEL == "last_step", "The search's answer is its last epoch's. Remove TEST.FINAL_MODEL."
        )
        if is_auto(cfg.TRAINER.SEARCH.MIN_STEPS):
            cfg.TRAINER.SEARCH.MIN_STEPS = 200 if is_auto(cfg.OPTIM.MAX_EPOCH) else 0

    @property
    def test_split(self) -> str:
        return "val"

    @property
    def uses_val(self) -> bool:
        return True

    def build_data_loader(self) -> None:
        """No test image is used. Without a validation split, half of each class's shots become one."""
        super().build_data_loader()
        self.feeds.pop("test", None)
        if "val" not in self.feeds:
            halves = self._halves()
            require(halves["val"], "The search needs validation images, or two shots of a class to split.")
            self.data.feeds = {name: self.data.feed(items, keep=name == "train") for name, items in halves.items()}

    def _halves(self) -> dict[str, list[Item]]:
        """Each class's shots in two. Copies among a user's own images stay with the first of them."""
        halves: dict[str, list[Item]] = {"train": [], "val": []}
        for items in by_label(self.dataset.train_x).values():
            originals = copy_groups([item.impath for item in items]) if self.data.is_users_own else range(len(items))
            for item, original in zip(items, originals):
                halves["train" if original < (len(items) + 1) // 2 else "val"].append(item)
        return halves

    def build_optimizers(self) -> list[Optimizer]:
        adam = {
            "NAME": "adam",
            "LR": self.model.options.WEIGHT_LR,
            "ADAM_BETA1": 0.5,
            "ADAM_BETA2": 0.999,
            "WEIGHT_DECAY": 0,
        }
        prompts = [(parameter, 1.0) for parameter in self.model.prompt.parameters()]
        return [
            Optimizer(prompts, self.cfg.OPTIM, self.loss_scale),
            Optimizer([(self.model.weights, 1.0)], CfgNode(adam)),
        ]

    def prepare(self) -> None:
        val = self.feeds["val"]
        self.val_features = torch.cat([self.model.frozen.by_batch(views) for views in val.centred()])
        self.val_labels = upload(val.labels, self.device)
        self.max_epoch = max(self.max_epoch, math.ceil(self.model.options.MIN_STEPS / self.plan()[1]))
        self.carried.setdefault("history", self.model.weights.detach().softmax(0)[None])

    def batches(self) -> Iterator[Batch]:
        """Each training batch comes with a fresh draw from the whole validation set."""
        keys = np.arange(len(self.val_labels), dtype=np.uint64)
        for step, batch in enumerate(super().batches()):
            drawn = mix(keys, self.cfg.SEED, self.epoch, step).argsort()[: self.model.options.VAL_BATCH_SIZE]
            yield batch | {"val": upload(drawn, self.device)}

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        """SGD on the prompts with training images, then Adam on the weights with validation images (Eq. 9 and 10)."""
        losses, model = super().forward_backward(batch), self.model
        with torch.no_grad():
            features = model.features_by_candidate(model.classes)
        logits = model.logits(self.val_features[batch["val"]], model.mixed(features))
        self.optimizers[1].descend(val_loss := F.cross_entropy(logits, self.val_labels[batch["val"]]))
        return losses | {"val_loss": val_loss}

    def after_epoch(self) -> None:
        weights = self.model.weights.detach().softmax(0)
        self.carried["history"] = torch.cat([self.carried["history"], weights[None]])
        for words, weight in zip(self.model.candidates, weights.tolist()):
            say(f"words: {tuple(words)}, conf: {weight:.3f}")
        super().after_epoch()

    def report(self) -> dict[str, Any]:
        weights = self.model.weights.detach().softmax(0)
        history = self.carried.get("history", weights[None]).cpu().numpy()
        return ranking.publish(self.folder.path, self.model.candidates, history)
