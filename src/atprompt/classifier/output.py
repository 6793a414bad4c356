"""The folder that `fit` works in and saves to."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from atprompt.classifier.classifier import Classifier
from atprompt.classifier.report import is_report
from atprompt.data.folders import UNFINISHED
from atprompt.data.items import visible
from atprompt.errors import UserError, require
from atprompt.files import read_json, write_json
from atprompt.runs.checkpoint import Checkpoint
from atprompt.runs.folder import RunFolder, take_lock

MODEL, RESULTS, CONFUSION, REPORT = "model.safetensors", "results.json", "confusion.png", "report.html"
ABOUT_MODEL = (RESULTS, CONFUSION, REPORT)


class Output:
    """With `overwrite`, the folder may hold the result of an earlier `fit`, which stays whole until it is replaced."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        self.path, self.overwrite = path, overwrite
        self.unfinished = path / UNFINISHED

    def check(self) -> None:
        """Refuse a folder in which saving would replace what it must not."""
        path = self.path
        if (path / MODEL).exists():
            require(self.overwrite, f"{path} already holds a model. Choose another folder, or add --overwrite.")
            require(not RunFolder(path).record.exists(), f"{path} holds a run of `atprompt train`. Choose another.")
        elif path.exists():
            is_free = path.is_dir() and (self.unfinished.is_dir() or not visible(path))
            require(is_free, f"{path} exists and is not an empty folder. Choose another.")
        for name in (MODEL, *ABOUT_MODEL):
            require(
                not os.path.lexists(path / name) or self._is_ours(name),
                f"{path / name} is not as fit wrote it, so it is not replaced. Move it, or choose another folder.",
            )

    def _is_ours(self, name: str) -> bool:
        if name == REPORT:
            return is_report(self.path / REPORT)
        try:
            if name == MODEL:
                return bool(Checkpoint.read(self.path / MODEL))
            results = read_json(self.path / RESULTS)
        except UserError, OSError:
            return False
        has_results = isinstance(results, dict) and results.keys() >= {"accuracy", "trainer", "attributes"}
        return has_results and (name == RESULTS or results["accuracy"] is not None)  # no scores, no picture

    @contextmanager
    def working(self, job: str) -> Iterator[Path]:
        """Hold the folder, and yield a place in it for this `job`, which outlasts an interruption."""
        is_new, work = not self.path.exists(), self.unfinished / job
        lock = FileLock(self.unfinished / "lock")
        take_lock(lock, f"fitting into {self.path}")
        try:
            self.check()
            yield work
        except UserError:
            if not any(work.glob("*/checkpoints/*")):  # there is nothing to resume from
                shutil.rmtree(work, ignore_errors=True)
            raise
        else:
            for finished in filter(Path.is_dir, self.unfinished.iterdir()):
                shutil.rmtree(finished)
        finally:
            lock.release()
            with suppress(OSError):  # folders that still hold something stay
                Path(lock.lock_file).unlink(missing_ok=True)
                self.unfinished.rmdir()
                if is_new:
                    self.path.rmdir()

    def save(self, classifier: Classifier, work: Path) -> None:
        """Write all files in `work`, then move them. No score ever lies beside a model that it is not about."""
        evaluation = classifier.evaluation
        scores = evaluation.to_json() if evaluation else {"accuracy": None}
        described = {"trainer": classifier.checkpoint.trainer, "attributes": classifier.attributes}
        write_json(work / RESULTS, scores | described | {"data": classifier.summary})
        if evaluation:
            evaluation.draw(work / CONFUSION)
            evaluation.write_report(work / REPORT)
        classifier.checkpoint.save(work / MODEL)

        self.check()  # training takes a while, and a file may have arrived
        for name in reversed(ABOUT_MODEL):
            (self.path / name).unlink(missing_ok=True)
        for name in (MODEL, *ABOUT_MODEL) if evaluation else (MODEL, RESULTS):
            (work / name).replace(self.path / name)
