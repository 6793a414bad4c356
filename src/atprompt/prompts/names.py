"""Class names as text towers read them."""

import re
import unicodedata
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from atprompt.backbones.backbone import Backbone
from atprompt.backbones.tokenizers import Tokenizer
from atprompt.errors import UserError, require
from atprompt.images.features import VERSION
from atprompt.images.store import open_store
from atprompt.prompts.layout import Text, fixed_tokens

Part = Text | tuple[int, ...]  # of a prompt: words around the class name, or tokens that are the same for all classes


def _spelling(name: str) -> tuple[str, ...]:
    """A name's words, digits and signs, whatever their case and the spaces or underscores between them."""
    text = unicodedata.normalize("NFC", name).lower().replace("_", " ")
    return tuple(re.findall(r"[^\W\d]+|\d|[^\w\s]+", text))


def find_classes(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """The index in `known` of each name, or None. Equal lists match in order, repeated names included.

    Names match if CLIP's tokens for them do, as the authors' checkpoints keep only those. What users type goes through
    `match_names` first.
    """
    wanted, have = list(map(_spelling, names)), list(map(_spelling, known))
    is_reordered = list(names) != list(known) and sorted(names) == sorted(known)  # 1_11 and 11_1 spell alike
    if wanted == have and not is_reordered:
        return list(range(len(known)))
    exact, alike = _first_places(known), _first_places(have)
    return [exact.get(name, alike.get(spelling)) for name, spelling in zip(names, wanted)]


def _first_places(values: Sequence[Hashable]) -> dict[Hashable, int]:
    return {value: index for index, value in reversed(list(enumerate(values)))}


def check_readable(tokenizer: Tokenizer, names: Sequence[str]) -> None:
    """Refuse different names that the tokenizer makes the same, as SigLIP's does C++ and C#: they could only tie."""
    seen: dict[tuple[int, ...], str] = {}
    for name in names:
        twin = seen.setdefault(fixed_tokens(Text("{}"), tokenizer, name), name)
        if twin != name and _spelling(twin) != _spelling(name):
            raise UserError(f"The classes {twin!r} and {name!r} read the same to this backbone. Rename one in words.")


def sentence(tokenizer: Tokenizer, name: str, parts: Sequence[Part]) -> tuple[int, ...]:
    """The tokens of one class's prompt, without start or end of text."""
    tokens: tuple[int, ...] = ()
    for part in parts:
        tokens += fixed_tokens(part, tokenizer, name, opens=not tokens) if isinstance(part, Text) else part
    framed = len(tokens) + tokenizer.length - tokenizer.room
    require(
        framed <= tokenizer.length,
        f"The prompt of class {name!r} has {framed} tokens, and this backbone reads {tokenizer.length}. "
        "Shorten the name, or use fewer soft tokens or attributes.",
    )
    return tokens


@torch.no_grad()
def template_features(clip: Backbone, template: str, classes: Sequence[str]) -> Tensor:
    """The frozen text tower's un-normalised features (classes, features) of `template`, filled with each name."""
    return clip.text.encode([sentence(clip.tokenizer, name, [Text(template)]) for name in classes])


def stored_template_features(clip: Backbone, template: str, classes: Sequence[str]) -> Tensor:
    """The same through the feature store, with an entry for each name, so that one class more costs one sentence."""
    store, tower = open_store(), f"text {VERSION} {clip.fingerprint} {clip.device.type} {clip.precision.text}"
    keys = [ascii([tower, template, name]).encode() for name in classes]
    rows = [store.get(key) for key in keys]
    missing = [place for place, row in enumerate(rows) if not row]
    if missing:
        features = template_features(clip, template, [classes[place] for place in missing]).cpu()
        require(features.isfinite().all(), f"{clip.name} gave text features that are not finite. Use fp32.")
        for place, row in zip(missing, features.numpy()):
            rows[place] = row.tobytes()
            store.put(keys[place], row.tobytes())
    joined = bytearray().join(row for row in rows if row)
    return torch.frombuffer(joined, dtype=torch.float32).view(len(classes), -1).to(clip.device)
