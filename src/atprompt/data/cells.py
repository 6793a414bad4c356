"""What the cells of a table mean: an image, its one label, and its split."""

import re
from typing import NamedTuple

from atprompt.data.class_names import clean_name, some
from atprompt.data.columns import TRUTH, Columns, find_columns, flagged_split
from atprompt.data.finding import ImageFinder
from atprompt.data.folders import SUFFIXES
from atprompt.data.rows import ReadOptions, Row
from atprompt.data.split_names import NO_LABEL_NAMES, TEST, TRAIN, split_in
from atprompt.data.tables import Line, Table
from atprompt.errors import UserError, require

MISSING = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"}  # how R, Excel, pandas and SQL write a blank
IMAGE_CELL = re.compile(f'({"|".join(map(re.escape, SUFFIXES))})"?([\t;,|]|$)', re.IGNORECASE | re.MULTILINE)


class TableRows(NamedTuple):
    rows: list[Row]
    columns: Columns

    @property
    def columns_used(self) -> str:
        """In words, for the summary."""
        columns = self.columns
        labels = some([columns.title(column) for column in columns.labels], 3)
        used = [f"labels in {labels}"] if labels else []
        used.append(f"images in {columns.title(columns.path)}")
        if columns.split is not None:
            used.append(f"splits in {columns.title(columns.split)}")
        return ", ".join(used)


def read_rows(
    table: Table, options: ReadOptions, finder: ImageFinder, table_split: str | None = None, labelled: bool = True
) -> TableRows:
    """The images that a table lists.

    Args:
        table: From a file or a DataFrame.
        options: The columns that the user chose.
        finder: Where the images lie.
        table_split: The split that the table is named after, which tells apart images of one name.
        labelled: False for a table that is known to have no labels.
    """
    columns = find_columns(table, options, finder, labelled)
    for line in columns.body:
        _check_line(table, columns, line)
    rows = [
        Row(line.cell(columns.path), _label(table, columns, line), _split(table, columns, line))
        for line in columns.body
    ]
    _refuse_several_labels(table, columns.body, rows)
    files = finder.locate(rows, table_split)
    lost = [line for line, file in zip(columns.body, files) if file is None]
    if lost:
        others = f", nor are {len(lost) - 1:,} more of its {len(rows):,}" if len(lost) > 1 else ""
        raise UserError(
            f"{table.at(lost[0])}: the image {lost[0].cell(columns.path)!r} is not in {finder.base}{others}. "
            "Correct or remove such lines, or name the images' folder with --image-root."
        )
    return TableRows([row._replace(path=file or "") for row, file in zip(rows, files)], columns)


def _check_line(table: Table, columns: Columns, line: Line) -> None:
    """Refuse the slips that would move cells or swallow lines."""
    for column, cell in enumerate(line.cells):
        _, line_break, rest = cell.partition("\n")
        if line_break and (column == columns.path or IMAGE_CELL.search(rest) or _is_row_like(columns, column, rest)):
            raise UserError(f"{table.at(line)}: a quote opens and does not close on that line. Close or remove it.")
    width = len(columns.header or columns.body[0].cells)
    require(
        not any(line.cells[width:]),
        f"{table.at(line)}: there are more cells than columns. Put quotes around a label with a comma.",
    )


def _is_row_like(columns: Columns, column: int, rest: str) -> bool:
    """A label may wrap inside its cell, but not go on with more cells."""
    return column in columns.labels and bool(re.search(r"[\t;,|]", rest))


def _label(table: Table, columns: Columns, line: Line) -> str:
    if len(columns.labels) == 1:
        label = clean_name(line.cell(columns.labels[0]))
        return "" if label in MISSING else label
    marked = [columns.header[column] for column in columns.labels if TRUTH.get(line.cell(column).lower())]
    if len(marked) > 1:
        raise _several_labels(table, line, marked, "Keep one, or choose a single column with --label-column.")
    return clean_name(marked[0]) if marked and marked[0].lower() not in NO_LABEL_NAMES else ""


def _split(table: Table, columns: Columns, line: Line) -> str | None:
    if columns.split is None:
        return None
    cell = line.cell(columns.split)
    asked = flagged_split(columns.header[columns.split]) if columns.header else None
    if asked:
        otherwise = TEST if asked == TRAIN else TRAIN
        return asked if TRUTH[cell.lower()] else otherwise
    split = split_in(cell)
    require(split, f"{table.at(line)}: {cell!r} in {columns.title(columns.split)} is no split. Use train, val or test.")
    return split


def _refuse_several_labels(table: Table, lines: list[Line], rows: list[Row]) -> None:
    """A label is several if it is written as a list, or joins labels that other images have alone."""
    first_lines = {row.label: line for row, line in reversed(list(zip(rows, lines)))}
    for label, line in sorted(first_lines.items(), key=lambda pair: pair[1].number):
        is_list = re.fullmatch(r"\[.*,.*\]", label)
        for separator, enough in [(r"\|", any), (r"[;,]", all), (r" ", all)]:
            parts = [part.strip(" []'\"") for part in re.split(separator, label) if part]
            if len(parts) > 1 and (is_list or enough(part in first_lines for part in parts)):
                raise _several_labels(table, line, parts, "Keep one; or, if it is one name, join its words with _.")


def _several_labels(table: Table, line: Line, labels: list[str], advice: str) -> UserError:
    return UserError(f"{table.at(line)} has the labels {some(labels)}, and a classifier takes one an image. {advice}")
