"""A trained model, ready for any images and any class names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from atprompt.backbones.devices import pick_device
from atprompt.classifier.evaluation import Evaluation
from atprompt.data.class_names import check_names, is_number, match_names, name_key, some
from atprompt.data.dividing import for_evaluation
from atprompt.data.folders import expand
from atprompt.data.labelled import read_labelled
from atprompt.data.rows import ClassNames, ReadOptions
from atprompt.engine import leaks, models
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.evaluation import check_logits, evaluate
from atprompt.engine.feed import CHUNK, Feed
from atprompt.engine.method import Method, Scorer
from atprompt.engine.resolve import BACKBONE
from atprompt.errors import UserError, require
from atprompt.formats import printable
from atprompt.images.reading import ImageLike, PhotoReader, UnreadableImage, refuse_unreadable
from atprompt.images.views import ImageSet
from atprompt.releases.models import known_classes, omitted_settings
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder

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
        self.summary: list[str] = []  # and here, what it understood of its data
        self.training_images = 0  # and here, how many images it trained on
        self._scorer: tuple[list[str], Scorer] | None = None

    def __repr__(self) -> str:
        return f"Classifier({self.checkpoint.trainer} on {self.model.clip.name}, {len(self.classes):,} classes)"

    @property
    def classes(self) -> list[str]:
        return list(self.model.classes)

    @property
    def attributes(self) -> list[str]:
        return list(self.checkpoint.settings.get("TRAINER.ATPROMPT.ATTRIBUTES", []))

    @property
    def read_image(self) -> PhotoReader:
        """Reads an image as the training images were read."""
        size, smallest_crop = self.model.preprocess.size, self.model.cfg.INPUT.RRCROP_SCALE[0]
        return PhotoReader.for_input(size, smallest_crop, self.checkpoint.pixel_range)

    @property
    def training_digests(self) -> set[str] | None:
        """What recognises the training images. None for a model that does not record them."""
        return leaks.as_set(self.checkpoint.image_digests)

    def names(self, classes: Sequence[str] | None) -> list[str]:
        require(not isinstance(classes, str), f"`classes` takes a list of names, such as [{classes!r}].")
        names = self.classes if classes is None else list(classes)
        require(names, "There are no class names to choose from. Give some as `classes`.")
        return names

    def trained_names(self, classes: Sequence[str] | None) -> list[str | None]:
        """For each name, the trained class that it is, whatever its case, spaces and punctuation; None if unseen."""
        names, trained = self.names(classes), self.classes
        check_names(names, distinct=False)
        return [None if index is None else trained[index] for index in match_names(names, trained)]

    def _as_trained(self, classes: Sequence[str] | None) -> list[str]:
        """The names as the model is to read them: "Sea Lake" becomes the trained "SeaLake"."""
        pairs = zip(self.names(classes), self.trained_names(classes))
        return [trained if trained and name_key(trained) != name_key(name) else name for name, trained in pairs]

    def distinct_names(self, classes: Sequence[str] | None) -> list[str]:
        """As the model reads them, for results that go by name. Trained classes may repeat one, as ImageNet's do."""
        if self.names(classes) != self.classes:
            check_names(self.names(classes))
        return self._as_trained(classes)

    @torch.no_grad()
    def scorer(self, classes: Sequence[str] | None = None) -> Scorer:
        names = self.names(classes)
        if not self._scorer or self._scorer[0] != names:
            self._scorer = names, self.model.scorer(self._as_trained(names))
        return self._scorer[1]

    @torch.no_grad()
    def _batches(
        self, images: Images, score: Scorer, skipped: list[UnreadableImage] | None = None
    ) -> Iterator[tuple[list[ImageLike], Tensor]]:
        """Sources and their logits, a batch at a time. Given `skipped`, unreadable images go there."""
        sources = expand([images] if isinstance(images, str | os.PathLike | Image.Image) else images)
        device = self.model.clip.device
        while batch := list(islice(sources, CHUNK * self.model.clip.batch)):
            failed: dict[int, UnreadableImage] = {}
            views = ImageSet(batch, device, self.read_image, failed=None if skipped is None else failed).centred()
            logits = score(self.model.encode_views(views, store=False)).cpu()
            check_logits(logits)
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
        names, score = self.names(classes), self.scorer(self.distinct_names(classes))
        for sources, logits in self._batches(images, score, skipped):
            chances, indices = logits.softmax(1).topk(min(top_k, len(names)))
            for source, row, which in zip(sources, chances.tolist(), indices.tolist()):
                likeliest: dict[str, float] = defaultdict(float)  # ImageNet has two classes called "missile"
                for index, chance in zip(which, row):
                    likeliest[names[index]] += chance
                yield Prediction(source, names[which[0]], dict(likeliest))

    def predict(self, images: Images, classes: Sequence[str] | None = None, top_k: int = 5) -> list[Prediction]:
        return list(self.stream(images, classes, top_k))

    def evaluate(
        self,
        data: PathLike,
        classes: Sequence[str] | None = None,
        *,
        label_column: str = "",
        path_column: str = "",
        image_root: PathLike = "",
        class_names: ClassNames = "",
        verbose: bool = False,
    ) -> Evaluation:
        """Score labelled images: their test split, else their validation split, else all of them.

        Images that the model was trained on, and their copies, are left out.

        Args:
            data: A folder or a table, in any form that `fit` takes.
            classes: The names to choose among. By default, the trained classes and any others in `data`.
            label_column, path_column, image_root, class_names: As for `fit`.
            verbose: Print what was understood of the data, which is also the result's `summary`.
        """
        names = self.names(classes)
        options = ReadOptions(label_column, path_column, os.fspath(image_root), class_names)
        labelled = for_evaluation(read_labelled(Path(data), options, names), self.training_digests)
        items = labelled.splits.test
        present = list(dict.fromkeys(item.classname for item in items))
        unseen = [name for name, index in zip(present, match_names(present, names)) if index is None]
        require(
            unseen != present or not all(map(is_number, present)),
            f"The labels of {data} are numbers, and the classes are {some(names)}. Name them with --class-names.",
        )
        require(classes is None or not unseen, f"{data} has images of {some(unseen)}, which are not among `classes`.")
        labels = {name: index for name, index in zip(present, match_names(present, names)) if index is not None}
        labels |= {name: index for index, name in enumerate(unseen, len(names))}
        names += unseen
        summary = labelled.summary() + self.naming_remarks(names)
        if verbose:
            print(*summary, sep="\n", flush=True)
        failed: dict[int, UnreadableImage] = {}
        clip = self.model.clip
        images = ImageSet([item.impath for item in items], clip.device, self.read_image, failed=failed)
        feed = Feed([item._replace(label=labels[item.classname]) for item in items], images, clip.batch)
        verdicts = evaluate(self.model, feed, names, self.scorer(names), store=False)
        refuse_unreadable([failed[index] for index in sorted(failed)], "nothing was scored")
        return Evaluation(names, verdicts.labels.tolist(), verdicts.predictions.tolist(), summary=summary)

    def naming_remarks(self, classes: Sequence[str] | None) -> list[str]:
        """Lines that list the names taken as other spellings of trained classes, and those taken as unseen."""
        names = self.names(classes)
        respelled = [f"{name} as {read}" for name, read in zip(names, self._as_trained(names)) if name != read]
        unseen = [name for name, trained in zip(names, self.trained_names(names)) if trained is None]
        listed = {"Read as trained classes": respelled, "Not trained on, so known by name alone": unseen}
        return [printable(f"{title}: {', '.join(entries)}") for title, entries in listed.items() if entries]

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
    chosen = omitted_settings(class_position, head_weight, teacher) | (
        {BACKBONE: os.fspath(backbone)} if backbone else {}
    )
    checkpoint = models.open_checkpoint(Path(path).expanduser(), epoch, chosen | known_classes(classes))
    if classes and list(classes) != checkpoint.classes:
        raise UserError(f"{path} records its own classes. Pass other names to `predict` or `logits` instead.")
    for key, value in chosen.items():
        applies = key == BACKBONE or key in TRAINERS[checkpoint.trainer].own_options()
        agrees = key == BACKBONE or checkpoint.settings.setdefault(key, value) == value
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
