"""Towers on open_clip's and timm's own modules, for every architecture that the fused ones do not compute."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from atprompt.backbones import designs, hub, torchscript, weights
from atprompt.backbones.adaptation import FROZEN, Adaptation, Reading
from atprompt.backbones.packing import Packing, unpacked
from atprompt.backbones.sources import locate
from atprompt.backbones.text import ChunkedSentences, Sheet
from atprompt.backbones.tokenizers import PROBE, Tokenizer
from atprompt.backbones.towers import ImageTower, Sentences, TextTower
from atprompt.errors import optional, require


def published_model(name: str) -> Any:
    """The backbone as its library builds it: frozen, in fp32, on the CPU."""
    source = locate(name)
    with torch.random.fork_rng(devices=[]):  # building draws a random start
        if source.is_timm:
            model = _timm_model(name)
        elif designs.is_openai_design(source.config):
            model = _openai_model(name)
        else:
            model = _open_clip_model(name)
    return model.float().eval().requires_grad_(False)


def _openai_model(name: str) -> Any:
    """Around the stored tensors, for images alone. No random model is made on the way."""
    model, state = torchscript.skeleton(locate(name).config), weights.read(name)
    require(
        torchscript.shapes(state) == torchscript.shapes(model.state_dict()),
        f"The weights of {name} do not fit its architecture.",
    )
    model.load_state_dict(state, assign=True)
    return model


def _open_clip_model(name: str) -> Any:
    import open_clip

    source = locate(name)
    text = dict(source.text_config)
    if "hf_model_name" in text:
        optional("transformers", "hf")
        folder = hub.descriptions(text["hf_model_name"])
        hub.refuse_remote_code(folder)
        text |= {"hf_model_name": str(folder), "hf_model_pretrained": False}
    file = weights.file_of(name)
    with weights.named_errors(name), _without_logging():  # open_clip warns that the model starts at random
        model = open_clip.create_model(
            source.architecture or f"local-dir:{source.folder}",
            load_weights=False,
            pretrained_text=False,
            quick_gelu=source.config.get("quick_gelu", False),
            **{source.text_key: text},
        )
        open_clip.load_checkpoint(model, str(file))
    return model


def _timm_model(name: str) -> Any:
    import timm

    source = locate(name)
    described = source.config["pretrained_cfg"] | {"file": str(weights.file_of(name))}
    arguments = source.config.get("model_args", {}) | {"num_classes": 0}
    if described.get("fixed_input_size"):
        arguments["img_size"] = source.preprocess.size
    with weights.named_errors(name):
        return timm.create_model(source.config["architecture"], pretrained=True, pretrained_cfg=described, **arguments)


@contextmanager
def _without_logging() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    reduced = dtype != torch.float32
    return torch.autocast(device.type, dtype if reduced else None, enabled=reduced)


class LibraryImageTower(ImageTower):
    depth = 0
    replayable = False

    def __init__(self, visual: nn.Module, features: int, dtype: torch.dtype, why_fixed: str) -> None:
        super().__init__()
        self.visual = visual.to(memory_format=torch.channels_last)
        self.features, self.dtype, self.why_fixed = features, dtype, why_fixed

    def read(self, pixels: Tensor, adaptation: Adaptation = FROZEN) -> Reading:
        self.check(adaptation)
        tf32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=self.dtype != torch.float32)
        with _autocast(pixels.device, self.dtype), tf32:
            output = self.visual(pixels.contiguous(memory_format=torch.channels_last))
        features = _pooled(output).float()
        return Reading(features, plain=features if adaptation.read_plain else None)


def _pooled(output: Any) -> Tensor:
    """The towers of captioning models give their tokens too."""
    if isinstance(output, dict):
        return output["pooled"]
    return output[0] if isinstance(output, tuple) else output


class LibraryTextTower(TextTower):
    """Soft tokens go in where the tower looks up its embeddings, so any tower takes them."""

    depth = 0
    why_fixed = "this one runs on its library's own modules, which take soft tokens only at the input"
    replayable = False

    def __init__(
        self, model: Any, features: int, tokenizer: Tokenizer, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.features, self.tokenizer, self.device, self.dtype = features, tokenizer, device, dtype
        del model.visual  # the image tower has it, or has made its own from it
        self.model = model.to(device)
        text = getattr(model, "text", model)  # the plain CLIP class has its text layers at the top
        has_own = hasattr(text, "token_embedding")
        self.lookup = text.token_embedding if has_own else text.transformer.get_input_embeddings()
        self.width = self.lookup.embedding_dim

    @torch.no_grad()
    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.lookup(torch.as_tensor(np.asarray(tokens, np.int64), device=self.device)).float().cpu()

    def prepare(
        self, sequences: Sequence[tuple[int, ...]], deep_rows: Sequence[int] = (), inserted: int = 0
    ) -> Sentences:
        packing = unpacked([self.tokenizer.padded(sequence) for sequence in sequences], [0] * len(sequences))
        return ChunkedSentences(self, packing, 24, lambda rows: _LibrarySheet(self, packing, rows))

    def encode_with(self, rows: Tensor, slots: Tensor, soft: Tensor) -> Tensor:
        """Features of token `rows`, repeated for each set of `soft` (sets, slots, width), which fills those `slots`."""

        def put_in(module: nn.Module, inputs: Any, embedded: Tensor) -> Tensor:
            by_set = embedded.reshape(len(soft), -1, self.width)
            return by_set.index_copy(1, slots, soft.to(embedded.dtype)).view_as(embedded)

        with self.lookup.register_forward_hook(put_in), _autocast(self.device, self.dtype):
            features = self.model.encode_text(rows.repeat(len(soft), 1), normalize=False)
        return features.float().view(len(soft), len(rows), -1)


class _LibrarySheet(Sheet):
    def __init__(self, tower: LibraryTextTower, packing: Packing, rows: slice) -> None:
        super().__init__(packing, rows, tower.device)
        self.tower = tower
        stand_in = tower.tokenizer(PROBE)[0]  # an ordinary word, so that masks and pooling treat the slot as one
        self.rows = self.on_device(np.where(self.tokens < 0, stand_in, self.tokens).reshape(self.shape))

    def __call__(self, table: Tensor, adaptation: Adaptation) -> Tensor:
        return self.tower.encode_with(self.rows, self.soft_slots, table.index_select(1, self.soft_rows))
