"""Errors that the user can fix."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; commands print it without a traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one."""
    by_lower = {choice.lower(): choice for choice in known}
    nearest = get_close_matches(str(name).lower(), by_lower, n=1)
    hint = f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
    choices = f" Choose from: {', '.join(by_lower.values())}." if len(by_lower) <= 30 else ""
    return UserError(f"Unknown {kind} {name!r}.{hint}{choices}")


def one_of(kind: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        raise unknown(kind, name, known)
    return name


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"This needs {module}. In the atprompt checkout, run: pip install '.[{extra}]'") from error
