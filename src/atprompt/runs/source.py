"""A fingerprint of the code that defines a method, so that an edit to its loss is never taken for the same run."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

FRAMEWORKS = ("builtins", "torch", "dassl", "typing", "atprompt.host")  # whose base classes are not part of a method
DESCRIPTIVE = ("keys", "title")  # class attributes that hold help and names; the settings are compared by value
GENERATED = ("__annotate", "__replace__")  # how the names begin of methods that only some Pythons add to a class
CONSTANTS = (bool, int, float, str, bytes, type(None))
INSTALLED = {"site-packages", "dist-packages"}


def source_digest(*classes: type) -> str:
    """Of these classes and their bases, and of what their code refers to in their own files or in a user's other files.

    Comments, docstrings, formatting and unrelated definitions do not count. It is worked out once in a process, so
    that an edit made during a sweep is not taken for the code that is running.
    """
    return _digest(classes)


@cache
def _digest(classes: tuple[type, ...]) -> str:
    bases = [base for cls in classes for base in cls.__mro__ if not _is_framework(base.__module__)]
    walk = _Walk({base.__module__ for base in bases})
    return xxhash.xxh3_64_hexdigest("\n".join(text for base in bases for text in walk.texts(base)).encode())


class _Walk:
    def __init__(self, modules: set[str]) -> None:
        self.modules = modules
        self.seen: set[int] = set()

    def follows(self, module: str) -> bool:
        """Whether code in `module` counts: it holds one of the classes, is in their plugin, or is the user's own."""
        package = _package(module)
        if package in ("atprompt", *FRAMEWORKS, *sys.stdlib_module_names):
            return module in self.modules
        file = getattr(sys.modules.get(module), "__file__", None)
        return package in map(_package, self.modules) or bool(file and INSTALLED.isdisjoint(Path(file).parts))

    def texts(self, value: Any) -> Iterator[str]:
        value = _unwrapped(value)
        if isinstance(value, CONSTANTS):
            yield repr(value)
        elif isinstance(value, list | tuple | dict):
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.texts(item)
        elif isinstance(value, type | FunctionType) and id(value) not in self.seen and self.follows(value.__module__):
            self.seen.add(id(value))
            yield from self._class(value) if isinstance(value, type) else self._function(value)

    def _class(self, cls: type) -> Iterator[str]:
        yield from self.texts(cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            is_bookkeeping = name.startswith("__") and not isinstance(_unwrapped(member), FunctionType)
            if not is_bookkeeping and name not in DESCRIPTIVE and not name.startswith(GENERATED):
                yield name
                yield from self.texts(member)

    def _function(self, function: FunctionType) -> Iterator[str]:
        tree = _syntax(function)
        if tree is None:  # typed at a prompt, or generated, as a dataclass's methods are
            is_generated = function.__name__.startswith("__") and function.__code__.co_filename == "<string>"
            yield from () if is_generated else _bytecode(function.__code__)
            return
        yield ast.unparse(tree)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        for name in sorted(names & function.__globals__.keys()):
            value = function.__globals__[name]
            if isinstance(value, ModuleType) and self.follows(value.__name__):
                value = [vars(value)[attribute] for attribute in sorted(attributes & vars(value).keys())]
            yield from self.texts(value)


def _is_framework(module: str) -> bool:
    return any(f"{module}.".startswith(f"{framework}.") for framework in FRAMEWORKS)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _unwrapped(member: Any) -> Any:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    elif isinstance(member, classmethod | staticmethod):
        member = member.__func__
    return inspect.unwrap(member) if inspect.isroutine(member) else member


def _syntax(function: FunctionType) -> ast.AST | None:
    """Without docstrings, or None if the source cannot be had."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError, SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return tree


def _bytecode(code: CodeType) -> Iterator[str]:
    yield f"{code.co_code.hex()} {code.co_names}"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bytecode(constant)
        elif isinstance(constant, CONSTANTS):
            yield repr(constant)
