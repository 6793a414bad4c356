"""int8 for trained models on a CPU, against fp64 products and open_clip's modules."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plain
import pytest
import torch
from miniatures import NAMES, picture, write_classes, write_clip
from torch.nn import functional as F

import atprompt
from atprompt import UserError
from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.cpu_threads import map_on_threads
from atprompt.backbones.devices import Precision, has_int8
from atprompt.backbones.int8 import Int8Linear
from atprompt.backbones.layers import Affine
from atprompt.classifier.export import export_onnx
from atprompt.images.features import FrozenEncoder
from atprompt.images.views import ImageSet

CPU = torch.device("cpu")
needs_vnni = pytest.mark.skipif(not has_int8(), reason="needs VNNI")


@needs_vnni
@pytest.mark.parametrize("width", [128, 48])
@pytest.mark.parametrize(("normed", "activation"), [(True, ""), (True, "silu"), (True, "gelu"), (False, "")])
def test_the_product_is_close_to_the_exact_one(width, normed, activation):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, width) / 8, torch.randn(40), torch.randn(1, 9, width)
    function = {"": torch.clone, "silu": F.silu, "gelu": F.gelu}[activation]
    exact, given = function(F.linear(x.double(), weight.double(), bias.double())), x.clone()
    assert plain.gap(Int8Linear(Affine(weight, bias), torch.float32, normed)(x, activation), exact) < 0.015
    assert torch.equal(x, given)


@needs_vnni
def test_huge_channels_and_tokens_do_not_drown_the_others():
    torch.manual_seed(0)
    weight, x = torch.randn(40, 128), torch.randn(1, 9, 128)
    x[..., 5], weight[:, 5] = 50, 0  # rounded as it stands, this leaves an error of 11%
    x[0, 0] *= 1000
    x[0, 1] = 0
    ours = Int8Linear(Affine(weight, torch.zeros(40)), torch.float32, normed=False)(x)
    assert plain.gap(ours[0, 2:], x[0, 2:] @ weight.T) < 0.06
    assert not ours[0, 1].any()


@needs_vnni
@torch.no_grad()
def test_an_images_features_are_open_clips_whatever_its_batch(mini):
    torch.manual_seed(0)
    tower, pixels, prompts = load_backbone(mini, CPU, "int8").image, torch.randn(4, 3, 32, 32), torch.randn(2, 2, 64)
    pixels[0] *= 30
    adaptation = Adaptation(inserted=Tokens(prompts), read_inserted=True, read_pooled=(0, 1), read_plain=True)
    together, alone = tower.read(pixels, adaptation), tower.read(pixels[2:3], adaptation)
    assert plain.gap(together.features, plain.image(plain.clip(mini), pixels, prompts)) < 0.03
    assert plain.gap(together.plain, plain.clip(mini).encode_image(pixels)) < 0.03
    assert torch.equal(together.features[2:3], alone.features)
    assert torch.equal(together.inserted[2:3], alone.inserted)
    assert torch.equal(together.pooled[1][2:3], alone.pooled[1])


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("images", "each"), [(1, 4), (2, 2), (3, 1), (9, 1)])
@torch.no_grad()
def test_threads_are_shared_out_among_images_and_given_back(four_threads, images, each):
    def work(image):
        return int(image), torch.get_num_threads(), torch.is_grad_enabled()

    assert map_on_threads(work, torch.arange(images).split(1)) == [(image, each, False) for image in range(images)]
    with ThreadPoolExecutor() as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 4


@needs_vnni
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_features_do_not_depend_on_the_threads(mini, four_threads, mode):
    tower = load_backbone(mini, CPU, "int8").image
    prompts = Adaptation(inserted=Tokens(torch.randn(2, 2, 64, requires_grad=True)))
    with mode():
        pixels = torch.randn(5, 3, 32, 32)
        shared_out = tower(pixels, prompts)
        torch.set_num_threads(1)
        assert torch.equal(shared_out, tower(pixels, prompts))


@needs_vnni
def test_the_store_keeps_int8_features_apart(mini, tmp_path):
    picture(0, 77).save(tmp_path / "a.png")
    views = ImageSet([tmp_path / "a.png"], CPU).centred()
    usual, int8 = (load_backbone(mini, CPU, precision) for precision in ("fp16", "int8"))
    stored = FrozenEncoder(usual, usual.preprocess).by_image(views)
    encoder = FrozenEncoder(int8, int8.preprocess)
    assert torch.equal(encoder.by_image(views), encoder.fresh(views))
    assert not torch.equal(encoder.by_image(views), stored)


@needs_vnni
def test_gradients_and_library_towers_are_refused(mini, tmp_path):
    prompts = Tokens(torch.zeros(1, 2, 64, requires_grad=True))
    with pytest.raises(UserError, match="No gradient"):
        load_backbone(mini, CPU, "int8").image(torch.zeros(1, 3, 32, 32), Adaptation(inserted=prompts))
    resnet = write_clip(tmp_path, vision={"image_size": 32, "layers": [1] * 4, "width": 8, "patch_size": None})
    with pytest.raises(UserError, match="needs a plain ViT"):
        load_backbone(str(resnet), CPU, "int8")


def test_gpus_and_processors_without_vnni_are_refused(monkeypatch):
    with pytest.raises(UserError, match="only on a CPU"):
        Precision.named("int8", torch.device("cuda"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    with pytest.raises(UserError, match="VNNI"):
        Precision.named("int8", CPU)


@needs_vnni
def test_a_fitted_model_predicts_and_exports_in_int8(cli, mini, teacher, tmp_path):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    photos, model = write_classes(tmp_path / "photos", NAMES[:3], 4), tmp_path / "model"
    atprompt.fit(photos, backbone=mini, settings={"TRAINER.BLEND.TOWERS": [teacher]}, output=model)
    images = [picture(label, 50, (32, 32)) for label in range(3)]
    exact = atprompt.load(model, "fp32").logits(images)
    assert 0 < plain.gap(atprompt.load(model, "int8").logits(images), exact) < 0.05

    with pytest.raises(UserError, match="int8=True"):
        export_onnx(atprompt.load(model, "int8"), tmp_path / "m.onnx")
    cli("export", model, "-o", tmp_path / "w.safetensors", "--precision", "int8", fails="Export ONNX")
    cli("export", model, "-o", tmp_path / "m.onnx", "--precision", "int8")
    operators = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert operators.count("MatMulNBits") == 2 * (1 + 3 * 4)  # each tower's patches and blocks, and no head
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    together, alone = (session.run(["logits"], {"rgb": np.stack(batch)})[0] for batch in (images, images[1:2]))
    assert plain.gap(torch.from_numpy(together), exact) < 0.05
    np.testing.assert_allclose(together[1:2], alone, atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == atprompt.load(model).classes
