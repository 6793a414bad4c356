"""`atprompt reproduce`, `sweep`, `report`, `inspect` and `profile`."""

import re
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atprompt.cli.common import IF_CHANGED, add_run_arguments, run_settings
from atprompt.errors import require

if TYPE_CHECKING:
    from atprompt.experiments.tables import Table


def _add_selection(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--datasets", nargs="+", default=[], metavar="ID")
    add("--trainers", nargs="+", default=[], metavar="NAME")
    add("--seeds", nargs="+", type=int, default=[], metavar="N", help="default: 1 2 3")
    add("--controls", action="store_true", help="also run each ATP row without its words, to report the paired gain")
    add("--dry-run", action="store_true", help="sum up the runs, their rough time and the missing data")
    add("--list", action="store_true", help="with --dry-run, list every run too")
    add(
        "--workers",
        default="",
        metavar="N",
        help="run on a local Dask cluster of N processes, or of one per GPU with 'gpus'",
    )
    add("--scheduler", default="", metavar="ADDRESS", help="run on an existing Dask cluster")
    add_run_arguments(parser)


def _execute(table: Table, args: Namespace, settings: dict[str, Any]) -> int:
    """Run `table`, with `settings` over each of its rows."""
    from atprompt.config.recipes import transfer_source
    from atprompt.data.dataset import DATASETS
    from atprompt.experiments import places, planning, sweep
    from atprompt.experiments.cluster import run_on_cluster
    from atprompt.experiments.findings import Findings
    from atprompt.experiments.preview import preview
    from atprompt.experiments.report import Report
    from atprompt.runs.folder import RunFolder

    require(not (args.workers and args.scheduler), "Give either --workers or --scheduler.")
    require(args.dry_run or not args.list, "--list goes with --dry-run.")
    table.overrides = dict(settings)
    if_changed = {IF_CHANGED: table.overrides.pop(IF_CHANGED, "refuse")}  # no part of the table
    naming = {key: value for key, value in table.overrides.items() if key != places.TITLE}
    if naming:
        table.name += f"@{planning.slug(naming)}"
    if table.protocol == "transfer":
        table.source = DATASETS[table.source or transfer_source()].id
    if args.controls:
        table.add_controls()
        require(
            any(row.control_of for row in table.rows), "--controls needs a trainer with attributes, such as ATPCoOp."
        )
    groups = planning.plan(table, args.output, args.root, args.datasets, args.trainers, args.seeds)
    groups = [[replace(job, settings=job.settings | if_changed) for job in group] for group in groups]
    if args.dry_run:
        preview(table, groups, args.output, args.root, args.list)
        return 0
    table.save(args.output)
    on_cluster = partial(run_on_cluster, scheduler=args.scheduler, workers=args.workers)
    failures = sweep.run_all(groups, args.output, on_cluster if args.workers or args.scheduler else sweep.run_here)
    if not any(RunFolder(failure.folder).finished for failure in failures):  # or the table would show stale results
        sheets = Report(Findings(args.output, table)).sheets(brief=True)
        print("", *(sheet.terminal() for sheet in sheets if sheet.rows), sep="\n")
        print(f"For Markdown, CSV, LaTeX and charts: atprompt report {args.output}")
    for failure in failures:
        print(f"Failed: {failure.folder}: {failure.summary}", file=sys.stderr)
    return int(bool(failures))


def reproduce_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "table", nargs="?", help="such as atprompt-1, aapl-2, base2new or fewshot; without one, all are listed"
    )
    _add_selection(parser)


def reproduce(args: Namespace) -> int:
    from atprompt.experiments.tables import described_tables, paper_table

    if not args.table:
        print("\n".join(f"{name:15}{table['title']}" for name, table in described_tables().items()))
        return 0
    return _execute(paper_table(args.table), args, run_settings(args))


def sweep_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--protocol", choices=["base2new", "transfer", "fewshot"], default="base2new")
    add("--shots", nargs="+", type=int, metavar="K", help="default: 16, and 1 2 4 8 16 for fewshot")
    add("--source", default="", metavar="ID", help="the dataset that transfer trains on (default: imagenet)")
    add(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("KEY", "VALUE"),
        help="try each value of a setting; may be repeated",
    )
    add("--config-file", metavar="FILE", help="settings for every trainer that reads them; --vary and pairs win")
    add("--name", help="the table's name in reports (default: from the grid)")
    _add_selection(parser)
    parser.epilog = "The defaults are the 11 benchmark datasets and ATPCoOp."


def sweep(args: Namespace) -> int:
    from atprompt.data.dataset import DATASETS
    from atprompt.engine.configure import read_config
    from atprompt.experiments.planning import slug
    from atprompt.experiments.tables import SEEDS, grid, paper_table

    require(all(len(words) > 1 for words in args.vary), "--vary takes a key and then its values.")
    require(not args.source or args.protocol == "transfer", "--source is only for --protocol transfer.")
    require(not args.name or re.fullmatch(r"\w[\w.-]*", args.name), "--name takes letters, digits, dots and dashes.")
    varied = {key: list(dict.fromkeys(values)) for key, *values in args.vary}
    require(not varied.keys() & run_settings(args).keys(), "A setting is both varied and fixed. Keep one.")
    datasets = list(dict.fromkeys(DATASETS[name].id for name in args.datasets)) or paper_table("atprompt-1").datasets
    trainers = list(dict.fromkeys(args.trainers or ["ATPCoOp"]))
    shots = sorted(set(args.shots or ([1, 2, 4, 8, 16] if args.protocol == "fewshot" else [16])))
    name = args.name or f"{args.protocol}-{slug({'grid': [datasets, trainers, shots, varied, args.source]})[-6:]}"
    table = grid(name, args.protocol, datasets, trainers, shots, varied)
    table.source, table.seeds = args.source, args.seeds or SEEDS
    from_file = read_config(args.config_file) if args.config_file else {}
    fixed = {key: value for key, value in from_file.items() if key not in varied}
    return _execute(table, args, fixed | run_settings(args))


def report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the output folder of sweeps or scripts; files go to DIR/report"
    )
    parser.add_argument(
        "--format", choices=["terminal", "markdown", "csv", "latex"], default="terminal", help="of what is printed"
    )
    parser.add_argument("--table", metavar="NAME", help="only this table")


def report(args: Namespace) -> None:
    from atprompt.errors import one_of
    from atprompt.experiments.findings import all_findings
    from atprompt.experiments.report import Report

    reports = {findings.table.name: Report(findings) for findings in all_findings(args.folder)}
    require(reports, f"{args.folder} holds no finished runs of `atprompt reproduce`, `atprompt sweep` or the scripts.")
    for name in [one_of("table", args.table, reports)] if args.table else reports:
        reports[name].write(args.folder / "report")
        if args.format == "csv":
            print(reports[name].csv(), end="")
        else:
            tables = reports[name].sheets() if args.format == "terminal" else reports[name].for_paper
            print(*(getattr(table, args.format)() for table in tables), sep="\n")
    print(f"Tables and charts are in {args.folder / 'report'}", file=sys.stderr)


def inspect_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, a saved model, or a checkpoint of the authors' code")
    add("--words", type=int, default=5, metavar="N", help="nearest words for each soft token (default: 5)")
    add("--root", default="", help="the run's data, if it has moved")
    add("--backbone", default="", help="the run's backbone, if it has moved")


def inspect(args: Namespace) -> None:
    require(0 < args.words <= 100, "--words takes a number from 1 to 100.")
    from atprompt.experiments.inspection import inspect_run

    sheets = inspect_run(args.run, args.words, args.root, args.backbone)
    print(*(sheet.terminal() for sheet in sheets), sep="\n", end="")


def profile_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="one or two CoCoOp-family runs, or a sweep's output folder")
    add("-o", "--output", type=Path, metavar="DIR", help="default: profile/ in the first RUN")
    add("--color-by", choices=["augmentation", "class"], help="default: a picture of each")
    add("--augmentations", nargs="+", default=["all"], metavar="NAME", help="names, or good or bad (default: all 14)")
    add("--dataset", default="", help="for a checkpoint of the authors' code, which does not record it")
    add("--root", default="", help="the folder of datasets (default: $DATA, else the run's), or your moved images")


def profile(args: Namespace) -> None:
    from atprompt.attributes import profile_charts, profiles

    require(len(args.runs) <= 2, "Give one run, or two to compare.")
    first = args.runs[0]
    folder = args.output or (first if first.is_dir() else first.parent) / "profile"
    if (first / "base2new").is_dir():
        require(
            len(args.runs) == 1 and not (args.dataset or args.color_by),
            "A sweep's folder goes alone, without --dataset or --color-by.",
        )
        profile_charts.correlate(profiles.gains(first, args.root, args.augmentations), folder)
    else:
        profiled = [profiles.profile_run(run, args.root, args.dataset, args.augmentations) for run in args.runs]
        profile_charts.compare(profiled, folder, [args.color_by] if args.color_by else ["augmentation", "class"])
    print(f"Scores and pictures are in {folder}")
