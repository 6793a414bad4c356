import weakref
import zipfile
from functools import partial

import open_clip
import plain
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from miniatures import write_clip
from torch.jit._trace import trace_module
from torch.nn import functional as F

from atprompt import UserError
from atprompt.backbones import library, ops, sources, text
from atprompt.backbones.backbone import Backbone, load_backbone
from atprompt.backbones.devices import Precision
from atprompt.backbones.layers import PACKED_FROM, POST_OPERATIONS, Affine, Linear
from atprompt.backbones.packing import pack
from atprompt.prompts.layout import Anchor, Soft, Text, attribute_layout, context_layout, soft
from atprompt.prompts.names import template_features
from atprompt.prompts.prompt import Prompt

CPU = torch.device("cpu")
WORDS = st.sampled_from(["color", "playfulness", "technique", "sea", "F/A-18", "crème brûlée", "猫", "a_b", "jr."])
NAMES = st.lists(st.lists(WORDS, min_size=1, max_size=3).map(" ".join), min_size=1, max_size=12)


@st.composite
def layouts(draw):
    pieces = [soft("ctx", draw(st.integers(1, 5))), [Text("{}")]]
    pieces += [soft(f"att{k}", draw(st.integers(1, 3))) for k in range(draw(st.integers(0, 3)))]
    pieces += [[Anchor(word)] for word in draw(st.lists(WORDS, max_size=3))]
    return [segment for piece in draw(st.permutations(pieces)) for segment in piece] + [Text(".")]


def pieces_of(prompt, layout):
    return [
        prompt.blocks[s.block][s.index][None] if isinstance(s, Soft) else s.word if isinstance(s, Anchor) else s.text
        for s in layout
    ]


@given(layouts(), NAMES)
def test_packed_text_equals_padded_in_features_and_gradients(mini, layout, names):
    prompt = Prompt(load_backbone(mini, CPU, "fp32"), [layout], names)
    ours, theirs = prompt(names), plain.texts(plain.clip(mini), pieces_of(prompt, layout), names)
    direction = torch.randn_like(ours)
    assert plain.gap(ours, theirs) < 1e-5
    for a, b in zip(*(torch.autograd.grad(x, list(prompt.parameters()), direction) for x in (ours, theirs))):
        assert plain.gap(a, b) < 1e-5


@given(NAMES)
def test_sentences_and_phrase_prompts_equal_open_clips_encoder(mini, names):
    clip, theirs = load_backbone(mini, CPU, "fp32"), plain.sentences(plain.clip(mini), "a photo of a {}.", names)
    assert plain.gap(template_features(clip, "a photo of a {}.", names), theirs) < 1e-5
    assert plain.gap(Prompt(clip, [context_layout(4)], names, "a photo of a")(names), theirs) < 1e-5


@given(st.lists(st.lists(st.integers(-2, 3), min_size=1, max_size=77).map(tuple), min_size=1, max_size=40))
def test_each_sequence_end_sees_exactly_its_own_tokens(sequences):
    packing = pack(sequences)
    for sequence, end in zip(sequences, packing.ends):
        row, slot = divmod(end, packing.tokens.shape[1])
        seen = [j for j in range(slot + 1) if slot < packing.reach[row, j]]
        assert tuple(packing.tokens[row, seen]) == sequence
        assert list(packing.positions[row, seen]) == list(range(len(sequence)))


def test_chunking_changes_neither_features_nor_gradients(mini, monkeypatch):
    clip, names = load_backbone(mini, CPU, "fp32"), list(open_clip.IMAGENET_CLASSNAMES[:150])
    shift, results = torch.randn(3, 64, requires_grad=True), []
    for memory in (2**33, 2**22):
        monkeypatch.setattr(text, "memory", lambda _, memory=memory: memory)
        torch.manual_seed(0)
        prompt = Prompt(clip, [attribute_layout(["color"], 2, 2)], names, depth=2)
        features = prompt(names, shift)
        results.append([features, *torch.autograd.grad(features.sin().sum(), [shift, *prompt.parameters()])])
    assert len(prompt.sentences(names).sheets) > 2
    assert max(plain.gap(*pair) for pair in zip(*results)) < 1e-5


@pytest.mark.parametrize("kind", ["vit", "gelu", "resnet"])
def test_image_tower_equals_open_clips(tmp_path, kind):
    resnet = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None} if kind == "resnet" else None
    folder = str(write_clip(tmp_path / kind, vision=resnet, quick_gelu=kind != "gelu"))
    pixels = torch.randn(3, 3, 32, 32)
    theirs = plain.clip(folder).encode_image(pixels)
    assert plain.gap(load_backbone(folder, CPU, "fp32").image(pixels), theirs) < 1e-5
    assert plain.gap(load_backbone(folder, CPU).image(pixels), theirs) < 0.03


def test_unfit_backbones_are_refused_with_the_reason(tmp_path, train):
    resnet = write_clip(tmp_path / "rn", vision={"image_size": 32, "layers": [1] * 4, "width": 8, "patch_size": None})
    train("MaPLe", **{"MODEL.BACKBONE.NAME": resnet}, fails="is a ResNet")
    train("CoOp", **{"MODEL.BACKBONE.NAME": "ViT-B-16-SigLIP"}, fails="as in ViT-B-16-SigLIP:webli")
    for windows in (r"C:\weights\clip.pt", r"ViT-B-16:C:\weights\clip.pt"):
        train("CoOp", **{"MODEL.BACKBONE.NAME": windows}, fails=r"weights are not at C:\weights\clip.pt")
    train("CoOp", **{"MODEL.BACKBONE.NAME": "ViT-B/61"}, fails="Did you mean ViT-B/16")
    (resnet / "open_clip_config.json").unlink()
    train(
        "CoOp",
        **{"MODEL.BACKBONE.NAME": resnet / "open_clip_model.safetensors", "OUTPUT_DIR": tmp_path},
        fails="architecture",
    )


def test_every_openai_name_is_a_quickgelu_model():
    for name in sources.OPENAI:
        assert sources.locate(name).config["quick_gelu"]
    assert sources.locate("ViT-B-32:openai").config["quick_gelu"]
    assert not sources.locate("ViT-B-32:laion2b_s34b_b79k").config["quick_gelu"]


@pytest.mark.filterwarnings("ignore")
def test_openai_torchscript_files_load(mini, tmp_path, monkeypatch):
    model, config = plain.clip(mini), sources.locate(mini).config
    trace_module(model, {"encode_image": torch.randn(1, 3, 32, 32)}).save(file := tmp_path / "mini.pt")
    monkeypatch.setattr(library, "model_config", lambda _: config)
    assert zipfile.is_zipfile(file)
    assert load_backbone(str(file), CPU).fingerprint == load_backbone(mini, CPU).fingerprint


def test_a_prompt_past_77_tokens_names_its_class(mini):
    clip, name = load_backbone(mini, CPU), " ".join(["cat"] * 70)
    assert len(clip.tokenizer(name)) == 70
    Prompt(clip, [context_layout(4)], ["dog", name])
    with pytest.raises(UserError, match=r"'cat cat.* has 78 tokens"):
        Prompt(clip, [context_layout(5)], ["dog", name])


@pytest.mark.parametrize("activation", POST_OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [7, PACKED_FROM])
def test_the_cpus_fast_product_is_pytorchs_plain_one(activation, dtype, tokens):
    torch.manual_seed(0)
    layer, x = Linear(Affine(torch.randn(48, 40), torch.randn(48)), dtype), torch.randn(3, tokens, 40).to(dtype)
    function = {"": torch.clone, "silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
    exact = x.double().requires_grad_()
    theirs = function[activation](F.linear(exact, layer.weight.double(), layer.bias.double()))
    tolerance = 1e-6 if dtype == torch.float32 else 1e-2
    assert plain.gap(layer(x, activation), theirs) < tolerance
    (gradient,) = torch.autograd.grad(layer(x.requires_grad_(), activation).sum(), x)
    assert plain.gap(gradient, torch.autograd.grad(theirs.sum(), exact)[0]) < tolerance


@pytest.mark.parametrize("key_offset", [0, 8])
@pytest.mark.parametrize(
    ("forward", "backward", "tolerances"),
    [
        (torch.bfloat16, None, (1e-2, 2e-2)),
        (torch.float32, torch.bfloat16, (1e-6, 1e-2)),
        (torch.float64, torch.float64, (1e-7, 1e-7)),
    ],
)
def test_attention_and_its_gradient_equal_the_definition(key_offset, forward, backward, tolerances):
    torch.manual_seed(0)
    qkv = (torch.randn(3, 50, 3, 128) + torch.tensor([0, key_offset, 0])[:, None]).flatten(2).to(forward)
    exact = qkv.double().clone().requires_grad_()
    q, k, v = exact.view(3, 50, 3, 2, 64).permute(2, 0, 3, 1, 4)
    theirs = ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2).flatten(2)
    ours, direction = ops.attention(qkv.requires_grad_(), 2, backward=backward), torch.randn(3, 50, 128).to(forward)
    assert plain.gap(ours, theirs) < tolerances[0]
    (gradient,), (expected,) = torch.autograd.grad(ours, qkv, direction), torch.autograd.grad(theirs, exact, direction)
    assert plain.gap(gradient, expected) < tolerances[1]


def test_a_backbone_is_freed_as_soon_as_nothing_uses_it(mini):
    """Python seldom looks for reference cycles, so gigabytes of weights would pile up in one."""
    clip = Backbone(mini, CPU, Precision(image=torch.bfloat16))
    tower = weakref.ref(clip.image)
    del clip
    assert tower() is None
