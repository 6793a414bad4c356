"""`atprompt keys`."""

from argparse import ArgumentParser, Namespace


def keys_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trainer", nargs="?", help="only the keys that this trainer reads")
    parser.add_argument("--format", choices=["terminal", "markdown"], default="terminal")


def keys(args: Namespace) -> None:
    from atprompt.engine.reference import key_sheets

    print(*(getattr(sheet, args.format)() for sheet in key_sheets(args.trainer)), sep="\n", end="")
