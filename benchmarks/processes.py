"""Whole commands, from the start of Python to its exit."""

import os
import resource
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from tempfile import mkdtemp

import inputs
import torch
from bench import GPU, ROUNDS

from atprompt.backbones.devices import has_int8

ROOT = Path(__file__).parents[1]
MODULE = ["-P", "-m", "atprompt"]
ATPROMPT, BASELINE = [sys.executable, *MODULE], [sys.executable, ROOT / "benchmarks/baseline.py"]
SWEPT = ["ATPCoOp", "ATPCoCoOp", "ATPMaPLe", "ATPDePT", "AAPL"]
PHOTO = (500, 375)


def run(command, environment):
    """The command's peak resident memory, and the peak that it adds on the GPU, in GiB."""
    host, free = 0, [torch.cuda.mem_get_info()[0] if GPU else 0]
    process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(IndexError):  # a process that is ending has no such line
            host = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        free += [torch.cuda.mem_get_info()[0]] if GPU else []
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(command)}")
    return host / 2**20, (free[0] - min(free)) / 2**30


def measure(bench, commands, **environment):
    """Seconds in all, and the highest peaks of memory."""

    def now():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime if bench.cpu_time else time.perf_counter()

    environment = {"PYTHON": sys.executable} | {key: str(value) for key, value in environment.items()}
    start = now()
    host, gpu = zip(*(run(list(map(str, command)), environment) for command in commands))
    return {"s": now() - start, "host_gib": max(host)} | ({"gpu_gib": max(gpu)} if GPU else {})


def row(bench, label, commands, plain=(), warm=True, **environment):
    """`commands(output)` with an empty store and then with what they left in it, and the baseline's `plain`."""
    store = mkdtemp(dir=bench.work)

    def ours():
        output = mkdtemp(dir=bench.work)
        return measure(bench, commands(output), ATPROMPT_CACHE=store, OUTPUT=output, **environment)

    empty = ours()
    found = {"work": label, "empty_s": empty.pop("s"), **empty}
    if warm:
        found["warm_s"] = ours()["s"]
    if plain and bench.baseline:
        found["plain_s"] = measure(bench, plain, **environment)["s"]
    return found


def model_words(bench):
    """The end of a training command."""
    return ["--backbone", bench.backbone(), *(["OPTIM.MAX_EPOCH", 1] if bench.miniature else [])]


def papers(bench):
    """The papers' runs, on generated images with the real datasets' numbers and sizes."""
    root = inputs.dataset(bench.work, "caltech101", bench.count(100), 16, 4, bench.count(25), (300, 230))
    model = model_words(bench)
    steps = [ROOT / f"scripts/atprompt/base2new_{step}.sh" for step in ("train", "test")]
    scripts = [["bash", script, "caltech101", 1, *model] for script in steps]
    settings = ["TRAINER.NAME", "ATPCoOp", "DATASET.NAME", "Caltech101", "DATASET.ROOT", root, "DATASET.NUM_SHOTS", 16]
    settings += ["SEED", 1, "MODEL.BACKBONE.NAME", *model[1:], "DATASET.SUBSAMPLE_CLASSES"]
    plain = [[*BASELINE, "train", *settings, "base"], [*BASELINE, "test", *settings, "new"]]
    yield row(bench, "ATPCoOp, Caltech101 size: the two scripts", lambda _: scripts, plain, DATA=root)
    one = [*ATPROMPT, "sweep", "--datasets", "caltech101", "--seeds", 1, *model]
    yield row(bench, "The same in one process, by `sweep`", lambda _: [one], DATA=root)
    search = [*ATPROMPT, "search", "caltech101", *model]
    yield row(bench, "Attribute search, Caltech101 size", lambda _: [search], DATA=root)


def sweep(bench):
    root = inputs.dataset(bench.work, "eurosat", bench.count(10), 16, 4, bench.count(810), (64, 64))
    runs = ["--trainers", SWEPT[0], "--seeds", 1] if bench.miniature else ["--trainers", *SWEPT]
    command = [*ATPROMPT, "sweep", "--datasets", "eurosat", *runs, *model_words(bench)]
    yield row(bench, "Sweep of 5 trainers × 3 seeds, EuroSAT size", lambda _: [command], DATA=root)


def imagenet(bench):
    """16,000 training and 50,000 test images of about 500 × 375."""
    root = inputs.imagenet(bench.work, bench.count(1000), bench.count(50))

    def train(output):
        flags = ["--trainer", "ATPCoOp", "--dataset", "imagenet", "--seed", 1, "--output-dir", output]
        return [[*ATPROMPT, "train", *flags, *model_words(bench), "DATASET.NUM_SHOTS", 16]]

    label = "`train`: ATPCoOp, 1,000 classes, 16,000 images × 10 epochs, 50,000 tested"
    yield row(bench, label, train, warm=False, DATA=root)
    search = [*ATPROMPT, "search", "imagenet", *model_words(bench)]
    yield row(bench, "Attribute search, ImageNet size", lambda _: [search], warm=False, DATA=root)


def folder(bench, classes, each, size=PHOTO, first=0):
    names = inputs.class_names(classes)
    return inputs.write_classes(bench.work, Path(mkdtemp(dir=bench.work)), names, each, size, first)


def fitted(bench, flags, classes, shots, size, on=""):
    """The row of `fit`, and the folder of its model."""
    data, models = folder(bench, classes, shots, size), []

    def fit(output):
        models.append(Path(output, "model"))
        return [[*ATPROMPT, "fit", data, "-o", models[-1], *flags]]

    return row(bench, f"`fit`, {classes:,} classes × {shots} images{on}", fit, warm=classes < 1000), models[0]


def once(bench, label, *words):
    return row(bench, label, lambda _: [[*ATPROMPT, *words]], warm=False)


def classifier(bench):
    """On OpenAI's ViT-B/16, and on the default towers with their published weights."""
    towers = {"ViT-B/16": ["--backbone", bench.backbone()]} | ({} if bench.miniature else {"the default towers": []})
    for classes, (name, flags) in product(map(bench.count, bench.classes), towers.items()):
        fit, model = fitted(bench, flags, classes, 16, PHOTO, f", on {name}")
        yield fit
        each = max(1, bench.count(bench.predicted) // classes)
        one, many = folder(bench, 1, 1), folder(bench, classes, each, first=16 * classes)
        yield once(bench, "`predict`, 1 image", "predict", model, one)
        yield once(bench, f"`predict`, {classes * each:,} images", "predict", model, many)
        if not GPU and has_int8():
            yield once(bench, "The same in int8", "predict", model, many, "--precision", "int8")
        yield once(bench, "`evaluate` on them", "evaluate", model, many, "--report", model / "many.html")
        yield once(bench, "`export` to ONNX", "export", model, "-o", model / "model.onnx")


def limits(bench):
    """How `fit` and `predict` grow, on a backbone of two narrow blocks and small images."""
    flags, size = ["--backbone", inputs.narrow_backbone(bench.work)], (64, 64)
    fit, model = fitted(bench, flags, bench.count(10_000), 5, size)
    yield fit
    images = bench.count(100_000)
    yield once(bench, f"`predict`, {images:,} images", "predict", model, folder(bench, 1, images, size))


def in_turns(bench, label, words, rounds=1):
    """The median seconds of `atprompt *words(side)`, here and in the installation that `--against` names."""
    pythons = {"ours": sys.executable} | ({"other": bench.against} if bench.against else {})
    found = {side: [] for side in pythons}
    for _ in range(1 if bench.miniature else rounds):
        for side, python in pythons.items():
            command = [python, *MODULE, *words(side)]
            found[side].append(measure(bench, [command], ATPROMPT_CACHE=bench.work / f"cache-{side}"))
    medians = {
        f"{side}_{key}": statistics.median(each[key] for each in measured)
        for side, measured in found.items()
        for key in ("s", "host_gib")
    }
    return {"work": label, **medians}


def startup(bench):
    """The time to a first result on OpenAI's towers."""
    data, image = folder(bench, 2, 2), folder(bench, 1, 1)
    for name in ("ViT-B/16", "RN50"):
        models = Path(mkdtemp(dir=bench.work))
        flags = ["--trainer", "ATPCoOp", "--epochs", 1, "--backbone", bench.backbone(name)]
        in_turns(bench, "", lambda side, models=models, flags=flags: ["fit", data, "-o", models / side, *flags])
        label = f"`predict`, 1 image, ATPCoOp on {name}"
        yield in_turns(bench, label, lambda side, models=models: ["predict", models / side, image], ROUNDS)


def defaults(bench):
    """`fit` and `predict` as each installation has them by default. It needs published weights."""
    data, image, models = folder(bench, bench.count(10), 16), folder(bench, 1, 1), Path(mkdtemp(dir=bench.work))
    flags = ["--backbone", bench.backbone()] if bench.miniature else []
    label = "`fit`, 10 classes × 16 images, by default"
    yield in_turns(bench, label, lambda side: ["fit", data, "-o", models / side, *flags])
    label = "`predict`, 1 image, with that model"
    yield in_turns(bench, label, lambda side: ["predict", models / side, image], ROUNDS)
