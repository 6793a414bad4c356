"""How a trainer that has just finished does: on its test images, or else by cross-validation."""

from dataclasses import replace

from atprompt.classifier.evaluation import Evaluation, Mistake
from atprompt.engine.evaluation import evaluate
from atprompt.engine.trainer import Trainer
from atprompt.images.reading import UnreadableImage, refuse_unreadable
from atprompt.trainers.blend import Blend


def measure(trainer: Trainer) -> Evaluation | None:
    """None if there is no test image, and no training image can be left out."""
    if not isinstance(trainer, Blend):
        return _tested(trainer)
    evaluation = _tested(trainer) or _cross_validated(trainer)
    return evaluation and replace(evaluation, mislabelled=_mislabelled(trainer))


def _tested(trainer: Trainer) -> Evaluation | None:
    if "test" not in trainer.feeds:
        return None
    feed, classes = trainer.feeds["test"], trainer.data.classes
    failed: dict[int, UnreadableImage] = {}
    feed.images.failed = failed
    verdicts = evaluate(trainer.model, feed, classes, zero_shot=True)
    refuse_unreadable([failed[index] for index in sorted(failed)], "no model was saved")
    return Evaluation.of(verdicts, classes, [item.impath for item in feed.items])


def _cross_validated(trainer: Blend) -> Evaluation | None:
    left_out, items = trainer.fitted.cross_validation, trainer.feeds["train"].items
    if not len(left_out.rows):
        return None
    paths = [items[row].impath for row in left_out.rows.tolist()]
    labels, predictions = left_out.labels.tolist(), left_out.predictions.tolist()
    evaluation = Evaluation(trainer.data.classes, labels, predictions, paths, groups=left_out.groups.tolist())
    zero_shot = None
    if trainer.zero_shot is not None:
        zero_shot = replace(evaluation, predictions=trainer.zero_shot[left_out.rows].tolist())
    return replace(evaluation, confidences=left_out.probabilities[:, 0].tolist(), zero_shot=zero_shot)


def _mislabelled(trainer: Blend) -> list[Mistake]:
    left_out, items = trainer.fitted.cross_validation, trainer.feeds["train"].items
    suspects = left_out.mislabelled()
    columns = (left_out.rows, left_out.predictions, left_out.probabilities[:, 0])
    return [
        Mistake(items[row].impath, items[row].classname, trainer.data.classes[prediction], probability)
        for row, prediction, probability in zip(*(column[suspects].tolist() for column in columns))
    ]


def remarks(trainer: Trainer, evaluation: Evaluation | None) -> list[str]:
    """Lines for the summary, on what only the training could tell."""
    if not isinstance(trainer, Blend):
        return []
    lines = trainer.pile_remarks()
    unscored = len(trainer.feeds["train"]) - len(trainer.fitted.cross_validation.rows)
    if evaluation and evaluation.cross_validated and unscored:
        lines.append(f"Trained on but not scored, as their class has no other distinct image: {unscored:,}.")
    return lines
