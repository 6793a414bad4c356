"""A published model on one device: an image tower, usually a text tower, and what turns their cosines into logits."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from atprompt.backbones import designs, modules, ops, sources, vision, weights
from atprompt.backbones.devices import Precision
from atprompt.backbones.text import TextTransformer
from atprompt.backbones.tokenizers import Tokenizer, tokenizer_of
from atprompt.backbones.towers import ImageTower, TextTower
from atprompt.backbones.transformer import OPEN_CLIP_NAMES, Design, under
from atprompt.errors import UserError, require

VOCABULARY = "token_embedding.weight"


class Backbone:
    """Not a module, so that a method can hold it without training or saving it. Its towers are modules.

    Attributes:
        image: The image tower.
        text: The text tower, built when it is first asked for. An image-only backbone refuses that, and says why.
        scale, bias: A logit is `scale * cosine + bias`.
        preprocess: What the image tower was trained with.
        fingerprint: Of the weights, wherever they came from.
        batch: Images a call. It is fixed, because the last bits of a feature depend on its batch.
    """

    def __init__(self, name: str, device: torch.device, precision: Precision) -> None:
        self.name, self.device, self.precision = name, device, precision
        self.source = sources.locate(name)
        self.preprocess, self.has_text = self.source.preprocess, not self.source.is_timm
        self.batch = 256 if device.type == "cuda" else 8
        image_design, text_design = self._designs()
        require(
            image_design or precision.image != torch.int8,
            f"int8 needs a plain ViT, such as ViT-B/16 or SigLIP2-B/16, and {name} is none. Use fp16.",
        )

        with ThreadPoolExecutor() as pool:  # none of these holds the interpreter's lock for long
            warmed = pool.submit(ops.warm_up, device) if device.type == "cuda" else None
            is_fused = image_design and (text_design or not self.has_text)
            read_at = time.time()
            model = None if is_fused else modules.published_model(name)
            state = weights.read(name) if model is None else model.state_dict()
            fingerprint = pool.submit(weights.fingerprint, name, state, read_at)
            with self._fitting():
                self.image = self._image_tower(image_design, state, model)
                self._text_parts = (text_design, state, model)
                self.scale = float(state["logit_scale"].float().exp()) if self.has_text else 1.0
                if self.has_text and self.features != self.source.features:
                    raise KeyError("its features have another size")
        self.bias = float(state.get("logit_bias", 0))
        self.fingerprint = fingerprint.result()
        if precision.trained_image != precision.image and isinstance(self.image, vision.VisionTransformer):
            self.image.for_training = cache(partial(_trained_image_tower, name, device, precision, self.fingerprint))
        if warmed:
            warmed.result()

    def __repr__(self) -> str:
        return f"Backbone({self.name} on {self.device})\n{self.image}" + (f"\n{self.text}" if self.has_text else "")

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise UserError(
                f"The weights of {self.name} do not fit its architecture ({error.args[0]}). "
                "Name the architecture that they were trained as."
            ) from error

    @cached_property
    def text(self) -> TextTower:
        with self._fitting(), torch.inference_mode(False):
            tower = self._text_tower(*self._text_parts)
        del self._text_parts  # and with it the weights that no tower uses
        return tower

    @property
    def tokenizer(self) -> Tokenizer:
        return tokenizer_of(self.name)

    @property
    def features(self) -> int:
        return self.image.features

    def _designs(self) -> tuple[Design | None, Design | None]:
        config = self.source.config
        if self.source.is_timm:
            return designs.timm_design(config["architecture"], config.get("model_args", {})), None
        return designs.image_design(config), designs.text_design(config)

    def _on_device(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(self.device).float() for name, tensor in state.items()}

    def _image_tower(self, design: Design | None, state: dict[str, Tensor], model: Any) -> ImageTower:
        size, dtype = self.preprocess.size, self.precision.image
        if design is None:
            is_resnet = self.has_text and designs.is_resnet(self.source.config)
            why = f"{self.name} is a ResNet, which has no tokens" if is_resnet else f"{self.name}'s is not a plain ViT"
            visual = model.visual if self.has_text else model
            features = self.source.features if self.has_text else getattr(model, "head_hidden_size", model.num_features)
            return modules.LibraryImageTower(visual.to(self.device), features, dtype, why)
        if design.names == OPEN_CLIP_NAMES:
            return vision.from_open_clip(self._on_device(under(state, "visual.")), design, size, dtype)
        own = under(state, "visual.trunk.") if self.has_text else state
        return vision.from_timm(self._on_device(own), design, size, dtype)

    def _text_tower(self, design: Design | None, state: dict[str, Tensor], model: Any) -> TextTower:
        tokenizer, dtype = tokenizer_of(self.name), self.precision.text
        if design is None:
            return modules.LibraryTextTower(model, self.source.features, tokenizer, self.device, dtype)
        own = under(state, "text.") or {
            name: tensor for name, tensor in state.items() if not name.startswith("visual.")
        }
        vocabulary = own.pop(VOCABULARY)
        config = self.source.text_config
        causal, reads_last = not config.get("no_causal_mask"), config.get("pool_type") == "last"
        return TextTransformer(self._on_device(own), vocabulary, design, tokenizer, dtype, causal, reads_last)


def _trained_image_tower(name: str, device: torch.device, precision: Precision, fingerprint: str) -> ImageTower:
    """A second copy, loaded only for a method that trains through it. Only its forward pass is more precise."""
    twin = Backbone(name, device, Precision(image=precision.trained_image))
    require(twin.fingerprint == fingerprint, f"The weights of {name} changed while in use. Start again.")
    assert isinstance(twin.image, vision.VisionTransformer)
    twin.image.transformer.round_gradients(precision.image)
    return twin.image


def load_backbone(name: str, device: torch.device, precision: str | Precision = "fp16") -> Backbone:
    """The backbone `name`, in any form that `--backbone` takes. The last few are kept, so a sweep loads each once."""
    if isinstance(precision, str):
        precision = Precision.named(precision, device)
    return _load(sources.absolute(name), device, precision)


_load = lru_cache(maxsize=3)(Backbone)
