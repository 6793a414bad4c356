"""A trained model, ready for any images and any class names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from atprompt import registry
from atprompt.api.evaluation import Evaluation
from atprompt.clip.backbone import pick_device
from atprompt.data.class_names import check_names
from atprompt.data.folders import expand
from atprompt.data.labelled import read_labelled
from atprompt.engine import models
from atprompt.engine.checkpoint import Checkpoint
from atprompt.engine.feed import CHUNK
from atprompt.engine.folder import RunFolder
from atprompt.engine.method import Method, Scorer
from atprompt.engine.releases import CLASSES
from atprompt.errors import UserError, require
from atprompt.images.reading import ImageLike, UnreadableImage, read_photo
from atprompt.images.views import ImageSet
from atprompt.prompts.prompt import find_classes

PathLike = str | os.PathLike[str]
Images = ImageLike | Iterable[ImageLike]


@dataclass(frozen=True)
class Prediction:
    image: ImageLike
    label: str
    probabilities: dict[str, float]  # the likeliest classes, in falling order


class Classifier:
    """Images are paths, folders or PIL images, one or many. `classes` are any names; by default, the trained ones."""

    def __init__(self, model: Method, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.evaluation: Evaluation | None = None  # `fit` leaves its held-out results here
        self._scorer: tuple[list[str], Scorer] | None = None

    def __repr__(self) -> str:
        return f"Classifier({self.checkpoint.trainer} on {self.model.clip.name}, {len(self.classes):,} classes)"

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    @property
    def attributes(self) -> list[str]:
        return list(self.checkpoint.settings.get("TRAINER.ATPROMPT.ATTRIBUTES", []))

    def names(self, classes: Sequence[str] | None) -> list[str]:
        require(not isinstance(classes, str), f"`classes` takes a list of names, such as [{classes!r}].")
        names = self.classes if classes is None else list(classes)
        require(names, "There are no class names to choose from. Give some as `classes`.")
        return names

    def distinct_names(self, classes: Sequence[str] | None) -> list[str]:
        """For results that go by name. The trained classes may repeat a name, as ImageNet's do."""
        if (names := self.names(classes)) != self.classes:
            check_names(names)
        return names

    @torch.no_grad()
    def scorer(self, classes: Sequence[str] | None = None) -> Scorer:
        names = self.names(classes)
        if not self._scorer or self._scorer[0] != names:
            check_names(names, distinct=False)
            self._scorer = names, self.model.scorer(names)
        return self._scorer[1]

    @torch.no_grad()
    def _batches(
        self, images: Images, score: Scorer, skipped: list[UnreadableImage] | None = None
    ) -> Iterator[tuple[list[ImageLike], Tensor]]:
        """Sources and their logits, a batch at a time. Given `skipped`, unreadable images go there."""
        sources = expand([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
        while batch := list(islice(sources, CHUNK * self.model.clip.batch)):
            failed: dict[int, UnreadableImage] = {}
            views = ImageSet(
                batch, self.model.clip.device, read_photo, failed=None if skipped is None else failed
            ).centred()
            logits = score(self.model.encode_views(views)).cpu()
            good = [index for index in range(len(batch)) if index not in failed]
            if skipped is not None:
                skipped += [failed[index] for index in sorted(failed)]
            yield [batch[index] for index in good], logits[good]

    def logits(self, images: Images, classes: Sequence[str] | None = None) -> Tensor:
        """An images × classes tensor, on the CPU."""
        parts = [logits for _, logits in self._batches(images, self.scorer(classes))]
        return torch.cat([torch.empty(0, len(self.names(classes))), *parts])

    def stream(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        top_k: int = 5,
        skipped: list[UnreadableImage] | None = None,
    ) -> Iterator[Prediction]:
        """Predictions one at a time, in bounded memory. Given `skipped`, unreadable images go there."""
        require(top_k > 0, f"top-k must be above 0, not {top_k}.")
        names = self.distinct_names(classes)
        for sources, logits in self._batches(images, self.scorer(names), skipped):
            chances, indices = logits.softmax(1).topk(min(top_k, len(names)))
            for source, row, which in zip(sources, chances.tolist(), indices.tolist()):
                likeliest: dict[str, float] = defaultdict(float)  # ImageNet has two classes called "missile"
                for index, chance in zip(which, row):
                    likeliest[names[index]] += chance
                yield Prediction(source, names[which[0]], dict(likeliest))

    def predict(self, images: Images, classes: Sequence[str] | None = None, top_k: int = 5) -> list[Prediction]:
        return list(self.stream(images, classes, top_k))

    def evaluate(self, data: PathLike, classes: Sequence[str] | None = None) -> Evaluation:
        """Score a folder per class or a CSV, on its test split if it has one.

        By default the trained classes compete with any others in `data`.
        """
        splits = read_labelled(Path(data))
        items = splits.test or splits.val or splits.train
        present = list(dict.fromkeys(item.classname for item in items))
        names = self.classes if classes is None else self.names(classes)
        unseen = [name for name, index in zip(present, find_classes(present, names)) if index is None]
        require(classes is None or not unseen, f"{data} has images of {unseen[:5]}, which are not among `classes`.")
        names += unseen
        labels = {name: index or 0 for name, index in zip(present, find_classes(present, names))}
        batches = self._batches([item.impath for item in items], self.scorer(names))
        guesses = torch.cat([logits.argmax(1) for _, logits in batches]).tolist()
        return Evaluation(names, [labels[item.classname] for item in items], guesses)

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one small file: `path` if that ends in .safetensors, else a file in that folder."""
        path = Path(path).expanduser()
        file = path if path.suffix == ".safetensors" else RunFolder(path).model
        require(overwrite or not file.exists(), f"{path} already holds a model. Choose another, or set overwrite=True.")
        self.checkpoint.save(file)


def load(
    path: PathLike,
    precision: str = "fp16",
    *,
    device: str | torch.device | None = None,
    epoch: int | None = None,
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    class_position: str | None = None,
    head_weight: float | None = None,
    teacher: PathLike | None = None,
) -> Classifier:
    """Open a run's folder, a saved model, or a checkpoint of the authors' code.

    `precision="fp32"` turns off all reduced precision. `backbone` finds local weights that have moved. The authors'
    files omit the backbone, the class position, DePT's λ (`head_weight`), AAPL's `classes` and PromptKD's `teacher`:
    what is not given here is read from the run's log.txt, or else assumed to be the paper's, with a warning.
    """
    given = {
        models.BACKBONE: backbone and os.fspath(backbone),
        "TRAINER.COOP.CLASS_TOKEN_POSITION": class_position,
        "TRAINER.LINEAR_PROBE.WEIGHT": head_weight,
        "TRAINER.PROMPTKD.TEACHER": teacher and os.fspath(teacher),
    }
    chosen: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    checkpoint = models.open_checkpoint(
        Path(path).expanduser(), epoch, chosen | ({CLASSES: classes} if classes else {})
    )
    if classes and list(classes) != checkpoint.classes:
        raise UserError(f"{path} records its own classes. Pass other names to `predict` or `logits` instead.")
    for key, value in chosen.items():
        applies = key == models.BACKBONE or key in models.own_keys(registry.trainer(checkpoint.trainer))
        agrees = key == models.BACKBONE or checkpoint.settings.setdefault(key, value) == value
        require(
            applies and agrees, f"{path} was trained by {checkpoint.trainer} without {key} {value!r}. Leave it out."
        )
    return Classifier(models.restore_alone(checkpoint, resolve_device(device), precision, chosen), checkpoint)


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None or str(device) == "cpu":
        return pick_device(device is None)
    require(
        str(device) == "cuda", f"The device must be cpu or cuda, not {device}. Choose a GPU with CUDA_VISIBLE_DEVICES."
    )
    require(torch.cuda.is_available(), "PyTorch sees no GPU. Use the device cpu.")
    return pick_device()
