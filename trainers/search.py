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

from atprompt.attributes import ranking
from atprompt.clip.backbone import tokenize
from atprompt.config.tree import AUTO, is_auto
from atprompt.console import say
from atprompt.data.items import by_label
from atprompt.engine.feed import Feed, frozen
from atprompt.engine.method import Batch, Method, unit
from atprompt.engine.optim import Optimizer
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.crops import mix
from atprompt.images.views import upload
from atprompt.prompts.layout import Layout, Soft, attribute_layout
from atprompt.prompts.prompt import Prompt

MAX_CANDIDATES = 255  # every combination of eight bases


def candidates(options: CfgNode) -> list[list[str]]:
    """The non-empty subsets of the bases, with words in the order given."""
    bases = list(options.BASES)
    require(bases and all(map(tokenize, bases)), "TRAINER.SEARCH.BASES needs words, as in [color, shape, size].")
    require(len(set(map(tokenize, bases))) == len(bases), f"TRAINER.SEARCH.BASES repeats a word: {bases}.")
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
            "BASES": [AUTO],
            "MAX_WORDS": 0,  # in a candidate; 0 for no cap
            "N_CTX": -1,
            "N_ATT": 4,
            "WEIGHT_LR": 0.02,
            "VAL_BATCH_SIZE": 100,
            "MIN_STEPS": -1,  # epochs are added to reach it; automatic: 200, unless the epochs are set
            "PREC": "fp16",
        }
    }
    loss_scale = 64.0  # each candidate gets only its share of the gradient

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
        self.weights = nn.Parameter(
            torch.zeros(len(layouts))
        )  # equal at the start: a random draw would pick the winner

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
    model: Mixture

    @classmethod
    def release_names(cls) -> list[str]:
        return ["AttributeCompute"]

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

    def build_data_loader(self) -> None:
        """No test image is used. Without a validation split, half of each class's shots become one."""
        super().build_data_loader()
        self.feeds.pop("test", None)
        if "val" not in self.feeds:
            groups = by_label(self.dataset.train_x).values()
            halves = {"train": [item for g in groups for item in g[: (len(g) + 1) // 2]]}
            halves["val"] = [item for g in groups for item in g[(len(g) + 1) // 2 :]]
            require(halves["val"], "The search needs validation images, or two shots of a class to split.")
            self.feeds = {
                name: Feed(self.cfg, items, self.device, self.dataset, keep=name == "train")
                for name, items in halves.items()
            }

    def build_optimizers(self) -> list[Optimizer]:
        adam = {
            "NAME": "adam",
            "LR": self.model.options.WEIGHT_LR,
            "ADAM_BETA1": 0.5,
            "ADAM_BETA2": 0.999,
            "WEIGHT_DECAY": 0,
        }
        prompts = Optimizer(((parameter, 1.0) for parameter in self.model.prompt.parameters()), self.cfg.OPTIM)
        return [prompts, Optimizer([(self.model.weights, 1.0)], CfgNode(adam))]

    def prepare(self) -> None:
        val = self.feeds["val"]
        self.val_features = torch.cat([frozen(self.model, views) for views in val.centred(self.model)])
        self.val_labels = upload(val.labels, self.device)
        self.max_epoch = max(self.max_epoch, math.ceil(self.model.options.MIN_STEPS / self.plan()[1]))
        self.carried["history"] = self.model.weights.detach().softmax(0)[None]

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
        say(
            "\n".join(
                f"words: {tuple(words)}, conf: {w:.3f}" for words, w in zip(self.model.candidates, weights.tolist())
            )
        )
        super().after_epoch()

    def report(self) -> dict[str, Any]:
        weights = self.model.weights.detach().softmax(0)
        history = self.carried.get("history", weights[None]).cpu().numpy()
        return ranking.publish(self.folder.path, self.model.candidates, history)
