"""Time atprompt beside its peers and a plain baseline, on random weights and generated images.

    python benchmarks/run.py                    # every suite that suits this machine
    python benchmarks/run.py targets papers     # some suites

Results are merged into benchmarks/results/DEVICE.json. `python benchmarks/publish.py` puts them into the docs.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import growth
import peers
import processes
import steps
import torch
from bench import GPU, Bench
from hardware import machine
from pages import RESULTS

from atprompt.files import write_json

SUITES = {
    suite.__name__: suite
    for suite in [
        *(peers.peers, steps.towers, steps.targets, steps.trainers),
        *(processes.papers, processes.sweep, processes.imagenet),
        *(processes.classifier, processes.limits, processes.startup, processes.defaults),
        *(growth.commands, growth.python),
    ]
}
ON_GPU = ["towers", "targets", "trainers", "papers", "sweep", "imagenet", "classifier"]
ON_CPU = ["peers", "trainers", "classifier", "limits", "startup", "commands", "python"]


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--classes", nargs="+", type=int, default=[10, 100, 1000] if GPU else [10])
    parser.add_argument("--trainers", nargs="+")
    parser.add_argument("--predicted", type=int, default=10_000 if GPU else 100, help="images for `predict` of many")
    parser.add_argument("--no-baseline", dest="baseline", action="store_false")
    parser.add_argument("--against", metavar="PYTHON", help="of another installation, for `startup` and `defaults`")
    parser.add_argument("--cpu-time", action="store_true", help="run one thread and count its time, on a busy machine")
    parser.add_argument("--miniature", action="store_true", help="check that the suites run; the times mean nothing")
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args(words)
    unknown = set(options.suites) - SUITES.keys()
    if unknown:
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(SUITES)}")
    if options.miniature and not options.output:
        parser.error("--miniature needs --output, so that it replaces no real result")
    return vars(options)


def rounded(row):
    return {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}


def main(words):
    options = parse(words)
    suites = options.pop("suites") or (ON_GPU if GPU else ON_CPU)
    output = options.pop("output") or RESULTS / ("gpu.json" if GPU else "cpu.json")
    results = json.loads(output.read_text(encoding="utf-8")) if output.exists() else {}
    flags = "".join(" PYTHON" if word == options["against"] else f" {word}" for word in words if word not in SUITES)
    with TemporaryDirectory() as work, mock.patch.dict(os.environ, ATPROMPT_CACHE=f"{work}/cache"):
        bench = Bench(Path(work), **options)
        if bench.cpu_time:
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_num_threads(1)
        for suite in suites:
            results[suite] = {"machine": machine(bench.cpu_time), "flags": flags, "rows": []}
            for row in SUITES[suite](bench):
                results[suite]["rows"].append(rounded(row))
                print(suite, rounded(row), flush=True)
                write_json(output, results)


if __name__ == "__main__":
    main(sys.argv[1:])
