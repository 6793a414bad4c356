"""The one training loop, as a Dassl `TrainerX`. A trainer names a method, and may add to its batches."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import xxhash
from torch import Tensor
from yacs.config import CfgNode

from atprompt import host, registry
from atprompt.clip.backbone import pick_device
from atprompt.config.keys import relevant
from atprompt.config.resolve import resolve
from atprompt.console import progress, say, silenced
from atprompt.engine import models
from atprompt.engine.checkpoint import Checkpoint, under
from atprompt.engine.feed import Loaded, features, frozen, needs_loaders, rebatch, split_feeds
from atprompt.engine.folder import OWN_MODEL, RunFolder
from atprompt.engine.method import Batch, Method
from atprompt.engine.monitor import Monitor
from atprompt.engine.optim import Optimizer, learning_rate
from atprompt.engine.step import Step
from atprompt.errors import require
from atprompt.files import write_json
from atprompt.images.views import Views
from atprompt.prompts.layout import describe

SAVE_EVERY = 20  # seconds; the state to resume from is saved at the end of the first epoch past this


class Trainer(host.TrainerX):
    method: ClassVar[type[Method]] = Method
    anchored: ClassVar[bool] = False  # True switches the method to ATPrompt's layout
    learns: ClassVar[bool] = True
    dataset_wrapper: ClassVar[type | None] = None  # a Dassl wrapper, which sends images through Dassl's loaders
    draws_own_views: ClassVar[bool] = False  # if so, Dassl's loaders cannot feed it

    def __init_subclass__(cls) -> None:
        registry.register(cls, registry.TRAINERS, host.TRAINER_REGISTRY)

    @classmethod
    def release_names(cls) -> list[str]:
        """What the authors' code calls this trainer."""
        return [f"{cls.__name__.removeprefix('ATP')}_ATP"] if cls.anchored else []

    @classmethod
    def transfer_settings(cls, source: Path) -> dict[str, Any]:
        """For a method that trains again on each target of a transfer: what it takes from the source's run."""
        return {}

    @classmethod
    def choose_settings(cls, cfg: CfgNode) -> None:
        """Set automatic keys that depend on what else the user set, before the table fills the others."""

    def __init__(self, cfg: CfgNode) -> None:
        self.given = cfg
        self.folder = RunFolder(Path(cfg.OUTPUT_DIR))
        self.loaded: Checkpoint | None = None
        self.monitor: Monitor | None = None
        self.carried: dict[str, Tensor] = {}  # a trainer's own state, which resuming restores
        self.optimizers: list[Optimizer] = []
        self.results: dict[str, Any] = {}
        say(f"Host: {host.DESCRIPTION}")
        super().__init__(resolve(cfg))

    # Building

    def build_data_loader(self) -> None:
        cfg, name = self.cfg, type(self).__name__
        self.device = pick_device(cfg.USE_CUDA)
        reason = needs_loaders(cfg, self.dataset_wrapper)
        require(not (reason and self.draws_own_views), f"{name} draws its own views, so it cannot do {reason}.")
        with nullcontext() if reason else silenced():
            self.dm = dm = host.DataManager(cfg, dataset_wrapper=self.dataset_wrapper)
        self.train_loader_x, self.train_loader_u = dm.train_loader_x, dm.train_loader_u
        self.val_loader, self.test_loader = dm.val_loader, dm.test_loader
        self.num_classes, self.lab2cname, self.dataset = dm.num_classes, dm.lab2cname, dm.dataset

        self.feeds = split_feeds(cfg, dm, self.device, use_loaders=bool(reason))
        wants_val = cfg.TEST.SPLIT == "val" or cfg.TEST.FINAL_MODEL == "best_val"
        require(
            "val" in self.feeds or not wants_val,
            f"{cfg.DATASET.NAME} has no validation images apart from its test set. Use last_step on the test split.",
        )
        sizes = ", ".join(f"{len(feed):,} {split}" for split, feed in self.feeds.items())
        say(f"Dataset: {cfg.DATASET.NAME}, {self.num_classes:,} classes, images: {sizes}")
        for line in getattr(self.dataset, "summary", []):
            say(line)
        if reason:
            say(f"Images go through Dassl's loaders, for {reason}")
        for note in getattr(self.dataset, "notes", {}).values():
            say(f"Note: {note}")

    def build_model(self) -> None:
        self.clip = models.backbone_of(self.cfg, self.device)
        self.model = models.new_model(self.cfg, self.clip, self.dataset.classnames)
        self.optimizers = self.build_optimizers() if self.learns else []
        self.register_model("prompt_learner", self.model)
        say(f"Backbone: {self.clip.name} on {self.device}, text {self.clip.text.dtype}, images {self.clip.image.dtype}")

    def build_optimizers(self) -> list[Optimizer]:
        """The first follows the learning-rate schedule."""
        rated = ((parameter, self.model.rate_factor(name)) for name, parameter in self.model.named_parameters())
        return [Optimizer(rated, self.cfg.OPTIM)]

    @property
    def test_split(self) -> str:
        return self.cfg.TEST.SPLIT

    def fingerprints(self) -> dict[str, str]:
        """What besides its settings makes a run this run."""
        digest = xxhash.xxh3_64(repr(self.dataset.classnames).encode())
        if self.loaded is None and self.learns:
            digest.update(self.feeds["train"].images.digests.tobytes() + self.feeds["train"].labels.tobytes())
        model = self.loaded.digest() if self.loaded else OWN_MODEL
        return {"backbone weights": self.clip.fingerprint, "model": model, "training data": digest.hexdigest()}

    def check_task(self, eval_only: bool) -> None:
        """Refuse what cannot be done, before anything is written."""
        name, dataset = type(self).__name__, self.cfg.DATASET.NAME
        require(self.cfg.TEST.NO_TEST or self.test_split in self.feeds, f"{dataset} has no {self.test_split} images.")
        if eval_only:
            trained = self.loaded or self.results or not self.learns
            require(trained, f"{name} has nothing to evaluate. Give a trained model with --model-dir.")
            require(not self.cfg.TEST.NO_TEST, "TEST.NO_TEST leaves nothing to do in an evaluation. Remove it.")
            return
        require(self.loaded is None, "A loaded model can only be tested. To go on training one, use RESUME.")
        require(self.learns or not self.max_epoch, f"{name} learns nothing. Remove OPTIM.MAX_EPOCH.")
        require(
            getattr(self.dataset, "trainable", True) or not self.learns,
            f"{dataset} has only test images. Train on its source, then use --eval-only --model-dir.",
        )
        if self.learns and "test" in self.feeds:
            both = {item.impath for item in self.feeds["test"].items} & {item.impath for item in self.dataset.train_x}
            require(
                not both,
                f"{len(both):,} training images are test images too, such as {min(both, default='')}. "
                f"If {dataset} has a split_fewshot folder, it was drawn from another split: move it away.",
            )
        if (source := self._resumed_folder()) is not self.folder:
            require(source.last.is_file(), f"RESUME names {source.path}, which holds no checkpoint to resume from.")
            source.check(relevant(self.cfg), self.fingerprints())

    def claim(self) -> None:
        if not self.folder.lock.is_locked:
            self.folder.claim(relevant(self.cfg), self.fingerprints(), self.test_stamp())

    def test_stamp(self) -> str:
        return "" if self.cfg.TEST.NO_TEST else self.feeds[self.test_split].stamp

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
        self.prepare()
        self.batch_size, self.num_batches = self.plan()
        if (state := self._resumed_folder().last).is_file():
            self._resume(Checkpoint.read(state))
        trained = sum(parameter.numel() for parameter in self.model.parameters())
        say(f"Prompt: {describe(self.model.layout)}\nTrained parameters: {trained:,}")
        self.step = Step(self.forward_backward, self.device)
        counts = (self.start_epoch, self.max_epoch, self.num_batches, self.cfg.TRAIN.PRINT_FREQ)
        self.monitor = Monitor(self.folder.path / "tensorboard", *counts)

    def prepare(self) -> None:
        """Compute what only training needs."""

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
        rate = self.get_current_lr()
        for batch in islice(self.batches(), self.num_batches):
            values = self.step(batch)
            self.monitor.add(self.step.names, values, rate)

    def batches(self) -> Iterator[Batch]:
        chunks = self.feeds["train"].epoch(self.epoch, self.num_batches * self.batch_size, self.model)
        return rebatch(map(self.inputs, chunks), self.batch_size)

    def inputs(self, views: Views | Loaded) -> Batch:
        """All that the steps on these views need and that training does not change, one row per view."""
        images = views.pixels(self.model.preprocess) if self.model.prompts_images else frozen(self.model, views)
        return {"images": images, "labels": self.feeds["train"].labels_of(views)}

    def forward_backward(self, batch: Batch) -> dict[str, Tensor]:
        """One update. On a GPU it is recorded once and then replayed."""
        losses = self.model.losses(batch)
        self.optimizers[0].descend(losses["loss"], self.model.loss_scale)
        return losses

    def after_epoch(self) -> None:
        done, every = self.epoch + 1, self.cfg.TRAIN.CHECKPOINT_FREQ
        if self.cfg.TEST.FINAL_MODEL == "best_val" and (result := self.evaluate("val")["accuracy"]) > self.best_result:
            self.best_result = result
            self.checkpoint(done).save(self.folder.best)
        if kept := every > 0 and done % every == 0:
            self.checkpoint(done).save(self.folder.epoch(done))
        if kept or done in (1, self.max_epoch) or time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save_model(self.epoch, self.output_dir)

    def after_train(self) -> None:
        self.finish_model()
        final = self.checkpoint(self.max_epoch)
        if self.folder.epoch(self.max_epoch).is_file():  # `finish_model` may have changed it
            final.save(self.folder.epoch(self.max_epoch))
        if self.cfg.TEST.FINAL_MODEL == "best_val" and self.max_epoch:
            say("Deploy the model with the best val performance")
            final = Checkpoint.read(self.folder.best)
            self.model.load_tensors(final.tensors, final.source)
        final.save(self.folder.model)
        assert self.monitor
        self.monitor.bar.close()
        say("Finish training")
        self._write_results({} if self.cfg.TEST.NO_TEST else self.evaluate(self.test_split))
        say(f"Elapsed: {timedelta(seconds=round(time.monotonic() - self.time_start))}")

    def finish_model(self) -> None:
        """Change the model after its last epoch, before it is saved and tested."""

    def close(self) -> None:
        self.folder.release()
        vars(self).pop("step", None)  # its graph holds device memory
        monitor, self.monitor = self.monitor, None
        if monitor:
            monitor.close()

    # Checkpoints

    def checkpoint(self, epoch: int) -> Checkpoint:
        require(
            all(parameter.isfinite().all() for parameter in self.model.parameters()),
            f"The weights are not finite after epoch {epoch}. The last good checkpoint is kept. Lower OPTIM.LR.",
        )
        return models.checkpoint_of(self.model, epoch)

    def save_model(self, epoch: int, directory: str) -> None:
        """Save all that resuming after `epoch`, counted from 0, needs."""
        state = self.checkpoint(epoch + 1)
        state.training = {f"carried/{name}": tensor for name, tensor in self.carried.items()}
        state.training["best"] = torch.tensor(self.best_result, dtype=torch.float64)
        for index, optimizer in enumerate(self.optimizers):
            state.training |= {f"optimizer{index}/{k}": v for k, v in optimizer.state.items()}
        state.save(RunFolder(Path(directory)).last)
        self.saved_at = time.monotonic()

    def _resumed_folder(self) -> RunFolder:
        """This run's own folder once it has a checkpoint; until then RESUME, if that is set."""
        return RunFolder(Path(self.cfg.RESUME)) if self.cfg.RESUME and not self.folder.last.is_file() else self.folder

    def _resume(self, state: Checkpoint) -> None:
        self.model.load_tensors(state.tensors, state.source)
        training = {name: tensor.to(self.device) for name, tensor in state.training.items()}
        for index, optimizer in enumerate(self.optimizers):
            optimizer.state = under(training, f"optimizer{index}/")
        self.carried = under(training, "carried/")
        self.best_result, self.start_epoch = state.training["best"].item(), state.epoch
        if (best := Path(state.source).with_name(self.folder.best.name)).is_file() and best != self.folder.best:
            Checkpoint.read(best).save(self.folder.best)
        say(f"Resuming from epoch {state.epoch}")

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory:
            self.use(models.open_checkpoint(Path(directory), epoch, models.chosen_settings(self.given)))

    def use(self, checkpoint: Checkpoint) -> None:
        """Test a trained model, with its own prompt, on this run's classes."""
        self.cfg = resolve(models.adopt(self.given, checkpoint), seed=self.cfg.SEED)
        self.clip = models.backbone_of(self.cfg, self.device)
        self.model = self._models["prompt_learner"] = models.restore(checkpoint, self.cfg, self.clip)
        self.loaded = checkpoint
        with torch.no_grad():
            self.model.scorer(self.dataset.classnames)  # refuses classes that the model cannot score
        say(f"Loaded {checkpoint.source} (epoch {checkpoint.epoch})\nPrompt: {describe(self.model.layout)}")

    # Testing

    def test(self, split: str | None = None) -> float:
        """Evaluate, write `results.json`, and return the accuracy."""
        self.check_task(eval_only=True)
        try:
            self.claim()
            scores = self.evaluate(split or self.test_split)
            if split in (None, self.test_split):
                self._write_results(scores)
        finally:
            self.close()
        return scores["accuracy"]

    @torch.no_grad()
    def evaluate(self, split: str) -> dict[str, float]:
        require(split in self.feeds, f"{self.cfg.DATASET.NAME} has no {split} images.")
        say(f"Evaluate on the *{split}* set")
        feed, size = self.feeds[split], self.cfg.DATALOADER.TEST.BATCH_SIZE
        self.model.eval()
        self.evaluator.reset()
        score = self.model.scorer(self.dataset.classnames)
        with progress("Testing", len(feed), unit="image") as bar:
            finite = torch.ones((), dtype=torch.bool, device=self.device)
            for views in feed.centred(self.model):
                logits = torch.cat([score(part) for part in features(self.model, views).split(size)])
                finite &= logits.isfinite().all()
                self.evaluator.process(logits, feed.labels_of(views))
                bar.update(len(views))
        require(finite, "The model's logits are not finite. Train with a lower OPTIM.LR, or set PREC to fp32.")
        scores = {name: float(value) for name, value in self.evaluator.evaluate().items()}
        if self.monitor:
            self.monitor.write(split, scores, self.monitor.done)
        return scores | {"total": len(feed)}

    def report(self) -> dict[str, Any]:
        """A trainer's own entries for `results.json`."""
        return {"attributes": list(self.cfg.TRAINER.ATPROMPT.ATTRIBUTES)} if self.anchored else {}

    def _write_results(self, scores: dict[str, float]) -> None:
        cfg = self.cfg
        self.results = scores | {
            "trainer": cfg.TRAINER.NAME,
            "dataset": cfg.DATASET.NAME,
            "dataset_title": getattr(self.dataset, "title", ""),
            "classes": cfg.DATASET.SUBSAMPLE_CLASSES,
            "split": self.test_split,
            "shots": cfg.DATASET.NUM_SHOTS,
            "seed": cfg.SEED,
            "backbone": cfg.MODEL.BACKBONE.NAME,
            "prompt": describe(self.model.layout),
            "test_data": self.test_stamp(),
            "notes": getattr(self.dataset, "notes", {}),
        }
        self.results |= self.report()
        write_json(self.folder.results, self.results)
