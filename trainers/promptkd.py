"""PromptKD (Li et al., 2024): distil a large prompted teacher into a small image tower, on unlabelled images.

It is transductive: the unlabelled pool is the whole training split, novel classes included.
In ATPPromptKD, the attributes are in the teacher's prompt.

The release's recipe needs thousands of steps. The recipe `fitted` is ours, for short runs: the projector starts from a
closed-form fit, and the loss has the size that it has on ImageNet, however few the classes.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from yacs.config import CfgNode

from atprompt.backbones import sources
from atprompt.backbones.tokenizers import tokenizer_of
from atprompt.config.options import Option
from atprompt.config.shared import ANCHORING, BACKBONE, IF_CHANGED
from atprompt.config.tree import AUTO, is_auto, put
from atprompt.console import progress, say
from atprompt.engine import models
from atprompt.engine.configure import chosen, editable, merge, relevant
from atprompt.engine.data import Data
from atprompt.engine.feed import Feed
from atprompt.engine.identity import data_digest
from atprompt.engine.leaks import refuse_shared
from atprompt.engine.method import Batch, Method
from atprompt.engine.run import run
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.features import FrozenEncoder
from atprompt.images.loaded import Loaded
from atprompt.images.store import open_store
from atprompt.images.views import Views
from atprompt.prompts.layout import describe
from atprompt.prompts.names import find_classes
from atprompt.releases.checkpoints import USUAL_BACKBONE
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder
from atprompt.runs.state import State

from .promptkd_projector import Projector
from .promptsrc import PROMPT_KEYS, VisualPrompts, divergence

STUDENT, TEACHER = "TRAINER.PROMPTKD", "TRAINER.PROMPTSRC"  # their groups of keys
RECIPE = f"{STUDENT}.RECIPE"
IMAGENET_CLASSES = 1000
FIT_VIEWS = (1024, 16384)  # the projector is fitted to an epoch's crops, but to no fewer or more than these
TEACHER_BACKBONE = "ViT-L/14"
TEACHER_RECIPE = {  # the release's, under every protocol
    "DATALOADER.TRAIN_X.BATCH_SIZE": 8,
    "OPTIM.LR": 0.005,
    f"{TEACHER}.GPA_MEAN": 15,
    f"{TEACHER}.GPA_STD": 1,
}
# The student's keys that describe the teacher, and what the teacher's own trainer calls them.
TEACHER_KEYS = {
    **{key: [key] for key in ANCHORING},
    **{f"{STUDENT}.{key}": [f"{TEACHER}.{key}"] for key in ("N_CTX_TEXT", "CTX_INIT", "CLASS_TOKEN_POSITION", "PREC")},
    f"{STUDENT}.TEACHER_BACKBONE": [BACKBONE],
    f"{STUDENT}.TEACHER_EPOCHS": ["OPTIM.MAX_EPOCH"],
    f"{STUDENT}.TEACHER_DEPTH": [f"{TEACHER}.PROMPT_DEPTH_TEXT", f"{TEACHER}.PROMPT_DEPTH_VISION"],
}
COMMON_KEYS = (
    "SEED",
    "USE_CUDA",
    "TRAINER.PROTOCOL",
    "DATALOADER.NUM_WORKERS",
    "INPUT.TRANSFORMS",
    "INPUT.RRCROP_SCALE",
)


def open_teacher(options: CfgNode) -> Checkpoint:
    """The run, of ours or of a release, that the TEACHER setting names."""
    backbone = options.TEACHER_BACKBONE
    known = {USUAL_BACKBONE: TEACHER_BACKBONE} if is_auto(backbone) else {BACKBONE: backbone}
    return models.open_checkpoint(Path(options.TEACHER).expanduser(), known=known)


@dataclass(frozen=True)
class Lesson(State):
    """What a student keeps of its teacher, so that testing on the dataset's classes needs no second backbone."""

    teacher: Checkpoint  # its prompts
    classes: list[str]  # all of the dataset's
    text: Tensor  # W, the teacher's normalised features of them


@dataclass(frozen=True, kw_only=True)
class TeacherEncoder(FrozenEncoder):
    """A trained teacher changes no more, so its features are stored like a frozen tower's, under its `digest`."""

    encode: Callable[[Tensor], Tensor]
    digest: str

    def of_pixels(self, pixels: Tensor) -> Tensor:
        return self.encode(pixels)

    @cached_property
    def identity(self) -> str:
        return f"{super().identity} prompted by {self.digest}"


class Student(VisualPrompts):
    """Scores its projected image features against the teacher's class features."""

    keys = {
        "PROMPTKD": PROMPT_KEYS
        | {
            "RECIPE": Option(AUTO, "fitted is for short runs", ["release", "fitted"], formerly="release"),
            "KD_WEIGHT": Option(-1.0, "κ, the weight of the loss", at_least=0),
            "TEMPERATURE": Option(1.0, "τ, of both models' logits", above=0),
            "MAX_UNLABELED": Option(0, "caps the unlabelled pool, for short runs; 0 for all", at_least=0),
            "TEACHER": Option("", "a trained PromptSRC run; without one, the teacher is trained first"),
            "TEACHER_BACKBONE": Option(AUTO, f"by default {TEACHER_BACKBONE}", names_weights=True),
            "TEACHER_EPOCHS": Option(20, "the epochs of a teacher that the run trains", at_least=0),
            "TEACHER_DEPTH": Option(9, "prompted blocks in each of its towers", above=0),
        }
    }
    state_type = Lesson
    state: Lesson | None

    def build(self) -> None:
        super().build()
        wide = sources.locate(self.options.TEACHER_BACKBONE).features
        self.projector = Projector(self.clip.features, wide)
        if self.options.RECIPE == "release":
            self.loss_scale = 1.0  # κ scales it already
        self._teachers: list[Method] = []  # in a list, so that it is neither trained nor saved with this module

    def unprojected(self, pixels: Tensor) -> Tensor:
        return super().encode(pixels)

    def encode(self, pixels: Tensor) -> Tensor:
        return self.projector(self.unprojected(pixels))

    @property
    def teacher(self) -> Method:
        """From the copy of its prompts that we keep, else from the TEACHER setting."""
        if not self._teachers:
            require(
                self.state or self.options.TEACHER,
                "This student's class features are its teacher's. Set TRAINER.PROMPTKD.TEACHER.",
            )
            self._load_teacher(self.state.teacher if self.state else open_teacher(self.options))
        return self._teachers[0]

    def _load_teacher(self, checkpoint: Checkpoint) -> None:
        backbone = {BACKBONE: self.options.TEACHER_BACKBONE}
        teacher = models.restore_alone(checkpoint, self.clip.device, self.options.PREC, backbone)
        self._teachers = [teacher.requires_grad_(False)]

    def learn_from(self, checkpoint: Checkpoint, classes: list[str]) -> None:
        self._load_teacher(checkpoint)
        self.state = Lesson(checkpoint, classes, self.teacher.text(classes))
        self.layout = self.teacher.layout

    def describe_prompt(self) -> str:
        return describe(self.layout, tokenizer_of(self.options.TEACHER_BACKBONE))

    def text(self, classes: Sequence[str]) -> Tensor:
        rows = find_classes(classes, self.state.classes if self.state else [])
        return self.teacher.text(classes) if None in rows or not self.state else self.state.text[torch.tensor(rows)]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """κ·τ²·KL(teacher ‖ student) / C, over all C classes. No label is used."""
        assert self.state
        temperature = self.options.TEMPERATURE
        student = self.logits(self.encode(batch["images"]), self.state.text)
        teacher = self.teacher.logits(batch["teacher"], self.state.text)
        gap = divergence(student / temperature, teacher / temperature)
        if self.options.RECIPE == "fitted":  # C counts as 1,000: with 10 classes, steps would be 100 times ImageNet's
            gap = gap * len(self.state.classes) / IMAGENET_CLASSES
        return {"loss": self.options.KD_WEIGHT * temperature**2 * gap}


class PromptKD(Trainer):
    method = Student
    draws_own_views = True
    replayable = True
    model: Student

    @classmethod
    def transfer_settings(cls, source: Path) -> dict[str, Any]:
        """The source's teacher teaches a new student on each target's unlabelled images."""
        return {f"{STUDENT}.TEACHER": str(source / "teacher")}

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        """A given teacher decides the keys that describe it. `check_task` refuses those that the user set otherwise."""
        options, settings = cfg.TRAINER.PROMPTKD, relevant(cfg)
        if options.TEACHER and any(is_auto(settings.get(key)) for key in TEACHER_KEYS):
            described = open_teacher(options).settings
            for key, (name, *_) in TEACHER_KEYS.items():
                if key in settings and name in described:
                    put(cfg, key, described[name])
        backbone = options.TEACHER_BACKBONE
        options.TEACHER_BACKBONE = TEACHER_BACKBONE if is_auto(backbone) else sources.absolute(backbone)
        if is_auto(options.RECIPE):
            cls._choose_recipe(cfg)

    @staticmethod
    def _choose_recipe(cfg: CfgNode) -> None:
        """A run saved without a recipe goes on with the release's. A capped pool is a short run on any dataset."""
        options, folder = cfg.TRAINER.PROMPTKD, RunFolder(Path(cfg.RESUME or cfg.OUTPUT_DIR))
        if folder.holds_work() and RECIPE not in folder.settings() and cfg.TRAIN.IF_CHANGED != "retrain":
            options.RECIPE = "release"
        elif options.MAX_UNLABELED:
            options.RECIPE = "fitted"

    def teacher_config(self, settings: dict[str, Any], recipe: dict[str, Any]) -> CfgNode:
        """The PromptSRC run that the student's `settings` ask for."""
        own = {
            "TRAINER.NAME": "ATPPromptSRC" if self.anchored else "PromptSRC",
            "OUTPUT_DIR": str(self.folder.path / "teacher"),
            "TEST.NO_TEST": True,
        }
        common = {
            key: value
            for key, value in settings.items()
            if key in (*COMMON_KEYS, IF_CHANGED) or (key.startswith("DATASET.") and key != "DATASET.TEMPLATE")
        }
        described = {name: value for key, value in settings.items() for name in TEACHER_KEYS.get(key, [])}
        return merge([recipe, own, common, described])

    @cached_property
    def given_teacher(self) -> Checkpoint | None:
        return open_teacher(self.model.options) if self.model.options.TEACHER and not self.loaded else None

    @cached_property
    def whole_data(self) -> Data:
        """The dataset with all its classes and all its training images."""
        cfg = editable(self.cfg)
        cfg.DATASET.NUM_SHOTS, cfg.DATASET.SUBSAMPLE_CLASSES = -1, "all"
        return Data(cfg, self.clip)

    @cached_property
    def pool(self) -> Feed:
        """The unlabelled images."""
        items, limit = self.whole_data.dataset.train_x, self.model.options.MAX_UNLABELED
        if 0 < limit < len(items):
            items = random.Random(self.cfg.SEED).sample(items, limit)
        return self.whole_data.feed(items, keep=True)

    def fingerprints(self) -> dict[str, str]:
        found = super().fingerprints()
        if not self.loaded:
            found["unlabelled pool"] = data_digest(self.whole_data.classes, self.pool)
        return found | ({"teacher": self.given_teacher.digest()} if self.given_teacher else {})

    def learnt_from(self) -> list[Any]:
        return [*super().learnt_from(), *self.dataset.train_x, *self.pool.items]

    def check_task(self, eval_only: bool) -> None:
        super().check_task(eval_only)
        smallest = min(self.cfg.DATALOADER.TRAIN_X.BATCH_SIZE, self.model.options.MAX_UNLABELED or 2)
        require(smallest > 1, "PromptKD's projector has a BatchNorm, so a batch needs two images or more.")
        if self.given_teacher:
            models.adopt(self.teacher_config(chosen(self.given), {}), self.given_teacher)
        if not eval_only and "test" in self.whole_data.feeds:  # novel classes' test images too, as they are tested next
            refuse_shared(self.pool.items, self.whole_data.feeds["test"].items, self.cfg.DATASET.NAME, "unlabelled")

    def prepare(self) -> None:
        teacher = self.model.state.teacher if self.model.state else self.given_teacher
        if not teacher:
            say("Training the teacher")
            run(self.teacher_config(relevant(self.cfg), TEACHER_RECIPE))
            teacher = models.open_checkpoint(self.folder.path / "teacher")
        self.model.learn_from(teacher, self.whole_data.classes)
        self.feeds["train"] = self.pool
        say(f"Distilling on {len(self.pool):,} unlabelled images of all {len(self.whole_data.classes):,} classes")
        if self.model.options.RECIPE == "fitted" and not self.start_epoch and not self.initial:
            self.fit_projector()

    @torch.no_grad()
    def fit_projector(self) -> None:
        """On the run's first crops, whose teacher features the training then finds in the store."""
        fewest, most = FIT_VIEWS
        epochs = min(math.ceil(fewest / len(self.pool)), max(self.max_epoch, 1))
        chunks = [views for epoch in range(epochs) for views in self.pool.epoch(epoch, most)]
        student, teacher = [], []
        with progress("Fitting the projector", sum(map(len, chunks)), unit="view") as bar:
            for views in chunks:
                batch = self.inputs(views)
                parts = batch["images"].split(self.clip.batch)
                student.append(torch.cat([self.model.unprojected(part) for part in parts]))
                teacher.append(batch["teacher"])
                bar.update(len(views))
        self.model.projector.fit(torch.cat(student), torch.cat(teacher))

    @cached_property
    def stored_teacher(self) -> TeacherEncoder | None:
        """None if the run's features would take over half of the store: they would only push each other out."""
        assert self.model.state
        teacher = self.model.teacher
        size = self.cfg.OPTIM.MAX_EPOCH * len(self.pool) * teacher.clip.features * torch.float32.itemsize
        if size > open_store().limit / 2:
            return None
        digest = self.model.state.teacher.digest()
        return TeacherEncoder(teacher.clip, teacher.preprocess, encode=teacher.encode, digest=digest)

    def inputs(self, views: Views | Loaded) -> Batch:
        """Both models see the same crops."""
        teacher, pixels = self.model.teacher, views.pixels(self.model.preprocess)
        if self.stored_teacher:
            return {"images": pixels, "teacher": self.stored_teacher.by_batch(views)}
        seen = pixels if teacher.preprocess == self.model.preprocess else views.pixels(teacher.preprocess)
        with torch.no_grad():
            features = torch.cat([teacher.encode(part) for part in seen.split(self.clip.batch)])
        return {"images": pixels, "teacher": features}

    def report(self) -> dict[str, Any]:
        return super().report() | {"transductive": True}


class ATPPromptKD(PromptKD):
    anchored = True
    replayable = True
