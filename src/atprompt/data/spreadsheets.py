"""Users' CSVs of paths and labels, and their lists of class names."""

import csv
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from atprompt.data.class_names import clean_name
from atprompt.data.folders import SPLITS, SUFFIXES, Row, is_image
from atprompt.errors import UserError, one_of, require
from atprompt.files import read_text

DELIMITERS = ",;\t|"
TITLE_ROWS = 6  # how far down a class list its header may be
COLUMNS = {
    "path": r"(image|img|file|photo)?(path|name)?s?|(image|img)file(name|path)?",
    "label": r"labels?|class(es|name)?|category|labelname",
    "split": r"split|subset|set",
}


def _table(path: Path, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows that are not blank, with their line numbers."""
    reader = csv.reader(io.StringIO(read_text(path)), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Save it as CSV.") from error


def csv_rows(path: Path) -> Iterator[Row]:
    def names_image(cell: str) -> bool:
        return cell.lower().endswith(SUFFIXES) or is_image(os.path.join(path.parent, cell))

    def entries(table: list[tuple[int, list[str]]]) -> int:
        return sum(len(row) > 1 and any(map(names_image, row)) for _, row in table)

    table = max((_table(path, delimiter) for delimiter in DELIMITERS), key=entries)
    require(entries(table), f"{path} has no row with an image file and a label, such as: cats/1.jpg,cat")
    first = next(index for index, (_, row) in enumerate(table) if any(map(names_image, row)))
    headers = [index for index in range(first) if len(table[index][1]) > 1 and any(_named(table[index][1]).values())]
    header, sample = table[headers[-1]][1] if headers else [], table[first][1]
    columns, width = _columns(path, header, sample, list(map(names_image, sample))), len(header or sample)
    for line, row in table[headers[-1] + 1 if headers else first :]:  # titles above the table are passed over
        file, name, split = (row[columns[key]] if columns.get(key, len(row)) < len(row) else "" for key in COLUMNS)
        require(
            names_image(file),
            f"{path}, line {line}: {file or row[0]!r} is not an image file. Correct or remove the line.",
        )
        require(name, f"{path}, line {line}: {file} has no label. Add one, or remove the line.")
        require(
            not any(row[width:]),
            f"{path}, line {line}: there are more cells than columns. Put quotes around a label with a comma.",
        )
        split = one_of(f"split in {path}, line {line}:", split.lower(), SPLITS) if "split" in columns else "train"
        yield (
            os.path.normpath(path.parent / Path(file.replace("\\", "/")).expanduser()),
            clean_name(name),
            SPLITS[split],
        )


def _named(header: list[str]) -> dict[str, list[int]]:
    """For each kind of column, the cells whose text says that they may be it."""
    cells = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        key: [i for i, cell in enumerate(cells) if cell and re.fullmatch(rule, cell)] for key, rule in COLUMNS.items()
    }


def _columns(path: Path, header: list[str], row: list[str], images: list[bool]) -> dict[str, int]:
    """Which column is which, from the header and the first row. Two columns need no header."""
    columns = {"path": images.index(True)}
    for key, indices in _named(header).items():
        named = [i for i in indices if (i < len(row) and images[i]) == (key == "path")]
        require(len(named) < 2, f"{path} has several columns that could be the {key}. Keep one.")
        columns |= {key: named[0]} if named else {}
    rest = [i for i, cell in enumerate(row) if cell and i not in columns.values()]
    if "label" not in columns:
        rest = [
            i
            for i in rest
            if not re.fullmatch(r"\W*(id|index|no)?\W*", "".join(header[i : i + 1]).lower()) or not header
        ]
        require(
            len(rest) == 1, f"Cannot tell which column of {path} is the label. Start it with the header: path,label"
        )
        columns["label"] = rest[0]
    return columns


def read_class_list(path: Path) -> list[str]:
    """One name a line. A CSV may also have a header, with titles above it and other columns beside it."""
    if path.suffix.lower() in (".csv", ".tsv"):
        names = _class_column(path)
    else:
        lines = [line.strip().rstrip(",;") for line in read_text(path).splitlines()]
        header = re.fullmatch(r"class(es|[ _]?names?)?|labels", "".join(lines[:1]).lower())
        tabbed = any("\t" in line for line in lines)
        names = _class_column(path) if tabbed else [re.sub(r'^"(.*)"$', r"\1", line) for line in lines[bool(header) :]]
    names = [name for name in map(clean_name, names) if name]
    require(names, f"{path} has no class names. Write one on each line.")
    require(len(names) > 1 or "," not in names[0], f"{path} has all its names on one line. Write one on each line.")
    return names


def _class_column(path: Path) -> list[str]:
    tables = [_table(path, delimiter) for delimiter in DELIMITERS]
    for table in tables:
        for index, (_, header) in enumerate(table[:TITLE_ROWS]):
            columns = _named(header)["label"] or [
                i for i, cell in enumerate(header) if cell.lower() in ("name", "names")
            ]
            rows = [row for _, row in table[index + 1 :] if not row[0].startswith("```")]
            if len(columns) == 1 and not any(any(row[len(header) :]) for row in rows):
                above = [row[0] for _, row in table[:index] if not row[0].startswith(("#", "sep=", "```"))]
                require(
                    len(header) > 1 or not above,
                    f"{path} has {header[0]!r} below {above[:1]}, and it may be a header or a class. "
                    "Remove the lines above it, or start the file with the header 'class'.",
                )
                return [row[columns[0]] for row in rows if columns[0] < len(row)]
    table = max(tables, key=lambda table: sum(len(row) for _, row in table))
    for line, row in table:
        require(
            sum(map(bool, row)) == 1,
            f"{path}, line {line}: cannot tell which cell is the class name. Head its column 'class', "
            "and put quotes around a name with a comma.",
        )
    return ["".join(row) for _, row in table]
