"""Measure what `--precision int8` costs the default model of `fit` in accuracy, on real tasks.

    python benchmarks/int8_accuracy.py --task pets benchmarks/tasks/pets.csv CasCAM/ --task ...

real_tasks.py says what a task is. The counts go to benchmarks/results/int8.json, from which publish_accuracy.py makes
the table.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from hardware import machine
from pages import RESULTS
from real_tasks import parse, write_table

import atprompt
from atprompt.console import silenced
from atprompt.files import write_json


def answers(model, precision, items):
    classifier = atprompt.load(model, precision, device="cpu")
    return np.array([prediction.label for prediction in classifier.predict([item.impath for item in items])])


def measure(task):
    """How many test images each precision gets right, and how many answers int8 changes, and makes wrong."""
    with TemporaryDirectory() as work, silenced():
        model = Path(work, "model")
        atprompt.fit(write_table(Path(work, "train.csv"), task.train), output=model)
        usual, int8 = (answers(model, precision, task.test) for precision in ("fp16", "int8"))
    truth = np.array([item.classname for item in task.test])
    counted = {
        "usual": usual == truth,
        "int8": int8 == truth,
        "changed": usual != int8,
        "spoilt": (usual == truth) & (int8 != truth),
    }
    return {"task": task.name, "images": len(truth), **{key: int(which.sum()) for key, which in counted.items()}}


def main(words=None):
    (tasks, output), rows = parse(words, __doc__, RESULTS / "int8.json"), []
    for task in tasks:
        rows.append(measure(task))
        print(rows[-1], flush=True)
        write_json(output, {"machine": machine(), "rows": rows})


if __name__ == "__main__":
    main()
