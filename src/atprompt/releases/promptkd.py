"""PromptKD (zhengli97/PromptKD)."""

from pathlib import Path

from atprompt.releases import dassl
from atprompt.releases.coop import PHRASE
from atprompt.releases.draft import Draft, ReleasedTrainer

TEACHER, SHOTS, CLASSES = "TRAINER.PROMPTKD.TEACHER", "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES"
DEFAULTS = {
    "TRAINER.PROMPTKD.N_CTX_TEXT": 4,
    "TRAINER.PROMPTKD.CTX_INIT": PHRASE,
    "TRAINER.PROMPTKD.PROMPT_DEPTH_VISION": 9,
    "TRAINER.PROMPTKD.KD_WEIGHT": 1.0,
    "TRAINER.PROMPTKD.RECIPE": "release",
}
# Where the release looks for its teacher, relative to the working folder, for each TRAINER.MODAL.
TEACHER_FILES = {
    "base2novel": "teacher_model/{dataset}/VLPromptLearner/model-best.pth.tar",
    "cross": "teacher_model/ImageNet-xd/VLPromptLearner_large/model.pth.tar-20",
}
TEACHER_SHOTS = 16


def keys(draft: Draft) -> None:
    draft.rename("TRAINER.PROMPTKD.TEACHER_NAME", "TRAINER.PROMPTKD.TEACHER_BACKBONE")
    draft.drop(r"TRAINER\.PROMPTKD\.(PROJECT_LAYER|CE_WEIGHT|PROMPT_DEPTH_TEXT)")
    if draft.from_release and draft.tests_model:
        draft.drop(r"TRAINER\.PROMPTKD\.(KD_WEIGHT|TEMPERATURE)")
    dassl.use_last_epoch(draft, "PromptKD's release selects the epoch on test images")


def protocol(draft: Draft) -> None:
    """TRAINER.MODAL chooses the teacher and the classes to test. NUM_SHOTS is the size of the unlabelled pool."""
    shots = draft.get(SHOTS, -1)
    if not (draft.from_release or "TRAINER.MODAL" in draft.settings or shots == 0):
        return
    mode = draft.take("TRAINER.MODAL", "base2novel")
    if mode not in TEACHER_FILES:
        draft.refusals.append(f"TRAINER.MODAL is {mode!r}. Choose from: {', '.join(TEACHER_FILES)}.")
        return
    if shots > 0 and draft.from_release and not draft.tests_model:
        draft.refusals.append(
            f"{SHOTS} {shots} would distil on {shots} images a class, and {draft.trainer} draws its pool without "
            "labels. Use 0 for all images, with TRAINER.PROMPTKD.MAX_UNLABELED to cap them."
        )
    _find_teacher(draft, mode)
    if shots <= 0:
        draft.settings[SHOTS] = -1 if draft.settings.get(TEACHER) else TEACHER_SHOTS
    if mode == "cross":
        draft.settings.setdefault("TRAINER.PROTOCOL", "transfer")
    elif draft.tests_model:
        draft.settings[CLASSES] = "new"
        draft.remarks.append("TRAINER.MODAL base2novel tests the novel classes, as in the release.")
    else:
        draft.settings[CLASSES] = "base"
        draft.second_test = {CLASSES: "new"}
        draft.remarks.append("TRAINER.MODAL base2novel tests the base classes, and then the novel ones.")


def _find_teacher(draft: Draft, mode: str) -> None:
    file = Path(TEACHER_FILES[mode].format(dataset=draft.dataset))
    if not draft.settings.get(TEACHER) and file.is_file():
        draft.settings[TEACHER] = str(file)
        draft.remarks.append(f"The teacher is {file}.")
    if draft.settings.get(TEACHER) or draft.tests_model:
        draft.drop(r"TRAINER\.PROMPTKD\.CTX_INIT")  # it only starts the teacher's prompt, which is trained already
    elif mode == "cross":
        draft.refusals.append(
            f"TRAINER.MODAL cross needs a teacher trained on ImageNet. Put it at {file}, or name one with {TEACHER}."
        )
    else:
        draft.remarks.append(f"There is no teacher at {file}, so one is trained first, on the base classes.")


TRAINERS = {"PromptKD": ReleasedTrainer("PromptKD", "PromptKD", ["PROMPTKD"], DEFAULTS, [keys, protocol])}
