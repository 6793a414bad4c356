"""What a method is: a module that turns a batch into named losses, and images into logits."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.clip.backbone import Backbone, tokenize
from atprompt.config.tree import AUTO
from atprompt.engine.step import Batch, side_by_side
from atprompt.errors import UserError, require
from atprompt.images.views import Preprocess, Views
from atprompt.prompts.layout import Layout, Soft, attribute_layout, context_layout
from atprompt.prompts.prompt import Prompt

if TYPE_CHECKING:
    from atprompt.engine.releases import Release

Scorer = Callable[[Tensor], Tensor]

CONTEXT_KEYS = {"N_CTX": -1, "CTX_INIT": AUTO, "CLASS_TOKEN_POSITION": AUTO, "PREC": "fp16"}


def unit(x: Tensor) -> Tensor:
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)


def classification(logits: Tensor, labels: Tensor, penalty: Tensor | None = None) -> dict[str, Tensor]:
    """The cross-entropy plus any `penalty` as the loss, and the batch's accuracy."""
    loss = F.cross_entropy(logits, labels)
    accuracy = 100 * (logits.argmax(1) == labels).mean(dtype=torch.float32)
    return {"loss": loss if penalty is None else loss + penalty, "acc": accuracy}


class Method(nn.Module):
    """By default: cosine logits against the class features of `self.prompt`, trained with cross-entropy."""

    # Config groups under TRAINER and their defaults. The first group is `self.options`.
    keys: ClassVar[dict[str, dict[str, Any]]] = {"COOP": CONTEXT_KEYS}
    length_name, init_name = "N_CTX", "CTX_INIT"
    freezes_rest = False  # whether words of the initial phrase past the soft tokens stay in the prompt
    prompts_images = False  # if so, batches hold pixels, for `encode`; otherwise stored features
    conditional = False  # whether class features depend on the image
    loss_scale = 1.0  # for losses whose gradients would vanish in fp16
    # The pattern of a key that only this method's released checkpoints have; the higher rank wins.
    release_marker: ClassVar[tuple[str, int] | None] = None

    prompt: Prompt

    def __init__(self, clip: Backbone, cfg: CfgNode, classes: Sequence[str], layout: Layout, anchored: bool) -> None:
        super().__init__()
        self.clip, self.cfg, self.classes, self.layout = clip, cfg, list(classes), layout
        self.options = cfg.TRAINER[self.group()]
        self.anchors = cfg.TRAINER.ATPROMPT if anchored else None
        self.preprocess = Preprocess.of(cfg)
        # Saved and restored as they are: JSON values, and tensors whose shapes no setting foretells.
        self.notes: dict[str, Any] = {}
        self.extras: dict[str, Tensor] = {}
        self.build()

    @classmethod
    def group(cls) -> str:
        return next(iter(cls.keys))

    @classmethod
    def length_key(cls) -> str:
        return f"TRAINER.{cls.group()}.{cls.length_name}"

    @classmethod
    def init_key(cls) -> str:
        return f"TRAINER.{cls.group()}.{cls.init_name}"

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        options = cfg.TRAINER[cls.group()]
        length, position = options[cls.length_name], options.CLASS_TOKEN_POSITION
        if anchored:
            atp = cfg.TRAINER.ATPROMPT
            return attribute_layout(list(atp.ATTRIBUTES), atp.N_ATT, length, position, atp.PLACEMENT, atp.WORDS)
        words = options[cls.init_name].split()
        used = [n for n in range(len(words) + 1) if len(tokenize(" ".join(words[:n]))) == length]
        require(used or not words, f"{cls.init_key()} must start with whole words of {length} tokens in all.")
        return context_layout(length, position, " ".join(words[used[0] :]) if words else "")

    def build(self) -> None:
        """Create the trainable tensors, on the CPU."""
        self.prompt = self.make_prompt()

    def make_prompt(self, **how: Any) -> Prompt:
        drop = self.anchors.DROP if self.anchors else "none"
        return Prompt(self.clip, [self.layout], self.classes, self.options[self.init_name], drop=drop, **how)

    def attribute_count(self) -> int:
        return len({segment.block for segment in self.layout if isinstance(segment, Soft)}) - 1

    def rate_factor(self, parameter: str) -> float:
        """The multiple of the learning rate at which a parameter trains."""
        return 1.0

    def visual_prompts(self) -> Tensor:
        """For a method that `prompts_images`: the soft tokens (depth, M, width) of the image tower's blocks."""
        raise NotImplementedError

    def encode(self, pixels: Tensor) -> Tensor:
        """Un-normalised image features."""
        return self.clip.vit(pixels, self.visual_prompts()) if self.prompts_images else self.clip.image(pixels)

    def both_towers(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Prompted image features and the trained classes' features. On a GPU, neither fills it, so they overlap."""
        prompts = self.visual_prompts().clone()  # parameters are read on the main stream only
        return side_by_side(lambda: self.clip.vit(pixels, prompts), lambda: self.text(self.classes), self.clip.device)

    @torch.no_grad()
    def encode_views(self, views: Views) -> Tensor:
        return torch.cat([self.encode(batch.pixels(self.preprocess)) for batch in views.split(self.clip.batch)])

    def text(self, classes: Sequence[str]) -> Tensor:
        """Normalised class features."""
        return unit(self.prompt(classes))

    def logits(self, images: Tensor, text: Tensor) -> Tensor:
        """s·u·t, for un-normalised image features and normalised class features."""
        return self.clip.scale * unit(images) @ text.T

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars, of which "loss" is minimised. It is replayed as a CUDA graph, so it must not read values."""
        images = batch["images"]
        images, text = self.both_towers(images) if self.prompts_images else (images, self.text(self.classes))
        return classification(self.logits(images, text), batch["labels"])

    def scorer(self, classes: Sequence[str]) -> Scorer:
        """A function from image features to logits, with all that the images do not affect computed once."""
        weight, bias = self.class_weights(classes)
        return lambda images: F.linear(unit(images), weight, bias)

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Weight and bias that turn normalised image features into logits."""
        weight = self.clip.scale * self.text(classes)
        return weight, weight.new_zeros(len(weight))

    @classmethod
    def from_release(cls, release: "Release") -> dict[str, Tensor]:
        """Our tensors from the authors' checkpoint. Settings that it reveals go into `release.settings`."""
        return release.prompt(cls)

    @classmethod
    def release_rank(cls, keys: Sequence[str]) -> int:
        pattern, rank = vars(cls).get("release_marker") or ("(?!)", 0)
        return rank if any(re.match(pattern, key) for key in keys) else 0

    def load_tensors(self, tensors: dict[str, Tensor], source: object) -> None:
        """Unlike the releases, refuse a checkpoint that would leave any tensor at its random start."""
        own = self.state_dict()
        for name in sorted(own.keys() | tensors.keys()):
            wanted, found = (tuple(t[name].shape) if name in t else "absent" for t in (own, tensors))
            if wanted != found:
                raise UserError(f"{source} does not fit the model: {name} should be {wanted}, but is {found}.")
        self.load_state_dict(tensors)
