import json
import shutil

import fitted
import numpy as np
import onnxruntime
import plain
import pytest
import torch
from fitted import CLASSES, FOREIGN, IMAGES
from miniatures import pairs, small
from safetensors.torch import load_file

import atprompt
from atprompt.engine.configure import applicable

photos, model = fitted.photos, fitted.model  # fixtures


def test_exported_weights_work_with_plain_open_clip(cli, photos, mini, tmp_path):
    cli("fit", photos, "-o", model := tmp_path / "model", "--backbone", mini, "--trainer", "ATPKgCoOp", "--epochs", 1)
    cli("export", model, "-o", tmp_path / "w.safetensors")
    head, transform = load_file(tmp_path / "w.safetensors"), plain.open_clip.image_transform(32, is_train=False)
    features = plain.clip(mini).encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
    torch.testing.assert_close(
        features @ head["weight"].T + head["bias"], atprompt.load(model, "fp32").logits(IMAGES), atol=0.01, rtol=0
    )
    cli("export", model, "-o", tmp_path / "w.safetensors", fails="exists")


@pytest.mark.parametrize("classes", [CLASSES, ["lynx", "train", "=cmd", "puma"], ["lynx", "puma"]])
def test_a_ridge_head_exports_from_bytes_to_logits_and_unknown(cli, model, tmp_path, classes):
    cli("export", model, "-o", tmp_path / "w.safetensors", fails="ATPKgCoOp")
    cli("export", model, "-o", tmp_path / "m.onnx", "--classes", *classes)
    images = [image.resize((32, 32)) for image in [*IMAGES, FOREIGN]]
    logits, unknown = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rgb": np.stack(images)})
    classifier = atprompt.load(model, "fp32")
    torch.testing.assert_close(torch.from_numpy(logits), classifier.logits(images, classes), atol=0.01, rtol=0)
    assert unknown.tolist() == [each.unknown for each in classifier.predict(images, classes)]
    assert classes != CLASSES or (unknown[-1] and not unknown.all())


@pytest.mark.parametrize("resize", ["squash", "longest"])
def test_the_check_resizes_as_the_backbone_does(cli, photos, mini, teacher, tmp_path, resize):
    config = shutil.copytree(mini, tmp_path / "clip") / "open_clip_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"preprocess_cfg": {"resize_mode": resize}}))
    atprompt.fit(photos, backbone=config.parent, settings={"TRAINER.BLEND.TOWERS": [teacher]}, output=tmp_path / "m")
    cli("export", tmp_path / "m", "-o", tmp_path / "m.onnx")
    facts = onnxruntime.InferenceSession(tmp_path / "m.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(facts["resize"]) == resize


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
