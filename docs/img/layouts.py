"""Draws layouts.png from the layouts themselves."""

from pathlib import Path

from atprompt import charts
from atprompt.prompts.layout import CONTEXT, Anchor, Soft, attribute_layout, context_layout

WORDS = ["color", "shape"]
LAYOUTS = {
    "CoOp, CoCoOp, KgCoOp, PromptSRC, AAPL": context_layout(4),
    "CoOp, class in the middle": context_layout(4, "middle"),
    "CoOp, class at the front": context_layout(4, "front"),
    "MaPLe": context_layout(2, words="of a"),
    "ATPrompt, on every method": attribute_layout(WORDS, 2, 2),
    "class in the middle": attribute_layout(WORDS, 2, 2, "middle"),
    "class at the front": attribute_layout(WORDS, 2, 2, "front"),
    **{
        placement: attribute_layout(WORDS, 2, 2, placement=placement)
        for placement in ("adjacent_front", "adjacent_middle", "adjacent_end", "separate")
    },
    "matched control": attribute_layout(WORDS, 2, 2, words=False),
}
COLOURS = {
    "class soft token": "#9ecae1",
    "attribute soft token": "#fdd0a2",
    "attribute": "#fd8d3c",
    "fixed text": "#e5e5e5",
}


def box(segment):
    if isinstance(segment, Soft):
        return (
            ("T", "class soft token", 1)
            if segment.block == CONTEXT
            else (f"A{segment.block[3:]}", "attribute soft token", 1)
        )
    if isinstance(segment, Anchor):
        return segment.word, "attribute", 1.8
    text = segment.text.replace("{}", "CLASS")
    return text, "fixed text", 0.6 + 0.25 * len(text)


with charts.figure(Path(__file__).with_suffix(".png"), size=(9, 5)) as (axes,):
    bars = {}
    for row, layout in enumerate(LAYOUTS.values()):
        left = 0
        for text, kind, width in map(box, layout):
            bars[kind] = axes.barh(row, width - 0.1, 0.7, left, color=COLOURS[kind])
            axes.text(left + width / 2 - 0.05, row, text, ha="center", va="center")
            left += width
    axes.set_yticks(range(len(LAYOUTS)), LAYOUTS)
    axes.set(xticks=[], ylim=(len(LAYOUTS) - 0.5, -0.5))
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    axes.figure.legend(bars.values(), bars, loc="outside lower center", ncols=4, frameon=False)
