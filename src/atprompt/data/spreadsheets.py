"""Users' lists of class names: typed as text, or saved from a spreadsheet or a program."""

import json
import re
from pathlib import Path

from atprompt.data.class_names import clean_name, is_number
from atprompt.data.columns import LABEL_HEADER, headed
from atprompt.data.tables import TITLE_LINES, Line, Table, parse_delimited, read_table
from atprompt.errors import UserError, require
from atprompt.files import read_text

NAME_HEADER = r"(class|label|category|display)?names?"
ID_HEADER = r"(class|label|category)?(id|index|idx|number)|no|wnid"
NUMBERED = re.compile(r"(\d+)([.:),;]?)\s*(?<=\W)(\D.*)")

Entry = tuple[str, str]  # a class's id, or "" if the list has none, and its name


def read_class_list(path: Path) -> list[str]:
    """The names in a file, in its order."""
    return [name for _, name in read_class_entries(path)]


def read_class_entries(path: Path) -> list[Entry]:
    """The classes in a text file with one name a line, in a table with or without a header, or in JSON."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        entries = _json_entries(path)
    elif suffix in (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"):
        entries = _table_entries(read_table(path))
    else:
        entries = _text_entries(path)
    entries = [(key, clean_name(name)) for key, name in entries if clean_name(name)]
    require(entries, f"{path} has no class names. Write one on each line.")
    return entries


def _json_entries(path: Path) -> list[Entry]:
    advice = 'Write a list of names, such as ["cat", "dog"].'
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path} is not valid JSON ({error}). {advice}") from error
    if isinstance(content, dict) and len(content) == 1:
        (inner,) = content.values()
        content = inner if isinstance(inner, list | dict) else content  # as in {"classes": [...]}
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return [("", name) for name in content]
    if isinstance(content, dict) and all(isinstance(name, str) for name in content.values()):
        return list(content.items())
    if isinstance(content, dict) and all(isinstance(number, int) for number in content.values()):
        return [(str(number), name) for name, number in content.items()]
    require(isinstance(content, list) and all(isinstance(each, dict) for each in content), f"{path}: {advice}")
    return _table_entries(read_table(path))


def _text_entries(path: Path) -> list[Entry]:
    """A line is one name, commas and all, unless the file is plainly a table."""
    text = read_text(path)
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("# ", "```"))]
    table = parse_delimited(str(path), text)
    has_header = any(line.filled > 1 and _name_column(line.cells) for line in table.lines[:1])
    if len(lines) == 1 or has_header or any("\t" in line for line in lines):
        return _table_entries(table)
    names = [re.sub(r'^"(.*)"$', r"\1", line.rstrip(",;")) for line in lines]
    names = names[1:] if _name_column(names[:1]) else names
    if all(re.match(r"[-*•]\s", name) for name in names):
        return [("", name[1:]) for name in names]
    return _numbered(names) or [("", name) for name in names]


def _numbered(lines: list[str]) -> list[Entry]:
    """The entries of "0 cat, 1 dog" or "1. cat, 2. dog". "1 euro, 2 euros" are names, and give none."""
    matches = [match for match in map(NUMBERED.fullmatch, lines) if match]
    if not matches or len(matches) < len(lines):
        return []
    numbers = [int(match[1]) for match in matches]
    counts_up = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    distinct = len({match[3] for match in matches}) > len(matches) / 2
    is_list = counts_up and distinct and (numbers[0] == 0 or matches[0][2])
    return [(match[1], match[3]) for match in matches] if is_list else []


def _name_column(header: list[str]) -> list[int]:
    return headed(header, NAME_HEADER) or headed(header, LABEL_HEADER)


def _table_entries(table: Table) -> list[Entry]:
    if table.header is not None:
        return _headed_entries(table, table.header, table.lines)
    for index, line in enumerate(table.lines[:TITLE_LINES]):
        if _name_column(line.cells):
            above = "".join(table.lines[0].cells)
            require(
                line.filled > 1 or not index,
                f"{table.name} has {''.join(line.cells)!r} below {above!r}, and it may be a header or a class. "
                "Remove the lines above it, or start the file with the header 'class'.",
            )
            return _headed_entries(table, line.cells, table.lines[index + 1 :])
    only_ids = table.lines and len(headed(table.lines[0].cells, "id|index")) == table.lines[0].filled
    require(not only_ids, f"{table.name} has ids and no names. Add a column 'name'.")
    if len(table.lines) == 1:
        return [("", name) for name in table.lines[0].cells]
    pairs = [[cell for cell in line.cells if cell] for line in table.lines]
    if all(len(pair) == 2 and re.fullmatch(r"n?\d+", pair[0]) for pair in pairs):
        return [(key, name) for key, name in pairs]
    for line in table.lines:
        require(line.filled == 1, _unclear(table, line))
    return [("", "".join(line.cells)) for line in table.lines]


def _headed_entries(table: Table, header: list[str], lines: list[Line]) -> list[Entry]:
    def numbers_only(column: int) -> bool:
        return all(is_number(line.cell(column)) for line in lines)

    lines = [line for line in lines if line.cells != header]
    for line in lines:
        require(not any(line.cells[len(header) :]), _unclear(table, line))
    labels = headed(header, LABEL_HEADER)
    names = [column for column in labels if not numbers_only(column)] or _name_column(header)
    require(len(names) == 1, f"Cannot tell which column of {table.name} has the names. Head it, alone, 'class'.")
    ids = headed(header, ID_HEADER) or [column for column in labels if column not in names]
    return [(line.cell(ids[0]) if ids else "", line.cell(names[0])) for line in lines]


def _unclear(table: Table, line: Line) -> str:
    return (
        f"{table.at(line)}: cannot tell which cell is the class name. Head its column 'class', "
        "and put quotes around a name with a comma."
    )
