"""MaPLe (muzairkhattak/multimodal-prompt-learning)."""

from functools import partial

from atprompt.releases.coop import PHRASE
from atprompt.releases.draft import Draft, ReleasedTrainer

DEFAULTS = {"TRAINER.MAPLE.N_CTX": 2, "TRAINER.MAPLE.CTX_INIT": PHRASE, "TRAINER.MAPLE.PROMPT_DEPTH": 9}
LACKING = {"IVLP": "independent vision and language prompts without PromptSRC's losses", "VPT": "visual prompts alone"}
LONGEST_FROM_PHRASE = 4


def long_context_is_random(draft: Draft, init_key: str, length_key: str) -> None:
    if draft.from_release and draft.settings.get(init_key) and draft.get(length_key, 0) > LONGEST_FROM_PHRASE:
        draft.settings[init_key] = ""
        draft.remarks.append(f"More than {LONGEST_FROM_PHRASE} soft tokens start at random, as in the release.")


context = partial(long_context_is_random, init_key="TRAINER.MAPLE.CTX_INIT", length_key="TRAINER.MAPLE.N_CTX")

TRAINERS = {"MaPLe": ReleasedTrainer("MaPLe", "MaPLe", ["MAPLE"], DEFAULTS, [context])}
