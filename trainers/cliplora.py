"""CLIP-LoRA (Zanella and Ben Ayed, 2024): low-rank changes to the attention of both towers, and a fixed prompt."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from atprompt.backbones.adaptation import Adaptation, LowRank
from atprompt.backbones.towers import Tower
from atprompt.config.options import Condition, Option
from atprompt.config.tree import is_auto
from atprompt.engine.feed import rebatch
from atprompt.engine.method import PRECISION_KEYS, Batch, Method, unit
from atprompt.engine.optim import learning_rate
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.prompts.layout import Layout, Text
from atprompt.prompts.names import sentence
from atprompt.prompts.prompt import Prompt

MOST_SHOTS = 16  # the papers' largest setting. Training on all images takes no more steps than that.


def schedule_keys(group: str) -> dict[str, Option]:
    """The options of a method that counts steps, for its config `group`."""
    steps = f"TRAINER.{group}.STEPS_PER_SHOT"
    alone = Condition(lambda s: not (s[steps] and s["OPTIM.MAX_EPOCH"]), "beside OPTIM.MAX_EPOCH")
    cosine = Condition(lambda s: s["OPTIM.LR_SCHEDULER"] == "cosine", "unless OPTIM.LR_SCHEDULER is cosine")
    return {
        "STEPS_PER_SHOT": Option(
            -1, "the length of training, unless you set OPTIM.MAX_EPOCH", at_least=0, needs=alone, of_schedule=True
        ),
        "FINAL_LR": Option(1e-6, "the rate at which the cosine ends", at_least=0, needs=cosine, of_schedule=True),
    }


class TunedTowers(Method):
    """The template's class features, with both towers adapted."""

    prompts_images = True

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        require(not anchored, f"{cfg.TRAINER.NAME} cannot be anchored: its prompt is a fixed template.")
        return [Text(cfg.DATASET.TEMPLATE)]

    def build(self) -> None:
        for tower in (self.clip.image, self.clip.text):
            tower.check_depth(1)
        self.layout = self.make_layout(self.cfg, anchored=False)  # this run's template, also for a loaded model
        self.prompt = Prompt(self.clip, [self.layout], self.classes)

    def text_adaptation(self) -> Adaptation:
        raise NotImplementedError

    def text(self, classes: Sequence[str]) -> Tensor:
        return unit(self.prompt(classes, adaptation=self.text_adaptation()))


class Factors(nn.Module):
    """(α/√r)·B·A·dropout(x), added to the query, key and value maps in every block of a tower."""

    def __init__(self, tower: Tower, options: CfgNode) -> None:
        super().__init__()
        rank, bound = options.RANK, tower.width**-0.5
        self.down = nn.Parameter(torch.empty(tower.depth, 3, rank, tower.width).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(tower.depth, 3, tower.width, rank))
        self.scale, self.dropout = options.ALPHA / math.sqrt(rank), options.DROPOUT

    def forward(self) -> Adaptation:
        dropout = self.dropout if self.training else 0.0
        changes = [LowRank(down, up, self.scale, dropout) for down, up in zip(self.down, self.up)]
        return Adaptation(low_rank=dict(enumerate(changes)))


class LowRankTowers(TunedTowers):
    keys = {
        "CLIPLORA": {
            "RANK": Option(2, "r, of each change", above=0),
            "ALPHA": Option(1.0, "α: a change is scaled by α/√r", above=0),
            "DROPOUT": Option(0.25, "the dropout on a change's input", at_least=0, at_most=0.99),
            **schedule_keys("CLIPLORA"),
            **PRECISION_KEYS,
        }
    }

    def build(self) -> None:
        super().build()
        tower = self.clip.text
        self.image_factors, self.text_factors = Factors(self.clip.image, self.options), Factors(tower, self.options)
        # Packed sentences share the words that they begin with, and would share those words' dropout too.
        # So in training, each class reads its first word from a row of its own.
        sentences = [sentence(tower.tokenizer, name, [Text(self.cfg.DATASET.TEMPLATE)]) for name in self.classes]
        self.first_words = tower.embed([tokens[0] for tokens in sentences])[None].to(self.clip.device)
        self.unshared = tower.prepare([(~row, *tokens[1:]) for row, tokens in enumerate(sentences)])

    def image_adaptation(self) -> Adaptation:
        return self.image_factors()

    def text_adaptation(self) -> Adaptation:
        return self.text_factors()

    def text(self, classes: Sequence[str]) -> Tensor:
        adaptation = self.text_adaptation()
        if adaptation.is_random and list(classes) == self.classes:
            return unit(self.unshared(self.first_words, adaptation)[0])
        return super().text(classes)


class CLIPLoRA(Trainer):
    """It counts steps, sets the rate at each, and keeps an epoch's last, partial batch. The last epoch may be short."""

    method: ClassVar[type[Method]] = LowRankTowers
    replayable = True

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        """Of the two lengths, epochs and steps, the one that does not apply is 0."""
        options = cfg.TRAINER[cls.method.group()]
        if is_auto(options.STEPS_PER_SHOT) and not is_auto(cfg.OPTIM.MAX_EPOCH):
            options.STEPS_PER_SHOT = 0

    def build_model(self) -> None:
        super().build_model()
        steps_in_epoch = self.plan()[1]
        self.total_steps = self.max_epoch * steps_in_epoch or self.model.options.STEPS_PER_SHOT * self.shots()
        self.max_epoch = math.ceil(self.total_steps / steps_in_epoch)

    def shots(self) -> int:
        if self.cfg.DATASET.NUM_SHOTS > 0:
            return self.cfg.DATASET.NUM_SHOTS
        return min(math.ceil(len(self.feeds["train"]) / self.num_classes), MOST_SHOTS)

    def plan(self) -> tuple[int, int]:
        size, _ = super().plan()
        return size, self.feeds["train"].steps(size, keep_last=True)

    def before_train(self) -> None:
        super().before_train()
        assert self.monitor
        self.monitor.end_at(self.total_steps)

    def stage(self, step: int) -> range:
        """The steps that share a schedule with `step`."""
        return range(self.total_steps)

    def rate(self, step: int) -> float:
        stage, optim = self.stage(step), self.cfg.OPTIM
        epoch, epochs = (step - stage.start) / self.num_batches, len(stage) / self.num_batches
        return learning_rate(optim, optim.LR, epoch, epochs, self.model.options.FINAL_LR)

    def get_current_lr(self) -> float:
        """Of the epoch's first step."""
        return self.rate(self.epoch * self.num_batches)

    def before_step(self, step: int) -> None:
        for optimizer in self.optimizers:
            optimizer.set_rate(self.rate(step))

    def batches(self) -> Iterator[Batch]:
        feed, first = self.feeds["train"], self.epoch * self.num_batches
        batches = rebatch(map(self.inputs, feed.epoch(self.epoch, len(feed))), self.batch_size, keep_last=True)
        for step, batch in zip(range(first, self.total_steps), batches):
            self.before_step(step)
            yield batch
