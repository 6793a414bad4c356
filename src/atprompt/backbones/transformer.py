"""The stack of pre-norm residual blocks that CLIP, SigLIP and DINOv2 share, written once for all their towers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from atprompt.backbones import ops
from atprompt.backbones.adaptation import FROZEN, Adaptation, LowRank, Tokens
from atprompt.backbones.devices import float_type
from atprompt.backbones.int8 import Int8Linear
from atprompt.backbones.layers import Affine, Layer, Linear
from atprompt.backbones.ops import Stream

QUICK = 1.702  # QuickGELU(x) = x·sigmoid(1.702x) = SiLU(1.702x) / 1.702

Edit = Callable[[Tensor], Tensor]
State = Mapping[str, Tensor]


class LayerNames(NamedTuple):
    """What a library calls a block's layers, up to "weight" and "bias"."""

    blocks: str
    norm_1: str
    qkv: str
    out: str
    norm_2: str
    expand: str
    contract: str


OPEN_CLIP_NAMES = LayerNames(
    "transformer.resblocks.", "ln_1.", "attn.in_proj_", "attn.out_proj.", "ln_2.", "mlp.c_fc.", "mlp.c_proj."
)
TIMM_NAMES = LayerNames("blocks.", "norm1.", "attn.qkv.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2.")


@dataclass(frozen=True)
class Design:
    """What a stack's weights do not tell."""

    names: LayerNames
    depth: int
    heads: int
    activation: str  # quick_gelu, gelu or gelu_tanh
    epsilon: float = 1e-5
    layer_scale: bool = False


def under(state: State, prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def affine(state: State, name: str) -> Affine:
    return Affine(state[f"{name}weight"], state[f"{name}bias"])


class Block(nn.Module):
    """From fp32 weights. Matrices move to `dtype`, and the constants of QuickGELU and LayerScale into them."""

    def __init__(self, state: State, design: Design, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads, self.epsilon, self.dtype = design.heads, design.epsilon, float_type(dtype)
        norm_1, qkv, out, norm_2, expand, contract = (affine(state, name) for name in design.names[1:])
        if len(state) != 12 + 2 * design.layer_scale:
            raise KeyError("a block has tensors that its architecture does not use")
        self.activation = design.activation
        if design.activation == "quick_gelu":
            self.activation = "silu"
            expand = Affine(expand.weight * QUICK, expand.bias * QUICK)
            contract = Affine(contract.weight / QUICK, contract.bias)
        if design.layer_scale:
            out = _scaled(out, state["ls1.gamma"])
            contract = _scaled(contract, state["ls2.gamma"])
        self.norm_1 = Layer(norm_1)
        self.qkv, self.out = _linear(qkv, dtype, normed=True), _linear(out, dtype, normed=False)
        self.norm_2 = Layer(norm_2)
        self.expand, self.contract = _linear(expand, dtype, normed=True), _linear(contract, dtype, normed=False)

    def forward(
        self,
        stream: Stream,
        reach: Tensor | None = None,
        keep: Edit | None = None,
        low_rank: LowRank | None = None,
        norms: Tensor | None = None,
    ) -> Stream:
        """With `keep`, only the slots that it picks are finished. The given stream may be overwritten."""
        norm_1 = self.norm_1.tensors if norms is None else Affine(*norms[0])
        norm_2 = self.norm_2.tensors if norms is None else Affine(*norms[1])

        stream, normed = ops.add_norm(stream, norm_1, self.epsilon)
        normed = normed.to(self.dtype)
        qkv = self.qkv(normed)
        if low_rank:
            qkv = qkv + low_rank(normed)
        attended = ops.attention(qkv, self.heads, reach, self.qkv.backward_dtype)
        if keep:
            stream, attended = Stream(keep(stream.base), stream.pending), keep(attended)
        stream = ops.add_linear(stream, attended, self.out)

        stream, normed = ops.add_norm(stream, norm_2, self.epsilon)
        hidden = ops.linear_activation(normed.to(self.dtype), self.expand, self.activation)
        return ops.add_linear(stream, hidden, self.contract)


def _linear(tensors: Affine, dtype: torch.dtype, normed: bool) -> Linear:
    return Int8Linear(tensors, float_type(dtype), normed) if dtype == torch.int8 else Linear(tensors, dtype)


def _scaled(layer: Affine, gains: Tensor) -> Affine:
    return Affine(layer.weight * gains[:, None], layer.bias * gains)


class Transformer(nn.Module):
    def __init__(self, state: State, design: Design, dtype: torch.dtype) -> None:
        super().__init__()
        self.depth, self.epsilon, self.dtype = design.depth, design.epsilon, dtype
        self.stream_dtype = torch.float16 if dtype == torch.float16 else torch.float32  # bf16 is too coarse for sums
        blocks = under(state, design.names.blocks)
        if under(blocks, f"{design.depth}."):
            raise KeyError("there are more blocks than the architecture has")
        self.blocks = nn.ModuleList(Block(under(blocks, f"{j}."), design, dtype) for j in range(design.depth))

    def norms(self) -> Tensor:
        """A copy of every block's LayerNorms (depth, 2, [gain, bias], width), on the CPU."""
        pairs = [[torch.stack(block.norm_1.tensors), torch.stack(block.norm_2.tensors)] for block in self._blocks()]
        return torch.stack([torch.stack(pair) for pair in pairs]).cpu()

    def round_gradients(self, dtype: torch.dtype | None) -> None:
        """From now on, the blocks' backward passes on a CPU multiply in `dtype`. Their forward passes do not change."""
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.backward_dtype = dtype

    def _blocks(self) -> Iterator[Block]:
        return (block for block in self.blocks if isinstance(block, Block))

    def forward(
        self,
        stream: Stream,
        blocks: range,
        adaptation: Adaptation = FROZEN,
        edits: Mapping[int, list[Edit]] | None = None,
        reach: Tensor | None = None,
        keep: Edit | None = None,
    ) -> Stream:
        """Run `blocks` on the stream, which may be overwritten.

        Args:
            edits: By block, what to do to the states before it.
            reach: The attention pattern of packed text.
            keep: Picks the slots that will be read. The stack's last block finishes only those.
        """
        for index in blocks:
            for edit in (edits or {}).get(index, []):
                stream = Stream(edit(stream.value()))
            last = index + 1 == self.depth
            weights = {"low_rank": adaptation.low_rank.get(index), "norms": adaptation.norms.get(index)}
            stream = self.blocks[index](stream, reach, keep if last else None, **weights)
        return stream


def appended(tokens: Tokens | None) -> dict[int, list[Edit]]:
    """The edits that put `tokens` at the end of every row. Where all slots see each other, the place is immaterial."""
    if tokens is None:
        return {}

    def edit(block: int, states: Tensor) -> Tensor:
        values = tokens.values[block - tokens.first].to(states.dtype).expand(states.shape[0], -1, -1)
        if block == tokens.first:
            return torch.cat([states, values], 1)
        others, own = states[:, : -tokens.count], states[:, -tokens.count :]
        return torch.cat([others, values if tokens.share == 1 else own.lerp(values, tokens.share)], 1)

    return {block: [partial(edit, block)] for block in tokens.blocks}
