"""Time atprompt beside a plain baseline, on random weights and generated images.

    python benchmarks/run.py                    # every suite that suits this machine
    python benchmarks/run.py targets papers     # some suites

Results are merged into benchmarks/results/DEVICE.json. `python benchmarks/publish.py` puts them into the docs.
"""

import argparse
import json
import os
import platform
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import processes
import steps
import torch

from atprompt.files import write_json

SUITES = {
    "towers": steps.towers,
    "targets": steps.targets,
    "trainers": steps.trainers,
    "papers": processes.papers,
    "sweep": processes.sweep,
    "classifier": processes.classifier,
    "imagenet": processes.imagenet,
    "limits": processes.limits,
}
ON_CPU = ["towers", "trainers", "classifier", "limits"]  # the others take hours there


def main():
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--classes", nargs="+", type=int, default=[10, 100, 1000] if gpu else [10])
    parser.add_argument("--trainers", nargs="+")
    parser.add_argument("--predicted", type=int, default=10_000 if gpu else 100, help="images for `predict` of many")
    parser.add_argument("--no-baseline", dest="baseline", action="store_false")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path(__file__).parent / f"results/{'gpu' if gpu else 'cpu'}.json"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"unknown suites {sorted(unknown)}; choose from {', '.join(SUITES)}")

    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    device = torch.cuda.get_device_name() if gpu else f"{platform.machine()} CPU"
    machine = f"{device}, {os.cpu_count()} CPU cores, PyTorch {torch.__version__.partition('+')[0]}"
    flags = "".join(f" {word}" for word in sys.argv[1:] if word not in SUITES)
    with TemporaryDirectory() as work:
        os.environ["ATPROMPT_CACHE"] = f"{work}/cache"
        for suite in options.suites or (SUITES if gpu else ON_CPU):
            results[suite] = {"machine": machine, "flags": flags, "rows": []}
            for row in SUITES[suite](Path(work), options):
                results[suite]["rows"].append(
                    {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
                )
                print(suite, results[suite]["rows"][-1], flush=True)
                write_json(options.output, results)


if __name__ == "__main__":
    main()
