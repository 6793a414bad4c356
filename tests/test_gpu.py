"""The CUDA paths against the CPU's. Run with --gpu, and where there is none also with --simulated."""

import itertools

import fitted
import numpy as np
import open_clip
import plain
import pytest
import torch
from miniatures import picture, write_clip
from torch.nn.utils import parameters_to_vector

import atprompt
from atprompt.backbones import ops
from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import pick_device
from atprompt.backbones.sources import Preprocess
from atprompt.classifier import plan
from atprompt.engine.configure import applicable
from atprompt.engine.declaration import TRAINERS
from atprompt.engine.step import EAGER_STEPS
from atprompt.images import views
from atprompt.images.augment import NAMES, augmented
from atprompt.images.crops import Crop
from atprompt.prompts.layout import attribute_layout
from atprompt.prompts.prompt import Prompt

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and --gpu")]
CPU, HOW = torch.device("cpu"), Preprocess(224, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
LEARNERS = [trainer.__name__ for trainer in TRAINERS if trainer.has_optimizer()]
SMALL = 1e-5
NO_DRAWS = {"TRAINER.AAPL.AUGMENTATIONS": "bad", "TRAINER.CLIPLORA.DROPOUT": 0.0}  # each device draws its own noise


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Widths that take every kernel, and that are no power of two."""
    vision = {"image_size": 224, "layers": 3, "width": 384, "patch_size": 16}
    return str(write_clip(tmp_path_factory.mktemp("wide"), vision=vision, text={"width": 384, "heads": 6}))


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    """With the logit scale of a trained CLIP."""
    return str(write_clip(tmp_path_factory.mktemp("sharp"), scale=100))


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


@pytest.mark.parametrize("name", LEARNERS)
def test_the_graph_trains_as_the_cpu_does(build, sharp, tmp_path, monkeypatch, name):
    settings = {"MODEL.BACKBONE.NAME": sharp, "OPTIM.MAX_EPOCH": 3, "DATALOADER.TRAIN_X.BATCH_SIZE": 4}
    settings |= applicable(name, NO_DRAWS)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def move(use_cuda, precision):
        how = {"USE_CUDA": use_cuda, TRAINERS[name].method.key("PREC"): precision}
        trainer = build(name, **settings, **how, OUTPUT_DIR=str(tmp_path / f"{use_cuda} {precision}"))
        start = parameters_to_vector(trainer.model.parameters()).detach()
        replays.clear()
        trainer.train()
        eager = EAGER_STEPS * (2 if name == "TwoStage" else 1)  # each stage is recorded anew
        assert len(replays) == (trainer.max_epoch * trainer.num_batches - eager if use_cuda else 0)
        assert trainer.results["skipped_steps"] == 0
        return parameters_to_vector(trainer.model.parameters()) - start

    exact = move(False, "fp32")
    assert plain.gap(move(True, "fp32"), exact) < 2e-3
    assert plain.gap(move(True, "fp16"), exact) < 0.1


def test_a_subclass_may_use_python_values_that_change(build, monkeypatch):
    monkeypatch.setattr(TRAINERS, "add", lambda _: None)
    steps = itertools.count()

    class Fading(TRAINERS["CoOp"]):
        def forward_backward(self, batch):
            loss = self.model.losses(batch)["loss"] * 0.5 ** next(steps)
            self.optimizers[0].descend(loss)
            return {"loss": loss}

    settings = {"OPTIM.MAX_EPOCH": 3, "OPTIM.WARMUP_EPOCH": 0, "DATALOADER.TRAIN_X.BATCH_SIZE": 4}
    trainer = Fading(build("CoOp", **settings).given)
    trainer.train()
    assert trainer.device.type == "cuda"
    assert next(steps) == trainer.max_epoch * trainer.num_batches > EAGER_STEPS + 1


@pytest.mark.parametrize("name", ["ATPCoOp", "ATPMaPLe"])
def test_small_gradients_survive_fp16(build, sharp, name):
    """A batch of many classes and images gives each token a far smaller gradient than a miniature's does."""

    def gradient(precision, scaled=True):
        plainest = {"OPTIM.WEIGHT_DECAY": 0.0, TRAINERS[name].method.key("PREC"): precision}
        trainer = build(name, **plainest, **{"MODEL.BACKBONE.NAME": sharp})
        (optimizer,) = trainer.optimizers
        optimizer.scales_loss &= scaled
        batch = trainer.inputs(trainer.feeds["train"].images.centred())
        optimizer.descend(SMALL * trainer.model.losses(batch)["loss"])
        return parameters_to_vector(tensor for key, tensor in optimizer.state.items() if "momentum" in key)

    exact = gradient("fp32")
    assert plain.gap(gradient("fp16"), exact) < 0.02 < 0.1 < plain.gap(gradient("fp16", scaled=False), exact)


@pytest.mark.parametrize(
    ("trainer", "settings"),
    # With next to no penalty, the probe's logits on classes this distinct depend on where its solver stops.
    [(None, {}), ("LinearProbe", {"TRAINER.LINEARPROBE.C": 1.0}), ("ZeroshotCLIP2", {})],
)
def test_a_fitted_model_is_the_cpus(mini, teacher, tmp_path, monkeypatch, trainer, settings):
    monkeypatch.setattr(plan, "DEFAULT_TOWERS", (mini, teacher))
    photos = fitted.write_classes(tmp_path / "photos", fitted.CLASSES, 6)
    pile = [fitted.picture(label, index) for label in range(4) for index in range(20, 24)]
    how = {"trainer": trainer, "backbone": mini, "settings": settings} if trainer else {"unlabelled": pile}
    exact = atprompt.fit(photos, **how, device="cpu", precision="fp32").logits(fitted.IMAGES)
    on_gpu = atprompt.fit(photos, **how, device="cuda", output=tmp_path / "model")
    moved = atprompt.load(tmp_path / "model", device="cpu", precision="fp32")
    assert plain.gap(on_gpu.logits(fitted.IMAGES), exact) < 0.02
    assert plain.gap(moved.logits(fitted.IMAGES), exact) < 0.02
