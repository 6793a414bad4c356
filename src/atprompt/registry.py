"""Every trainer and dataset, by name. Classes add themselves; the core never names one."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from atprompt import host
from atprompt.errors import UserError, unknown

if TYPE_CHECKING:
    from atprompt.data.dataset import Dataset
    from atprompt.engine.trainer import Trainer

TRAINERS: dict[str, type["Trainer"]] = {}
DATASETS: dict[str, type["Dataset"]] = {}


def register(cls: type, ours: dict[str, Any], hosts: Any) -> None:
    """Add a class to our table, and to the host's unless a fork has that name already."""
    ours[cls.__name__] = cls
    if cls.__name__ not in hosts.registered_names():
        hosts.register(cls)


@cache
def _discover(package: str) -> None:
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


def trainers() -> dict[str, type["Trainer"]]:
    _discover("atprompt.trainers")
    return TRAINERS


def datasets() -> dict[str, type["Dataset"]]:
    _discover("atprompt.datasets")
    return DATASETS


def trainer(name: str) -> type["Trainer"]:
    if name in trainers():
        return TRAINERS[name]
    for ours in TRAINERS.values():
        if name in ours.release_names():
            raise UserError(f"{name} is the release's name for this trainer. Ours is {ours.__name__}.")
    raise unknown("trainer", name, sorted(TRAINERS))


def dataset(name: str) -> type["Dataset"]:
    """By id (`eurosat`) or Dassl name (`EuroSAT`)."""
    for ours in datasets().values():
        if name in (ours.id, ours.__name__):
            return ours
    raise unknown("dataset", name, sorted(ours.id for ours in DATASETS.values()))


def check_dataset_name(name: str) -> None:
    """DATASET.NAME may also be one of the host's or a fork's own."""
    if name not in datasets() and name not in host.DATASET_REGISTRY.registered_names():
        raise unknown("dataset", name, sorted(DATASETS))
