"""A table file or a DataFrame as rows of text. What the cells mean is not decided here."""

import csv
import io
import json
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from atprompt.data.folders import SUFFIXES
from atprompt.data.items import Splits
from atprompt.errors import UserError, require
from atprompt.files import read_text

if TYPE_CHECKING:
    from pandas import DataFrame

DELIMITERS = "\t;,|"  # the first wins a tie, being the least likely inside a name
TITLE_LINES = 6  # how far down a header is looked for
REMARKS = ("# ", "```", "sep=")  # how a line starts that is no row


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Table:
    """The lines that are not blank. Without a `header`, one may be among them, and titles above it."""

    name: str  # for messages
    lines: list[Line]
    header: list[str] | None = None

    def at(self, line: Line) -> str:
        return f"{self.name}, {'line' if self.header is None else 'record'} {line.number}"


def read_table(path: Path) -> Table:
    """CSV with any usual delimiter, Excel, Parquet, JSON Lines, or JSON. The file's ending says which."""
    suffix = path.suffix.lower()
    require(suffix not in (".xls", ".ods", ".numbers"), f"{path} cannot be read. Save it as .xlsx or CSV.")
    require(suffix not in (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"), f"{path} is an archive. Unpack it first.")
    require(suffix not in SUFFIXES, f"{path} is one image. Give a folder of images, or a table that lists them.")
    if suffix not in (".xlsx", ".xlsm", ".parquet", ".jsonl", ".ndjson", ".json"):
        return parse_delimited(str(path), read_text(path))
    try:
        return _read_structured(path, suffix)
    except UserError, FileNotFoundError, PermissionError:
        raise
    except Exception as error:  # each format's parser fails in ways of its own
        raise UserError(f"{path} is not a valid {suffix} table ({error}). Correct it, or save it as CSV.") from error


def table_of_frame(name: str, frame: DataFrame, has_header: bool = True) -> Table:
    """A DataFrame as a table that messages call `name`."""
    values = frame.astype(object).where(frame.notna(), "").itertuples(index=False, name=None)
    lines = [Line(number, [_text(name, value) for value in row]) for number, row in enumerate(values, 1)]
    header = [str(column).strip() for column in frame.columns] if has_header else None
    return Table(name, [line for line in lines if line.filled], header)


def _text(table: str, value: Any) -> str:
    if isinstance(value, bytes) or (isinstance(value, dict) and value.get("bytes")):
        raise UserError(f"{table} holds the images themselves. Save them as files, and list their paths.")
    if isinstance(value, list | tuple | np.ndarray):
        texts = [_text(table, each) for each in value]
        return "".join(texts) if len(texts) < 2 else repr(texts)
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of a column of integers with a gap
        return str(int(value))
    return str(value).strip()


def _read_structured(path: Path, suffix: str) -> Table:
    import pandas as pd

    if suffix == ".parquet":
        frame = pd.read_parquet(path)
        return table_of_frame(str(path), frame.reset_index() if frame.index.name else frame)
    if suffix in (".jsonl", ".ndjson"):
        records = [json.loads(line) for line in read_text(path).split("\n") if line.strip()]
        return table_of_frame(str(path), pd.DataFrame(records, dtype=object))
    if suffix == ".json":
        return table_of_frame(str(path), pd.DataFrame(_records(json.loads(read_text(path))), dtype=object))
    with warnings.catch_warnings(action="ignore"):  # about styles
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    tables = [table_of_frame(str(path), frame, has_header=False) for frame in sheets.values()]
    listing = {name: table for name, table in zip(sheets, tables) if _image_lines(table.lines)}
    require(len(listing) < 2, f"{path} lists images on the sheets {', '.join(listing)}. Put them all on one.")
    return next(iter(listing.values())) if listing else max(tables, key=lambda table: len(table.lines))


def _records(content: Any) -> Any:
    """CoOp's split file and {file: label} as records. Other JSON is left for pandas."""
    if isinstance(content, dict) and "train" in content and content.keys() <= set(Splits._fields):
        return [{"path": file, "label": name, "split": split} for split in content for file, _, name in content[split]]
    if isinstance(content, dict) and all(isinstance(label, str | int) for label in content.values()):
        return [{"path": file, "label": label} for file, label in content.items()]
    return content


def parse_delimited(name: str, text: str) -> Table:
    """Under the delimiter that sets the most image files apart, and then gives the most lines one width."""

    def fit(lines: list[Line]) -> tuple[int, int]:
        widths = Counter(len(line.cells) for line in lines if len(line.cells) > 1)
        return _image_lines(lines), max(widths.values(), default=0)

    used = [delimiter for delimiter in DELIMITERS if delimiter in text] or [","]
    return Table(name, max((_parse(name, text, delimiter) for delimiter in used), key=fit))


def _parse(name: str, text: str, delimiter: str) -> list[Line]:
    """By the standard library, which, unlike pandas, takes lines of any width and knows their numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines, number = [], 1
    try:
        for cells in reader:
            line = Line(number, [cell.strip() for cell in cells])
            is_remark = line.cell(0).startswith(REMARKS) and line.filled == 1
            if line.filled and not is_remark:
                lines.append(line)
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: {error}. Close any open quote, and save it as CSV.") from error
    return lines


def names_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _image_lines(lines: list[Line]) -> int:
    return sum(len(line.cells) > 1 and any(map(names_image, line.cells)) for line in lines)
