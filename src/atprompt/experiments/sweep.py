"""Run many runs in one process: skip the finished, go on past the failed."""

import gc
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from atprompt.console import say, silenced
from atprompt.errors import UserError
from atprompt.experiments.protocols import Job
from atprompt.host import plugins

FINISHED = "finished already"
_ONE_AT_A_TIME = threading.Lock()  # a cluster's worker may have several threads, but a run owns the device and stdout


class Outcome(NamedTuple):
    folder: Path
    summary: str
    failed: bool = False


Runner = Callable[[list[list[Job]]], Iterable[Outcome]]


def run_job(job: Job) -> Outcome:
    started = time.monotonic()
    try:
        with _ONE_AT_A_TIME, silenced(bars=True):
            if not job.has_data() and job.is_finished():  # with its data at hand, a finished run compares that too
                return Outcome(job.folder, FINISHED)
            results, was_finished = job.run()
    except Exception as error:  # one run's failure, of any kind, must not stop the others
        if not isinstance(error, UserError | OSError):
            traceback.print_exc()
        gc.collect()
        return Outcome(job.folder, " ".join(str(error).split()) or type(error).__name__, failed=True)
    if was_finished:
        return Outcome(job.folder, FINISHED)
    accuracy = f"accuracy {results['accuracy']:.2f}% " if "accuracy" in results else ""
    return Outcome(job.folder, f"{accuracy}in {time.monotonic() - started:.1f} s")


def run_here(groups: list[list[Job]]) -> Iterator[Outcome]:
    failed: set[Path] = set()
    for job in (job for group in groups for job in group):
        orphan = Path(job.model_dir) in failed
        outcome = Outcome(job.folder, "its training run failed", failed=True) if orphan else run_job(job)
        if outcome.failed:
            failed.add(job.folder)
        yield outcome


def run_group(jobs: list[Job], imports: dict[str, str]) -> list[Outcome]:
    """A cluster's task. `imports` are the files that the command was given with --import."""
    try:
        with _ONE_AT_A_TIME:
            plugins.import_same(imports)
    except UserError as error:
        return [Outcome(job.folder, str(error), failed=True) for job in jobs]
    return list(run_here([jobs]))


def run_all(groups: list[list[Job]], output: Path, runner: Runner = run_here) -> list[Outcome]:
    """Print a line per run, and return those that failed."""
    total, failures = sum(map(len, groups)), []
    for count, outcome in enumerate(runner(groups), 1):
        place = outcome.folder.relative_to(output.absolute())
        say(f"[{count}/{total}] {place}: {'FAILED' if outcome.failed else outcome.summary}")
        if outcome.failed:
            failures.append(outcome)
    return failures
