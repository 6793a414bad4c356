"""What a method is: a module that turns a batch into named losses, and images into logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from yacs.config import CfgNode

from atprompt.backbones.adaptation import FROZEN, Adaptation, Tokens
from atprompt.backbones.backbone import Backbone
from atprompt.backbones.devices import PRECISIONS
from atprompt.backbones.sources import Preprocess
from atprompt.backbones.tokenizers import tokenizer_of
from atprompt.config.options import Option
from atprompt.config.tree import AUTO
from atprompt.engine.step import Batch, side_by_side
from atprompt.errors import UserError, require
from atprompt.images.features import FrozenEncoder
from atprompt.images.loaded import Loaded
from atprompt.images.views import Views
from atprompt.prompts.layout import POSITIONS, Layout, Soft, Token, attribute_layout, context_layout, describe
from atprompt.prompts.names import template_features
from atprompt.prompts.prompt import Prompt
from atprompt.runs.state import State

Scorer = Callable[[Tensor], Tensor]

PRECISION_KEYS = {"PREC": Option("fp16", "fp16 is what suits the device, and int8 cannot train", PRECISIONS)}
CONTEXT_KEYS = {
    "N_CTX": Option(-1, "soft tokens before the class name", above=0),
    "CTX_INIT": Option(AUTO, "a phrase that they start from; empty for a random start"),
    "CLASS_TOKEN_POSITION": Option(AUTO, "where the class name stands among them", POSITIONS),
    **PRECISION_KEYS,
}


def unit(x: Tensor) -> Tensor:
    """Each vector along the last dimension, scaled to length 1."""
    return x / torch.linalg.vector_norm(x, dim=-1, keepdim=True)


def classification(logits: Tensor, labels: Tensor, penalty: Tensor | None = None) -> dict[str, Tensor]:
    """The cross-entropy plus any `penalty` as the loss, and the batch's accuracy."""
    loss = F.cross_entropy(logits, labels)
    accuracy = 100 * (logits.argmax(1) == labels).mean(dtype=torch.float32)
    return {"loss": loss if penalty is None else loss + penalty, "acc": accuracy}


def preprocess_of(cfg: CfgNode, clip: Backbone) -> Preprocess:
    """The backbone's own preprocessing, with the config's filter and normalisation."""
    normalised = "normalize" in cfg.INPUT.TRANSFORMS
    mean, std = (cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD) if normalised else ((0.0,) * 3, (1.0,) * 3)
    return replace(clip.preprocess, mean=tuple(mean), std=tuple(std), interpolation=cfg.INPUT.INTERPOLATION)


class Method(nn.Module):
    """By default: cosine logits against the class features of `self.prompt`, trained with cross-entropy.

    Attributes:
        keys: Config groups under TRAINER, each with its options by name. An option is an `Option` or a bare default.
        options: The first of those groups, with this run's values.
        clip: The frozen backbone.
        classes: The names that it is trained on.
        state: What it knows besides its parameters and buffers: an instance of `state_type`, or None.
    """

    keys: ClassVar[dict[str, dict[str, Any]]] = {"COOP": CONTEXT_KEYS}
    length_name, init_name = "N_CTX", "CTX_INIT"  # the options that size and start the class soft tokens
    freezes_rest = False  # whether words of the initial phrase past the soft tokens stay in the prompt
    prompts_images = False  # whether it adapts the image tower. If so, batches hold pixels; otherwise stored features.
    conditional = False  # whether class features depend on the image. If so, no class's logit may depend on the others.
    told_half = False  # whether it scores base and novel classes by different rules, so that tables mark its rows
    loss_scale = 128.0  # what the loss is first multiplied by in fp16, where small gradients would vanish
    state_type: ClassVar[type[State] | None] = None

    prompt: Prompt

    def __init__(self, clip: Backbone, cfg: CfgNode, classes: Sequence[str], layout: Layout, anchored: bool) -> None:
        super().__init__()
        self.clip, self.cfg, self.classes, self.layout = clip, cfg, list(classes), layout
        self.options = cfg.TRAINER[self.group()]
        self.anchors = cfg.TRAINER.ATPROMPT if anchored else None
        self.preprocess = preprocess_of(cfg, clip)
        self.frozen = FrozenEncoder(clip, self.preprocess)
        self.state: Any = None
        self.build()

    # Its keys

    @classmethod
    def group(cls) -> str:
        return next(iter(cls.keys))

    @classmethod
    def key(cls, name: str) -> str:
        """The full config key of one of `options`."""
        return f"TRAINER.{cls.group()}.{name}"

    @classmethod
    def prompt_keys(cls) -> dict[str, str]:
        """The full keys of the class soft tokens' `length`, `init` and `position`, by those short names."""
        names = {"length": cls.length_name, "init": cls.init_name, "position": "CLASS_TOKEN_POSITION"}
        return {short: cls.key(name) for short, name in names.items()}

    # Building

    @classmethod
    def make_layout(cls, cfg: CfgNode, anchored: bool) -> Layout:
        """The prompt that the settings ask for: ATPrompt's if `anchored`, and otherwise CoOp's."""
        options, tokenizer = cfg.TRAINER[cls.group()], tokenizer_of(cfg.MODEL.BACKBONE.NAME)
        length, position = options[cls.length_name], options.CLASS_TOKEN_POSITION
        if anchored:
            atp = cfg.TRAINER.ATPROMPT
            return attribute_layout(
                list(atp.ATTRIBUTES), atp.N_ATT, length, position, atp.PLACEMENT, atp.WORDS, tokenizer
            )
        words = options[cls.init_name].split()
        if not words:
            return context_layout(length, position)
        learned = [n for n in range(len(words) + 1) if len(tokenizer(" ".join(words[:n]), opens=True)) == length]
        require(learned, f"{cls.key(cls.init_name)} must start with whole words of {length} tokens in all.")
        return context_layout(length, position, " ".join(words[learned[0] :]))

    def build(self) -> None:
        """Create the trainable tensors, on the CPU. The random generator is seeded."""
        self.prompt = self.make_prompt()

    def make_prompt(self, **how: Any) -> Prompt:
        """The soft tokens of `self.layout`. `how` are further arguments of `Prompt`, such as `depth`."""
        drop = self.anchors.DROP if self.anchors else "none"
        return Prompt(self.clip, [self.layout], self.classes, self.options.get(self.init_name, ""), drop=drop, **how)

    def attribute_count(self) -> int:
        return len({segment.block for segment in self.layout if isinstance(segment, Soft)}) - 1

    def describe_prompt(self) -> str:
        bare = any(isinstance(segment, Token) for segment in self.layout)  # only these need the tokenizer loaded
        return describe(self.layout, self.clip.tokenizer if bare else None) or "none"

    def rate_factor(self, parameter: str) -> float:
        """The multiple of the learning rate at which the parameter of this name trains."""
        return 1.0

    def load_tensors(self, tensors: dict[str, Tensor], source: object) -> None:
        """Unlike the releases, refuse a checkpoint that would leave any tensor at its random start."""
        own = self.state_dict()
        for name in sorted(own.keys() | tensors.keys()):
            wanted = tuple(own[name].shape) if name in own else "absent"
            found = tuple(tensors[name].shape) if name in tensors else "absent"
            if wanted != found:
                raise UserError(f"{source} does not fit the model: {name} should be {wanted}, but is {found}.")
        self.load_state_dict(tensors)

    # Images

    def visual_prompts(self) -> Tensor:
        """For a method that `prompts_images`: the soft tokens (depth, M, width) of the image tower's first blocks."""
        raise NotImplementedError

    def image_adaptation(self) -> Adaptation:
        """What the method does to the image tower. By default, that is its `visual_prompts`, if it has any."""
        return Adaptation(inserted=Tokens(self.visual_prompts())) if self.prompts_images else FROZEN

    def encode(self, pixels: Tensor) -> Tensor:
        """What `scorer` takes, a row for each image: by default the un-normalised features of normalised `pixels`."""
        return self.clip.image(pixels, self.image_adaptation())

    @torch.no_grad()
    def encode_views(self, views: Views | Loaded, store: bool = True) -> Tensor:
        """`encode` of the views. With `store`, a frozen tower's features come from the feature store, and go there."""
        if store and not self.prompts_images:
            return self.frozen.by_batch(views)
        return torch.cat([self.encode(batch.pixels(self.preprocess)) for batch in views.split(self.clip.batch)])

    def plain_features(self, images: Tensor) -> Tensor | None:
        """The unadapted backbone's features, if `encode`'s result holds them."""
        return None if self.prompts_images else images

    def embedding(self, images: Tensor) -> Tensor:
        """`encode`'s rows as unit vectors, whose dot products say how alike the images are."""
        return unit(images.flatten(1))

    def both_towers(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Adapted image features and the trained classes' features. On a GPU, neither fills it, so they overlap."""
        adaptation = self.image_adaptation().copied()  # parameters are read on the main stream only
        return side_by_side(
            lambda: self.clip.image(pixels, adaptation), lambda: self.text(self.classes), self.clip.device
        )

    # Training and inference

    def text(self, classes: Sequence[str]) -> Tensor:
        """Normalised class features (classes, features), for any names."""
        return unit(self.prompt(classes))

    def zero_shot_text(self, classes: Sequence[str]) -> Tensor:
        """The frozen tower's normalised features of the dataset's template."""
        return unit(template_features(self.clip, self.cfg.DATASET.TEMPLATE, classes))

    def logits(self, images: Tensor, text: Tensor) -> Tensor:
        """s·u·t + b, for un-normalised image features and normalised class features."""
        logits = self.clip.scale * unit(images) @ text.T
        return logits + self.clip.bias if self.clip.bias else logits

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Named scalars, of which "loss" is minimised.

        Under a `replayable` trainer, it must not read a tensor's value, nor a Python value that changes.

        Args:
            batch: What the trainer's `inputs` gave: by default `images` (features, or pixels) and `labels`.
        """
        if self.prompts_images:
            images, text = self.both_towers(batch["images"])
        else:
            images, text = batch["images"], self.text(self.classes)
        return classification(self.logits(images, text), batch["labels"])

    def scorer(self, classes: Sequence[str]) -> Scorer:
        """A function from `encode`'s rows to logits (images, classes), with all that no image affects computed once."""
        weight, bias = self.class_weights(classes)
        return lambda images: F.linear(unit(images), weight, bias)

    def class_weights(self, classes: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Weight (classes, features) and bias (classes,) that turn normalised image features into logits."""
        weight = self.clip.scale * self.text(classes)
        return weight, weight.new_full((len(weight),), self.clip.bias)

    def unknown(self, images: Tensor) -> Tensor:
        """For each of `encode`'s rows, whether it lies far from all training images. By default, none does."""
        return torch.zeros(images.shape[0], dtype=torch.bool, device=images.device)
