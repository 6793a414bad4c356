"""No evaluation counts an image that the model learnt from."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from atprompt.console import say
from atprompt.data import copies
from atprompt.engine.data import Data
from atprompt.errors import require


def refuse_shared(learnt_from: Sequence[Any], tested: Sequence[Any], dataset: str, role: str = "training") -> None:
    """By their paths. The reader of users' own images has compared their content already."""
    both = {item.impath for item in tested} & {item.impath for item in learnt_from}
    require(
        not both,
        f"{len(both):,} {role} images are test images too, such as {min(both, default='')}. Correct the split of "
        f"{dataset}. If it has a split_fewshot folder, that may have been drawn from another split: move it away.",
    )


def digests_of(paths: Iterable[str]) -> Tensor:
    """What recognises these images later, in an order that says nothing of their paths."""
    digests = [int(digest, 16) for digest in copies.digests_of(paths)]
    return torch.from_numpy(np.array(digests, np.uint64).view(np.int64))


def joined(*digests: Tensor | None) -> Tensor | None:
    """All these `digests_of` as one, or None if there are none."""
    present = [each for each in digests if each is not None]
    return torch.cat(present).unique() if len(present) > 1 else next(iter(present), None)


def as_set(digests: Tensor | None) -> set[str] | None:
    return None if digests is None else {f"{digest:016x}" for digest in digests.numpy().view(np.uint64).tolist()}


def leave_out_learnt(data: Data, split: str, digests: Tensor | None) -> None:
    """Take a saved model's training images, and their copies, out of a split of a user's own."""
    learnt = as_set(digests)
    if not (learnt and data.is_users_own and split in data.feeds):
        return
    items = data.feeds[split].items
    found = copies.survey(item.impath for item in items)
    fresh = [item for item in items if not copies.digests(found[item.impath]) & learnt]
    require(fresh, f"The model was trained on all {len(items):,} of these {split} images. Test it on others.")
    if len(fresh) < len(items):
        data.feeds[split] = data.feed(fresh)
        say(f"Left out {len(items) - len(fresh):,} {split} images that the model was trained on")
