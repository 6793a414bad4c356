"""Steps and tests inside one process."""

import gc
import itertools
import os
from contextlib import contextmanager, suppress
from tempfile import mkdtemp

import baseline
import inputs
import torch
from bench import GPU

from atprompt.backbones import weights
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import GIB, memory, pick_device
from atprompt.console import silenced
from atprompt.data.dataset import DATASETS
from atprompt.engine.configure import applicable, merge
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.feed import CHUNK

TESTED = 100 if GPU else 8  # images in a timed test
DEPTHS = {  # for the miniature backbone's two blocks
    **dict.fromkeys(["MAPLE.PROMPT_DEPTH", "PROMPTSRC.PROMPT_DEPTH_TEXT", "PROMPTSRC.PROMPT_DEPTH_VISION"], 2),
    **dict.fromkeys(["PROMPTKD.PROMPT_DEPTH_VISION", "PROMPTKD.TEACHER_DEPTH"], 2),
    "MMRLPP.FIRST_BLOCK": 1,
}


@contextmanager
def peak(row, key, backbones, limit=None):
    """Record the most that PyTorch allocates on the GPU. With `limit` GiB, it can have no more.

    Whatever is on the device already is not counted, so the fp16 weights of the row's `backbones` are added back.
    """
    gc.collect()
    if not GPU:
        yield
        return
    own = sum(2 * tensor.numel() for name in backbones for tensor in weights.read(name).values())
    others = torch.cuda.memory_allocated() - own
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (others + limit * GIB) / total) if limit else 1.0)
    torch.cuda.reset_peak_memory_stats()
    memory.cache_clear()
    yield
    row[key] = (torch.cuda.max_memory_allocated() - others) / GIB


@contextmanager
def started(bench, name, settings):
    """A trainer with an empty store, ready for its first step, and with its training images decoded."""
    os.environ["ATPROMPT_CACHE"] = mkdtemp(dir=bench.work)
    settings = {key: str(value) for key, value in settings.items()} | {"OUTPUT_DIR": mkdtemp(dir=bench.work)}
    with silenced():
        trainer = TRAINERS[name](merge([applicable(name, settings)]))
        try:
            if trainer.learns:
                trainer.before_train()
                images = trainer.feeds["train"].images
                images.cut(images.centred(), trainer.model.preprocess)
            yield trainer
        finally:
            trainer.close()


def fresh_views(trainer, count):
    """The first views of one epoch after another, so that the store has none of them."""
    feed = trainer.feeds["train"]
    return (feed.images.epoch(feed.crop, feed.seed, epoch)[:count] for epoch in itertools.count(1))


def tested_pixels(trainer):
    return trainer.feeds.get("test", trainer.feeds["train"]).images.centred()[:TESTED].pixels(trainer.model.preprocess)


def our_times(bench, trainer):
    times, model = {}, trainer.model
    if trainer.learns:
        batch, chunks = next(trainer.batches()), fresh_views(trainer, CHUNK * model.clip.batch)
        for _ in range(3):  # the last records the graph
            trainer.step(batch)
        timed = bench.race({"step": lambda: trainer.step(batch), "chunk": lambda: trainer.inputs(next(chunks))})
        encoding = timed["chunk"] * trainer.batch_size / len(next(chunks))
        times = {"stored_ms": timed["step"], "step_ms": timed["step"] + encoding}
    with torch.no_grad():
        pixels, score = tested_pixels(trainer), model.eval().scorer(model.classes)
        return times | bench.race({"test_ms": lambda: score(model.encode(pixels)).argmax(1).cpu()})


def plain_times(bench, trainer):
    times, model = {}, trainer.model
    if trainer.learns:
        batch, epochs = next(trainer.batches()), fresh_views(trainer, trainer.batch_size)

        def step():
            return trainer.step(batch | trainer.inputs(next(epochs))).tolist()

        trainer.step(batch)  # the first also computes what a method keeps, such as PromptSRC's 60 templates
        times = bench.race({"plain_step_ms": step})
    share = 10 if model.conditional and GPU else 1  # its loop over images takes equally long for each
    pixels = tested_pixels(trainer)[::share]
    timed = bench.race({"test": lambda: baseline.plain_test(model.eval(), pixels)})
    return times | {"plain_test_ms": share * timed["test"]}


def settings_for(bench, name, classes, dataset="caltech101", size=(500, 375)):
    """With the papers' batch sizes, and enough images to fill a GPU's chunk."""
    shots = 16 if classes < 64 else -(-1024 // classes)
    return {
        "TRAINER.NAME": name,
        "TRAINER.PROTOCOL": "base2new",
        "DATASET.NAME": DATASETS[dataset].__name__,
        "DATASET.ROOT": inputs.dataset(bench.work, dataset, classes, shots, 1, -(-TESTED // classes), size),
        "DATASET.SUBSAMPLE_CLASSES": "all",
        "MODEL.BACKBONE.NAME": bench.backbone(),
        "SEED": 1,
    }


def trainer_row(bench, name, classes, *data, as_teacher=False, batch=None):
    """A step with its images encoded afresh, the step alone, and a test."""
    classes = bench.count(classes)
    settings = settings_for(bench, name, classes, *data)
    if bench.miniature:
        settings |= {f"TRAINER.{key}": depth for key, depth in DEPTHS.items()}
    if as_teacher:
        settings |= {"MODEL.BACKBONE.NAME": bench.backbone("ViT-L/14")}
    if batch:
        settings |= {"DATALOADER.TRAIN_X.BATCH_SIZE": batch}
    backbones = [settings["MODEL.BACKBONE.NAME"]]
    if "KD" in name:
        backbones.append(bench.backbone("ViT-L/14"))
        settings |= {"TRAINER.PROMPTKD.TEACHER_BACKBONE": backbones[-1], "TRAINER.PROMPTKD.TEACHER_EPOCHS": 0}
    row = {"trainer": "PromptKD's teacher" if as_teacher else name, "classes": classes}
    is_search = name == "AttributeSearch"

    _ = [load_backbone(backbone, pick_device()).text for backbone in backbones]
    limit = 16 if as_teacher or "KD" in name or is_search else 8
    with peak(row, "gib", backbones, limit), started(bench, name, settings) as trainer:
        row |= our_times(bench, trainer)
    del trainer
    if not bench.baseline or (is_search and classes > 100):  # there, 31 padded prompts a class fit no card
        return row
    _ = [baseline.plain_backbone(backbone, pick_device()) for backbone in backbones]
    with (
        suppress(NotImplementedError),  # a method that changes weights has no baseline
        baseline.plainly(),
        peak(row, "plain_gib", backbones),
        started(bench, name, settings) as trainer,
    ):
        row |= plain_times(bench, trainer)
    return row


def trainers(bench):
    """By default, every trainer that takes steps or learns nothing."""
    timed = [name for name in TRAINERS.names() if TRAINERS[name].takes_steps or not TRAINERS[name].learns]
    for classes in bench.classes:
        for name in bench.trainers or sorted(timed, key=lambda name: ("KD" in name, name.removeprefix("ATP"))):
            yield trainer_row(bench, name, classes)
        if GPU and not bench.trainers:
            yield trainer_row(bench, "ATPPromptSRC", classes, as_teacher=True, batch=8)


def targets(bench):
    """The sizes at which the authors' releases were timed, and MMRL++ as it trains on ImageNet."""
    for name, classes in [("ATPCoOp", 500), ("ATPCoCoOp", 500), ("ATPCoCoOp", 50), ("ATPMaPLe", 500), ("ATPMaPLe", 50)]:
        yield trainer_row(bench, name, classes)
    yield trainer_row(bench, "AAPL", 5, "eurosat", (64, 64))
    yield trainer_row(bench, "MMRLpp", 500, batch=32)


@torch.no_grad()
def towers(bench):
    """The frozen image tower."""
    name, device = bench.backbone(), pick_device()
    clip, plain = load_backbone(name, device), baseline.plain_backbone(name, device)
    pixels = torch.randn(clip.batch, 3, clip.preprocess.size, clip.preprocess.size, device=device)
    times = bench.race({"ours": lambda: clip.image(pixels), "plain": lambda: plain.image(pixels)})
    rates = {contender: 1e3 * len(pixels) / ms for contender, ms in times.items()}
    yield {"work": "Frozen image tower (images/s)", **rates, "ratio": rates["ours"] / rates["plain"]}
