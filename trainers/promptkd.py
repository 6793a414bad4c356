"""PromptKD (Li et al., 2024): distil a large prompted teacher into a small image tower, on unlabelled images.

It is transductive: the unlabelled pool is the whole training split, novel classes included.
In ATPPromptKD, the attributes are in the teacher's prompt.
"""

import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from yacs.config import CfgNode

from atprompt import host
from atprompt.clip import weights
from atprompt.config.keys import ATTRIBUTE_KEYS, relevant
from atprompt.config.merge import merge
from atprompt.config.tree import AUTO, is_auto, put
from atprompt.console import say
from atprompt.engine import models
from atprompt.engine.checkpoint import Checkpoint, under
from atprompt.engine.feed import Feed, Loaded
from atprompt.engine.method import Batch, Method
from atprompt.engine.releases import USUAL_BACKBONE, Release
from atprompt.engine.run import run
from atprompt.engine.trainer import Trainer
from atprompt.errors import require
from atprompt.images.views import Views
from atprompt.prompts.prompt import find_classes

from .promptsrc import PROMPT_KEYS, VisualPrompts, divergence

TEACHER_BACKBONE, TEACHER_BATCH, TEACHER_LR = "ViT-L/14", 8, 0.005
OURS, THEIRS = "TRAINER.PROMPTKD", "TRAINER.PROMPTSRC"
# Our keys that describe the teacher, and what its own trainer calls them.
TEACHER_KEYS = {
    **{key: [key] for key in ATTRIBUTE_KEYS},
    **{f"{OURS}.{key}": [f"{THEIRS}.{key}"] for key in ("N_CTX_TEXT", "CTX_INIT", "CLASS_TOKEN_POSITION", "PREC")},
    f"{OURS}.TEACHER_BACKBONE": [models.BACKBONE],
    f"{OURS}.TEACHER_EPOCHS": ["OPTIM.MAX_EPOCH"],
    f"{OURS}.TEACHER_DEPTH": [f"{THEIRS}.PROMPT_DEPTH_TEXT", f"{THEIRS}.PROMPT_DEPTH_VISION"],
}
SHARED_KEYS = [
    *("SEED", "USE_CUDA", "TRAINER.PROTOCOL", "DATALOADER.NUM_WORKERS", "INPUT.TRANSFORMS", "INPUT.RRCROP_SCALE"),
    *(f"DATASET.{key}" for key in ("ROOT", "NAME", "NUM_SHOTS", "SUBSAMPLE_CLASSES", "HOLD_OUT")),
]


def open_teacher(options: CfgNode) -> Checkpoint:
    """The run, of ours or of a release, that the TEACHER setting names."""
    backbone = options.TEACHER_BACKBONE
    known = {USUAL_BACKBONE: TEACHER_BACKBONE} if is_auto(backbone) else {models.BACKBONE: backbone}
    return models.open_checkpoint(Path(options.TEACHER).expanduser(), known=known)


class Student(VisualPrompts):
    """Scores its projected image features against the teacher's class features."""

    keys = {
        "PROMPTKD": PROMPT_KEYS
        | {
            "KD_WEIGHT": -1.0,
            "TEMPERATURE": 1.0,
            "MAX_UNLABELED": 0,  # images in the pool; 0 for all
            "TEACHER": "",  # a trained PromptSRC run; without one, the teacher is trained first
            "TEACHER_BACKBONE": AUTO,
            "TEACHER_EPOCHS": 20,
            "TEACHER_DEPTH": 9,
        }
    }
    release_marker = (r"VPT_image_trans\.", 3)

    def build(self) -> None:
        super().build()
        wide = weights.locate(self.options.TEACHER_BACKBONE).config["embed_dim"]
        self.projector = nn.Sequential(
            nn.Linear(self.clip.features, wide), nn.BatchNorm1d(wide), nn.ReLU(), nn.Linear(wide, wide)
        )

    def encode(self, pixels: Tensor) -> Tensor:
        return self.projector(super().encode(pixels))

    @cached_property
    def teacher(self) -> Method:
        """From the copy of its prompts that we keep, else from the TEACHER setting."""
        if "teacher" in self.notes:
            checkpoint = Checkpoint(**self.notes["teacher"], tensors=under(self.extras, "teacher/"))
        else:
            require(
                self.options.TEACHER, "This student's class features are its teacher's. Set TRAINER.PROMPTKD.TEACHER."
            )
            checkpoint = open_teacher(self.options)
        chosen = {models.BACKBONE: self.options.TEACHER_BACKBONE}
        return models.restore_alone(checkpoint, self.clip.device, self.options.PREC, chosen).requires_grad_(False)

    def learn_from(self, checkpoint: Checkpoint, classes: list[str]) -> None:
        """Keep the teacher's prompts, and its features W of all `classes`, so that testing needs no second CLIP."""
        self.notes = {"teacher": checkpoint.header(), "classes": classes}
        self.extras = {f"teacher/{name}": tensor for name, tensor in checkpoint.tensors.items()}
        self.extras["text"], self.layout = self.teacher.text(classes), self.teacher.layout

    def text(self, classes: Sequence[str]) -> Tensor:
        rows = find_classes(classes, self.notes.get("classes", []))
        return self.teacher.text(classes) if None in rows else self.extras["text"][torch.tensor(rows)]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """κ·τ²·KL(teacher ‖ student) over all classes. No label is used."""
        text, temperature = self.extras["text"], self.options.TEMPERATURE
        student, teacher = self.logits(self.encode(batch["images"]), text), self.teacher.logits(batch["teacher"], text)
        return {
            "loss": self.options.KD_WEIGHT * temperature**2 * divergence(student / temperature, teacher / temperature)
        }

    @classmethod
    def from_release(cls, release: Release) -> dict[str, Tensor]:
        tensors = super().from_release(release)
        for layer, kinds in {0: [], 1: ["running_mean", "running_var", "num_batches_tracked"], 3: []}.items():
            for kind in ["weight", "bias", *kinds]:
                tensors[f"projector.{layer}.{kind}"] = release[f"VPT_image_trans.conv1.{layer}.{kind}"].squeeze()
        return tensors


class PromptKD(Trainer):
    method = Student
    draws_own_views = True
    model: Student

    @classmethod
    def transfer_settings(cls, source: Path) -> dict[str, Any]:
        """The source's teacher teaches a new student on each target's unlabelled images."""
        return {f"{OURS}.TEACHER": str(source / "teacher")}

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
        options.TEACHER_BACKBONE = TEACHER_BACKBONE if is_auto(backbone) else weights.absolute(backbone)

    def teacher_config(self, settings: dict[str, Any]) -> CfgNode:
        """The PromptSRC run that `settings`, which are keys of ours, ask for."""
        fixed = {
            "TRAINER.NAME": "ATPPromptSRC" if self.anchored else "PromptSRC",
            "OUTPUT_DIR": str(self.folder.path / "teacher"),
            "DATALOADER.TRAIN_X.BATCH_SIZE": TEACHER_BATCH,
            "OPTIM.LR": TEACHER_LR,
            "TEST.NO_TEST": True,
        }
        names = {key: [key] for key in SHARED_KEYS} | TEACHER_KEYS
        return merge([fixed, {name: value for key, value in settings.items() for name in names.get(key, [])}])

    @cached_property
    def given_teacher(self) -> Checkpoint | None:
        return open_teacher(self.model.options) if self.model.options.TEACHER and not self.loaded else None

    def fingerprints(self) -> dict[str, str]:
        return super().fingerprints() | ({"teacher": self.given_teacher.digest()} if self.given_teacher else {})

    def check_task(self, eval_only: bool) -> None:
        super().check_task(eval_only)
        smallest = min(self.cfg.DATALOADER.TRAIN_X.BATCH_SIZE, self.model.options.MAX_UNLABELED or 2)
        require(smallest > 1, "PromptKD's projector has a BatchNorm, so a batch needs two images or more.")
        if self.given_teacher:
            models.adopt(self.teacher_config(models.chosen_settings(self.given)), self.given_teacher)

    def prepare(self) -> None:
        if not (teacher := self.given_teacher):
            say("Training the teacher")
            run(self.teacher_config(relevant(self.cfg)))
            teacher = models.open_checkpoint(self.folder.path / "teacher")
        whole = self.cfg.clone()
        whole.defrost()
        whole.DATASET.NUM_SHOTS, whole.DATASET.SUBSAMPLE_CLASSES = -1, "all"
        dataset = host.DATASET_REGISTRY.get(whole.DATASET.NAME)(whole)
        self.model.learn_from(teacher, dataset.classnames)
        pool, limit = dataset.train_x, self.model.options.MAX_UNLABELED
        if 0 < limit < len(pool):
            pool = random.Random(self.cfg.SEED).sample(pool, limit)
        self.feeds["train"] = Feed(self.cfg, pool, self.device, dataset, keep=True)
        say(f"Distilling on {len(pool):,} unlabelled images of all {dataset.num_classes:,} classes")

    def inputs(self, views: Views | Loaded) -> Batch:
        """Both models see the same crops."""
        teacher, pixels = self.model.teacher, views.pixels(self.model.preprocess)
        seen = pixels if teacher.preprocess == self.model.preprocess else views.pixels(teacher.preprocess)
        with torch.no_grad():
            return {
                "images": pixels,
                "teacher": torch.cat([teacher.encode(part) for part in seen.split(self.clip.batch)]),
            }

    def report(self) -> dict[str, Any]:
        return super().report() | {"transductive": True}


class ATPPromptKD(PromptKD):
    anchored = True
