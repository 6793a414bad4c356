"""A run's output folder: whose it is, and what is in it."""

from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from atprompt.config.tree import nest
from atprompt.errors import UserError, require
from atprompt.files import read_json, write, write_json

OWN_MODEL = "trained here"
# Settings that change neither the weights nor the results.
INCIDENTAL = {
    "OUTPUT_DIR",
    "RESUME",
    "USE_CUDA",
    "VERBOSE",
    "DATASET.ROOT",
    "DATALOADER.NUM_WORKERS",
    "TRAIN.PRINT_FREQ",
    "TRAIN.CHECKPOINT_FREQ",
}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    keys = [key for key in new if key in old and key not in INCIDENTAL and old[key] != new[key]]
    return [f"{key} is {old[key]!r} there and {new[key]!r} here" for key in keys]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.results = path / "results.json"
        self.log = path / "log.txt"
        self.model = path / "model.safetensors"
        self.last = path / "checkpoints/last.safetensors"
        self.best = path / "checkpoints/best.safetensors"
        self.lock = FileLock(path / ".lock", timeout=0)

    def epoch(self, epoch: int) -> Path:
        return self.path / f"checkpoints/epoch-{epoch}.safetensors"

    @property
    def finished(self) -> bool:
        return self.results.is_file()

    def settings(self) -> dict[str, Any]:
        return read_json(self.record)["settings"] if self.record.is_file() else {}

    def tested_model(self) -> str:
        """The digest of the checkpoint that an evaluation loaded, or "" for a run with a model of its own."""
        model = read_json(self.record)["inputs"]["model"]
        return "" if model == OWN_MODEL else model

    def searched_attributes(self) -> list[str]:
        require(
            self.finished and "candidates" in read_json(self.results),
            f"{self.path} holds no finished attribute search. Run: atprompt search DATASET",
        )
        return read_json(self.results)["attributes"]

    def check(self, settings: dict[str, Any], inputs: dict[str, str]) -> None:
        """Refuse the folder if it holds a run with other settings or inputs."""
        found = []
        if self.record.is_file():
            record = read_json(self.record)
            found = differences(record["settings"], settings)
            if self.finished or self.last.is_file():  # until then, mending a bad image loses nothing
                found += [
                    f"not the same {name}" for name, value in inputs.items() if record["inputs"].get(name) != value
                ]
        elif self.finished or self.model.exists() or any(self.path.glob("*/model*.pth.tar*")):
            found = ["another program wrote it"]
        require(
            not found,
            f"{self.path} holds a different run ({'; '.join(found[:3])}). Choose another output folder, or remove it.",
        )

    def claim(self, settings: dict[str, Any], inputs: dict[str, str], test_data: str) -> None:
        """Take the folder for this process, until `release` or its end.

        Test images may change until the run is finished, so that mending one costs no training.
        """
        self.check(settings, inputs)
        require(
            not self.finished or read_json(self.results).get("test_data", test_data) == test_data,
            f"{self.path} holds results on other test images. Choose another output folder, or remove results.json.",
        )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(f"Another process is running in {self.path}. Wait, or choose another folder.") from None
        self.check(settings, inputs)
        for abandoned in [*self.path.glob(".*.partial"), *self.last.parent.glob(".*.partial")]:
            abandoned.unlink()
        if not (self.finished or self.last.is_file()):
            write(self.path / "config.yaml", yaml.safe_dump(nest(settings), allow_unicode=True))
            write_json(self.record, {"settings": settings, "inputs": inputs})

    def release(self) -> None:
        self.lock.release(force=True)
