"""The papers' computations the slow, obvious way: open_clip's own blocks, on prompts padded to 77 tokens."""

from functools import cache

import open_clip
import torch
from torch.nn import functional as F

TOKENIZER = open_clip.SimpleTokenizer()


@cache
def clip(folder):
    return open_clip.create_model(f"local-dir:{folder}").eval().requires_grad_(False)


def words(model, text):
    return model.token_embedding(torch.tensor(TOKENIZER.encode(text), dtype=torch.long))


def text(model, pieces, name, deep=()):
    """One class's un-normalised feature. `pieces` are tensors and strings; `deep[j]` maps a piece's index to its
    replacement before block j + 1."""
    parts = [words(model, p.replace("{}", name.replace("_", " "))) if isinstance(p, str) else p for p in pieces]
    start, end = model.token_embedding(torch.tensor([[TOKENIZER.sot_token_id], [TOKENIZER.eot_token_id]]))
    x = torch.cat([start, *parts, end])
    last = len(x) - 1
    x = torch.cat([x, model.token_embedding(torch.zeros(77 - len(x), dtype=torch.long))]) + model.positional_embedding
    for depth, block in enumerate(model.transformer.resblocks):
        for index, tokens in (deep[depth - 1] if 0 < depth <= len(deep) else {}).items():
            at = 1 + sum(map(len, parts[:index]))
            x = torch.cat([x[:at], tokens, x[at + len(tokens) :]])
        x = block(x[None], attn_mask=model.attn_mask)[0]
    return model.ln_final(x[last]) @ model.text_projection


def texts(model, pieces, names, deep=()):
    return torch.stack([text(model, pieces, name, deep) for name in names])


def sentences(model, template, names):
    return model.encode_text(TOKENIZER([template.format(name.replace("_", " ")) for name in names]))


def image(model, pixels, prompts):
    """Features with `prompts[j]` after the patches in block j."""
    visual, count = model.visual, len(pixels)
    x = torch.cat([visual.class_embedding.expand(count, 1, -1), visual.conv1(pixels).flatten(2).mT], 1)
    x = visual.ln_pre(torch.cat([x + visual.positional_embedding, prompts[0].expand(count, -1, -1)], 1))
    for depth, block in enumerate(visual.transformer.resblocks):
        if 0 < depth < len(prompts):
            x = torch.cat([x[:, : -len(prompts[depth])], prompts[depth].expand(count, -1, -1)], 1)
        x = block(x)
    return visual.ln_post(x[:, 0]) @ visual.proj


def _with_inserted(blocks, x, values, first, share, causal):
    """`values[0]` joins after the first token before block `first`, and later ones are blended into its places."""
    count = values.shape[1]
    for depth, block in enumerate(blocks):
        if depth >= first:
            tokens = values[depth - first].expand(len(x), -1, -1)
            if depth > first:
                tokens = share * tokens + (1 - share) * x[:, 1 : 1 + count]
            x = torch.cat([x[:, :1], tokens, x[:, 1 if depth == first else 1 + count :]], 1)
        mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1) if causal else None
        x = block(x, attn_mask=mask)
    return x


def image_with_inserted(model, pixels, values, first, share):
    """All states, after the final LayerNorm."""
    visual = model.visual
    x = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), visual.conv1(pixels).flatten(2).mT], 1)
    x = visual.ln_pre(x + visual.positional_embedding)
    return visual.ln_post(_with_inserted(visual.transformer.resblocks, x, values, first, share, causal=False))


def text_with_inserted(model, template, names, values, first, share, embedded=None):
    """`embedded` may edit the token embeddings."""
    tokens = TOKENIZER([template.format(name.replace("_", " ")) for name in names])
    x = (embedded or (lambda x: x))(model.token_embedding(tokens)) + model.positional_embedding
    x = model.ln_final(_with_inserted(model.transformer.resblocks, x, values, first, share, causal=True))
    return x[torch.arange(len(x)), tokens.argmax(1) + values.shape[1]] @ model.text_projection


def change_weights(block, low_rank=None, norms=None):
    """Make a copied block's weights functions of `low_rank` (3, width, width) or of `norms` (2, 2, width)."""

    def put(module, name, value):
        delattr(module, name)
        setattr(module, name, value)

    if low_rank is not None:
        put(block.attn, "in_proj_weight", block.attn.in_proj_weight + low_rank.flatten(0, 1))
    for layer, (gain, bias) in zip([block.ln_1, block.ln_2], [] if norms is None else norms):
        put(layer, "weight", gain)
        put(layer, "bias", bias)


def logits(model, images, classes):
    return model.logit_scale.exp() * F.normalize(images, dim=-1) @ F.normalize(classes, dim=-1).T


def kl(target, scores):
    p = target.softmax(1)
    return (p * (p.log() - scores.log_softmax(1))).sum()


def gap(ours, theirs):
    """Relative error."""
    return ((ours.cpu().float() - theirs.cpu().float()).norm() / theirs.cpu().float().norm()).item()


def assert_same_loss(ours, theirs, parameters, tolerance=1e-4):
    parameters = list(parameters)
    assert gap(ours, theirs) < tolerance
    for a, b in zip(torch.autograd.grad(ours, parameters), torch.autograd.grad(theirs, parameters)):
        assert gap(a, b) < tolerance
