"""Every command and Python entry point, on a small input and a large one.

The backbone has two narrow blocks and the images are 64 × 64, so the time is that of everything around the towers.
"""

import json
import shutil
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import inputs
import numpy as np
import pandas as pd
from PIL import Image
from processes import ATPROMPT, folder, measure

import atprompt

IMAGE = (64, 64)
REPORTED = ["ZeroshotCLIP", "Blend", "CoOp", "ATPCoOp", "ATPKgCoOp"]


class Size(NamedTuple):
    classes: int
    images: int  # of each class
    seeds: int  # of each reported trainer, with two runs a seed


SIZES = {"small": Size(10, 10, 1), "large": Size(1000, 10, 100)}


def sizes(bench):
    return {"small": Size(4, 5, 2)} if bench.miniature else SIZES


def two_folders(bench, size):
    """The same classes, with different pictures."""
    return [folder(bench, size.classes, size.images, IMAGE, first) for first in (0, size.classes * size.images)]


def table_of(data):
    files = sorted(data.glob("*/*.jpg"))
    return pd.DataFrame({"path": list(map(str, files)), "label": [file.parent.name for file in files]})


def classifier_commands(bench, size, out):
    data, other = two_folders(bench, size)
    backbone, model = ["--backbone", inputs.narrow_backbone(bench.work)], out / "model"
    table_of(data).to_csv(out / "labels.csv", index=False)
    (out / "names.txt").write_text("\n".join(f"small {name}" for name in inputs.class_names(size.classes)))
    prompted = ["--trainer", "ATPCoOp", "--epochs", 1]

    yield "fit", ["fit", data, "-o", model, *backbone]
    yield "fit labels.csv", ["fit", out / "labels.csv", "-o", out / "from-table", *backbone]
    yield "fit --unlabelled", ["fit", data, "--unlabelled", other, "-o", out / "with-pile", *backbone]
    yield "fit --trainer ATPCoOp --epochs 1", ["fit", data, "-o", out / "prompted", *prompted, *backbone]
    yield "predict", ["predict", model, other]
    yield "predict --classes-file", ["predict", model, other, "--classes-file", out / "names.txt"]
    yield "predict --sort-into", ["predict", model, other, "--sort-into", out / "sorted"]
    yield "predict --to-label", ["predict", model, other, "--to-label", out / "next.csv"]
    yield "evaluate --report", ["evaluate", model, other, "--report", out / "report.html"]
    yield "export -o weights.safetensors", ["export", out / "prompted", "-o", out / "weights.safetensors"]
    yield "export -o model.onnx", ["export", model, "-o", out / "model.onnx"]


def copy_seed(output, seeds):
    """Give every finished run of seed 1 a copy for each further seed."""
    for first in list(output.glob("**/seed1")):
        for seed in range(2, seeds + 1):
            copy = shutil.copytree(first, first.with_name(f"seed{seed}"))
            record = json.loads((copy / "run.json").read_text())
            record["settings"]["SEED"] = seed
            (copy / "run.json").write_text(json.dumps(record))


def research_commands(bench, size, out):
    root = ["--root", inputs.dataset(bench.work, "caltech101", size.classes, 4, 2, size.images - 4, IMAGE)]
    short = [*root, "--backbone", inputs.narrow_backbone(bench.work), "OPTIM.MAX_EPOCH", 1]
    runs, trained = ["-o", out / "runs"], out / "runs/base2new/train_base/caltech101/shots_4"
    few = ["--shots", 4, "-o"]
    train = ["train", "--dataset", "caltech101", "--seed", 1, "--trainer"]
    grid = ["--datasets", "caltech101", "--trainers", *REPORTED, "--seeds", 1, "--shots", 4]

    yield "--help", ["--help"]
    yield "keys", ["keys"]
    yield "attributes", ["attributes", "--dataset", "caltech101", *root]
    yield "data list", ["data", "list", *root]
    yield "reproduce --dry-run", ["reproduce", "atprompt-1", "--dry-run", *runs, *short[:-2]]
    yield "train", [*train, "ATPCoOp", "--output-dir", out / "one", *short]
    untested = ["DATASET.NUM_SHOTS", 1, "DATALOADER.TRAIN_X.BATCH_SIZE", 4, "TEST.NO_TEST", True]
    yield (
        "",
        [*train, "CoCoOp", "--output-dir", out / "conditional", *short, "DATASET.SUBSAMPLE_CLASSES", "base", *untested],
    )
    yield "profile", ["profile", out / "conditional"]
    yield "protocol", ["protocol", "base2new_train", "caltech101", 1, *few, out / "step", *short]
    yield "search, of two words", ["search", "caltech101", "--bases", "color", "shape", *few, out / "search", *short]
    yield "sweep, of five trainers", ["sweep", *grid, *runs, *short]
    yield "sweep, finished already", ["sweep", *grid, *runs, *short]
    yield "inspect", ["inspect", next(trained.glob("ATPCoOp*/seed1"))]
    copy_seed(out / "runs", size.seeds)
    yield "report", ["report", out / "runs"]
    yield "cache", ["cache"]


def side_by_side(rows_by_size):
    """One row for each kind of work, from `{size: {work: measurement}}`."""
    for work in filter(None, rows_by_size["small"]):  # work without a label only prepares for other work
        measured = {f"{size}_{key}": value for size, rows in rows_by_size.items() for key, value in rows[work].items()}
        yield {"work": work, **measured}


def commands(bench):
    """Each starts with an empty store, except the sweep's second time and what reads its runs."""
    found = {}
    for name, size in sizes(bench).items():
        out, store, found[name] = Path(mkdtemp(dir=bench.work)), None, {}
        for listed in (classifier_commands, research_commands):
            for label, words in listed(bench, size, out):
                if not (out / "runs/base2new").exists():
                    store = mkdtemp(dir=bench.work)
                found[name][label] = measure(bench, [[*ATPROMPT, *words]], ATPROMPT_CACHE=store)
    yield from side_by_side(found)


def python_calls(bench, size, out):
    (table, other), backbone = map(table_of, two_folders(bench, size)), inputs.narrow_backbone(bench.work)
    arrays, labels = np.stack([Image.open(path) for path in table["path"]]), list(table["label"])
    model, estimator = atprompt.fit(arrays, labels, backbone=backbone), atprompt.Estimator(backbone=backbone)
    return {
        "fit(arrays, labels)": lambda: atprompt.fit(arrays, labels, backbone=backbone),
        "fit(data_frame)": lambda: atprompt.fit(table, backbone=backbone),
        "Classifier.save": lambda: model.save(out / "model"),
        "load": lambda: atprompt.load(out / "model"),
        "Classifier.predict": lambda: model.predict(arrays),
        "Classifier.logits": lambda: model.logits(arrays),
        "Classifier.embed": lambda: model.embed(arrays),
        "Classifier.worth_labelling": lambda: model.worth_labelling(arrays),
        "Classifier.evaluate": lambda: model.evaluate(other),
        "Estimator.fit": lambda: estimator.fit(arrays, labels),
        "Estimator.predict_proba": lambda: estimator.predict_proba(arrays),
    }


def python(bench):
    """In a process that has imported everything, and loaded the backbone."""
    found = {}
    for name, size in sizes(bench).items():
        calls = python_calls(bench, size, Path(mkdtemp(dir=bench.work)))
        found[name] = {label: {"s": bench.seconds(call)} for label, call in calls.items()}
    yield from side_by_side(found)
