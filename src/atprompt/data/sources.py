"""Where the labels of users' data come from: a table, the tables in a folder, or the names of its folders."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from atprompt.data.cells import TableRows, read_rows
from atprompt.data.class_names import name_key, some
from atprompt.data.columns import NoImageColumn
from atprompt.data.finding import ImageFinder
from atprompt.data.folders import Folder, Skipped, images_in, scan
from atprompt.data.items import visible
from atprompt.data.layouts import read_layout, unwrap
from atprompt.data.rows import Reading, ReadOptions, Row
from atprompt.data.split_names import TEST, TRAIN, UNLABELLED, parse_split, sibling_splits, split_in
from atprompt.data.tables import TITLE_LINES, read_table
from atprompt.errors import UserError, require

MOST_TABLES = 12  # in one folder; more than that are annotations of one image each
NOT_LABELS = re.compile(r"submission|prediction", re.IGNORECASE)  # in the name of a table
PART = re.compile(r"(?<![a-z])(image|img|part|batch|fold|data|chunk)s?(?![a-z])", re.IGNORECASE)  # as in images_2
NOT_LISTED, BESIDE, UNUSED = "not in the table", "beside the splits", "not used as a table of labels"
NO_LABEL = "with no label in the table"


def from_table(path: Path, options: ReadOptions) -> tuple[Reading, Skipped]:
    """The rows of one table, and the images that it leaves out in a test folder beside it.

    Those are not self-trained on, since the model may well be evaluated on them next.
    """
    finder = _finder(path, options, None)
    found = read_rows(read_table(path), options, finder, split_in(path.stem))
    require(found.columns.labels, f"{path} has no column of labels. Add one, or choose it with --label-column.")
    listed = {row.path for row in found.rows}
    beside = [path.parent / name for name in visible(path.parent) if _is_test_folder(path.parent / name)]
    unlisted = [image for folder in beside for image in images_in(folder) if image not in listed]
    return Reading(found.rows, f"{path.name} ({found.columns_used})"), {NO_LABEL: unlisted} if unlisted else {}


def from_folder(path: Path, options: ReadOptions, known: Collection[str]) -> tuple[Reading, Skipped]:
    """The rows of a folder, and what they leave out. Class folders come first, and tables where there are none."""
    tree = scan(path)
    tables = _label_tables(tree)
    require(
        tables or not options.need_table,
        f"{path} holds no table, so --label-column, --path-column and --image-root do not apply. Remove them.",
    )
    reading, used = _choose(tree, tables, options, known)
    listed = {row.path for row in reading.rows}
    unlisted = [image for image in tree.all_images() if image not in listed]
    finder = ImageFinder(path, tree)
    tests = {image for image in unlisted if used and finder.split_of(image) in (TEST, UNLABELLED)}
    skipped: Skipped = {NOT_LISTED if used else BESIDE: [image for image in unlisted if image not in tests]}
    for folder in tree.walk():
        skipped.setdefault(UNUSED, []).extend(str(table) for table in folder.tables if table not in used)
        for reason, paths in folder.skipped.items():
            skipped.setdefault(reason, []).extend(paths)
    rows = reading.rows + [Row(image, "", TEST) for image in tests]
    return Reading(rows, reading.source), {reason: paths for reason, paths in skipped.items() if paths}


def _choose(
    tree: Folder, tables: list[Path], options: ReadOptions, known: Collection[str]
) -> tuple[Reading, list[Path]]:
    """A folder's reading, and the tables that it came from."""
    if options.need_table:
        return _join(tree, _read_tables(tree, tables, options))
    try:
        by_folders = read_layout(tree, known)
    except UserError:
        if found := _read_tables(tree, tables, options):
            return _join(tree, found)
        raise
    classes = {row.label for row in by_folders.rows if row.label}
    are_parts = len(classes) < 2 or all(map(PART.search, classes))
    try:
        found = _read_tables(tree, tables, options)
    except UserError:
        if are_parts:
            raise
        return by_folders, []
    if found and len(classes) < 2 and classes.isdisjoint(known):
        return _join(tree, found)
    labelling = {table: rows for table, rows in found.items() if are_parts or rows.columns.label_is_named}
    disputed = [table for table, rows in labelling.items() if _disputes(rows.rows, by_folders.rows)]
    if not disputed:
        return _join(tree, found) if _add_splits(tree, labelling, by_folders.rows) else (by_folders, [])
    require(
        are_parts,
        f"The labels in {disputed[0]} are not those of the folders {some(sorted(classes))}. "
        "To use the table, give it as the data or name its --label-column. To use the folders, move it away.",
    )
    return _join(tree, found)


def _disputes(by_table: list[Row], by_folders: list[Row]) -> bool:
    """Whether the table gives several labels to the images of one class folder."""
    folder_of = {row.path: row.label for row in by_folders if row.label}
    pairs = {(folder_of[row.path], row.label) for row in by_table if row.label and row.path in folder_of}
    return len(pairs) > len({folder for folder, _ in pairs})


def _add_splits(tree: Folder, found: dict[Path, TableRows], by_folders: list[Row]) -> bool:
    """Whether the tables divide into splits what the folders leave whole."""
    splits = {row.split or _table_split(tree, path) for path, table in found.items() for row in table.rows}
    return len(splits - {None}) > 1 and not any(row.split for row in by_folders)


def holds_tables(path: Path) -> bool:
    """Whether a folder has a table that may hold labels."""
    return bool(_label_tables(scan(path)))


def _label_tables(tree: Folder) -> list[Path]:
    """The tables that may hold labels: those down to one level below where the images branch."""
    deepest = len(unwrap(tree).path.parts) + 1
    folders = [each for each in tree.walk() if len(each.path.parts) <= deepest and len(each.tables) <= MOST_TABLES]
    return [table for folder in folders for table in folder.tables if not NOT_LABELS.search(table.stem)]


def _read_tables(tree: Folder, tables: list[Path], options: ReadOptions) -> dict[Path, TableRows]:
    """The rows of each table that lists images, or nothing if none of them has labels.

    The first table with labels names the label column of the others, so that a test table's other columns, in the
    absence of that one, are not taken for labels.
    """
    found: dict[Path, TableRows] = {}
    for path in sorted(tables, key=lambda path: (_table_split(tree, path) != TRAIN, "label" not in path.stem.lower())):
        table, split = read_table(path), _table_split(tree, path)
        cells = table.header or [cell for line in table.lines[:TITLE_LINES] for cell in line.cells]
        wanted = name_key(options.label_column)
        lacks_labels = bool(found and wanted and not wanted.isdecimal() and wanted not in map(name_key, cells))
        if lacks_labels and split is None:
            continue
        try:
            labelled = not (lacks_labels and split in (TEST, UNLABELLED))
            rows = read_rows(table, options, _finder(path, options, tree), split, labelled)
        except NoImageColumn:
            continue
        if rows.columns.labels or split in (TEST, UNLABELLED):
            found[path] = rows
        if len(rows.columns.labels) == 1 and rows.columns.header and not wanted:
            options = replace(options, label_column=rows.columns.header[rows.columns.labels[0]])
    return found if any(rows.columns.labels for rows in found.values()) else {}


def _join(tree: Folder, found: dict[Path, TableRows]) -> tuple[Reading, list[Path]]:
    """A row's split is its own, else its table's, else its folder's."""
    require(found, f"No table in {tree.path} lists images with labels. Give the table itself as the data.")
    top = unwrap(tree).filled()
    named = sibling_splits([folder.name for folder in top])
    by_folder = {image: named.get(folder.name) for folder in top for image in folder.all_images()}
    rows = [
        row._replace(split=row.split or _table_split(tree, path) or by_folder.get(row.path))
        for path, table in found.items()
        for row in table.rows
    ]
    names = some([path.relative_to(tree.path).as_posix() for path in found])
    first = next(table for table in found.values() if table.columns.labels)
    return Reading(rows, f"{names} ({first.columns_used})"), list(found)


def _table_split(tree: Folder, table: Path) -> str | None:
    """By its own name, as in `train.csv`, or by its folder's, as in `train/metadata.csv`."""
    return split_in(table.stem) or (split_in(table.parent.name) if table.parent != tree.path else None)


def _finder(table: Path, options: ReadOptions, tree: Folder | None) -> ImageFinder:
    if not options.image_root:
        return ImageFinder(table.parent, tree)
    root = Path(os.path.abspath(os.path.expanduser(options.image_root)))
    require(root.is_dir(), f"--image-root names {root}, which is not a folder.")
    return ImageFinder(root)


def _is_test_folder(path: Path) -> bool:
    parsed = parse_split(path.name)
    return parsed is not None and parsed.split == TEST and not parsed.rest and path.is_dir()
