"""Features of the frozen image tower, computed ahead of training and at most once."""

import torch
from torch import Tensor

from atprompt.clip.backbone import Backbone
from atprompt.images.store import open_store
from atprompt.images.views import Preprocess, Views

VERSION = 1  # raise it when the same key would give other features


@torch.no_grad()
def frozen_features(clip: Backbone, preprocess: Preprocess, views: Views) -> Tensor:
    """Un-normalised features (n, features) of `views`, from the store where it has them.

    An entry is one whole batch, so what the store already holds never changes which views are encoded together.
    """
    store, on_gpu = open_store(), clip.device.type == "cuda"
    model = f"{VERSION} {clip.fingerprint} {clip.device.type} {clip.image.dtype} {preprocess}".encode()
    parts: list[Tensor] = []
    unsaved: list[tuple[bytes, Tensor]] = []

    def save() -> None:
        if on_gpu and unsaved:
            torch.cuda.synchronize(clip.device)
        while unsaved:
            key, features = unsaved.pop()
            store.put(key, features.numpy().tobytes())

    for batch in views.split(clip.batch):
        key = model + batch.identity()
        if stored := store.get(key):
            features = torch.frombuffer(bytearray(stored), dtype=torch.float32).view(len(batch), -1)
        else:
            features = clip.image(batch.pixels(preprocess)).to("cpu", non_blocking=True)
            unsaved.append((key, features))
        parts.append(features)
        if not on_gpu:  # a GPU is left to run on while the next batch is decoded
            save()
    save()
    return torch.cat(parts).to(clip.device)
