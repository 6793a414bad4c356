"""What a run shows: plain lines on standard output, and progress bars on a terminal."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TextIO

from tqdm import tqdm


class Log(io.TextIOBase):
    """Copies standard output to a file. Lines wait in memory until the run is allowed to write in its folder."""

    def __init__(self, console: TextIO) -> None:
        self.console = console
        self.file: TextIO = io.StringIO()

    def open(self, path: Path) -> None:
        waiting, self.file = self.file, path.open("a", encoding="utf-8", buffering=1)
        waiting.seek(0)
        self.file.write(waiting.read())

    def write(self, text: str) -> int:
        self.console.write(text)
        return self.file.write(text)

    def flush(self) -> None:
        self.console.flush()

    def close(self) -> None:
        self.file.close()
        super().close()

    def isatty(self) -> bool:
        return self.console.isatty()


class _Sink(io.StringIO):
    def __init__(self, bars: bool) -> None:
        super().__init__()
        self.bars = bars

    def write(self, text: str) -> int:
        return len(text)

    def isatty(self) -> bool:
        return self.bars


@contextmanager
def logged() -> Iterator[Log]:
    with Log(sys.stdout) as log, redirect_stdout(log):
        yield log


@contextmanager
def silenced(bars: bool = False) -> Iterator[None]:
    """Drop what is printed; with `bars`, progress bars still show on a terminal."""
    with redirect_stdout(_Sink(bars)):
        yield


def say(text: str) -> None:
    """Print a line above any progress bar."""
    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()


def progress(description: str, total: int, initial: int = 0, unit: str = "step") -> tqdm:
    """A bar with an ETA, shown only when all output goes to a terminal."""
    terminal = sys.stderr.isatty() and getattr(sys.stdout, "isatty", sys.stderr.isatty)()  # Dassl's logger has none
    return tqdm(desc=description, total=total, initial=initial, unit=unit, leave=False, disable=not terminal)
