"""MMRL++, CLIP-LoRA, 2SFS and the linear probe against their equations, computed the plain way."""

import plain
import pytest
import torch
from miniatures import NAMES
from torch.nn import functional as F

from atprompt.engine.declaration import TRAINERS

LABELS, SATELLITE = torch.tensor([2, 0, 1, 1]), "a centered satellite photo of {}."


@pytest.fixture
def moved(build):
    """A model in fp32, moved away from its start so that no term vanishes."""

    def make(name, **settings):
        model = build(name, **{TRAINERS[name].method.key("PREC"): "fp32"}, **settings).model
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return model

    return make


def plain_mmrl(model, clip, pixels, names, sentence):
    """u, v and t. In the `sentence`, each X is a soft token."""

    def tokens(aligner):
        maps = aligner.weight + aligner.residual.a @ aligner.residual.b
        return torch.stack([F.linear(model.space, weight, bias) for weight, bias in zip(maps, aligner.bias)])

    def with_soft_tokens(embedded):
        places = [1 + place for place, word in enumerate(sentence.split()) if word == "X"]
        for place, token in zip(places, (row for block in model.prompt.blocks.values() for row in block), strict=True):
            embedded[:, place] = token
        return embedded

    states = plain.image_with_inserted(clip, pixels, tokens(model.image_aligner), 1, 0.2)
    v = states[:, 1:6].mean(1) @ (clip.visual.proj + model.projection.a @ model.projection.b)
    t = plain.text_with_inserted(clip, sentence, names, tokens(model.text_aligner), 1, 0.2, with_soft_tokens)
    return states[:, 0] @ clip.visual.proj, v, t


@pytest.mark.parametrize(
    ("name", "settings", "sentence"),
    [
        ("MMRLpp", {}, SATELLITE),
        ("ATPMMRLpp", {}, "X X X X habitat X X X X {}."),
        ("ATPMMRLpp", {"TRAINER.ATPROMPT.WORDS": False}, "X X X X X X X X {}."),
    ],
)
def test_mmrlpp(moved, mini, name, settings, sentence):
    model = moved(name, **settings, **{"TRAINER.MMRLPP.REG_WEIGHT": 3})
    clip, pixels = plain.clip(mini), torch.randn(4, 3, 32, 32)
    u, v, t = plain_mmrl(model, clip, pixels, model.classes, sentence)
    by_class, by_tokens = plain.logits(clip, u, t), plain.logits(clip, v, t)
    pull = 2 - F.cosine_similarity(u, clip.encode_image(pixels)).mean()
    pull = pull - F.cosine_similarity(t, plain.sentences(clip, SATELLITE, model.classes)).mean()
    theirs = 0.7 * F.cross_entropy(by_class, LABELS) + 0.3 * F.cross_entropy(by_tokens, LABELS) + 3 * pull
    plain.assert_same_loss(model.losses({"images": pixels, "labels": LABELS})["loss"], theirs, model.parameters())

    images = model.encode(pixels)
    assert plain.gap(model.scorer(model.classes)(images), 0.7 * by_class + 0.3 * by_tokens) < 1e-4
    u, _, t = plain_mmrl(model, clip, pixels, NAMES[2:], sentence)
    assert plain.gap(model.scorer(NAMES[2:])(images), plain.logits(clip, u, t)) < 1e-4
