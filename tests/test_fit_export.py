import fitted
import plain
import pytest
import torch
from fitted import IMAGES
from miniatures import pairs, small
from safetensors.torch import load_file

import atprompt
from atprompt.engine.configure import applicable

photos, model = fitted.photos, fitted.model  # fixtures


def test_exported_weights_work_with_plain_open_clip(cli, model, mini, tmp_path):
    cli("export", model, "-o", tmp_path / "w.safetensors")
    head, transform = load_file(tmp_path / "w.safetensors"), plain.open_clip.image_transform(32, is_train=False)
    features = plain.clip(mini).encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
    torch.testing.assert_close(
        features @ head["weight"].T + head["bias"], atprompt.load(model, "fp32").logits(IMAGES), atol=0.01, rtol=0
    )
    cli("export", model, "-o", tmp_path / "w.safetensors", fails="exists")
    cli("export", model, "-o", tmp_path / "x.safetensors", "--classes", "lynx", "train", fails="not linear")
    cli("export", model, "-o", tmp_path / "x.onnx", "--classes", "lynx", "train", "=cmd")


@pytest.mark.parametrize(
    ("trainer", "why", "onnx"),
    [("ATPMaPLe", "image tower", True), ("DePT", "un-normalised", True), ("CoCoOp", "every image", False)],
)
def test_what_has_no_class_weights(cli, photos, mini, teacher, tmp_path, trainer, why, onnx):
    cli(
        "fit",
        photos,
        "-o",
        tmp_path,
        "--backbone",
        mini,
        "--trainer",
        trainer,
        "--epochs",
        1,
        *pairs(applicable(trainer, small(teacher))),
    )
    cli("export", tmp_path, "-o", tmp_path / "w.safetensors", fails=why)
    cli("export", tmp_path, "-o", tmp_path / "m.onnx", fails=None if onnx else why)
    assert (tmp_path / "m.onnx").exists() == onnx and not (tmp_path / "w.safetensors").exists()
