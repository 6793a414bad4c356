"""Arguments that several commands share."""

import os
import re
from argparse import ArgumentParser, Namespace
from itertools import islice
from pathlib import Path
from typing import Any

KEY = (
    r"(DATASET|DATALOADER|INPUT|MODEL|OPTIM|TRAIN|TRAINER|TEST)(\.[A-Z0-9_]+)+|SEED|USE_CUDA|VERBOSE|RESUME|OUTPUT_DIR"
)
BACKBONE_HELP = "ViT-B/16, ViT-B/32, ViT-L/14, RN50, RN101, ARCHITECTURE:TAG of open_clip, or a local path"


def add_root(parser: ArgumentParser) -> None:
    parser.add_argument("--root", default=os.environ.get("DATA", ""), help="the folder of datasets (default: $DATA)")


def add_run_arguments(parser: ArgumentParser) -> None:
    """For commands that choose their runs' folders themselves. Call it last: the pairs end the command line."""
    add_root(parser)
    output = os.environ.get("OUTPUT") or "output"
    parser.add_argument(
        "-o", "--output", type=Path, default=output, help="the folder of runs (default: $OUTPUT, else output)"
    )
    parser.add_argument("--backbone", help=BACKBONE_HELP)
    add_pairs(parser)


def add_pairs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "pairs", nargs="*", default=[], metavar="KEY VALUE", help="config settings, which override all others"
    )


def run_settings(args: Namespace) -> dict[str, Any]:
    from atprompt.config.merge import read_pairs

    return ({"MODEL.BACKBONE.NAME": args.backbone} if args.backbone else {}) | read_pairs(args.pairs)


def split_pairs(words: list[str]) -> tuple[list[str], list[str]]:
    """Take the KEY VALUE pairs out of a command line, so that a flag with many values does not swallow them."""
    rest: list[str] = []
    pairs, remaining = [], iter(words)
    for word in remaining:
        if re.fullmatch(KEY, word) and rest[-1:] != ["--vary"]:
            pairs += [word, *islice(remaining, 1)]
        else:
            rest.append(word)
    return rest, pairs
