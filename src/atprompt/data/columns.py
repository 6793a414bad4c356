"""Which line of a table is its header, and which columns hold the images, the labels and the splits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from atprompt.data.class_names import is_number, name_key, some
from atprompt.data.finding import ImageFinder
from atprompt.data.rows import ReadOptions
from atprompt.data.split_names import TEST, TRAIN, parse_split, split_in
from atprompt.data.tables import Line, Table, names_image
from atprompt.errors import UserError, require

# Headers, in lower case and without spaces or punctuation.
PATH_HEADER = r"(image|img|file|photo)(file)?(path|name)?s?|(path|name)s?"
ID_HEADER = r"(image|img|file|photo)?id(code)?|index|no|unnamed\d+"
LABEL_HEADER = r"labels?|class(es|name)?|category|labelname"
SPLIT_HEADER = r"split|subset|set"
TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
SAMPLE = 200  # lines that decide which column holds the images


class NoImageColumn(UserError):
    """The table is about something else."""


@dataclass(frozen=True)
class Columns:
    """A table's body, and its columns by index."""

    header: list[str]  # empty if there is none
    body: list[Line]
    path: int
    split: int | None
    labels: list[int]  # one column of names, or a column of 0 and 1 for each class; none in a list of files

    def title(self, column: int) -> str:
        return _title(self.header, column)

    @property
    def label_is_named(self) -> bool:
        """Whether the header itself calls the column a label."""
        return bool(headed(self.header, LABEL_HEADER, self.labels))


def find_columns(table: Table, options: ReadOptions, finder: ImageFinder, labelled: bool = True) -> Columns:
    """Work out what `options` leave open, or refuse with the flag that would settle it."""
    holding = _image_columns(table, finder)
    if not holding and len(table.lines) < 2:
        raise NoImageColumn(f"{table.name} lists no images. Add a line for each, such as: cats/1.jpg,cat")
    if not holding:
        raise NoImageColumn(
            f"{table.name} has no column of image files, such as cats/1.jpg, nor of ids of images in {finder.base}. "
            "If the images lie elsewhere, name their folder with --image-root."
        )
    header, body = _split_header(table, holding, options, finder)
    width = len(header) or max(len(line.cells) for line in body)
    if options.path_column:
        path = _chosen(table, header, width, options.path_column, "--path-column")
    else:
        path = _path_column(table, header, body, holding, finder)
    if not labelled:
        return Columns(header, body, path, None, [])
    values = {column: [line.cell(column) for line in body] for column in range(width) if column != path}
    if options.label_column:
        label = _chosen(table, header, width, options.label_column, "--label-column")
        require(label != path, f"{options.label_column!r} holds the images of {table.name}. Choose another label.")
        del values[label]
        return Columns(header, body, path, _split_column(table, header, values), [label])
    split = _split_column(table, header, values)
    rest = {column: cells for column, cells in values.items() if column != split and column not in holding}
    return Columns(header, body, path, split, _label_columns(table, header, rest))


def headed(header: list[str], pattern: str, among: Iterable[int] | None = None) -> list[int]:
    """The columns whose header matches, whatever its case, spaces and punctuation."""
    columns = range(len(header)) if among is None else [column for column in among if column < len(header)]
    return [column for column in columns if re.fullmatch(pattern, re.sub(r"[\W_]", "", header[column].lower()))]


def flagged_split(title: str) -> str | None:
    """The split that a header such as `is_valid` asks about."""
    parsed = parse_split(title)
    return parsed.split if parsed and parsed.rest == "is" else None


def _title(header: list[str], column: int) -> str:
    return repr(header[column]) if column < len(header) and header[column] else str(column + 1)


def _chosen(table: Table, header: list[str], width: int, name: str, flag: str) -> int:
    matches = [column for column, title in enumerate(header) if name_key(title) == name_key(name)]
    if len(matches) == 1:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    titles = some([_title(header, column) for column in range(width)], 20)
    count = "several columns" if matches else "no column"
    raise UserError(f"{table.name} has {count} {name!r}. Give {flag} a number from 1, or one of: {titles}.")


def _image_columns(table: Table, finder: ImageFinder) -> list[int]:
    """The columns of image files; or, if there is none, those in which the most distinct cells lead to an image."""
    lines = table.lines[:SAMPLE]
    width = max((len(line.cells) for line in lines), default=0)
    distinct = [{line.cell(column) for line in lines} - {""} for column in range(width)]
    counts = [sum(map(names_image, cells)) for cells in distinct]
    for test in (finder.as_written, finder.by_name):
        if not any(counts):
            counts = [sum(bool(test(cell)) for cell in cells) for cells in distinct]
            counts = [count if 2 * count > len(cells) - 2 else 0 for count, cells in zip(counts, distinct)]
    return [column for column, count in enumerate(counts) if count and count >= 0.9 * max(counts)]


def _split_header(
    table: Table, holding: list[int], options: ReadOptions, finder: ImageFinder
) -> tuple[list[str], list[Line]]:
    """The header, if there is one, and the lines below it. Titles above the table are passed over."""
    if table.header is not None:
        return table.header, table.lines

    has_endings = any(names_image(line.cell(column)) for line in table.lines[:SAMPLE] for column in holding)
    is_image = names_image if has_endings else finder.finds
    first = next(index for index, line in enumerate(table.lines) if any(map(is_image, map(line.cell, holding))))
    above = [index for index in range(first) if table.lines[index].filled >= min(2, table.lines[first].filled)]
    given = {name_key(name) for name in (options.label_column, options.path_column) if name}
    known = "|".join([PATH_HEADER, ID_HEADER, LABEL_HEADER, SPLIT_HEADER])
    certain = [
        index
        for index in above
        if headed(table.lines[index].cells, known) or given & set(map(name_key, table.lines[index].cells))
    ]
    if not above:
        return [], table.lines[first:]
    place = (certain or above)[-1]
    header = table.lines[place].cells
    return header, [line for line in table.lines[place + 1 :] if line.cells != header]  # joined files repeat it


def _path_column(table: Table, header: list[str], body: list[Line], holding: list[int], finder: ImageFinder) -> int:
    if len(holding) == 1:
        return holding[0]
    lines = body[:SAMPLE]
    written = [column for column in holding if any(finder.as_written(line.cell(column)) for line in lines)]
    candidates = written or [column for column in holding if any(finder.by_name(line.cell(column)) for line in lines)]
    candidates = candidates or holding
    candidates = headed(header, PATH_HEADER, candidates) or headed(header, r"\w*id", candidates) or candidates
    titles = " or ".join(_title(header, column) for column in candidates)
    require(len(candidates) == 1, f"The images of {table.name} could be in {titles}. Choose with --path-column.")
    return candidates[0]


def _split_column(table: Table, header: list[str], values: dict[int, list[str]]) -> int | None:
    """A column is a split by its header, or by its values, whatever its header."""

    def holds_splits(column: int) -> bool:
        cells = values[column]
        if column < len(header) and flagged_split(header[column]):
            return all(cell.lower() in TRUTH for cell in cells)
        splits = [split for split in map(split_in, cells) if split]
        if len(set(splits)) == 1:
            words = {cell.lower() for cell in cells}
            is_partly_foreign = bool(labels) and TEST in words and len(words) <= 3  # such as entraînement and test
            return words in ({TRAIN}, {TEST}) or is_partly_foreign
        few_spellings = len(set(cells)) <= 8  # a column of folders, such as train/cat, has more
        return few_spellings and 2 * len(splits) > len(cells)

    labels = headed(header, LABEL_HEADER, values)
    found = headed(header, SPLIT_HEADER, [column for column in values if any(values[column])])
    found = found or [column for column in values if column not in labels and holds_splits(column)]
    titles = " or ".join(_title(header, column) for column in found)
    require(len(found) < 2, f"The splits of {table.name} could be in {titles}. Head the right one, alone, 'split'.")
    return found[0] if found else None


def _label_columns(table: Table, header: list[str], values: dict[int, list[str]]) -> list[int]:
    ids = headed(header, ID_HEADER, values)
    candidates = headed(header, LABEL_HEADER, values)
    if not candidates:
        filled = [column for column, cells in values.items() if any(cells)]
        marks = [
            column for column in filled if header and all(cell.lower() in TRUTH for cell in values[column] if cell)
        ]
        candidates = [column for column in filled if not header or (header[column] and column not in ids)]
        if len(candidates) > 1 and set(candidates) <= set(marks):
            return candidates
    if len(candidates) == 2:  # a class's number beside its name
        worded = [column for column in candidates if not all(map(is_number, filter(None, values[column])))]
        first, second = (values[column] for column in candidates)
        one_to_one = len(set(zip(first, second))) == len(set(first)) == len(set(second))
        if len(worded) == 1 and one_to_one:
            return worded
    titles = some([_title(header, column) for column in candidates], 20)
    require(
        len(candidates) < 2, f"The labels of {table.name} could be in any of: {titles}. Choose with --label-column."
    )
    return candidates
