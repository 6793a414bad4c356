"""A prompt is a sequence of segments. Every method and ablation is only a different sequence."""

from dataclasses import astuple, dataclass
from itertools import chain, groupby
from typing import Any

from atprompt.backbones.tokenizers import Tokenizer
from atprompt.errors import one_of, require

CONTEXT = "ctx"  # the block of class soft tokens, T in the papers
POSITIONS = ["end", "middle", "front"]
PLACEMENTS = ["interval", "adjacent_front", "adjacent_middle", "adjacent_end", "separate", "release"]


@dataclass(frozen=True)
class Text:
    """Fixed words, in which `{}` stands for the class name."""

    text: str


@dataclass(frozen=True)
class Anchor:
    """An attribute, of any number of tokens."""

    word: str


@dataclass(frozen=True)
class Token:
    """One vocabulary entry: what ATPrompt's release leaves of an attribute that has several."""

    id: int


@dataclass(frozen=True)
class Soft:
    """Token `index` of a named block of learned tokens."""

    block: str
    index: int


Segment = Text | Anchor | Token | Soft
Layout = list[Segment]


def soft(block: str, length: int) -> Layout:
    return [Soft(block, index) for index in range(length)]


def context_layout(length: int, position: str = "end", words: str = "") -> Layout:
    """CoOp: `T name .`, with the name at the end, middle or front of T. Fixed `words` may precede the name."""
    context = soft(CONTEXT, length)
    cut = {"end": length, "middle": length // 2, "front": 0}[one_of("class position", position, POSITIONS)]
    return _named(context[:cut], context[cut:], words)


def attribute_layout(
    attributes: list[str],
    attribute_length: int,
    length: int,
    position: str = "end",
    placement: str = "interval",
    words: bool = True,
    tokenizer: Tokenizer | None = None,
) -> Layout:
    """ATPrompt: `A_1 w_1 … A_K w_K T name .`, and the rearrangements of its Tables 5 and 10.

    Without `words` this is the matched control: the same soft tokens, and no attribute.
    Only the placement "release" needs a `tokenizer`.
    """
    one_of("class position", position, POSITIONS)
    one_of("attribute placement", placement, PLACEMENTS)
    require(attributes, "TRAINER.ATPROMPT.ATTRIBUTES is empty. Name an attribute, or use the trainer without ATP.")
    require(all(map(str.strip, attributes)), f"An attribute in {attributes} is blank. Remove it.")
    require(position == "end" or placement == "interval", f"Placement {placement} needs the class position 'end'.")
    require(words or placement == "interval", f"Placement {placement} moves the words that the control leaves out.")
    require(position != "middle" or len(attributes) > 1, "The class position 'middle' needs two attributes or more.")
    blocks = [soft(f"att{k + 1}", attribute_length) for k in range(len(attributes))]
    anchors: Layout = [Anchor(word) for word in attributes]
    context = soft(CONTEXT, length)
    if placement == "release":
        assert tokenizer
        return _release_layout(attributes, blocks, context, tokenizer)
    if placement == "interval":
        pairs = [[*block, anchor] if words else block for block, anchor in zip(blocks, anchors)]
        cut = {"end": len(pairs), "middle": (len(pairs) + 1) // 2, "front": 0}[position]
        return _named([*chain(*pairs[:cut]), *context], [*chain(*pairs[cut:])])
    tokens = [*chain(*blocks), *context]
    if placement == "separate":
        cut = (len(anchors) + 1) // 2
        return _named([*anchors[:cut], *tokens, *anchors[cut:]], [])
    cut = {"adjacent_front": 0, "adjacent_middle": len(tokens) // 2, "adjacent_end": len(tokens)}[placement]
    return _named([*tokens[:cut], *anchors, *tokens[cut:]], [])


def _named(before: Layout, after: Layout, words: str = "") -> Layout:
    name = f"{words} {{}}".strip()
    return [*before, Text(name), *after, Text(".")] if after else [*before, Text(f"{name}.")]


def _release_layout(attributes: list[str], blocks: list[Layout], context: Layout, tokenizer: Tokenizer) -> Layout:
    """The release writes `X X word … X X name.`, then puts soft tokens where they would be if words were one token."""
    sentence = " ".join(f"{'X ' * len(block)}{word}" for block, word in zip(blocks, attributes))
    layout: Layout = [Token(token) for token in tokenizer(sentence + " X" * len(context), opens=True)]
    start = 0
    for block in [*blocks, context]:
        layout[start : start + len(block)] = block
        start += len(block) + 1
    return _named(layout, [])


def fixed_tokens(
    segment: Text | Anchor | Token, tokenizer: Tokenizer, name: str = "", opens: bool = False
) -> tuple[int, ...]:
    """The tokens of a segment that is not learned, for the class `name`. `opens` says that it starts the prompt."""
    match segment:
        case Text(text):
            return tokenizer(text.replace("{}", name.replace("_", " ")), opens)
        case Anchor(word):
            tokens = tokenizer(word, opens)
            require(tokens, f"This backbone's tokenizer reads nothing in the attribute {word!r}. Use a word.")
            return tokens
        case Token(token):
            return (token,)


def describe(layout: Layout, tokenizer: Tokenizer | None = None) -> str:
    """For example `[att1×2] habitat [ctx×2] {}.` Only a layout with bare tokens needs a `tokenizer`."""

    def spelled(segment: Segment) -> str:
        if isinstance(segment, Token):
            assert tokenizer
            return tokenizer.decode([segment.id])
        return astuple(segment)[0]

    parts: list[str] = []
    for block, group in groupby(layout, lambda segment: segment.block if isinstance(segment, Soft) else None):
        run = list(group)
        parts += [f"[{block}×{len(run)}]"] if block else map(spelled, run)
    return " ".join(parts)


def to_json(layout: Layout) -> list[list[Any]]:
    return [[type(segment).__name__.lower(), *astuple(segment)] for segment in layout]


def from_json(segments: list[list[Any]]) -> Layout:
    kinds: dict[str, Any] = {"text": Text, "anchor": Anchor, "token": Token, "soft": Soft}
    return [kinds[kind](*values) for kind, *values in segments]
