"""`atprompt train` and `atprompt protocol`."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from atprompt.cli.common import BACKBONE_HELP, IF_CHANGED, add_if_changed, add_pairs, add_run_arguments
from atprompt.errors import require

if TYPE_CHECKING:
    from atprompt.config.layers import Layer
    from atprompt.releases.commands import Translation

FLAG_KEYS = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "shots": "DATASET.NUM_SHOTS",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
    "head": "MODEL.HEAD.NAME",
    "transforms": "INPUT.TRANSFORMS",
    "source_domains": "DATASET.SOURCE_DOMAINS",
    "target_domains": "DATASET.TARGET_DOMAINS",
    "alpha": "TRAINER.AAPL.ALPHA",
    "beta": "TRAINER.AAPL.BETA",
    "margin": "TRAINER.AAPL.MARGIN",
    "if_changed": IF_CHANGED,
}
LAST_EPOCH = -1  # as DePT's commands give it to --load-epoch
STEPS = {  # each with its protocol, and its stage of that
    "base2new_train": ("base2new", 0),
    "base2new_test": ("base2new", 1),
    "xd_train": ("transfer", 0),
    "xd_test": ("transfer", 1),
    "fewshot": ("fewshot", 0),
}


def _add_method_file(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--config-file", metavar="FILE", help="the method's config; configs/... also finds the packaged ones")
    add(
        "--defaults",
        choices=["ours", "release"],
        help="whose values the keys left out take (default: the release's, if --config-file is a release's)",
    )


def train_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--trainer", help="such as ATPCoOp, ATPMaPLe, AAPL or ZeroshotCLIP, or a release's name such as CoOp_ATP")
    add("--dataset", help="short for --dataset-config-file configs/datasets/DATASET.yaml")
    add("--root", help="the folder of datasets (default: $DATA)")
    add("--output-dir", help="the run's folder")
    add("--seed", type=int, help="0 or more; without it, one is drawn and recorded")
    add("--backbone", help=BACKBONE_HELP)
    add("--dataset-config-file", metavar="FILE")
    _add_method_file(parser)
    add("--resume", metavar="DIR", help="go on from another folder's checkpoint; a run's own is used without asking")
    add("--eval-only", action="store_true", help="only test")
    add("--model-dir", default="", metavar="DIR", help="the model to test: a run of ours or of the authors' code")
    add("--load-epoch", type=int, metavar="N", help="the epoch to test (default, or -1: the run's final model)")
    add("--no-train", action="store_true", help="build the run and print its config, and write nothing")
    add("--transforms", nargs="+", help="Dassl's training transforms")
    add("--source-domains", nargs="+", help="for Dassl's own datasets")
    add("--target-domains", nargs="+", help="for Dassl's own datasets")
    add("--head", help="a flag of CoOp's that prompt learning has no use for")
    for flag in ("alpha", "beta", "margin"):
        add(f"--{flag}", type=float, help=f"short for {FLAG_KEYS[flag]}")
    add_if_changed(parser)
    add_pairs(parser)
    parser.epilog = "With --trainer NAME, --help also lists that trainer's keys."


def train(args: Namespace) -> None:
    from atprompt.engine.configure import merge, read_flat
    from atprompt.engine.run import run
    from atprompt.releases import outputs

    dataset_file = read_flat(args.dataset_config_file) if args.dataset_config_file else {}
    command = _translate(args, dataset_file, _flags(args), tests_model=bool(args.eval_only and args.model_dir))
    layers = _layers(args, command)
    cfg = merge(layers)
    output = Path(cfg.OUTPUT_DIR)
    remarks = list(command.remarks)
    load_epoch = _load_epoch(args)

    may_share_folder = command.from_release and args.model_dir
    tested = f"{args.model_dir}, epoch {load_epoch or 'final'}, {cfg.DATASET.SUBSAMPLE_CLASSES} classes\n"
    folder = outputs.folder_for_test(output, tested) if may_share_folder else output
    if folder != output:
        remarks.append(f"{output} holds another test, so this one goes to {folder}.")
        cfg = merge([*layers, {"OUTPUT_DIR": str(folder)}])

    run(cfg, args.eval_only, args.model_dir, load_epoch, args.no_train, remarks)
    if may_share_folder:
        outputs.record_test(folder, tested)

    if command.second_test and not (args.no_train or cfg.TEST.NO_TEST):
        second = output / outputs.SECOND_TEST
        changes = command.second_test | {"OUTPUT_DIR": str(second), "RESUME": ""}
        run(merge([*layers, changes]), eval_only=True, model_dir=str(output))
        outputs.append_log(output, second)


def _load_epoch(args: Namespace) -> int | None:
    return None if args.load_epoch == LAST_EPOCH else args.load_epoch


def _flags(args: Namespace) -> dict[str, Any]:
    """The settings of those flags that the command has, and was given."""
    from atprompt.data.dataset import DATASETS

    flags = {key: getattr(args, flag, None) for flag, key in FLAG_KEYS.items()}
    flags["DATASET.NAME"] = args.dataset and DATASETS[args.dataset].__name__
    return {key: value for key, value in flags.items() if value not in (None, "")}


def _layers(args: Namespace, command: Translation) -> list[Layer]:
    """The translated settings, each under the name of its source. A release's script is not what its user typed."""
    from atprompt.config.layers import TYPED, Layer

    if command.from_release:
        return [Layer("the release's command", command.settings)]
    typed = {*_flags(args), *args.pairs[::2]}
    return [Layer(TYPED if key in typed else "a config file", {key: value}) for key, value in command.settings.items()]


def _translate(args: Namespace, weakest: dict[str, Any], flags: dict[str, Any], tests_model: bool) -> Translation:
    """The command in our names and keys, whether it was written for us or for a release.

    Later ones win: `weakest`, the method file, `flags`, and the pairs.
    """
    from atprompt.config.reading import read_pairs
    from atprompt.engine.configure import default_values, read_flat
    from atprompt.engine.declaration import TRAINERS
    from atprompt.releases.commands import Command, translate

    command = Command(
        dataset_file=weakest,
        method_file=read_flat(args.config_file) if args.config_file else {},
        flags=flags,
        pairs=read_pairs(args.pairs),
        tests_model=tests_model,
        release_defaults=args.defaults == "release" if args.defaults else None,
    )
    return translate(command, default_values(), TRAINERS.names())


def protocol_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("step", choices=STEPS, help="xd is cross-dataset transfer and domain generalisation")
    add("dataset", help="such as eurosat; for xd_test, the target")
    add("seed", type=int)
    add("--trainer", help="default: $TRAINER, else ATPCoOp")
    add("--shots", type=int, help="training images per class (default: 16)")
    add("--source", default="", help="the dataset that xd_test's model was trained on (default: imagenet)")
    _add_method_file(parser)
    add("--load-epoch", type=int, metavar="N", help="the epoch to test (default, or -1: the final model)")
    add("--no-train", action="store_true", help="build the run and print its config, and write nothing")
    add_run_arguments(parser)
    parser.set_defaults(root=None)  # a typed --root wins over the config file, and $DATA does not


def protocol(args: Namespace) -> None:
    from atprompt.experiments.protocols import CLASSES, Cell

    require(not args.source or args.step == "xd_test", "--source is only for xd_test.")
    name, stage = STEPS[args.step]
    environment = {"TRAINER.NAME": os.environ.get("TRAINER") or "ATPCoOp", "DATASET.ROOT": os.environ.get("DATA", "")}
    of_step = {"TRAINER.PROTOCOL": name, "DATASET.SUBSAMPLE_CLASSES": CLASSES[name][stage]}
    command = _translate(args, environment, _flags(args) | of_step, tests_model=stage > 0)
    if "OUTPUT_DIR" not in args.pairs[::2]:  # the step's folder wins over a file's, as its other settings do
        command.settings.pop("OUTPUT_DIR", None)

    cell = Cell.of(name, command.settings)
    cell = replace(cell, source=cell.dataset if args.step == "xd_train" else args.source)
    job = cell.jobs(args.output, "")[-1 if stage else 0]
    require(
        not (command.second_test or (command.from_release and job.from_source)),
        f"The release's {cell.trainer} has a protocol of its own. Give its settings to `atprompt train`.",
    )
    job.run(_load_epoch(args), args.no_train, command.remarks)
