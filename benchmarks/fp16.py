"""Compare fp16 with fp32 for each trainer that takes steps: its first gradient, a short run, and that run's logits.

    python benchmarks/fp16.py    # with EuroSAT under $DATA

On a GPU this goes through the fused kernels and the replayed step. On a CPU, fp16 is emulated as in gradients.py.
The errors go to benchmarks/results/fp16.json, from which publish_accuracy.py makes the table.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from gradients import PRECISIONS, built, computing_in, first_gradients
from hardware import machine
from pages import RESULTS
from torch.nn.utils import parameters_to_vector

from atprompt.config.reading import read_pairs
from atprompt.engine.configure import applicable
from atprompt.engine.declaration import TRAINERS
from atprompt.files import write_json

TESTED = 5  # images, from all over the test split
SHORT_RUN = {
    "DATASET.NUM_SHOTS": 1,
    "DATALOADER.TRAIN_X.BATCH_SIZE": 4,
    "OPTIM.MAX_EPOCH": 6,  # of one step each, at the recipe's full rate
    "OPTIM.WARMUP_EPOCH": 0,
    "TEST.NO_TEST": True,
    "TRAINER.PROMPTKD.TEACHER_EPOCHS": 1,
    "TRAINER.PROMPTKD.MAX_UNLABELED": 4,
}


class Outcome(NamedTuple):
    gradient: torch.Tensor
    update: torch.Tensor  # of all parameters, over the run
    logits: torch.Tensor
    skipped: int


def outcome(name, precision, settings):
    settings = applicable(name, SHORT_RUN | settings) | {TRAINERS[name].method.key("PREC"): precision}
    with nullcontext() if torch.cuda.is_available() else computing_in(PRECISIONS[precision]):
        with built(name, settings) as trainer:
            trainer.before_train()
            torch.manual_seed(0)  # for dropout
            gradient = first_gradients(trainer, 1)
            start = parameters_to_vector(trainer.model.parameters()).detach()
        with built(name, settings) as trainer:
            trainer.train()
            model, images = trainer.model.eval(), trainer.feeds[trainer.test_split].images.centred()
            with torch.no_grad():
                logits = model.scorer(model.classes)(model.encode_views(images[:: len(images) // TESTED][:TESTED]))
                return Outcome(
                    gradient, parameters_to_vector(model.parameters()) - start, logits, trainer.progress.skipped
                )


def row(name, settings):
    exact, half = (outcome(name, precision, settings) for precision in ("fp32", "fp16"))

    def percent(ours, reference):
        return round(100 * float((ours - reference).norm() / reference.norm()), 3)

    return {
        "trainer": name,
        "gradient": percent(half.gradient, exact.gradient),
        "update": percent(half.update, exact.update),
        "logits": round(float((half.logits - exact.logits).abs().max()), 4),
        "skipped": half.skipped,
    }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainers", nargs="+", default=[each.__name__ for each in TRAINERS if each.has_optimizer()])
    parser.add_argument("-o", "--output", type=Path, default=RESULTS / "fp16.json")
    parser.add_argument("pairs", nargs="*", metavar="KEY VALUE", help="other settings, for the trainers that read them")
    options = parser.parse_args(words)
    rows = []
    for name in options.trainers:
        rows.append(row(name, read_pairs(options.pairs)))
        print(rows[-1], flush=True)
        write_json(options.output, {"machine": machine(), "settings": options.pairs, "rows": rows})


if __name__ == "__main__":
    main()
