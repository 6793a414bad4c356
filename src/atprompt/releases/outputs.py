"""Output folders, as the releases' scripts use them."""

from itertools import count
from pathlib import Path

from atprompt.files import read_text, write

TESTED = "tested.txt"  # says which model an evaluation's folder is for, and on which classes
SECOND_TEST = "novel"  # the subfolder of the test that follows PromptKD's training


def folder_for_test(output: Path, tested: str) -> Path:
    """`output`, unless it holds the test of something other than `tested`: then its subfolder 2, 3 and so on.

    Some scripts send the tests of several models to one folder. Dassl likewise keeps the first log.txt there.
    """
    folder = output
    for number in count(2):
        if not (folder / TESTED).is_file() or read_text(folder / TESTED) == tested:
            break
        folder = output / str(number)
    return folder


def record_test(folder: Path, tested: str) -> None:
    write(folder / TESTED, tested)


def append_log(output: Path, second_test: Path) -> None:
    """End a run's log with that of its second test, whose accuracy is the one that the release's log ends with."""
    first, second = read_text(output / "log.txt"), read_text(second_test / "log.txt")
    if not first.endswith(second):
        write(output / "log.txt", first + second)
