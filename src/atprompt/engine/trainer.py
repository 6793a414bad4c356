"""The engine's face to Dassl: a `TrainerX` whose hooks call the engine's functions, in Dassl's order."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from yacs.config import CfgNode

from atprompt import host
from atprompt.console import say
from atprompt.engine import checks, leaks, models
from atprompt.engine.configure import chosen
from atprompt.engine.data import LOADERS, Data
from atprompt.engine.declaration import TRAINERS, Declaration
from atprompt.engine.feed import Feed, epoch_seed, rebatch
from atprompt.engine.identity import data_digest, planned_identity, test_fingerprints
from atprompt.engine.initial import open_initial, start_from
from atprompt.engine.loop import Progress, check_skips, train_epoch
from atprompt.engine.monitor import Monitor
from atprompt.engine.optim import Optimizer, learning_rate
from atprompt.engine.resolve import resolve
from atprompt.engine.results import count_by_class, describe_effort, describe_run, score_split
from atprompt.engine.step import Batch, Step
from atprompt.errors import require
from atprompt.files import write_json
from atprompt.images.loaded import Loaded
from atprompt.images.views import Views
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder
from atprompt.runs.identity import Identity

SAVE_EVERY = 20  # seconds; the state to resume from is saved at the end of the first epoch past this


class Trainer(Declaration, host.TrainerX):
    """Names a `method`, and may add to its batches, its updates and its epochs. Defining a subclass registers it.

    Example:
        class ATPSpread(Trainer):
            method = SpreadContext
            anchored = True
    """

    dataset_wrapper: ClassVar[type | None] = None  # a Dassl wrapper, which sends images through Dassl's loaders
    draws_own_views: ClassVar[bool] = False  # True if it crops or augments images itself, which Dassl's loaders cannot

    def __init_subclass__(cls) -> None:
        cls.replayable = vars(cls).get("replayable", False)
        TRAINERS.add(cls)

    def __init__(self, cfg: CfgNode) -> None:
        self.given = cfg
        self.folder = RunFolder(Path(cfg.OUTPUT_DIR))
        self.progress = Progress()
        self.loaded: Checkpoint | None = None  # the model to test, if this run trains none
        self.monitor: Monitor | None = None
        self.results: dict[str, Any] = {}
        self._by_class: dict[str, Any] = {}  # of the latest evaluation
        self._effort: dict[str, Any] = {}
        self._earlier_seconds = 0.0  # of training, before the checkpoint that it resumed from
        say(f"Host: {host.DESCRIPTION}")
        super().__init__(resolve(cfg))

    @property
    def feeds(self) -> dict[str, Feed]:
        return self.data.feeds

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.progress.optimizers

    @property
    def carried(self) -> dict[str, Tensor]:
        """A trainer's own tensors between epochs, which resuming restores."""
        return self.progress.carried

    @carried.setter
    def carried(self, tensors: dict[str, Tensor]) -> None:
        self.progress.carried = tensors

    @property
    def test_split(self) -> str:
        return self.cfg.TEST.SPLIT

    # Building

    def build_data_loader(self) -> None:
        self.clip = models.backbone_of(self.cfg)
        self.device = self.clip.device
        self.data = Data(self.cfg, self.clip, self.dataset_wrapper)
        self.dataset, self.dm = self.data.dataset, self.data.manager
        for name in LOADERS:  # as Dassl's trainers have them
            setattr(self, name, getattr(self.dm, name))
        self.num_classes, self.lab2cname = self.dm.num_classes, self.dm.lab2cname
        checks.check_data(self.cfg, self.data, self.draws_own_views)
        say("\n".join(self.data.summary()))

    def build_model(self) -> None:
        self.model = models.new_model(self.cfg, self.clip, self.data.classes)
        self.initial = open_initial(self.cfg)
        if self.initial:
            start_from(self.initial, self.model, partial(models.new_model, self.cfg, self.clip))
            if not self.cfg.TEST.NO_TEST:
                leaks.leave_out_learnt(self.data, self.test_split, self.initial.image_digests)
        self.progress.optimizers = self.build_optimizers() if self.has_optimizer() else []
        self.register_model("prompt_learner", self.model)
        precision = self.clip.precision
        say(f"Backbone: {self.clip.name} on {self.device}, text {precision.text}, images {precision.image}")
        if self.learns and self.model.prompts_images and precision.trained_image != precision.image:
            say(f"In training, the image tower's forward pass is in {precision.trained_image}")

    def build_optimizers(self) -> list[Optimizer]:
        """The run's optimisers. The first follows the learning-rate schedule."""
        rated = [(parameter, self.model.rate_factor(name)) for name, parameter in self._trainable().items()]
        return [Optimizer(rated, self.cfg.OPTIM, self.loss_scale)]

    def _trainable(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    @property
    def loss_scale(self) -> float | None:
        """What an `Optimizer` should be given."""
        return self.model.loss_scale if self.clip.precision.needs_loss_scale else None

    # Whose folder it is

    def fingerprints(self) -> dict[str, str]:
        """The weights and data that make a run this run. A trainer adds whatever else it learns from."""
        trains = self.learns and not self.loaded
        training = data_digest(self.data.classes, self.feeds["train"] if trains else None)
        fingerprints = {"backbone weights": self.clip.fingerprint, "training data": training}
        return fingerprints | (
            {"validation data": data_digest([], self.feeds["val"])} if trains and self.uses_val else {}
        )

    @property
    def uses_val(self) -> bool:
        """Whether the validation images shape the model."""
        return self.cfg.TEST.FINAL_MODEL == "best_val"

    def learnt_from(self) -> list[Any]:
        """The items that shape the model, be it only through the choice of an epoch."""
        return [*self.feeds["train"].items, *(self.feeds["val"].items if self.uses_val else [])] if self.learns else []

    @cached_property
    def identity(self) -> Identity:
        planned = planned_identity(self.cfg, self.loaded)
        test = test_fingerprints(None if self.cfg.TEST.NO_TEST else self.feeds[self.test_split])
        return replace(planned, inputs=planned.inputs | self.fingerprints(), test=test)

    def check_task(self, eval_only: bool) -> None:
        """Refuse what cannot be done, before anything is written."""
        has_split = self.cfg.TEST.NO_TEST or self.test_split in self.feeds
        require(has_split, f"{self.cfg.DATASET.NAME} has no {self.test_split} images.")
        if eval_only:
            checks.check_test(self.cfg, has_model=bool(self.loaded or self.results or not self.learns))
            return
        checks.check_training(self.cfg, self.data, self.loaded)
        if self.cfg.RESUME and not self.folder.last.is_file():
            checks.check_resumable(RunFolder(Path(self.cfg.RESUME)), self.identity, self.cfg.TRAIN.IF_CHANGED)

    def claim(self, eval_only: bool = False) -> None:
        if not self.folder.lock.is_locked:
            self.folder.claim(self.identity, self.cfg.TRAIN.IF_CHANGED, makes_model=not eval_only)

    # Training

    def train(self) -> None:
        """Dassl's order of hooks. Its own `train` is not called: in ATPrompt's fork, that ends the process."""
        try:
            self.before_train()
            for epoch in range(self.start_epoch, self.max_epoch):
                self.epoch = epoch
                self.before_epoch()
                self.run_epoch()
                self.after_epoch()
            self.after_train()
        finally:
            self.close()

    def before_train(self) -> None:
        self.check_task(eval_only=False)
        self.claim()
        self.time_start = self.saved_at = time.monotonic()
        self.resume_model_if_exist(self.output_dir if self.folder.last.is_file() else self.cfg.RESUME)
        self.prepare()
        self.batch_size, self.num_batches = self.plan()
        say(f"Prompt: {self.model.describe_prompt()}\nTrained parameters: {self.trained_parameters():,}")
        self.step = Step(self.forward_backward, replay=self._replays())
        counts = (self.start_epoch, self.max_epoch, self.num_batches, self.cfg.TRAIN.PRINT_FREQ)
        self.monitor = Monitor(self.folder.path / "tensorboard", *counts)

    def _replays(self) -> bool:
        if self.device.type != "cuda" or not self.has_optimizer():
            return False
        if not self.replayable:
            say(f"Steps are not replayed, as {type(self).__name__} does not declare `replayable = True`")
            return False
        text_replays = not self.clip.has_text or self.clip.text.replayable
        return text_replays and (self.clip.image.replayable or not self.model.prompts_images)

    def trained_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._trainable().values())

    def prepare(self) -> None:
        """Compute what only training needs. A resumed run has its model and `carried` back by now."""

    def plan(self) -> tuple[int, int]:
        """The batch size, and the steps in an epoch."""
        size = min(self.cfg.DATALOADER.TRAIN_X.BATCH_SIZE, len(self.feeds["train"]))
        return size, self.feeds["train"].steps(size)

    def before_epoch(self) -> None:
        self.optimizers[0].set_epoch(self.epoch, self.max_epoch)

    def get_current_lr(self) -> float:
        return learning_rate(self.cfg.OPTIM, self.cfg.OPTIM.LR, self.epoch, self.max_epoch)

    def run_epoch(self) -> None:
        assert self.monitor
        self.model.train()
        skipped, seed = self.progress.skipped, epoch_seed(self.cfg.SEED, self.epoch)
        batches = islice(self.batches(), self.num_batches)
        train_epoch(self.step, batches, self.monitor, self.get_current_lr(), seed, self.device)
        check_skips(skipped, self.progress.skipped, self.monitor.done, self.max_epoch * self.num_batches)

    def batches(self) -> Iterator[Batch]:
        """This epoch's batches."""
        chunks = self.feeds["train"].epoch(self.epoch, self.num_batches * self.batch_size)
        return rebatch(map(self.inputs, chunks), self.batch_size)

    def inputs(self, views: Views | Loaded) -> Batch:
        """All that the steps on these views need and that training does not change, as tensors with a row per view.

        It is called on chunks of many batches, so that encoders run at their best size.
        """
        model = self.model
        images = views.pixels(model.preprocess) if model.prompts_images else model.frozen.by_batch(views)
        return {"images": images, "labels": self.feeds["train"].labels_of(views)}

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        """One update, and the scalars to log. If `replayable`, a GPU records it once and then replays it."""
        losses = self.model.losses(batch)
        self.optimizers[0].descend(losses["loss"])
        return losses

    def after_epoch(self) -> None:
        """Keep the best model and the state to resume from. An override updates `carried`, then calls this."""
        done, every = self.epoch + 1, self.cfg.TRAIN.CHECKPOINT_FREQ
        self._keep_if_best(done)
        is_kept = every > 0 and done % every == 0
        if is_kept:
            self.checkpoint(done).save(self.folder.epoch(done))
        if is_kept or done in (1, self.max_epoch) or time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save_model(self.epoch, self.output_dir)

    def _keep_if_best(self, epoch: int) -> None:
        if self.cfg.TEST.FINAL_MODEL == "best_val":
            accuracy = self.evaluate("val")["accuracy"]
            if accuracy > self.progress.best:
                self.progress.best = accuracy
                self.checkpoint(epoch).save(self.folder.best)

    def finish_model(self) -> None:
        """Change the model after its last epoch, before it is saved and tested."""

    def after_train(self) -> None:
        last_epoch = self.checkpoint(self.max_epoch).digest()
        self.finish_model()
        final = self.checkpoint(self.max_epoch)
        if final.digest() != last_epoch:
            self._keep_if_best(self.max_epoch)
            if self.folder.epoch(self.max_epoch).is_file():
                final.save(self.folder.epoch(self.max_epoch))
        if self.cfg.TEST.FINAL_MODEL == "best_val" and self.folder.best.is_file():
            say("Deploy the model with the best val performance")
            final = Checkpoint.read(self.folder.best)
            models.load_into(self.model, final)
        final.save(self.folder.model)
        assert self.monitor
        self.monitor.bar.close()
        say("Finish training")
        self._effort = self.effort(self._seconds())
        self._write_results({} if self.cfg.TEST.NO_TEST else self.evaluate(self.test_split))
        say(f"Elapsed: {timedelta(seconds=round(time.monotonic() - self.time_start))}")

    def _seconds(self) -> float:
        """Of training so far, over all its resumes."""
        return self._earlier_seconds + time.monotonic() - self.time_start

    def close(self) -> None:
        self.folder.release()
        vars(self).pop("step", None)  # its graph holds device memory
        monitor, self.monitor = self.monitor, None
        if monitor:
            monitor.close()

    # Checkpoints

    def checkpoint(self, epoch: int) -> Checkpoint:
        checkpoint = models.checkpoint_of(self.model, epoch)
        checkpoint.pixel_range, checkpoint.image_digests = self.data.pixel_range, self._image_digests
        return checkpoint

    @cached_property
    def _image_digests(self) -> Tensor | None:
        """Of the user's own images that shaped this model, or the one that it started from."""
        own = leaks.digests_of(item.impath for item in self.learnt_from()) if self.data.is_users_own else None
        return leaks.joined(own, self.initial.image_digests if self.initial else None)

    def save_model(self, epoch: int, directory: str) -> None:
        """Save all that resuming after `epoch`, counted from 0, needs."""
        state = self.checkpoint(epoch + 1)
        state.training = self.progress.tensors() | {"seconds": torch.tensor(self._seconds())}
        state.save(RunFolder(Path(directory)).last)
        self.saved_at = time.monotonic()

    def resume_model_if_exist(self, directory: str) -> None:
        source = RunFolder(Path(directory))
        if not (directory and source.last.is_file()):
            return
        state = Checkpoint.read(source.last)
        models.load_into(self.model, state)
        self.progress.restore(state.training, self.device)
        self.start_epoch = state.epoch
        self._earlier_seconds = float(state.training.get("seconds", torch.nan))
        if source.best.is_file() and source.path != self.folder.path:
            Checkpoint.read(source.best).save(self.folder.best)
        say(f"Resuming from epoch {state.epoch}")

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory:
            self.use(models.open_checkpoint(Path(directory), epoch, chosen(self.given)))

    def use(self, checkpoint: Checkpoint) -> None:
        """Test a trained model, with its own prompt, on this run's classes."""
        self.cfg = resolve(models.adopt(self.given, checkpoint), seed=self.cfg.SEED)
        self.clip = models.backbone_of(self.cfg, self.device)
        self.model = self._models["prompt_learner"] = models.restore(checkpoint, self.cfg, self.clip)
        self.loaded = checkpoint
        checks.check_scorable(self.model, self.data.classes)
        say(f"Loaded {checkpoint.source} (epoch {checkpoint.epoch})\nPrompt: {self.model.describe_prompt()}")
        self.data.use_pixel_range(checkpoint.pixel_range)
        leaks.leave_out_learnt(self.data, self.test_split, checkpoint.image_digests)

    # Testing

    def test(self, split: str | None = None) -> float:
        """Evaluate, write `results.json`, and return the accuracy."""
        self.check_task(eval_only=True)
        try:
            self.claim(eval_only=True)
            scores = self.evaluate(split or self.test_split)
            if split in (None, self.test_split):
                self._write_results(scores)
        finally:
            self.close()
        return scores["accuracy"]

    def evaluate(self, split: str) -> dict[str, float]:
        """The scores of the host's evaluator, which also prints them."""
        require(split in self.feeds, f"{self.cfg.DATASET.NAME} has no {split} images.")
        say(f"Evaluate on the *{split}* set")
        scores, verdicts = score_split(self.model, self.data, split, self.evaluator)
        self._by_class = count_by_class(verdicts, self.data.classes)
        if self.monitor:
            self.monitor.write(split, scores, self.monitor.done)
        return scores

    def report(self) -> dict[str, Any]:
        """A trainer's own entries for `results.json`."""
        return {"attributes": list(self.cfg.TRAINER.ATPROMPT.ATTRIBUTES)} if self.anchored else {}

    def effort(self, seconds: float) -> dict[str, Any]:
        """What the training took, for `results.json`."""
        counts = (self.trained_parameters(), seconds, self.max_epoch, self.batch_size)
        return describe_effort(self.cfg, self.device, *counts) | {"skipped_steps": self.progress.skipped}

    def _write_results(self, scores: dict[str, float]) -> None:
        described = describe_run(self.cfg, self.model, self.data, self.test_split, self.initial)
        by_class = {"by_class": self._by_class} if scores else {}
        self.results = scores | described | self.identity.test | self._effort | self.report() | by_class
        write_json(self.folder.results, self.results)


def trainer_class(name: str) -> type[Trainer]:
    """The registered trainer of this name."""
    declared = TRAINERS[name]
    assert issubclass(declared, Trainer)
    return declared
