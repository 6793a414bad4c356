"""Several folders and tables as one set of labelled images, such as a folder and the labels that were added later."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from atprompt.data.class_names import is_number, match_names, some
from atprompt.data.folders import Skipped
from atprompt.data.labelled import GIVEN, LabelledImages, from_reading, read_source
from atprompt.data.renaming import names_for
from atprompt.data.rows import ClassNames, Reading, ReadOptions
from atprompt.data.sources import holds_tables
from atprompt.data.split_names import TEST, VAL, sibling_splits, split_in
from atprompt.data.tables import read_table
from atprompt.errors import require

TO_LABEL_HEADER = ["path", "label", "guess", "probability", "unknown"]  # of the table that `predict --to-label` writes


def read_joined(sources: Sequence[Path], options: ReadOptions, known: Collection[str] = ()) -> LabelledImages:
    """As `read_labelled`, for several folders and tables.

    A label is an earlier source's class if it differs only in case, spaces or punctuation. `options` are for every
    source that can need them, which a table of `predict --to-label` cannot.
    """
    paths = list(dict.fromkeys(Path(os.path.abspath(source.expanduser())) for source in sources))
    own = [path for path in paths if not _is_to_label(path)]
    with_tables = [path for path in own if options.need_table and (not path.is_dir() or holds_tables(path))]
    readings: dict[Path, Reading] = {}
    skipped: Skipped = {}
    for path in paths:
        its_options = options if path in (with_tables or paths) else ReadOptions()
        readings[path], passed_over = read_source(path, its_options, known)
        require(_labels(readings[path]), f"{path} has no labels. Fill some in, or leave it out.")
        for reason, files in passed_over.items():
            skipped.setdefault(reason, []).extend(files)

    if options.class_names:
        readings = _named(readings, own or paths, options.class_names)
    joined = _joined(_with_named_splits(readings))
    used = {row.path for row in joined.rows} | set(map(str, paths))
    unused = {reason: [file for file in dict.fromkeys(files) if file not in used] for reason, files in skipped.items()}
    return from_reading(GIVEN, joined, ReadOptions(), {reason: files for reason, files in unused.items() if files})


def _is_to_label(path: Path) -> bool:
    return path.is_file() and [line.cells for line in read_table(path).lines[:1]] == [TO_LABEL_HEADER]


def _labels(reading: Reading) -> list[str]:
    return sorted({row.label for row in reading.rows if row.label})


def _relabelled(reading: Reading, names: dict[str, str]) -> Reading:
    return reading._replace(rows=[row._replace(label=names.get(row.label, row.label)) for row in reading.rows])


def _named(readings: dict[Path, Reading], with_ids: list[Path], class_names: ClassNames) -> dict[Path, Reading]:
    """With names for all labels of the sources `with_ids`, and for the numbers among the others' labels."""
    ids = {label for path in readings for label in _labels(readings[path]) if path in with_ids or is_number(label)}
    names = names_for(ids, class_names)
    return {path: _relabelled(reading, names) for path, reading in readings.items()}


def _with_named_splits(readings: dict[Path, Reading]) -> dict[Path, Reading]:
    """A source such as test.csv is that split. The first one, such as test_photos, is so only beside train_photos."""
    first, *_ = readings
    family = sibling_splits([path.stem for path in readings])
    result = dict(readings)
    for path, reading in readings.items():
        split = family.get(path.stem) if path == first else split_in(path.stem)
        if split in (VAL, TEST):
            result[path] = reading._replace(rows=[row._replace(split=row.split or split) for row in reading.rows])
    return result


def _joined(readings: dict[Path, Reading]) -> Reading:
    """The description names the classes that each later source adds, where a typing error will show."""
    rows, described = [], []
    classes: list[str] = []
    for path, reading in readings.items():
        labels = _labels(reading)
        matches = dict(zip(labels, match_names(labels, classes)))
        spellings = {label: classes[index] for label, index in matches.items() if index is not None}
        added = [label for label in labels if label not in spellings]
        source = f"{reading.source} in {path.name}" if path.is_dir() else reading.source
        described.append(f"{source}, which adds {some(added, 12)}" if classes and added else source)
        rows += _relabelled(reading, spellings).rows
        classes += added
    return Reading(rows, "; and ".join(described))
