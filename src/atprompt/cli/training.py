"""`atprompt train` and `atprompt protocol`."""

import os
from argparse import ArgumentParser, Namespace

from atprompt.cli.common import BACKBONE_HELP, add_pairs, add_run_arguments, run_settings

FLAG_KEYS = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
    "head": "MODEL.HEAD.NAME",
    "transforms": "INPUT.TRANSFORMS",
    "source_domains": "DATASET.SOURCE_DOMAINS",
    "target_domains": "DATASET.TARGET_DOMAINS",
}
STEPS = ["base2new_train", "base2new_test", "xd_train", "xd_test", "fewshot"]


def train_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--trainer", help="such as ATPCoOp, ATPMaPLe, AAPL or ZeroshotCLIP")
    add("--dataset", help="short for --dataset-config-file configs/datasets/DATASET.yaml")
    add("--root", help="the folder of datasets (default: $DATA)")
    add("--output-dir", help="the run's folder")
    add("--seed", type=int, help="0 or more; without it, one is drawn and recorded")
    add("--backbone", help=BACKBONE_HELP)
    add("--dataset-config-file", metavar="FILE")
    add("--config-file", metavar="FILE", help="the method's config; configs/... also finds the packaged ones")
    add("--resume", metavar="DIR", help="go on from another folder's checkpoint; a run's own is used without asking")
    add("--eval-only", action="store_true", help="only test")
    add("--model-dir", default="", metavar="DIR", help="the model to test: a run of ours or of the authors' code")
    add("--load-epoch", type=int, metavar="N", help="the epoch to test (default: the run's final model)")
    add("--no-train", action="store_true", help="build the run and print its config, and write nothing")
    add("--transforms", nargs="+", help="Dassl's training transforms")
    add("--source-domains", nargs="+", help="for Dassl's own datasets")
    add("--target-domains", nargs="+", help="for Dassl's own datasets")
    add("--head", help="a flag of CoOp's that prompt learning has no use for; it is refused")
    add_pairs(parser)


def train(args: Namespace) -> None:
    from atprompt import registry
    from atprompt.config.merge import merge, read_config, read_pairs
    from atprompt.engine.run import run

    files = [read_config(file) for file in (args.dataset_config_file, args.config_file) if file]
    flags = {key: getattr(args, flag) for flag, key in FLAG_KEYS.items() if getattr(args, flag) not in (None, "")}
    if args.dataset:
        flags["DATASET.NAME"] = registry.dataset(args.dataset).__name__
    run(merge([*files, flags, read_pairs(args.pairs)]), args.eval_only, args.model_dir, args.load_epoch, args.no_train)


def protocol_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("step", choices=STEPS, help="xd is cross-dataset transfer and domain generalisation")
    add("dataset", help="such as eurosat; for xd_test, the target")
    add("seed", type=int)
    add("--trainer", default=os.environ.get("TRAINER") or "ATPCoOp", help="default: $TRAINER, else ATPCoOp")
    add("--shots", type=int, default=16, help="training images per class (default: 16)")
    add("--source", help="the dataset that xd_test's model was trained on (default: imagenet)")
    add("--config-file", metavar="FILE", help="a method config of your own")
    add("--load-epoch", type=int, metavar="N", help="the epoch to test (default: the final model)")
    add("--no-train", action="store_true", help="build the run and print its config, and write nothing")
    add_run_arguments(parser)


def protocol(args: Namespace) -> None:
    from atprompt.config.merge import read_config
    from atprompt.errors import require
    from atprompt.experiments.protocols import Cell

    require(not args.source or args.step == "xd_test", "--source is only for xd_test.")
    settings = (read_config(args.config_file) if args.config_file else {}) | run_settings(args)
    cell = Cell.of_step(args.step, args.dataset, args.trainer, args.seed, args.shots, settings, args.source)
    job = cell.jobs(args.output, args.root)[-1 if args.step.endswith("_test") else 0]
    job.run(args.load_epoch, args.no_train)
