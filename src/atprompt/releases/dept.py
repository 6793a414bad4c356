"""DePT (Koorye/DePT)."""

from atprompt.releases import coop
from atprompt.releases.draft import Draft, ReleasedTrainer

GROUPS = ["COOP", "LINEAR_PROBE", "FILM"]
WEIGHT, LR_MULT = "TRAINER.LINEAR_PROBE.WEIGHT", "TRAINER.LINEAR_PROBE.LR_MULT"
DEFAULTS = coop.DEFAULTS | {WEIGHT: 0.7}
LACKING = {f"ExtrasLinearProbe{host}": f"DePT on {host}" for host in ("CoCoOp", "KgCoOp", "MaPLe")}


def head(draft: Draft) -> None:
    """Of the release's ablations, we have the published one."""
    draft.allow_only("TRAINER.COOP.CSC", False)
    draft.allow_only("TRAINER.LINEAR_PROBE.TYPE", "linear")
    draft.allow_only("TRAINER.LINEAR_PROBE.TEST_TIME_FUSION", True)
    draft.allow_only("TRAINER.FILM.LINEAR_PROBE", True)
    draft.allow_only("TRAINER.NAMES_TO_UPDATE", ["prompt_learner", "linear_probe", "film"])
    if not draft.from_release:
        return
    classes = draft.settings.get("DATASET.SUBSAMPLE_CLASSES")
    if draft.tests_model and classes == "new":
        draft.drop(WEIGHT)  # the head does not score new classes
    if not draft.tests_model and classes == "all" and draft.dataset != "ImageNet":
        draft.remarks.append("The head is trained. On all classes, the release has a head only for ImageNet.")


def staged_rate(draft: Draft) -> None:
    """With OPTIM.STAGED_LR, which is on by default, the head learns OPTIM.LR_EXP times as fast as the prompt."""
    if draft.tests_model:
        return
    if draft.take("OPTIM.STAGED_LR", True):
        draft.allow_only("OPTIM.NEW_LAYERS", ["linear_probe", "film"])
        draft.allow_only("OPTIM.BASE_LR_MULT", 1.0)
        draft.rename("OPTIM.LR_EXP", LR_MULT)
        draft.settings.setdefault(LR_MULT, 6.5)
    else:
        draft.settings.setdefault(LR_MULT, 1.0)


RULES = [coop.context, coop.drop_kgcoop_keys, head]

TRAINERS = {
    "ExtrasLinearProbeCoOp": ReleasedTrainer(
        "DePT", "DePT", GROUPS, DEFAULTS | {"OPTIM.LR": 0.0035}, [*RULES, staged_rate]
    )
}
