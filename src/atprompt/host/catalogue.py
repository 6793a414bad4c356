"""Trainers or datasets by name. Classes add themselves as they are defined, so the core names none."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from atprompt.errors import unknown
from atprompt.host import plugins


class Catalogue[T]:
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
        name, alias = cls.__name__, alias or cls.__name__
        earlier = self._classes.get(name)
        if self._gives_way(cls, name):
            return
        if not self._gives_way(cls, self._aliases.get(alias, "")):
            self._aliases[alias] = name
        self._classes[name] = cls
        is_a_forks = name in self.hosts_registry.registered_names() and self.hosts_registry.get(name) is not earlier
        if not is_a_forks:
            self.hosts_registry.register(cls, force=True)

    def _gives_way(self, cls: type, name: str) -> bool:
        """Whether `cls` is ours, and the class that has this name is a user's."""
        return self._is_ours(cls) and name in self._classes and not self._is_ours(self._classes[name])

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
        """Ours come first, whenever a user's were defined."""
        self.discover()
        return iter(sorted(self._classes.values(), key=self._is_ours, reverse=True))

    def names(self) -> list[str]:
        return [cls.__name__ for cls in self]
