"""Mixed accuracy: the images of one half of the classes, classified among the base and the novel names together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from atprompt.engine.method import Method

MixedScorer = Callable[[Tensor, Tensor], Tensor]


def mixed_scorer(model: Method, all_classes: Sequence[str], first: int, count: int) -> MixedScorer:
    """A function from `encode`'s rows, and their logits within the tested half, to logits among all classes.

    The tested half is the `count` classes from index `first` on. In the result it comes first, so that its labels hold.
    A model that cannot score the other half raises a `UserError`.
    """
    tested = list(range(first, first + count))
    others = [index for index in range(len(all_classes)) if not first <= index < first + count]
    if model.conditional:  # each column costs a text pass for every image, so the tested half's are reused
        score_others = model.scorer([all_classes[index] for index in others])
        return lambda images, logits: torch.cat([logits, score_others(images)], 1)
    score_all = model.scorer(all_classes)
    order = torch.tensor(tested + others, device=model.clip.device)
    return lambda images, logits: score_all(images).index_select(1, order)
