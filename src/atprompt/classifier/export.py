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

from atprompt.backbones import onnx_int8
from atprompt.backbones.modules import published_model
from atprompt.backbones.sources import OPENAI
from atprompt.classifier.classifier import Classifier
from atprompt.console import say, silenced
from atprompt.engine.method import unit
from atprompt.errors import optional, require
from atprompt.files import write
from atprompt.images.views import moments
from atprompt.trainers.blend import RidgeHead

TOLERANCE = 0.01  # in logits
INT8_TOLERANCE = 2.0  # rounding moves the default model's logits by about 0.5


def _probes() -> list[Image.Image]:
    """Generated images, wide and tall, so that a wrong way of resizing would show."""
    rng, sizes = np.random.default_rng(0), {3: (320, 240), 8: (240, 320), 40: (320, 240)}
    return [Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n, size in sizes.items()]


def _pixels(classifier: Classifier, images: list[Image.Image], as_bytes: bool = False) -> Tensor:
    """By the transform of the backbone's own library: normalised (n, 3, size, size), or bytes (n, size, size, 3)."""
    how = classifier.model.preprocess
    mean, std = ((0.0,) * 3, (1 / 255,) * 3) if as_bytes else (how.mean, how.std)
    shared: dict[str, Any] = {"mean": mean, "std": std, "interpolation": how.interpolation}
    if classifier.model.clip.has_text:
        transform = open_clip.image_transform(how.size, is_train=False, resize_mode=how.resize, **shared)
    else:
        from timm.data import create_transform

        mode = {"shortest": "center", "squash": "squash", "longest": "border"}[how.resize]
        transform = create_transform(how.size, crop_pct=how.kept_share, crop_mode=mode, **shared)
    pixels = torch.stack([transform(image) for image in images])
    return pixels.round().byte().permute(0, 2, 3, 1).contiguous() if as_bytes else pixels


def _description(classifier: Classifier, names: list[str]) -> dict[str, str]:
    how, backbone = classifier.model.preprocess, classifier.model.clip.name
    facts = {"classes": names, "backbone": backbone, "image_size": how.size, "mean": how.mean, "std": how.std}
    facts |= {"interpolation": how.interpolation, "resize": how.resize, "kept_share": how.kept_share}
    facts |= {"pixel_range": classifier.checkpoint.pixel_range} if classifier.checkpoint.pixel_range else {}
    facts |= {"open_clip": [OPENAI[backbone], "openai"]} if backbone in OPENAI else {}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items()}


def _checked(
    classifier: Classifier, images: list[Image.Image], names: list[str], logits: Tensor, tolerance: float = TOLERANCE
) -> float:
    gap = float((logits - classifier.logits(images, names)).abs().max())
    require(gap <= tolerance, f"The export's logits are {gap:.3g} away from predict's, so it was not written.")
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
    images = _probes()
    features = published_model(model.clip.name).encode_image(_pixels(classifier, images))
    gap = _checked(classifier, images, names, unit(features) @ weight.T + bias)
    write(
        path,
        safetensors.torch.save(
            {"weight": weight.contiguous(), "bias": bias.contiguous()}, _description(classifier, names)
        ),
    )
    return gap


class _Network(nn.Module):
    """From normalised pixels to logits."""

    input, outputs, takes_bytes = "pixels", ["logits"], False

    def __init__(self, classifier: Classifier, names: list[str]) -> None:
        super().__init__()
        self.model, self.score = classifier.model, classifier.scorer(names)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.score(self.model.encode(pixels))


class _WholeNetwork(_Network):
    """From bytes of RGB pixels to logits, and to whether each image is unknown."""

    input, outputs, takes_bytes = "rgb", ["logits", "unknown"], True

    def __init__(self, classifier: Classifier, names: list[str]) -> None:
        super().__init__(classifier, names)
        self.mean, self.std = moments(self.model.preprocess, self.model.clip.device)
        self.is_trained = classifier.trained_mask(names)

    def forward(self, rgb: Tensor) -> Any:
        rows = self.model.encode((rgb.permute(0, 3, 1, 2).float() / 255 - self.mean) / self.std)
        logits = self.score(rows)
        return logits, self.model.unknown(rows) & self.is_trained[logits.argmax(1)]


def _network(classifier: Classifier, names: list[str]) -> _Network:
    has_ridge_head = isinstance(classifier.model, RidgeHead) and classifier.model.fitted_head()
    return (_WholeNetwork if has_ridge_head else _Network)(classifier, names).eval()


def _traced(network: _Network, pixels: Tensor) -> Any:
    """The network as an ONNX program for any batch size, without the exporter's chatter."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with silenced(), warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(
                network, (pixels,), input_names=[network.input], output_names=network.outputs, dynamic_shapes=shapes
            )
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


def _outputs(runtime: Any, network: Path, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The session ends here: it maps the weights' file, which Windows then cannot move."""
    return runtime.InferenceSession(network, providers=["CPUExecutionProvider"]).run(None, inputs)


@torch.no_grad()
def export_onnx(classifier: Classifier, path: Path, classes: Sequence[str] | None = None, int8: bool = False) -> float:
    """Write the model as a network for any batch size, and return the gap between its logits and `predict`'s.

    With a ridge head, it takes the bytes `rgb` (batch, size, size, 3) and gives `logits` and `unknown`. Other models
    take normalised `pixels` (batch, 3, size, size) and give `logits`.

    An ONNX file holds at most 2 GiB, so PyTorch puts weights of over 1.5 GiB into a second file, `path` + ".data".
    With `int8`, the network is checked as usual, and then its towers are quantised.
    """
    _require_free(path)
    runtime, names = optional("onnxruntime", "onnx"), classifier.distinct_names(classes)
    optional("onnxscript", "onnx")
    require(
        not classifier.model.conditional,
        f"{classifier.checkpoint.trainer} writes new prompts for every image, so it cannot be exported. Use predict.",
    )
    require(classifier.model.clip.precision.image != torch.int8, "Load the model in fp32, and export with int8=True.")
    images, module = _probes(), _network(classifier, names)
    pixels = _pixels(classifier, images, module.takes_bytes)
    program = _traced(module, pixels[:2])
    program.model.metadata_props.update(_description(classifier, names))

    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".", suffix=".partial") as staging:
        network = Path(staging, path.name)
        with silenced():
            program.save(network)
        logits, *unknown = _outputs(runtime, network, {module.input: pixels.numpy()})
        gap = _checked(classifier, images, names, torch.from_numpy(logits))
        if unknown:
            expected = [prediction.unknown for prediction in classifier.stream(images, names)]
            require(unknown[0].tolist() == expected, "The export's `unknown` is not predict's, so it was not written.")
        if int8:
            exact, network = network, Path(staging, f"{path.name}.int8", path.name)
            network.parent.mkdir()
            onnx_int8.quantise(exact, network)
            logits, *_ = _outputs(runtime, network, {module.input: pixels.numpy()})
            gap = _checked(classifier, images, names, torch.from_numpy(logits), INT8_TOLERANCE)

        weight_files = [file for file in network.parent.iterdir() if file != network]
        for file in [*weight_files, network]:
            _require_free(path.with_name(file.name))
        for file in [*weight_files, network]:
            file.rename(path.with_name(file.name))
    for file in weight_files:
        say(f"The weights are in {path.with_name(file.name)}. Keep it beside {path.name}, under that name.")
    return gap
