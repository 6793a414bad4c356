"""A run's output folder: whose it is, and what is in it."""

import re
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from atprompt.config.tree import nest
from atprompt.errors import UserError, require
from atprompt.files import read_json, write, write_json
from atprompt.runs.identity import OWN_MODEL, Identity, changed, differences

# All that a run may write beside its record and its config. In a folder without a record, these are someone else's.
OUTPUTS = (
    *("results.json", "model.safetensors", "log.txt", "checkpoints", "tensorboard"),
    *("cmat.pt", "ranking.md", "weights.png"),
)
CONFIG_NAMES = ("config.yaml", "resolved-config.yaml")  # the second, where the first is the user's own
SHOWN_DIFFERENCES = 3


def take_lock(lock: FileLock, doing: str) -> None:
    """Hold `lock`, or refuse because another process is `doing` that."""
    Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is {doing}. Wait, or choose another folder.") from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.results = path / "results.json"
        self.log = path / "log.txt"
        self.model = path / "model.safetensors"
        self.last = path / "checkpoints/last.safetensors"
        self.best = path / "checkpoints/best.safetensors"
        self.lock = FileLock(path / ".lock")

    def epoch(self, epoch: int) -> Path:
        return self.path / f"checkpoints/epoch-{epoch}.safetensors"

    def read_record(self) -> dict[str, Any]:
        """`settings` and `inputs`, both empty if the folder holds no run of ours."""
        record = read_json(self.record) if self.record.is_file() else None
        is_ours = isinstance(record, dict) and record.keys() >= {"settings", "inputs"}
        return record if is_ours else {"settings": {}, "inputs": {}}  # type: ignore[return-value]

    def settings(self) -> dict[str, Any]:
        return self.read_record()["settings"]

    def inputs(self) -> dict[str, str]:
        return self.read_record()["inputs"]

    def tested_model(self) -> str:
        """The digest of the checkpoint that an evaluation loaded, or "" for a run with a model of its own."""
        model = self.inputs().get("model", OWN_MODEL)
        return "" if model == OWN_MODEL else model

    @property
    def finished(self) -> bool:
        """Whether the results are there, and the model too if the run made one."""
        if not self.results.is_file():
            return False
        return self.model.is_file() or not self._makes_model()

    def _makes_model(self) -> bool:
        record = self.read_record()
        trained = record["inputs"].get("model") == OWN_MODEL and record["settings"].get("OPTIM.MAX_EPOCH")
        return bool(record.get("makes model", trained))

    def searched_attributes(self) -> list[str]:
        require(
            self.results.is_file() and "candidates" in read_json(self.results),
            f"{self.path} holds no finished attribute search. Run: atprompt search DATASET",
        )
        return read_json(self.results)["attributes"]

    def holds_work(self) -> bool:
        return any(file.is_file() for file in (self.results, self.last, self.model))

    def _check_owner(self) -> None:
        """Refuse a folder in which a run would replace, or add to, what another program or a user wrote."""
        if self.settings():
            return
        theirs = [self.path / name for name in (self.record.name, *OUTPUTS) if (self.path / name).exists()]
        theirs += self.path.glob("*/model*.pth.tar*")
        if theirs:
            raise UserError(
                f"{self.path} holds {theirs[0].name}, and another program wrote it. Choose another output folder."
            )

    def conflicts(self, identity: Identity) -> tuple[list[str], list[str]]:
        """How the run here differs from `identity`: in its settings, and in its code, weights or data.

        A run that has saved nothing differs in nothing, and until it is finished its test images may change. So
        mending a setting or an image costs no training.
        """
        self._check_owner()
        if not self.holds_work():
            return [], []
        record = self.read_record()
        inputs = changed(record["inputs"], identity.inputs)
        if self.results.is_file() and changed(read_json(self.results), identity.test):
            inputs.append("test images")
        return differences(identity.former | record["settings"], identity.settings, identity.idle), inputs

    def check(self, identity: Identity, if_changed: str = "refuse") -> bool:
        """Whether the run here counts as `identity`'s. If not, that is refused, unless `if_changed` is "retrain"."""
        settings, inputs = self.conflicts(identity)
        if not settings and (not inputs or if_changed == "keep"):
            return True
        if if_changed == "retrain":
            return False
        found = "; ".join([*settings, *(f"not the same {name}" for name in inputs)][:SHOWN_DIFFERENCES])
        other_way = "choose another output folder" if settings else "--keep-results to go on with what it holds"
        raise UserError(f"{self.path} holds a different run ({found}). Add --retrain to run it afresh, or {other_way}.")

    def claim(self, identity: Identity, if_changed: str = "refuse", makes_model: bool = True) -> None:
        """Take the folder for this process, until `release` or its end."""
        self.check(identity, if_changed)
        take_lock(self.lock, f"running in {self.path}")
        for file in [*self.path.glob(".*.partial"), *self.last.parent.glob(".*.partial")]:
            if re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", file.name):  # left by a write that was killed
                file.unlink()
        if not self.check(identity, if_changed):
            self._set_aside()
        if not self.holds_work():
            self._describe(identity, makes_model)
        elif not self.finished:  # its model is lost, so the results must not stand for the one to come
            self.results.unlink(missing_ok=True)

    def _own_configs(self) -> list[Path]:
        """The config files that are exactly as this run wrote them."""
        written = _as_yaml(self.settings()).encode()
        files = [self.path / name for name in CONFIG_NAMES]
        return [file for file in files if file.is_file() and file.read_bytes() == written]

    def _describe(self, identity: Identity, makes_model: bool) -> None:
        for file in self._own_configs():
            file.unlink()
        write_json(self.record, {"settings": identity.settings, "inputs": identity.inputs, "makes model": makes_model})
        free = [self.path / name for name in CONFIG_NAMES if not (self.path / name).exists()]
        if free:
            write(free[0], _as_yaml(identity.settings))

    def _set_aside(self) -> None:
        """Move the run's files into `replaced/N`. The record goes last, so an interrupted move is taken up again."""
        aside = next(place for n in count(1) if not (place := self.path / "replaced" / str(n)).exists())
        aside.mkdir(parents=True)
        for file in [*(self.path / name for name in OUTPUTS), *self._own_configs(), self.record]:
            if file.exists():
                file.rename(aside / file.name)

    def release(self) -> None:
        self.lock.release(force=True)


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(nest(settings), allow_unicode=True)
