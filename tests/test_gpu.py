"""The fused kernels and the replayed step against the plain forms. Run with --gpu."""

import numpy as np
import open_clip
import plain
import pytest
import torch
from miniatures import picture, write_clip

from atprompt.backbones import ops
from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.backbones.sources import Preprocess
from atprompt.engine import step
from atprompt.images import views
from atprompt.images.augment import NAMES, augmented
from atprompt.images.crops import Crop
from atprompt.prompts.layout import attribute_layout
from atprompt.prompts.prompt import Prompt

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")]
CPU, HOW = torch.device("cpu"), Preprocess(224, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Widths that take every kernel, and that are no power of two."""
    vision = {"image_size": 224, "layers": 3, "width": 384, "patch_size": 16}
    return str(write_clip(tmp_path_factory.mktemp("wide"), vision=vision, text={"width": 384, "heads": 6}))


@pytest.fixture(params=["triton", "plain"])
def kernels(request, monkeypatch):
    assert ops.has_triton(pick_device())
    if request.param == "plain":
        for module in (ops, views):
            monkeypatch.setattr(module, "has_triton", lambda _: False)


@pytest.mark.parametrize("classes", [1, 7, 300])
def test_towers(wide, kernels, classes):
    names, results = list(open_clip.IMAGENET_CLASSNAMES[:classes]), []
    for device, precision in [(CPU, "fp32"), (pick_device(), "fp32"), (pick_device(), "fp16")]:
        clip = load_backbone(wide, device, precision)
        torch.manual_seed(0)
        prompt = Prompt(clip, [attribute_layout(["color", "technique"], 2, 2)], names, depth=2).to(device)
        shift, visual, pixels = (torch.randn(shape).to(device) for shape in [(2, 384), (2, 4, 384), (3, 3, 224, 224)])
        text, images = (
            prompt(names, 0.02 * shift),
            clip.image(pixels, Adaptation(inserted=Tokens(visual.requires_grad_()))),
        )
        gradients = torch.autograd.grad(text.sin().sum() + images.sin().sum(), [visual, *prompt.parameters()])
        with torch.no_grad():
            results.append(
                [
                    text,
                    images,
                    prompt(names),
                    clip.image(pixels),
                    clip.image(pixels, Adaptation(inserted=Tokens(visual))),
                    *gradients,
                ]
            )
    for exact, full, half in zip(*results):
        assert plain.gap(full, exact) < 1e-4
        assert plain.gap(half, exact) < 1e-2


def test_a_resnet(tmp_path):
    name = str(write_clip(tmp_path, vision={"image_size": 64, "layers": [1] * 4, "width": 16, "patch_size": None}))
    pixels = torch.randn(3, 3, 64, 64)
    for precision, tolerance in [("fp32", 1e-4), ("fp16", 1e-2)]:
        ours = load_backbone(name, pick_device(), precision).image(pixels.cuda())
        assert plain.gap(ours, plain.clip(name).encode_image(pixels)) < tolerance


@pytest.mark.parametrize("keep", [True, False])
def test_views_are_pils_bytes(tmp_path, kernels, keep):
    sizes = [(64, 64), (500, 375), (375, 500), (224, 224), (1, 1), (3, 200), (1300, 900), (2000, 1500)] * 3
    for index, size in enumerate(sizes):
        picture(index % 6, index, size).save(tmp_path / f"{index}.bmp")
    ours, pil = (views.ImageSet(sorted(tmp_path.iterdir()), device, keep=keep) for device in (pick_device(), CPU))
    for make in [lambda s: s.epoch(Crop(), 1, 0), lambda s: s.epoch(Crop(), 1, 1), lambda s: s.centred()]:
        assert torch.equal(ours.cut(make(ours), HOW).cpu(), pil.cut(make(pil), HOW))


def test_augmentations():
    kinds = np.array([kind for kind, name in enumerate(NAMES) if name != "noise"] * 2)
    images = [picture(kind % 6, kind, (90, 70)) for kind in kinds]
    seeds = np.arange(len(kinds), dtype=np.uint64)
    ours, theirs = (
        augmented(views.ImageSet(images, d).centred(), kinds, seeds).pixels(HOW) for d in (pick_device(), CPU)
    )
    assert max(map(plain.gap, ours, theirs)) < 1e-3


@pytest.mark.parametrize("name", ["ATPCoOp", "ATPMaPLe", "AAPL", "AttributeSearch"])
def test_the_graph_trains_as_the_cpu_does(build, tmp_path, monkeypatch, name):
    from atprompt.engine.declaration import TRAINERS

    settings = {f"TRAINER.{TRAINERS[name].method.group()}.PREC": "fp32", "OPTIM.MAX_EPOCH": 6}
    settings |= {"TRAINER.AAPL.AUGMENTATIONS": "bad"} if name == "AAPL" else {}  # noise differs between devices
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    moves = []
    for use_cuda in (True, False):
        trainer = build(name, **settings, USE_CUDA=use_cuda, OUTPUT_DIR=str(tmp_path / str(use_cuda)))
        start = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        trainer.train()
        moves.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - start)
    assert len(replays) == 6 * trainer.num_batches - step.EAGER_STEPS
    assert plain.gap(*moves) < 2e-3
