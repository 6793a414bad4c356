"""`atprompt attributes` and `atprompt search`."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from atprompt.cli.common import add_root, add_run_arguments, run_settings
from atprompt.errors import require

BASES, SEARCH = "TRAINER.SEARCH.BASES", "AttributeSearch"
SHOTS, CLASSES = "DATASET.NUM_SHOTS", "DATASET.SUBSAMPLE_CLASSES"
SET_BY_SEARCH = ("SEED", "OUTPUT_DIR", "TRAINER.NAME", "DATASET.NAME")
COUNT, BATCH, TIMEOUT = 5, 20, 120.0


def _add_language_model(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "language model", "Nothing is sent without --base-url. The key is read from OPENAI_API_KEY."
    ).add_argument
    add("--base-url", metavar="URL", help="an OpenAI-compatible endpoint, such as https://api.openai.com/v1")
    add("--model", help="the model's name at that endpoint")
    add("-n", "--count", type=int, metavar="N", help=f"how many bases (default: {COUNT})")
    add("--batch-size", type=int, metavar="N", help=f"classes in a request (default: {BATCH})")
    add("--timeout", type=float, metavar="SECONDS", help=f"for each request (default: {TIMEOUT:g})")


def _asks(args: Namespace) -> bool:
    numbers = [number for number in (args.count, args.batch_size, args.timeout) if number is not None]
    require(bool(args.base_url) == bool(args.model), "To ask a language model, give both --base-url and --model.")
    require(args.base_url or not numbers, "--count, --batch-size and --timeout need --base-url and --model.")
    require(all(number > 0 for number in numbers), "--count, --batch-size and --timeout must be above 0.")
    return bool(args.base_url)


def _query(args: Namespace, names: list[str], record: Path) -> list[str]:
    from atprompt.attributes.query import LanguageModel, query_bases
    from atprompt.files import write_json

    model = LanguageModel(args.base_url, args.model, args.timeout or TIMEOUT)
    bases = query_bases(model, names, args.count or COUNT, args.batch_size or BATCH)
    write_json(
        record,
        {
            "bases": bases,
            "classes": names,
            "base_url": model.base_url,
            "model": model.model,
            "transcript": model.transcript,
        },
    )
    print(f"The questions and replies are in {record}", file=sys.stderr)
    return bases


def _usual(dataset: str) -> dict[str, Any]:
    from atprompt.data.dataset import DATASETS
    from atprompt.engine.declaration import TRAINERS
    from atprompt.engine.recipe import recipe

    return recipe(TRAINERS[SEARCH], dataset and DATASETS[dataset].__name__)


def _searched_classes(dataset: str, root: str, chosen: str | None = None) -> list[str]:
    """The names that a search sees. Unless the classes are `chosen`, those of a benchmark are its base ones."""
    from atprompt.data.dataset import DATASETS

    return DATASETS[dataset].names(root, chosen if chosen in ("base", "all") else _usual(dataset)[CLASSES])


def attributes_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--dataset", default="", help="use this dataset's base class names")
    add("--classes", nargs="+", metavar="NAME")
    add("--classes-file", type=Path, metavar="FILE", help="one name a line")
    add("-o", "--output", type=Path, metavar="FILE", help="for the bases and the transcript (default: attributes.json)")
    add_root(parser)
    _add_language_model(parser)
    parser.epilog = "Without a language model, this prints the paper's bases for its datasets, or a general pool."


def attributes(args: Namespace) -> None:
    from atprompt.data.class_names import check_names
    from atprompt.data.spreadsheets import read_class_list
    from atprompt.files import read_json

    given = sum(map(bool, (args.dataset, args.classes, args.classes_file)))
    require(given <= 1, "Give one of --dataset, --classes and --classes-file.")
    if not _asks(args):
        require(
            not (args.classes or args.classes_file or args.output),
            "Class names and --output need a language model: give --base-url and --model.",
        )
        print(", ".join(_usual(args.dataset)[BASES]))
        return
    require(given, "Give the classes with --dataset, --classes or --classes-file.")
    if args.dataset:
        names = _searched_classes(args.dataset, args.root)
    else:
        names = args.classes or read_class_list(args.classes_file)
    check_names(names, distinct=False)
    record = args.output or Path("attributes.json")
    require(
        not record.exists() or "transcript" in read_json(record),
        f"{record} holds something else. Choose another --output.",
    )
    print(", ".join(_query(args, names, record)))


def search_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("dataset", help="such as eurosat")
    add(
        "--seeds",
        nargs="+",
        type=int,
        default=[1],
        metavar="N",
        help="with several, their agreement is reported (default: 1)",
    )
    add("--bases", nargs="+", metavar="WORD", help="default: the paper's for its datasets, else a general pool")
    add("--shots", type=int, default=16, help="training images a class (default: 16)")
    add("--train", metavar="TRAINER", help="then train and test this ATP trainer with the winner, on each seed")
    _add_language_model(parser)
    add_run_arguments(parser)


def search(args: Namespace) -> None:
    from atprompt.attributes.agreement import combine
    from atprompt.config.shared import ATTRIBUTES
    from atprompt.config.tree import convert
    from atprompt.data.dataset import DATASETS
    from atprompt.engine.configure import applicable
    from atprompt.experiments.planning import named, slug
    from atprompt.experiments.protocols import Cell, Job

    dataset, settings, seeds = DATASETS[args.dataset].id, run_settings(args), list(dict.fromkeys(args.seeds))
    _check_search(args, settings)
    shots = convert(SHOTS, settings.pop(SHOTS, args.shots), 0)

    def jobs(protocol: str, trainer: str, chosen: dict[str, Any]) -> list[Job]:
        cell, _ = named(Cell(protocol, dataset, trainer, 0, shots, applicable(trainer, chosen)), args.output, args.root)
        return [job for seed in seeds for job in replace(cell, seed=seed).jobs(args.output, args.root)]

    bases = args.bases
    if _asks(args):
        name = f"attributes-{slug({'model': args.model, 'count': args.count or COUNT})}.json"
        classes = _searched_classes(dataset, args.root, settings.get(CLASSES))
        bases = _query(args, classes, args.output / "search" / dataset / name)
    searches = jobs("search", SEARCH, settings | ({BASES: bases} if bases else {}))
    results = [job.run().results for job in searches]
    folder, found = searches[0].folder, results[0]
    if len(results) > 1:
        folder = folder.parent / f"combined-{'-'.join(map(str, sorted(seeds)))}"
        found = combine(folder, results)
    winner = found["attributes"]
    print(f"Searched attributes: {', '.join(winner)}\nTo use them: TRAINER.ATPROMPT.ATTRIBUTES_FROM {folder}")

    if args.train:
        protocol = "base2new" if results[0]["classes"] == "base" else "fewshot"
        settings.pop(CLASSES, None)  # the protocol chooses them for each of its runs
        for job in jobs(protocol, args.train, settings | {ATTRIBUTES: winner}):
            job.run()
            print(f"Results: {job.folder}")


def _check_search(args: Namespace, settings: dict[str, Any]) -> None:
    from atprompt.config.shared import ATTRIBUTES
    from atprompt.engine.configure import applicable
    from atprompt.engine.declaration import TRAINERS

    ways = [args.bases, args.base_url, BASES in settings]
    require(sum(map(bool, ways)) <= 1, "Give the bases in one way: --bases, or a language model.")
    require(
        not args.train or TRAINERS[args.train].anchored, "--train takes a trainer with attributes, such as ATPCoOp."
    )
    trainers = [SEARCH, args.train] if args.train else [SEARCH]
    for key in settings:
        require(key not in SET_BY_SEARCH, f"{key} is set by the search. Use its arguments, as --help lists them.")
        require(not key.startswith(ATTRIBUTES), "The search chooses the attributes. Give --bases.")
        require(
            any(key in applicable(trainer, settings) for trainer in trainers),
            f"{key} has no effect on these trainers. Remove it.",
        )
