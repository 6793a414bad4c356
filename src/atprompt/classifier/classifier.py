"""A trained model, ready for any images and any class names."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atprompt.backbones.devices import pick_device
from atprompt.classifier import downloads
from atprompt.classifier.evaluation import Evaluation
from atprompt.classifier.labelling import Shortlist
from atprompt.config.shared import BACKBONE
from atprompt.data.class_names import check_names, is_number, match_names, name_key, some
from atprompt.data.dividing import for_evaluation
from atprompt.data.folders import expand
from atprompt.data.given import Staging, read_given
from atprompt.data.items import Item
from atprompt.data.labelled import LabelledImages
from atprompt.data.rows import ClassNames, ReadOptions
from atprompt.engine import leaks, models
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.evaluation import check_logits, evaluate
from atprompt.engine.feed import CHUNK, Feed
from atprompt.engine.method import Method, Scorer
from atprompt.errors import require
from atprompt.formats import printable
from atprompt.images.in_memory import each_image, snapshot
from atprompt.images.reading import ImageLike, PhotoReader, UnreadableImage, refuse_unreadable
from atprompt.images.views import ImageSet
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder

PathLike = str | os.PathLike[str]
Images = Any  # one or many of: a path, a folder, a PIL image, an array, a tensor, bytes, an open file


@dataclass(frozen=True)
class Prediction:
    """What a classifier says of one image.

    Attributes:
        image: As it was given; or its path, if it was found in a folder.
        label: The likeliest class, even for an unknown image.
        probabilities: Of the likeliest classes, in falling order.
        unknown: The label is a trained class, but the image is unlike all training images, so it is probably none of
            the classes. Only Blend and ATPBlend can tell.
    """

    image: Any
    label: str
    probabilities: dict[str, float]
    unknown: bool = False


class Encoded(NamedTuple):
    """A batch of images as they were given, and their rows from the model's `encode`."""

    images: list[Any]
    rows: Tensor


class Classifier:
    """A trained model, from `fit` or `load`. A pickle of it holds its checkpoint, and only names its towers.

    `images` are one or many paths, folders, PIL images, arrays, tensors, bytes or open files. `classes` are any names,
    and by default the trained ones.

    Attributes:
        evaluation: From `fit`, its test or its cross-validation.
        summary: From `fit`, what it understood of its data.
        training_images: From `fit`, how many labelled images it trained on.
    """

    def __init__(self, model: Method, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.evaluation: Evaluation | None = None
        self.summary: list[str] = []
        self.training_images = 0
        self._scorer: tuple[list[str], Scorer] | None = None

    def __repr__(self) -> str:
        towers = " + ".join(backbones_of(self.checkpoint, self.model.clip.name))
        return f"Classifier({self.checkpoint.trainer} on {towers}, {len(self.classes):,} classes)"

    def __reduce__(self) -> tuple[Callable[..., Classifier], tuple[Any, ...]]:
        clip, checkpoint = self.model.clip, replace(self.checkpoint, source="The pickled model")
        return _unpickled, (checkpoint, clip.name, self.model.options.PREC, clip.device.type == "cuda")

    @property
    def classes(self) -> list[str]:
        """The names that it was trained on."""
        return list(self.model.classes)

    @property
    def attributes(self) -> list[str]:
        """The attribute words in its prompt, if it has any."""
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
        require(names, "There are no class names to choose from. Give some with --classes, or as `classes`.")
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

    def trained_mask(self, classes: Sequence[str] | None) -> Tensor:
        """Which names are trained classes. Only an image that is given to one of those can be unknown.

        An image of an unseen class is far from the training images too, and that is no news.
        """
        return torch.tensor([name is not None for name in self.trained_names(classes)])

    @torch.no_grad()
    def _encoded(self, images: Images, skipped: list[UnreadableImage] | None = None) -> Iterator[Encoded]:
        """A batch at a time. Given `skipped`, unreadable images go there."""
        clip = self.model.clip
        for batch in batched(_snapshots(images, skipped), CHUNK * clip.batch, strict=False):
            given, sources = zip(*batch)
            failed: dict[int, UnreadableImage] = {}
            views = ImageSet(sources, clip.device, self.read_image, failed=None if skipped is None else failed)
            rows = self.model.encode_views(views.centred(), store=False)
            good = [index for index in range(len(batch)) if index not in failed]
            if skipped is not None:
                skipped += [failed[index] for index in sorted(failed)]
            if good:
                yield Encoded([given[index] for index in good], rows[good])

    @torch.no_grad()
    def logits(self, images: Images, classes: Sequence[str] | None = None) -> Tensor:
        """An images × classes tensor, on the CPU."""
        names = self.names(classes)
        score = self.scorer(names)
        parts = [score(batch.rows).cpu() for batch in self._encoded(images)]
        logits = torch.cat([torch.empty(0, len(names)), *parts])
        check_logits(logits)
        return logits

    @torch.no_grad()
    def embed(self, images: Images) -> Tensor:
        """Unit vectors (images, width) on the CPU, whose dot products say how alike the images are."""
        parts = [self.model.embedding(batch.rows).cpu() for batch in self._encoded(images)]
        require(parts, "There are no images to embed.")
        return torch.cat(parts)

    @torch.no_grad()
    def stream(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        top_k: int = 5,
        skipped: list[UnreadableImage] | None = None,
        shortlist: Shortlist | None = None,
    ) -> Iterator[Prediction]:
        """As `predict`, one at a time and in bounded memory.

        Args:
            skipped: If given, unreadable images go there, in place of raising an error.
            shortlist: If given, it is shown every prediction.
        """
        require(top_k > 0, f"top-k must be above 0, not {top_k}.")
        names = self.names(classes)
        score, is_trained = self.scorer(self.distinct_names(names)), self.trained_mask(names)
        for batch in self._encoded(images, skipped):
            logits = score(batch.rows).cpu()
            check_logits(logits)
            probabilities = logits.softmax(1)
            chances, indices = probabilities.topk(min(top_k, len(names)))
            unknown = self.model.unknown(batch.rows).cpu() & is_trained[indices[:, 0]]
            predictions = [
                Prediction(image, names[which[0]], _by_name(names, which, row), is_unknown)
                for image, which, row, is_unknown in zip(
                    batch.images, indices.tolist(), chances.tolist(), unknown.tolist()
                )
            ]
            if shortlist:
                shortlist.add(predictions, probabilities, self.model.embedding(batch.rows).cpu())
            yield from predictions

    def predict(self, images: Images, classes: Sequence[str] | None = None, top_k: int = 5) -> list[Prediction]:
        """A prediction for each image, with the probabilities of its `top_k` likeliest classes."""
        return list(self.stream(images, classes, top_k))

    def worth_labelling(
        self, images: Images, classes: Sequence[str] | None = None, count: int = 100
    ) -> list[Prediction]:
        """The predictions of up to `count` images that are in doubt and unlike each other. Unknown ones come last."""
        shortlist = Shortlist(count, self.training_digests)
        for _ in self.stream(images, classes, shortlist=shortlist):
            pass
        return shortlist.chosen()

    def evaluate(
        self,
        data: Any,
        classes: Sequence[str] | None = None,
        *,
        labels: Iterable[Any] | None = None,
        label_column: str = "",
        path_column: str = "",
        image_root: PathLike = "",
        class_names: ClassNames = "",
        verbose: bool = False,
    ) -> Evaluation:
        """Score labelled images: their test split, else their validation split, else all of them.

        Images that the model was trained on, and their copies, are left out. Features go through the feature store.

        Args:
            data: In any form that `fit` takes.
            classes: The names to choose among. By default, the trained classes and any others in `data`.
            labels, label_column, path_column, image_root, class_names: As for `fit`.
            verbose: Print what was understood of the data, which is also the result's `summary`.
        """
        names = self.classes if classes is None else self.names(classes)
        options = ReadOptions(label_column, path_column, os.fspath(image_root), class_names)
        with TemporaryDirectory() as scratch:
            staging = Staging(Path(scratch))
            labelled = for_evaluation(read_given(data, labels, options, staging, names), self.training_digests)
            names, items = _numbered(labelled, names, may_add=classes is None)
            summary = labelled.summary() + self.naming_remarks(names)
            if verbose:
                print(*summary, sep="\n", flush=True)
            evaluation = self._scored(items, names)
            return replace(evaluation, summary=summary, pixel_range=self.checkpoint.pixel_range).renamed(staging.names)

    def _scored(self, items: list[Item], names: list[str]) -> Evaluation:
        clip, paths = self.model.clip, [item.impath for item in items]
        failed: dict[int, UnreadableImage] = {}
        feed = Feed(items, ImageSet(paths, clip.device, self.read_image, failed=failed), clip.batch)
        has_learnt = TRAINERS[self.checkpoint.trainer].learns
        verdicts = evaluate(self.model, feed, self._as_trained(names), self.scorer(names), zero_shot=has_learnt)
        refuse_unreadable([failed[index] for index in sorted(failed)], "nothing was scored")
        unknown = verdicts.unknown & self.trained_mask(names).numpy()[verdicts.predictions]
        return Evaluation.of(verdicts._replace(unknown=unknown), names, paths)

    def naming_remarks(self, classes: Sequence[str] | None) -> list[str]:
        """Lines that list the names taken as other spellings of trained classes, and those taken as unseen."""
        names = self.names(classes)
        if not self.classes:  # a bare backbone knows every class by name alone
            return []
        respelled = [f"{name} as {read}" for name, read in zip(names, self._as_trained(names)) if name != read]
        unseen = [name for name, trained in zip(names, self.trained_names(names)) if trained is None]
        listed = {"Read as trained classes": respelled, "Not trained on, so known by name alone": unseen}
        return [printable(f"{title}: {some(entries, 20)}") for title, entries in listed.items() if entries]

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write one small file: `path` if that ends in .safetensors, else a file in that folder."""
        path = Path(path).expanduser()
        file = path if path.suffix == ".safetensors" else RunFolder(path).model
        require(overwrite or not file.exists(), f"{path} already holds a model. Choose another, or set overwrite=True.")
        self.checkpoint.save(file)


def _snapshots(images: Images, skipped: list[UnreadableImage] | None) -> Iterator[tuple[Any, ImageLike]]:
    """Each image as it was given, and in a form that can wait for the rest of its batch."""
    for image in expand(each_image(images)):
        try:
            yield image, snapshot(image)
        except UnreadableImage as error:
            if skipped is None:
                raise
            skipped.append(error)


def _by_name(names: list[str], indices: list[int], chances: list[float]) -> dict[str, float]:
    added: dict[str, float] = defaultdict(float)  # ImageNet has two classes called "missile"
    for index, chance in zip(indices, chances):
        added[names[index]] += chance
    return dict(added)


def _numbered(labelled: LabelledImages, names: list[str], may_add: bool) -> tuple[list[str], list[Item]]:
    """`names` with the data's further classes, and the test images with labels that index those."""
    items = labelled.splits.test
    present = list(dict.fromkeys(item.classname for item in items))
    numbers = dict(zip(present, match_names(present, names)))
    unseen = [name for name in present if numbers[name] is None]
    require(
        unseen != present or not all(map(is_number, present)),
        f"The labels of {labelled.path} are numbers, which match no class. Name them with --class-names.",
    )
    require(may_add or not unseen, f"{labelled.path} has images of {some(unseen)}, which are not among `classes`.")
    labels = {name: number for name, number in numbers.items() if number is not None}
    labels |= {name: number for number, name in enumerate(unseen, len(names))}
    return names + unseen, [item._replace(label=labels[item.classname]) for item in items]


def backbones_of(checkpoint: Checkpoint, backbone: str | None = None) -> list[str]:
    """The names of a model's towers. `backbone` stands in for the recorded first one."""
    return [backbone or checkpoint.settings[BACKBONE], *checkpoint.settings.get("TRAINER.BLEND.TOWERS", [])]


def restored(checkpoint: Checkpoint, device: torch.device, precision: str, choices: dict[str, Any]) -> Method:
    """The checkpoint's model, after a word on any weights that it will download."""
    downloads.announce(backbones_of(checkpoint, choices.get(BACKBONE)))
    return models.restore_alone(checkpoint, device, precision, choices)


def _unpickled(checkpoint: Checkpoint, backbone: str, precision: str, on_gpu: bool) -> Classifier:
    return Classifier(restored(checkpoint, pick_device(on_gpu), precision, {BACKBONE: backbone}), checkpoint)


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None or str(device) == "cpu":
        return pick_device(device is None)
    require(
        str(device) == "cuda", f"The device must be cpu or cuda, not {device}. Choose a GPU with CUDA_VISIBLE_DEVICES."
    )
    require(torch.cuda.is_available(), "PyTorch sees no GPU. Use the device cpu.")
    return pick_device()
