"""The one evaluation, behind a run's tests, `fit` and `evaluate`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from atprompt.console import progress
from atprompt.engine.feed import Feed
from atprompt.engine.method import Method, Scorer
from atprompt.engine.mixed import MixedScorer
from atprompt.errors import require


class Verdicts(NamedTuple):
    """What a model said of each image of a feed, in the order of its items."""

    labels: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray  # the probability of each prediction
    unknown: np.ndarray
    zero_shot: np.ndarray | None = None  # the unadapted backbone's predictions
    mixed: np.ndarray | None = None  # predictions among both halves of the classes, with the tested half first

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * float(np.mean(self.labels == self.predictions))


def check_logits(logits: Tensor) -> None:
    require(logits.isfinite().all(), "The model's logits are not finite. Train with a lower OPTIM.LR, or use fp32.")


@torch.no_grad()
def evaluate(
    model: Method,
    feed: Feed,
    classes: Sequence[str],
    score: Scorer | None = None,
    zero_shot: bool = False,
    store: bool = True,
    observe: Callable[[Tensor, Tensor, Tensor], None] | None = None,
    mixed: MixedScorer | None = None,
) -> Verdicts:
    """Classify the feed's images among `classes`.

    Args:
        score: `model.scorer(classes)`, if it is at hand.
        zero_shot: Also classify them with the template alone, if the backbone has a text tower.
        store: Whether features may go through the feature store.
        observe: Is called with each chunk's features, logits and labels.
        mixed: From `mixed_scorer`, to classify them among base and novel classes together as well.
    """
    model.eval()
    score = score or model.scorer(classes)
    batch_size, with_baseline = model.cfg.DATALOADER.TEST.BATCH_SIZE, zero_shot and model.clip.has_text
    templates = model.zero_shot_text(classes) if with_baseline else None
    indices = []
    columns: dict[str, list[Tensor]] = defaultdict(list)  # the fields of `Verdicts`, a chunk at a time
    with progress("Testing", len(feed), unit="image") as bar:
        for views in feed.centred():
            images = model.encode_views(views, store)
            logits = torch.cat([score(part) for part in images.split(batch_size)])
            confidences, predictions = logits.softmax(1).max(1)  # NaN wherever a logit is not finite
            found = {"predictions": predictions, "confidences": confidences, "unknown": model.unknown(images)}
            if mixed:
                among_all = torch.cat(list(map(mixed, images.split(batch_size), logits.split(batch_size))))
                found["mixed"] = among_all.argmax(1)
                found["confidences"] = confidences.where(among_all.isfinite().all(1), torch.nan)
            if templates is not None:
                plain = model.plain_features(images)
                if plain is None:
                    plain = model.frozen.by_batch(views) if store else model.frozen.fresh(views)
                found["zero_shot"] = (plain @ templates.T).argmax(1)
            if observe:
                observe(images, logits, feed.labels_of(views))
            indices.append(views.index)
            for name, chunk in found.items():
                columns[name].append(chunk)
            bar.update(len(views))
    joined = {name: torch.cat(chunks) for name, chunks in columns.items()}
    check_logits(joined["confidences"])
    index = np.concatenate(indices)
    order = index.argsort(kind="stable")  # a sampler of Dassl's may have shuffled them
    in_order = {name: column.cpu().numpy()[order] for name, column in joined.items()}
    return Verdicts(feed.labels[index[order]], **in_order)
