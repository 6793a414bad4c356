"""KgCoOp (htyao89/KgCoOp)."""

from atprompt.releases import coop
from atprompt.releases.draft import Draft, ReleasedTrainer

INIT = "TRAINER.COOP.CTX_INIT"
DEFAULTS = coop.DEFAULTS | {"TRAINER.COOP.W": 1.0}
LACKING = {"ProGrad": "prompt-aligned gradients"}


def fixed_phrase(draft: Draft) -> None:
    """CTX_INIT is a switch: whatever turns it on, the phrase is the same."""
    given = str(draft.settings.get(INIT, "")).replace("_", " ")
    is_on = given == "True" or (draft.from_release and given not in ("", "False", "auto"))
    if is_on and given != coop.PHRASE:
        draft.settings[INIT] = coop.PHRASE
        draft.remarks.append(f"{INIT} {given!r} stands for the phrase {coop.PHRASE!r}, as in KgCoOp.")


def other_keys(draft: Draft) -> None:
    draft.allow_only("TRAINER.COOP.CSC", False)
    draft.drop(r"TRAINER\.COOP\.ALPHA")
    if draft.from_release:
        draft.drop(r"TRAINER\.COOP\.CLASS_TOKEN_POSITION")  # the name always comes last
    if draft.from_release and draft.tests_model:
        draft.drop(r"TRAINER\.COOP\.W")


TRAINERS = {"KgCoOp": ReleasedTrainer("KgCoOp", "KgCoOp", ["COOP"], DEFAULTS, [fixed_phrase, coop.context, other_keys])}
