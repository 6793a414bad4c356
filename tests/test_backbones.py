"""Every family of backbone, at random weights, against the library that publishes it."""

import json
import os
import re
import shutil
import string
import subprocess
import sys

import open_clip
import plain
import pytest
import timm
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from miniatures import NAMES, picture
from safetensors.torch import load_file, save_file

import atprompt
from atprompt.backbones import designs, devices, library, ops, sources
from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.modules import LibraryImageTower, LibraryTextTower
from atprompt.engine.method import unit
from atprompt.images.views import ImageSet
from atprompt.prompts.layout import context_layout
from atprompt.prompts.prompt import Prompt

CPU = torch.device("cpu")
IMAGES = [picture(0, 0, (50, 41)), picture(1, 1, (33, 70))]
VIT = {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8}
TEXT = {"context_length": 48, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2}
OWN_VOCABULARY = TEXT | {"vocab_size": 100, "hf_tokenizer_name": "local", "no_causal_mask": True, "pool_type": "last"}
SMALL_TIMM = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 32}


def timm_tower(name, pool, projection, **arguments):
    return {
        "image_size": 32,
        "timm_model_name": name,
        "timm_pool": pool,
        "timm_proj": projection,
        "timm_model_kwargs": arguments,
    }


# Each family's config, its preprocessing, and whether its image and its text tower are fused.
FAMILIES = {
    "siglip": (
        {
            "custom_text": True,
            "init_logit_bias": -10,
            "vision_cfg": timm_tower("vit_base_patch16_siglip_224", "map", "none", **SMALL_TIMM),
            "text_cfg": OWN_VOCABULARY
            | {"tokenizer_kwargs": {"clean": "canonicalize"}, "proj_bias": True}
            | {"norm_kwargs": {"eps": 1e-6}, "act_kwargs": {"approximate": "tanh"}},
        },
        {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"},
        (True, True),
    ),
    "bioclip": ({"vision_cfg": VIT, "text_cfg": TEXT}, {"resize_mode": "longest"}, (True, True)),
    "mobileclip": (
        {
            "custom_text": True,
            "vision_cfg": timm_tower("fastvit_t8", "avg", None) | {"image_size": 64},
            "text_cfg": TEXT | {"no_causal_mask": True},
        },
        {"mean": [0.0] * 3, "std": [1.0] * 3, "interpolation": "bilinear"},
        (False, True),
    ),
    "perception": (
        {
            "custom_text": True,
            "vision_cfg": timm_tower("vit_pe_core_tiny_patch16_384", "map", None, depth=1, img_size=32),
            "text_cfg": TEXT,
        },
        {"interpolation": "bilinear", "resize_mode": "squash"},
        (False, True),
    ),
    "convnext": ({"vision_cfg": timm_tower("test_convnext", "", "linear"), "text_cfg": TEXT}, {}, (False, True)),
    "clipa": (
        {"vision_cfg": VIT | {"no_ln_pre": True, "pool_type": "avg"}, "text_cfg": OWN_VOCABULARY},
        {},
        (False, True),
    ),
    "layer-scaled text": ({"vision_cfg": VIT, "text_cfg": TEXT | {"ls_init_value": 0.5}}, {}, (True, False)),
    "coca": (
        {
            "custom_text": True,
            "vision_cfg": VIT | {"attentional_pool": True, "attn_pooler_heads": 2, "output_tokens": True},
            "text_cfg": TEXT | {"embed_cls": True, "output_tokens": True},
            "multimodal_cfg": TEXT | {"attn_pooler_heads": 2},
        },
        {},
        (False, False),
    ),
    "mammut": (
        {"vision_cfg": VIT | {"output_tokens": True}, "multimodal_cfg": TEXT | {"pool_type": "avg"}},
        {},
        (False, False),
    ),
    "roberta": (
        {
            "vision_cfg": VIT,
            "text_cfg": {"hf_model_name": "", "hf_tokenizer_name": "local", "hf_pooler_type": "mean_pooler"},
        },
        {},
        (True, False),
    ),
}


def write_tokenizer(folder):
    """Like SigLIP 2's: no start token, and a word's leading space is part of its first token."""
    pieces = ["<pad>", "<eos>", "<unk>", "▁", *string.ascii_letters, *string.digits, ".", "/", "-"]
    merges = [("▁", "a"), ("o", "f"), ("▁", "of"), ("▁", "p"), ("h", "o"), ("t", "o"), ("ho", "to"), ("▁p", "hoto")]
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    own = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>"))
    own.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    own.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, **special).save_pretrained(folder)


def shaken(model):
    """Without the zeros and ones of a fresh model, where mistakes would hide."""
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A family's folder, with open_clip's own model, transform and tokenizer."""
    made = {}

    def make(name):
        folder, (config, preprocess, _) = tmp_path_factory.mktemp("backbone"), FAMILIES[name]
        config = json.loads(json.dumps({"embed_dim": 32, **config}))
        if "hf_tokenizer_name" in config.get("text_cfg", {}):
            write_tokenizer(folder)
        if "hf_model_name" in config.get("text_cfg", {}):
            sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
            transformers.RobertaConfig(vocab_size=100, pad_token_id=0, **sizes).save_pretrained(folder / "text")
            config["text_cfg"]["hf_model_name"] = str(folder / "text")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
        torch.manual_seed(0)
        model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}", pretrained_text=False)
        save_file(
            {key: value.contiguous() for key, value in shaken(model).state_dict().items()},
            folder / "open_clip_model.safetensors",
        )
        return str(folder), model, transform, open_clip.get_tokenizer(f"local-dir:{folder}")

    return lambda name: made.get(name) or made.setdefault(name, make(name))


@pytest.mark.parametrize("name", FAMILIES)
def test_zero_shot_logits_and_phrase_prompts_are_open_clips(family, train, tmp_path, name):
    folder, model, transform, tokenizer = family(name)
    train("ZeroshotCLIP", **{"MODEL.BACKBONE.NAME": folder, "DATASET.TEMPLATE": "a photo of a {}."})
    classifier = atprompt.load(tmp_path / "run", "fp32")
    clip = classifier.model.clip
    assert (not isinstance(clip.image, LibraryImageTower), not isinstance(clip.text, LibraryTextTower)) == FAMILIES[
        name
    ][2]

    text = model.encode_text(tokenizer([f"a photo of a {each.replace('_', ' ')}." for each in NAMES]), normalize=True)
    images = model.encode_image(torch.stack([transform(image) for image in IMAGES]), normalize=True)
    bias = 0 if model.logit_bias is None else model.logit_bias
    torch.testing.assert_close(
        classifier.logits(IMAGES, NAMES), model.logit_scale.exp() * images @ text.T + bias, atol=1e-4, rtol=0
    )

    prompt = Prompt(clip, [context_layout(len(clip.tokenizer("a photo of a", opens=True)))], NAMES, "a photo of a")
    assert plain.gap(unit(prompt(NAMES)), text) < 1e-5


@pytest.mark.parametrize("name", ["siglip", "mobileclip", "coca", "roberta"])
@pytest.mark.parametrize("trainer", ["ATPCoOp", "CoCoOp", "AttributeSearch"])
def test_text_prompts_train_on_every_text_tower(family, build, name, trainer):
    more = {"TRAINER.SEARCH.BASES": "hue,age"} if trainer == "AttributeSearch" else {}
    run = build(
        trainer, **more, **{"MODEL.BACKBONE.NAME": family(name)[0], "OPTIM.WARMUP_EPOCH": 0, "OPTIM.WEIGHT_DECAY": 0}
    )
    start = [parameter.detach().clone() for parameter in run.model.prompt.parameters()]
    run.train()
    assert not any(map(torch.equal, start, run.model.prompt.parameters()))


def test_padded_prompts_have_open_clips_gradients(family):
    folder, model, _, tokenizer = family("siglip")
    prompt = Prompt(load_backbone(folder, CPU, "fp32"), [context_layout(2)], NAMES, depth=2)
    tower, tokens = model.text, tokenizer([f"a a {name}." for name in NAMES])
    x = torch.cat(
        [prompt.as_embeddings(prompt.blocks["ctx"]).expand(len(NAMES), -1, -1), tower.token_embedding(tokens)[:, 2:]], 1
    )
    x = tower.transformer.resblocks[0](x + tower.positional_embedding)
    x = tower.transformer.resblocks[1](
        torch.cat([prompt.as_embeddings(prompt.deep["ctx"]).expand(len(NAMES), -1, -1), x[:, 2:]], 1)
    )
    theirs = tower.text_projection(tower.ln_final(x)[:, -1])
    plain.assert_same_loss(prompt(NAMES).sin().sum(), theirs.sin().sum(), prompt.parameters(), 1e-5)


def test_a_recipe_trains_alike_whatever_the_size_of_a_towers_embeddings(family, tmp_path):
    """The twin's stream is 32 times larger throughout, which its LayerNorms undo."""
    folder = family("siglip")[0]
    twin = shutil.copytree(folder, tmp_path / "twin")
    state = load_file(twin / "open_clip_model.safetensors")
    into_stream = r"text\.(token_embedding|positional_embedding|.*out_proj|.*c_proj)"
    larger = {name: tensor * (32 if re.match(into_stream, name) else 1) for name, tensor in state.items()}
    save_file(larger, twin / "open_clip_model.safetensors")
    gradients = []
    for name in (folder, str(twin)):
        torch.manual_seed(0)
        prompt = Prompt(load_backbone(name, CPU, "fp32"), [context_layout(2)], NAMES, depth=2)
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(prompt(NAMES).sin().sum(), list(prompt.parameters()))])
        )
    assert plain.gap(*gradients) < 0.01


def test_what_a_tower_cannot_carry_is_refused_with_the_reason(family, train, dino):
    def on(backbone):
        return {"MODEL.BACKBONE.NAME": backbone}

    train("MaPLe", **on(family("convnext")[0]), fails="is not a plain ViT")
    train("MaPLe", **on(family("roberta")[0]), fails="only at the input")
    train("CoOp", **on(dino("vit_small_patch14_dinov2")[0]), fails="only an image tower")
    train("MaPLe", **on(family("siglip")[0]))
    with pytest.raises(atprompt.UserError, match="read the same"):
        Prompt(load_backbone(family("siglip")[0], CPU), [context_layout(2)], ["C++", "C#"])


def test_a_tokenizer_that_needs_remote_code_is_refused(family, tmp_path):
    folder = shutil.copytree(family("clipa")[0], tmp_path / "backbone")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoTokenizer": ["own.Own", None]}})
    )
    with pytest.raises(atprompt.UserError, match="never runs"):
        load_backbone(str(folder), CPU).text.embed([0])


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    """A timm model's folder, and timm's own model from it."""

    def make(architecture):
        arguments = {"embed_dim": 32, "depth": 3, "num_heads": 2} if "dino" in architecture else {}
        folder = tmp_path_factory.mktemp("timm")
        model = shaken(timm.create_model(architecture, **arguments))
        described = model.pretrained_cfg | (
            {"input_size": (3, 56, 56)} if arguments else {}
        )  # so positions are resampled
        saved = arguments or {"num_classes": model.num_classes}  # as timm saves a model that was given its classes
        config = {"architecture": architecture, "num_features": model.num_features, "model_args": saved}
        (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": described}))
        save_file(model.state_dict(), folder / "model.safetensors")
        size = {"img_size": 56} if arguments else {}
        loaded = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **size).eval()
        return str(folder), loaded, timm.data.create_transform(**timm.data.resolve_data_config(described))

    return make


@pytest.mark.parametrize("architecture", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2", "test_resnet"])
def test_image_only_towers_are_timms(dino, architecture):
    folder, model, transform = dino(architecture)
    clip = load_backbone(folder, CPU, "fp32")
    ours, theirs = ImageSet(IMAGES, CPU).centred().pixels(clip.preprocess), torch.stack([transform(i) for i in IMAGES])
    assert plain.gap(clip.image(ours), model(theirs)) < 1e-5
    assert isinstance(clip.image, LibraryImageTower) == (architecture == "test_resnet")
    if clip.image.poolable:
        states = model.forward_intermediates(theirs, [0, 2], intermediates_only=True, output_fmt="NLC")
        pooled = clip.image.read(ours, Adaptation(read_pooled=(0, 2))).pooled
        assert max(plain.gap(a, b.mean(1)) for a, b in zip(pooled, states, strict=True)) < 1e-5


def test_visual_prompts_on_siglip_stay_out_of_its_pooling(family):
    folder, model, *_ = family("siglip")
    trunk, pixels, prompts = model.visual.trunk, torch.randn(2, 3, 32, 32), torch.randn(1, 3, 32)
    states = torch.cat([trunk.patch_embed(pixels) + trunk.pos_embed, prompts.expand(2, -1, -1)], 1)
    theirs = trunk.attn_pool(trunk.norm(trunk.blocks(states))[:, :-3])
    assert (
        plain.gap(load_backbone(folder, CPU, "fp32").image(pixels, Adaptation(inserted=Tokens(prompts))), theirs) < 1e-5
    )


def test_the_table_of_timms_plain_vits_agrees_with_timm():
    names = [name for name in timm.list_models() if designs.timm_design(name, {})]
    assert len(names) >= 20
    for name in names:
        design = designs.timm_design(name, {})
        with torch.device("meta"):
            model = timm.create_model(name)
        block = model.blocks[0]
        activation = "gelu_tanh" if re.search("tanh", repr(block.mlp.act), re.IGNORECASE) else "gelu"
        theirs = (len(model.blocks), block.attn.num_heads, activation, block.norm1.eps, hasattr(block.ls1, "gamma"))
        assert (design.depth, design.heads, design.activation, design.epsilon, design.layer_scale) == theirs, name


def test_the_light_import_of_open_clip_gives_what_the_package_does():
    assert library.architectures() == sorted(open_clip.list_models())
    assert library.model_config("ViT-B-16-SigLIP2") == open_clip.get_model_config("ViT-B-16-SigLIP2")
    assert library.module("pretrained").list_pretrained() == open_clip.list_pretrained()
    assert torch.equal(library.module("tokenizer").SimpleTokenizer()(NAMES), open_clip.tokenize(NAMES))


def test_every_published_image_and_text_model_is_known_by_its_tag():
    for architecture, tag in open_clip.list_pretrained():
        if "vision_cfg" in open_clip.get_model_config(architecture):
            published = open_clip.get_pretrained_cfg(architecture, tag)
            how = sources.locate(f"{architecture}:{tag}").preprocess
            assert (how.mean, how.resize) == (tuple(published["mean"]), published["resize_mode"])


def test_a_hub_name_is_read_from_the_hubs_cache(family, tmp_path):
    folder = family("bioclip")[0]
    repository = tmp_path / "models--someone--bioclip"
    shutil.copytree(folder, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    code = "import torch; from atprompt.backbones.backbone import load_backbone as load\n"
    code += "print(load('hf-hub:someone/bioclip', torch.device('cpu')).fingerprint)"
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-P", "-c", code], env=offline, text=True)
    assert printed.strip() == load_backbone(folder, CPU).fingerprint


@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from(["shortest", "longest", "squash"]))
def test_every_resize_mode_gives_open_clips_pixels(width, height, mode):
    image = picture(0, 0, (width, height))
    theirs = open_clip.image_transform(32, is_train=False, mean=(0.5,) * 3, std=(0.25,) * 3, resize_mode=mode)(image)
    ours = ImageSet([image], CPU).centred().pixels(sources.Preprocess(32, (0.5,) * 3, (0.25,) * 3, resize=mode))
    torch.testing.assert_close(ours[0], theirs)


@pytest.mark.parametrize(
    ("capability", "builds", "runs"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], False),
        ((8, 9), ["sm_86", "sm_90"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
    ],
)
def test_a_gpu_that_pytorch_has_no_kernels_for_is_named(monkeypatch, capability, builds, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    if runs:
        assert devices.pick_device().type == "cuda"
    else:
        with pytest.raises(atprompt.UserError, match=r"Tesla V100 \(sm_70\).*cu126"):
            devices.pick_device()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the kernel's launch to fail")
@pytest.mark.parametrize(("hip", "reason"), [(None, "Python's headers"), ("6.4", "an NVIDIA GPU")])
def test_kernels_that_cannot_run_give_way_to_plain_pytorch(monkeypatch, capsys, hip, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert not ops.has_triton.__wrapped__(torch.device("cuda", 0))
    assert reason in capsys.readouterr().err
