"""PromptSRC (muzairkhattak/PromptSRC)."""

from functools import partial

from atprompt.releases.coop import PHRASE
from atprompt.releases.draft import Draft, ReleasedTrainer
from atprompt.releases.maple import long_context_is_random

DEFAULTS = {
    "TRAINER.PROMPTSRC.N_CTX_TEXT": 4,
    "TRAINER.PROMPTSRC.CTX_INIT": PHRASE,
    "TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT": 9,
    "TRAINER.PROMPTSRC.PROMPT_DEPTH_VISION": 9,
    "TRAINER.PROMPTSRC.GPA_MEAN": 15,
    "TRAINER.PROMPTSRC.GPA_STD": 1,
}


def training_keys(draft: Draft) -> None:
    if draft.from_release and draft.tests_model:
        draft.drop(r"TRAINER\.PROMPTSRC\.(GPA_\w+|\w+_LOSS_WEIGHT)")
    elif draft.from_release:
        draft.remarks.append(
            "Only the prompts are averaged over epochs. The release also averages frozen fp16 weights."
        )


context = partial(
    long_context_is_random, init_key="TRAINER.PROMPTSRC.CTX_INIT", length_key="TRAINER.PROMPTSRC.N_CTX_TEXT"
)

TRAINERS = {"PromptSRC": ReleasedTrainer("PromptSRC", "PromptSRC", ["PROMPTSRC"], DEFAULTS, [context, training_keys])}
