"""A model for use without this package. Each file is checked against `predict` before it is written."""

import json
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import open_clip
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from atprompt.backbones.modules import published_model
from atprompt.backbones.sources import OPENAI
from atprompt.classifier.classifier import Classifier
from atprompt.console import say, silenced
from atprompt.engine.method import unit
from atprompt.errors import optional, require
from atprompt.files import write

TOLERANCE = 0.01  # in logits


def _probes(classifier: Classifier) -> tuple[list[Image.Image], Tensor]:
    """Generated images, and their pixels by open_clip's own transform."""
    rng, how = np.random.default_rng(0), classifier.model.preprocess
    images = [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize((320, 240)) for n in (3, 8, 40)]
    transform = open_clip.image_transform(
        how.size, is_train=False, mean=how.mean, std=how.std, interpolation=how.interpolation, resize_mode=how.resize
    )
    return images, torch.stack([transform(image) for image in images])


def _description(classifier: Classifier, names: list[str]) -> dict[str, str]:
    how, backbone = classifier.model.preprocess, classifier.model.clip.name
    facts = {"classes": names, "backbone": backbone, "image_size": how.size, "mean": how.mean, "std": how.std}
    facts |= {"interpolation": how.interpolation, "resize": how.resize}
    facts |= {"open_clip": [OPENAI[backbone], "openai"]} if backbone in OPENAI else {}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items()}


def _checked(classifier: Classifier, images: list[Image.Image], names: list[str], logits: Tensor) -> float:
    gap = float((logits - classifier.logits(images, names)).abs().max())
    require(gap <= TOLERANCE, f"The export's logits are {gap:.3g} away from predict's, so it was not written.")
    return gap


def _require_free(path: Path) -> None:
    require(not os.path.lexists(path), f"{path} exists. Choose another name, or remove it.")


@torch.no_grad()
def export_weights(classifier: Classifier, path: Path, classes: Sequence[str] | None = None) -> float:
    """Write `weight` and `bias`, for `normalised image features @ weight.T + bias`. Returns the gap to `predict`."""
    _require_free(path)
    model, names = classifier.model, classifier.distinct_names(classes)
    require(
        not model.prompts_images,
        f"{classifier.checkpoint.trainer} prompts the image tower, which plain open_clip does not. Export ONNX.",
    )
    weight, bias = model.class_weights(names)
    images, pixels = _probes(classifier)
    plain = published_model(model.clip.name)
    gap = _checked(classifier, images, names, unit(plain.encode_image(pixels)) @ weight.T + bias)
    write(
        path,
        safetensors.torch.save(
            {"weight": weight.contiguous(), "bias": bias.contiguous()}, _description(classifier, names)
        ),
    )
    return gap


class _Network(nn.Module):
    def __init__(self, classifier: Classifier, names: list[str]) -> None:
        super().__init__()
        self.model, self.score = classifier.model, classifier.scorer(names)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.score(self.model.encode(pixels))


def _traced(network: nn.Module, pixels: Tensor) -> Any:
    """The network as an ONNX program for any batch size, without the exporter's chatter."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    try:
        logger.setLevel(logging.ERROR)
        with silenced(), warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                network, (pixels,), input_names=["pixels"], output_names=["logits"], dynamic_shapes=shapes
            )
    finally:
        logger.setLevel(level)


@torch.no_grad()
def export_onnx(classifier: Classifier, path: Path, classes: Sequence[str] | None = None) -> float:
    """Write a network from normalised `pixels` (batch, 3, size, size) to `logits`. Returns the gap to `predict`.

    An ONNX file holds at most 2 GiB, so PyTorch puts weights of over 1.5 GiB into a second file, `path` + ".data".
    """
    _require_free(path)
    runtime, names = optional("onnxruntime", "onnx"), classifier.distinct_names(classes)
    optional("onnxscript", "onnx")
    require(
        not classifier.model.conditional,
        f"{classifier.checkpoint.trainer} writes new prompts for every image, so it cannot be exported. Use predict.",
    )
    images, pixels = _probes(classifier)
    program = _traced(_Network(classifier, names).eval(), pixels[:2])
    program.model.metadata_props.update(_description(classifier, names))

    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".", suffix=".partial") as staging:
        network = Path(staging, path.name)
        with silenced():
            program.save(network)
        session = runtime.InferenceSession(network, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {"pixels": pixels.numpy()})
        del session  # it maps the weights' file, which Windows then cannot move
        gap = _checked(classifier, images, names, torch.from_numpy(logits))

        weight_files = [file for file in network.parent.iterdir() if file != network]
        for file in [*weight_files, network]:
            _require_free(path.with_name(file.name))
        for file in [*weight_files, network]:
            file.rename(path.with_name(file.name))
    for file in weight_files:
        say(f"The weights are in {path.with_name(file.name)}. Keep it beside {path.name}, under that name.")
    return gap
