"""Measure how far reduced precision moves the gradients of methods that train through the image tower.

    python benchmarks/gradients.py    # on a CPU with AVX-512 bf16, with EuroSAT under $DATA

Each method is at its start, on published weights. The errors go to benchmarks/results/gradients.json, from which
publish_accuracy.py makes the table.
"""

import argparse
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch
from hardware import machine
from pages import RESULTS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from atprompt.backbones.devices import Precision
from atprompt.config.reading import read_pairs
from atprompt.console import silenced
from atprompt.engine.configure import merge
from atprompt.engine.declaration import TRAINERS
from atprompt.files import write_json

BATCHES = 4
SETTINGS = {
    "TRAINER.PROTOCOL": "base2new",
    "DATASET.NAME": "EuroSAT",
    "DATASET.NUM_SHOTS": 16,
    "DATASET.SUBSAMPLE_CLASSES": "base",
    "SEED": 1,
}


class Bf16Throughout(Precision):
    trained_image = torch.bfloat16


PRECISIONS = {
    "fp32": Precision(),
    "fp16": Precision(torch.float16, torch.float16),
    "bf16": Bf16Throughout(image=torch.bfloat16),
    "default": Precision(image=torch.bfloat16),
}


class SumsInFp32(TorchDispatchMode):
    """A GPU's fp16 products, at the speed of a CPU's fp32 ones."""

    def __torch_dispatch__(self, operation, types, given=(), options=None):
        is_product = operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.linear)
        if is_product and given[0].dtype == torch.float16:
            return operation(*(tensor.float() for tensor in given), **(options or {})).half()
        return operation(*given, **(options or {}))


@contextmanager
def computing_in(precision):
    with mock.patch.object(Precision, "named", lambda *_: precision), SumsInFp32(), sdpa_kernel(SDPBackend.MATH):
        yield


@contextmanager
def built(name, settings):
    """A trainer on EuroSAT's base classes, unless `settings` say otherwise."""
    with TemporaryDirectory() as folder, silenced():
        trainer = TRAINERS[name](merge([SETTINGS | {"TRAINER.NAME": name, "OUTPUT_DIR": folder}, settings]))
        try:
            yield trainer
        finally:
            trainer.close()


def first_gradients(trainer, batches):
    """For each of a started run's first batches, the gradient of all its trained parameters."""
    scale, found = trainer.model.loss_scale, []
    for batch in islice(trainer.batches(), batches):
        parts = torch.autograd.grad(scale * trainer.model.losses(batch)["loss"], trainer.optimizers[0].parameters)
        found.append(torch.cat([part.flatten() for part in parts]) / scale)
    return torch.stack(found)


def gradients(name, precision, settings):
    with computing_in(precision), built(name, {"USE_CUDA": False} | settings) as trainer:
        trainer.before_train()
        return first_gradients(trainer, BATCHES)


def percent_off(ours, exact):
    """The distance between two vectors, in percent of the exact one's length."""
    return round(100 * float((ours - exact).norm() / exact.norm()), 3)


def errors(name, settings):
    """By precision, each batch's distance from the gradient in fp32."""
    found = {label: gradients(name, precision, settings) for label, precision in PRECISIONS.items()}
    exact = found.pop("fp32")
    return {label: list(map(percent_off, batches, exact)) for label, batches in found.items()}


def measure_each(measure, trainers, output, description, words):
    """A command that saves `measure(trainer, settings)` as a row for each trainer."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainers", nargs="+", default=trainers)
    parser.add_argument("-o", "--output", type=Path, default=output)
    parser.add_argument("pairs", nargs="*", metavar="KEY VALUE", help="other settings")
    options = parser.parse_args(words)
    rows = []
    for name in options.trainers:
        rows.append({"trainer": name, **measure(name, read_pairs(options.pairs))})
        print(rows[-1], flush=True)
        write_json(options.output, {"machine": machine(), "settings": options.pairs, "rows": rows})


def main(words=None):
    measure_each(errors, ["MaPLe", "PromptSRC", "MMRLpp"], RESULTS / "gradients.json", __doc__, words)


if __name__ == "__main__":
    main()
