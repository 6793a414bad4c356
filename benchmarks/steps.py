"""Steps and tests inside one process."""

import gc
import os
import statistics
import time
from contextlib import contextmanager
from tempfile import mkdtemp

import baseline
import inputs
import open_clip
import torch

from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import GIB, memory, pick_device
from atprompt.console import silenced
from atprompt.data.dataset import DATASETS
from atprompt.engine.configure import applicable, merge
from atprompt.engine.declaration import TRAINERS
from atprompt.prompts.layout import attribute_layout
from atprompt.prompts.prompt import Prompt

GPU = torch.cuda.is_available()
TESTED = 100 if GPU else 8  # images in a timed test


def seconds(work, budget=0.15):
    """The median of three rounds, after a warm-up. Each round is long enough to fill the device's queue."""

    def timed(count):
        torch.cuda.synchronize() if GPU else None
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize() if GPU else None
        return (time.perf_counter() - start) / count

    timed(1)
    first = timed(1)
    return first if first > 1 else statistics.median(timed(max(1, int(budget / 3 / first))) for _ in range(3))


@contextmanager
def peak(row, key, limit=None):
    """Record the most that PyTorch allocates on the GPU, weights included. With `limit` GiB, it can have no more."""
    gc.collect()
    if GPU:
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit * GIB / total) if limit else 1.0)
        torch.cuda.reset_peak_memory_stats()
        memory.cache_clear()
    held = torch.cuda.memory_allocated() if GPU else 0
    yield lambda weights: row.update({key: (torch.cuda.max_memory_allocated() - held + weights) / GIB} if GPU else {})


def weight_bytes(*backbones):
    """Models that other rows left on the device are not counted, so a row's own are added back."""
    return sum(
        2 * sum(p.numel() for p in baseline.plain_backbone(name, pick_device()).model.parameters())
        for name in backbones
    )


def trainer_row(work, name, classes, plain=True, dataset="caltech101", size=(500, 375), teacher=False):
    """A step with its images encoded afresh, the step alone, and a test, with the papers' batch sizes."""
    kind, shots = TRAINERS[name], 16 if classes < 64 else -(-1024 // classes)
    large = teacher or "KD" in name or name == "AttributeSearch"
    settings = {
        "TRAINER.NAME": name,
        "TRAINER.PROTOCOL": "base2new",
        "DATASET.NAME": DATASETS[dataset].__name__,
        "DATASET.ROOT": inputs.dataset(work, dataset, classes, shots, 1, -(-TESTED // classes), size),
        "DATASET.SUBSAMPLE_CLASSES": "all",
        "MODEL.BACKBONE.NAME": inputs.backbone(work, "ViT-L/14" if teacher else "ViT-B/16"),
        "DATALOADER.TRAIN_X.BATCH_SIZE": 8 if teacher else -1,
        "TRAINER.PROMPTKD.TEACHER_EPOCHS": 0,
        "OUTPUT_DIR": mkdtemp(dir=work),
        "SEED": 1,
    }
    backbones = [settings["MODEL.BACKBONE.NAME"], *([inputs.backbone(work, "ViT-L/14")] if "KD" in name else [])]
    settings["TRAINER.PROMPTKD.TEACHER_BACKBONE"] = backbones[-1]
    weights, row = (
        weight_bytes(*backbones) if GPU else 0,
        {"trainer": "PromptKD's teacher" if teacher else name, "classes": classes},
    )
    for backbone in backbones:
        load_backbone(backbone, pick_device())
    os.environ["ATPROMPT_CACHE"] = mkdtemp(dir=work)
    others = torch.cuda.memory_allocated() / GIB - weights / GIB if GPU else 0
    with silenced(), peak(row, "gib", others + (16 if large else 8)) as record:
        trainer = kind(merge([applicable(name, {key: str(value) for key, value in settings.items()})]))
        model, feed = trainer.model, trainer.feeds["train"]
        if kind.learns:
            trainer.before_train()
            batch, feed, epochs = next(trainer.batches()), trainer.feeds["train"], iter(range(1, 10**6))
            for _ in range(3):
                trainer.step(batch)
            count = len(next(iter(feed.epoch(0, len(feed), model))))
            feed.images.cut(feed.images.centred(), model.preprocess)  # decoding is not part of a step
            row["stored_ms"] = 1e3 * seconds(lambda: trainer.step(batch))
            fresh = seconds(lambda: trainer.inputs(next(iter(feed.epoch(next(epochs), len(feed), model)))))
            row["step_ms"] = row["stored_ms"] + 1e3 * fresh * trainer.batch_size / count
        pixels = trainer.feeds.get("test", feed).images.centred()[:TESTED].pixels(model.preprocess)
        with torch.no_grad():
            score = model.eval().scorer(model.classes)
            row["test_ms"] = 1e3 * seconds(lambda: score(model.encode(pixels)).argmax(1).cpu())
        record(weights)
        trainer.close()
    if plain and not (name == "AttributeSearch" and classes > 100):  # there, 31 padded prompts a class fit no card
        with baseline.padded(), peak(row, "plain_gib") as record:
            twin = baseline.plain_copy(model)
            if kind.learns:
                step, images = (
                    baseline.PlainStep(twin),
                    torch.randn(trainer.batch_size, 3, 224, 224, device=pixels.device),
                )
                labels = torch.zeros(len(images), dtype=torch.long, device=pixels.device)
                row["plain_step_ms"] = 1e3 * seconds(lambda: step(images, labels))
            share = 10 if model.conditional and GPU else 1  # its loop over images takes equally long for each
            row["plain_test_ms"] = 1e3 * share * seconds(lambda: baseline.plain_test(twin.eval(), pixels[::share]))
            record(weights)
    return row


def trainers(work, options):
    for classes in options.classes:
        for name in options.trainers or sorted(
            TRAINERS.names(), key=lambda name: ("KD" in name, name.removeprefix("ATP"))
        ):
            yield trainer_row(work, name, classes, options.baseline)
        if GPU and not options.trainers:
            yield trainer_row(work, "ATPPromptSRC", classes, options.baseline, teacher=True)


def targets(work, options):
    """The sizes at which the authors' releases were timed."""
    for name, classes in [("ATPCoOp", 500), ("ATPCoCoOp", 500), ("ATPCoCoOp", 50), ("ATPMaPLe", 500), ("ATPMaPLe", 50)]:
        yield trainer_row(work, name, classes, options.baseline)
    yield trainer_row(work, "AAPL", 5, options.baseline, "eurosat", (64, 64))


def towers(work, options):
    """The text tower forward and backward on 50 classes, and the frozen image tower."""
    name, names, device = inputs.backbone(work), open_clip.IMAGENET_CLASSNAMES[:50], pick_device()
    clip, plain, layout = (
        load_backbone(name, device),
        baseline.plain_backbone(name, device),
        attribute_layout(["color", "shape"], 2, 2),
    )
    ours = Prompt(clip, [layout], names).to(device)
    with baseline.padded():
        theirs = Prompt(plain, [layout], names).to(device)
    if not GPU:  # there the text tower runs in a replayed graph, which the other suites time
        times = [1e3 * seconds(lambda prompt=prompt: prompt(names).sum().backward(), 2) for prompt in (ours, theirs)]
        yield {
            "work": "Text forward and backward, 50 classes (ms)",
            "ours": times[0],
            "plain": times[1],
            "ratio": times[1] / times[0],
        }
    pixels = torch.randn(clip.batch, 3, 224, 224, device=device)
    with torch.no_grad():
        rates = [len(pixels) / seconds(lambda tower=tower: tower(pixels), 2) for tower in (clip.image, plain.image)]
    yield {"work": "Frozen image tower (images/s)", "ours": rates[0], "plain": rates[1], "ratio": rates[0] / rates[1]}
