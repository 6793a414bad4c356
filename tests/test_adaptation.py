"""Each kind of adaptation, in both towers, against open_clip's own blocks."""

import copy

import plain
import pytest
import torch
from miniatures import NAMES

from atprompt.backbones.adaptation import Adaptation, LowRank, Tokens
from atprompt.backbones.backbone import Backbone, load_backbone
from atprompt.backbones.devices import Precision, pick_device
from atprompt.prompts.layout import Text
from atprompt.prompts.prompt import Prompt

pytestmark = pytest.mark.gpu
TEMPLATE = "a photo of a {}."


@pytest.fixture
def clip(mini):
    torch.manual_seed(0)
    return load_backbone(mini, pick_device(), "fp32")


def learned(*shape, device):
    return (0.3 * torch.randn(*shape)).to(device).requires_grad_()


@pytest.mark.parametrize(("first", "share"), [(1, 0.3), (2, 1.0), (1, 1.0)])
def test_tokens_inserted_at_a_later_block(clip, mini, first, share):
    model, pixels = plain.clip(mini), torch.randn(3, 3, 32, 32)
    values = learned(3 - first, 2, 64, device=clip.device)
    tokens = Tokens(values, first, share)

    ours = clip.image.read(pixels.to(clip.device), Adaptation(inserted=tokens, read_inserted=True, read_plain=True))
    states = plain.image_with_inserted(model, pixels, values.cpu(), first, share)
    theirs = states[:, 0] @ model.visual.proj
    plain.assert_same_loss(
        ours.features.sin().sum() + ours.inserted.sin().sum(), theirs.sin().sum() + states[:, 1:3].sin().sum(), [values]
    )
    assert plain.gap(ours.plain, model.encode_image(pixels)) < 1e-5 and not ours.plain.requires_grad

    text = Prompt(clip, [[Text(TEMPLATE)]], NAMES, inserted=2)(NAMES, adaptation=Adaptation(inserted=tokens))
    theirs = plain.text_with_inserted(model, TEMPLATE, NAMES, values.cpu(), first, share)
    plain.assert_same_loss(text.sin().sum(), theirs.sin().sum(), [values])


def test_low_rank_changes_and_other_norms_leave_the_shared_weights_alone(clip, mini):
    model, pixels = copy.deepcopy(plain.clip(mini)), torch.randn(3, 3, 32, 32)
    down, up = learned(3, 2, 64, device=clip.device), learned(3, 64, 2, device=clip.device)
    norms = (clip.image.norms()[2] + 0.2 * torch.randn(2, 2, 64)).to(clip.device).requires_grad_()
    adaptation = Adaptation(low_rank={1: LowRank(down, up, scale=0.5)}, norms={2: norms})
    for transformer in (model.visual.transformer, model.transformer):
        plain.change_weights(transformer.resblocks[1], low_rank=0.5 * up.cpu() @ down.cpu())
        plain.change_weights(transformer.resblocks[2], norms=norms.cpu())

    text = Prompt(clip, [[Text(TEMPLATE)]], NAMES)(NAMES, adaptation=adaptation)
    ours = clip.image(pixels.to(clip.device), adaptation).sin().sum() + text.sin().sum()
    theirs = model.encode_image(pixels).sin().sum() + plain.sentences(model, TEMPLATE, NAMES).sin().sum()
    plain.assert_same_loss(ours, theirs, [down, up, norms])
    assert plain.gap(clip.image(pixels.to(clip.device)), plain.clip(mini).encode_image(pixels)) < 1e-5


def test_a_tower_can_be_printed_and_hooked(clip):
    seen = []
    with clip.image.transformer.blocks[1].register_forward_hook(lambda _, __, stream: seen.append(stream.value())):
        pooled = clip.image.read(torch.randn(2, 3, 32, 32, device=clip.device), Adaptation(read_pooled=(1,))).pooled
    torch.testing.assert_close(pooled[0], seen[0][:, 1:].mean(1))
    assert "(qkv): Linear((192, 64), torch.float32)" in repr(clip)


@pytest.fixture(params=["inserted", "low_rank", "norms"])
def trained_through(mini, request):
    """A bf16 and an fp32 image tower of their own, pixels, an adaptation, and the tensor that it trains."""
    torch.manual_seed(0)
    cpu, pixels = torch.device("cpu"), torch.randn(3, 3, 32, 32)
    fast, exact = (Backbone(mini, cpu, Precision(image=dtype)).image for dtype in (torch.bfloat16, torch.float32))
    values = learned(3, 2, 64, device=cpu)
    changes = {"inserted": Tokens(values), "low_rank": {1: LowRank(values, values.mT)}, "norms": {1: values[:2]}}
    return fast, exact, pixels, Adaptation(**{request.param: changes[request.param]}), values


def test_without_backward_rounding_a_bf16_tower_is_trained_through_in_fp32(trained_through):
    fast, exact, pixels, adaptation, values = trained_through
    fast.for_training().transformer.round_gradients(None)
    ours, theirs = (torch.autograd.grad(tower(pixels, adaptation).sin().sum(), values) for tower in (fast, exact))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs AVX-512 bf16")
def test_training_through_a_bf16_tower_rounds_only_the_backward_pass(trained_through):
    fast, exact, pixels, adaptation, values = trained_through
    features = [tower(pixels, adaptation) for tower in (fast, exact)]
    assert plain.gap(*features) < 1e-6
    assert 0 < plain.gap(*(torch.autograd.grad(each.sin().sum(), values)[0] for each in features)) < 2**-7
    with torch.no_grad():  # without gradients it is still bf16
        assert 1e-4 < plain.gap(fast(pixels, adaptation), exact(pixels, adaptation)) < 0.1
