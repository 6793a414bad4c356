"""Give names to labels that are numbers or ids."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

from atprompt.data.class_names import check_names, clean_name, is_number, some
from atprompt.data.rows import ClassNames
from atprompt.data.spreadsheets import Entry, read_class_entries
from atprompt.errors import require


def names_for(labels: Collection[str], class_names: ClassNames) -> dict[str, str]:
    """The name of each label. A list without ids counts from 0, or from 1 if the labels end at its length."""
    source = os.fspath(class_names) if isinstance(class_names, str | os.PathLike) else "class_names"
    entries = _entries(class_names)
    check_names([name for _, name in entries], distinct=False)
    wanted = set(map(_id, labels))
    if not all(key for key, _ in entries):
        require(
            all(map(is_number, wanted)),
            f"{source} names classes by their number, but the labels are {some(sorted(labels))}. "
            "Remove --class-names, or give it a table with the columns id and name.",
        )
        require(
            wanted & {"0", str(len(entries))} or max(map(int, wanted)) > len(entries),
            f"Cannot tell whether the labels count the names of {source} from 0 or from 1. "
            "Give --class-names a table with the columns id and name.",
        )
        first = 0 if "0" in wanted else 1
        entries = [(str(number), name) for number, (_, name) in enumerate(entries, first)]
    names = {_id(key): clean_name(name) for key, name in entries}
    require(len(names) == len(entries), f"{source} gives one id two names. Keep one.")
    unnamed = sorted(wanted - names.keys())
    require(not unnamed, f"{source} has no name for the labels {some(unnamed)}. Add them.")
    return {label: names[_id(label)] for label in labels}


def _entries(class_names: ClassNames) -> list[Entry]:
    if isinstance(class_names, str | os.PathLike):
        return read_class_entries(Path(class_names).expanduser())
    if isinstance(class_names, Mapping):
        return [(str(key), name) for key, name in class_names.items()]
    return [("", name) for name in class_names]


def _id(label: str) -> str:
    """007 and 7.0 are both 7."""
    return str(int(label.partition(".")[0])) if is_number(label) else label
