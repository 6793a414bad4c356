"""Arguments that several commands share."""

import os
import re
from argparse import ArgumentParser, Namespace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

KEY = (
    r"(DATASET|DATALOADER|INPUT|MODEL|OPTIM|TRAIN|TRAINER|TEST)(\.[A-Z0-9_]+)+|SEED|USE_CUDA|VERBOSE|RESUME|OUTPUT_DIR"
)
BACKBONE_HELP = (
    "such as ViT-B/16, RN50 or SigLIP2-B/16; open_clip's ARCHITECTURE:TAG; hf-hub:NAME; timm:NAME; or a path"
)
IF_CHANGED = "TRAIN.IF_CHANGED"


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
    add_if_changed(parser)
    add_pairs(parser)


def add_if_changed(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "if a folder holds a run of other code, weights or data, which is otherwise refused"
    )
    add = partial(group.add_mutually_exclusive_group().add_argument, dest="if_changed", action="store_const")
    add("--retrain", const="retrain", help="run it afresh, and move its old files into replaced/")
    add("--keep-results", const="keep", help="go on with what it holds")


def add_pairs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "pairs",
        nargs="*",
        default=[],
        metavar="KEY VALUE",
        help="config settings, which override all others; see: atprompt keys",
    )


def run_settings(args: Namespace) -> dict[str, Any]:
    from atprompt.config.reading import read_pairs

    flags = {"MODEL.BACKBONE.NAME": args.backbone, IF_CHANGED: args.if_changed}
    return {key: value for key, value in flags.items() if value} | read_pairs(args.pairs)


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
