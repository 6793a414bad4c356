"""Compare fp16 with fp32 for each trainer that takes steps: its first gradient, a short run, and that run's logits.

    python benchmarks/fp16.py    # with EuroSAT under $DATA

On a GPU this goes through the fused kernels and the replayed step. On a CPU, fp16 is emulated as in gradients.py.
The errors go to benchmarks/results/fp16.json, from which publish_accuracy.py makes the table.
"""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from gradients import PRECISIONS, built, computing_in, first_gradients, measure_each, percent_off
from pages import RESULTS
from torch.nn.utils import parameters_to_vector

from atprompt.engine.configure import applicable
from atprompt.engine.declaration import TRAINERS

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


def errors(name, settings):
    exact, half = (outcome(name, precision, settings) for precision in ("fp32", "fp16"))
    return {
        "gradient": percent_off(half.gradient, exact.gradient),
        "update": percent_off(half.update, exact.update),
        "logits": round(float((half.logits - exact.logits).abs().max()), 4),
        "skipped": half.skipped,
    }


def main(words=None):
    learners = [trainer.__name__ for trainer in TRAINERS if trainer.has_optimizer()]
    measure_each(errors, learners, RESULTS / "fp16.json", __doc__, words)


if __name__ == "__main__":
    main()
