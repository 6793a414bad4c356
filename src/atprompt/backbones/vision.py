"""The fused image tower: a plain ViT, under open_clip's names (CLIP) or timm's (SigLIP, DINOv2)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from atprompt.backbones import ops
from atprompt.backbones.adaptation import FROZEN, Adaptation, Reading
from atprompt.backbones.cpu_threads import map_on_threads
from atprompt.backbones.devices import float_type
from atprompt.backbones.layers import Layer, Linear
from atprompt.backbones.ops import Stream
from atprompt.backbones.towers import ImageTower
from atprompt.backbones.transformer import Design, State, Transformer, affine, appended, under


class Patches(nn.Module):
    """Pixels to tokens: the tower's own leading tokens, then each patch's, with their positions added."""

    weight: Tensor
    offsets: Tensor

    def __init__(self, weight: Tensor, leading: Tensor, offsets: Tensor, dtype: torch.dtype) -> None:
        """`weight` is the convolution's, `leading` is (tokens, width), and `offsets` are added to the patches."""
        super().__init__()
        self.size, self.leading = weight.shape[-1], len(leading)
        self.register_buffer("weight", weight.flatten(1).to(dtype))
        stream_dtype = torch.float16 if dtype == torch.float16 else torch.float32
        self.register_buffer("offsets", torch.cat([leading, offsets]).to(stream_dtype))

    def forward(self, pixels: Tensor) -> Tensor:
        size = self.size
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)  # (n, y, x, 3, P, P)
        patches = patches.to(self.weight.dtype, memory_format=torch.contiguous_format)
        tokens = F.linear(patches.reshape(pixels.shape[0], -1, 3 * size * size), self.weight)
        return F.pad(tokens, (0, 0, self.leading, 0)) + self.offsets


class AttentionPool(nn.Module):
    """SigLIP's head: one learned query attends to the patches, and an MLP follows."""

    query: Tensor

    def __init__(self, state: State, design: Design, dtype: torch.dtype) -> None:
        super().__init__()
        self.design, self.dtype = design, dtype
        query = F.linear(state["latent"], *affine(state, "q."))
        self.register_buffer("query", query.view(1, design.heads, 1, -1).to(dtype))
        self.kv, self.out = Linear(affine(state, "kv."), dtype), Linear(affine(state, "proj."))
        self.norm = Layer(affine(state, "norm."))
        self.expand, self.contract = Linear(affine(state, "mlp.fc1.")), Linear(affine(state, "mlp.fc2."))

    def forward(self, patches: Tensor) -> Tensor:
        count, slots, width = patches.shape
        kv = self.kv(patches.to(self.dtype))
        keys, values = kv.view(count, slots, 2, self.design.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(self.query.expand(count, -1, -1, -1), keys, values)
        pooled = self.out(attended.reshape(count, width).float())
        normed = ops.norm(pooled, self.norm.tensors, self.design.epsilon)
        return pooled + self.contract(self.expand(normed, self.design.activation))


class VisionTransformer(ImageTower):
    """Its feature is the class token, projected if there is a `projection`, or else the output of `pool`."""

    projection: Tensor | None
    for_training: Callable[[], ImageTower] | None = None  # gives the tower that carries gradients, if this one does not

    def __init__(
        self,
        patches: Patches,
        transformer: Transformer,
        final_norm: Layer,
        first_norm: Layer | None = None,
        projection: Tensor | None = None,
        pool: AttentionPool | None = None,
    ) -> None:
        super().__init__()
        self.patches, self.first_norm, self.transformer = patches, first_norm, transformer
        self.final_norm, self.pool = final_norm, pool
        self.register_buffer("projection", projection)
        self.dtype, self.width = patches.weight.dtype, len(patches.weight)
        self.depth = self.poolable = transformer.depth
        self.features = self.width if projection is None else projection.shape[1]

    def norms(self) -> Tensor:
        return self.transformer.norms()

    def project(self, states: Tensor) -> Tensor:
        return super().project(states) if self.projection is None else states @ self.projection

    def read(self, pixels: Tensor, adaptation: Adaptation = FROZEN) -> Reading:
        self.check(adaptation)
        if self.for_training and adaptation.is_being_trained:
            return self.for_training().read(pixels, adaptation)
        if self.transformer.dtype == torch.int8:  # so that neither scales nor rounding depend on the other images
            return Reading.joined(map_on_threads(lambda image: self._read(image, adaptation), pixels.split(1)))
        return self._read(pixels, adaptation)

    def _read(self, pixels: Tensor, adaptation: Adaptation) -> Reading:
        edits = appended(adaptation.inserted)
        tokens = self.patches(pixels)
        own = slice(self.patches.leading, tokens.shape[1])  # the patches, before any inserted tokens
        branch = min(adaptation.changed_blocks, default=0) if adaptation.read_plain else None
        plain = self._finish_plain(self._start(tokens), 0) if branch == 0 else None
        for edit in edits.pop(0, []):  # these go through the first LayerNorm with the patches
            tokens = edit(tokens)

        stream, done, pooled = self._start(tokens), 0, {}
        inserted = adaptation.inserted.count if adaptation.inserted and adaptation.read_inserted else 0
        keep = None if self.depth - 1 in adaptation.read_pooled else self._slots_read(inserted)
        for stop in sorted({*(block + 1 for block in adaptation.read_pooled), branch or self.depth, self.depth}):
            stream = self.transformer(stream, range(done, stop), adaptation, edits, keep=keep)
            done = stop
            if stop - 1 in adaptation.read_pooled:
                pooled[stop - 1] = stream.value()[:, own].float().mean(1)
            if stop == branch:
                plain = self._finish_plain(stream, stop)

        states = self._final_states(stream)
        return Reading(
            self._feature(states, own),
            states[:, -inserted:] if inserted else None,
            tuple(pooled[block] for block in adaptation.read_pooled),
            plain,
        )

    def _start(self, tokens: Tensor) -> Stream:
        if self.first_norm is None:
            return Stream(tokens)
        return Stream(ops.add_norm(Stream(tokens), self.first_norm.tensors, self.transformer.epsilon)[1])

    def _slots_read(self, inserted: int) -> Callable[[Tensor], Tensor] | None:
        """The class token and the last `inserted` tokens. Attention pooling reads every patch."""
        if self.pool is not None:
            return None
        return lambda states: torch.cat([states[:, :1], states[:, states.shape[1] - inserted :]], 1)

    @torch.no_grad()
    def _finish_plain(self, stream: Stream, first: int) -> Tensor:
        """The unadapted feature, from the states before block `first`. They are left as they are."""
        stream = Stream(stream.value().clone())
        stream = self.transformer(stream, range(first, self.depth), keep=self._slots_read(0))
        return self._feature(self._final_states(stream), slice(self.patches.leading, None))

    def _final_states(self, stream: Stream) -> Tensor:
        value = Stream(stream.base.float(), stream.pending).value()
        return ops.norm(value, self.final_norm.tensors, self.transformer.epsilon)

    def _feature(self, states: Tensor, patches: slice) -> Tensor:
        if self.pool is not None:
            return self.pool(states[:, patches])
        return states[:, 0] if self.projection is None else states[:, 0] @ self.projection


def from_open_clip(state: State, design: Design, size: int, dtype: torch.dtype) -> VisionTransformer:
    weight, positions = state["conv1.weight"], state["positional_embedding"]
    if len(positions) != 1 + (size // weight.shape[-1]) ** 2:
        raise KeyError("the positions are for another image size")
    patches = Patches(weight, state["class_embedding"] + positions[:1], positions[1:], float_type(dtype))
    final_norm, first_norm = Layer(affine(state, "ln_post.")), Layer(affine(state, "ln_pre."))
    return VisionTransformer(patches, Transformer(state, design, dtype), final_norm, first_norm, state["proj"])


def from_timm(state: State, design: Design, size: int, dtype: torch.dtype) -> VisionTransformer:
    weight, bias = affine(state, "patch_embed.proj.")
    positions, width = state["pos_embed"][0], len(weight)
    leading = [state[name][0] for name in ("cls_token", "reg_token") if name in state]
    if len(leading) == 1:  # with registers, or without a class token, only patches have positions
        leading, positions = [leading[0] + positions[:1]], positions[1:]
    offsets = _resampled(positions, size // weight.shape[-1]) + bias
    patches = Patches(weight, torch.cat([weight.new_zeros(0, width), *leading]), offsets, float_type(dtype))
    pool = None if leading else AttentionPool(under(state, "attn_pool."), design, float_type(dtype))
    return VisionTransformer(patches, Transformer(state, design, dtype), Layer(affine(state, "norm.")), pool=pool)


def _resampled(positions: Tensor, side: int) -> Tensor:
    """Patch positions for a grid of another `side`, by timm's rule."""
    stored = math.isqrt(len(positions))
    if stored == side:
        return positions
    grid = positions.T.reshape(1, -1, stored, stored)
    return F.interpolate(grid, (side, side), mode="bicubic", antialias=True).flatten(2)[0].T
