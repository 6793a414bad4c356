"""What `--dry-run` prints: a sweep's rows with their schedules, the runs left, a rough time, and the missing data."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from atprompt.console import say
from atprompt.data.dataset import DATASETS
from atprompt.errors import UserError
from atprompt.experiments.effort import SCHEDULE_HEADER, schedule
from atprompt.experiments.estimate import Estimate
from atprompt.experiments.protocols import Job, resolved
from atprompt.experiments.tables import Table
from atprompt.formats import NONE, Sheet, duration

TO_RUN, FINISHED, CONFLICT = "to run", "finished", "conflict"


class Planned(NamedTuple):
    folder: Path  # under the output folder
    state: str
    settings: dict[str, Any]
    trains: bool
    seconds: float | None  # that are still to be spent on it, if that can be estimated


def preview(table: Table, groups: list[list[Job]], output: Path, root: str, listing: bool = False) -> None:
    """With `listing`, every run comes first. One that conflicts with its folder is always listed."""
    jobs = [job for group in groups for job in group]
    runs = _assess(jobs, output)
    for run in runs:
        if listing or run.state == CONFLICT:
            say(f"{run.state:9}{run.folder}")
    say(_by_row(table, runs).terminal())

    states = Counter(run.state for run in runs)
    counts = f"{states[TO_RUN]:,} to run, {states[FINISHED]:,} finished"
    conflicts = f", {states[CONFLICT]:,} in folders that hold other runs" if states[CONFLICT] else ""
    say(f"{len(runs):,} runs: {counts}{conflicts}." + ("" if listing else " Add --list to see each."))
    unknown = sum(run.seconds is None for run in runs)
    if states[TO_RUN] > unknown:
        say(f"Rough time on this machine, in one process: {duration(sum(run.seconds or 0 for run in runs))}.")
    if unknown:
        say(f"There is no estimate for {unknown:,} runs, as the size of their dataset or backbone is not known ahead.")
    _say_missing(jobs, root)


def _assess(jobs: list[Job], output: Path) -> list[Planned]:
    estimate, runs = Estimate(), []
    settings_by_cell: dict[Path, dict[str, Any]] = {}  # the seeds of a cell differ in nothing else
    for job in jobs:
        try:
            state = FINISHED if job.is_finished() else TO_RUN
        except UserError:
            state = CONFLICT
        if job.folder.parent not in settings_by_cell:
            settings_by_cell[job.folder.parent] = _settings(job)
        settings = settings_by_cell[job.folder.parent] | {"SEED": job.settings["SEED"]}
        seconds = estimate.seconds(settings, not job.model_dir) if state == TO_RUN else 0
        runs.append(Planned(job.folder.relative_to(output.absolute()), state, settings, not job.model_dir, seconds))
    return runs


def _settings(job: Job) -> dict[str, Any]:
    """What a job takes from the run that it follows is not there yet, and so is left out."""
    return resolved({key: value for key, value in job.settings.items() if key not in job.from_source})


def _by_row(table: Table, runs: list[Planned]) -> Sheet:
    rows = []
    for row in table.rows:
        parents = {Path(parent) for parents in row.folders.values() for parent in parents}
        own = [run for run in runs if run.folder.parent in parents]
        if own:
            seconds = sum(run.seconds or 0 for run in own)
            left = sum(run.state == TO_RUN for run in own)
            given = schedule([run.settings for run in own if run.trains])
            rows.append([row.label, *given, f"{left:,} of {len(own):,}", duration(seconds) if seconds else NONE])
    notes = ["Image features that several rows share are counted in the first."] if len(rows) > 1 else []
    return Sheet(table.title, ["Method", *SCHEDULE_HEADER, "Runs left", "Rough time"], rows, notes)


def _say_missing(jobs: list[Job], root: str) -> None:
    one_of_each = {DATASETS[job.settings["DATASET.NAME"]]: job for job in jobs}
    missing = [dataset for dataset, job in one_of_each.items() if not job.has_data()]
    downloads = [dataset.id for dataset in missing if dataset.can_download()]
    others = [dataset.id for dataset in missing if not dataset.can_download()]
    if downloads:
        say(f"Missing data. Get it with: atprompt data download {' '.join(downloads)} --root {root or 'DIR'}")
    if others:
        say(f"Missing data, which has no download: {', '.join(others)}. Check --root.")
