"""Copy the results.json of finished runs into benchmarks/results/runs/, with their commit and hardware.

    python benchmarks/keep_runs.py output/
    python benchmarks/publish_runs.py

Run it on the machine that made the runs. A run that is kept already is left as it is.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from hardware import LIBRARY, processor
from pages import RESULTS

from atprompt.experiments.findings import all_findings
from atprompt.files import write

KEPT = RESULTS / "runs"


def current_commit():
    """With "-dirty" if files have changed since."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()


def hardware(run):
    device = run.training.results.get("device", "CPU")
    return f"{processor() if device == 'CPU' else device}, {LIBRARY}"


def main(words):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the folder of runs")
    parser.add_argument("--commit", help="of the code that made them (default: this checkout's)")
    options = parser.parse_args(words)
    commit = options.commit or current_commit()
    for findings in all_findings(options.output):
        for run in findings.runs:
            file = KEPT / run.folder.relative_to(options.output).with_suffix(".json")
            if not file.exists():
                chosen = {key: run.settings[key] for key in sorted(run.chosen)}
                record = {"commit": commit, "hardware": hardware(run), "chosen": chosen, "results": run.results}
                write(file, f"{json.dumps(record)}\n".encode())
                print(file.relative_to(KEPT))


if __name__ == "__main__":
    main(sys.argv[1:])
