"""A user's own trainers and datasets: installed packages that announce them, and files given to `--import`."""

import sys
import warnings
from collections.abc import Mapping
from functools import cache
from importlib import metadata, util
from pathlib import Path

import xxhash

from atprompt.errors import require

ENTRY_POINTS = "atprompt.plugins"
imported: dict[str, str] = {}  # the files that this process has run, each with the digest of its content then


@cache
def _entry_points() -> list[metadata.EntryPoint]:
    """Those still to be loaded. A plugin may ask for a trainer as it loads, so each is taken out first."""
    return sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda point: point.name, reverse=True)


def load_installed() -> None:
    """A package that is broken gets a warning, so that it does not stop commands that have no use for it."""
    waiting = _entry_points()
    while waiting:
        point = waiting.pop()
        try:
            point.load()
        except Exception as error:
            warnings.warn(f"The plugin {point.name} ({point.value}) did not load: {error!r}", stacklevel=1)


def import_file(file: str | Path) -> None:
    """Run a Python file, once. It may import the files beside it."""
    path = Path(file).expanduser().resolve()
    require(path.is_file() and path.suffix == ".py", f"--import takes a .py file, and {path} is none.")
    if str(path) in imported:
        return
    name = f"imported_{len(imported)}_{path.stem}"  # its own name could be a library's, such as `datasets`
    spec = util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    source = path.read_bytes()
    exec(compile(source, path, "exec"), vars(module))  # not through cached bytecode, which a quick edit can outrun
    imported[str(path)] = xxhash.xxh3_64_hexdigest(source)


def import_same(files: Mapping[str, str]) -> None:
    """On a cluster's worker: run the files that another process has `imported`, and refuse other versions of them."""
    for file, digest in files.items():
        import_file(file)
        require(
            imported[str(Path(file).resolve())] == digest,
            f"The worker has another version of {file}. Give the workers the same file, and restart them.",
        )
