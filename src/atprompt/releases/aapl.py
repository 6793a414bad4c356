"""AAPL (Gahyeonkim09/AAPL)."""

from atprompt.releases import coop, dassl
from atprompt.releases.draft import Draft, ReleasedTrainer

DEFAULTS = {"TRAINER.AAPL.N_ATTR": 4, "TRAINER.AAPL.ATTR_INIT": "", "TRAINER.AAPL.ALPHA": 0.2}
FIXED_MARGIN = 0.2


def keys(draft: Draft) -> None:
    coop.phrase_sets_length(draft, "TRAINER.AAPL.ATTR_INIT", "TRAINER.AAPL.N_ATTR")
    if not draft.from_release:
        return
    if draft.tests_model:
        draft.drop(r"TRAINER\.AAPL\.(ALPHA|BETA|MARGIN)")
        return
    if draft.get("TRAINER.AAPL.MARGIN", FIXED_MARGIN) != FIXED_MARGIN:
        draft.remarks.append(f"TRAINER.AAPL.MARGIN takes effect. The release always uses {FIXED_MARGIN}.")
    is_transfer = draft.dataset == "ImageNet" and draft.settings.get("DATASET.SUBSAMPLE_CLASSES") == "all"
    alpha = draft.get("TRAINER.AAPL.ALPHA", 1.0)
    if is_transfer and alpha != 1:
        draft.remarks.append(f"TRAINER.AAPL.ALPHA is {alpha}, as this command has it. For transfer, the paper uses 1.")


def profiling(draft: Draft) -> None:
    draft.remarks.append("AAPL_visualize only trains here. For its silhouettes and t-SNE plots, run atprompt profile.")
    dassl.use_last_epoch(draft, "on ImageNet, AAPL_visualize selects the epoch on test images")


TRAINERS = {
    "AAPL": ReleasedTrainer("AAPL", "AAPL", ["AAPL"], DEFAULTS, [keys]),
    "AAPL_visualize": ReleasedTrainer("AAPL", "AAPL", ["AAPL"], DEFAULTS, [keys, profiling]),
}
