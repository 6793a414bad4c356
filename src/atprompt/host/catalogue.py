"""Trainers or datasets by name. Classes add themselves as they are defined, so the core names none."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any, Generic, TypeVar

from atprompt.errors import unknown
from atprompt.host import plugins

T = TypeVar("T")


class Catalogue(Generic[T]):
    """The classes of one `kind`. Those of `package` and of plugins are imported when one is first asked for.

    Each is entered in the host's registry too, unless a fork has a class of that name already.
    """

    def __init__(self, kind: str, package: str, hosts_registry: Any) -> None:
        self.kind, self.package, self.hosts_registry = kind, package, hosts_registry
        self._classes: dict[str, type[T]] = {}
        self._aliases: dict[str, str] = {}
        self._discovered = False

    def add(self, cls: type[T], alias: str = "") -> None:
        """`alias` is a second name, and the one that users are shown. A user's class wins over ours of its name."""
        earlier = self._classes.get(cls.__name__)
        if earlier and self._is_ours(cls) and not self._is_ours(earlier):
            return
        self._classes[cls.__name__] = cls
        self._aliases[alias or cls.__name__] = cls.__name__
        if cls.__name__ not in self.hosts_registry.registered_names():
            self.hosts_registry.register(cls)

    def _is_ours(self, cls: type) -> bool:
        return cls.__module__.startswith(f"{self.package}.")

    def discover(self) -> None:
        if not self._discovered:
            for module in pkgutil.iter_modules(import_module(self.package).__path__):
                import_module(f"{self.package}.{module.name}")
            self._discovered = True
            plugins.load_installed()

    def __getitem__(self, name: str) -> type[T]:
        self.discover()
        cls = self._classes.get(self._aliases.get(name, name))
        if cls is None:
            raise unknown(self.kind, name, sorted(self._aliases))
        return cls

    def __contains__(self, name: str) -> bool:
        """By the name of the class."""
        self.discover()
        return name in self._classes

    def __iter__(self) -> Iterator[type[T]]:
        self.discover()
        return iter(list(self._classes.values()))

    def names(self) -> list[str]:
        return [cls.__name__ for cls in self]
