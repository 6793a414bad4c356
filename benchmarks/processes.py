"""Whole commands, from the start of Python to its exit."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import mkdtemp

import inputs
import torch

ROOT, GPU = Path(__file__).parents[1], torch.cuda.is_available()
ATPROMPT, BASELINE = [sys.executable, "-P", "-m", "atprompt"], [sys.executable, ROOT / "benchmarks/baseline.py"]
SWEPT = ["ATPCoOp", "ATPCoCoOp", "ATPMaPLe", "ATPDePT", "AAPL"]


def measure(commands, **environment):
    """Seconds in all, the peak resident memory of any one process, and the peak that they add on the GPU, in GiB."""
    start, host, free = time.perf_counter(), 0, [torch.cuda.mem_get_info()[0] if GPU else 0]
    environment = os.environ | {"PYTHON": sys.executable} | {key: str(value) for key, value in environment.items()}
    for command in commands:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            host = max(host, int(status[0]) if status else 0)
            free += [torch.cuda.mem_get_info()[0]] if GPU else []
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    return {"s": time.perf_counter() - start, "host_gib": host / 2**20, "gpu_gib": (free[0] - min(free)) / 2**30}


def row(work, label, commands, plain=(), times=1, warm=True, **environment):
    """`commands(output)` with an empty store and then with what they left in it, and the baseline's `plain`."""
    store, outputs = mkdtemp(dir=work), [mkdtemp(dir=work) for _ in range(1 + warm)]
    empty, *again = (
        measure(commands(output), ATPROMPT_CACHE=store, OUTPUT=output, **environment) for output in outputs
    )
    found = {"work": label, "empty_s": empty["s"], "host_gib": empty["host_gib"]} | (
        {"gpu_gib": empty["gpu_gib"]} if GPU else {}
    )
    return (
        found
        | ({"warm_s": again[0]["s"]} if again else {})
        | ({"plain_s": times * measure(plain, **environment)["s"]} if plain else {})
    )


def plain_runs(backbone, dataset, trainer, *more):
    """The baseline's training run with its base test, and its novel test."""
    settings = [
        "TRAINER.NAME",
        trainer,
        "DATASET.NAME",
        dataset,
        "DATASET.NUM_SHOTS",
        16,
        "SEED",
        1,
        "MODEL.BACKBONE.NAME",
        backbone,
        *more,
    ]
    return [
        [*BASELINE, task, *settings, "DATASET.SUBSAMPLE_CLASSES", half]
        for task, half in [("train", "base"), ("test", "new")]
    ]


def scripts(backbone, dataset, *more):
    return [
        ["bash", ROOT / f"scripts/atprompt/base2new_{step}.sh", dataset, 1, "--backbone", backbone, *more]
        for step in ("train", "test")
    ]


def papers(work, options):
    """The papers' runs, on generated images with the real datasets' numbers and sizes."""
    backbone, wanted = inputs.backbone(work), options.baseline
    caltech = inputs.dataset(work, "caltech101", 100, 16, 4, 25, (300, 230))
    plain = plain_runs(backbone, "Caltech101", "ATPCoOp") if wanted else ()
    yield row(
        work,
        "ATPCoOp, Caltech101 size: the two scripts",
        lambda _: scripts(backbone, "caltech101"),
        plain,
        DATA=caltech,
    )
    one = [*ATPROMPT, "sweep", "--datasets", "caltech101", "--seeds", 1, "--backbone", backbone]
    yield row(work, "The same in one process, by `sweep`", lambda _: [one], DATA=caltech)
    search = [*ATPROMPT, "search", "caltech101", "--backbone", backbone]
    yield row(work, "Attribute search, Caltech101 size", lambda _: [search], DATA=caltech)


def sweep(work, options):
    """The baseline runs one seed, and counts it three times."""
    backbone, wanted = inputs.backbone(work), options.baseline
    eurosat = inputs.dataset(work, "eurosat", 10, 16, 4, 810, (64, 64))
    sweep = [*ATPROMPT, "sweep", "--datasets", "eurosat", "--trainers", *SWEPT, "--backbone", backbone]
    plain = [command for name in SWEPT for command in plain_runs(backbone, "EuroSAT", name)] if wanted else ()
    yield row(
        work,
        "Sweep of 5 trainers × 3 seeds, EuroSAT size",
        lambda _: [sweep],
        plain,
        3,
        DATA=eurosat,
    )


def imagenet(work, options):
    """16,000 training and 50,000 test images of about 500 × 375."""
    backbone, root = inputs.backbone(work), inputs.imagenet(work)
    train = [
        sys.executable,
        ROOT / "train.py",
        "--trainer",
        "ATPCoOp",
        "--dataset",
        "imagenet",
        "--seed",
        1,
        "--backbone",
        backbone,
    ]
    label = "`train.py`: ATPCoOp, 1,000 classes, 16,000 images × 10 epochs, 50,000 tested"
    yield row(
        work, label, lambda output: [[*train, "--output-dir", output, "DATASET.NUM_SHOTS", 16]], warm=False, DATA=root
    )
    search = [*ATPROMPT, "search", "imagenet", "--backbone", backbone]
    yield row(work, "Attribute search, ImageNet size", lambda _: [search], warm=False, DATA=root)


def classifier(work, options):
    """`fit` and `predict`. The baseline trains ATPKgCoOp, the prompt in `fit`'s trainer, for as many epochs."""
    backbone, size = inputs.backbone(work), (500, 375)
    for classes in options.classes:
        data, model = inputs.link_classes(work, work / f"fit-{classes}", inputs.class_names(classes), 16, size), []

        def fit(output, data=data, model=model):
            model.append(Path(output, "model"))
            return [[*ATPROMPT, "fit", data, "-o", model[-1], "--backbone", backbone]]

        settings = [
            "TRAINER.NAME",
            "ATPKgCoOp",
            "DATASET.NAME",
            "ImageFolder",
            "DATASET.ROOT",
            data,
            "MODEL.BACKBONE.NAME",
            backbone,
        ]
        settings += ["OPTIM.MAX_EPOCH", 20, "DATALOADER.TRAIN_X.BATCH_SIZE", 32]
        compared = options.baseline and classes == options.classes[0]
        yield row(
            work,
            f"`fit`, {classes:,} classes × 16 images",
            fit,
            [[*BASELINE, "train", *settings]] * compared,
            warm=classes < 1000,
        )
        for count in [1, options.predicted] if classes == options.classes[0] else [options.predicted]:
            images = work / f"predict-{count}"
            images.exists() or inputs.link_classes(work, images, ["all"], count, size)
            command, plain = (
                [*ATPROMPT, "predict", model[0], images],
                [[*BASELINE, "predict", images, *settings]] * compared,
            )
            yield row(
                work,
                f"`predict`, {count:,} image{'s' * (count > 1)}, {classes:,} classes",
                lambda _, c=command: [c],
                plain,
                warm=False,
            )


def limits(work, options):
    """How `fit` and `predict` grow, on a backbone of two narrow blocks and small images."""
    backbone = inputs.narrow_backbone(work)
    for classes in (1000, 10_000):
        data, model = (
            inputs.link_classes(work, work / f"many-{classes}", inputs.class_names(classes), 5, (64, 64)),
            work / f"model-{classes}",
        )
        command = [*ATPROMPT, "fit", data, "-o", model, "--backbone", backbone]
        yield row(work, f"`fit`, {classes:,} classes × 5 images", lambda _, c=command: [c], warm=False)
    for count in (10_000, 100_000):
        images = inputs.link_classes(work, work / f"stream-{count}", map(str, range(count // 1000)), 1000, (64, 64))
        command = [*ATPROMPT, "predict", work / "model-1000", images]
        yield row(work, f"`predict`, {count:,} images, 1,000 classes", lambda _, c=command: [c], warm=False)
