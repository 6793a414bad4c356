"""The `atprompt` command. Each module here declares arguments, and imports PyTorch only once it has work to do."""

import argparse
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from atprompt import __version__
from atprompt.cli.common import split_pairs
from atprompt.errors import UserError

# Command: its module, and what it does. The module has `<command>_arguments(parser)` and `<command>(args)`.
COMMANDS = {
    "fit": ("classifier", "train a classifier on a folder or table of images"),
    "predict": ("classifier", "classify images with a trained model"),
    "evaluate": ("classifier", "score a trained model on labelled images"),
    "export": ("classifier", "write a model's class weights, or the model as ONNX"),
    "train": ("training", "train or test one run, with CoOp's flags and keys"),
    "protocol": ("training", "run one step of a paper's protocol, as the scripts do"),
    "attributes": ("discovery", "get attribute bases, from a language model or from the paper"),
    "search": ("discovery", "search for the best attributes, and optionally train with them"),
    "profile": ("experiments", "score and plot how meta tokens cluster by augmentation"),
    "reproduce": ("experiments", "run a table of either paper, or a comparison with later methods"),
    "sweep": ("experiments", "run a grid of your own"),
    "report": ("experiments", "turn finished runs into tables and charts"),
    "inspect": ("experiments", "show a run's prompt, its nearest words, and the classes that gained and lost"),
    "keys": ("keys", "list the config keys, with their defaults and meanings"),
    "data": ("storage", "download, check or list datasets"),
    "cache": ("storage", "show or clear the feature store"),
}


def _add_imports(parser: argparse.ArgumentParser) -> None:
    meaning = "a Python file with trainers or datasets of your own; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=meaning)


def _import_files(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Before the other arguments are read, since `--help` may ask about a trainer in those files."""
    early = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    _add_imports(early)
    for file in early.parse_known_args(words)[0].imports:
        from atprompt.host.plugins import import_file

        try:
            import_file(file)
        except UserError as error:
            parser.error(str(error))


def _add_trainers_keys(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Let `--trainer NAME --help` end with that trainer's keys. Only then does help wait for PyTorch."""
    if {"-h", "--help"} & set(words) and "--trainer" in words[:-1]:
        from atprompt.engine.reference import own_sheet

        parser.formatter_class = argparse.RawDescriptionHelpFormatter
        try:
            parser.epilog = own_sheet(words[words.index("--trainer") + 1]).terminal().replace("%", "%%")
        except UserError as error:
            parser.error(str(error))


def _import_pytorch() -> None:
    """Its objects last as long as the process. Hidden from the garbage collector, they cost 0.4 s less."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module("torch")
        gc.freeze()
        gc.enable()


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # files and pipes get UTF-8; a terminal, whatever it can show
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    listed = "\n".join(f"  {name:12}{purpose}" for name, (_, purpose) in COMMANDS.items())
    top = argparse.ArgumentParser(
        "atprompt",
        description="Prompt learning for CLIP.",
        epilog=f"commands:\n{listed}\n\nRun `atprompt COMMAND --help` for more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    command = top.parse_args(argv[:1]).command
    home, purpose = COMMANDS[command]
    module = import_module(f"atprompt.cli.{home}")
    parser = argparse.ArgumentParser(
        f"atprompt {command}", description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    getattr(module, f"{command}_arguments")(parser)
    words, pairs = split_pairs(argv[1:]) if parser.get_default("pairs") is not None else (argv[1:], [])
    _add_imports(parser)
    _import_files(parser, words)
    _add_trainers_keys(parser, words)
    args = parser.parse_intermixed_args(words)
    if pairs:
        args.pairs = [*args.pairs, *pairs]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            if home != "storage":
                _import_pytorch()
            status = getattr(module, command)(args)
    except BrokenPipeError:  # as in `atprompt predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        print("Interrupted. A training command goes on from its last checkpoint when run again.", file=sys.stderr)
        status = 130
    sys.exit(status or 0)
